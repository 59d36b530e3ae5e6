//! The lookup of one batch: from its ids to its rows in each of a loader's tables.
//!
//! It runs on one thread. That first sends the requests of all partitioned tables, so that the
//! network works while the other tables are read from their disks.

use std::sync::Arc;
use std::time::Duration;

use super::batch::{Batch, BatchRows};
use super::gpu_memory::BatchMemoryPool;
use super::source::{BatchIds, BatchPlace};
use crate::array::{ArrayMut, byte_size};
use crate::cuda::array::{DeviceArray, Input, Output};
use crate::cuda::{RecordedEvent, Stream};
use crate::error::{Error, Result};
use crate::fetch::Fetch;
use crate::host::scratch::Scratch;
use crate::partitioned::Partitioned;
use crate::table::{PlannedGather, Table};

#[derive(Clone)]
pub(crate) struct LoaderTable {
    name: Option<String>,
    /// Of a partitioned table, the local store, whose rows are like all the others.
    table: Arc<Table>,
    parts: Option<Arc<Partitioned>>,
}

impl LoaderTable {
    /// `name` is for messages.
    pub(crate) fn local(table: Arc<Table>, name: Option<&str>) -> Self {
        Self { name: name.map(String::from), table, parts: None }
    }

    pub(crate) fn partitioned(parts: &Arc<Partitioned>, name: &str) -> Result<Self> {
        let table = parts.table(name)?.store.clone().into();
        Ok(Self { name: Some(name.into()), table, parts: Some(parts.clone()) })
    }

    /// Says which table an error is about. A partitioned store does so itself.
    fn blame(&self, error: Error) -> Error {
        match (&self.name, &self.parts) {
            (Some(name), None) => error.about(format_args!("table '{name}'")),
            _ => error,
        }
    }
}

enum StartedLookup {
    Local(PlannedGather),
    Remote(Fetch),
}

/// All that the lookups of one loader share.
#[derive(Clone)]
pub(super) struct BatchLookup {
    pub(super) tables: Vec<LoaderTable>,
    /// Without one, rows go to the host.
    pub(super) gpu_memory: Option<Arc<BatchMemoryPool>>,
    /// For each fetch from other ranks.
    pub(super) timeout: Duration,
}

impl BatchLookup {
    /// A batch for each table, given the ids for each.
    pub(super) fn run(&self, place: BatchPlace, ids: &[Arc<BatchIds>]) -> Result<Vec<Batch>> {
        let mut started = Vec::new();
        for (table, ids) in self.tables.iter().zip(ids) {
            started.push(self.start(table, ids).map_err(|error| table.blame(error))?);
        }
        let mut batches = Vec::from_iter(ids.iter().map(|_| None));
        for remote in [false, true] {
            for (i, table) in self.tables.iter().enumerate() {
                if table.parts.is_some() == remote {
                    let batch = self.finish(&table.table, &started[i], place, &ids[i]);
                    batches[i] = Some(batch.map_err(|error| table.blame(error))?);
                }
            }
        }
        Ok(batches.into_iter().flatten().collect())
    }

    fn start(&self, table: &LoaderTable, ids: &BatchIds) -> Result<StartedLookup> {
        match (&table.parts, &table.name) {
            (Some(parts), Some(name)) => {
                let ids = Input::Host(ids.array());
                parts.fetch(name, &ids, self.timeout, Stream::LEGACY).map(StartedLookup::Remote)
            }
            _ => PlannedGather::new(table.table.clone(), &ids.array()).map(StartedLookup::Local),
        }
    }

    fn finish(
        &self,
        table: &Table,
        started: &StartedLookup,
        place: BatchPlace,
        ids: &Arc<BatchIds>,
    ) -> Result<Batch> {
        let fill = |out: Output, stream: Stream| match started {
            StartedLookup::Local(gather) => gather.finish(out, stream),
            StartedLookup::Remote(fetch) => fetch.read(out, stream),
        };
        let dtype = table.dtype();
        let shape = [&ids.shape, table.row_shape()].concat();
        let bytes = byte_size(dtype, &shape)?;
        let rows = match &self.gpu_memory {
            None => {
                let mut rows = Scratch::new(bytes)?;
                let out = ArrayMut::from_bytes(&mut rows, dtype, &shape)?;
                fill(Output::Host(out), Stream::LEGACY)?;
                BatchRows::Host(rows)
            }
            Some(pool) => {
                let stream = pool.stream_of(place.step);
                let rows = pool.take(bytes, self.tables.len(), stream)?;
                let out = DeviceArray::over(pool.gpu, rows.memory(), dtype, &shape)?;
                fill(Output::Device(out), stream)?;
                let filled = RecordedEvent::record(pool.gpu.ordinal, stream)?;
                BatchRows::Gpu(rows, filled.expect("nobody captures a stream of ours"))
            }
        };
        Ok(Batch { place, ids: ids.clone(), dtype, shape, rows })
    }
}
