//! Finds the groups that may hold a row's nearest centroid from the bounds of the last pass.
//!
//! `shortlist::bounds` defines them, and proves that they carry over. A row's own group always gets
//! its canonical distances, so here its bound may count its own centroid too.

use super::centroids::{LowDimSearch, MAX_GROUPS};
use super::exact::{BATCH_ROWS, BatchOutputs, group_costs, pair_costs};
use crate::distance::shortlist::margins;
use crate::simd::{LANES, Line, Simd};

/// With more groups than this for each row, `tiles` is quicker.
const MAX_GROUPS_PER_ROW: usize = 6;
/// With room for what is written past the end.
pub(super) const MAX_PAIRS: usize = MAX_GROUPS_PER_ROW * BATCH_ROWS + LANES;

/// Returns false if too many groups are needed. The outputs must then be found afresh.
#[inline(always)]
pub(super) fn find<S: Simd, const WIDTH: usize>(
    simd: S,
    search: &LowDimSearch,
    batch: &[[f32; WIDTH]; BATCH_ROWS],
    pairs: &mut [u16; MAX_PAIRS],
    BatchOutputs { bounds, labels, distances }: &mut BatchOutputs,
) -> bool {
    let groups = search.columns.as_chunks::<WIDTH>().0;
    let len = labels.len();
    let bounds = &mut bounds[..len];
    let distances = &mut distances[..len];
    let rules = &search.rules;
    let (e, tiny) = margins(search.dim);
    let keep = simd.splat(1.0 - e);
    let slack = simd.splat(tiny.sqrt());
    let every_group = (1 << groups.len()) - 1;
    let mut costs = [Line([0.0; LANES]); LANES];

    for (i, (pair, &label)) in pairs.iter_mut().zip(&**labels).enumerate() {
        *pair = (i * MAX_GROUPS) as u16 + u16::from(search.group_of[usize::from(label as u8)]);
    }
    let mut needed = [0u16; BATCH_ROWS];
    let mut own_levels = [0.0; BATCH_ROWS];
    for (tile, first) in pairs.as_chunks().0.iter().zip((0..len).step_by(LANES)) {
        let least = pair_costs(simd, batch, groups, tile, &mut costs);
        let levels = simd.store(simd.sqrt(simd.load(&least)));
        let own_bounds = simd.store(rules.with_epoch(simd, simd.load(&levels)));
        own_levels[first..][..LANES].copy_from_slice(&levels);
        for (lane, i) in (first..len.min(first + LANES)).enumerate() {
            let own = usize::from(tile[lane]) % MAX_GROUPS;
            let place = simd.first_at_most(simd.load(&costs[lane].0), least[lane]);
            distances[i] = least[lane];
            labels[i] = search.label(own, place);
            let [carried, kept] = rules.carry_line(simd, 0, simd.load(&bounds[i].0), 1.0);
            needed[i] = (simd.at_most(carried, levels[lane]) & every_group & !(1 << own)) as u16;
            bounds[i].0 = simd.store(kept);
            bounds[i].0[own] = own_bounds[lane];
        }
    }

    let words: [u64; BATCH_ROWS / 4] = bytemuck::cast(needed);
    if words.iter().map(|word| word.count_ones() as usize).sum::<usize>() > MAX_GROUPS_PER_ROW * len
    {
        return false;
    }
    let mut count = 0;
    for (number, word) in words.into_iter().enumerate() {
        let end = count + word.count_ones() as usize;
        let mut word = word.to_le();
        // Eight at a time, as a branch for each could not be predicted.
        loop {
            for pair in &mut pairs[count..count + 8] {
                *pair = (64 * number) as u16 + word.trailing_zeros() as u16 % 64;
                word &= word.wrapping_sub(1);
            }
            count = end.min(count + 8);
            if word == 0 {
                break;
            }
        }
    }

    for (tile, first) in pairs.as_chunks().0.iter().zip((0..count).step_by(LANES)) {
        let lows = simd.sub(simd.mul(estimate(simd, batch, groups, tile), keep), slack);
        // The margin has room for the epoch.
        let lows = rules.with_epoch(simd, lows);
        for (&pair, low) in tile.iter().zip(simd.store(lows)).take(count - first) {
            let i = usize::from(pair) / MAX_GROUPS;
            let group = usize::from(pair) % MAX_GROUPS;
            bounds[i].0[group] = low;
            if low <= own_levels[i % BATCH_ROWS] {
                let costs = group_costs(simd, &batch[i], &groups[group]);
                let cost = simd.least(costs);
                let label = search.label(group, simd.first_at_most(costs, cost));
                if (cost, label) < (distances[i], labels[i]) {
                    distances[i] = cost;
                    labels[i] = label;
                }
            }
        }
    }
    true
}

/// The least level of each pair, with half the additions of the canonical form. Both are within
/// `1 ± 10 u` of the true distance, give or take `h`, so carrying it over makes it a bound.
#[inline(always)]
fn estimate<S: Simd, const WIDTH: usize>(
    simd: S,
    batch: &[[f32; WIDTH]; BATCH_ROWS],
    groups: &[[Line; WIDTH]],
    pairs: &[u16; LANES],
) -> S::Vector {
    let mut least = [0.0; LANES];
    for (least, pairs) in least.as_chunks_mut().0.iter_mut().zip(pairs.as_chunks::<8>().0) {
        let mut found = [simd.splat(0.0); 8];
        for (found, &pair) in found.iter_mut().zip(pairs) {
            let pair = usize::from(pair);
            let mut sums = [simd.splat(0.0); 2];
            let row = &batch[pair / MAX_GROUPS % BATCH_ROWS];
            let group = &groups[pair % MAX_GROUPS];
            for j in 0..WIDTH {
                let difference = simd.sub(simd.splat(row[j]), simd.load(&group[j].0));
                sums[j % 2] = simd.mul_add(difference, difference, sums[j % 2]);
            }
            *found = simd.add(sums[0], sums[1]);
        }
        *least = simd.least_of_each(found);
    }
    simd.sqrt(simd.load(&least))
}
