//! Makes compressed copies of tensors, and plain copies of compressed ones.
//!
//! Both read their source a block at a time, so neither holds more than its result.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, Form, Storage};
use super::row_loop::fill_in_parallel;
use super::shards::{Shards, row_bytes};
use super::tensor::Tensor;
use crate::error::{Result, error};
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;
use crate::host::{memory, parallel};
use crate::simd::{self, InstructionSet};

/// Bytes of rows that one task compresses.
const TASK_BYTES: usize = 1 << 20;

/// What one thread needs to compress rows.
struct EncodeBuffers {
    block: Vec<u8>,
    /// One row.
    values: Vec<f32>,
}

impl Tensor {
    /// These stored rows, taken as the compressed form that a file's record describes.
    pub(crate) fn with_codec(&self, json: &str) -> Result<Self> {
        let record = serde_json::from_str(json).map_err(|cause| {
            error!(BadFormat, "the description of its rows is damaged: {cause}")
        })?;
        let codec = Codec::from_record(&record, &self.shards)?;
        Ok(Self::over(self.shards.clone(), Some(codec)))
    }

    /// These rows, compressed into shared memory if there is a `storage` that makes them smaller,
    /// and otherwise plain. Errors name row `i` as `number(i)`.
    pub(crate) fn stored_as(
        &self,
        storage: Option<Storage>,
        number: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<Self> {
        let Some(storage) = storage else { return self.decoded() };
        match Codec::new(storage, self.dtype(), self.shape())? {
            Some(codec) => self.encoded(codec, number),
            None => self.decoded(),
        }
    }

    fn encoded(&self, codec: Codec, number: &(dyn Fn(usize) -> usize + Sync)) -> Result<Self> {
        let set = InstructionSet::chosen()?;
        let storage = codec.storage();
        let shape = codec.encoded_shape(self.len());
        let encoded_bytes = row_bytes(storage.element(), &shape)?;
        let mut memory = SharedMemory::new(self.len() * encoded_bytes)?;

        let step = TASK_BYTES.div_ceil(self.row_bytes());
        let outs = memory.bytes_mut().chunks_mut(step * encoded_bytes);
        let tasks = parallel::ranges(self.len(), step).zip(outs);
        let start = || {
            Ok(EncodeBuffers {
                block: memory::zeroed(step.min(self.len()) * self.row_bytes(), "a block of rows")?,
                values: memory::zeroed(codec.values(), "a row")?,
            })
        };
        let encode = |buffers: &mut EncodeBuffers, (rows, out): (Range<usize>, &mut [u8])| {
            let block = self.block(rows.clone(), Form::Decoded, &mut buffers.block)?;
            let pairs =
                block.chunks_exact(self.row_bytes()).zip(out.chunks_exact_mut(encoded_bytes));
            for (i, (row, out)) in rows.zip(pairs) {
                simd::to_f32(set, self.dtype(), row, &mut buffers.values);
                if !simd::encode(set, storage, &buffers.values, out) {
                    codec.check(number(i), row, &buffers.values)?;
                }
            }
            Ok(())
        };
        self.while_unchanged(|| parallel::fold(tasks, start, encode))?;
        let shards = Shards::from_shared(memory, storage.element(), &shape)?;
        Ok(Self::over(Arc::new(shards), Some(codec)))
    }

    /// This tensor, or if it is compressed, a decoded copy in shared memory.
    pub(super) fn decoded(&self) -> Result<Self> {
        if self.codec.is_none() {
            return Ok(self.clone());
        }
        let bytes = self.len() * self.row_bytes();
        let mut memory = SharedMemory::new(bytes)?;
        fallback!(
            "compressed rows go into a table without their storage, so a decoded copy of {bytes} \
             bytes is made"
        );
        self.while_unchanged(|| {
            fill_in_parallel(memory.bytes_mut(), self.row_bytes(), |rows, out| {
                // Decoded rows are never lent, so they land in `out`.
                self.block(rows, Form::Decoded, out).map(drop)
            })
        })?;
        Self::from_shared(memory, self.dtype(), self.shape())
    }
}
