//! Labels a block of rows when there are at most 64 centroids, as in Elkan's k-means.
//!
//! Each centroid is then a group of its own, and a row's bound for it is as `bounds` defines it. A
//! row whose bounds leave only a few centroids gets their canonical costs, and is never coded. Any
//! other is scored for every panel, and all its scores are kept. Its least score is tried first,
//! and then whatever that cost does not rule out.
//!
//! Each step lists its pairs of a row and a centroid for the whole block. They get their costs a
//! few at a time, with no branch that depends on a cost.

use super::batch::{RowBatch, ShortlistCounts, code_active_rows, own_costs};
use super::centroids::ShortlistSearch;
use super::refine::{lanes_within, least_lane};
use super::scratch::{Pair, ShortlistScratch, TILE};
use super::tiles;
use crate::distance::costs::TOGETHER;
use crate::simd::{LANES, Line, kernel};

/// Coding a row and scoring one panel each take about as long as this many canonical costs.
const COSTS_PER_STEP: usize = 2;

/// A block, and the best centroid so far for each of its rows.
struct Block<'a> {
    rows: &'a [f32],
    /// Empty if none are kept.
    bounds: &'a mut [Line],
    next: &'a [u8],
    labels: &'a mut [u32],
    costs: &'a mut [f32],
}

/// [`ShortlistSearch::find`] for a search that has a bound for each centroid.
pub(super) fn find(
    search: &ShortlistSearch,
    RowBatch { rows, old, bounds, next }: RowBatch,
    scratch: &mut ShortlistScratch,
    labels: &mut [u32],
    costs: &mut [f32],
) -> ShortlistCounts {
    let set = search.quantizer.set;
    let len = labels.len() as u16;
    labels.fill(0);
    costs.fill(f32::INFINITY);
    let block = &mut Block { rows, bounds, next, labels, costs };
    scratch.active.clear();
    match old.filter(|_| search.rules.has_bounds()) {
        Some(old) => {
            block.labels.copy_from_slice(old);
            own_costs(set, search, rows, old, block.bounds, &mut block.next, block.costs);
            apply_bounds(set, search, block, scratch);
            try_pairs(set, search, block, &mut scratch.pairs);
        }
        None => scratch.active.extend(0..len),
    }

    scratch.dense.clone_from(&scratch.active);
    scratch.dense.resize(scratch.active.len().next_multiple_of(TILE), scratch.padding_row());
    code_active_rows(set, search, rows, &mut block.next, scratch);
    let next = if scratch.active.is_empty() { &[] } else { std::mem::take(&mut block.next) };
    let panels = tiles::score(search, 0, scratch, next);

    list_likeliest(set, search, block, scratch);
    try_pairs(set, search, block, &mut scratch.pairs);
    list_close_calls(set, search, block, scratch);
    let false_positives = scratch.pairs.len();
    try_pairs(set, search, block, &mut scratch.pairs);
    block.costs.iter_mut().for_each(|cost| *cost = search.quantizer.metric.orient(*cost));
    ShortlistCounts { panels, false_positives }
}

/// A bit for each centroid.
#[inline(always)]
fn every_centroid(search: &ShortlistSearch) -> u64 {
    u64::MAX >> (u64::BITS as usize - search.groups.order.len())
}

/// Lists a row with each centroid whose bit is set.
#[inline(always)]
fn list(pairs: &mut Vec<Pair>, row: u16, mut centroids: u64) {
    while centroids != 0 {
        pairs.push(Pair { row, label: centroids.trailing_zeros() });
        centroids &= centroids - 1;
    }
}

kernel! {
    /// Sets each pair against its row's best so far, makes its cost its bound, and empties `pairs`.
    fn try_pairs(simd, search: &ShortlistSearch, block: &mut Block, pairs: &mut Vec<Pair>) {
        let Some(&last) = pairs.last() else { return };
        // Trying a pair again changes nothing.
        pairs.resize(pairs.len().next_multiple_of(TOGETHER), last);
        let lanes = search.groups.count() * LANES;
        let bounds: &mut [f32] = bytemuck::cast_slice_mut(block.bounds);
        for some in pairs.as_chunks::<TOGETHER>().0 {
            let rows = some.map(|pair| usize::from(pair.row));
            let labels = some.map(|pair| pair.label);
            let costs = search.costs(simd, block.rows, rows, labels, &mut block.next);
            for ((row, label), cost) in rows.into_iter().zip(labels).zip(costs) {
                let least = &mut block.costs[row];
                let best = &mut block.labels[row];
                let wins = (cost < *least) | ((cost == *least) & (label < *best));
                *best = std::hint::select_unpredictable(wins, label, *best);
                *least = if cost < *least { cost } else { *least };
                if let Some(bound) = bounds.get_mut(row * lanes + label as usize) {
                    *bound = search.rules.exact(cost);
                }
            }
        }
        pairs.clear();
    }
}

kernel! {
    /// Lists the centroids that each row's bounds leave. If they are many, the row becomes active.
    fn apply_bounds(
        simd,
        search: &ShortlistSearch,
        block: &mut Block,
        scratch: &mut ShortlistScratch,
    ) {
        let panels = search.groups.count();
        let each = block.rows.chunks_exact(search.dim()).zip(block.bounds.chunks_mut(panels));
        for (i, (values, bounds)) in each.enumerate() {
            let own = block.labels[i] as usize;
            let needed = search.rules.carry(simd, values, block.costs[i], bounds);
            let needed = needed & every_centroid(search) & !(1 << own);
            bounds[own / LANES].0[own % LANES] = search.rules.exact(block.costs[i]);
            if needed.count_ones() as usize > COSTS_PER_STEP * (1 + panels) {
                scratch.active.push(i as u16);
            } else {
                list(&mut scratch.pairs, i as u16, needed);
            }
        }
    }
}

kernel! {
    /// Makes the scores of each active row its bounds, and lists the centroid of its least score.
    fn list_likeliest(
        simd,
        search: &ShortlistSearch,
        block: &mut Block,
        scratch: &mut ShortlistScratch,
    ) {
        let panels = search.groups.count();
        for &row in &scratch.active {
            let i = usize::from(row);
            let scores = &scratch.kept[i * panels..][..panels];
            let state = &mut scratch.rows[i];
            if let Some(bounds) = block.bounds.get_mut(i * panels..(i + 1) * panels) {
                bounds.fill(Line::INFINITE);
                search.rules.tighten(simd, scores, state.terms.offset, bounds);
            }
            let likeliest = lanes_within(simd, scores, least_lane(simd, scores));
            // The limit matters only if a row has become NaN since its check.
            let label = likeliest.trailing_zeros().min(search.groups.order.len() as u32 - 1);
            let tried = u64::from(block.costs[i] < f32::INFINITY) << block.labels[i];
            state.needed = every_centroid(search) & !tried & !(1 << label);
            scratch.pairs.push(Pair { row, label });
            // Without a branch, which could not be predicted.
            scratch.pairs.truncate(scratch.pairs.len() - usize::from(tried == 1 << label));
        }
    }
}

kernel! {
    /// Lists the untried centroids of each active row that their scores do not rule out.
    fn list_close_calls(
        simd,
        search: &ShortlistSearch,
        block: &mut Block,
        scratch: &mut ShortlistScratch,
    ) {
        let panels = search.groups.count();
        for &row in &scratch.active {
            let i = usize::from(row);
            let state = &mut scratch.rows[i];
            state.cost = block.costs[i];
            let scores = &scratch.kept[i * panels..][..panels];
            let close = lanes_within(simd, scores, state.limit());
            list(&mut scratch.pairs, row, close & state.needed);
        }
    }
}
