//! Gives the canonical cost to each centroid that a round's scores do not rule out.
//!
//! Each is compared with the best so far. The loser of the two, and the least score of those that
//! were ruled out, lower the bound of their group for the next pass.

use super::centroids::ShortlistSearch;
use super::scratch::{RowState, ShortlistScratch};
use crate::simd::{LANES, Line, Simd, kernel};

/// One row in one round.
struct RowRefiner<'a> {
    search: &'a ShortlistSearch<'a>,
    round: usize,
    values: &'a [f32],
    kept: &'a [Line],
    row: &'a mut RowState,
    /// Empty if none are kept.
    bounds: &'a mut [Line],
    false_positives: usize,
}

kernel! {
    /// Returns the number of centroids that got a canonical cost and lost.
    pub(super) fn refine(
        simd,
        search: &ShortlistSearch,
        round: usize,
        rows: &[f32],
        bounds: &mut [Line],
        scratch: &mut ShortlistScratch,
    ) -> usize {
        let dim = search.dim();
        let width = if bounds.is_empty() { 0 } else { search.width() };
        let mut false_positives = 0;
        for i in scratch.active.iter().map(|&i| usize::from(i)) {
            let values = &rows[i * dim..][..dim];
            let bounds = &mut bounds[i * width..][..width];
            let row = &mut scratch.rows[i];
            let kept = &scratch.kept[..];
            let mut refiner =
                RowRefiner { search, round, values, kept, row, bounds, false_positives };
            refiner.run(simd);
            false_positives = refiner.false_positives;
        }
        // Apart, because loading a line just after storing a lane of it stalls.
        for i in scratch.active.iter().map(|&i| usize::from(i)) {
            let row = &mut scratch.rows[i];
            let bounds = &mut bounds[i * width..][..width];
            search.quantizer.tighten(simd, &row.least, row.terms.offset, bounds);
            row.least.fill(Line::INFINITE);
            row.keep_limit = row.limit();
        }
        false_positives
    }
}

impl RowRefiner<'_> {
    /// Leaves in `row.least` the least scores of the centroids that it has not tried.
    #[inline(always)]
    fn run(&mut self, simd: impl Simd) {
        // If the best so far looks beaten, trying the likeliest first spares trying many others.
        if self.row.keep_limit < self.row.limit() {
            let mut least = simd.load(&Line::INFINITE.0);
            for line in &self.row.least {
                least = simd.min(least, simd.load(&line.0));
            }
            let least = simd.least(least);
            let group =
                self.groups_within(simd, least).trailing_zeros() as usize % u64::BITS as usize;
            let lane = simd.at_most(self.scores(simd, group), least).trailing_zeros() as usize;
            self.try_lane(simd, group, lane % LANES);
        }
        let mut groups = self.groups_within(simd, self.row.limit());
        while groups != 0 {
            let group = groups.trailing_zeros() as usize;
            groups &= groups - 1;
            let scores = self.scores(simd, group);
            let limit = self.row.limit();
            let others =
                simd.if_less([simd.splat(limit), scores], [scores, simd.load(&Line::INFINITE.0)]);
            self.row.least[group / LANES].0[group % LANES] = simd.least(others);
            let mut lanes = simd.at_most(scores, limit);
            while lanes != 0 {
                self.try_lane(simd, group, lanes.trailing_zeros() as usize);
                lanes &= lanes - 1;
            }
        }
    }

    /// A bit for each group that has a score of at most `limit`.
    #[inline(always)]
    fn groups_within(&self, simd: impl Simd, limit: f32) -> u64 {
        let mut groups = 0;
        for (i, line) in self.row.least.iter().enumerate() {
            groups |= u64::from(simd.at_most(simd.load(&line.0), limit)) << (i * LANES);
        }
        groups
    }

    /// The scores of a group's panel. If they were not kept, the least stands in for each.
    #[inline(always)]
    fn scores<S: Simd>(&self, simd: S, group: usize) -> S::Vector {
        match self.row.slots[group] {
            0 => simd.splat(self.row.least[group / LANES].0[group % LANES]),
            slot => simd.load(&self.kept[usize::from(slot)].0),
        }
    }

    /// Sets a centroid against the best so far. The loser goes into its group's bound.
    #[inline(always)]
    fn try_lane(&mut self, simd: impl Simd, group: usize, lane: usize) {
        let ShortlistSearch { groups, quantizer, .. } = self.search;
        let position = (group * groups.panels_each + self.round) * LANES + lane;
        let best = (self.row.cost, self.row.label);
        let Some(&label) = groups.order.get(position) else { return };
        if label == best.1 && best.0 < f32::INFINITY {
            return;
        }
        let candidate = (self.search.cost(simd, self.values, label), label);
        let wins = (candidate.0 < best.0) | ((candidate.0 == best.0) & (candidate.1 < best.1));
        let (winner, loser) = if wins { (candidate, best) } else { (best, candidate) };
        (self.row.cost, self.row.label) = winner;
        self.false_positives += usize::from(!wins);
        let group = usize::from(groups.of[loser.1 as usize]);
        if let Some(line) = self.bounds.get_mut(group / LANES) {
            let bound = &mut line.0[group % LANES];
            *bound = bound.min(quantizer.level(loser.0));
        }
    }
}
