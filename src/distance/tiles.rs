//! Finds each row's nearest centroid with matrix tiles that shortlist and never decide.
//!
//! A tile computes a `score` for each pair, and each row has an `offset`, such that
//!
//! ```text
//! score(row, centroid) + offset(row) <= canonical cost(row, centroid)
//! ```
//!
//! The centroid of least score gets its canonical cost. So does every other whose bound does not
//! exceed the best cost so far. The rest can neither win nor tie, so the label is that of the
//! plain canonical loop, whatever the tiles' rounding. Any other score that keeps this
//! inequality can stand in for the tiles.
//!
//! # Why the inequality holds
//!
//! Let `u = 2^-24`, `d` be the number of columns, and `e = (2.5 d + 40) u`.
//!
//! **L2.** `x` and `c` are the row and the centroid less a common centre, rounded, and
//! `N = |x|² + |c|²`. The score is `(1 - e)|c|² - 2 x·c` and the offset `(1 - e)|x|² - tiny`:
//! together `|x - c|² - e N - tiny`. As `|x - c|²` and each partial sum of a score are at most
//! `2 N`, the rounding errors are at most these multiples of `u N`:
//!
//! | Source | Multiple |
//! |---|---|
//! | Subtracting the centre | 4 |
//! | The canonical form: `d / 16 + 7` roundings | `d / 8 + 14` |
//! | The score, fused or not | `2 d + 1` |
//! | The squared norms, their scaling and `tiny` | `d / 16 + 8` |
//!
//! That is `2.19 d + 27`. Terms of higher order add under 7% while `d <= 2^20`; wider rows get no
//! shortlist. The margin belongs to the pair, so a huge centroid widens only its own, and the
//! centre is a median, which it does not move.
//!
//! **Inner product.** There is no centre, the score is `-e |x| |c| - x·c` and the offset `-tiny`.
//! The score and the canonical form together err by under `(1.1 d + 8) u |x| |c|`. Norms are taken
//! as `sqrt(|x|² + tiny)`, so underflow cannot shrink them.
//!
//! **Underflow** costs each of fewer than `8 d + 32` operations at most `2^-150`, far less than
//! `tiny = (d + 4) 2^-126`. **Overflow** is ruled out by [`value_limit`]. The test is
//! `score <= cost - offset`, and rounding its right side is monotonic, so cannot falsify it.

use bytemuck::{Pod, Zeroable};

use super::canonical::{CostMetric, cost, dot};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// Rows in a tile.
pub(crate) const TILE_ROWS: usize = 6;
/// The margins are proven up to this width.
pub(crate) const MAX_COLUMNS: usize = 1 << 20;

/// `e` and `tiny` of the proof, which `kernels/nearest.cu` relies on too.
pub(crate) fn tile_margins(dim: usize) -> (f32, f32) {
    let dim = dim as f32;
    ((2.5 * dim + 40.0) * (f32::EPSILON / 2.0), (dim + 4.0) * f32::MIN_POSITIVE)
}

/// The largest magnitude for which no cost, score or norm of `dim` columns can overflow.
pub(crate) fn value_limit(dim: usize) -> f32 {
    // A power of two `L` with `16 dim L² <= 2^126`.
    (1u64 << (61 - dim.next_power_of_two().ilog2().div_ceil(2))) as f32
}

/// For each lane, what is known of the centroids whose index is that lane modulo [`LANES`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LaneMinima {
    least: Line,
    second: Line,
    /// The bits of the number of the group that has the least score.
    group: Line,
}

const NOTHING_YET: LaneMinima =
    LaneMinima { least: Line::INFINITE, second: Line::INFINITE, group: Line([0.0; LANES]) };

/// A row's part of each score.
#[derive(Clone, Copy, Zeroable)]
struct ScoreTerms {
    /// For the inner product, a score starts at the centroid's bias times this.
    scale: f32,
    offset: f32,
}

/// One thread's working memory.
pub(crate) struct TileScratch {
    centred: Vec<f32>,
    terms: Vec<ScoreTerms>,
    minima: Vec<LaneMinima>,
}

impl TileScratch {
    /// Room for `rows` rows at a time.
    pub(crate) fn new(rows: usize, dim: usize) -> Result<Self> {
        let rows = rows.next_multiple_of(TILE_ROWS);
        Ok(Self {
            centred: memory::zeroed(rows * dim, "a block of rows")?,
            terms: memory::zeroed(rows, "a block of rows")?,
            minima: memory::zeroed(rows, "a block of rows")?,
        })
    }
}

/// Centroids, laid out for the tiles.
pub(crate) struct TileSearch<'a> {
    set: InstructionSet,
    metric: CostMetric,
    dim: usize,
    centroids: &'a [f32],
    centre: Vec<f32>,
    /// For each group, a line of biases and then a line of factors for each column.
    groups: Vec<Line>,
}

impl<'a> TileSearch<'a> {
    /// There must be a centroid and a column, and no value may pass [`value_limit`].
    pub(crate) fn new(
        set: InstructionSet,
        metric: CostMetric,
        centroids: &'a [f32],
        dim: usize,
    ) -> Result<Self> {
        let count = (centroids.len() / dim).div_ceil(LANES);
        let mut groups = memory::zeroed(count * (dim + 1), "packed centroids")?;
        let mut centre = memory::zeroed(dim, "a row")?;
        if metric == CostMetric::L2 {
            median_of_a_few(centroids, &mut centre);
        }
        let mut search = Self { set, metric, dim, centroids, centre, groups: Vec::new() };
        let per_task = (1 << 12) / dim + 1;
        parallel::fold(
            groups.chunks_mut(per_task * (dim + 1)).zip(centroids.chunks(per_task * LANES * dim)),
            || memory::zeroed(dim, "a row"),
            |centred, (groups, centroids)| {
                pack(set, &search, centroids, centred, groups);
                Ok(())
            },
        )?;
        search.groups = groups;
        Ok(search)
    }

    pub(crate) fn dim(&self) -> usize {
        self.dim
    }

    /// Gives each row its label, and its canonical distance or dot product with that centroid.
    pub(crate) fn find(
        &self,
        rows: &[f32],
        scratch: &mut TileScratch,
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        prepare(self.set, self, rows, scratch);
        let tiles = labels.len().div_ceil(TILE_ROWS);
        score(self.set, self, tiles, scratch);
        refine(self.set, self, rows, scratch, labels, distances);
    }

    /// Writes `row` less the centre to `centred`, and returns its squared norm.
    #[inline(always)]
    fn centre(&self, simd: impl Simd, row: &[f32], centred: &mut [f32]) -> f32 {
        for ((centred, value), centre) in centred.iter_mut().zip(row).zip(&self.centre) {
            *centred = value - centre;
        }
        dot(simd, centred, centred)
    }
}

/// Each column's median over some evenly spaced rows. It affects the speed alone.
pub(crate) fn median_of_a_few(rows: &[f32], medians: &mut [f32]) {
    let dim = medians.len();
    let step = (rows.len() / dim).div_ceil(31) * dim;
    let mut column = Vec::new();
    for (j, median) in medians.iter_mut().enumerate() {
        column.clear();
        column.extend(rows[j..].iter().step_by(step));
        let middle = column.len() / 2;
        *median = *column.select_nth_unstable_by(middle, f32::total_cmp).1;
    }
}

kernel! {
    fn pack(simd, search: &TileSearch, centroids: &[f32], centred: &mut [f32], groups: &mut [Line]) {
        let dim = search.dim;
        let (e, tiny) = tile_margins(search.dim);
        for (group, centroids) in groups.chunks_mut(dim + 1).zip(centroids.chunks(LANES * dim)) {
            // Lanes past the last centroid never make a shortlist.
            group[0] = Line::INFINITE;
            for (lane, centroid) in centroids.chunks(dim).enumerate() {
                let norm = search.centre(simd, centroid, centred);
                let (bias, factor) = match search.metric {
                    CostMetric::L2 => ((1.0 - e) * norm, -2.0),
                    CostMetric::InnerProduct => (-e * (norm + tiny).sqrt(), -1.0),
                };
                group[0].0[lane] = bias;
                for (line, value) in group[1..].iter_mut().zip(&*centred) {
                    line.0[lane] = factor * value;
                }
            }
        }
    }
}

kernel! {
    fn prepare(simd, search: &TileSearch, rows: &[f32], scratch: &mut TileScratch) {
        let dim = search.dim;
        let (e, tiny) = tile_margins(search.dim);
        for (i, row) in rows.chunks_exact(dim).enumerate() {
            let norm = search.centre(simd, row, &mut scratch.centred[i * dim..][..dim]);
            scratch.minima[i] = NOTHING_YET;
            scratch.terms[i] = match search.metric {
                CostMetric::L2 => ScoreTerms { scale: 1.0, offset: (1.0 - e) * norm - tiny },
                CostMetric::InnerProduct => ScoreTerms { scale: (norm + tiny).sqrt(), offset: -tiny },
            };
        }
    }
}

kernel! {
    /// Scores every centroid for the first `tiles` tiles of rows. The last tile may end in stale
    /// rows, whose results nobody reads.
    fn score(simd, search: &TileSearch, tiles: usize, scratch: &mut TileScratch) {
        let count = search.groups.len() / (search.dim + 1);
        let mut group = 0;
        while simd.holds_wide_tiles() && group + 4 <= count {
            panel::<_, 4>(simd, search, group, tiles, scratch);
            group += 4;
        }
        for group in group..count {
            panel::<_, 1>(simd, search, group, tiles, scratch);
        }
    }
}

/// Runs `GROUPS` groups of centroids, which stay in cache, past all the rows.
#[inline(always)]
fn panel<S: Simd, const GROUPS: usize>(
    simd: S,
    search: &TileSearch,
    first: usize,
    tiles: usize,
    scratch: &mut TileScratch,
) {
    let dim = search.dim;
    let groups = &search.groups[first * (dim + 1)..][..GROUPS * (dim + 1)];
    for tile in 0..tiles {
        let rows = &scratch.centred[tile * TILE_ROWS * dim..][..TILE_ROWS * dim];
        let terms = &scratch.terms.as_chunks::<TILE_ROWS>().0[tile];
        let mut scores = [[simd.splat(0.0); GROUPS]; TILE_ROWS];
        for g in 0..GROUPS {
            let bias = simd.load(&groups[g * (dim + 1)].0);
            scores.iter_mut().for_each(|scores| scores[g] = bias);
        }
        if search.metric == CostMetric::InnerProduct {
            for (scores, terms) in scores.iter_mut().zip(terms) {
                for score in scores {
                    *score = simd.mul(*score, simd.splat(terms.scale));
                }
            }
        }
        for j in 0..dim {
            let mut factors = [simd.splat(0.0); GROUPS];
            for (g, factors) in factors.iter_mut().enumerate() {
                // SAFETY: `groups` has `GROUPS` groups of `dim + 1` lines, and `j < dim`.
                *factors = simd.load(&unsafe { groups.get_unchecked(g * (dim + 1) + 1 + j) }.0);
            }
            for (i, scores) in scores.iter_mut().enumerate() {
                // SAFETY: `rows` has `TILE_ROWS` rows of `dim` values, and `j < dim`.
                let value = simd.splat(*unsafe { rows.get_unchecked(i * dim + j) });
                for g in 0..GROUPS {
                    scores[g] = simd.mul_add(value, factors[g], scores[g]);
                }
            }
        }
        let lists = &mut scratch.minima.as_chunks_mut::<TILE_ROWS>().0[tile];
        // Spelled out, because a loop that is left rolled would push the scores out of registers.
        let [a, b, c, d, e, f] = scores;
        lists[0].record(simd, first, a);
        lists[1].record(simd, first, b);
        lists[2].record(simd, first, c);
        lists[3].record(simd, first, d);
        lists[4].record(simd, first, e);
        lists[5].record(simd, first, f);
    }
}

impl LaneMinima {
    /// Takes in the scores of consecutive groups.
    #[inline(always)]
    fn record<S: Simd, const N: usize>(&mut self, simd: S, first: usize, scores: [S::Vector; N]) {
        let mut least = simd.load(&self.least.0);
        let mut second = simd.load(&self.second.0);
        let mut group = simd.load(&self.group.0);
        for (g, &score) in scores.iter().enumerate() {
            let number = simd.splat(f32::from_bits((first + g) as u32));
            group = simd.if_less([score, least], [number, group]);
            second = simd.min(second, simd.max(least, score));
            least = simd.min(least, score);
        }
        self.least.0 = simd.store(least);
        self.second.0 = simd.store(second);
        self.group.0 = simd.store(group);
    }

    #[inline(always)]
    fn best_label(&self, lane: usize) -> usize {
        self.group.0[lane].to_bits() as usize * LANES + lane
    }
}

kernel! {
    fn refine(
        simd,
        search: &TileSearch,
        rows: &[f32],
        scratch: &TileScratch,
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        let TileSearch { metric, dim, centroids, .. } = *search;
        let k = centroids.len() / dim;
        for (i, row) in rows.chunks_exact(dim).enumerate() {
            let list = &scratch.minima[i];
            let offset = scratch.terms[i].offset;
            let least = simd.load(&list.least.0);
            let likeliest = simd.at_most(least, simd.least(least)).trailing_zeros() as usize;
            // The bounds on the lane and the label matter only if a row has become NaN since its
            // check, which must not end in a panic.
            let first = list.best_label(likeliest % LANES).min(k - 1);
            let mut best = (cost(simd, metric, row, &centroids[first * dim..][..dim]), first);
            let mut lanes = simd.at_most(least, best.0 - offset);
            while lanes != 0 {
                let lane = lanes.trailing_zeros() as usize;
                lanes &= lanes - 1;
                // A lane names only its best centroid: if another is close too, all of it is tried.
                let ambiguous = list.second.0[lane] <= best.0 - offset;
                let mut label = if ambiguous { lane } else { list.best_label(lane) };
                let step = if ambiguous { LANES } else { k };
                while label < k {
                    if label != first {
                        let cost = cost(simd, metric, row, &centroids[label * dim..][..dim]);
                        if (cost, label) < best {
                            best = (cost, label);
                        }
                    }
                    label += step;
                }
            }
            distances[i] = metric.orient(best.0);
            labels[i] = best.1 as u32;
        }
    }
}
