//! Rules out pairs of a row and a query whose canonical cost is over that query's limit, with
//! products of 16-bit codes. It only shortlists: the caller scores the pairs that are left.
//!
//! # Why no pair is lost
//!
//! Scores, offsets and their margins `e` and `tiny` are those of [`super::tiles`], with an upper
//! bound in place of the product `x·c`. For `n = sqrt(|x|² + tiny)`, the code of `x` is `x A / n`,
//! rounded. With `d <= 2^20` columns its length is under `1.02 A`, so its values fit 16 bits and
//! the product `P` of two codes is exact in 32. Rounding moves a code by at most `√d / 2`, so
//!
//! ```text
//! x·c <= n m (P / A² + √d / 31000)
//! ```
//!
//! where `m` is that `n` of `c`. The bound uses `√d / 16384`. What that adds is over
//! `480 √d 2^-24 n m`, which covers the few roundings in `f32` here, and the `d / 16 + 7` of a
//! canonical inner product.

use bytemuck::cast;

use super::canonical::{CostMetric, dot};
use super::tiles::{TILE_ROWS, median_of_a_few, tile_margins, value_limit};
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// `A` of the proof.
const CODE_LENGTH: f32 = 32000.0;
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// A line holds two codes in each lane.
const COLUMNS_PER_LINE: usize = 2 * LANES;

/// What stands for a vector, besides its codes.
#[derive(Clone, Copy, bytemuck::Zeroable)]
struct VectorTerms {
    /// What a code of 1 stands for.
    unit: f32,
    /// Its share of every cost. NaN, which rules nothing out, if the proof does not cover it.
    offset: f32,
}

/// [`LANES`] queries, one in each lane.
struct QueryGroup {
    /// Their units, times the factor of the product in a cost.
    factors: Line,
    offsets: Line,
    codes: Vec<Line>,
}

/// One thread's working memory.
pub(crate) struct PairScratch {
    /// Zero past the last column.
    centred: Vec<f32>,
    /// `[tile][line][row]`.
    codes: Vec<[Line; TILE_ROWS]>,
    terms: Vec<[VectorTerms; TILE_ROWS]>,
}

impl PairScratch {
    /// For `rows` rows at a time.
    pub(crate) fn new(rows: usize, dim: usize) -> Result<Self> {
        let tiles = rows.div_ceil(TILE_ROWS);
        let lines = dim.div_ceil(COLUMNS_PER_LINE);
        Ok(Self {
            centred: memory::zeroed(lines * COLUMNS_PER_LINE, "a row")?,
            codes: memory::zeroed(tiles * lines, "a block of rows")?,
            terms: memory::zeroed(tiles, "a block of rows")?,
        })
    }
}

/// Queries, laid out for the tiles. They and the rows may hold any values.
pub(crate) struct PairShortlist {
    set: InstructionSet,
    metric: CostMetric,
    centre: Vec<f32>,
    groups: Vec<QueryGroup>,
}

impl PairShortlist {
    /// There must be a query, and from 1 to [`super::MAX_COLUMNS`] columns.
    pub(crate) fn new(
        set: InstructionSet,
        metric: CostMetric,
        queries: &[f32],
        dim: usize,
    ) -> Result<Self> {
        let mut centre = memory::zeroed(dim, "a row")?;
        let mut factor = -1.0;
        if metric == CostMetric::L2 {
            median_of_a_few(queries, &mut centre);
            factor = -2.0;
        }
        let mut shortlist = Self { set, metric, centre, groups: Vec::new() };
        let mut scratch = PairScratch::new(1, dim)?;
        for queries in queries.chunks(LANES * dim) {
            let codes = memory::zeroed(scratch.codes.len() * LANES, "packed queries")?;
            let mut group =
                QueryGroup { factors: Line([0.0; LANES]), offsets: Line([0.0; LANES]), codes };
            for (lane, query) in queries.chunks(dim).enumerate() {
                encode(set, &shortlist, query, &mut scratch);
                let VectorTerms { unit, offset } = scratch.terms[0][0];
                group.factors.0[lane] = factor * unit;
                group.offsets.0[lane] = offset;
                let pairs = scratch.codes.iter().flat_map(|rows| rows[0].0);
                group.codes.iter_mut().zip(pairs).for_each(|(line, pair)| line.0[lane] = pair);
            }
            shortlist.groups.push(group);
        }
        Ok(shortlist)
    }

    /// Sets `pairs` to each `[row, query]` whose cost may be at most that query's entry in
    /// `limits`.
    pub(crate) fn shortlist(
        &self,
        rows: &[f32],
        limits: &[f32],
        scratch: &mut PairScratch,
        pairs: &mut Vec<[u32; 2]>,
    ) {
        pairs.clear();
        encode(self.set, self, rows, scratch);
        find_pairs(self.set, self, rows.len() / self.centre.len(), limits, scratch, pairs);
    }
}

kernel! {
    fn encode(simd, shortlist: &PairShortlist, rows: &[f32], scratch: &mut PairScratch) {
        let dim = shortlist.centre.len();
        let rounder = simd.splat(ROUNDER);
        let (e, tiny) = tile_margins(dim);
        let largest = dim as f32 * value_limit(dim).powi(2);
        for (i, row) in rows.chunks_exact(dim).enumerate() {
            let columns = scratch.centred.iter_mut().zip(row).zip(&shortlist.centre);
            for ((centred, value), centre) in columns {
                *centred = value - centre;
            }
            let square = dot(simd, &scratch.centred, &scratch.centred);
            let length = (square + tiny).sqrt();
            let share = (1.0 - e) * square;
            let share = if shortlist.metric == CostMetric::L2 { share } else { 0.0 };
            let offset = if square <= largest { share - tiny } else { f32::NAN };
            let unit = length / CODE_LENGTH;
            scratch.terms[i / TILE_ROWS][i % TILE_ROWS] = VectorTerms { unit, offset };

            let scale = simd.splat(CODE_LENGTH / length);
            let lines = scratch.centred.as_chunks::<LANES>().0.as_chunks::<2>().0;
            let tile = &mut scratch.codes[i / TILE_ROWS * lines.len()..];
            for (codes, [low, high]) in tile.iter_mut().zip(lines) {
                let low = simd.mul_add(simd.load(low), scale, rounder);
                let high = simd.mul_add(simd.load(high), scale, rounder);
                codes[i % TILE_ROWS].0 = simd.store(simd.pair_up(low, high));
            }
        }
    }
}

kernel! {
    /// The last tile may end in stale rows, and the last group in empty lanes.
    fn find_pairs(
        simd,
        shortlist: &PairShortlist,
        rows: usize,
        limits: &[f32],
        scratch: &PairScratch,
        pairs: &mut Vec<[u32; 2]>,
    ) {
        let dim = shortlist.centre.len();
        let one = simd.splat(1.0);
        let zero = simd.splat(0.0);
        let slack = simd.splat(cast(((dim as f32).sqrt() / 16384.0 * CODE_LENGTH.powi(2)) as i32));
        let groups = shortlist.groups.iter().zip(limits.chunks(LANES));
        for (number, (group, limits)) in groups.enumerate() {
            let used = (1 << limits.len()) - 1;
            let limits = match limits.first_chunk() {
                Some(limits) => simd.load(limits),
                None => simd.load_partial(limits),
            };
            let tiles = scratch.codes.chunks(dim.div_ceil(COLUMNS_PER_LINE)).zip(&scratch.terms);
            for (first, (tile, terms)) in (0..rows).step_by(TILE_ROWS).zip(tiles) {
                let products = products(simd, tile, &group.codes);
                let factors = simd.load(&group.factors.0);
                let offsets = simd.load(&group.offsets.0);
                for ((row, terms), product) in (first..rows).zip(terms).zip(&products) {
                    let product = simd.integer_sum(simd.load(&product.0), slack);
                    let product = simd.mul(product, simd.splat(terms.unit));
                    let score = simd.mul_add(product, factors, offsets);
                    let most = simd.sub(limits, simd.splat(terms.offset));
                    let ruled_out = simd.if_less([most, score], [one, zero]);
                    let mut lanes = used & simd.at_most(ruled_out, 0.0);
                    while lanes != 0 {
                        pairs.push([row as u32, (number * LANES) as u32 + lanes.trailing_zeros()]);
                        lanes &= lanes - 1;
                    }
                }
            }
        }
    }
}

/// The bits of each row's products with a group, as `i32`.
#[inline(always)]
fn products<S: Simd>(simd: S, tile: &[[Line; TILE_ROWS]], group: &[Line]) -> [Line; TILE_ROWS] {
    let mut sums = [simd.splat(0.0); TILE_ROWS];
    for (rows, group) in tile.iter().zip(group.as_chunks::<LANES>().0) {
        for (j, queries) in group.iter().enumerate() {
            let queries = simd.load(&queries.0);
            for (sum, row) in sums.iter_mut().zip(rows) {
                *sum = simd.add_pair_products(*sum, simd.splat(row.0[j]), queries);
            }
        }
    }
    let mut lines = [Line([0.0; LANES]); TILE_ROWS];
    for (line, sum) in lines.iter_mut().zip(sums) {
        line.0 = simd.store(sum);
    }
    lines
}
