//! Checks the numbers that callers give, and turns them into `f32`.
//!
//! A value must be finite, and so small that no distance can overflow. Arrays are copied before
//! they are checked, so that the caller cannot change them afterwards.

use crate::array::Array;
use crate::distance::{self, MAX_COLUMNS};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::{interrupt, memory, parallel};
use crate::simd::{self, InstructionSet};

/// Labels are `u32` inside, with one value to spare.
pub(super) const MAX_CENTROIDS: usize = u32::MAX as usize;
/// The values that are converted or checked between looks for an interrupt.
const INTERRUPT_STEP: usize = 1 << 20;

/// The columns of a table that can be clustered.
pub(crate) fn columns(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(
        simd::is_convertible(dtype),
        BadDtype,
        "rows has dtype {dtype}, but must be integers, float16, bfloat16, float32 or float64; \
         convert it, as with astype('float32')"
    );
    match *shape {
        [_, dim @ 1..=MAX_COLUMNS] => Ok(dim),
        _ => Err(error!(
            InvalidArgument,
            "rows has shape {shape:?}, but needs two axes and from 1 to {MAX_COLUMNS} columns; \
             reshape it to [rows, columns]"
        )),
    }
}

/// The position of the first value that is too large for rows of `dim` columns, or no number.
pub(super) fn first_refused(values: &[f32], dim: usize) -> Option<usize> {
    let limit = distance::value_limit(dim);
    values.iter().position(|value| !(-limit..=limit).contains(value))
}

/// The error for what [`first_refused`] found.
pub(super) fn refusal(name: &str, row: usize, column: usize, value: f32, dim: usize) -> Error {
    let place = format!("{name}[{row}, {column}]");
    let limit = distance::value_limit(dim);
    if value.is_finite() {
        error!(
            InvalidArgument,
            "{place} is {value:e}, but with {dim} columns a magnitude over {limit:e} could \
             overflow a distance; scale the data down"
        )
    } else {
        error!(InvalidArgument, "{place} is {value} as a float32, but must be finite")
    }
}

/// A private copy, which stays as it was checked.
pub(crate) fn floats(set: InstructionSet, array: &Array) -> Result<Vec<f32>> {
    let name = array.name;
    let dtype = array.dtype();
    ensure!(
        simd::is_convertible(dtype),
        BadDtype,
        "{name} has dtype {dtype}; convert it to float32"
    );
    let mut values = memory::zeroed(array.len(), name)?;
    // Only a strided array needs the buffer.
    let rows = array.shape().first().copied().unwrap_or(1);
    let width = (array.len() / rows.max(1)).max(1);
    let step = INTERRUPT_STEP.div_ceil(width);
    let buffer = if array.is_contiguous() { 0 } else { step.min(rows) * width * dtype.size() };
    let mut buffer = memory::zeroed(buffer, name)?;
    for (range, out) in parallel::ranges(rows, step).zip(values.chunks_mut(step * width)) {
        interrupt::check()?;
        let size = out.len() * dtype.size();
        let bytes = match array.bytes() {
            Some(all) => &all[range.start * width * dtype.size()..][..size],
            None => {
                array.copy_rows(range, &mut buffer[..size]);
                &buffer[..size]
            }
        };
        simd::to_f32(set, dtype, bytes, out);
    }
    Ok(values)
}

/// [`checked_floats`] for an array that must hold at least one centroid.
pub(super) fn centroids(set: InstructionSet, array: &Array, dim: usize) -> Result<Vec<f32>> {
    let name = array.name;
    let shape = array.shape();
    ensure!(
        matches!(*shape, [1..=MAX_CENTROIDS, columns] if columns == dim),
        InvalidArgument,
        "{name} has shape {shape:?}, but needs shape [k, {dim}] with k from 1 to {MAX_CENTROIDS}"
    );
    checked_floats(set, array, dim)
}

/// A private copy of rows of `dim` columns, whose distances cannot overflow.
pub(crate) fn checked_floats(set: InstructionSet, array: &Array, dim: usize) -> Result<Vec<f32>> {
    let values = floats(set, array)?;
    for (piece, values) in values.chunks(INTERRUPT_STEP).enumerate() {
        interrupt::check()?;
        if let Some(within) = first_refused(values, dim) {
            let at = piece * INTERRUPT_STEP + within;
            return Err(refusal(array.name, at / dim, at % dim, values[within], dim));
        }
    }
    Ok(values)
}
