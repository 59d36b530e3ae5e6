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
//! exact within each segment, as the last section shows. What is left is rounding. Let `u = 2^-24`,
//! `d` be the number of columns, `e = (2 d + 160) u`, and `N = |x|² + |c|²`. A code is the nearest
//! to its value and 0 is a code, so `|a| <= |x|` and `|b| <= |c|`.
//!
//! **L2.** The score is `(1 - e)|c|² - 2 P` and the offset `(1 - e)|x|² - tiny`: together at most
//! `|x - c|² - e N - tiny`. The errors are at most these multiples of `u N`:
//!
//! | Source | Multiple |
//! |---|---|
//! | Subtracting the centre | 4 |
//! | The canonical form: `d / 16 + 7` roundings of at most `2 N` | `d / 8 + 14` |
//! | `p·q` of floats, fused or not, or adding up the segments of bytes | `d + 1` |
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
//!
//! # Why sums of bytes are exact
//!
//! The instructions multiply unsigned bytes by signed ones, so a row's bytes are shifted up by the
//! largest magnitude `L`. A sum starts at `-L` times the centroid's bytes, which cancels that. Sums
//! wrap around on the way, so only their final value has to fit.
//!
//! **With VNNI** `L` is 127, a sum has 32 bits, and `p·q` is at most `127² 2^16 < 2^31`. The whole
//! code is one segment.
//!
//! **Without it** sums have 16 bits, which saves a third of the multiplications. `L` is 90, so two
//! products, which the instruction adds with saturation, come to at most `2 · 180 · 90 < 2^15`. A
//! *segment* of 128 columns has two sums of 64 columns each: one takes the first two bytes of each
//! word, and one the last two. The scale is such that none of these sets of columns is longer than
//! 176. Rounding adds at most `√64 / 2 = 4`, and the errors of `f32` far less than 1. So by Cauchy
//! and Schwarz again, a sum ends at no more than `181² < 2^15`.

use bytemuck::Zeroable;

use crate::distance::canonical::CostMetric;
use crate::distance::tiles::median_of_a_few;
use crate::error::Result;
use crate::host::memory;
use crate::simd::copy::PacedPrefetch;
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// The widest rows for which the proofs hold.
pub(super) const MAX_CODED_COLUMNS: usize = 1 << 16;

/// The columns that are added up in 16 bits.
const SEGMENT_COLUMNS: usize = 128;
/// The greatest length, before rounding, of the codes that go into one 16-bit sum.
const MAX_SUM_LENGTH: f32 = 176.0;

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
/// `scale * p·q`, `remainder` and `norm`. Then comes a line for each word of the codes, and last
/// a line for each segment, with the values at which its sums start.
pub(super) const HEADER: usize = 4;

/// A row's part of each score, besides its code.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct RowTerms {
    pub(super) scale: f32,
    /// `|a|`.
    pub(super) remainder: f32,
    /// `|x| + |a|`.
    pub(super) norm: f32,
    pub(super) offset: f32,
    /// This times a centroid's norm is a generous guess at how far a score is from the cost.
    pub(super) score_error: f32,
}

/// What a first look at a vector finds.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    /// What a code of 1 stands for.
    scale: f32,
    /// The squared norm.
    square: f32,
}

/// Codes rows and centroids in the same way, around one centre.
pub(super) struct RowQuantizer {
    pub(super) set: InstructionSet,
    pub(super) metric: CostMetric,
    pub(super) precision: Precision,
    pub(super) dim: usize,
    /// `e` and `tiny` of the proof.
    pub(super) margins: (f32, f32),
    /// The largest magnitude of a byte.
    levels: u8,
    /// Whether bytes are added up in 16 bits.
    short_sums: bool,
    centre: Vec<Line>,
}

/// `e` and `tiny`.
pub(in crate::distance) fn margins(dim: usize) -> (f32, f32) {
    let dim = dim as f32;
    ((2.0 * dim + 160.0) * (f32::EPSILON / 2.0), (dim + 4.0) * f32::MIN_POSITIVE)
}

/// Runs `$body` with `$x` as each vector of `$values` less `$centre`, and `$i` as its number.
macro_rules! each_centred {
    ($simd:ident, $centre:expr, $values:expr, |$i:pat_param, $x:ident| $body:block) => {
        let (whole, tail) = $values.as_chunks::<LANES>();
        for (i, (values, centre)) in whole.iter().zip($centre).enumerate() {
            let $i = i;
            let $x = $simd.sub($simd.load(values), $simd.load(&centre.0));
            $body
        }
        if let Some(centre) = $centre.get(whole.len()) {
            let $i = whole.len();
            let $x = $simd.sub($simd.load_partial(tail), $simd.load(&centre.0));
            $body
        }
    };
}

impl RowQuantizer {
    pub(super) fn new(
        set: InstructionSet,
        metric: CostMetric,
        precision: Precision,
        centroids: &[f32],
        dim: usize,
    ) -> Result<Self> {
        assert!(precision.suits(set) && dim <= MAX_CODED_COLUMNS);
        let mut centre: Vec<Line> = memory::zeroed(dim.div_ceil(LANES), "a row")?;
        if metric == CostMetric::L2 {
            median_of_a_few(centroids, &mut bytemuck::cast_slice_mut(&mut centre)[..dim]);
        }
        let short_sums = precision == Precision::Int8 && !set.has_vnni();
        let levels = if short_sums { 90 } else { 127 };
        Ok(Self { set, metric, precision, dim, margins: margins(dim), levels, short_sums, centre })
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

    /// The words in each segment but the last.
    #[inline(always)]
    pub(super) fn segment_words(&self) -> usize {
        if self.short_sums { SEGMENT_COLUMNS / 4 } else { self.words() }
    }

    #[inline(always)]
    pub(super) fn panel_len(&self) -> usize {
        let segments = if self.short_sums { self.dim.div_ceil(SEGMENT_COLUMNS) } else { 1 };
        HEADER + self.words() + segments
    }

    /// Finds a vector's norm, and the finest scale at which no byte and no sum overflows.
    /// Here and in [`Self::row`], `ahead` takes a step for each line of the vector.
    #[inline(always)]
    pub(super) fn measure(&self, simd: impl Simd, values: &[f32], ahead: PacedPrefetch) -> Extent {
        let zero = simd.splat(0.0);
        let mut squares = zero;
        if self.precision == Precision::Float32 {
            each_centred!(simd, &self.centre, values, |i, x| {
                ahead.step(i);
                squares = simd.mul_add(x, x, squares);
            });
            return Extent { scale: 1.0, square: simd.sum(squares) };
        }
        // The floor keeps the scale and its inverse normal.
        let mut largest = simd.splat(1e-30);
        let mut longest = zero;
        let centres = self.centre.chunks(SEGMENT_COLUMNS / LANES);
        for (number, (segment, centre)) in values.chunks(SEGMENT_COLUMNS).zip(centres).enumerate() {
            let mut own = zero;
            each_centred!(simd, centre, segment, |i, x| {
                ahead.step(number * (SEGMENT_COLUMNS / LANES) + i);
                largest = simd.max(largest, simd.abs(x));
                own = simd.fma(x, x, own);
            });
            squares = simd.add(squares, own);
            longest = simd.max(longest, simd.sum_alternate_pairs(own));
        }
        let mut scales = simd.mul(largest, simd.splat(1.0 / f32::from(self.levels)));
        if self.short_sums {
            // `tiny` makes up for squares that underflow.
            let lengths = simd.sqrt(simd.add(longest, simd.splat(self.margins.1)));
            scales = simd.max(scales, simd.mul(lengths, simd.splat(1.0 / MAX_SUM_LENGTH)));
        }
        Extent { scale: -simd.least(simd.sub(zero, scales)), square: simd.sum(squares) }
    }

    /// Codes a row whose `extent` has been measured.
    #[inline(always)]
    pub(super) fn row(
        &self,
        simd: impl Simd,
        values: &[f32],
        extent: Extent,
        code: &mut [u32],
        ahead: PacedPrefetch,
    ) -> RowTerms {
        let (e, tiny) = self.margins;
        let Extent { scale, square } = extent;
        let remainder = self.code(simd, values, scale, self.levels, code, ahead);
        let norm = (square + tiny).sqrt() + remainder;
        let (offset, factor) = match self.metric {
            CostMetric::L2 => ((1.0 - e) * square - tiny, 2.0),
            CostMetric::InnerProduct => (0.0, 1.0),
        };
        let score_error = factor * (3.0 * remainder + 4.0 * e * norm);
        RowTerms { scale, remainder, norm, offset, score_error }
    }

    /// Writes the code, with `shift` added to each byte, and returns the norm of the remainder.
    #[inline(always)]
    fn code(
        &self,
        simd: impl Simd,
        values: &[f32],
        scale: f32,
        shift: u8,
        code: &mut [u32],
        ahead: PacedPrefetch,
    ) -> f32 {
        if self.precision == Precision::Float32 {
            let code = bytemuck::cast_slice_mut::<_, f32>(code).as_chunks_mut().0;
            each_centred!(simd, &self.centre, values, |i, x| {
                ahead.step(i);
                code[i] = simd.store(x);
            });
            return 0.0;
        }
        let inverse = simd.splat(1.0 / scale);
        // Adding this rounds to a whole number, and leaves it in the low bits.
        let rounder = simd.splat(12_582_912.0 + f32::from(shift));
        let code = bytemuck::cast_slice_mut::<_, u8>(code).as_chunks_mut().0;
        let mut remainders = simd.splat(0.0);
        each_centred!(simd, &self.centre, values, |i, x| {
            ahead.step(i);
            let shifted = simd.fma(x, inverse, rounder);
            let remainder = simd.fma(simd.sub(shifted, rounder), simd.splat(-scale), x);
            code[i] = simd.low_bytes(shifted);
            remainders = simd.fma(remainder, remainder, remainders);
        });
        (simd.sum(remainders) + self.margins.1).sqrt()
    }

    /// The bits at which a centroid's sums over a `segment` start, to cancel the rows' shift.
    #[inline(always)]
    fn start(&self, segment: &[u32]) -> u32 {
        let mut first = 0;
        let mut second = 0;
        for word in segment {
            let [a, b, c, d] = word.to_le_bytes();
            first += i32::from(a as i8) + i32::from(b as i8);
            second += i32::from(c as i8) + i32::from(d as i8);
        }
        let cancel = |total: i32| (-total * i32::from(self.levels)) as u32;
        match self.short_sums {
            true => cancel(first) & 0xffff | cancel(second) << 16,
            false => cancel(first + second),
        }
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
        let (headers, rest) = panel.split_at_mut(HEADER);
        let (words, starts) = rest.split_at_mut(quantizer.words());
        for (lane, &label) in labels.iter().enumerate() {
            let centroid = &centroids[label as usize * dim..][..dim];
            let Extent { scale, square } = quantizer.measure(simd, centroid, PacedPrefetch::none());
            let remainder = quantizer.code(simd, centroid, scale, 0, code, PacedPrefetch::none());
            let norm = (square + tiny).sqrt();
            let header = match quantizer.metric {
                CostMetric::L2 => [(1.0 - e) * square, -2.0 * scale, -2.0 * norm, -2.0 * remainder],
                CostMetric::InnerProduct => [0.0, -scale, -norm, -(remainder + e * norm)],
            };
            for (line, value) in headers.iter_mut().zip(header) {
                line.0[lane] = value;
            }
            for (line, &word) in words.iter_mut().zip(&*code) {
                line.0[lane] = f32::from_bits(word);
            }
            if quantizer.precision == Precision::Int8 {
                let segments = code.chunks(quantizer.segment_words());
                for (line, segment) in starts.iter_mut().zip(segments) {
                    line.0[lane] = f32::from_bits(quantizer.start(segment));
                }
            }
            largest = largest.max(norm);
        }
        largest
    }
}
