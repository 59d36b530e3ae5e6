//! Compressed tables: a tensor of encoded rows, and the codec that says what they stand for.

use serde::{Deserialize, Serialize};

use super::{COPY_TASK, Tensor, row_bytes};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;
use crate::host::{memory, parallel};
pub(crate) use crate::simd::Storage;
use crate::simd::{self, InstructionSet, SCALE_BYTES};

pub(crate) const STORAGES: [Storage; 3] = [Storage::F16, Storage::BF16, Storage::Int8];
const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

impl Storage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Int8 => "int8",
        }
    }

    /// The element type of a tensor of encoded rows.
    fn element(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Int8 => DType::U8,
        }
    }
}

/// Invariant: a row has at least one value, and `storage` is narrower than `dtype`, a float.
#[derive(Clone)]
pub(crate) struct Codec {
    storage: Storage,
    dtype: DType,
    /// Of the decoded table.
    shape: Vec<usize>,
    values: usize,
}

/// A codec in a handle or a file. The names and the order of the fields are those formats.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct CodecRecord {
    storage: String,
    dtype: String,
    row_shape: Vec<usize>,
}

impl Codec {
    /// `None` if the table is in that form already.
    fn new(storage: Storage, dtype: DType, shape: &[usize]) -> Result<Option<Self>> {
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
        Ok(Some(Self { storage, dtype, shape: shape.to_vec(), values }))
    }

    /// The codec of `encoded`, after a check that the record describes those rows.
    pub(crate) fn from_record(record: &CodecRecord, encoded: &Tensor) -> Result<Self> {
        let CodecRecord { storage, dtype, row_shape } = record;
        let known = STORAGES.into_iter().find(|known| known.name() == storage);
        let known = known.zip(FLOATS.into_iter().find(|known| known.to_string() == *dtype));
        let (storage, dtype) = known.ok_or_else(|| {
            error!(BadFormat, "it holds {dtype:?} as {storage:?}, which this rowfeed cannot read")
        })?;
        let codec = Self::new(storage, dtype, &[&[encoded.len()], &row_shape[..]].concat());
        let fits = |codec: &Self| {
            encoded.dtype == storage.element() && encoded.shape == codec.encoded_shape()
        };
        codec.ok().flatten().filter(fits).ok_or_else(|| {
            let (name, found, shape) = (storage.name(), encoded.dtype, encoded.row_shape());
            error!(
                BadFormat,
                "it is damaged: {found} rows of shape {shape:?} are not the {name} form of the \
                 {dtype} rows that it describes"
            )
        })
    }

    /// [`Self::from_record`] for a record in a file.
    pub(crate) fn from_json(text: &str, encoded: &Tensor) -> Result<Self> {
        let record = serde_json::from_str(text).map_err(|cause| {
            error!(BadFormat, "the description of its rows is damaged: {cause}")
        })?;
        Self::from_record(&record, encoded)
    }

    pub(crate) fn record(&self) -> CodecRecord {
        let (storage, dtype) = (self.storage.name().into(), self.dtype.to_string());
        CodecRecord { storage, dtype, row_shape: self.shape[1..].to_vec() }
    }

    pub(crate) fn storage(&self) -> Storage {
        self.storage
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values in a row.
    pub(crate) fn values(&self) -> usize {
        self.values
    }

    /// The bytes in a decoded row.
    pub(crate) fn row_bytes(&self) -> usize {
        self.values * self.dtype.size()
    }

    fn encoded_shape(&self) -> Vec<usize> {
        match self.storage {
            Storage::Int8 => vec![self.shape[0], SCALE_BYTES + self.values],
            _ => self.shape.clone(),
        }
    }

    /// Fails at the first value that cannot be held. `values` are those of `row`, as f32.
    fn check(&self, number: usize, row: &[u8], values: &[f32]) -> Result<()> {
        let (storage, limit) = (self.storage.name(), self.storage.overflow());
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

impl Tensor {
    /// This table, which is on the host, encoded in shared memory; or `None` if it is in that form
    /// already. Errors name row `i` as `number(i)`.
    pub(crate) fn encode(
        &self,
        storage: Storage,
        number: impl Fn(usize) -> usize + Sync,
    ) -> Result<Option<(Self, Codec)>> {
        let Some(codec) = Codec::new(storage, self.dtype, &self.shape)? else { return Ok(None) };
        let (set, shape) = (InstructionSet::chosen()?, codec.encoded_shape());
        let (bytes, step) =
            (row_bytes(storage.element(), &shape)?, COPY_TASK.div_ceil(self.row_bytes));
        let mut memory = SharedMemory::new(self.len() * bytes)?;
        let tasks =
            parallel::ranges(self.len(), step).zip(memory.bytes_mut().chunks_mut(step * bytes));
        let start = || memory::zeroed::<f32>(codec.values, "a row");
        self.ensure_unchanged()?;
        parallel::fold(tasks, start, |values, (rows, out)| {
            for ((i, row), out) in
                rows.clone().zip(self.rows(rows)).zip(out.chunks_exact_mut(bytes))
            {
                simd::to_f32(set, self.dtype, row, values);
                if !simd::encode(set, storage, values, out) {
                    codec.check(number(i), row, values)?;
                }
            }
            Ok(())
        })?;
        self.ensure_unchanged()?;
        Ok(Some((Self::from_shared(memory, storage.element(), &shape)?, codec)))
    }

    /// A decoded copy of these encoded rows, in shared memory.
    pub(crate) fn decode(&self, codec: &Codec) -> Result<Self> {
        const ROWS_AT_ONCE: usize = 1 << 20;
        let bytes = codec.row_bytes();
        let mut memory = SharedMemory::new(self.len() * bytes)?;
        fallback!(
            "compressed rows are used as a plain table, so a decoded copy of {} bytes is made",
            self.len() * bytes
        );
        for rows in parallel::ranges(self.len(), ROWS_AT_ONCE) {
            let out = &mut memory.bytes_mut()[rows.start * bytes..rows.end * bytes];
            let numbers = memory::collect(rows.map(|row| row as i64), "decoding")?;
            self.decode_rows(codec, &numbers, out)?;
        }
        Self::from_shared(memory, codec.dtype, &codec.shape)
    }
}
