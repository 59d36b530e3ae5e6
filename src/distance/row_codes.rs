//! 8-bit codes of many rows, which shortlist the rows that one new centroid may be nearer to.
//!
//! k-means++ compares every row with each centroid that it draws, and few rows come nearer. The
//! codes are a quarter of the rows' size, and rule most rows out. The caller gives the others their
//! canonical distance, so the codes cannot change a result.
//!
//! # Why no row is lost
//!
//! Less a common centre, the row is `s p + a` and the centroid `t q + b`: a scale times an integer
//! code, and a remainder. The remainders are measured in `f64`, so by the triangle inequality
//!
//! ```text
//! |row - centroid| >= |s p - t q| - |a| - |b|
//! |s p - t q|² = |s p|² + |t q|² - 2 s t p·q
//! ```
//!
//! `p·q` is exact: `|p| <= 127 √d` and `|q| <= 32000 + √d / 2`, so it is under `2^31` while
//! `d <= 2^16`. With `u = 2^-24`, the second line takes under eight roundings of at most
//! `u (|s p|² + |t q|²)` each, and the squares are stored `32 u` too small. What is left of that
//! also covers the roundings in `f64`. A row whose squared distance so far is `f` is ruled out if
//!
//! ```text
//! |s p - t q|² > (1 + e) (|a| + |b| + sqrt(f + tiny))² + tiny
//! ```
//!
//! `e` and `tiny` are those of [`super::tiles`]. `e` is over `42 u + 2 d u`, which covers the
//! `d / 16 + 7` roundings of the canonical distance and the dozen of this line. `tiny` covers
//! underflow, since no scale is under `2^-100`, and `value_limit` rules out overflow on the left.

use bytemuck::{Zeroable, cast};

use super::tiles::tile_margins;
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, kernel};

const LARGEST_BYTE: f64 = 127.0;
/// The length of a centroid's code.
const CENTROID_LENGTH: f64 = 32000.0;
const LEAST_SCALE: f32 = 1e-30;
/// Squares are stored this much too small.
const SHRINK: f64 = 1.0 - 16.0 * f32::EPSILON as f64;
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
/// Columns are padded to a multiple of this, so that two sums run side by side.
const COLUMN_STEP: usize = 4;

/// Two columns of [`LANES`] rows: both of the first row, then both of the next.
type ColumnPair = [i8; 2 * LANES];

/// What stands for a vector, besides its code.
struct CodeTerms {
    scale: f32,
    /// Of the scale times the code, and a little too small.
    square: f32,
    /// The length of the remainder.
    remainder: f32,
}

/// The [`CodeTerms`] of a panel, which is [`LANES`] rows, one in each lane.
#[derive(Clone, Copy, Zeroable)]
struct PanelTerms {
    scales: Line,
    squares: Line,
    remainders: Line,
}

/// The codes of some consecutive rows.
pub(crate) struct RowCodes {
    terms: Vec<PanelTerms>,
    /// Panel by panel.
    pairs: Vec<ColumnPair>,
}

/// A centroid, coded around the same centre as the rows.
pub(crate) struct CodedCentroid {
    terms: CodeTerms,
    code: Vec<i16>,
}

impl CodedCentroid {
    pub(crate) fn new(set: InstructionSet, centroid: &[f32], centre: &[f32]) -> Result<Self> {
        let mut code = memory::zeroed(centre.len().next_multiple_of(COLUMN_STEP), "a row")?;
        let square = |(&x, &m)| (f64::from(x) - f64::from(m)) * (f64::from(x) - f64::from(m));
        let length = centroid.iter().zip(centre).map(square).sum::<f64>().sqrt();
        let terms = encode(set, centroid, centre, length / CENTROID_LENGTH, &mut code);
        Ok(Self { terms, code })
    }
}

impl RowCodes {
    /// The widest rows for which the proof holds.
    pub(crate) const MAX_COLUMNS: usize = 1 << 16;

    /// The memory that the codes of so many rows take.
    pub(crate) fn bytes(rows: usize, dim: usize) -> usize {
        let per_panel = size_of::<PanelTerms>() + LANES * dim.next_multiple_of(COLUMN_STEP);
        rows.div_ceil(LANES).saturating_mul(per_panel)
    }

    /// No value of `rows` or `centre` may pass `value_limit`. The centre affects the speed alone.
    pub(crate) fn new(set: InstructionSet, rows: &[f32], centre: &[f32]) -> Result<Self> {
        let dim = centre.len();
        let mut code: Vec<i16> = memory::zeroed(dim.next_multiple_of(COLUMN_STEP), "a row")?;
        let panels = (rows.len() / dim).div_ceil(LANES);
        let width = code.len() / 2;
        let mut terms: Vec<PanelTerms> = memory::zeroed(panels, "the rows' codes")?;
        let mut pairs: Vec<ColumnPair> = memory::zeroed(panels * width, "the rows' codes")?;
        for (i, row) in rows.chunks(dim).enumerate() {
            let scale = f64::from(largest_difference(set, row, centre)) / LARGEST_BYTE;
            let found = encode(set, row, centre, scale, &mut code);
            let panel = i / LANES;
            let lane = i % LANES;
            terms[panel].scales.0[lane] = found.scale;
            terms[panel].squares.0[lane] = found.square;
            terms[panel].remainders.0[lane] = found.remainder;
            for (pair, two) in pairs[panel * width..].iter_mut().zip(code.as_chunks::<2>().0) {
                pair.as_chunks_mut().0[lane] = [two[0] as i8, two[1] as i8];
            }
        }
        Ok(Self { terms, pairs })
    }

    /// Appends, ascending, each row whose canonical squared distance from `centroid` may be under
    /// its entry in `limits`.
    pub(crate) fn shortlist(
        &self,
        set: InstructionSet,
        centroid: &CodedCentroid,
        limits: &[f32],
        found: &mut Vec<usize>,
    ) {
        find_rows(set, self, centroid, limits, found);
    }
}

kernel! {
    fn largest_difference(_, values: &[f32], centre: &[f32]) -> f32 {
        // Numbers that are not negative sort as their bits do, in a form that vectorises.
        let bits = values.iter().zip(centre).map(|(x, m)| (x - m).abs().to_bits());
        f32::from_bits(bits.fold(0, u32::max))
    }
}

kernel! {
    /// Writes the nearest multiples of about `scale` to `code`, and measures what that loses.
    fn encode(_, values: &[f32], centre: &[f32], scale: f64, code: &mut [i16]) -> CodeTerms {
        let scale = f64::from((scale as f32).max(LEAST_SCALE));
        let inverse = 1.0 / scale;
        let mut squares = [0.0; LANES];
        let mut losses = [0.0; LANES];
        let lines = values.chunks(LANES).zip(centre.chunks(LANES)).zip(code.chunks_mut(LANES));
        for ((values, centre), code) in lines {
            let sums = squares.iter_mut().zip(&mut losses);
            for (((&x, &m), code), (square, loss)) in values.iter().zip(centre).zip(code).zip(sums) {
                let centred = f64::from(x) - f64::from(m);
                let shifted = centred * inverse + ROUNDER;
                *code = shifted.to_bits() as i16;
                let kept = (shifted - ROUNDER) * scale;
                *square += kept * kept;
                *loss += (centred - kept) * (centred - kept);
            }
        }
        CodeTerms {
            scale: scale as f32,
            square: (squares.iter().sum::<f64>() * SHRINK) as f32,
            remainder: losses.iter().sum::<f64>().sqrt() as f32,
        }
    }
}

#[inline(always)]
fn widened(pair: &ColumnPair) -> [f32; LANES] {
    let mut wide = [0i16; 2 * LANES];
    for (wide, &byte) in wide.iter_mut().zip(pair) {
        *wide = byte.into();
    }
    cast(wide)
}

kernel! {
    fn find_rows(
        simd,
        codes: &RowCodes,
        centroid: &CodedCentroid,
        limits: &[f32],
        found: &mut Vec<usize>,
    ) {
        let (e, tiny) = tile_margins(centroid.code.len());
        let tiny = simd.splat(tiny);
        let steps = centroid.code.as_chunks::<COLUMN_STEP>().0;
        let panels = codes.terms.iter().zip(codes.pairs.as_chunks::<2>().0.chunks(steps.len()));
        for (number, ((terms, pairs), limits)) in panels.zip(limits.chunks(LANES)).enumerate() {
            let mut sums = [simd.splat(0.0); 2];
            for (pairs, &step) in pairs.iter().zip(steps) {
                let factors: [f32; 2] = cast(step);
                for ((sum, pair), factor) in sums.iter_mut().zip(pairs).zip(factors) {
                    *sum = simd.add_pair_products(*sum, simd.load(&widened(pair)), simd.splat(factor));
                }
            }
            let products = simd.mul(simd.integer_sum(sums[0], sums[1]), simd.load(&terms.scales.0));
            let squares = simd.add(simd.load(&terms.squares.0), simd.splat(centroid.terms.square));
            let between = simd.mul_add(products, simd.splat(-2.0 * centroid.terms.scale), squares);

            let limits = match limits.first_chunk() {
                Some(limits) => simd.load(limits),
                None => simd.load_partial(limits),
            };
            let remainders =
                simd.add(simd.load(&terms.remainders.0), simd.splat(centroid.terms.remainder));
            let reach = simd.add(remainders, simd.sqrt(simd.add(limits, tiny)));
            let most = simd.mul_add(simd.mul(reach, reach), simd.splat(1.0 + e), tiny);
            // Nothing is under a limit of 0, which lanes past the last row have too.
            let mut lanes = simd.at_most(simd.sub(between, most), 0.0) & !simd.at_most(limits, 0.0);
            while lanes != 0 {
                found.push(number * LANES + lanes.trailing_zeros() as usize);
                lanes &= lanes - 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::distance::{CostMetric, cost_of, value_limit};
    use crate::random::mix;

    fn noise(seed: u64, len: usize) -> impl Iterator<Item = f32> {
        (0..len as u64).map(move |i| mix(mix(seed) ^ i) as i64 as f32 / i64::MAX as f32)
    }

    /// The shortlist of `rows` for their last one, if each limit is `limit` of the true distance.
    fn shortlist(
        set: InstructionSet,
        rows: &[f32],
        dim: usize,
        limit: fn(f32) -> f32,
    ) -> Vec<usize> {
        let centre = &rows[..dim];
        let centroid = &rows[rows.len() - dim..];
        let distances = rows.chunks(dim).map(|row| cost_of(set, CostMetric::L2, row, centroid));
        let limits = Vec::from_iter(distances.map(limit));
        let centroid = CodedCentroid::new(set, centroid, centre).unwrap();
        let mut found = Vec::new();
        RowCodes::new(set, rows, centre).unwrap().shortlist(set, &centroid, &limits, &mut found);
        found
    }

    #[test]
    fn a_row_that_comes_nearer_by_one_bit_is_shortlisted_at_any_scale() {
        for set in InstructionSet::available() {
            for dim in [1, 2, 3, 17, 128, 1001] {
                for scale in [1e-42, 1e-30, 1e-21, 1.0, value_limit(dim)] {
                    // Whole steps have exact codes, which leaves only the margins for rounding.
                    let shapes: [fn(f32) -> f32; 4] =
                        [|x| x, |x| x.signum(), |x| 0.999 + x / 1e3, |x| x.powi(9)];
                    for shape in shapes {
                        let rows = Vec::from_iter(noise(1, 37 * dim).map(|x| shape(x) * scale));
                        let found = shortlist(set, &rows, dim, f32::next_up);
                        assert_eq!(found, Vec::from_iter(0..37), "{set:?} {dim} {scale}");
                    }
                }
            }
        }
    }

    #[test]
    fn rows_that_are_clearly_farther_are_ruled_out() {
        let rows = Vec::from_iter(noise(2, 100 * 64));
        for set in InstructionSet::available() {
            assert_eq!(shortlist(set, &rows, 64, |distance| 0.95 * distance), [0; 0]);
        }
    }
}
