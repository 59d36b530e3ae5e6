//! The lookup of one batch: from its ids to its rows in each of a loader's tables.
//!
//! It runs on one thread. That first sends the requests of all partitioned tables, so that the
//! network works while the other tables are read from their disks.

use std::sync::Arc;
use std::time::Duration;

use super::batch::{Batch, BatchRows, LookedUp};
use super::gpu_memory::{BatchMemoryPool, GpuRows};
use super::neighbors::{NeighborStep, follow_sample};
use super::source::{BatchIds, BatchPlace};
use super::tables::{LoaderOutput, LoaderTable};
use crate::array::{ArrayMut, byte_size};
use crate::cuda::array::{DeviceArray, Input, Output};
use crate::cuda::{RecordedEvent, Stream};
use crate::error::Result;
use crate::fetch::Fetch;
use crate::host::scratch::Scratch;
use crate::table::PlannedGather;

enum StartedLookup {
    Local(PlannedGather),
    Remote(Fetch),
}

impl StartedLookup {
    fn fill(&self, out: Output, stream: Stream) -> Result<()> {
        match self {
            Self::Local(gather) => gather.finish(out, stream),
            Self::Remote(fetch) => fetch.read(out, stream),
        }
    }
}

/// The memory of a batch that is being filled.
enum BatchMemory {
    Host(Scratch),
    /// With the stream that fills it.
    Gpu(GpuRows, Stream),
}

/// One output of a batch, whose lookups are under way.
struct StartedOutput<'a> {
    output: &'a LoaderOutput,
    /// For each of its tables.
    lookups: Vec<StartedLookup>,
    ids: &'a Arc<BatchIds>,
    shape: Vec<usize>,
    memory: BatchMemory,
}

impl StartedOutput<'_> {
    /// Copies in the rows of its partitioned tables, or those of its others.
    fn fill(&mut self, remote: bool) -> Result<()> {
        let dtype = self.output.dtype();
        for (i, (table, lookup)) in self.output.tables.iter().zip(&self.lookups).enumerate() {
            if table.parts.is_some() != remote {
                continue;
            }
            let column = self.output.first_column(i);
            let row_shape = table.table.row_shape();
            let filled = match &mut self.memory {
                BatchMemory::Host(bytes) => {
                    let mut all = ArrayMut::from_bytes(bytes, dtype, &self.shape)?;
                    let out = match column {
                        Some(first) => all.columns(first, row_shape),
                        None => all,
                    };
                    lookup.fill(Output::Host(out), Stream::LEGACY)
                }
                BatchMemory::Gpu(rows, stream) => {
                    let all = DeviceArray::over(rows.gpu, rows.memory(), dtype, &self.shape)?;
                    let out = match column {
                        Some(first) => all.columns(first, row_shape),
                        None => all,
                    };
                    lookup.fill(Output::Device(out), *stream)
                }
            };
            filled.map_err(|error| table.blame(error))?;
        }
        Ok(())
    }

    fn into_batch(self, place: BatchPlace) -> Result<Batch> {
        let rows = match self.memory {
            BatchMemory::Host(rows) => BatchRows::Host(rows),
            BatchMemory::Gpu(rows, stream) => {
                let filled = RecordedEvent::record(rows.gpu.ordinal, stream)?;
                BatchRows::Gpu(rows, filled.expect("nobody captures a stream of ours"))
            }
        };
        Ok(Batch {
            place,
            ids: self.ids.clone(),
            dtype: self.output.dtype(),
            shape: self.shape,
            rows,
        })
    }
}

/// All that the lookups of one loader share.
#[derive(Clone)]
pub(super) struct BatchLookup {
    pub(super) outputs: Vec<LoaderOutput>,
    pub(super) neighbors: Option<Arc<NeighborStep>>,
    /// Without one, rows go to the host.
    pub(super) gpu_memory: Option<Arc<BatchMemoryPool>>,
    /// For each fetch from other ranks.
    pub(super) timeout: Duration,
}

impl BatchLookup {
    /// `ids` has the source's ids for each output. With a graph, those of the first are the seeds.
    pub(super) fn run(&self, place: BatchPlace, ids: &[Arc<BatchIds>]) -> Result<LookedUp> {
        let Some(neighbors) = &self.neighbors else {
            return Ok(LookedUp { batches: self.look_up(place, ids)?, sample: None });
        };
        let sample = neighbors.sample(place, &ids[0])?;
        let mut ids = ids.to_vec();
        follow_sample(&sample, self.outputs.iter().map(|output| output.by), &mut ids)?;
        Ok(LookedUp { batches: self.look_up(place, &ids)?, sample: Some(sample) })
    }

    /// A batch for each output, given the ids for each.
    fn look_up(&self, place: BatchPlace, ids: &[Arc<BatchIds>]) -> Result<Vec<Batch>> {
        let mut started = Vec::new();
        for (output, ids) in self.outputs.iter().zip(ids) {
            started.push(self.start_output(output, place, ids)?);
        }
        for remote in [false, true] {
            started.iter_mut().try_for_each(|output| output.fill(remote))?;
        }
        started.into_iter().map(|output| output.into_batch(place)).collect()
    }

    fn start_output<'a>(
        &self,
        output: &'a LoaderOutput,
        place: BatchPlace,
        ids: &'a Arc<BatchIds>,
    ) -> Result<StartedOutput<'a>> {
        let start = |table| self.start(table, ids).map_err(|error| table.blame(error));
        let lookups = output.tables.iter().map(start).collect::<Result<_>>()?;
        let shape = [&ids.shape[..], &output.row_shape()].concat();
        let bytes = byte_size(output.dtype(), &shape)?;
        let memory = match &self.gpu_memory {
            None => BatchMemory::Host(Scratch::new(bytes)?),
            Some(pool) => {
                let stream = pool.stream_of(place.step);
                BatchMemory::Gpu(pool.take(bytes, self.outputs.len(), stream)?, stream)
            }
        };
        Ok(StartedOutput { output, lookups, ids, shape, memory })
    }

    fn start(&self, table: &LoaderTable, ids: &BatchIds) -> Result<StartedLookup> {
        let options = &table.options;
        match (&table.parts, &table.name) {
            (Some(parts), Some(name)) => {
                let ids = Input::Host(ids.array());
                parts
                    .fetch(name, &ids, options, self.timeout, Stream::LEGACY)
                    .map(StartedLookup::Remote)
            }
            _ => PlannedGather::new(table.table.clone(), &ids.array(), options)
                .map(StartedLookup::Local),
        }
    }
}
