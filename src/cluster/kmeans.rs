//! k-means as callers see it: its options, the order of its stages, and its result.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use super::assigner::{Assigner, Outputs};
use super::budget::Budget;
use super::checkpoint::Checkpoint;
use super::checksum;
use super::hierarchy::{self, Hierarchy};
use super::input::{self, MAX_CENTROIDS};
use super::lloyd::{Ending, Iteration, Lloyd, Run, State};
use super::rows::Rows;
use super::seeding::Seeder;
use crate::array::{Array, ArrayMut};
use crate::comm::{Alone, Communicator};
use crate::distance::Metric;
use crate::error::{Result, ensure, error};
use crate::random::{Purpose, Stream};
use crate::simd::InstructionSet;
use crate::table::Tensor;

#[derive(Clone)]
pub(crate) enum Start<'a> {
    Random,
    PlusPlus,
    Given(Array<'a>),
}

/// Numbers are as the caller gave them; [`KMeans::fit`] checks them.
#[derive(Clone)]
pub(crate) struct Options<'a> {
    pub(crate) iterations: i64,
    pub(crate) seed: u64,
    pub(crate) start: Start<'a>,
    pub(crate) weights: Option<Array<'a>>,
    pub(crate) spherical: bool,
    pub(crate) restarts: i64,
    pub(crate) tolerance: f64,
    /// 0 for no limit.
    pub(crate) max_rows_per_centroid: i64,
    /// GPU ordinals, or -1 for the CPU, or none for where the rows are.
    pub(crate) devices: &'a [i32],
    /// In bytes; 0 for no limit.
    pub(crate) memory_budget: i64,
    pub(crate) checkpoint: Option<&'a Path>,
    pub(crate) hierarchical: bool,
}

impl Options<'_> {
    pub(crate) const DEFAULT: Self = Self {
        iterations: 25,
        seed: 1234,
        start: Start::Random,
        weights: None,
        spherical: false,
        restarts: 1,
        tolerance: 0.0,
        max_rows_per_centroid: 0,
        devices: &[],
        memory_budget: 0,
        checkpoint: None,
        hierarchical: false,
    };

    pub(super) fn metric(&self) -> Metric {
        if self.spherical { Metric::InnerProduct } else { Metric::L2 }
    }

    fn check(&self, k: i64) -> Result<()> {
        ensure!(
            (1..=MAX_CENTROIDS as i64).contains(&k),
            InvalidArgument,
            "k is {k}, but must be from 1 to {MAX_CENTROIDS}"
        );
        for (name, value, least) in [
            ("iterations", self.iterations, self.hierarchical.into()),
            ("restarts", self.restarts, 1),
            ("max_rows_per_centroid", self.max_rows_per_centroid, 0),
            ("memory_budget", self.memory_budget, 0),
        ] {
            ensure!(
                value >= least,
                InvalidArgument,
                "{name} is {value}, but must be at least {least}"
            );
        }
        let tolerance = self.tolerance;
        ensure!(
            tolerance >= 0.0 && tolerance.is_finite(),
            InvalidArgument,
            "tolerance is {tolerance}, but must be finite and at least 0"
        );
        ensure!(
            !(self.hierarchical && matches!(self.start, Start::Given(_))),
            InvalidArgument,
            "init is an array, but hierarchical k-means makes its own start; leave out either"
        );
        Ok(())
    }

    /// The given centroids, checked, or none.
    fn given(&self, rows: &Rows, k: usize) -> Result<Vec<f32>> {
        let Start::Given(array) = &self.start else { return Ok(Vec::new()) };
        let given = input::centroids(rows.set, array, rows.dim)?;
        let (name, count) = (array.name, given.len() / rows.dim);
        ensure!(count == k, InvalidArgument, "{name} has {count} rows, but k is {k}");
        Ok(given)
    }

    /// Calls `with` on the name and value of each option that decides the result. Checkpoints hold
    /// this text, so it must not change.
    fn settings<T>(
        &self,
        k: usize,
        given: &[f32],
        with: impl FnOnce(&[(&str, &dyn Debug)]) -> T,
    ) -> T {
        let start = match self.start {
            Start::Random => "random",
            Start::PlusPlus => "kmeans++",
            Start::Given(_) => "given",
        };
        with(&[
            ("k", &k),
            ("iterations", &self.iterations),
            ("seed", &self.seed),
            ("init", &start),
            ("the checksum of init", &crc32fast::hash(bytemuck::cast_slice(given))),
            ("spherical", &self.spherical),
            ("restarts", &self.restarts),
            ("tolerance", &self.tolerance),
            ("max_rows_per_centroid", &self.max_rows_per_centroid),
            ("hierarchical", &self.hierarchical),
        ])
    }
}

/// Hears of each iteration, and returns whether to go on.
pub(crate) type Progress<'a> = &'a mut dyn FnMut(&Iteration) -> bool;

/// The result of a fit.
pub(crate) struct KMeans {
    pub(crate) centroids: Vec<f32>,
    pub(crate) dim: usize,
    metric: Metric,
    /// For [`Self::predict`], as the fit was given them.
    devices: Vec<i32>,
    pub(crate) iterations: Vec<Iteration>,
    pub(crate) ending: Ending,
}

impl KMeans {
    /// Collective: clusters the concatenation of every rank's `tensor`.
    pub(crate) fn fit(
        tensor: Tensor,
        k: i64,
        options: &Options,
        comm: &dyn Communicator,
        progress: Progress,
    ) -> Result<Self> {
        comm.agree(options.check(k))?;
        let k = k as usize;
        let mut rows = Rows::new(tensor, options.weights.as_ref(), options.devices, comm)?;
        let given = comm.agree(options.given(&rows, k))?;
        options.settings(k, &given, |settings| comm.ensure_same(settings))?;
        comm.ensure_same(&[("having a checkpoint", &options.checkpoint.is_some())])?;
        let Rows { total, dim, .. } = rows;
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
        let checkpoint = options.checkpoint.map(|path| {
            options.settings(k, &given, |settings| Checkpoint::new(path, &rows, settings, comm))
        });
        let checkpoint = checkpoint.transpose()?;
        if sample < total {
            rows = rows.sampled(comm, Stream::new(options.seed, Purpose::Sample), sample)?;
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
        let report = |iteration: &Iteration| {
            comm.agree(match progress(iteration) {
                true => Ok(()),
                false => Err(error!(Cancelled, "the progress callback cancelled k-means")),
            })
        };
        let checkpoint = checkpoint.as_ref();
        let Run { centroids, iterations, ending } = if options.hierarchical && distinct.is_none() {
            Hierarchy { seeder, k, options, budget, checkpoint }.run(report)?
        } else {
            let spare = budget.spare(comm, flat)?;
            run_flat(
                &Lloyd { seeder, k, options, given: &given, distinct, spare },
                checkpoint,
                report,
            )?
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
            metric: Options { spherical, ..Options::DEFAULT }.metric(),
            devices: devices.to_vec(),
            iterations: Vec::new(),
            ending: Ending::IterationLimit,
        })
    }

    /// A number that changes with the values of the table. Not collective.
    pub(crate) fn checksum(&self, tensor: Tensor) -> Result<u64> {
        let rows = Rows::local(tensor, &self.devices)?;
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

    /// Labels any rows. Not collective.
    pub(crate) fn predict(
        &self,
        tensor: Tensor,
        labels: Option<ArrayMut>,
        distances: Option<ArrayMut>,
    ) -> Result<()> {
        let assigner = Assigner::new(tensor, self.metric, None, &self.devices, Arc::new(Alone))?;
        self.ensure_columns(assigner.dim())?;
        assigner.assign_checked(
            &self.centroids,
            Outputs { labels, distances, sums: None, counts: None },
        )
    }
}

/// Collective. An iteration is saved before it is reported, so cancelling loses nothing.
fn run_flat(
    lloyd: &Lloyd,
    checkpoint: Option<&Checkpoint>,
    mut report: impl FnMut(&Iteration) -> Result<()>,
) -> Result<Run> {
    let Some(checkpoint) = checkpoint else {
        return lloyd.run(None, |_, iteration| report(iteration));
    };
    let resumed = checkpoint.load(|State { current, best, .. }, tables| {
        for run in std::iter::once(current).chain(best) {
            run.centroids = tables.take(lloyd.k * lloyd.seeder.rows.dim)?;
        }
        Some(())
    })?;
    lloyd.run(resumed, |state, iteration| {
        let runs = std::iter::once(&state.current).chain(&state.best);
        checkpoint.save(state, &runs.map(|run| &run.centroids[..]).collect::<Vec<_>>())?;
        report(iteration)
    })
}
