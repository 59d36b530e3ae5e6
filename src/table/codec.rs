//! The codec of a compressed table: what its stored rows stand for.
//!
//! Compressed rows are ordinary shards, of float16, bfloat16 or bytes. Tiers, files and messages
//! carry them as they are, and only the last gather decodes them. `simd` has the arithmetic.

use serde::{Deserialize, Serialize};

use super::shards::{Shards, row_bytes};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::simd::SCALE_BYTES;
pub use crate::simd::Storage;

/// The form in which a read gives rows. The two differ only for a compressed table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// As a gather gives them.
    Decoded,
    /// As they are held, which is how files and messages carry them.
    Stored,
}

pub(crate) const STORAGES: [Storage; 3] = [Storage::F16, Storage::BF16, Storage::Int8];
pub(super) const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

impl Storage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Int8 => "int8",
        }
    }

    /// The element type of encoded rows.
    pub(super) fn element(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Int8 => DType::U8,
        }
    }
}

/// Invariant: a row has at least one value, and `storage` is narrower than `dtype`, a float.
#[derive(Clone, PartialEq)]
pub(crate) struct Codec {
    storage: Storage,
    dtype: DType,
    /// Of a decoded row.
    row_shape: Vec<usize>,
    values: usize,
}

/// A codec in a handle or a file. The names and the order of the fields are those formats.
#[derive(Serialize, Deserialize)]
pub(crate) struct CodecRecord {
    storage: String,
    dtype: String,
    row_shape: Vec<usize>,
}

impl Codec {
    /// `None` if the table is in that form already.
    pub(super) fn new(storage: Storage, dtype: DType, shape: &[usize]) -> Result<Option<Self>> {
        let name = storage.name();
        ensure!(
            FLOATS.contains(&dtype),
            BadDtype,
            "storage is {name}, but the table has dtype {dtype}; only float16, bfloat16, float32 \
             and float64 can be compressed"
        );
        let values = row_bytes(dtype, shape)? / dtype.size();
        if dtype == storage.element() || values == 0 {
            return Ok(None);
        }
        ensure!(
            storage.element().size() < dtype.size(),
            BadDtype,
            "storage is {name}, which would make a table of {dtype} no smaller; use int8, or none"
        );
        Ok(Some(Self { storage, dtype, row_shape: shape[1..].to_vec(), values }))
    }

    /// The codec of `encoded`, after a check that the record describes those rows.
    pub(super) fn from_record(record: &CodecRecord, encoded: &Shards) -> Result<Self> {
        let CodecRecord { storage, dtype, row_shape } = record;
        let known_storage = STORAGES.into_iter().find(|known| known.name() == storage);
        let known_dtype = FLOATS.into_iter().find(|known| known.to_string() == *dtype);
        let (storage, dtype) = known_storage.zip(known_dtype).ok_or_else(|| {
            error!(BadFormat, "it holds {dtype:?} as {storage:?}, which this rowfeed cannot read")
        })?;
        let codec = Self::new(storage, dtype, &[&[encoded.len()], &row_shape[..]].concat());
        let fits = |codec: &Self| {
            encoded.unconverted.is_none()
                && encoded.dtype() == storage.element()
                && encoded.shape() == codec.encoded_shape(encoded.len())
        };
        codec.ok().flatten().filter(fits).ok_or_else(|| {
            error!(
                BadFormat,
                "it is damaged: {} rows of shape {:?} are not the {} form of the {dtype} rows that \
                 it describes",
                encoded.dtype(),
                encoded.row_shape(),
                storage.name()
            )
        })
    }

    pub(crate) fn record(&self) -> CodecRecord {
        CodecRecord {
            storage: self.storage.name().into(),
            dtype: self.dtype.to_string(),
            row_shape: self.row_shape.clone(),
        }
    }

    pub(crate) fn storage(&self) -> Storage {
        self.storage
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        &self.row_shape
    }

    /// The number of values in a row.
    pub(crate) fn values(&self) -> usize {
        self.values
    }

    /// The bytes in a decoded row.
    pub(crate) fn row_bytes(&self) -> usize {
        self.values * self.dtype.size()
    }

    /// The shape of that many encoded rows.
    pub(super) fn encoded_shape(&self, rows: usize) -> Vec<usize> {
        match self.storage {
            Storage::Int8 => vec![rows, SCALE_BYTES + self.values],
            _ => [&[rows], self.row_shape()].concat(),
        }
    }

    /// Fails at the first value that cannot be held. `values` are those of `row`, as f32.
    pub(super) fn check(&self, number: usize, row: &[u8], values: &[f32]) -> Result<()> {
        let storage = self.storage.name();
        let limit = self.storage.overflow();
        for (i, &value) in values.iter().enumerate() {
            let exact: f64 = match self.dtype {
                DType::F64 => bytemuck::pod_read_unaligned(&row[8 * i..][..8]),
                _ => value.into(),
            };
            let wider = if self.storage == Storage::F16 { "bf16" } else { "no storage" };
            ensure!(
                value.abs() < limit || !exact.is_finite(),
                InvalidArgument,
                "value {i} of row {number} is {exact:e}, too large for storage {storage}; scale \
                 the rows, or use {wider}"
            );
            ensure!(
                exact.is_finite() || self.storage != Storage::Int8,
                InvalidArgument,
                "value {i} of row {number} is {exact}, which storage int8 cannot hold; replace it, \
                 or use f16 or bf16"
            );
        }
        Ok(())
    }
}
