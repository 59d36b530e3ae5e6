//! One step of clustering over a fixed table, for callers who write their own loop.
//!
//! The rows are checked once, when the assigner is made. Each `assign` then makes an engine, runs
//! one pass, and adds up the ranks' sums. Arrays on a GPU are read and filled by way of the host.

use std::sync::Arc;

use super::dataset::Dataset;
use super::input;
use crate::array::{Array, ArrayMut};
use crate::comm::{Alone, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output, StagedOutput};
use crate::distance::Metric;
use crate::error::{Result, ensure};
use crate::host::{arrays, memory, parallel};
use crate::table::Tensor;

/// Labels a table's rows with their nearest centroids, and adds them up per centroid.
pub(crate) struct Assigner {
    rows: Dataset,
    metric: Metric,
    pub(crate) comm: Arc<dyn Communicator>,
}

/// What an assignment is to fill. The first two are of this rank's rows, the others of all.
pub(crate) struct AssignOutputs<'a> {
    pub(crate) labels: Option<Output<'a>>,
    pub(crate) distances: Option<Output<'a>>,
    pub(crate) sums: Option<Output<'a>>,
    pub(crate) counts: Option<Output<'a>>,
}

/// The fields of [`AssignOutputs`], in their order, as arrays that the host can fill.
pub(super) type HostOutputs<'a> = [Option<StagedOutput<'a>>; 4];

impl<'a> AssignOutputs<'a> {
    pub(super) fn on_host(self, stream: Stream) -> Result<HostOutputs<'a>> {
        let on_host = |out: Option<Output<'a>>| out.map(|out| out.staged(stream)).transpose();
        Ok([
            on_host(self.labels)?,
            on_host(self.distances)?,
            on_host(self.sums)?,
            on_host(self.counts)?,
        ])
    }
}

impl Assigner {
    /// What other ranks are told that this one is doing, in each collective call.
    pub(crate) const NEW_CALL: &str = "a new assigner";
    pub(crate) const SUBSET_CALL: &str = "subset";
    pub(crate) const ASSIGN_CALL: &str = "assign";

    /// Collective, like [`Self::subset`] and [`Self::assign`].
    pub(crate) fn new(
        table: Tensor,
        metric: Metric,
        weights: Option<&Array>,
        devices: &[i32],
        comm: Arc<dyn Communicator>,
    ) -> Result<Self> {
        let _turn = comm.begin(Self::NEW_CALL, Ok(()))?;
        comm.ensure_same(&[("metric", &metric)])?;
        let rows = Dataset::new(table, weights, devices, &*comm)?;
        Ok(Self { rows, metric, comm: comm.clone() })
    }

    /// The rows of all ranks.
    pub(crate) fn count(&self) -> usize {
        self.rows.total
    }

    pub(crate) fn table(&self) -> &Tensor {
        &self.rows.table
    }

    pub(super) fn dim(&self) -> usize {
        self.rows.dim
    }

    /// Copies rows, by global number, as `f32`.
    pub(crate) fn subset(&self, ids: Input, out: Output, stream: Stream) -> Result<()> {
        let on_host = || Ok((ids.to_host(stream)?, out.staged(stream)?));
        let (_turn, (ids, mut out)) = self.comm.begin(Self::SUBSET_CALL, on_host())?;
        self.fill_subset(ids.array(), out.array())?;
        self.comm.agree(out.deliver())
    }

    fn fill_subset(&self, ids: &Array, out: ArrayMut) -> Result<()> {
        let check = || {
            let name = ids.name;
            let total = self.rows.total;
            let out = out.into_slice(&[ids.vector_len()?, self.rows.dim])?;
            let ids = arrays::ids(ids)?;
            for (i, &id) in ids.iter().enumerate() {
                let known = (0..total as i64).contains(&id);
                ensure!(known, BadId, "{name}[{i}] is {id}, but the assigner has {total} rows");
            }
            Ok((ids, out))
        };
        let (ids, out) = self.comm.agree(check())?;
        self.comm.ensure_same(&[
            ("the number of rows asked for", &ids.len()),
            ("their checksum", &self.comm.checksum(bytemuck::cast_slice(&ids))),
        ])?;
        self.rows.fetch(&*self.comm, &|position| ids[position] as usize, out)
    }

    /// Gives each row its nearest centroid, and fills the outputs that are there.
    pub(crate) fn assign(
        &self,
        centroids: Input,
        outputs: AssignOutputs,
        stream: Stream,
    ) -> Result<()> {
        let on_host = || Ok((outputs.on_host(stream)?, centroids.to_host(stream)?));
        let (_turn, (outputs, centroids)) = self.comm.begin(Self::ASSIGN_CALL, on_host())?;
        let centroids = input::centroids(self.rows.set, centroids.array(), self.rows.dim);
        self.assign_checked(&self.comm.agree(centroids)?, outputs)
    }

    /// [`Self::assign`] for centroids that have passed their checks.
    pub(super) fn assign_checked(&self, centroids: &[f32], mut outputs: HostOutputs) -> Result<()> {
        self.fill(centroids, outputs.each_mut().map(|out| out.as_mut().map(StagedOutput::array)))?;
        self.comm.agree(outputs.into_iter().flatten().try_for_each(StagedOutput::deliver))
    }

    fn fill(&self, centroids: &[f32], outputs: [Option<ArrayMut>; 4]) -> Result<()> {
        let [labels, distances, sums, counts] = outputs;
        let comm = &*self.comm;
        let len = self.rows.len;
        let dim = self.rows.dim;
        let k = centroids.len() / dim;
        let summed = sums.is_some() || counts.is_some();
        comm.ensure_same(&[
            ("the number of centroids", &k),
            ("their checksum", &comm.checksum(bytemuck::cast_slice(centroids))),
            ("asking for sums or counts", &summed),
        ])?;
        let check = || {
            Ok((
                labels.map(|out| out.into_slice::<i64>(&[len])).transpose()?,
                distances.map(|out| out.into_slice(&[len])).transpose()?,
                sums.map(|out| out.into_slice::<f64>(&[k, dim])).transpose()?,
                counts.map(|out| out.into_slice::<f64>(&[k])).transpose()?,
                self.rows.engine(self.metric, k, summed, 0)?,
                memory::zeroed(k, "the clusters' weights")?,
            ))
        };
        let (labels, distances, sums, counts, mut engine, mut weights) = comm.agree(check())?;
        let local =
            comm.agree(self.rows.while_unchanged(|| engine.assign(centroids, distances)))?;
        let scale = self.rows.scale;
        match sums {
            Some(out) => {
                local.reduce(comm, out, &mut weights, |sums, _, out| {
                    out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = scale.undo(sum));
                })?;
            }
            None if summed => {
                local.reduce(comm, &mut vec![(); k * dim], &mut weights, |_, _, _| ())?;
            }
            None => {}
        }
        for (out, &weight) in counts.into_iter().flatten().zip(&weights) {
            *out = scale.undo(weight);
        }
        comm.agree(labels.map_or(Ok(()), |out| widen(engine.labels()?, out)))
    }
}

pub(super) fn widen(labels: &[u32], out: &mut [i64]) -> Result<()> {
    parallel::for_each(out.chunks_mut(1 << 16).zip(labels.chunks(1 << 16)), |(out, labels)| {
        out.iter_mut().zip(labels).for_each(|(out, &label)| *out = label.into());
        Ok(())
    })
}

/// The label of each row, and nothing else. Not collective.
pub(crate) fn label(
    table: Tensor,
    centroids: &[f32],
    metric: Metric,
    devices: &[i32],
) -> Result<Vec<u32>> {
    let rows = Dataset::new(table, None, devices, &Alone)?;
    if let Some(at) = input::first_refused(centroids, rows.dim) {
        let dim = rows.dim;
        return Err(input::refusal("centroids", at / dim, at % dim, centroids[at], dim));
    }
    let mut engine = rows.engine(metric, centroids.len() / rows.dim, false, 0)?;
    engine.assign(centroids, None)?;
    memory::collect(engine.labels()?.iter().copied(), "labels")
}
