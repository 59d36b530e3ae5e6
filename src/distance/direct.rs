//! Finds each row's nearest centroid by computing its canonical cost with every one.
//!
//! With a few centroids that takes no longer than reading the row from memory, so no shortlist can
//! pay. What matters is that the rows to come are fetched meanwhile.

use super::canonical::CostMetric;
use super::costs::{TOGETHER, pairwise};
use crate::simd::copy::{CACHE_LINE, PacedPrefetch};
use crate::simd::{InstructionSet, LANES, Simd, kernel};

/// Centroids, as they are.
pub(crate) struct DirectSearch<'a> {
    pub(crate) set: InstructionSet,
    pub(crate) metric: CostMetric,
    pub(crate) centroids: &'a [f32],
    pub(crate) dim: usize,
}

impl DirectSearch<'_> {
    /// Gives each row its label, and its canonical distance or dot product with that centroid.
    /// `next` is memory that the caller reads next.
    pub(crate) fn find(
        &self,
        rows: &[f32],
        next: &[u8],
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        find(self.set, self, rows, next, labels, distances);
    }
}

kernel! {
    fn find(
        simd,
        search: &DirectSearch,
        rows: &[f32],
        next: &[u8],
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        match search.metric {
            CostMetric::L2 => label_rows(simd, true, search, rows, next, labels, distances),
            CostMetric::InnerProduct => label_rows(simd, false, search, rows, next, labels, distances),
        }
    }
}

#[inline(always)]
fn label_rows(
    simd: impl Simd,
    l2: bool,
    search: &DirectSearch,
    rows: &[f32],
    mut next: &[u8],
    labels: &mut [u32],
    distances: &mut [f32],
) {
    let DirectSearch { metric, centroids, dim, .. } = *search;
    let k = centroids.len() / dim;
    // Repeats of the last centroid fill up the last few, and lose their ties.
    let centroid = |label: usize| &centroids[label.min(k - 1) * dim..][..dim];
    let pace = CACHE_LINE.div_ceil(k.div_ceil(TOGETHER));
    labels.fill(0);
    distances.fill(f32::INFINITY);
    for first in (0..k).step_by(TOGETHER) {
        let some = [centroid(first), centroid(first + 1), centroid(first + 2), centroid(first + 3)];
        for ((row, label), least) in rows.chunks_exact(dim).zip(&mut *labels).zip(&mut *distances) {
            let ahead = PacedPrefetch::take(&mut next, dim / LANES, pace);
            let costs = pairwise(simd, l2, [row; TOGETHER], some, Some(ahead));
            for (cost, candidate) in costs.into_iter().zip(first as u32..) {
                *label = std::hint::select_unpredictable(cost < *least, candidate, *label);
                *least = if cost < *least { cost } else { *least };
            }
        }
    }
    distances.iter_mut().for_each(|cost| *cost = metric.orient(*cost));
}
