//! One step of clustering over a fixed table, for callers who write their own loop.
//!
//! The rows are checked once, when the assigner is made. Each `assign` then makes an engine, runs
//! one pass, and adds up the ranks' sums. Arrays on a GPU are read and filled by way of the host.

use std::sync::Arc;

use super::dataset::Dataset;
use super::input;
use crate::array::{Array, ArrayMut};
use crate::comm::{Alone, Comm, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output, StagedOutput};
use crate::distance::{CostMetric, Metric};
use crate::error::{Result, ensure};
use crate::host::{arrays, memory, parallel};
use crate::table::Tensor;

/// Labels a table's rows with their nearest centroids, and adds them up for each centroid. That is
/// one step of k-means, for those who write their own loop.
///
/// ```
/// use rowfeed::{Array, AssignOutputs, Assigner, AssignerOptions, Stream, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let assigner = Assigner::new(&rows, &AssignerOptions::default())?;
/// let mut sums = [0.0f64; 2];
/// let mut outputs = AssignOutputs::default();
/// outputs.sums = Some((&mut sums).into());
/// let centroids = Array::from(&[0.0f32, 9.0]).reshape(&[2, 1])?;
/// assigner.assign(centroids, outputs, Stream::default())?;
/// assert_eq!(sums, [1.0, 21.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Assigner {
    rows: Dataset,
    metric: CostMetric,
    pub(crate) comm: Arc<dyn Communicator>,
}

/// What [`Assigner::assign`] fills. Each is optional.
///
/// ```
/// let mut labels = vec![0i64; 1000];
/// let mut outputs = rowfeed::AssignOutputs::default();
/// outputs.labels = Some((&mut labels).into());
/// assert!(outputs.sums.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[non_exhaustive]
pub struct AssignOutputs<'a> {
    /// An `i64` for each of this rank's rows: its nearest centroid.
    pub labels: Option<Output<'a>>,
    /// An `f32` for each of those: the squared distance to that centroid, or the dot product.
    pub distances: Option<Output<'a>>,
    /// A row of `f64` for each centroid: the weighted sum of its rows on all ranks.
    pub sums: Option<Output<'a>>,
    /// An `f64` for each centroid: the total weight of those rows.
    pub counts: Option<Output<'a>>,
}

/// The options of an [`Assigner`].
///
/// ```
/// use rowfeed::{Assigner, AssignerOptions, Metric, Tensor};
///
/// let mut options = AssignerOptions::default();
/// options.metric = Metric::InnerProduct;
/// let assigner = Assigner::new(&Tensor::from_owner(vec![1.0f32; 6], &[3, 2])?, &options)?;
/// assert_eq!(assigner.count(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct AssignerOptions<'a> {
    /// The squared Euclidean distance, which is the default, or the inner product.
    pub metric: Metric,
    /// A weight for each of this rank's rows. By default each has 1.
    pub weights: Option<Array<'a>>,
    /// GPU ordinals, or -1 for the CPU. By default the work is done where the rows are.
    pub devices: &'a [i32],
    /// The ranks that have the other rows. By default there are none.
    pub comm: Comm,
}

impl Default for AssignerOptions<'_> {
    fn default() -> Self {
        Self { metric: Metric::L2, weights: None, devices: &[], comm: Comm::alone() }
    }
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

    /// Collective. An assigner of every rank's `rows`, in rank order. It checks each value once.
    pub fn new(rows: &Tensor, options: &AssignerOptions) -> Result<Self> {
        let AssignerOptions { metric, weights, devices, comm } = options;
        let metric = comm.arguments(Self::checked_metric(*metric))?;
        Self::collective(rows.clone(), metric, weights.as_ref(), devices, comm.communicator())
    }

    pub(crate) fn checked_metric(metric: Metric) -> Result<CostMetric> {
        ensure!(
            metric != Metric::Cosine,
            InvalidArgument,
            "metric is the cosine, which an assigner does not take; use the inner product, with \
             centroids of length one"
        );
        Ok(metric.stored())
    }

    /// [`Self::new`], for any engine.
    pub(crate) fn collective(
        table: Tensor,
        metric: CostMetric,
        weights: Option<&Array>,
        devices: &[i32],
        comm: Arc<dyn Communicator>,
    ) -> Result<Self> {
        let _turn = comm.begin(Self::NEW_CALL, Ok(()))?;
        comm.ensure_same(&[("metric", &metric)])?;
        let rows = Dataset::new(table, weights, devices, &*comm)?;
        Ok(Self { rows, metric, comm: comm.clone() })
    }

    /// The number of rows on all ranks together.
    pub fn count(&self) -> usize {
        self.rows.total
    }

    pub(crate) fn table(&self) -> &Tensor {
        &self.rows.table
    }

    pub(super) fn dim(&self) -> usize {
        self.rows.dim
    }

    /// Collective. Fills `out` with rows of any rank, by their global numbers, as `f32`.
    pub fn subset<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        out: impl Into<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let ids = ids.into().named("ids");
        let out = out.into().named("out");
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

    /// Collective. Gives each row its nearest centroid, and fills the outputs that are there.
    pub fn assign<'a>(
        &self,
        centroids: impl Into<Input<'a>>,
        outputs: AssignOutputs,
        stream: Stream,
    ) -> Result<()> {
        let centroids = centroids.into().named("centroids");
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
    metric: CostMetric,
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
