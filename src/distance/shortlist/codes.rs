//! Codes rows and centroids, and finds the terms that turn a product of codes into a score:
//!
//! ```text
//! score(row, centroid) + offset(row) <= canonical cost(row, centroid)
//! ```
//!
//! # Why the inequality holds
//!
//! `x` and `c` are the row and the centroid, less a common centre if the metric is L2. Each is a
//! scale times its code, plus a remainder: `x = s p + a` and `c = t q + b`. Floats are their own
//! code, with no remainder. Then `x·c = s t p·q + a·c + (x - a)·b`, so by Cauchy and Schwarz
//!
//! ```text
//! x·c <= P = s t p·q + |a| |c| + (|x| + |a|) |b|
//! ```
//!
//! The remainders are measured, so this holds however the codes were chosen. For bytes `p·q` is
//! exact: it is at most `127² 2^16 < 2^31`. What is left is rounding. Let `u = 2^-24`, `d` be the
//! number of columns, `e = (2 d + 160) u`, and `N = |x|² + |c|²`. A code is the nearest to its
//! value and 0 is a code, so `|a| <= |x|` and `|b| <= |c|`.
//!
//! **L2.** The score is `(1 - e)|c|² - 2 P` and the offset `(1 - e)|x|² - tiny`: together at most
//! `|x - c|² - e N - tiny`. The errors are at most these multiples of `u N`:
//!
//! | Source | Multiple |
//! |---|---|
//! | Subtracting the centre | 4 |
//! | The canonical form: `d / 16 + 7` roundings of at most `2 N` | `d / 8 + 14` |
//! | `p·q` of floats, fused or not | `d + 1` |
//! | The squared norms, their scaling and `tiny` | `d / 16 + 8` |
//! | The norms in `2 P`, whose terms come to at most `3 N` | `3 d / 16 + 36` |
//! | Eight roundings to put a score of at most `8 N` together | 64 |
//!
//! That is `1.38 d + 127`, and terms of higher order add under 1% while `d <= 2^16`.
//!
//! **Inner product.** The score is `-P - e |x| |c|` and the offset 0. The same sources, but
//! for the first and the fourth, come to less than that multiple of `u |x| |c|`.
//!
//! **Underflow** costs each of fewer than `8 d + 32` operations at most `2^-150`, far less than
//! `tiny = (d + 4) 2^-126`. Norms are taken as `sqrt(|x|² + tiny)`, so it cannot shrink them. That
//! also makes `e |x| |c|` at least `e tiny`, of which the unused part is over `33 (d + 4) 2^-150`.
//! **Overflow** is ruled out by `value_limit`.

use bytemuck::Zeroable;

use crate::distance::canonical::Metric;
use crate::distance::tiles::median_of_a_few;
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// The widest rows for which the proofs hold.
pub(super) const MAX_CODED_COLUMNS: usize = 1 << 16;

/// What a 32-bit word of a code holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Precision {
    /// Four columns.
    Int8,
    /// One column.
    Float32,
}

impl Precision {
    /// Whether `set` has the instructions to multiply such codes quickly.
    pub(crate) fn suits(self, set: InstructionSet) -> bool {
        self == Self::Float32 || !matches!(set, InstructionSet::Portable)
    }
}

/// A panel starts with this many lines: for each centroid its bias, and the factors of a row's
/// `scale * p·q`, `remainder` and `norm`. Then comes a line for each word of the codes.
pub(super) const HEADER: usize = 4;

/// A row's part of each score, besides its code.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct RowTerms {
    /// Where a sum of bytes starts, to cancel the shift that makes the centroids' bytes unsigned.
    pub(super) start: i32,
    pub(super) scale: f32,
    /// `|a|`.
    pub(super) remainder: f32,
    /// `|x| + |a|`.
    pub(super) norm: f32,
    pub(super) offset: f32,
    /// This times a centroid's norm is a generous guess at how far a score is from the cost.
    pub(super) score_error: f32,
}

/// What coding a vector found out about it.
struct CodeStats {
    scale: f32,
    /// The squared norm.
    square: f32,
    /// The norm of the remainder.
    remainder: f32,
    /// The sum of the bytes.
    total: i32,
}

/// Codes rows and centroids in the same way, around one centre.
pub(super) struct RowQuantizer {
    pub(super) set: InstructionSet,
    pub(super) metric: Metric,
    pub(super) precision: Precision,
    pub(super) dim: usize,
    /// `e` and `tiny` of the proof.
    pub(super) margins: (f32, f32),
    /// The largest magnitude of a byte.
    levels: u8,
    centre: Vec<Line>,
}

/// `e` and `tiny`.
pub(in crate::distance) fn margins(dim: usize) -> (f32, f32) {
    let dim = dim as f32;
    ((2.0 * dim + 160.0) * (f32::EPSILON / 2.0), (dim + 4.0) * f32::MIN_POSITIVE)
}

/// Runs `$body` with `$x` as each vector of `$values` less the centre, and `$i` as its number.
macro_rules! each_centred {
    ($simd:ident, $quantizer:expr, $values:expr, |$i:pat_param, $x:ident| $body:block) => {
        let (whole, tail) = $values.as_chunks::<LANES>();
        for (i, (values, centre)) in whole.iter().zip(&$quantizer.centre).enumerate() {
            let $i = i;
            let $x = $simd.sub($simd.load(values), $simd.load(&centre.0));
            $body
        }
        if let Some(centre) = $quantizer.centre.get(whole.len()) {
            let $i = whole.len();
            let $x = $simd.sub($simd.load_partial(tail), $simd.load(&centre.0));
            $body
        }
    };
}

impl RowQuantizer {
    pub(super) fn new(
        set: InstructionSet,
        metric: Metric,
        precision: Precision,
        centroids: &[f32],
        dim: usize,
    ) -> Result<Self> {
        assert!(precision.suits(set) && dim <= MAX_CODED_COLUMNS);
        let mut centre: Vec<Line> = memory::zeroed(dim.div_ceil(LANES), "a row")?;
        if metric == Metric::L2 {
            median_of_a_few(centroids, &mut bytemuck::cast_slice_mut(&mut centre)[..dim]);
        }
        // Without VNNI four products must fit in 16 bits: `4 * 63 * (63 + 63) < 2^15`.
        let levels = if set.has_vnni() { 127 } else { 63 };
        Ok(Self { set, metric, precision, dim, margins: margins(dim), levels, centre })
    }

    /// The words of a code, which the tiles take two at a time.
    #[inline(always)]
    pub(super) fn words(&self) -> usize {
        2 * self.dim.div_ceil(if self.precision == Precision::Int8 { 8 } else { 2 })
    }

    /// The words that coding a row writes.
    #[inline(always)]
    pub(super) fn stride(&self) -> usize {
        self.centre.len() * if self.precision == Precision::Int8 { LANES / 4 } else { LANES }
    }

    #[inline(always)]
    pub(super) fn panel_len(&self) -> usize {
        HEADER + self.words()
    }

    #[inline(always)]
    pub(super) fn row(&self, simd: impl Simd, values: &[f32], code: &mut [u32]) -> RowTerms {
        let (e, tiny) = self.margins;
        let CodeStats { scale, square, remainder, total } = self.code(simd, values, code);
        let norm = (square + tiny).sqrt() + remainder;
        let (offset, factor) = match self.metric {
            Metric::L2 => ((1.0 - e) * square - tiny, 2.0),
            Metric::InnerProduct => (0.0, 1.0),
        };
        let start = -total * i32::from(self.levels);
        let score_error = factor * (3.0 * remainder + 4.0 * e * norm);
        RowTerms { start, scale, remainder, norm, offset, score_error }
    }

    #[inline(always)]
    fn code(&self, simd: impl Simd, values: &[f32], code: &mut [u32]) -> CodeStats {
        let zero = simd.splat(0.0);
        let mut squares = zero;
        if self.precision == Precision::Float32 {
            let code = bytemuck::cast_slice_mut::<_, f32>(code).as_chunks_mut().0;
            each_centred!(simd, self, values, |i, x| {
                squares = simd.mul_add(x, x, squares);
                code[i] = simd.store(x);
            });
            return CodeStats { scale: 1.0, square: simd.sum(squares), remainder: 0.0, total: 0 };
        }
        // The floor keeps the scale and its inverse normal.
        let mut largest = simd.splat(1e-30);
        each_centred!(simd, self, values, |_, x| {
            largest = simd.max(largest, simd.abs(x));
        });
        let largest = -simd.least(simd.sub(zero, largest));
        let scale = largest / f32::from(self.levels);
        let inverse = f32::from(self.levels) / largest;
        // Adding this rounds to a whole number, and leaves it in the low bits.
        let rounder = simd.splat(12_582_912.0);
        let code = bytemuck::cast_slice_mut::<_, u8>(code).as_chunks_mut().0;
        let mut remainders = zero;
        let mut totals = zero;
        each_centred!(simd, self, values, |i, x| {
            let shifted = simd.fma(x, simd.splat(inverse), rounder);
            let whole = simd.sub(shifted, rounder);
            let remainder = simd.fma(whole, simd.splat(-scale), x);
            code[i] = simd.low_bytes(shifted);
            squares = simd.fma(x, x, squares);
            remainders = simd.fma(remainder, remainder, remainders);
            // Exact, as `127 * 2^16 < 2^24`.
            totals = simd.add(totals, whole);
        });
        let remainder = (simd.sum(remainders) + self.margins.1).sqrt();
        CodeStats { scale, square: simd.sum(squares), remainder, total: simd.sum(totals) as i32 }
    }
}

kernel! {
    /// Fills a panel with the centroids of `labels`, and returns their largest norm.
    pub(super) fn pack(
        simd,
        quantizer: &RowQuantizer,
        centroids: &[f32],
        labels: &[u32],
        code: &mut [u32],
        panel: &mut [Line],
    ) -> f32 {
        let dim = quantizer.dim;
        let (e, tiny) = quantizer.margins;
        let mut largest = 0f32;
        // Lanes past the last centroid never make a shortlist.
        panel[0] = Line::INFINITE;
        for (lane, &label) in labels.iter().enumerate() {
            let centroid = &centroids[label as usize * dim..][..dim];
            let CodeStats { scale, square, remainder, .. } = quantizer.code(simd, centroid, code);
            let norm = (square + tiny).sqrt();
            let header = match quantizer.metric {
                Metric::L2 => [(1.0 - e) * square, -2.0 * scale, -2.0 * norm, -2.0 * remainder],
                Metric::InnerProduct => [0.0, -scale, -norm, -(remainder + e * norm)],
            };
            if quantizer.precision == Precision::Int8 {
                for byte in bytemuck::cast_slice_mut::<_, u8>(code) {
                    *byte = byte.wrapping_add(quantizer.levels);
                }
            }
            for (line, value) in panel.iter_mut().zip(header) {
                line.0[lane] = value;
            }
            for (line, &word) in panel[HEADER..].iter_mut().zip(&*code) {
                line.0[lane] = f32::from_bits(word);
            }
            largest = largest.max(norm);
        }
        largest
    }
}
