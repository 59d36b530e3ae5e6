//! A gather whose first step is done: its ids are checked, and have become row numbers.
//!
//! It holds its table, so any thread can take the other steps later. That is what a gather in the
//! background needs.

use std::sync::Arc;

use super::Table;
use super::format::{GatherOptions, RowFormat};
use super::store::Store;
use super::tensor::Tensor;
use crate::array::Array;
use crate::cuda::array::Output;
use crate::cuda::{NvtxRange, Stream};
use crate::error::Result;
use crate::host::{arrays, memory};

impl From<Tensor> for Arc<Table> {
    fn from(tensor: Tensor) -> Self {
        tensor.0
    }
}

impl From<Store> for Arc<Table> {
    fn from(store: Store) -> Self {
        store.0
    }
}

pub(crate) struct PlannedGather {
    pub(crate) table: Arc<Table>,
    /// The row of each id.
    pub(crate) rows: Arc<Vec<i64>>,
    /// The shape of the result.
    shape: Vec<usize>,
    format: RowFormat,
}

impl PlannedGather {
    /// Fails for a bad id.
    pub(crate) fn new(table: Arc<Table>, ids: &Array, options: &GatherOptions) -> Result<Self> {
        let format = table.format(options)?;
        // The caller's memory may change at any time; this copy cannot.
        let values = memory::collect(arrays::ids(ids)?.iter().copied(), "ids")?;
        let rows = table.rows_of(&values, ids.shape(), &format)?.into_owned();
        let shape = [ids.shape(), table.row_shape()].concat();
        Ok(Self { table, rows: Arc::new(rows), shape, format })
    }

    /// Fails if [`Self::finish`] would refuse `out`.
    pub(crate) fn check_output(&self, out: Output) -> Result<()> {
        match out {
            Output::Host(out) => self.table.host_target(&self.shape, &self.format, out).map(drop),
            Output::Device(out) => self.table.gpu_target(&self.shape, &self.format, &out).map(drop),
        }
    }

    /// Brings any rows that are not in memory, and fills `out`. Work on a GPU is queued on `stream`.
    pub(crate) fn finish(&self, out: Output, stream: Stream) -> Result<()> {
        let _range = NvtxRange::push(c"rowfeed gather");
        let Self { table, rows, shape, format } = self;
        match out {
            Output::Host(out) => table.serve(rows, format, table.host_target(shape, format, out)?),
            Output::Device(out) => {
                let target = table.gpu_target(shape, format, &out)?;
                table.read_to_gpu(&out.gpu.enter()?, rows, &target, stream)
            }
        }
    }
}
