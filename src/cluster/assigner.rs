//! One step of clustering over a fixed table, for callers who write their own loop.

use std::sync::Arc;

use super::rows::Rows;
use super::{engine, input};
use crate::array::{Array, ArrayMut};
use crate::comm::{Alone, Communicator};
use crate::distance::Metric;
use crate::error::{Result, ensure};
use crate::host::{memory, parallel};
use crate::table::Tensor;

pub(crate) struct Assigner {
    rows: Rows,
    metric: Metric,
    pub(crate) comm: Arc<dyn Communicator>,
}

/// What an assignment is to fill. The first two are of this rank's rows, the others of all.
pub(crate) struct Outputs<'a> {
    pub(crate) labels: Option<ArrayMut<'a>>,
    pub(crate) distances: Option<ArrayMut<'a>>,
    pub(crate) sums: Option<ArrayMut<'a>>,
    pub(crate) counts: Option<ArrayMut<'a>>,
}

impl Assigner {
    /// Collective, like [`Self::subset`] and [`Self::assign`].
    pub(crate) fn new(
        tensor: Tensor,
        metric: Metric,
        weights: Option<&Array>,
        devices: &[i32],
        comm: Arc<dyn Communicator>,
    ) -> Result<Self> {
        comm.ensure_same(&[("metric", &metric)])?;
        Ok(Self { rows: Rows::new(tensor, weights, devices, &*comm)?, metric, comm })
    }

    /// The rows of all ranks.
    pub(crate) fn count(&self) -> usize {
        self.rows.total
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.rows.tensor
    }

    pub(super) fn dim(&self) -> usize {
        self.rows.dim
    }

    /// Copies rows, by global number, as `f32`.
    pub(crate) fn subset(&self, ids: &Array, out: ArrayMut) -> Result<()> {
        let check = || {
            let (name, total) = (ids.name, self.rows.total);
            let out = out.into_slice(&[ids.vector_len()?, self.rows.dim])?;
            let ids = memory::ids(ids)?;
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
        self.rows.fetch(&*self.comm, |position| ids[position] as usize, out)
    }

    pub(crate) fn assign(&self, centroids: &Array, outputs: Outputs) -> Result<()> {
        let centroids = input::centroids(self.rows.set, centroids, self.rows.dim);
        self.assign_checked(&self.comm.agree(centroids)?, outputs)
    }

    pub(super) fn assign_checked(&self, centroids: &[f32], outputs: Outputs) -> Result<()> {
        let (comm, Rows { len, dim, .. }) = (&*self.comm, &self.rows);
        let k = centroids.len() / dim;
        let summed = outputs.sums.is_some() || outputs.counts.is_some();
        comm.ensure_same(&[
            ("the number of centroids", &k),
            ("their checksum", &comm.checksum(bytemuck::cast_slice(centroids))),
            ("asking for sums or counts", &summed),
        ])?;
        let check = || {
            Ok((
                outputs.labels.map(|out| out.into_slice::<i64>(&[*len])).transpose()?,
                outputs.distances.map(|out| out.into_slice(&[*len])).transpose()?,
                outputs.sums.map(|out| out.into_slice::<f64>(&[k, *dim])).transpose()?,
                outputs.counts.map(|out| out.into_slice::<f64>(&[k])).transpose()?,
                engine::choose(&self.rows, self.metric, if summed { k } else { 0 }, 0)?,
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
        let pieces =
            labels.unwrap_or_default().chunks_mut(1 << 16).zip(engine.labels().chunks(1 << 16));
        comm.agree(parallel::for_each(pieces, |(out, labels)| {
            out.iter_mut().zip(labels).for_each(|(out, &label)| *out = label.into());
            Ok(())
        }))
    }
}

/// The label of each row, and nothing else. Not collective.
pub(crate) fn label(
    tensor: Tensor,
    centroids: &[f32],
    metric: Metric,
    devices: &[i32],
) -> Result<Vec<u32>> {
    let rows = Rows::new(tensor, None, devices, &Alone)?;
    if let Some(at) = input::first_refused(centroids, rows.dim) {
        let place = [at / rows.dim, at % rows.dim];
        return Err(input::refusal("centroids", place, centroids[at], rows.dim));
    }
    let mut engine = engine::choose(&rows, metric, 0, 0)?;
    engine.assign(centroids, None)?;
    memory::collect(engine.labels().iter().copied(), "labels")
}
