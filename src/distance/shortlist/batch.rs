//! A block of rows as the searches take it, and the two steps that read its rows from end to end:
//! the costs of their old centroids, and the coding of those that need scores.

use super::centroids::ShortlistSearch;
use super::codes::Extent;
use super::scratch::ShortlistScratch;
use crate::distance::costs::TOGETHER;
use crate::simd::copy::{PacedPrefetch, prefetch_front};
use crate::simd::{LANES, Line, kernel};

/// The rows that are measured, and then coded while they are still in the first-level cache.
const CODED_TOGETHER: usize = 4;
/// The bytes that memory delivers while a line of a row is measured, or coded.
const CODING_PACE: usize = 24;

/// Rows that are labelled together. If the search has bounds, `old` and `bounds` are as the last
/// pass left them.
pub(crate) struct RowBatch<'a> {
    pub(crate) rows: &'a [f32],
    /// Any labels at all; good ones save work.
    pub(crate) old: Option<&'a [u32]>,
    /// Empty, or for each row a lane for each group, in whole lines.
    pub(crate) bounds: &'a mut [Line],
    /// Memory that the caller reads next. It is fetched while rows are coded and scored.
    pub(crate) next: &'a [u8],
}

/// What a block took.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShortlistCounts {
    /// Pairs of a row and a panel that were scored.
    pub(crate) panels: usize,
    /// Centroids that got a canonical cost and lost.
    pub(crate) false_positives: usize,
}

kernel! {
    /// Gives each row its cost with its `old` centroid. Meanwhile it fetches the rows' `bounds`,
    /// and some of `next`.
    pub(super) fn own_costs(
        simd,
        search: &ShortlistSearch,
        rows: &[f32],
        old: &[u32],
        bounds: &[Line],
        next: &mut &[u8],
        costs: &mut [f32],
    ) {
        let last = old.len() - 1;
        let bytes_each = size_of_val(bounds) / old.len();
        let mut bounds: &[u8] = bytemuck::cast_slice(bounds);
        for (costs, first) in costs.chunks_mut(TOGETHER).zip((0..).step_by(TOGETHER)) {
            prefetch_front(&mut bounds, TOGETHER * bytes_each);
            let numbers = [0, 1, 2, 3].map(|i| last.min(first + i));
            let found = search.costs(simd, rows, numbers, numbers.map(|i| old[i]), next);
            costs.iter_mut().zip(found).for_each(|(cost, found)| *cost = found);
        }
    }
}

kernel! {
    /// Codes the rows that `scratch` lists as active, and meanwhile fetches some of `next`.
    pub(super) fn code_active_rows(
        simd,
        search: &ShortlistSearch,
        rows: &[f32],
        next: &mut &[u8],
        scratch: &mut ShortlistScratch,
    ) {
        let dim = search.dim();
        let stride = search.quantizer.stride();
        // A row cannot be coded until its scale is known, so a few are measured meanwhile.
        for some in scratch.active.chunks(CODED_TOGETHER) {
            let mut extents = [Extent::default(); CODED_TOGETHER];
            for (extent, &i) in extents.iter_mut().zip(some) {
                let ahead = PacedPrefetch::take(next, dim / LANES, CODING_PACE);
                let values = &rows[usize::from(i) * dim..][..dim];
                *extent = search.quantizer.measure(simd, values, ahead);
            }
            for (extent, &i) in extents.into_iter().zip(some) {
                let i = usize::from(i);
                let row = &mut scratch.rows[i];
                let code = &mut scratch.codes[i * stride..][..stride];
                let ahead = PacedPrefetch::take(next, dim / LANES, CODING_PACE);
                let values = &rows[i * dim..][..dim];
                row.terms = search.quantizer.row(simd, values, extent, code, ahead);
                row.keep_limit = row.limit();
            }
        }
    }
}
