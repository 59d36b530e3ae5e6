//! The canonical costs of one query and many `f32` rows.
//!
//! One sum is a chain of dependent additions, so four rows are scored together to hide the latency.

use super::canonical::{CostMetric, cost};
use crate::simd::copy::{CACHE_LINE, PacedPrefetch, prefetch};
use crate::simd::{LANES, Simd, kernel};

pub(super) const TOGETHER: usize = 4;
/// Of each row. The processor fetches the rest by itself.
const PREFETCHED_BYTES: usize = 512;

/// `sum` with one more term of a squared distance if `l2`, or else of a dot product.
#[inline(always)]
pub(super) fn with_term<S: Simd>(
    simd: S,
    l2: bool,
    x: S::Vector,
    y: S::Vector,
    sum: S::Vector,
) -> S::Vector {
    if l2 {
        let difference = simd.sub(x, y);
        simd.fma(difference, difference, sum)
    } else {
        simd.fma(x, y, sum)
    }
}

#[inline(always)]
pub(super) fn total<S: Simd>(simd: S, l2: bool, sum: S::Vector) -> f32 {
    if l2 { simd.sum(sum) } else { 0.0 - simd.sum(sum) }
}

/// # Safety
/// `values` must have more than `number` whole lines.
#[inline(always)]
unsafe fn line(values: &[f32], number: usize) -> &[f32; LANES] {
    // SAFETY: the caller's promise.
    unsafe { values.as_chunks().0.get_unchecked(number) }
}

/// The cost of one query with each of `rows`.
#[inline(always)]
fn several<S: Simd>(simd: S, l2: bool, query: &[f32], rows: [&[f32]; TOGETHER]) -> [f32; TOGETHER] {
    pairwise(simd, l2, [query; TOGETHER], rows, None)
}

/// The cost of each of `queries` with the row in the same place. All have one length.
/// `ahead` takes a step for each whole line of a row.
#[inline(always)]
pub(super) fn pairwise<S: Simd>(
    simd: S,
    l2: bool,
    queries: [&[f32]; TOGETHER],
    rows: [&[f32]; TOGETHER],
    ahead: Option<PacedPrefetch>,
) -> [f32; TOGETHER] {
    let dim = queries[0].len();
    let lines = dim / LANES;
    for i in 0..TOGETHER {
        assert!(queries[i].len() >= dim && rows[i].len() >= dim);
    }
    let mut sums = [simd.splat(0.0); TOGETHER];
    for j in 0..lines {
        if let Some(ahead) = ahead {
            ahead.step(j);
        }
        for i in 0..TOGETHER {
            // SAFETY: each has `dim` values or more, which is `lines` whole lines.
            let [x, y] = unsafe { [line(queries[i], j), line(rows[i], j)] };
            sums[i] = with_term(simd, l2, simd.load(x), simd.load(y), sums[i]);
        }
    }
    if lines * LANES < dim {
        for i in 0..TOGETHER {
            let x = simd.load_partial(&queries[i][lines * LANES..dim]);
            let y = simd.load_partial(&rows[i][lines * LANES..dim]);
            sums[i] = with_term(simd, l2, x, y, sums[i]);
        }
    }
    let mut costs = [0.0; TOGETHER];
    for (cost, sum) in costs.iter_mut().zip(sums) {
        *cost = total(simd, l2, sum);
    }
    costs
}

kernel! {
    /// The costs of the rows of `table` that `chosen` names, which may be far apart in memory.
    pub(crate) fn costs_of_some(
        simd,
        metric: CostMetric,
        query: &[f32],
        table: &[f32],
        chosen: &[u32],
        costs: &mut [f32],
    ) {
        let dim = query.len();
        let last = chosen.len().saturating_sub(1);
        let row = |i: usize| &table[chosen[i.min(last)] as usize * dim..][..dim];
        for (first, costs) in (0..).step_by(TOGETHER).zip(costs.chunks_mut(TOGETHER)) {
            let ahead = if first == 0 { TOGETHER } else { first + 2 * TOGETHER };
            for i in ahead..chosen.len().min(first + 3 * TOGETHER) {
                let start = row(i).as_ptr().cast::<u8>();
                let lines = (0..=size_of_val(query).min(PREFETCHED_BYTES)).step_by(CACHE_LINE);
                lines.for_each(|at| prefetch(start.wrapping_add(at)));
            }
            let rows = [row(first), row(first + 1), row(first + 2), row(first + 3)];
            let found = match metric {
                CostMetric::L2 => several(simd, true, query, rows),
                CostMetric::InnerProduct => several(simd, false, query, rows),
            };
            costs.iter_mut().zip(found).for_each(|(cost, found)| *cost = found);
        }
    }
}

kernel! {
    /// The cost of each of `rows`.
    pub(crate) fn costs_of_all(
        simd,
        metric: CostMetric,
        query: &[f32],
        rows: &[f32],
        costs: &mut [f32],
    ) {
        let dim = query.len();
        let (groups, rest) = costs.as_chunks_mut::<TOGETHER>();
        let (grouped, last) = rows.split_at(groups.len() * TOGETHER * dim);
        for (costs, rows) in groups.iter_mut().zip(grouped.chunks_exact(TOGETHER * dim)) {
            let row = |i: usize| &rows[i * dim..][..dim];
            let rows = [row(0), row(1), row(2), row(3)];
            *costs = match metric {
                CostMetric::L2 => several(simd, true, query, rows),
                CostMetric::InnerProduct => several(simd, false, query, rows),
            };
        }
        for (out, row) in rest.iter_mut().zip(last.chunks_exact(dim)) {
            *out = cost(simd, metric, query, row);
        }
    }
}
