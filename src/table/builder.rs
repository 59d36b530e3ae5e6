//! Fills a table in shared memory block by block, so that a huge one is never held twice.
//!
//! The builder notes which rows each block covers, and refuses to finish while any is missing.

use std::collections::BTreeMap;

use super::row_loop::copy_array;
use super::shards::row_bytes;
use super::tensor::Tensor;
use crate::cuda::array::Input;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::fork::Process;
use crate::host::shared::SharedMemory;

pub(crate) struct TensorBuilder {
    dtype: DType,
    shape: Vec<usize>,
    row_bytes: usize,
    /// `None` once finished.
    memory: Option<SharedMemory>,
    /// The end of the longest block written at each first row.
    written: BTreeMap<usize, usize>,
    owner: Process,
}

impl TensorBuilder {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let row_bytes = row_bytes(dtype, shape)?;
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            row_bytes,
            memory: Some(SharedMemory::new(shape[0] * row_bytes)?),
            written: BTreeMap::new(),
            owner: Process::current(),
        })
    }

    fn memory(&mut self) -> Result<&mut SharedMemory> {
        // A child's writes would land in the parent's table, even after it is finished.
        ensure!(
            self.owner == Process::current(),
            InvalidArgument,
            "a builder works only in the process that made it, not in a forked child"
        );
        self.memory
            .as_mut()
            .ok_or_else(|| error!(InvalidArgument, "the builder is already finished"))
    }

    /// Copies `rows` into the table from `first_row` on.
    pub(crate) fn write(&mut self, first_row: i64, rows: &Input) -> Result<()> {
        let on_host = rows.settled_on_host()?;
        let rows = on_host.array();
        ensure!(
            rows.dtype() == self.dtype,
            BadDtype,
            "rows has dtype {}, but the table has {}",
            rows.dtype(),
            self.dtype
        );
        ensure!(
            rows.shape().get(1..) == self.shape.get(1..),
            InvalidArgument,
            "rows has shape {:?}, which is no block of a table of shape {:?}",
            rows.shape(),
            self.shape
        );
        let count = rows.shape()[0];
        let total = self.shape[0];
        let bytes = self.row_bytes;
        let first = usize::try_from(first_row).ok().filter(|first| first + count <= total);
        let first = first.ok_or_else(|| {
            error!(
                BadId,
                "first_row is {first_row}, so {count} rows do not fit the table's {total}"
            )
        })?;
        let block = &mut self.memory()?.bytes_mut()[first * bytes..][..count * bytes];
        copy_array(rows, block)?;
        let end = self.written.entry(first).or_default();
        *end = (first + count).max(*end);
        Ok(())
    }

    /// Fails, and changes nothing, while a row has not been written.
    pub(crate) fn finish(&mut self) -> Result<Tensor> {
        self.memory()?;
        let mut filled = 0;
        for (&first, &end) in self.written.iter().chain([(&self.shape[0], &self.shape[0])]) {
            ensure!(
                first <= filled,
                InvalidArgument,
                "rows {filled} to {} have not been written; write them and finish again",
                first - 1
            );
            filled = filled.max(end);
        }
        let memory = self.memory.take().expect("checked above");
        Tensor::from_shared(memory, self.dtype, &self.shape)
    }
}
