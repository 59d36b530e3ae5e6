//! What a gather makes of a stored row: its dtype in the output, and the row of an absent id.
//!
//! Decoding a compressed row and converting a plain one are the same work. So a [`RowFormat`] says
//! both at once, for the host's loop and for a GPU's kernel.

use std::num::NonZero;

use half::{bf16, f16};

use super::codec::{Codec, FLOATS, Storage};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::simd::SCALE_BYTES;

/// The row number of an id that is absent. A gather that has a `missing` value takes it.
pub(crate) const ABSENT: i64 = -1;

/// The options of [`Table::lookup`](crate::Table::lookup).
///
/// ```
/// use rowfeed::{DType, GatherOptions, Stream, Tensor};
///
/// let tensor = Tensor::new(&[0.5f32, 1.5])?;
/// let mut options = GatherOptions::default();
/// options.dtype = Some(DType::F64);
/// options.missing = Some(-1.0);
/// let mut out = [0.0f64; 2];
/// tensor.lookup(&[1, 9], &options, &mut out, Stream::default())?;
/// assert_eq!(out, [1.5, -1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct GatherOptions {
    /// The float type to which a float table's rows are converted.
    pub dtype: Option<DType>,
    /// Each value in the row of an absent id. Without it, such an id is an error.
    pub missing: Option<f64>,
    /// The most multiprocessors that a gather on a GPU occupies.
    pub max_sms: Option<NonZero<usize>>,
}

/// The values of a stored row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoredValues {
    Plain(DType),
    /// Codes and their scale. Their products are first rounded to the table's dtype.
    Int8(DType),
}

/// One value of the output, repeated to fill the bytes of the widest dtype.
pub(super) type Fill = [u8; 16];

#[derive(Clone, Copy)]
pub(crate) struct RowFormat {
    pub(super) stored: StoredValues,
    /// Of the output.
    pub(crate) dtype: DType,
    /// In a row.
    pub(super) values: usize,
    pub(super) fill: Option<Fill>,
    /// It changes no byte, but goes wherever the format does.
    pub(super) max_sms: Option<NonZero<usize>>,
}

impl RowFormat {
    /// Rows that are copied as they are.
    pub(super) fn plain(dtype: DType, values: usize) -> Self {
        Self { stored: StoredValues::Plain(dtype), dtype, values, fill: None, max_sms: None }
    }

    /// The same for rows of that size, whatever they hold.
    pub(crate) fn bytes(row_bytes: usize) -> Self {
        Self::plain(DType::U8, row_bytes)
    }

    /// Compressed rows, which are decoded to their table's dtype.
    pub(super) fn decoding(codec: &Codec) -> Self {
        let stored = match codec.storage() {
            Storage::Int8 => StoredValues::Int8(codec.dtype()),
            floats => StoredValues::Plain(floats.element()),
        };
        Self { stored, ..Self::plain(codec.dtype(), codec.values()) }
    }

    pub(super) fn with(mut self, options: &GatherOptions) -> Result<Self> {
        if let Some(dtype) = options.dtype.filter(|&dtype| dtype != self.dtype) {
            ensure!(
                FLOATS.contains(&dtype) && FLOATS.contains(&self.dtype),
                BadDtype,
                "dtype is {dtype} and the table has {}, but a gather converts only between \
                 float16, bfloat16, float32 and float64",
                self.dtype
            );
            self.dtype = dtype;
        }
        self.fill = options.missing.map(|value| fill(self.dtype, value)).transpose()?;
        self.max_sms = options.max_sms;
        Ok(self)
    }

    /// Whether the output's values have other bytes than the stored ones.
    pub(super) fn converts(&self) -> bool {
        self.stored != StoredValues::Plain(self.dtype)
    }

    /// Whether an id may be absent.
    pub(crate) fn fills(&self) -> bool {
        self.fill.is_some()
    }

    /// The bytes in a row of the output.
    pub(crate) fn row_bytes(&self) -> usize {
        self.values * self.dtype.size()
    }

    pub(super) fn stored_row_bytes(&self) -> usize {
        match self.stored {
            StoredValues::Plain(dtype) => self.values * dtype.size(),
            StoredValues::Int8(_) => SCALE_BYTES + self.values,
        }
    }
}

/// Where a gather on a GPU puts its rows, and in what format.
#[derive(Clone, Copy)]
pub(crate) struct GpuTarget {
    pub(crate) address: u64,
    /// The bytes from one row to the next.
    pub(crate) stride: usize,
    pub(crate) format: RowFormat,
}

impl GpuTarget {
    /// Rows of that size that are copied as they are, end to end.
    pub(crate) fn bytes(address: u64, row_bytes: usize) -> Self {
        Self { address, stride: row_bytes, format: RowFormat::bytes(row_bytes) }
    }
}

fn fill(dtype: DType, value: f64) -> Result<Fill> {
    let element = element(dtype, value).ok_or_else(|| {
        error!(InvalidArgument, "missing is {value}, which rows of {dtype} cannot be filled with")
    })?;
    Ok(std::array::from_fn(|i| element[i % element.len()]))
}

/// The bytes of `value` as a `dtype`. A float is rounded, but must not become infinite.
fn element(dtype: DType, value: f64) -> Option<Vec<u8>> {
    let single = value as f32;
    let float = |rounded: f32, bytes: &[u8]| {
        (rounded.is_finite() == value.is_finite()).then(|| bytes.to_vec())
    };
    let integer = |least: i128, end: i128| {
        let whole = value as i128;
        let fits = whole as f64 == value && (least..end).contains(&whole);
        fits.then(|| whole.to_le_bytes()[..dtype.size()].to_vec())
    };
    let bits = 8 * dtype.size();
    match dtype {
        DType::F16 => float(f16::from_f32(single).into(), &f16::from_f32(single).to_le_bytes()),
        DType::BF16 => float(bf16::from_f32(single).into(), &bf16::from_f32(single).to_le_bytes()),
        DType::F32 => float(single, &single.to_le_bytes()),
        DType::F64 => Some(value.to_le_bytes().into()),
        DType::C64 => float(single, [single, 0.0].map(f32::to_le_bytes).as_flattened()),
        DType::C128 => Some([value, 0.0].map(f64::to_le_bytes).concat()),
        DType::Bool => integer(0, 2),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            integer(-1 << (bits - 1), 1 << (bits - 1))
        }
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => integer(0, 1 << bits),
        // Of the float8 types only zero is written, which this one lacks.
        DType::F8E8M0 => None,
        DType::F8E4M3 | DType::F8E4M3Fnuz | DType::F8E5M2 | DType::F8E5M2Fnuz => integer(0, 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_value_must_be_one_that_the_dtype_has() {
        assert_eq!(element(DType::I16, -2.0).unwrap(), [0xfe, 0xff]);
        assert_eq!(element(DType::U8, 255.0).unwrap(), [255]);
        assert_eq!(element(DType::F16, f64::NEG_INFINITY).unwrap(), [0, 0xfc]);
        assert_eq!(element(DType::C64, 2.0).unwrap(), [0, 0, 0, 0x40, 0, 0, 0, 0]);
        let refused = [
            (DType::U8, -1.0),
            (DType::I8, 128.0),
            (DType::I32, 0.5),
            (DType::I64, f64::NAN),
            (DType::Bool, 2.0),
            (DType::F16, 1e6),
            (DType::F32, 1e300),
            (DType::F8E4M3, 1.0),
        ];
        for (dtype, value) in refused {
            assert!(element(dtype, value).is_none(), "{value} as {dtype}");
        }
    }
}
