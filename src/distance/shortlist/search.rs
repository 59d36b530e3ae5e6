//! Labels a block of rows: applies their bounds, codes them, and runs the rounds.

use super::centroids::ShortlistSearch;
use super::scratch::{ShortlistScratch, TILE};
use super::{refine, tiles};
use crate::simd::{Line, kernel};

/// Rows that are labelled together. With drifts, `old` and `bounds` are as the last pass left them.
pub(crate) struct RowBatch<'a> {
    pub(crate) rows: &'a [f32],
    /// Any labels at all; good ones save work.
    pub(crate) old: Option<&'a [u32]>,
    /// Empty, or for each row a lane for each group, in whole lines.
    pub(crate) bounds: &'a mut [Line],
    /// Memory that the caller reads next. It is fetched while the tiles run.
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

impl ShortlistSearch<'_> {
    /// Gives each row its label, and its canonical distance or dot product with that centroid.
    pub(crate) fn find(
        &self,
        RowBatch { rows, old, bounds, mut next }: RowBatch,
        scratch: &mut ShortlistScratch,
        labels: &mut [u32],
        distances: &mut [f32],
    ) -> ShortlistCounts {
        let set = self.quantizer.set;
        let mut counts = ShortlistCounts::default();
        prepare(set, self, rows, old, bounds, scratch);
        for round in 0..self.groups.panels_each {
            counts.panels += tiles::score(self, round, scratch, std::mem::take(&mut next));
            counts.false_positives += refine::refine(set, self, round, rows, bounds, scratch);
        }
        for ((label, distance), row) in labels.iter_mut().zip(distances).zip(&scratch.rows) {
            *label = row.label;
            *distance = self.quantizer.metric.orient(row.cost);
        }
        counts
    }
}

kernel! {
    /// Starts each row at its old centroid, lists it under the groups that it needs, and codes it.
    fn prepare(
        simd,
        search: &ShortlistSearch,
        rows: &[f32],
        old: Option<&[u32]>,
        bounds: &mut [Line],
        scratch: &mut ShortlistScratch,
    ) {
        let dim = search.dim();
        let stride = search.quantizer.stride();
        let width = search.width();
        let len = rows.len() / dim;
        // Separate loops, so that the unpredictable branches of listing do not stall the rest.
        for (i, (values, row)) in rows.chunks_exact(dim).zip(&mut scratch.rows).enumerate() {
            (row.cost, row.label) = match old {
                Some(old) => (search.cost(simd, values, old[i]), old[i]),
                None => (f32::INFINITY, 0),
            };
        }
        scratch.active.clear();
        scratch.dense.clear();
        scratch.lens.fill(0);
        if let Some(drifts) = &search.drifts {
            let every_group = search.groups.mask();
            let tenths = if simd.holds_wide_tiles() { 7 } else { 9 };
            let most = search.groups.count() * tenths / 10;
            let each = rows.chunks_exact(dim).zip(bounds.chunks_mut(width));
            for ((values, bounds), row) in each.zip(&mut scratch.rows) {
                row.needed = search.quantizer.carry(simd, values, row.cost, drifts, bounds);
            }
            for (i, bounds) in bounds.chunks_mut(width).enumerate() {
                let needed = scratch.rows[i].needed & every_group;
                if needed == 0 {
                    continue;
                }
                scratch.active.push(i as u16);
                if needed.count_ones() as usize > most {
                    bounds.fill(Line::INFINITE);
                    scratch.dense.push(i as u16);
                } else {
                    scratch.add_to_lists(i as u16, needed);
                }
            }
            while let Some(i) = scratch.dense.as_chunks::<TILE>().1.last() {
                scratch.add_to_lists(*i, every_group);
                scratch.dense.pop();
            }
        } else {
            bounds.fill(Line::INFINITE);
            scratch.active.extend(0..len as u16);
            scratch.dense.extend(0..len as u16);
            scratch.dense.resize(len.next_multiple_of(TILE), scratch.padding_row());
        }
        for i in scratch.active.iter().map(|&i| usize::from(i)) {
            let row = &mut scratch.rows[i];
            let code = &mut scratch.codes[i * stride..][..stride];
            row.terms = search.quantizer.row(simd, &rows[i * dim..][..dim], code);
            row.keep_limit = row.limit();
        }
    }
}
