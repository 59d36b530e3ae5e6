//! Gives the canonical cost to each centroid that a round's scores do not rule out.
//!
//! Such pairs of a row and a centroid are listed for many rows, and get their costs a few at a
//! time. Each is compared with its row's best so far. The loser of the two, and the least score of
//! those that were ruled out, lower the bound of their group for the next pass.

use std::hint::select_unpredictable;

use super::centroids::ShortlistSearch;
use super::scratch::{Pair, RowState, ShortlistScratch};
use crate::distance::costs::TOGETHER;
use crate::simd::{LANES, Line, Simd, kernel};

/// Returns the number of centroids that got a canonical cost and lost.
pub(super) fn refine(
    search: &ShortlistSearch,
    round: usize,
    rows: &[f32],
    bounds: &mut [Line],
    scratch: &mut ShortlistScratch,
) -> usize {
    let set = search.quantizer.set;
    list_likeliest(set, search, round, scratch);
    let mut false_positives = try_pairs(set, search, rows, bounds, scratch);
    let mut listed = 0;
    while listed < scratch.active.len() {
        listed = list_close_calls(set, search, round, listed, scratch);
        false_positives += try_pairs(set, search, rows, bounds, scratch);
    }
    finish_round(set, search, bounds, scratch);
    false_positives
}

/// A bit for each lane of at most four `lines` that is at most `limit`.
#[inline(always)]
pub(super) fn lanes_within(simd: impl Simd, lines: &[Line], limit: f32) -> u64 {
    let mut lanes = 0;
    for (i, line) in lines.iter().enumerate() {
        lanes |= u64::from(simd.at_most(simd.load(&line.0), limit)) << (i * LANES);
    }
    lanes
}

/// The least lane of `lines`.
#[inline(always)]
pub(super) fn least_lane(simd: impl Simd, lines: &[Line]) -> f32 {
    let mut least = simd.load(&Line::INFINITE.0);
    for line in lines {
        least = simd.min(least, simd.load(&line.0));
    }
    simd.least(least)
}

/// A row's scores in a group's panel. If they were not kept, the least stands in for each.
#[inline(always)]
fn scores<S: Simd>(simd: S, row: &RowState, group: usize, kept: &[Line]) -> S::Vector {
    match row.slots[group] {
        0 => simd.splat(row.least[group / LANES].0[group % LANES]),
        slot => simd.load(&kept[usize::from(slot)].0),
    }
}

/// The centroid in a lane of a group's panel, unless there is none or it is the row's best so far.
#[inline(always)]
fn rival(
    search: &ShortlistSearch,
    row: &RowState,
    round: usize,
    group: usize,
    lane: u32,
) -> Option<u32> {
    let position = (group * search.groups.panels_each + round) * LANES + lane as usize;
    let label = *search.groups.order.get(position)?;
    (label != row.label || row.cost == f32::INFINITY).then_some(label)
}

kernel! {
    /// Lists the centroid of least score for each row whose best so far looks beaten. Trying it
    /// first spares trying many others.
    fn list_likeliest(
        simd,
        search: &ShortlistSearch,
        round: usize,
        scratch: &mut ShortlistScratch,
    ) {
        for &i in &scratch.active {
            let row = &scratch.rows[usize::from(i)];
            if row.keep_limit < row.limit() {
                let least = least_lane(simd, &row.least);
                let groups = lanes_within(simd, &row.least, least);
                let group = (groups.trailing_zeros() % u64::BITS) as usize;
                let lane = simd.first_at_most(scores(simd, row, group, &scratch.kept), least);
                if let Some(label) = rival(search, row, round, group, lane) {
                    scratch.pairs.push(Pair { row: i, label });
                }
            }
        }
    }
}

kernel! {
    /// Lists the centroids that are not ruled out, for the active rows from the `first` on, and
    /// leaves in `least` the least scores of the others. Returns where it ran out of room.
    fn list_close_calls(
        simd,
        search: &ShortlistSearch,
        round: usize,
        first: usize,
        scratch: &mut ShortlistScratch,
    ) -> usize {
        let most = search.groups.count() * LANES;
        for (done, &i) in scratch.active.iter().enumerate().skip(first) {
            if scratch.pairs.len() > most {
                return done;
            }
            let row = &mut scratch.rows[usize::from(i)];
            let limit = row.limit();
            let mut groups = lanes_within(simd, &row.least, limit);
            while groups != 0 {
                let group = groups.trailing_zeros() as usize;
                groups &= groups - 1;
                let scores = scores(simd, row, group, &scratch.kept);
                let none = simd.splat(f32::INFINITY);
                let others = simd.if_less([simd.splat(limit), scores], [scores, none]);
                row.least[group / LANES].0[group % LANES] = simd.least(others);
                let mut lanes = simd.at_most(scores, limit);
                while lanes != 0 {
                    if let Some(label) = rival(search, row, round, group, lanes.trailing_zeros()) {
                        scratch.pairs.push(Pair { row: i, label });
                    }
                    lanes &= lanes - 1;
                }
            }
        }
        scratch.active.len()
    }
}

kernel! {
    /// Sets each listed pair against its row's best so far, and returns how many lost.
    fn try_pairs(
        simd,
        search: &ShortlistSearch,
        rows: &[f32],
        bounds: &mut [Line],
        scratch: &mut ShortlistScratch,
    ) -> usize {
        let lanes = search.width() * LANES;
        let bounds: &mut [f32] = bytemuck::cast_slice_mut(bounds);
        let mut losers = 0;
        for some in scratch.pairs.chunks(TOGETHER) {
            let padded = [0, 1, 2, 3].map(|i| some[i.min(some.len() - 1)]);
            let numbers = padded.map(|pair| usize::from(pair.row));
            let labels = padded.map(|pair| pair.label);
            let costs = search.costs(simd, rows, numbers, labels, &mut &[][..]);
            for (&Pair { row: i, label }, cost) in some.iter().zip(costs) {
                let row = &mut scratch.rows[usize::from(i)];
                let best = (row.cost, row.label);
                let wins = (cost < row.cost) | ((cost == row.cost) & (label < row.label));
                let (winner, loser) =
                    select_unpredictable(wins, ((cost, label), best), (best, (cost, label)));
                (row.cost, row.label) = winner;
                losers += usize::from(!wins);
                let group = usize::from(search.groups.of[loser.1 as usize]);
                if let Some(bound) = bounds.get_mut(usize::from(i) * lanes + group) {
                    search.rules.include(loser.0, bound);
                }
            }
        }
        scratch.pairs.clear();
        losers
    }
}

kernel! {
    /// Lowers the bounds to the scores that were ruled out, and readies the rows for the next
    /// round.
    fn finish_round(
        simd,
        search: &ShortlistSearch,
        bounds: &mut [Line],
        scratch: &mut ShortlistScratch,
    ) {
        let width = if bounds.is_empty() { 0 } else { search.width() };
        for i in scratch.active.iter().map(|&i| usize::from(i)) {
            let row = &mut scratch.rows[i];
            let bounds = &mut bounds[i * width..][..width];
            search.rules.tighten(simd, &row.least, row.terms.offset, bounds);
            row.least.fill(Line::INFINITE);
            row.slots.fill(0);
            row.keep_limit = row.limit();
        }
    }
}
