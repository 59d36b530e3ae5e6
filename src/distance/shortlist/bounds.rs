//! Bounds that carry over from one pass to the next, as in Yinyang k-means.
//!
//! The *level* of a cost is its square root in `f32` for L2, and the cost itself for the inner
//! product. It never falls as the cost rises. A row's bound for a group is at most the level of its
//! canonical cost with every centroid there, its own excepted. So a group whose bound is above the
//! level of the row's own cost holds no centroid that wins or ties.
//!
//! A score plus its offset is at most the cost, and rounding that sum cannot carry it past a float.
//! So writing a bound needs no margin. Carrying it over does, with `u`, `e` and `tiny` of `codes`.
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

use super::codes::{RowQuantizer, margins};
use super::groups::PerGroup;
use crate::distance::canonical::Metric;
use crate::distance::canonical::{cost, dot};
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// How much each centroid's move from `before` to `now` can lower a bound.
pub(crate) fn drifts(
    set: InstructionSet,
    metric: Metric,
    before: &[f32],
    now: &[f32],
    dim: usize,
) -> Result<Vec<f32>> {
    let mut drifts = memory::zeroed(now.len() / dim, "the centroids")?;
    measure(set, metric, before, now, &mut drifts);
    Ok(drifts)
}

kernel! {
    fn measure(simd, metric: Metric, before: &[f32], now: &[f32], drifts: &mut [f32]) {
        let dim = now.len() / drifts.len();
        let (e, tiny) = margins(dim);
        for (drift, (before, now)) in drifts.iter_mut().zip(before.chunks(dim).zip(now.chunks(dim))) {
            *drift = cost(simd, Metric::L2, before, now).sqrt() + tiny.sqrt();
            if metric == Metric::InnerProduct {
                *drift += e * (dot(simd, before, before).sqrt() + dot(simd, now, now).sqrt());
            }
        }
    }
}

impl RowQuantizer {
    #[inline(always)]
    pub(super) fn level(&self, cost: f32) -> f32 {
        if self.metric == Metric::L2 { cost.sqrt() } else { cost }
    }

    /// Carries a row's bounds over to this pass, in which its own centroid has cost `own`. Returns
    /// a bit for each group that must be scored, and leaves its bound for [`Self::tighten`] to set.
    #[inline(always)]
    pub(super) fn carry(
        &self,
        simd: impl Simd,
        row: &[f32],
        own: f32,
        drifts: &PerGroup,
        bounds: &mut [Line],
    ) -> u64 {
        let (e, tiny) = self.margins;
        let (keep, rate) = match self.metric {
            Metric::L2 => (1.0 - e, 1.0),
            Metric::InnerProduct => (1.0, (dot(simd, row, row) + tiny).sqrt()),
        };
        let own = self.level(own);
        let mut needed = 0;
        for (i, (line, drifts)) in bounds.iter_mut().zip(drifts).enumerate() {
            let kept = simd.mul(simd.load(&line.0), simd.splat(keep));
            let bounds = simd.mul_add(simd.load(&drifts.0), simd.splat(-rate), kept);
            needed |= u64::from(simd.at_most(bounds, own)) << (i * LANES);
            let unset = simd.splat(f32::INFINITY);
            line.0 = simd.store(simd.if_less([simd.splat(own), bounds], [bounds, unset]));
        }
        needed
    }

    /// Lowers `bounds` to what the `least` scores of a row with this `offset` allow.
    #[inline(always)]
    pub(super) fn tighten(
        &self,
        simd: impl Simd,
        least: &PerGroup,
        offset: f32,
        bounds: &mut [Line],
    ) {
        for (line, least) in bounds.iter_mut().zip(least) {
            let mut levels = simd.add(simd.load(&least.0), simd.splat(offset));
            if self.metric == Metric::L2 {
                levels = simd.sqrt(simd.max(levels, simd.splat(0.0)));
            }
            line.0 = simd.store(simd.min(simd.load(&line.0), levels));
        }
    }
}
