//! The k-means handle: the order of a fit's stages, and its result.
//!
//! A fit checks the options and the rows, checks the budget, draws the training sample, counts
//! distinct rows, and then hands over to `lloyd` or `hierarchy`.

use std::sync::Arc;

use super::assigner::{AssignOutputs, Assigner};
use super::budget::Budget;
use super::checkpoint::Checkpoint;
use super::dataset::Dataset;
use super::hierarchy::{self, Hierarchy};
use super::lloyd::{Ending, IterationStats, Lloyd, LloydRun, LloydState};
use super::options::KMeansOptions;
use super::seeding::Seeder;
use super::{checksum, input};
use crate::array::Array;
use crate::comm::{Alone, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::distance::Metric;
use crate::error::{Result, ensure, error};
use crate::random::{KeyedRng, Purpose};
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// Hears of each iteration, and returns whether to go on.
pub(crate) type IterationCallback<'a> = &'a mut dyn FnMut(&IterationStats) -> bool;

/// The result of a fit.
pub(crate) struct KMeans {
    pub(crate) centroids: Vec<f32>,
    pub(crate) dim: usize,
    metric: Metric,
    /// For [`Self::predict`], as the fit was given them.
    devices: Vec<i32>,
    pub(crate) iterations: Vec<IterationStats>,
    pub(crate) ending: Ending,
}

impl KMeans {
    /// What other ranks are told that this one is doing in [`Self::new`].
    pub(crate) const CALL: &str = "k-means";

    /// Collective: clusters the concatenation of every rank's `table`.
    pub(crate) fn new(
        table: Tensor,
        k: i64,
        options: &KMeansOptions,
        comm: &dyn Communicator,
        progress: IterationCallback,
    ) -> Result<Self> {
        let _turn = comm.begin(Self::CALL, Ok(()))?;
        Self::fit(table, k, options, comm, progress)
    }

    /// [`Self::new`] as a step of a call that has the communicator already.
    pub(crate) fn fit(
        table: Tensor,
        k: i64,
        options: &KMeansOptions,
        comm: &dyn Communicator,
        progress: IterationCallback,
    ) -> Result<Self> {
        comm.agree(options.check(k))?;
        let k = k as usize;
        let mut rows = Dataset::new(table, options.weights.as_ref(), options.devices, comm)?;
        let given = comm.agree(options.given(&rows, k))?;
        options.settings(k, &given, |settings| comm.ensure_same(settings))?;
        comm.ensure_same(&[("having a checkpoint", &options.checkpoint.is_some())])?;
        let total = rows.total;
        let dim = rows.dim;
        ensure!(k <= total, InvalidArgument, "k is {k}, but there are only {total} rows");
        let sample = match k.saturating_mul(options.max_rows_per_centroid as usize) {
            0 => total,
            most => most.min(total),
        };
        let kept = rows.len.min(sample);
        let budget = &comm.agree(Budget::new(&rows, kept, k, options, comm.size()))?;
        let flat = budget.flat(kept, k);
        let need =
            if options.hierarchical { hierarchy::usual_need(budget, kept, dim, k) } else { flat };
        budget.spare(comm, need)?;
        let mut checkpoint = None;
        if let Some(path) = options.checkpoint {
            let opened = options.settings(k, &given, |all| Checkpoint::new(path, &rows, all, comm));
            checkpoint = Some(opened?);
        }
        if sample < total {
            rows = rows.sampled(comm, KeyedRng::new(options.seed, Purpose::Sample), sample)?;
        }

        let seeder = Seeder { rows: &rows, comm, spherical: options.spherical };
        let distinct = seeder.fewer_distinct_than(k)?;
        ensure!(
            distinct.as_ref().is_none_or(|rows| !rows.is_empty()),
            InvalidArgument,
            "the weights of all {} training rows are 0, but some must be positive",
            rows.total
        );
        let distinct = distinct.filter(|_| options.iterations > 0);
        let report = &mut |iteration: &IterationStats| match progress(iteration) {
            true => Ok(()),
            false => Err(error!(Cancelled, "the progress callback cancelled k-means")),
        };
        let checkpoint = checkpoint.as_ref();
        let LloydRun { centroids, iterations, ending } =
            if options.hierarchical && distinct.is_none() {
                Hierarchy { seeder, k, options, budget, checkpoint }.run(report)?
            } else {
                let spare = budget.spare(comm, flat)?;
                let lloyd = Lloyd { seeder, k, options, given: &given, distinct, spare };
                run_flat(&lloyd, checkpoint, report)?
            };
        let ending = ending.unwrap_or(Ending::IterationLimit);
        Ok(Self {
            centroids,
            dim,
            metric: options.metric(),
            devices: options.devices.to_vec(),
            iterations,
            ending,
        })
    }

    /// A result with these centroids, as they are, and no iterations.
    pub(crate) fn from_centroids(array: &Array, spherical: bool, devices: &[i32]) -> Result<Self> {
        let dim = input::columns(array.dtype(), array.shape()).map_err(|e| e.about(array.name))?;
        Ok(Self {
            centroids: input::centroids(InstructionSet::chosen()?, array, dim)?,
            dim,
            metric: KMeansOptions { spherical, ..KMeansOptions::DEFAULT }.metric(),
            devices: devices.to_vec(),
            iterations: Vec::new(),
            ending: Ending::IterationLimit,
        })
    }

    /// A number that changes with the values of the table. Not collective.
    pub(crate) fn checksum_rows(&self, table: Tensor) -> Result<u64> {
        let rows = Dataset::unchecked(table, &self.devices)?;
        self.ensure_columns(rows.dim)?;
        checksum::of(&rows, &self.centroids[..self.dim])
    }

    fn ensure_columns(&self, columns: usize) -> Result<()> {
        ensure!(
            columns == self.dim,
            InvalidArgument,
            "rows has {columns} columns, but the centroids have {}",
            self.dim
        );
        Ok(())
    }

    pub(crate) fn k(&self) -> usize {
        self.centroids.len() / self.dim
    }

    /// What happened in one iteration, counted from 0, of the run that was kept.
    pub(crate) fn stats(&self, iteration: i64) -> Result<&IterationStats> {
        let count = self.iterations.len();
        self.iterations.get(iteration as usize).ok_or_else(|| {
            error!(InvalidArgument, "iteration is {iteration}, but the run had {count}")
        })
    }

    /// Fills `out`, on the host or on a GPU, with the centroids.
    pub(crate) fn get_centroids(&self, out: Output, stream: Stream) -> Result<()> {
        let mut out = out.staged(stream)?;
        out.array().into_slice(&[self.k(), self.dim])?.copy_from_slice(&self.centroids);
        out.deliver()
    }

    /// Labels any rows. Not collective.
    pub(crate) fn predict<'a>(
        &self,
        table: Tensor,
        labels: Option<Output<'a>>,
        distances: Option<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let outputs = AssignOutputs { labels, distances, sums: None, counts: None };
        let outputs = outputs.on_host(stream)?;
        let assigner = Assigner::new(table, self.metric, None, &self.devices, Arc::new(Alone))?;
        self.ensure_columns(assigner.dim())?;
        assigner.assign_checked(&self.centroids, outputs)
    }
}

/// Collective. An iteration is saved before it is reported, so cancelling loses nothing.
fn run_flat(
    lloyd: &Lloyd,
    checkpoint: Option<&Checkpoint>,
    report: &mut dyn FnMut(&IterationStats) -> Result<()>,
) -> Result<LloydRun> {
    let Some(checkpoint) = checkpoint else {
        return lloyd.run(None, None, report);
    };
    let resumed = checkpoint.load(|LloydState { current, best, .. }, arrays| {
        for run in std::iter::once(current).chain(best) {
            run.centroids = arrays.take(lloyd.k * lloyd.seeder.rows.dim)?;
        }
        Some(())
    })?;
    let save = |state: &LloydState| {
        let runs = std::iter::once(&state.current).chain(&state.best);
        checkpoint.save(state, &runs.map(|run| &run.centroids[..]).collect::<Vec<_>>())
    };
    lloyd.run(resumed, Some(&save), report)
}
