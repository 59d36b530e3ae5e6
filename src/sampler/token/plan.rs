//! The part of token batching that all epochs share: the pools, their batches, and which batches
//! are neighbours.
//!
//! The samples, sorted by length, are cut into *pools* of nearly equal length. A pool is a whole
//! number of batches, each as large as the budget allows for the pool's longest sample. So however
//! a pool is shuffled, its batches fit, and every epoch has the same number of them.
//!
//! The batches are sorted by *cost class*, which is their padded size to a sixteenth, and then by
//! length. An epoch shuffles them in *bundles* within each class, and then in longer *runs*. Ranks
//! that share a step then have similar lengths if they share a bundle, and similar costs if they
//! share a run.

use std::ops::Range;

use crate::error::Result;
use crate::host::{interrupt, memory};
use crate::random::KeyedRng;
use crate::sampler::interruptible;
use crate::sampler::sorted::SortedSamples;

const PURPOSE: &str = "a token sampler's batches";
/// A pool's samples are shorter than its longest by at most one part in this many.
const POOL_TOLERANCE: u64 = 64;
/// The same for a pool that would otherwise be one batch, and so the same in every epoch.
const PAIR_TOLERANCE: u64 = 8;
const COST_CLASSES: u128 = 16;
/// Powers of two, like most worlds, so that few steps straddle two bundles or two runs.
const LONGEST_BUNDLE: usize = 8;
const LONGEST_RUN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct PlannedBatch {
    pub(super) pool: usize,
    /// Where it starts in the shuffled pool.
    pub(super) first: usize,
    pub(super) size: usize,
}

pub(super) struct BatchPlan {
    /// Where each pool is in the sorted samples, the longest first.
    pub(super) pools: Vec<Range<usize>>,
    pub(super) batches: Vec<PlannedBatch>,
    /// The bundles that are wholly in one class, for each class that has several.
    classes: Vec<Range<usize>>,
    /// In batches.
    bundle_len: usize,
    run_len: usize,
}

impl BatchPlan {
    /// No sample is longer than `max_tokens`.
    pub(super) fn new(samples: &SortedSamples, max_tokens: u64, max_size: usize) -> Result<Self> {
        let mut pools = Vec::new();
        let mut batches = Vec::new();
        let mut costs = Vec::new();
        let mut end = samples.len();
        while end > 0 {
            let longest = samples.key_at(end - 1).max(1);
            let size = max_size.min((max_tokens / longest) as usize);
            let start = pool_start(samples, end, size);
            let count = (end - start).div_ceil(size);
            memory::reserve(&mut batches, count, PURPOSE)?;
            memory::reserve(&mut costs, count, PURPOSE)?;
            for first in (0..end - start).step_by(size) {
                interrupt::check_at(batches.len() + 1)?;
                let size = size.min(end - start - first);
                batches.push(PlannedBatch { pool: pools.len(), first, size });
                costs.push(size as u64 * longest);
            }
            memory::reserve(&mut pools, 1, PURPOSE)?;
            pools.push(start..end);
            end = start;
        }

        let largest_cost = u128::from(costs.iter().copied().max().expect("there is a sample"));
        let class = |cost: u64| COST_CLASSES * largest_cost / u128::from(cost);
        let ranked = costs.iter().enumerate().map(|(batch, &cost)| (class(cost), batch));
        let mut ranked = memory::collect(ranked, PURPOSE)?;
        interruptible::sort(&mut ranked)?;
        let batches = memory::collect(ranked.iter().map(|&(_, batch)| batches[batch]), PURPOSE)?;

        // There are at least as many runs as a run has batches, so that shuffling them mixes well.
        let run_len = LONGEST_RUN.min(1 << (batches.len().ilog2() / 2));
        let bundle_len = LONGEST_BUNDLE.min(run_len);
        let mut class_end = 0usize;
        let classes = ranked.chunk_by(|a, b| a.0 == b.0).map(|class| {
            let first_bundle = class_end.div_ceil(bundle_len);
            class_end += class.len();
            first_bundle..class_end / bundle_len
        });
        let classes = memory::collect(classes.filter(|bundles| bundles.len() > 1), PURPOSE)?;
        Ok(Self { pools, batches, classes, bundle_len, run_len })
    }

    /// The bundles in the order of one epoch. The batches that fill no run stay last.
    pub(super) fn shuffled_bundles(&self, rng: KeyedRng) -> Result<Vec<usize>> {
        let count = self.batches.len().div_ceil(self.bundle_len);
        let mut bundles = memory::collect(0..count, PURPOSE)?;
        for class in &self.classes {
            interrupt::check()?;
            rng.branch(class.start + 1).shuffle_front(&mut bundles[class.clone()], class.len());
        }
        let whole_runs = self.batches.len() / self.run_len;
        let mut runs = memory::collect(0..whole_runs, PURPOSE)?;
        rng.branch(0).shuffle_front(&mut runs, whole_runs);
        let per_run = self.run_len / self.bundle_len;
        let shuffled = runs.iter().flat_map(|run| &bundles[run * per_run..][..per_run]);
        memory::collect(shuffled.chain(&bundles[whole_runs * per_run..]).copied(), PURPOSE)
    }

    /// The batch with this number in the epoch that has these shuffled bundles.
    pub(super) fn batch(&self, bundles: &[usize], number: usize) -> PlannedBatch {
        self.batches[bundles[number / self.bundle_len] * self.bundle_len + number % self.bundle_len]
    }
}

/// Where the pool that ends at `end` starts, if its batches have `size` samples.
fn pool_start(samples: &SortedSamples, end: usize, size: usize) -> usize {
    let longest = samples.key_at(end - 1);
    let within = |tolerance: u64| end - samples.count_under(longest - longest / tolerance);
    let close = within(POOL_TOLERANCE);
    if close == end {
        // The last pool takes the samples that fill no batch too.
        return 0;
    }
    let fewest = (within(PAIR_TOLERANCE) / size).clamp(1, 2);
    end.saturating_sub((close / size).max(fewest) * size)
}
