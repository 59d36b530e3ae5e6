//! Finds the groups that may hold a row's nearest centroid, in 16-bit integers.
//!
//! Each lane is a row, and only its least distance to each group is kept. The best group then gets
//! its canonical distances. Seldom does another come near enough to need them too.
//!
//! # Why no other group can win or tie
//!
//! A point `x` of `d` columns is coded as `s (x - centre)`, clamped to a box and rounded. Clamping
//! brings no two points further apart, and the arithmetic moves a column by less than 0.51. So the
//! distance of two codes, whose square `D` is exact, is at most `s |x - c| + 1.02 sqrt(d)`. The
//! canonical cost is at least `|x - c|² (1 - 2^-20) - 2^-140`. So `c` costs more than `cost` if
//!
//! ```text
//! sqrt(D) > s sqrt(cost + 2^-126) (1 + 2^-16) + 1.02 sqrt(d)
//! ```
//!
//! The factor has room for the rounding of this test. Solved for the root of the cost, with the
//! factor taken twice, it gives the bounds.

use super::centroids::{LowDimSearch, MAX_GROUPS, ROUNDER};
use super::exact::{BATCH_ROWS, BatchOutputs, group_costs, pair_costs};
use crate::simd::{LANES, Line, Simd};

/// The factor `1 + 2^-16` of the proof.
const ROUNDING_MARGIN: f32 = 1.0 + 1.0 / 65536.0;

#[inline(always)]
pub(super) fn find<S: Simd, const WIDTH: usize, const PAIRS: usize>(
    simd: S,
    search: &LowDimSearch,
    batch: &[[f32; WIDTH]; BATCH_ROWS],
    BatchOutputs { bounds, labels, distances }: BatchOutputs,
) {
    let groups = search.columns.as_chunks::<WIDTH>().0;
    let zero = Line([0.0; LANES]);
    let mut nearest = [zero; MAX_GROUPS];
    let mut costs = [zero; LANES];
    let mut bounds = bounds.chunks_mut(LANES);
    let margin = 1.02 * (WIDTH as f32).sqrt();
    let outputs = labels.chunks_mut(LANES).zip(distances.chunks_mut(LANES));
    for (number, (tile, (labels, distances))) in batch.as_chunks().0.iter().zip(outputs).enumerate()
    {
        let codes = encode::<S, WIDTH, PAIRS>(simd, search, tile);
        let (best_groups, second) = score_groups(simd, &search.terms, &codes, &mut nearest);
        let mut pairs = [0; LANES];
        for (lane, pair) in pairs.iter_mut().enumerate() {
            *pair =
                ((number * LANES + lane) * MAX_GROUPS) as u16 + best_groups[lane].to_bits() as u16;
        }
        let least = pair_costs(simd, batch, groups, &pairs, &mut costs);
        for (lane, (label, distance)) in labels.iter_mut().zip(&mut *distances).enumerate() {
            let first = simd.first_at_most(simd.load(&costs[lane].0), least[lane]);
            *distance = least[lane];
            *label = search.label(best_groups[lane].to_bits() as usize, first);
        }
        let root = simd.sqrt(simd.add(simd.load(&least), simd.splat(f32::MIN_POSITIVE)));
        let root =
            simd.mul_add(root, simd.splat(search.scale * ROUNDING_MARGIN), simd.splat(margin));
        let limits = simd.mul(root, root);
        let mut ambiguous = simd.at_most(simd.sub(second, limits), 0.0) & ((1 << labels.len()) - 1);
        let limits = simd.store(limits);
        while ambiguous != 0 {
            let lane = ambiguous.trailing_zeros() as usize;
            ambiguous &= ambiguous - 1;
            for (number, (group, nearest)) in groups.iter().zip(&nearest).enumerate() {
                if nearest.0[lane] <= limits[lane] {
                    let costs = group_costs(simd, &tile[lane], group);
                    let cost = simd.least(costs);
                    let label = search.label(number, simd.first_at_most(costs, cost));
                    if (cost, label) < (distances[lane], labels[lane]) {
                        distances[lane] = cost;
                        labels[lane] = label;
                    }
                }
            }
        }
        if let Some(bounds) = bounds.next() {
            let factor = simd.splat(1.0 / (search.scale * ROUNDING_MARGIN * ROUNDING_MARGIN));
            for (bound, least) in bounds.iter_mut().zip(simd.transpose(&nearest)) {
                let root = simd.sub(simd.sqrt(least), simd.splat(margin * ROUNDING_MARGIN));
                let underflow = simd.splat(-2.0 * f32::MIN_POSITIVE.sqrt());
                let levels = simd.mul_add(root, factor, underflow);
                bound.0 = simd.store(search.rules.with_epoch(simd, levels));
            }
        }
    }
}

/// For each two columns, a pair in each row's lane.
#[inline(always)]
fn encode<S: Simd, const WIDTH: usize, const PAIRS: usize>(
    simd: S,
    search: &LowDimSearch,
    tile: &[[f32; WIDTH]; LANES],
) -> [S::Vector; PAIRS] {
    let mut codes = [[simd.splat(0.0); 2]; PAIRS];
    for (j, code) in codes.as_flattened_mut().iter_mut().enumerate() {
        let mut column = [0.0; LANES];
        column.iter_mut().zip(tile).for_each(|(value, row)| *value = row[j]);
        let centred = simd.sub(simd.load(&column), simd.splat(search.centre[j]));
        let scaled = simd.mul(centred, simd.splat(search.scale));
        let clamped =
            simd.max(simd.min(scaled, simd.splat(search.max_code)), simd.splat(-search.max_code));
        *code = simd.add(clamped, simd.splat(ROUNDER));
    }
    let mut pairs = [simd.splat(0.0); PAIRS];
    for (pair, [low, high]) in pairs.iter_mut().zip(codes) {
        *pair = simd.pair_up(low, high);
    }
    pairs
}

/// Fills `nearest` with each row's least `D` in each group. Returns for each row the bits of the
/// number of the group with the least, and the least of the other groups.
#[inline(always)]
fn score_groups<S: Simd, const PAIRS: usize>(
    simd: S,
    terms: &[f32],
    codes: &[S::Vector; PAIRS],
    nearest: &mut [Line; MAX_GROUPS],
) -> ([f32; LANES], S::Vector) {
    let zero = simd.splat(0.0);
    let far = simd.splat(f32::MAX);
    let mut norms = zero;
    for &pair in codes {
        norms = simd.add_pair_products(norms, pair, pair);
    }
    let mut least = far;
    let mut second = far;
    let mut best_group = zero;
    for (group, (terms, nearest)) in
        terms.chunks_exact(LANES * (1 + PAIRS)).zip(nearest).enumerate()
    {
        let mut own = simd.splat(bytemuck::cast(i32::MAX));
        for terms in terms.chunks_exact(1 + PAIRS) {
            let mut score = simd.splat(terms[0]);
            for (&pair, &factors) in codes.iter().zip(&terms[1..]) {
                score = simd.add_pair_products(score, pair, simd.splat(factors));
            }
            own = simd.least_integers(own, score);
        }
        let own = simd.integer_sum(own, norms);
        nearest.0 = simd.store(own);
        best_group =
            simd.if_less([own, least], [simd.splat(f32::from_bits(group as u32)), best_group]);
        second = simd.min(second, simd.max(least, own));
        least = simd.min(least, own);
    }
    (simd.store(best_group), second)
}
