//! Moves each centroid to the mean of its rows on all ranks. This is the part of an iteration that
//! knows the devices and the ranks.
//!
//! [`HostUpdater`] suits any engine and communicator: it rounds the sums on the host. The one in
//! `gpu` keeps the sums and the centroids on the GPUs, and gives the same bytes.

use std::sync::atomic::{AtomicBool, Ordering};

use super::engine::Engine;
use super::odds::Odds;
use super::rows::RankRows;
use super::sums::CentroidSums;
use crate::comm::Communicator;
use crate::distance;
use crate::error::Result;
use crate::host::memory;

/// How sums become a centroid.
#[derive(Clone, Copy)]
pub(super) struct MeanRule {
    /// Whether they are divided by their length, and not by their weight.
    pub(super) spherical: bool,
    /// Whether the centroids stay as they are.
    pub(super) frozen: bool,
}

impl MeanRule {
    /// Collective. Makes `centroids` from all ranks' sums. `weights` has room for each cluster's.
    pub(super) fn move_centroids(
        self,
        sums: &CentroidSums,
        comm: &dyn Communicator,
        centroids: &mut [f32],
        mut weights: Vec<f64>,
    ) -> Result<Update> {
        let Self { spherical, frozen } = self;
        let limit = distance::value_limit(centroids.len() / weights.len());
        let moved = AtomicBool::new(false);
        let objective = sums.reduce(comm, centroids, &mut weights, |sums, weight, centroid| {
            let divisor = if spherical { distance::length(sums) } else { weight };
            if divisor == 0.0 || frozen {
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
        Ok(Update { objective, weights, moved: moved.into_inner() })
    }
}

/// What one update found, over all ranks.
pub(super) struct Update {
    /// Of the centroids that it began with.
    pub(super) objective: f64,
    /// The total weight of each cluster.
    pub(super) weights: Vec<f64>,
    /// Whether any centroid has changed.
    pub(super) moved: bool,
}

/// Every method but `engine` and `odds` is collective.
pub(super) trait Updater {
    /// Labels the rows and moves the centroids. It may keep the new ones to itself: `centroids` is
    /// then out of date, and is not read again, until [`Self::download`].
    fn update(&mut self, centroids: &mut [f32]) -> Result<Update>;

    /// Brings `centroids` up to date. The next update starts from them, so they may be changed.
    fn download(&mut self, centroids: &mut [f32]) -> Result<()>;

    /// Makes one rank's failure that of all: now, or else in the next update or download.
    fn agree_soon(&mut self, outcome: Result<()>) -> Result<()>;

    /// It has each row's nearest centroid in the last update.
    fn engine(&self) -> &dyn Engine;

    /// [`Engine::odds`] by the labels of the last update.
    fn odds(&self, spherical: bool, centroids: &[f32]) -> Result<Box<dyn Odds + '_>> {
        self.engine().odds(spherical, centroids)
    }
}

pub(super) struct HostUpdater<'a> {
    pub(super) rows: &'a RankRows,
    pub(super) comm: &'a dyn Communicator,
    pub(super) engine: Box<dyn Engine + 'a>,
    pub(super) rule: MeanRule,
}

impl Updater for HostUpdater<'_> {
    fn update(&mut self, centroids: &mut [f32]) -> Result<Update> {
        let Self { rows, comm, rule, .. } = *self;
        let weights = memory::zeroed(centroids.len() / rows.dim, "the clusters' weights");
        let local = weights.and_then(|weights| {
            Ok((weights, rows.while_unchanged(|| self.engine.assign(centroids, None))?))
        });
        let (weights, sums) = comm.agree(local)?;
        rule.move_centroids(sums, comm, centroids, weights)
    }

    fn download(&mut self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn agree_soon(&mut self, outcome: Result<()>) -> Result<()> {
        self.comm.agree(outcome)
    }

    fn engine(&self) -> &dyn Engine {
        &*self.engine
    }
}
