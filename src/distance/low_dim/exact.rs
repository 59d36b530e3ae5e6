//! The canonical distances from a row to a group of 16 centroids, one centroid in each lane.
//!
//! With at most 16 columns each partial sum of the canonical form has one term, so the same bits
//! come from squaring each column's differences and folding the columns by halves.

use super::centroids::MAX_GROUPS;
use crate::simd::{LANES, Line, Simd};

/// The rows that are labelled together.
pub(super) const BATCH_ROWS: usize = 128;

/// Where the results for some rows go.
pub(super) struct BatchOutputs<'a> {
    pub(super) bounds: &'a mut [Line],
    pub(super) labels: &'a mut [u32],
    pub(super) distances: &'a mut [f32],
}

/// Fills in the `costs` of each pair, and returns the least of each. A pair is a row's number
/// times [`MAX_GROUPS`], plus a group's. A stale one names some row and group too.
#[inline(always)]
pub(super) fn pair_costs<S: Simd, const WIDTH: usize>(
    simd: S,
    batch: &[[f32; WIDTH]; BATCH_ROWS],
    groups: &[[Line; WIDTH]],
    pairs: &[u16; LANES],
    costs: &mut [Line; LANES],
) -> [f32; LANES] {
    let mut least = [0.0; LANES];
    for half in [0, LANES / 2] {
        let mut found = [simd.splat(0.0); LANES / 2];
        for (found, lane) in found.iter_mut().zip(half..) {
            let pair = usize::from(pairs[lane]);
            *found = group_costs(
                simd,
                &batch[pair / MAX_GROUPS % BATCH_ROWS],
                &groups[pair % MAX_GROUPS],
            );
            costs[lane].0 = simd.store(*found);
        }
        least[half..][..LANES / 2].copy_from_slice(&simd.least_of_each(found));
    }
    least
}

/// The canonical distance from a row to each centroid of a group.
#[inline(always)]
pub(super) fn group_costs<S: Simd, const WIDTH: usize>(
    simd: S,
    row: &[f32; WIDTH],
    group: &[Line; WIDTH],
) -> S::Vector {
    let mut sums = [simd.splat(0.0); WIDTH];
    for (j, sum) in sums.iter_mut().enumerate() {
        let difference = simd.sub(simd.splat(row[j]), simd.load(&group[j].0));
        *sum = simd.mul(difference, difference);
    }
    fold::<S, WIDTH, 8>(simd, &mut sums);
    fold::<S, WIDTH, 4>(simd, &mut sums);
    fold::<S, WIDTH, 2>(simd, &mut sums);
    fold::<S, WIDTH, 1>(simd, &mut sums);
    sums[0]
}

/// One step of the canonical fold by halves, without the partial sums that are zero.
#[inline(always)]
fn fold<S: Simd, const WIDTH: usize, const HALF: usize>(simd: S, sums: &mut [S::Vector; WIDTH]) {
    for j in HALF..WIDTH.min(2 * HALF) {
        sums[j - HALF] = simd.add(sums[j - HALF], sums[j]);
    }
}
