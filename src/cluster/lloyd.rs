//! Lloyd's algorithm, written once for any engine and any number of ranks.
//!
//! An iteration has an [`Updater`] move each centroid to the mean of its rows, and then refills
//! empty clusters. The updater may keep the centroids to itself until they are asked for. A *run*
//! is the iterations from one start.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::balance;
use super::capped::CappedUpdater;
use super::options::{Init, KMeansOptions};
use super::seeding::Seeder;
use super::updater::{MeanRule, Update, Updater};
use crate::cuda::NvtxRange;
use crate::error::Result;
use crate::host::memory;
use crate::random::{KeyedRng, Purpose};

/// What happened in one iteration of k-means.
///
/// ```
/// use rowfeed::{KMeans, KMeansOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let kmeans = KMeans::new(&rows, 2, &KMeansOptions::default())?;
/// assert_eq!(kmeans.iterations().last().unwrap().objective, 1.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KMeansStats {
    // Checkpoints hold the fields in this order.
    /// The run that it belongs to, counted from 0.
    pub restart: usize,
    /// Its number in that run, from 0.
    pub iteration: usize,
    /// The sum of squared distances to the centroids that the iteration began with, or if spherical
    /// of dot products.
    pub objective: f64,
    /// How long it took.
    pub seconds: f64,
    /// Faiss's imbalance factor: 1 if all clusters have the same size, and otherwise more.
    pub imbalance: f64,
    /// The empty clusters that were refilled.
    pub splits: usize,
}

/// Why a run of k-means stopped.
///
/// ```
/// use rowfeed::{Ending, KMeans, KMeansOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![7.0f32; 4], &[4, 1])?;
/// let kmeans = KMeans::new(&rows, 2, &KMeansOptions::default())?;
/// assert_eq!(kmeans.ending(), Ending::FewDistinctRows(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ending {
    /// It made all its iterations.
    IterationLimit,
    /// The centroids no longer changed, or the objective changed by less than the tolerance.
    Converged,
    /// There are only this many distinct rows, and each is a centroid.
    FewDistinctRows(usize),
}

/// The iterations from one start.
#[derive(Serialize, Deserialize)]
pub(super) struct LloydRun {
    #[serde(skip)]
    pub(super) centroids: Vec<f32>,
    pub(super) iterations: Vec<KMeansStats>,
    /// None while it goes on.
    pub(super) ending: Option<Ending>,
}

/// All that the remaining iterations depend on.
#[derive(Serialize, Deserialize)]
pub(super) struct LloydState {
    restart: usize,
    pub(super) current: LloydRun,
    /// Of the earlier restarts.
    pub(super) best: Option<LloydRun>,
}

/// Collective. Keeps the state after an iteration.
type Save<'a> = &'a dyn Fn(&LloydState) -> Result<()>;

/// One flat clustering, with its restarts.
pub(super) struct Lloyd<'a> {
    pub(super) seeder: Seeder<'a>,
    pub(super) k: usize,
    pub(super) options: &'a KMeansOptions<'a>,
    /// The checked values of [`Init::Centroids`].
    pub(super) given: &'a [f32],
    /// The distinct rows, if they are fewer than `k`.
    pub(super) distinct: Option<Vec<usize>>,
    /// The bytes that it may spend on speed.
    pub(super) spare: usize,
}

impl Lloyd<'_> {
    /// Collective. Goes on from `resumed`, and returns the best run. Each iteration is saved, and
    /// then goes to `report`, which is this rank's own and may fail on it alone.
    pub(super) fn run(
        &self,
        resumed: Option<LloydState>,
        save: Option<Save>,
        report: &mut dyn FnMut(&KMeansStats) -> Result<()>,
    ) -> Result<LloydRun> {
        let options = self.options;
        let updater = &mut *self.updater()?;
        let mut state = match resumed {
            Some(state) => state,
            None => LloydState { restart: 0, current: self.start(0)?, best: None },
        };
        loop {
            while state.current.ending.is_none() {
                let iteration = self.advance(updater, state.restart, &mut state.current)?;
                if let Some(save) = save {
                    updater.download(&mut state.current.centroids)?;
                    save(&state)?;
                }
                updater.agree_soon(report(&iteration))?;
            }
            updater.download(&mut state.current.centroids)?;
            let LloydState { restart, current, best } = state;
            let best = match best {
                Some(best) if self.cost(&best) <= self.cost(&current) => best,
                _ => current,
            };
            let restart = restart + 1;
            let pointless = self.distinct.is_some() || options.iterations == 0;
            if pointless || restart >= options.restarts as usize {
                return Ok(best);
            }
            state = LloydState { restart, current: self.start(restart)?, best: Some(best) };
        }
    }

    /// Collective.
    fn updater(&self) -> Result<Box<dyn Updater + '_>> {
        let Self { seeder: Seeder { rows, comm, spherical }, k, options, .. } = *self;
        let metric = options.metric();
        let rule = MeanRule { spherical, frozen: self.distinct.is_some() };
        let spare = self.spare_each();
        let Some(cap) = options.binding_cap(rows.total, k) else {
            return rows.updater(comm, metric, k, rule, spare);
        };
        Ok(Box::new(comm.agree(CappedUpdater::new(rows, comm, metric, k, cap, rule, spare))?))
    }

    /// The spare bytes of the engine, and those of k-means++. On a restart both are in use.
    fn spare_each(&self) -> usize {
        let shared = self.options.restarts > 1 && matches!(self.options.init, Init::PlusPlus);
        if shared { self.spare / 2 } else { self.spare }
    }

    /// The latest objective, signed so that less is better.
    fn cost(&self, run: &LloydRun) -> Option<f64> {
        let sign = f64::from(self.options.metric().orient(1.0));
        run.iterations.last().map(|iteration| sign * iteration.objective)
    }

    fn start(&self, restart: usize) -> Result<LloydRun> {
        let Self { seeder, options, .. } = *self;
        let dim = seeder.rows.dim;
        let mut centroids = seeder.comm.agree(memory::zeroed(self.k * dim, "the centroids"))?;
        let rng = KeyedRng::new(options.seed, Purpose::Start).branch(restart);
        match (&self.distinct, &options.init) {
            // Nothing beats a centroid on every row. Ties keep the repeats empty.
            (Some(rows), _) => seeder.fetch(|label| rows[label % rows.len()], &mut centroids)?,
            (_, Init::Random) => seeder.random(rng, &mut centroids)?,
            (_, Init::PlusPlus) => seeder.plus_plus(rng, self.spare_each(), &mut centroids)?,
            (_, Init::Centroids(_)) => {
                centroids.copy_from_slice(self.given);
                centroids.chunks_mut(dim).for_each(|centroid| seeder.project(centroid));
            }
        }
        let ending = (options.iterations == 0).then_some(Ending::IterationLimit);
        Ok(LloydRun { centroids, iterations: Vec::new(), ending })
    }

    /// Adds an iteration to `run`, and decides whether that ends it.
    fn advance(
        &self,
        updater: &mut dyn Updater,
        restart: usize,
        run: &mut LloydRun,
    ) -> Result<KMeansStats> {
        let _range = NvtxRange::push(c"rowfeed k-means iteration");
        let KMeansOptions { tolerance, iterations, .. } = *self.options;
        let before = self.cost(run);
        let number = run.iterations.len();
        let (iteration, moved) = self.iterate(updater, restart, number, &mut run.centroids)?;
        run.iterations.push(iteration);
        let slowed = before.zip(self.cost(run)).is_some_and(|(before, now)| {
            tolerance > 0.0 && before - now <= tolerance * before.abs()
        });
        run.ending = if let Some(distinct) = &self.distinct {
            Some(Ending::FewDistinctRows(distinct.len()))
        } else if iteration.splits == 0 && (slowed || !moved) {
            Some(Ending::Converged)
        } else if number + 1 >= iterations as usize {
            Some(Ending::IterationLimit)
        } else {
            None
        };
        Ok(iteration)
    }

    /// Labels the rows and moves the centroids. Also returns whether any mean has changed.
    fn iterate(
        &self,
        updater: &mut dyn Updater,
        restart: usize,
        number: usize,
        centroids: &mut [f32],
    ) -> Result<(KMeansStats, bool)> {
        let began = Instant::now();
        let Seeder { rows, comm, .. } = self.seeder;
        let centroids_are_final = self.distinct.is_some();
        let Update { objective, weights, moved } = updater.update(centroids)?;
        let objective = rows.scale.undo(objective);

        // All ranks have the same weights, so they meet only if some cluster needs a new centroid.
        let rng =
            |purpose| KeyedRng::new(self.options.seed, purpose).branch(restart).branch(number);
        let mut splits = 0;
        if !centroids_are_final && weights.contains(&0.0) {
            let empty = (0..self.k).filter(|&label| weights[label] == 0.0);
            let empty = comm.agree(memory::collect(empty, "the empty clusters"))?;
            updater.download(centroids)?;
            splits += self.seeder.split(rng(Purpose::Split), updater, &empty, centroids)?;
        }
        // The halves of a cluster need two more iterations to settle.
        if self.options.hierarchical
            && !centroids_are_final
            && number + 2 < self.options.iterations as usize
            && balance::is_needed(&weights)
        {
            updater.download(centroids)?;
            splits += self.seeder.balance(
                rng(Purpose::Balance),
                updater.engine(),
                &weights,
                centroids,
            )?;
        }
        let (total, squares) =
            weights.iter().fold((0.0, 0.0), |sums, w| (sums.0 + w, sums.1 + w * w));
        let imbalance = self.k as f64 * squares / (total * total);
        let seconds = began.elapsed().as_secs_f64();
        let stats =
            KMeansStats { restart, iteration: number, objective, seconds, imbalance, splits };
        Ok((stats, moved))
    }
}
