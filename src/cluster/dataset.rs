//! One rank's rows, checked, with the devices that work on them.
//!
//! Every choice between the CPU and GPUs is made here. A dataset also owns its rows' copies on the
//! GPUs, so that all passes over it share them.

use std::ops::Deref;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::cpu::{CpuEngine, CpuOdds};
use super::devices::choose_gpus;
use super::engine::Engine;
use super::gpu::{self, GpuEngine, GpuOdds, GpuUpdater, RankSum, RowDistribution};
use super::odds::Odds;
use super::rows::{RankRows, SumRanges};
use super::updater::{HostUpdater, MeanRule, Updater};
use super::weights;
use crate::array::Array;
use crate::comm::Communicator;
use crate::cuda::Gpu;
use crate::distance::{self, BitRange, CostMetric};
use crate::error::Result;
use crate::random::KeyedRng;
use crate::table::Tensor;

/// Derefs to its rows.
pub(super) struct Dataset {
    pub(super) rows: RankRows,
    /// Those that work on the rows; none for the CPU. The first adds up what all have found.
    pub(super) gpus: Vec<&'static Gpu>,
    /// Made at first need.
    distribution: OnceBox<RowDistribution>,
}

impl Deref for Dataset {
    type Target = RankRows;

    fn deref(&self) -> &RankRows {
        &self.rows
    }
}

impl Dataset {
    /// Collective. Reads every row once, to check it.
    pub(super) fn new(
        table: Tensor,
        weights: Option<&Array>,
        devices: &[i32],
        comm: &dyn Communicator,
    ) -> Result<Self> {
        let mut dataset = comm.agree(Self::unchecked(table, devices))?;
        dataset.gpus.sort_by_key(|gpu| Some(gpu.ordinal) != comm.gpu());
        comm.ensure_same(&[("the number of columns", &dataset.dim)])?;
        if let Some((weights, scale)) = weights::read(dataset.set, weights, dataset.len, comm)? {
            dataset.rows.weights = Some(Arc::new(weights));
            dataset.rows.scale = scale;
        }
        let ranges = comm.share(dataset.check_values())?;
        dataset.rows.ranges = ranges.into_iter().fold(SumRanges::EMPTY, SumRanges::join);
        dataset.rows.number_globally(comm)?;
        Ok(dataset)
    }

    /// One rank's rows, with no weights, before any has been checked.
    pub(super) fn unchecked(table: Tensor, devices: &[i32]) -> Result<Self> {
        let rows = RankRows::new(table)?;
        let gpus = choose_gpus(&rows.table, devices)?;
        Ok(Self { rows, gpus, distribution: OnceBox::new() })
    }

    /// Whether rows are on a GPU, and need not come to the host to be looked at.
    pub(super) fn stays_on_gpus(&self) -> bool {
        self.table.has_gpu_shards() && !self.gpus.is_empty()
    }

    fn check_values(&self) -> Result<SumRanges> {
        if !self.stays_on_gpus() {
            return self.rows.check_all();
        }
        let weights = match &self.weights {
            Some(weights) => distance::bit_range(self.set, weights, 1.0),
            None => BitRange::ONE,
        };
        Ok(SumRanges { terms: gpu::check_values(&self.rows, &self.gpus)?, weights })
    }

    /// The engine for these devices, and `k` centroids. Unless `summed`, it only labels. It may
    /// spend `spare` bytes on speed.
    pub(super) fn engine(
        &self,
        metric: CostMetric,
        k: usize,
        summed: bool,
        spare: usize,
    ) -> Result<Box<dyn Engine + '_>> {
        if self.gpus.is_empty() {
            let summed = if summed { k } else { 0 };
            return Ok(Box::new(CpuEngine::new(&self.rows, metric, summed, spare)?));
        }
        Ok(Box::new(GpuEngine::new(&self.rows, self.distribution()?, metric, k, summed)?))
    }

    /// Collective. The updater for these devices and ranks.
    pub(super) fn updater<'a>(
        &'a self,
        comm: &'a dyn Communicator,
        metric: CostMetric,
        k: usize,
        rule: MeanRule,
        spare: usize,
    ) -> Result<Box<dyn Updater + 'a>> {
        let Some(rank_sum) = RankSum::choose(comm, &self.gpus)? else {
            let engine = comm.agree(self.engine(metric, k, true, spare))?;
            return Ok(Box::new(HostUpdater { rows: self, comm, engine, rule }));
        };
        let on_gpus = || {
            let engine = GpuEngine::new(&self.rows, self.distribution()?, metric, k, true)?;
            GpuUpdater::new(engine, comm, rank_sum, rule)
        };
        Ok(Box::new(comm.agree(on_gpus())?))
    }

    /// The odds of rows that are far from every centroid, to be lowered by one centroid at a time.
    pub(super) fn odds(&self, spherical: bool) -> Result<Box<dyn Odds + '_>> {
        if self.gpus.is_empty() {
            return Ok(Box::new(CpuOdds::new(self, spherical, f32::MAX)?));
        }
        Ok(Box::new(GpuOdds::new(self, self.distribution()?, spherical, 1)?))
    }

    /// Collective. [`gpu::try_plus_plus`], if the ranks' GPUs can add up without the host.
    pub(super) fn try_plus_plus_on_gpus(
        &self,
        comm: &dyn Communicator,
        spherical: bool,
        point: &dyn Fn(usize) -> u128,
        centroids: &mut [f32],
    ) -> Result<bool> {
        let Some(rank_sum @ (RankSum::Alone | RankSum::Queued)) =
            RankSum::choose(comm, &self.gpus)?
        else {
            return Ok(false);
        };
        let distribution = comm.agree(self.distribution())?;
        gpu::try_plus_plus(self, distribution, comm, rank_sum, spherical, point, centroids)
    }

    /// Each row's squared distance from a centroid. Only for a dataset that has GPUs.
    pub(super) fn distances_on_gpus(&self, centroid: &[f32]) -> Result<Vec<f32>> {
        let mut odds = GpuOdds::new(self, self.distribution()?, false, 1)?;
        odds.lower(centroid)?;
        odds.distances()
    }

    /// Only for a dataset that has GPUs.
    fn distribution(&self) -> Result<&RowDistribution> {
        let distribute = || RowDistribution::new(&self.rows, &self.gpus, true).map(Box::new);
        self.distribution.get_or_try_init(distribute)
    }

    /// Collective. `count` of all ranks' rows, each as likely as any other, in their order.
    pub(super) fn sampled(
        &self,
        comm: &dyn Communicator,
        rng: KeyedRng,
        count: usize,
    ) -> Result<Self> {
        self.select(comm, self.draw_sample(rng, count))
    }

    /// Collective. The rows with these local numbers, which ascend.
    pub(super) fn subset(&self, comm: &dyn Communicator, members: &[usize]) -> Result<Self> {
        self.select(comm, self.table_rows(members.iter().copied()))
    }

    /// The same rows. What it copies to a GPU is freed with it.
    pub(super) fn alias(&self) -> Result<Self> {
        let sample = match self.sample {
            Some(_) => Some(self.table_rows(0..self.len)?),
            None => None,
        };
        Ok(self.on_same_devices(self.with_sample(sample)))
    }

    fn select(&self, comm: &dyn Communicator, sample: Result<Vec<usize>>) -> Result<Self> {
        let mut rows = self.with_sample(Some(comm.agree(sample)?));
        rows.number_globally(comm)?;
        Ok(self.on_same_devices(rows))
    }

    fn on_same_devices(&self, rows: RankRows) -> Self {
        Self { rows, gpus: self.gpus.clone(), distribution: OnceBox::new() }
    }
}
