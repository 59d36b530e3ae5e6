//! A gather whose first step is done: its ids are checked, and have become row numbers.
//!
//! It holds its table, so any thread can take the other steps later. That is what a gather in the
//! background needs.

use std::sync::Arc;

use super::Table;
use super::codec::Form;
use super::store::Store;
use super::tensor::Tensor;
use crate::array::Array;
use crate::cuda::Stream;
use crate::cuda::array::Output;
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
}

impl PlannedGather {
    /// Fails for a bad id.
    pub(crate) fn new(table: Arc<Table>, ids: &Array) -> Result<Self> {
        // The caller's memory may change at any time; this copy cannot.
        let values = memory::collect(arrays::ids(ids)?.iter().copied(), "ids")?;
        let rows = table.rows_of(&values, ids.shape())?.into_owned();
        let shape = [ids.shape(), table.row_shape()].concat();
        Ok(Self { table, rows: Arc::new(rows), shape })
    }

    /// Fails if [`Self::finish`] would refuse `out`.
    pub(crate) fn check_output(&self, out: Output) -> Result<()> {
        match out {
            Output::Host(out) => self.table.host_target(&self.shape, out).map(drop),
            Output::Device(out) => self.table.gpu_target(&self.shape, &out).map(drop),
        }
    }

    /// Brings any rows that are not in memory, and fills `out`. Work on a GPU is queued on `stream`.
    pub(crate) fn finish(&self, out: Output, stream: Stream) -> Result<()> {
        let Self { table, rows, shape } = self;
        match out {
            Output::Host(out) => table.serve(rows, table.host_target(shape, out)?),
            Output::Device(out) => {
                let address = table.gpu_target(shape, &out)?;
                table.read_to_gpu(&out.gpu.enter()?, rows, Form::Decoded, address, stream)
            }
        }
    }
}
