//! Rounds the first columns of rows to a grid, on which a value is a whole number from -63 to 63.
//!
//! # Why no pair is lost
//!
//! Let `x` and `y` be two rows of `d` columns, and `p` and `q` the codes of their first `m`. A code
//! is `(value - centre) / step`, clamped and then rounded. Leaving out columns and clamping can only
//! bring two rows closer. The arithmetic in `f32` moves a value that is not clamped by under
//! `2^-16` steps, and rounding moves it by at most half a step. So
//!
//! ```text
//! |p - q| <= |x - y| / step + 1.001 √m
//! ```
//!
//! The canonical cost has `d / 16 + 7` roundings of terms that are not negative, and may underflow.
//! With `e` and `tiny` of [`crate::distance::tiles`], a cost of at most `limit` therefore means
//! `|x - y|² <= (limit + tiny)(1 + e)`. [`Grid::code_limit`] puts the two together in `f64`, and
//! `|p - q|²` is exact. The centre, the step and `m` may be anything: they affect the speed alone.

use bytemuck::Zeroable;

use crate::distance::tiles::{median_of_a_few, tile_margins};
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, kernel};

/// The largest code. Without VNNI four products must fit in 16 bits: `4 * 63 * (63 + 63) < 2^15`.
pub(super) const LEVELS: i32 = 63;
/// Rows that are multiplied together.
pub(super) const TILE: usize = 8;
/// The most columns in a code. A sum of their squares is exact in `f32`: `63² 4096 < 2^24`.
const MAX_CODED_COLUMNS: usize = 4096;
/// More than the squared distance between any two codes.
pub(super) const FARTHEST: i32 = 1 << 28;
/// A canonical cost takes as long as multiplying codes this many times as wide.
const COST_OF_A_FALSE_POSITIVE: usize = 10;

/// A row's part of each distance, besides its code.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct CodeSums {
    pub(super) squares: i32,
    pub(super) values: i32,
}

/// The codes of some rows, in whole tiles. The last tile may end in stale rows.
#[derive(Default)]
pub(crate) struct CodedRows {
    pub(super) len: usize,
    /// [`Grid::words`] for each row. A word has four columns, as signed bytes.
    pub(super) words: Vec<u32>,
    pub(super) sums: Vec<CodeSums>,
}

/// The way in which a set of rows is coded.
pub(crate) struct Grid {
    pub(super) set: InstructionSet,
    dim: usize,
    /// Of the columns that are coded.
    centre: Vec<f32>,
    steps_per_unit: f32,
}

impl Grid {
    /// A grid over all columns, for rows like those of `sample` and a squared distance of about
    /// `limit`. There must be a row, and no value may pass `value_limit`.
    pub(crate) fn new(set: InstructionSet, sample: &[f32], dim: usize, limit: f32) -> Result<Self> {
        let mut centre = memory::zeroed(dim, "a row")?;
        median_of_a_few(sample, &mut centre);
        centre.truncate(MAX_CODED_COLUMNS);
        let extents = sample.chunks(dim).map(|row| extent(set, row, &centre));
        let mut extents = memory::collect(extents, "a sample of rows")?;
        extents.sort_unstable_by(f32::total_cmp);
        // A few rows that lie far out are clamped, so that they do not coarsen the grid for all.
        let usual = extents[extents.len() * 9 / 10];
        let extent = extents[extents.len() - 1].min(2.0 * usual);
        // On a still finer grid even the farthest codes would be within the limit.
        let least_extent = 3.0 * (limit / centre.len() as f32).sqrt();
        let steps_per_unit = LEVELS as f32 / extent.max(least_extent).max(1e-30);
        Ok(Self { set, dim, centre, steps_per_unit })
    }

    /// Keeps as many of the first columns as make the shortlist quickest for the pairs of `sample`.
    pub(crate) fn shortened(mut self, sample: &[f32], limit: f32) -> Self {
        let lines = self.centre.len() / LANES;
        let bound_after = |line: usize| {
            let rounding = (((line + 1) * LANES) as f32).sqrt() * self.step();
            (limit.sqrt() + rounding).powi(2)
        };
        let bounds = Vec::from_iter((0..lines).map(bound_after));
        let mut ruled_out_by = vec![0; lines];
        count_ruled_out(self.set, sample, self.dim, &bounds, &mut ruled_out_by);
        let pairs: usize = ruled_out_by.iter().sum();
        // A sample of copies says nothing about the other rows.
        if pairs < sample.len() / self.dim {
            return self;
        }
        let time_with = |&kept: &usize| {
            let false_positives: usize = ruled_out_by[kept..].iter().sum();
            pairs * kept * LANES + false_positives * COST_OF_A_FALSE_POSITIVE * self.dim
        };
        if let Some(kept) = (1..=lines).min_by_key(time_with) {
            // One line more, for the rare pairs that a small sample does not show.
            self.centre.truncate((kept + 1) * LANES);
        }
        self
    }

    /// The distance between two neighbouring codes of a column.
    pub(crate) fn step(&self) -> f32 {
        1.0 / self.steps_per_unit
    }

    /// The number of columns that are coded.
    pub(crate) fn columns(&self) -> usize {
        self.centre.len()
    }

    /// The words of one code. It is an even number.
    pub(super) fn words(&self) -> usize {
        self.columns().next_multiple_of(LANES) / 4
    }

    /// The largest squared distance between the codes of rows whose cost is at most `limit`.
    pub(crate) fn code_limit(&self, limit: f32) -> i32 {
        let (e, tiny) = tile_margins(self.dim);
        let distance = ((f64::from(limit) + f64::from(tiny)) * (1.0 + f64::from(e))).sqrt();
        let rounding = 1.001 * (self.columns() as f64).sqrt();
        let steps = distance * f64::from(self.steps_per_unit) + rounding;
        ((steps * steps) as i32).min(FARTHEST)
    }

    /// Replaces the contents of `out` with the codes of `rows`.
    pub(crate) fn encode(&self, rows: &[f32], out: &mut CodedRows) -> Result<()> {
        out.len = rows.len() / self.dim;
        let padded = out.len.next_multiple_of(TILE);
        if out.sums.len() < padded || out.words.len() < padded * self.words() {
            out.sums = memory::zeroed(padded, "a block of rows")?;
            out.words = memory::zeroed(padded * self.words(), "a block of rows")?;
        }
        encode(self.set, self, rows, out);
        Ok(())
    }
}

kernel! {
    /// How far `row` is from `centre` in the column in which it is farthest.
    fn extent(simd, row: &[f32], centre: &[f32]) -> f32 {
        let (lines, tail) = centre.as_chunks::<LANES>();
        let row_tail = &row[lines.len() * LANES..centre.len()];
        let mut largest = simd.abs(simd.sub(simd.load_partial(row_tail), simd.load_partial(tail)));
        for (values, centre) in row.as_chunks::<LANES>().0.iter().zip(lines) {
            largest = simd.max(largest, simd.abs(simd.sub(simd.load(values), simd.load(centre))));
        }
        simd.store(largest).into_iter().fold(0.0, f32::max)
    }
}

kernel! {
    /// For each line of columns, counts the pairs whose squared distance passes its bound there.
    fn count_ruled_out(simd, sample: &[f32], dim: usize, bounds: &[f32], counts: &mut [usize]) {
        for (i, x) in sample.chunks(dim).enumerate() {
            for y in sample.chunks(dim).take(i) {
                let mut sums = simd.splat(0.0);
                let lines = x.as_chunks::<LANES>().0.iter().zip(y.as_chunks::<LANES>().0);
                for ((x, y), (&bound, count)) in lines.zip(bounds.iter().zip(&mut *counts)) {
                    let difference = simd.sub(simd.load(x), simd.load(y));
                    sums = simd.mul_add(difference, difference, sums);
                    if simd.sum(sums) > bound {
                        *count += 1;
                        break;
                    }
                }
            }
        }
    }
}

kernel! {
    fn encode(simd, grid: &Grid, rows: &[f32], out: &mut CodedRows) {
        let steps_per_unit = simd.splat(grid.steps_per_unit);
        let highest = simd.splat(LEVELS as f32);
        let lowest = simd.splat(-LEVELS as f32);
        // Adding this rounds to a whole number, and leaves it in the low bits.
        let rounder = simd.splat(12_582_912.0);
        let (centre, centre_tail) = grid.centre.as_chunks::<LANES>();
        let outputs = out.words.chunks_exact_mut(grid.words()).zip(&mut out.sums);
        for (row, (words, sums)) in rows.chunks_exact(grid.dim).zip(outputs) {
            let (lines, tail) = row[..grid.columns()].as_chunks::<LANES>();
            let mut squares = simd.splat(0.0);
            let mut values = simd.splat(0.0);
            let code = bytemuck::cast_slice_mut::<_, u8>(words).as_chunks_mut::<LANES>().0;
            for (i, bytes) in code.iter_mut().enumerate() {
                let centred = match lines.get(i) {
                    Some(line) => simd.sub(simd.load(line), simd.load(&centre[i])),
                    None => simd.sub(simd.load_partial(tail), simd.load_partial(centre_tail)),
                };
                let clamped = simd.max(simd.min(simd.mul(centred, steps_per_unit), highest), lowest);
                let shifted = simd.add(clamped, rounder);
                let whole = simd.sub(shifted, rounder);
                *bytes = simd.low_bytes(shifted);
                squares = simd.mul_add(whole, whole, squares);
                values = simd.add(values, whole);
            }
            *sums = CodeSums { squares: simd.sum(squares) as i32, values: simd.sum(values) as i32 };
        }
    }
}
