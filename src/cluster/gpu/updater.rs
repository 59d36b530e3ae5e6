//! Moves the centroids without bringing them, or their sums, to the host.
//!
//! The host waits twice in an update. First it waits for the pass. Then the lead adds up the sums
//! of all GPUs and ranks and rounds them to centroids, and the host waits for a *report*: the
//! clusters' weights, the objective, and whether a centroid has moved.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};

use super::arguments::{self, ClusterKernel, UpdateArgs};
use super::engine::GpuEngine;
use super::rank_sum::{RankSum, sum_by_all_to_all};
use crate::cluster::engine::Engine;
use crate::cluster::updater::{MeanRule, Update, Updater};
use crate::comm::Communicator;
use crate::cuda::{DeviceMemory, PinnedMemory};
use crate::distance;
use crate::error::Result;
use crate::host::memory;

pub(in crate::cluster) struct GpuUpdater<'a> {
    /// It is dropped first, which waits for the work that uses the memory below.
    engine: GpuEngine<'a>,
    comm: &'a dyn Communicator,
    rank_sum: RankSum,
    rule: MeanRule,
    /// On the lead: the engine's words, added up, and then the number of ranks that have failed.
    /// A lone GPU needs none, since its sums are the totals.
    totals: Option<DeviceMemory>,
    /// A word that says whether a centroid has moved, the clusters' weights, and the *tail* of the
    /// totals, which is all that follows the centroids' sums.
    report: PinnedMemory,
    /// Whether the lead has later centroids than the host.
    ahead: bool,
    /// A failure that the other ranks have yet to hear of.
    held: Result<()>,
}

impl<'a> GpuUpdater<'a> {
    pub(in crate::cluster) fn new(
        engine: GpuEngine<'a>,
        comm: &'a dyn Communicator,
        rank_sum: RankSum,
        rule: MeanRule,
    ) -> Result<Self> {
        let context = engine.group.lead().0.enter()?;
        // Loading a kernel later would wait for a sum over the ranks, with no deadline.
        context.load(ClusterKernel::Update.kernel())?;
        context.load(ClusterKernel::Add.kernel())?;
        let words = match rank_sum {
            RankSum::Alone if engine.group.members.len() == 1 => 0,
            RankSum::Alone => engine.words(),
            RankSum::Queued => engine.words() + 1,
            RankSum::AllToAll => 2 * engine.words().next_multiple_of(comm.size()),
        };
        let allocate = || context.allocate(8 * words, "the total of the sums");
        let totals = (words > 0).then(allocate).transpose()?;
        let report_words = 1 + engine.k + engine.sums.objective.len() + 1;
        let report = context.allocate_pinned(8 * report_words, "the clusters' weights")?;
        Ok(Self { engine, comm, rank_sum, rule, totals, report, ahead: false, held: Ok(()) })
    }

    fn totals(&self) -> u64 {
        self.totals.as_ref().map_or(self.engine.group.lead().1.sums, |totals| totals.address)
    }

    /// The part of an update that needs no other rank. It leaves this rank's total queued.
    fn sum_own_rows(&mut self, centroids: &[f32]) -> Result<()> {
        mem::replace(&mut self.held, Ok(()))?;
        if !mem::replace(&mut self.ahead, true) {
            self.engine.upload(centroids)?;
        }
        let rows = self.engine.rows;
        rows.while_unchanged(|| self.engine.pass())?;
        self.engine.group.add_up(|arrays| arrays.sums, self.engine.words(), self.totals())
    }

    /// Collective. Adds up the ranks' totals, makes centroids of them, and waits for the report.
    /// `own` is how this rank has fared so far.
    fn finish<T>(&self, own: Result<T>) -> Result<T> {
        let Self { comm, rank_sum, .. } = *self;
        let group = &self.engine.group;
        let totals = self.totals();
        let words = self.engine.words();
        let objective_limbs = self.engine.sums.objective.len();
        let round_and_wait = || self.queue_means(objective_limbs).and_then(|()| group.wait());
        match rank_sum {
            RankSum::Alone => own.and_then(|own| round_and_wait().map(|()| own)),
            RankSum::AllToAll => {
                let words = words.next_multiple_of(comm.size());
                let spare = totals + 8 * words as u64;
                let summed = sum_by_all_to_all(comm, group, totals, spare, words)?;
                let rounded = summed.and_then(|()| round_and_wait());
                comm.agree(own.and_then(|own| rounded.map(|()| own)))
            }
            RankSum::Queued => {
                // A failure travels with the sums, to save a collective and its wait.
                let failures = totals + 8 * words as u64;
                rank_sum.queue_and_wait(comm, group, words + 1, &mut |queue_sum| {
                    group.lead().0.fill(failures, 0, 8)?;
                    if own.is_err() {
                        group.lead().0.fill(failures, 1, 1)?;
                    }
                    queue_sum(totals, words + 1)?;
                    self.queue_means(objective_limbs + 1)
                })?;
                let failures = self.tail()[objective_limbs].load(Ordering::Relaxed);
                if failures > 0 { comm.agree(own) } else { own }
            }
        }
    }

    /// Queues the kernel that writes the centroids, and a report with so many words of the `tail`.
    fn queue_means(&self, tail: usize) -> Result<()> {
        let GpuEngine { rows, k, .. } = self.engine;
        let format = self.engine.sums.format;
        let (lead, arrays) = self.engine.group.lead();
        let report = self.report.address;
        self.report.words()[0].store(0, Ordering::Relaxed);
        let args = UpdateArgs {
            totals: self.totals(),
            centroids: arrays.centroids.values,
            k: k as u64,
            dim: rows.dim as u64,
            columns: format.columns.into(),
            weight: format.weight.into(),
            tail: tail as u64,
            spherical: self.rule.spherical.into(),
            frozen: self.rule.frozen.into(),
            limit: distance::value_limit(rows.dim),
            moved: report,
            weights: report + 8,
            tail_out: report + 8 * (1 + k) as u64,
        };
        let context = lead.enter()?;
        let blocks = arguments::blocks(&context, k);
        context.launch(ClusterKernel::Update.kernel(), blocks, &args, lead.stream())
    }

    /// That of the report.
    fn tail(&self) -> &[AtomicU64] {
        &self.report.words()[1 + self.engine.k..]
    }
}

impl Updater for GpuUpdater<'_> {
    fn update(&mut self, centroids: &mut [f32]) -> Result<Update> {
        let own = self.sum_own_rows(centroids);
        let own = own.and_then(|()| memory::zeroed(self.engine.k, "the clusters' weights"));
        let mut weights: Vec<f64> = self.finish(own)?;
        let read = |word: &AtomicU64| word.load(Ordering::Relaxed);
        let report = self.report.words();
        for (weight, word) in weights.iter_mut().zip(&report[1..]) {
            *weight = f64::from_bits(read(word));
        }
        let tail = Vec::from_iter(self.tail().iter().map(|word| read(word).cast_signed()));
        let objective = self.engine.sums.format.objective.round(&tail, 1);
        Ok(Update { objective, weights, moved: read(&report[0]) != 0 })
    }

    fn download(&mut self, centroids: &mut [f32]) -> Result<()> {
        let mut outcome = mem::replace(&mut self.held, Ok(()));
        if mem::take(&mut self.ahead) {
            let (lead, arrays) = self.engine.group.lead();
            outcome = outcome.and_then(|()| lead.read(arrays.centroids.values, centroids));
        }
        self.comm.agree(outcome)
    }

    fn agree_soon(&mut self, outcome: Result<()>) -> Result<()> {
        self.held = outcome;
        Ok(())
    }

    fn engine(&self) -> &dyn Engine {
        &self.engine
    }
}
