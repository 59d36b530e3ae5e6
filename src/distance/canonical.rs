//! The canonical distance and dot product. They decide every label, so they never change.
//!
//! Column `j`, ascending, goes into partial sum `j % 16` with one fused multiply-add in `f32`.
//! The sums are then folded by halves. A result of zero is `+0`.

use crate::simd::{LANES, Simd, kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CostMetric {
    /// Squared Euclidean distance.
    L2,
    InnerProduct,
}

impl CostMetric {
    /// Turns a distance or a dot product into a cost, of which the least wins, and back.
    #[inline(always)]
    pub(crate) fn orient(self, value: f32) -> f32 {
        match self {
            Self::L2 => value,
            Self::InnerProduct => 0.0 - value,
        }
    }
}

#[inline(always)]
fn distance<S: Simd>(simd: S, x: &[f32], c: &[f32]) -> f32 {
    let (x, x_tail) = x.as_chunks::<LANES>();
    let (c, c_tail) = c.as_chunks::<LANES>();
    let mut sums = simd.splat(0.0);
    for (x, c) in x.iter().zip(c) {
        let difference = simd.sub(simd.load(x), simd.load(c));
        sums = simd.fma(difference, difference, sums);
    }
    if !x_tail.is_empty() {
        let difference = simd.sub(simd.load_partial(x_tail), simd.load_partial(c_tail));
        sums = simd.fma(difference, difference, sums);
    }
    simd.sum(sums)
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, x: &[f32], c: &[f32]) -> f32 {
    let (x, x_tail) = x.as_chunks::<LANES>();
    let (c, c_tail) = c.as_chunks::<LANES>();
    let mut sums = simd.splat(0.0);
    for (x, c) in x.iter().zip(c) {
        sums = simd.fma(simd.load(x), simd.load(c), sums);
    }
    if !x_tail.is_empty() {
        sums = simd.fma(simd.load_partial(x_tail), simd.load_partial(c_tail), sums);
    }
    simd.sum(sums) + 0.0
}

#[inline(always)]
pub(super) fn cost<S: Simd>(simd: S, metric: CostMetric, x: &[f32], c: &[f32]) -> f32 {
    match metric {
        CostMetric::L2 => distance(simd, x, c),
        CostMetric::InnerProduct => metric.orient(dot(simd, x, c)),
    }
}

kernel! {
    /// The squared distance, or minus the dot product.
    pub(crate) fn cost_of(simd, metric: CostMetric, x: &[f32], c: &[f32]) -> f32 {
        cost(simd, metric, x, c)
    }
}
