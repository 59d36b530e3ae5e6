//! Labels a block of rows: applies their bounds, codes them, and runs the rounds.

use super::batch::{RowBatch, ShortlistCounts, code_active_rows, own_costs};
use super::centroids::ShortlistSearch;
use super::scratch::{ShortlistScratch, TILE};
use super::{few, refine, tiles};
use crate::simd::{Line, kernel};

impl ShortlistSearch<'_> {
    /// Gives each row its label, and its canonical distance or dot product with that centroid.
    pub(crate) fn find(
        &self,
        batch: RowBatch,
        scratch: &mut ShortlistScratch,
        labels: &mut [u32],
        distances: &mut [f32],
    ) -> ShortlistCounts {
        if self.is_few {
            return few::find(self, batch, scratch, labels, distances);
        }
        let RowBatch { rows, old, bounds, mut next } = batch;
        let set = self.quantizer.set;
        let mut counts = ShortlistCounts::default();
        match old {
            Some(old) => {
                labels.copy_from_slice(old);
                own_costs(set, self, rows, old, bounds, &mut next, distances);
            }
            None => {
                labels.fill(0);
                distances.fill(f32::INFINITY);
            }
        }
        for ((row, &label), &cost) in scratch.rows.iter_mut().zip(&*labels).zip(&*distances) {
            row.label = label;
            row.cost = cost;
        }
        list_rows(set, self, rows, bounds, scratch);
        code_active_rows(set, self, rows, &mut next, scratch);
        for round in 0..self.groups.panels_each {
            counts.panels += tiles::score(self, round, scratch, std::mem::take(&mut next));
            counts.false_positives += refine::refine(self, round, rows, bounds, scratch);
        }
        for ((label, distance), row) in labels.iter_mut().zip(distances).zip(&scratch.rows) {
            *label = row.label;
            *distance = self.quantizer.metric.orient(row.cost);
        }
        counts
    }
}

kernel! {
    /// Lists each row under the groups that it needs.
    fn list_rows(
        simd,
        search: &ShortlistSearch,
        rows: &[f32],
        bounds: &mut [Line],
        scratch: &mut ShortlistScratch,
    ) {
        let dim = search.dim();
        let width = search.width();
        let len = rows.len() / dim;
        scratch.active.clear();
        scratch.dense.clear();
        scratch.lens.fill(0);
        if search.rules.has_bounds() {
            let every_group = search.groups.mask();
            let tenths = if simd.holds_wide_tiles() { 7 } else { 9 };
            let most = search.groups.count() * tenths / 10;
            // Separate loops, so that the unpredictable branches of listing do not stall the rest.
            let each = rows.chunks_exact(dim).zip(bounds.chunks_mut(width));
            for ((values, bounds), row) in each.zip(&mut scratch.rows) {
                row.needed = search.rules.carry(simd, values, row.cost, bounds);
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
    }
}
