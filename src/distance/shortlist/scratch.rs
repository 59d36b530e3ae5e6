//! One thread's working memory: what is known of each row of a block, and the lists of the rows
//! that each group must be scored for. The steps of a search pass their results through it.

use bytemuck::Zeroable;

use super::centroids::ShortlistSearch;
use super::codes::RowTerms;
use super::groups::{CentroidGroups, PerGroup};
use crate::error::Result;
use crate::host::memory;
use crate::simd::{LANES, Line};

/// Rows in a tile.
pub(super) const TILE: usize = 8;
/// Room for the scores of this many panels. Each one more costs 16 canonical costs if it is close.
const KEPT_PER_ROW: usize = 32;

/// What is known of one row of a block.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct RowState {
    /// Each group's least score in this round; infinite if it was not scored.
    pub(super) least: PerGroup,
    /// Where in [`ShortlistScratch::kept`] those scores are; 0 if they were not kept.
    pub(super) slots: [u16; CentroidGroups::MAX_COUNT],
    pub(super) terms: RowTerms,
    /// A guess at the winner's score. Only scores that come up to it are kept.
    pub(super) keep_limit: f32,
    /// A bit for each group that its bounds do not rule out.
    pub(super) needed: u64,
    /// The best so far.
    pub(super) cost: f32,
    pub(super) label: u32,
}

/// A row of a block, and a centroid.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub(super) row: u16,
    pub(super) label: u32,
}

/// One thread's working memory.
pub(crate) struct ShortlistScratch {
    /// The last is a padding row, which fills up tiles.
    pub(super) rows: Vec<RowState>,
    /// `RowQuantizer::stride` words for each of `rows`.
    pub(super) codes: Vec<u32>,
    /// The rows that need any group.
    pub(super) active: Vec<u16>,
    /// Those that are scored for every group, which is quicker by the pair; in whole tiles.
    pub(super) dense: Vec<u16>,
    /// The others that need each group, `rows.len() + TILE` places apart.
    pub(super) lists: Vec<u16>,
    pub(super) lens: [u16; CentroidGroups::MAX_COUNT],
    /// Scores that may hold a winner. For `few`, all of them: a line for each row and panel.
    pub(super) kept: Vec<Line>,
    /// Those that are about to get their canonical costs.
    pub(super) pairs: Vec<Pair>,
}

impl ShortlistScratch {
    /// Room for `rows` rows at a time, at most 1,024.
    pub(crate) fn new(search: &ShortlistSearch, rows: usize) -> Result<Self> {
        assert!(rows <= 1024, "rows and slots are numbered in 16 bits");
        let groups = search.groups.count();
        let pairs = if search.is_few { (rows + 1) * groups } else { 2 * groups } * LANES + rows;
        let purpose = "a block of rows";
        let mut scratch = Self {
            rows: memory::zeroed(rows + 1, purpose)?,
            codes: memory::zeroed((rows + 1) * search.quantizer.stride(), purpose)?,
            active: Vec::with_capacity(rows),
            dense: Vec::with_capacity(rows + TILE),
            lists: memory::zeroed(groups * (rows + 1 + TILE), purpose)?,
            lens: [0; CentroidGroups::MAX_COUNT],
            kept: memory::zeroed((rows + 1) * groups.min(KEPT_PER_ROW), purpose)?,
            pairs: memory::with_capacity(pairs, purpose)?,
        };
        scratch.rows.iter_mut().for_each(|row| row.least.fill(Line::INFINITE));
        scratch.rows[rows].keep_limit = f32::NEG_INFINITY;
        Ok(scratch)
    }

    pub(super) fn padding_row(&self) -> u16 {
        (self.rows.len() - 1) as u16
    }

    /// Lists a row under each group whose bit is set.
    #[inline(always)]
    pub(super) fn add_to_lists(&mut self, row: u16, mut groups: u64) {
        let list_len = self.rows.len() + TILE;
        let lists = &mut self.lists[..];
        while groups != 0 {
            let group = groups.trailing_zeros() as usize;
            groups &= groups - 1;
            let len = self.lens[group];
            lists[group * list_len + usize::from(len)] = row;
            self.lens[group] = len + 1;
        }
    }
}

impl RowState {
    /// No centroid with a higher score can win or tie.
    #[inline(always)]
    pub(super) fn limit(&self) -> f32 {
        // Finite, so that what is not scored is never taken.
        let limit = self.cost - self.terms.offset;
        if limit < f32::MAX { limit } else { f32::MAX }
    }
}
