//! NumPy's .npy files, versions 1 to 3.
//!
//! A file is a magic number, a version, a header and the values. The header is a Python dict with
//! the dtype, the order and the shape, which is parsed as a literal and never run.

use py_literal::Value;

use super::foreign;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::table::Extent;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
pub(super) const MAX_HEADER: usize = 1 << 16;
/// How much of a damaged header an error quotes.
const SHOWN: usize = 200;

/// NumPy's code for each type that it has.
const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::C64, "c8"),
    (DType::C128, "c16"),
];
/// NumPy starts the data at a multiple of this.
const ALIGNMENT: usize = 64;

/// Where the header's text starts, and where the data does.
fn offsets(bytes: &[u8]) -> Option<(usize, usize)> {
    let (len, start) = match bytes.strip_prefix(MAGIC)?.first()? {
        1 => (u16::from_le_bytes(*bytes.get(8..)?.first_chunk()?).into(), 10),
        _ => (u32::from_le_bytes(*bytes.get(8..)?.first_chunk()?) as usize, 12),
    };
    Some((start, start + len))
}

/// The dtype, whether the order is Fortran's, and the shape.
fn fields(text: &[u8]) -> Option<(String, bool, Vec<usize>)> {
    // Python 2 wrote long integers as `3L`.
    let pieces = text.chunk_by(|a, b| !(a.is_ascii_digit() && *b == b'L')).enumerate();
    let text = Vec::from_iter(pieces.flat_map(|(i, piece)| &piece[i.min(1)..]).copied());
    let header: Value = str::from_utf8(&text).ok()?.trim().parse().ok()?;
    let field = |key: &str| {
        let named = |entry: &&(Value, Value)| entry.0.as_string().is_some_and(|name| name == key);
        header.as_dict()?.iter().rfind(named).map(|entry| &entry.1)
    };
    let shape = field("shape").and_then(|shape| shape.as_tuple().or(shape.as_list()))?;
    let shape = shape.iter().map(|length| length.as_integer()?.try_into().ok());
    let descr = field("descr")?.as_string()?;
    let fortran_order = field("fortran_order")?.as_boolean()?;
    Some((descr.clone(), fortran_order, shape.collect::<Option<_>>()?))
}

/// `bytes` start a file of `len` bytes, and need not go on past its header.
pub(super) fn extent(bytes: &[u8], len: usize) -> Result<Extent> {
    let size = bytes.len();
    let cut = || error!(BadFormat, "it is truncated: its {size} bytes hold no whole .npy header");
    let (start, offset) = offsets(bytes).ok_or_else(cut)?;
    let version = bytes[MAGIC.len()];
    ensure!(matches!(version, 1..=3), BadFormat, "it is of version {version}; 1 to 3 can be read");
    ensure!(
        offset <= MAX_HEADER,
        BadFormat,
        "its header has {offset} bytes; the limit is {MAX_HEADER}"
    );
    let text = bytes.get(start..offset).ok_or_else(cut)?;
    // A plain array's header has one dict and one tuple. The parser's time is exponential in nesting.
    ensure!(
        text.iter().filter(|byte| b"{[(".contains(byte)).count() <= 2,
        BadDtype,
        "it holds a structured array; save one field of it as a plain array"
    );
    let (descr, fortran_order, shape) = fields(text).ok_or_else(|| {
        let shown = text[..text.len().min(SHOWN)].trim_ascii().escape_ascii().to_string();
        error!(BadFormat, "its .npy header is damaged: {}", shown.replace("\\'", "'"))
    })?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(dtype, _)) = TYPES.iter().find(|known| known.1 == code) else {
        return Err(match code.as_bytes().first() {
            Some(b'O') => foreign::objects(),
            _ => unknown_dtype(&descr, code),
        });
    };
    // NumPy would read the start of either file in silence.
    let data = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
    let end = offset.saturating_add(data);
    ensure!(
        !bytes.get(end..).is_some_and(|rest| rest.starts_with(MAGIC)),
        BadFormat,
        "it holds several arrays, saved one after another; save each to a file of its own"
    );
    let row = shape.iter().skip(1).fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
    let extra = len.saturating_sub(end);
    ensure!(
        extra < row.max(dtype.size()),
        BadFormat,
        "it is too long: {extra} bytes follow the shape {shape:?} that its header gives; if rows \
         were appended, the header must count them"
    );
    Ok(Extent {
        column_major: fortran_order && shape.len() > 1,
        big_endian: descr.starts_with('>') && dtype.size() > 1,
        ..Extent::row_major(dtype, shape, offset)
    })
}

fn unknown_dtype(descr: &str, code: &str) -> Error {
    let advice = match code.as_bytes() {
        [b'S' | b'U', ..] => "it holds strings, but a table holds numbers",
        [b'M' | b'm', ..] => "it holds times; save them with .view(\"int64\")",
        b"V1" | b"V2" | b"f1" => ".npy cannot name bfloat16 or float8; save those as .safetensors",
        _ => "convert it to one with .astype",
    };
    error!(BadDtype, "its dtype is {descr:?}, which is not a type of number that is read: {advice}")
}

/// The header of a row-major array, in version 1, padded to at least `least` bytes.
pub(super) fn header(dtype: DType, shape: &[usize], least: usize) -> Result<Vec<u8>> {
    let (_, code) = TYPES.iter().find(|known| known.0 == dtype).ok_or_else(|| {
        error!(BadDtype, "a .npy file cannot name {dtype}; end the name with .safetensors")
    })?;
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let lengths = Vec::from_iter(shape.iter().map(usize::to_string)).join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    let fields = format!("'descr': '{order}{code}', 'fortran_order': False");
    let mut text = format!("{{{fields}, 'shape': ({lengths}{comma}), }}").into_bytes();
    let start = MAGIC.len() + 4;
    let end = (start + text.len() + 1).next_multiple_of(ALIGNMENT).max(least);
    text.resize(end - start - 1, b' ');
    text.push(b'\n');
    Ok([MAGIC, &[1, 0], &(text.len() as u16).to_le_bytes(), &text].concat())
}
