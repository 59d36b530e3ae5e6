//! The formats of nearest-neighbour benchmarks. They have no magic number; the extension decides.
//!
//! In a `vecs` file each row follows its length, an i32. A `bin` file starts with two u32: the
//! number of rows and their length.

use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::table::Extent;

/// Rows of a `vecs` file whose length is checked. Checking all would read the whole file.
const CHECKED_ROWS: usize = 64;

type VectorParser = fn(&[u8], DType) -> Result<Extent>;

const FORMATS: [(&str, VectorParser, DType); 8] = [
    ("fvecs", vecs, DType::F32),
    ("bvecs", vecs, DType::U8),
    ("ivecs", vecs, DType::I32),
    ("fbin", bin, DType::F32),
    ("f16bin", bin, DType::F16),
    ("ibin", bin, DType::I32),
    ("u8bin", bin, DType::U8),
    ("i8bin", bin, DType::I8),
];

pub(super) fn has(extension: &str) -> bool {
    FORMATS.iter().any(|format| format.0 == extension)
}

/// `None` if the extension is not one of these formats.
pub(super) fn extent(bytes: &[u8], extension: &str) -> Option<Result<Extent>> {
    FORMATS
        .iter()
        .find(|format| format.0 == extension)
        .map(|(_, parse, dtype)| parse(bytes, *dtype))
}

/// The error for a file that would open under the extension of one of these formats.
pub(super) fn misnamed(bytes: &[u8]) -> Option<Error> {
    let fitting = Vec::from_iter(FORMATS.iter().filter_map(|&(extension, parse, dtype)| {
        let shape = parse(bytes, dtype).ok().map(|extent| extent.shape)?;
        (!shape.contains(&0)).then(|| format!(".{extension} for {shape:?} {dtype}"))
    }));
    if fitting.is_empty() {
        return None;
    }
    let choice = fitting.join(", or ");
    Some(error!(BadFormat, "only an extension can say what its values are; rename it to {choice}"))
}

fn word(bytes: &[u8], offset: usize) -> Result<usize> {
    let size = bytes.len();
    let word = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    word.map(|&word| u32::from_le_bytes(word) as usize)
        .ok_or_else(|| error!(BadFormat, "it is truncated: its {size} bytes end inside the header"))
}

fn vecs(bytes: &[u8], dtype: DType) -> Result<Extent> {
    if bytes.is_empty() {
        return Ok(Extent::row_major(dtype, vec![0, 0], 0));
    }
    let dim = word(bytes, 0)?;
    let size = bytes.len();
    let stride = 4 + dim * dtype.size();
    let rows = size / stride;
    ensure!(
        size.is_multiple_of(stride),
        BadFormat,
        "it is truncated: its {size} bytes end inside row {rows}, with {dim} values in a row"
    );
    for row in (0..rows).step_by(rows.div_ceil(CHECKED_ROWS)).chain([rows - 1]) {
        let length = word(bytes, row * stride)?;
        ensure!(length == dim, BadFormat, "row {row} has length {length}, but row 0 has {dim}");
    }
    Ok(Extent { gap: 4, ..Extent::row_major(dtype, vec![rows, dim], 4) })
}

fn bin(bytes: &[u8], dtype: DType) -> Result<Extent> {
    let rows = word(bytes, 0)?;
    let dim = word(bytes, 4)?;
    let size = bytes.len();
    let expected = 8 + rows as u128 * (dim * dtype.size()) as u128;
    let fault = if (size as u128) < expected { "truncated" } else { "too long" };
    ensure!(
        size as u128 == expected,
        BadFormat,
        "it is {fault}: its header says {rows} rows of {dim} {dtype}, which is {expected} bytes, \
         but it has {size}; does the extension name the right type?"
    );
    Ok(Extent::row_major(dtype, vec![rows, dim], 8))
}
