//! The k-means handle: the order of a fit's stages, and its result.
//!
//! A fit checks the options and the rows, checks the budget, draws the training sample, counts
//! distinct rows, and then hands over to `lloyd` or `hierarchy`. Under a cap it ends by labelling
//! all rows, since those labels depend on each other. `saved` has the result's file.

use std::sync::Arc;

use super::assigner::{AssignOutputs, Assigner, widen};
use super::budget::Budget;
use super::checkpoint::Checkpoint;
use super::dataset::Dataset;
use super::hierarchy::{self, Hierarchy};
use super::labelling::{Labelling, RowIds};
use super::lloyd::{Ending, KMeansStats, Lloyd, LloydRun, LloydState};
use super::options::KMeansOptions;
use super::seeding::Seeder;
use super::{capped, checksum, input};
use crate::array::Array;
use crate::comm::{Alone, Comm, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::distance::CostMetric;
use crate::error::{Result, ensure, error};
use crate::host::memory;
use crate::random::{KeyedRng, Purpose};
use crate::simd::InstructionSet;
use crate::table::{Strings, Tensor};

/// Hears of each iteration, and returns whether to go on.
pub(crate) type IterationCallback<'a> = &'a mut dyn FnMut(&KMeansStats) -> bool;

/// Exact k-means, and its result. The centroids are the same bytes on any number of threads, ranks
/// and devices.
///
/// ```
/// use rowfeed::{KMeans, KMeansOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let kmeans = KMeans::new(&rows, 2, &KMeansOptions::default())?;
/// let labels = kmeans.predict(&rows)?;
/// assert_eq!(kmeans.centroids()[labels[3] as usize], 10.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct KMeans {
    pub(crate) centroids: Vec<f32>,
    pub(crate) dim: usize,
    pub(super) metric: CostMetric,
    /// For [`Self::predict`], as the fit was given them.
    pub(super) devices: Vec<i32>,
    pub(crate) iterations: Vec<KMeansStats>,
    pub(crate) ending: Ending,
    /// Of this rank's rows, after a fit with a cap or from a file.
    pub(super) labelling: Option<Labelling>,
    /// Of those rows, from a file.
    pub(super) ids: Option<RowIds>,
}

impl KMeans {
    /// What other ranks are told that this one is doing in [`Self::new`].
    pub(crate) const CALL: &str = "k-means";

    /// Fits `k` centroids to `rows`, which has two axes.
    pub fn new(rows: &Tensor, k: i64, options: &KMeansOptions) -> Result<Self> {
        Self::new_with(rows, k, options, &Comm::alone(), |_| true)
    }

    /// Collective. Fits `k` centroids to every rank's `rows`, in rank order. `progress` hears of
    /// each iteration, and returns whether to go on.
    pub fn new_with(
        rows: &Tensor,
        k: i64,
        options: &KMeansOptions,
        comm: &Comm,
        mut progress: impl FnMut(&KMeansStats) -> bool,
    ) -> Result<Self> {
        Self::collective(rows.clone(), k, options, &*comm.communicator(), &mut progress)
    }

    /// [`Self::new_with`], for any engine.
    pub(crate) fn collective(
        table: Tensor,
        k: i64,
        options: &KMeansOptions,
        comm: &dyn Communicator,
        progress: IterationCallback,
    ) -> Result<Self> {
        let _turn = comm.begin(Self::CALL, Ok(()))?;
        Self::fit(table, k, options, comm, progress)
    }

    /// [`Self::collective`] as a step of a call that has the communicator already.
    pub(crate) fn fit(
        table: Tensor,
        k: i64,
        options: &KMeansOptions,
        comm: &dyn Communicator,
        progress: IterationCallback,
    ) -> Result<Self> {
        comm.agree(options.check(k))?;
        let k = k as usize;
        let rows = Dataset::new(table, options.weights.as_ref(), options.devices, comm)?;
        let given = comm.agree(options.given(&rows, k))?;
        options.settings(k, &given, |settings| comm.ensure_same(settings))?;
        comm.ensure_same(&[("having a checkpoint", &options.checkpoint.is_some())])?;
        let total = rows.total;
        let dim = rows.dim;
        ensure!(k <= total, InvalidArgument, "k is {k}, but there are only {total} rows");
        options.check_cap(total, k)?;
        let sample = match k.saturating_mul(options.max_rows_per_centroid as usize) {
            0 => total,
            most => most.min(total),
        };
        let kept = rows.len.min(sample);
        let budget = &comm.agree(Budget::new(&rows, kept, k, options, comm.size()))?;
        let need = if options.hierarchical {
            hierarchy::usual_need(budget, kept, dim, k)
        } else {
            budget.flat(kept, k)
        };
        let to_label = options.cap().map_or(0, |_| budget.flat(rows.len, k));
        budget.spare(comm, need.max(to_label))?;
        let mut checkpoint = None;
        if let Some(path) = options.checkpoint {
            let opened = options.settings(k, &given, |all| Checkpoint::new(path, &rows, all, comm));
            checkpoint = Some(opened?);
        }
        let mut sampled = None;
        if sample < total {
            let rng = KeyedRng::new(options.seed, Purpose::Sample);
            sampled = Some(rows.sampled(comm, rng, sample)?);
        }
        let training_rows = sampled.as_ref().unwrap_or(&rows);
        let training = Training {
            seeder: Seeder { rows: training_rows, comm, spherical: options.spherical },
            k,
            options: &options.for_sample(sample, total),
            given: &given,
            budget,
            kept,
            checkpoint: checkpoint.as_ref(),
        };
        let LloydRun { centroids, iterations, ending } = training.run(progress)?;
        // Its copies on GPUs make room for those of all rows.
        drop(sampled);

        let metric = options.metric();
        let label = |cap| capped::label_rows(&rows, comm, metric, cap, &centroids);
        let labelling = options.cap().map(label).transpose()?;
        Ok(Self {
            centroids,
            dim,
            metric,
            devices: options.devices.to_vec(),
            iterations,
            ending: ending.unwrap_or(Ending::IterationLimit),
            labelling,
            ids: None,
        })
    }

    /// A result with these centroids, as they are, and no iterations.
    pub fn from_centroids<'a>(
        centroids: impl Into<Array<'a>>,
        spherical: bool,
        devices: &[i32],
    ) -> Result<Self> {
        let array = &centroids.into().named("centroids");
        let dim = input::columns(array.dtype(), array.shape()).map_err(|e| e.about(array.name))?;
        Ok(Self {
            centroids: input::centroids(InstructionSet::chosen()?, array, dim)?,
            dim,
            metric: KMeansOptions { spherical, ..KMeansOptions::DEFAULT }.metric(),
            devices: devices.to_vec(),
            iterations: Vec::new(),
            ending: Ending::IterationLimit,
            labelling: None,
            ids: None,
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

    /// The number of centroids.
    pub fn k(&self) -> usize {
        self.centroids.len() / self.dim
    }

    /// The number of values in a centroid.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The centroids, one after another.
    pub fn centroids(&self) -> &[f32] {
        &self.centroids
    }

    /// What happened in each iteration of the run that was kept.
    pub fn iterations(&self) -> &[KMeansStats] {
        &self.iterations
    }

    /// Why that run stopped.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Whether rows are labelled by the largest dot product.
    pub fn is_spherical(&self) -> bool {
        self.metric == CostMetric::InnerProduct
    }

    /// The number of rows whose labels the result holds, if it holds labels.
    pub fn labelled_rows(&self) -> Option<usize> {
        self.labelling.as_ref().map(|labelling| labelling.labels.len())
    }

    /// Fills the outputs that are there with the labels and the distances that the result holds. It
    /// holds some after a fit with `max_cluster_rows`, or if it was saved with them.
    pub fn get_labels(
        &self,
        labels: Option<Output>,
        distances: Option<Output>,
        stream: Stream,
    ) -> Result<()> {
        let held = self.labelling.as_ref().ok_or_else(|| {
            error!(
                InvalidArgument,
                "the result holds no labels, since it was neither fitted with max_cluster_rows nor \
                 saved with them; call predict on the rows"
            )
        })?;
        let shape = [held.labels.len()];
        if let Some(out) = labels {
            let mut out = out.staged(stream)?;
            widen(&held.labels, out.array().into_slice(&shape)?)?;
            out.deliver()?;
        }
        if let Some(out) = distances {
            let mut out = out.staged(stream)?;
            out.array().into_slice(&shape)?.copy_from_slice(&held.distances);
            out.deliver()?;
        }
        Ok(())
    }

    /// The id of each labelled row, if the result was saved with integer ids.
    pub fn ids(&self) -> Option<&[i64]> {
        let Some(RowIds::Integers(ids)) = &self.ids else { return None };
        Some(ids)
    }

    /// The id of each labelled row, if the result was saved with string ids.
    pub fn string_ids(&self) -> Option<Strings<'_>> {
        let Some(RowIds::Strings { offsets, text }) = &self.ids else { return None };
        Some(Strings { text, starts: &offsets[..offsets.len() - 1], ends: &offsets[1..] })
    }

    /// What happened in one iteration, counted from 0, of the run that was kept.
    pub(crate) fn stats(&self, iteration: i64) -> Result<&KMeansStats> {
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

    /// The nearest centroid of each of any rows, under no cap. It is not collective.
    pub fn predict(&self, rows: &Tensor) -> Result<Vec<i64>> {
        let mut labels = memory::zeroed(rows.len(), "labels")?;
        self.predict_into(rows.clone(), Some((&mut labels).into()), None, Stream::default())?;
        Ok(labels)
    }

    /// [`predict`](Self::predict) into your own arrays: an `i64` label and an `f32` distance for
    /// each row.
    pub fn predict_into<'a>(
        &self,
        rows: Tensor,
        labels: Option<Output<'a>>,
        distances: Option<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let outputs = AssignOutputs { labels, distances, sums: None, counts: None };
        let outputs = outputs.on_host(stream)?;
        let assigner =
            Assigner::collective(rows, self.metric, None, &self.devices, Arc::new(Alone))?;
        self.ensure_columns(assigner.dim())?;
        assigner.assign_checked(&self.centroids, outputs)
    }
}

/// The part of a fit that makes the centroids, from all rows or from a sample.
struct Training<'a> {
    seeder: Seeder<'a>,
    k: usize,
    options: &'a KMeansOptions<'a>,
    /// The checked centroids to start from, or none.
    given: &'a [f32],
    budget: &'a Budget,
    /// The most rows that the budget allows for on this rank.
    kept: usize,
    checkpoint: Option<&'a Checkpoint<'a>>,
}

impl Training<'_> {
    /// Collective.
    fn run(&self, progress: IterationCallback) -> Result<LloydRun> {
        let Self { seeder, k, options, given, budget, kept, checkpoint } = *self;
        let total = seeder.rows.total;
        let distinct = seeder.fewer_distinct_than(k)?;
        ensure!(
            distinct.as_ref().is_none_or(|rows| !rows.is_empty()),
            InvalidArgument,
            "the weights of all {total} training rows are 0, but some must be positive"
        );
        let distinct = distinct.filter(|_| options.iterations > 0);
        let report = &mut |iteration: &KMeansStats| match progress(iteration) {
            true => Ok(()),
            false => Err(error!(Cancelled, "the progress callback cancelled k-means")),
        };
        if options.hierarchical && distinct.is_none() {
            return Hierarchy { seeder, k, options, budget, checkpoint }.run(report);
        }
        // Under a cap, a value with many rows needs many centroids, and iterations find how many.
        let distinct = distinct.filter(|_| options.binding_cap(total, k).is_none());
        let spare = budget.spare(seeder.comm, budget.flat(kept, k))?;
        run_flat(&Lloyd { seeder, k, options, given, distinct, spare }, checkpoint, report)
    }
}

/// Collective. An iteration is saved before it is reported, so cancelling loses nothing.
fn run_flat(
    lloyd: &Lloyd,
    checkpoint: Option<&Checkpoint>,
    report: &mut dyn FnMut(&KMeansStats) -> Result<()>,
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
