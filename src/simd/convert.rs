//! Turns stored elements of any real type into `f32`, in plain loops that the compiler vectorises.
//! Rows go from one float type to another by way of that.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::copy::prefetch_row;
use super::dispatch::{InstructionSet, kernel};
use super::storage::{Storage, decode, encode};
use crate::dtype::DType;

/// Whether [`to_f32`] takes it.
pub(crate) fn is_convertible(dtype: DType) -> bool {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    matches!(dtype, F32 | F16 | BF16 | F64 | Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
}

kernel! {
    /// `bytes`, at any alignment, holds `out.len()` elements of a type that [`is_convertible`].
    /// Each is rounded to the nearest `f32`.
    pub(crate) fn to_f32(_, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        match dtype {
            DType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            DType::F64 => each(bytes, out, |b| f64::from_ne_bytes(b) as f32),
            DType::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
                Ok(halves) => halves.convert_to_f32_slice(out),
                Err(_) => each(bytes, out, |b| f16::from_ne_bytes(b).to_f32()),
            },
            DType::BF16 => {
                each(bytes, out, |b| f32::from_bits(u32::from(u16::from_ne_bytes(b)) << 16));
            }
            DType::U8 => each(bytes, out, |b| u8::from_ne_bytes(b).into()),
            DType::I8 => each(bytes, out, |b| i8::from_ne_bytes(b).into()),
            DType::U16 => each(bytes, out, |b| u16::from_ne_bytes(b).into()),
            DType::I16 => each(bytes, out, |b| i16::from_ne_bytes(b).into()),
            DType::U32 => each(bytes, out, |b| u32::from_ne_bytes(b) as f32),
            DType::I32 => each(bytes, out, |b| i32::from_ne_bytes(b) as f32),
            DType::U64 => each(bytes, out, |b| u64::from_ne_bytes(b) as f32),
            DType::I64 => each(bytes, out, |b| i64::from_ne_bytes(b) as f32),
            DType::Bool => each(bytes, out, |[b]| u8::from(b != 0).into()),
            other => unreachable!("{other} is not convertible"),
        }
    }
}

#[inline(always)]
fn each<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    for (out, &element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = convert(element);
    }
}

fn storage_of(dtype: DType) -> Option<Storage> {
    match dtype {
        DType::F16 => Some(Storage::F16),
        DType::BF16 => Some(Storage::BF16),
        _ => None,
    }
}

/// Fills `out` with the `rows`, of one float type, as another. `streaming` is as for [`decode`].
/// `kernels/decode.cuh` gives the same bytes on a GPU.
pub(crate) fn convert_rows(
    set: InstructionSet,
    [from, to]: [DType; 2],
    rows: &[&[u8]],
    out: &mut [u8],
    streaming: bool,
) {
    /// How far ahead rows are asked for.
    const AHEAD_BYTES: usize = 4096;
    if let (Some(storage), None) = (storage_of(from), storage_of(to)) {
        return decode(set, storage, to, rows, out, streaming);
    }
    let Some(row_bytes) = rows.first().map(|row| row.len()) else { return };
    let ahead = AHEAD_BYTES.div_ceil(row_bytes.max(64));
    let mut values = vec![0.0; row_bytes / from.size()];
    for (i, (row, out)) in
        rows.iter().zip(out.chunks_exact_mut(values.len() * to.size())).enumerate()
    {
        prefetch_row(rows.get(i + ahead).unwrap_or(row).as_ptr(), row_bytes);
        to_f32(set, from, row, &mut values);
        match (storage_of(to), to) {
            // A value that is too large becomes infinite, as in NumPy and PyTorch.
            (Some(storage), _) => _ = encode(set, storage, &values, out),
            (None, DType::F32) => out.copy_from_slice(bytemuck::cast_slice(&values)),
            (None, _) => {
                for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
                    *out = f64::from(value).to_le_bytes();
                }
            }
        }
    }
}
