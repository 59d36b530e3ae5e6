//! Lloyd's algorithm, written once for any engine and any number of ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::engine::{self, Engine};
use super::kmeans::{Options, Start};
use super::seeding::Seeder;
use crate::distance;
use crate::error::Result;
use crate::host::memory;
use crate::random::{Purpose, Stream};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Iteration {
    pub(crate) restart: usize,
    pub(crate) number: usize,
    /// Of the centroids that the iteration began with.
    pub(crate) objective: f64,
    pub(crate) seconds: f64,
    pub(crate) imbalance: f64,
    pub(crate) splits: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    IterationLimit,
    Converged,
    /// There are only this many distinct rows, and each is a centroid.
    FewDistinctRows(usize),
}

/// The iterations from one start.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    #[serde(skip)]
    pub(super) centroids: Vec<f32>,
    pub(super) iterations: Vec<Iteration>,
    /// None while it goes on.
    pub(super) ending: Option<Ending>,
}

/// All that the remaining iterations depend on.
#[derive(Serialize, Deserialize)]
pub(super) struct State {
    restart: usize,
    pub(super) current: Run,
    /// Of the earlier restarts.
    pub(super) best: Option<Run>,
}

/// One flat clustering, with its restarts.
pub(super) struct Lloyd<'a> {
    pub(super) seeder: Seeder<'a>,
    pub(super) k: usize,
    pub(super) options: &'a Options<'a>,
    /// The checked values of [`Start::Given`].
    pub(super) given: &'a [f32],
    /// The distinct rows, if they are fewer than `k`.
    pub(super) distinct: Option<Vec<usize>>,
    /// The bytes that the engine may spend on speed.
    pub(super) spare: usize,
}

impl Lloyd<'_> {
    /// Collective. Goes on from `resumed`, calls `after` each iteration, and returns the best run.
    pub(super) fn run(
        &self,
        resumed: Option<State>,
        mut after: impl FnMut(&State, &Iteration) -> Result<()>,
    ) -> Result<Run> {
        let Self { seeder: Seeder { rows, comm, .. }, k, options, .. } = *self;
        let engine = &mut *comm.agree(engine::choose(rows, options.metric(), k, self.spare))?;
        let mut state = match resumed {
            Some(state) => state,
            None => State { restart: 0, current: self.start(0)?, best: None },
        };
        loop {
            while state.current.ending.is_none() {
                let iteration = self.advance(engine, state.restart, &mut state.current)?;
                after(&state, &iteration)?;
            }
            let State { restart, current, best } = state;
            let best = match best {
                Some(best) if self.cost(&best) <= self.cost(&current) => best,
                _ => current,
            };
            let restart = restart + 1;
            let pointless = self.distinct.is_some() || options.iterations == 0;
            if pointless || restart >= options.restarts as usize {
                return Ok(best);
            }
            state = State { restart, current: self.start(restart)?, best: Some(best) };
        }
    }

    /// The latest objective, signed so that less is better.
    fn cost(&self, run: &Run) -> Option<f64> {
        let sign = f64::from(self.options.metric().orient(1.0));
        run.iterations.last().map(|iteration| sign * iteration.objective)
    }

    fn start(&self, restart: usize) -> Result<Run> {
        let Self { seeder, options, .. } = *self;
        let dim = seeder.rows.dim;
        let mut centroids = seeder.comm.agree(memory::zeroed(self.k * dim, "the centroids"))?;
        let stream = Stream::new(options.seed, Purpose::Start).branch(restart);
        match (&self.distinct, &options.start) {
            // Nothing beats a centroid on every row. Ties keep the repeats empty.
            (Some(rows), _) => seeder.fetch(|label| rows[label % rows.len()], &mut centroids)?,
            (_, Start::Random) => seeder.random(stream, &mut centroids)?,
            (_, Start::PlusPlus) => seeder.plus_plus(stream, &mut centroids)?,
            (_, Start::Given(_)) => {
                centroids.copy_from_slice(self.given);
                centroids.chunks_mut(dim).for_each(|centroid| seeder.project(centroid));
            }
        }
        let ending = (options.iterations == 0).then_some(Ending::IterationLimit);
        Ok(Run { centroids, iterations: Vec::new(), ending })
    }

    /// Adds an iteration to `run`, and decides whether that ends it.
    fn advance(&self, engine: &mut dyn Engine, restart: usize, run: &mut Run) -> Result<Iteration> {
        let Options { tolerance, iterations, .. } = *self.options;
        let (before, number) = (self.cost(run), run.iterations.len());
        let (iteration, moved) = self.iterate(engine, restart, number, &mut run.centroids)?;
        run.iterations.push(iteration);
        let slowed = before.zip(self.cost(run)).is_some_and(|(before, now)| {
            tolerance > 0.0 && before - now <= tolerance * before.abs()
        });
        run.ending = if let Some(distinct) = &self.distinct {
            Some(Ending::FewDistinctRows(distinct.len()))
        } else if iteration.splits == 0 && (slowed || !moved) {
            Some(Ending::Converged)
        } else {
            (number + 1 >= iterations as usize).then_some(Ending::IterationLimit)
        };
        Ok(iteration)
    }

    /// Labels the rows and moves the centroids. Also returns whether any mean has changed.
    fn iterate(
        &self,
        engine: &mut dyn Engine,
        restart: usize,
        number: usize,
        centroids: &mut [f32],
    ) -> Result<(Iteration, bool)> {
        let began = Instant::now();
        let Seeder { rows, comm, spherical } = self.seeder;
        let settled = self.distinct.is_some();
        let weights = memory::zeroed(self.k, "the clusters' weights");
        let local = weights.and_then(|weights| {
            Ok((weights, rows.while_unchanged(|| engine.assign(centroids, None))?))
        });
        let (mut weights, sums) = comm.agree(local)?;
        let (limit, moved) = (distance::value_limit(rows.dim), AtomicBool::new(false));
        let objective = sums.reduce(comm, centroids, &mut weights, |sums, weight, centroid| {
            let divisor = if spherical { distance::length(sums) } else { weight };
            if divisor == 0.0 || settled {
                return;
            }
            let mut changed = false;
            for (value, sum) in centroid.iter_mut().zip(sums) {
                // Products with weights are rounded, which can carry a mean past the rows' limit.
                let mean = ((sum / divisor) as f32).clamp(-limit, limit);
                changed |= std::mem::replace(value, mean) != mean;
            }
            moved.fetch_or(changed, Ordering::Relaxed);
        })?;
        let objective = rows.scale.undo(objective);

        // All ranks have the same weights, so they meet only if some cluster is empty.
        let empty = (0..self.k).filter(|&label| weights[label] == 0.0);
        let empty = match weights.contains(&0.0) {
            true => comm.agree(memory::collect(empty, "the empty clusters"))?,
            false => Vec::new(),
        };
        let stream =
            |purpose| Stream::new(self.options.seed, purpose).branch(restart).branch(number);
        let mut splits = match empty.is_empty() || settled {
            true => 0,
            false => {
                self.seeder.split(stream(Purpose::Split), engine.labels(), &empty, centroids)?
            }
        };
        // The halves of a cluster need two more iterations to settle.
        if self.options.hierarchical && !settled && number + 2 < self.options.iterations as usize {
            splits +=
                self.seeder.even(stream(Purpose::Even), engine.labels(), &weights, centroids)?;
        }
        let (total, squares) =
            weights.iter().fold((0.0, 0.0), |sums, w| (sums.0 + w, sums.1 + w * w));
        let imbalance = self.k as f64 * squares / (total * total);
        let seconds = began.elapsed().as_secs_f64();
        Ok((
            Iteration { restart, number, objective, seconds, imbalance, splits },
            moved.into_inner(),
        ))
    }
}
