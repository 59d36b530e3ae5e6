//! The arrays of one edge type, in compressed sparse columns (CSC).
//!
//! The edges into node `n` are the rows from `offsets[n]` up to `offsets[n + 1]`. A row holds an
//! edge's source and then its id, so that one cache line gives both. If the edges came in this
//! order, a row's number is its id, and none is stored.
//!
//! Each number takes one 32-bit word where all of its kind fit one, and otherwise two, the low word
//! first. A file is not read when it is opened, so every number is checked as it is used.

use std::ops::Range;

use crate::error::{Error, Result, error};
use crate::simd::copy::prefetch;

/// The number that these one or two words hold.
#[inline(always)]
pub(super) fn read_number(words: &[u32]) -> usize {
    match *words {
        [low] => low as usize,
        _ => words[0] as usize | (words[1] as usize) << 32,
    }
}

/// Stores a number in one word or two. It must fit them.
#[inline(always)]
pub(super) fn write_number(words: &mut [u32], number: usize) {
    if let Some(low) = words.first_mut() {
        *low = number as u32;
    }
    if let Some(high) = words.get_mut(1) {
        *high = (number >> 32) as u32;
    }
}

/// How many words each kind of number takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Widths {
    pub(super) offset: usize,
    pub(super) source: usize,
    /// 0 if a row's number is its edge's id.
    pub(super) edge_id: usize,
}

impl Widths {
    /// Those of most graphs. Hot loops have a copy for them, in which they are constants.
    pub(super) const USUAL: Self = Self { offset: 1, source: 1, edge_id: 1 };

    /// The words in a row.
    #[inline(always)]
    pub(super) fn row(self) -> usize {
        self.source + self.edge_id
    }
}

/// The arrays of one edge type, to be filled.
pub(super) struct CscMut<'a> {
    pub(super) widths: Widths,
    pub(super) offsets: &'a mut [u32],
    pub(super) rows: &'a mut [u32],
}

/// The arrays of one edge type, to be read.
#[derive(Clone, Copy)]
pub(super) struct Csc<'a> {
    pub(super) widths: Widths,
    pub(super) offsets: &'a [u32],
    pub(super) rows: &'a [u32],
    pub(super) num_sources: usize,
    pub(super) num_edges: usize,
}

impl Csc<'_> {
    /// The rows of the edges into a node, which must exist.
    #[inline(always)]
    pub(super) fn rows_into(&self, node: usize) -> Result<Range<usize>> {
        let width = self.widths.offset;
        let (start, end) = self.offsets[node * width..][..2 * width].split_at(width);
        let rows = read_number(start)..read_number(end);
        if rows.start > rows.end || rows.end > self.num_edges {
            return Err(damaged("the offsets of node", node));
        }
        Ok(rows)
    }

    /// The source and the id of the edge in a row, which must exist.
    #[inline(always)]
    pub(super) fn edge(&self, row: usize) -> Result<(usize, usize)> {
        let width = self.widths.row();
        let (source, id) = self.rows[row * width..][..width].split_at(self.widths.source);
        let source = read_number(source);
        let id = if id.is_empty() { row } else { read_number(id) };
        if source >= self.num_sources || id >= self.num_edges {
            return Err(damaged("the numbers of edge", row));
        }
        Ok((source, id))
    }

    #[inline(always)]
    pub(super) fn prefetch_offsets(&self, node: usize) {
        prefetch(self.offsets.as_ptr().wrapping_add(node * self.widths.offset).cast());
    }

    #[inline(always)]
    pub(super) fn prefetch_edge(&self, row: usize) {
        prefetch(self.rows.as_ptr().wrapping_add(row * self.widths.row()).cast());
    }
}

#[cold]
fn damaged(what: &str, number: usize) -> Error {
    error!(BadFormat, "the graph is damaged: {what} {number} are out of range; build it again")
}
