//! Bounds that carry over from one pass to the next, as in Yinyang k-means.
//!
//! The *level* of a cost is its square root in `f32` for L2, and the cost itself for the inner
//! product. It never falls as the cost rises. A row's bound for a group is at most the level of its
//! canonical cost with every centroid there, its own excepted. So a group whose bound is above the
//! level of the row's own cost holds no centroid that wins or ties.
//!
//! A score plus its offset is at most the cost, and rounding that sum cannot carry it past a float.
//! The three lowest bits of a bound are then replaced by its epoch (see `history`), which moves it
//! by at most `14 u` of itself, or by `2^-146`. The margins for carrying it over have room for
//! that. They use `u`, `e` and `tiny` of `codes`.
//!
//! **L2.** A level is within a factor `1 ± g` of the true distance, with `g = (d / 32 + 5) u`, give
//! or take `h = sqrt((d + 16) 2^-150)` for underflow. If a centroid moves by a level of `m`, the
//! triangle inequality leaves a bound `b` at least `(1 - 2 g) b - (1 + g) m - 3 h`. That matters
//! only if `m < b`. There `(1 - e) b - (m + sqrt(tiny))` is less, even after three roundings.
//!
//! **Inner product.** A move from `c` to `c'` changes the true cost by at most `|x| |c - c'|`, and
//! the two canonical costs err by at most `2 g |x| (|c| + |c'|) + 2 h²`. The drift is
//! `|c - c'| + e (|c| + |c'|) + sqrt(tiny)`, and the bound falls by `sqrt(|x|² + tiny)` times that.
//! The spare part of `e` covers the rounding of those norms, and of the subtraction unless the
//! bound is below `-2 |x| |c'|`, where it holds anyway.

use super::codes::margins;
use super::groups::{CentroidGroups, PerGroup};
use super::history::CentroidHistory;
use crate::distance::canonical::{CostMetric, dot};
use crate::simd::{LANES, Line, Simd};

const EPOCH_BITS: u32 = CentroidHistory::MAX_EPOCHS as u32 - 1;

/// How one pass reads and writes bounds.
pub(in crate::distance) struct BoundRules {
    metric: CostMetric,
    /// `e` and `tiny` of the proof.
    margins: (f32, f32),
    /// The largest drift in each group since each epoch. Empty if no bounds have been written.
    drifts: Vec<PerGroup>,
    /// That of the bounds which this pass writes. If it is 0, the pass writes all.
    epoch: u32,
}

impl BoundRules {
    /// There is a `history` if rows keep bounds. They are for `groups`, or else
    /// `for_each_centroid`.
    pub(in crate::distance) fn new(
        metric: CostMetric,
        dim: usize,
        groups: &CentroidGroups,
        history: Option<&CentroidHistory>,
        for_each_centroid: bool,
    ) -> Self {
        let drifts = history.map_or(&[][..], CentroidHistory::drifts);
        let epochs = drifts.len() / groups.order.len();
        let since = |epoch: usize| -> PerGroup {
            let drifts = drifts[epoch..].iter().step_by(epochs);
            if !for_each_centroid {
                return groups.largest(drifts);
            }
            let mut each = [0f32; CentroidGroups::MAX_COUNT];
            each.iter_mut().zip(drifts).for_each(|(lane, &drift)| *lane = drift);
            bytemuck::cast(each)
        };
        Self {
            metric,
            margins: margins(dim),
            drifts: (0..epochs).map(since).collect(),
            epoch: history.map_or(0, CentroidHistory::epoch),
        }
    }

    /// Whether an earlier pass has left bounds.
    #[inline(always)]
    pub(in crate::distance) fn has_bounds(&self) -> bool {
        !self.drifts.is_empty()
    }

    #[inline(always)]
    fn level(&self, cost: f32) -> f32 {
        if self.metric == CostMetric::L2 { cost.sqrt() } else { cost }
    }

    /// The bound for one centroid, which has this `cost`.
    #[inline(always)]
    pub(super) fn exact(&self, cost: f32) -> f32 {
        f32::from_bits(self.level(cost).to_bits() & !EPOCH_BITS | self.epoch)
    }

    /// Makes `bound` hold for one more centroid, which has this `cost`.
    ///
    /// The bound of a group that is scored has this pass's epoch. Any other takes in only the row's
    /// old centroid, whose level is below what that bound has fallen to, and so can replace it.
    #[inline(always)]
    pub(super) fn include(&self, cost: f32, bound: &mut f32) {
        let level = self.exact(cost);
        *bound = if level < *bound { level } else { *bound };
    }

    /// The same levels with this pass's epoch. An infinite one may become NaN.
    #[inline(always)]
    pub(in crate::distance) fn with_epoch<S: Simd>(&self, simd: S, levels: S::Vector) -> S::Vector {
        let cleared = simd.and(levels, simd.splat(f32::from_bits(!EPOCH_BITS)));
        simd.or(cleared, simd.splat(f32::from_bits(self.epoch)))
    }

    /// What line `i` of a row's `stored` bounds has fallen to, and what to store in its place. They
    /// fall at `rate` times the drift, which for L2 is 1.
    #[inline(always)]
    pub(in crate::distance) fn carry_line<S: Simd>(
        &self,
        simd: S,
        i: usize,
        stored: S::Vector,
        rate: f32,
    ) -> [S::Vector; 2] {
        /// With an epoch in its low bits, it is that much larger.
        const WHOLE: f32 = (1 << 23) as f32;
        let epochs = simd.and(stored, simd.splat(f32::from_bits(EPOCH_BITS)));
        let epochs = simd.or(epochs, simd.splat(WHOLE));
        let mut drifts = simd.load(&self.drifts[0][i].0);
        for (before, later) in (0..EPOCH_BITS).zip(&self.drifts[1..]) {
            let before = simd.splat(f32::from_bits(WHOLE.to_bits() | before));
            drifts = simd.if_less([before, epochs], [simd.load(&later[i].0), drifts]);
        }
        let keep = if self.metric == CostMetric::L2 { 1.0 - self.margins.0 } else { 1.0 };
        let carried = simd.mul_add(drifts, simd.splat(-rate), simd.mul(stored, simd.splat(keep)));
        [carried, if self.epoch == 0 { self.with_epoch(simd, carried) } else { stored }]
    }

    /// Carries a row's bounds over to this pass, in which its own centroid has cost `own`. Returns
    /// a bit for each group that must be scored, and leaves its bound for [`Self::tighten`] to set.
    #[inline(always)]
    pub(super) fn carry(&self, simd: impl Simd, row: &[f32], own: f32, bounds: &mut [Line]) -> u64 {
        let rate = match self.metric {
            CostMetric::L2 => 1.0,
            CostMetric::InnerProduct => (dot(simd, row, row) + self.margins.1).sqrt(),
        };
        let own = self.level(own);
        let mut needed = 0;
        for (i, line) in (0..CentroidGroups::MAX_COUNT / LANES).zip(bounds) {
            let [carried, kept] = self.carry_line(simd, i, simd.load(&line.0), rate);
            needed |= u64::from(simd.at_most(carried, own)) << (i * LANES);
            let unset = simd.splat(f32::INFINITY);
            line.0 = simd.store(simd.if_less([simd.splat(own), carried], [kept, unset]));
        }
        needed
    }

    /// Lowers the `bounds` of scored groups to what the `least` scores of a row with this `offset`
    /// allow.
    #[inline(always)]
    pub(super) fn tighten(
        &self,
        simd: impl Simd,
        least: &[Line],
        offset: f32,
        bounds: &mut [Line],
    ) {
        for (line, least) in bounds.iter_mut().zip(least) {
            let mut levels = simd.add(simd.load(&least.0), simd.splat(offset));
            if self.metric == CostMetric::L2 {
                levels = simd.sqrt(simd.max(levels, simd.splat(0.0)));
            }
            let levels = self.with_epoch(simd, levels);
            let stored = simd.load(&line.0);
            line.0 = simd.store(simd.if_less([levels, stored], [levels, stored]));
        }
    }
}
