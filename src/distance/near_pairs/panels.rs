//! A growing list of coded rows, laid out in *panels* of sixteen, that other rows are compared with.
//!
//! Each row in the list has a limit of its own. It is taken off the row's term when the row is
//! added, so a pair is shortlisted exactly if what `products` gives for it is at most zero.

use bytemuck::{Zeroable, cast};

use super::grid::{CodedRows, FARTHEST, Grid, LEVELS, TILE};
use super::products::{self, Tile};
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, kernel};

/// Panels that stay in the cache while all tiles pass them.
const PANELS_AT_ONCE: usize = 16;

/// Coded rows, numbered in the order in which they were added.
pub(crate) struct Panels {
    set: InstructionSet,
    /// Of one code.
    words: usize,
    len: usize,
    /// `1 + words` for each panel, as [`products::distances`] takes them.
    lines: Vec<Line>,
}

impl Panels {
    /// An empty list for rows that `grid` has coded.
    pub(crate) fn new(grid: &Grid) -> Self {
        Self { set: grid.set, words: grid.words(), len: 0, lines: Vec::new() }
    }

    /// Adds one of `coded`, with a limit from [`Grid::code_limit`].
    pub(crate) fn push(&mut self, coded: &CodedRows, row: usize, code_limit: i32) -> Result<()> {
        let lane = self.len % LANES;
        if lane == 0 {
            memory::reserve(&mut self.lines, 1 + self.words, "coded rows")?;
            // Empty lanes are farther than any limit.
            self.lines.push(cast([2 * FARTHEST; LANES]));
            self.lines.resize(self.lines.len() + self.words, Line::zeroed());
        }
        let first = self.lines.len() - (1 + self.words);
        let panel: &mut [[u32; LANES]] = bytemuck::cast_slice_mut(&mut self.lines[first..]);
        panel[0][lane] = cast(coded.sums[row].squares - code_limit);
        for (line, word) in panel[1..].iter_mut().zip(&coded.words[row * self.words..]) {
            let shifted = word.to_ne_bytes().map(|byte| byte.wrapping_add(LEVELS as u8));
            line[lane] = u32::from_ne_bytes(shifted);
        }
        self.len += 1;
        Ok(())
    }

    /// Sets `pairs` to each `[row of coded, row of this list]` that may be within its limit.
    pub(crate) fn shortlist(&self, coded: &CodedRows, pairs: &mut Vec<[usize; 2]>) -> Result<()> {
        pairs.clear();
        self.each_tile(coded, &mut |first_row, first_panel, distances| {
            memory::reserve(pairs, distances.len() * TILE * LANES, "a shortlist")?;
            let rows = TILE.min(coded.len - first_row);
            list_within(self.set, distances, rows, [first_row, first_panel * LANES], pairs);
            Ok(())
        })
    }

    /// Fills `out` with the squared distances between codes, less the limits. Each row of `coded`
    /// gets a line for each panel, in which empty lanes are far away.
    pub(crate) fn distances(&self, coded: &CodedRows, out: &mut [Line]) -> Result<()> {
        let panels = self.len.div_ceil(LANES);
        self.each_tile(coded, &mut |first_row, first_panel, distances| {
            for (panel, lines) in (first_panel..).zip(distances) {
                for (row, line) in (first_row..coded.len).zip(lines) {
                    out[row * panels + panel] = *line;
                }
            }
            Ok(())
        })
    }

    fn each_tile(&self, coded: &CodedRows, take: TakeDistances) -> Result<()> {
        let panel_len = 1 + self.words;
        let mut distances = [[Line::zeroed(); TILE]; PANELS_AT_ONCE];
        let batches = self.lines.chunks(PANELS_AT_ONCE * panel_len);
        for (first_panel, panels) in (0..).step_by(PANELS_AT_ONCE).zip(batches) {
            let distances = &mut distances[..panels.len() / panel_len];
            let tiles = coded.words.chunks(TILE * self.words).zip(coded.sums.as_chunks().0);
            for (first_row, (words, sums)) in (0..coded.len).step_by(TILE).zip(tiles) {
                products::distances(self.set, Tile { words, sums }, panels, distances);
                take(first_row, first_panel, distances)?;
            }
        }
        Ok(())
    }
}

/// Takes the number of a tile's first row, that of the first panel, and `[panel][row]`.
type TakeDistances<'a> = &'a mut dyn FnMut(usize, usize, &[[Line; TILE]]) -> Result<()>;

kernel! {
    /// Adds the pairs of the first `rows` rows that are at most zero. They count from `first`.
    fn list_within(
        simd,
        distances: &[[Line; TILE]],
        rows: usize,
        first: [usize; 2],
        pairs: &mut Vec<[usize; 2]>,
    ) {
        for (panel, lines) in distances.iter().enumerate() {
            let mut least = simd.load(&lines[0].0);
            for line in &lines[1..] {
                least = simd.min(least, simd.load(&line.0));
            }
            if simd.at_most(least, 0.0) == 0 {
                continue;
            }
            for (row, line) in lines[..rows].iter().enumerate() {
                let mut lanes = simd.at_most(simd.load(&line.0), 0.0);
                while lanes != 0 {
                    let lane = lanes.trailing_zeros() as usize;
                    pairs.push([first[0] + row, first[1] + panel * LANES + lane]);
                    lanes &= lanes - 1;
                }
            }
        }
    }
}
