//! Scores a panel for [`TILE`] rows at a time, which may lie anywhere in the block.
//!
//! The sums of a tile stay in registers while the codes stream past. Each row then gets its least
//! score in the panel, and all 16 scores are kept only if one of them may win.

use super::centroids::ShortlistSearch;
use super::codes::{HEADER, Precision};
use super::groups::CentroidGroups;
#[cfg(target_arch = "x86_64")]
use super::products::Int8Products;
use super::products::{CodeProducts, Float32Products};
use super::scratch::{RowState, ShortlistScratch, TILE};
use crate::simd::copy::{CACHE_LINE, prefetch};
#[cfg(target_arch = "x86_64")]
use crate::simd::x86::{Avx2, Avx512};
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// Scores panel `round` of each group for the rows that need it. Returns the number of such pairs.
pub(super) fn score(
    search: &ShortlistSearch,
    round: usize,
    scratch: &mut ShortlistScratch,
    next: &[u8],
) -> usize {
    #[cfg(target_arch = "x86_64")]
    macro_rules! bytes {
        ($simd:ident: $type:ty, $vnni:literal, $features:literal) => {{
            #[target_feature(enable = $features)]
            fn run(
                simd: $type,
                search: &ShortlistSearch,
                round: usize,
                scratch: &mut ShortlistScratch,
                next: &[u8],
            ) -> usize {
                panels(simd, Int8Products::<_, $vnni>(simd), search, round, scratch, next)
            }
            // SAFETY: `simd` proves that the processor has these features.
            unsafe { run($simd, search, round, scratch, next) }
        }};
    }
    match (search.quantizer.precision, search.quantizer.set) {
        #[cfg(target_arch = "x86_64")]
        (Precision::Int8, InstructionSet::Avx512(simd)) => match simd.has_vnni() {
            true => bytes!(simd: Avx512, true, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"),
            false => bytes!(simd: Avx512, false, "avx512f,avx512bw,avx512dq,avx512vl"),
        },
        #[cfg(target_arch = "x86_64")]
        (Precision::Int8, InstructionSet::Avx2(simd)) => match simd.has_vnni() {
            true => bytes!(simd: Avx2, true, "avx2,fma,avxvnni"),
            false => bytes!(simd: Avx2, false, "avx2,fma"),
        },
        (Precision::Int8, InstructionSet::Portable) => unreachable!("bytes do not suit it"),
        (Precision::Float32, set) => floats(set, search, round, scratch, next),
    }
}

kernel! {
    fn floats(
        simd,
        search: &ShortlistSearch,
        round: usize,
        scratch: &mut ShortlistScratch,
        next: &[u8],
    ) -> usize {
        panels(simd, Float32Products(simd), search, round, scratch, next)
    }
}

#[inline(always)]
fn panels<S: Simd>(
    simd: S,
    products: impl CodeProducts<S>,
    search: &ShortlistSearch,
    round: usize,
    scratch: &mut ShortlistScratch,
    next: &[u8],
) -> usize {
    let padding_row = scratch.padding_row();
    let list_len = scratch.rows.len() + TILE;
    let stride = search.quantizer.stride();
    let ShortlistScratch { rows, codes, dense, lists, lens, kept, .. } = scratch;
    assert!(codes.len() == rows.len() * stride && search.quantizer.words() <= stride);
    let count = (search.norms.len() - round).div_ceil(search.groups.panels_each);
    let scored =
        count * dense.len() + lens[..count].iter().map(|&len| usize::from(len)).sum::<usize>();
    let lines_per_tile = (next.len() / CACHE_LINE * TILE).div_ceil(scored.max(1));
    let without_bounds = search.drifts.is_none();
    let mut scorer = TileScorer {
        without_bounds,
        simd,
        products,
        rows,
        codes,
        stride,
        kept,
        slot: 1,
        next,
        lines_per_tile,
    };
    let dense = dense.as_chunks::<TILE>().0;
    let paired = if simd.holds_wide_tiles() { count / 2 * 2 } else { 0 };
    for group in 0..count {
        let panel = Panel::new(search, group, round);
        if group < paired && group % 2 == 0 {
            let pair = [panel, Panel::new(search, group + 1, round)];
            for tile in dense {
                let [first, second] = scorer.score(pair, tile);
                scorer.record(panel, tile, first);
                scorer.record(pair[1], tile, second);
            }
        }
        let list = &mut lists[group * list_len..];
        let len = usize::from(lens[group]);
        list[len..len + TILE].fill(padding_row);
        let listed = list[..len.next_multiple_of(TILE)].as_chunks::<TILE>().0;
        for tile in listed.iter().chain(if group < paired { &[] } else { dense }) {
            let mut scores = [simd.splat(0.0); TILE];
            if simd.holds_wide_tiles() {
                [scores] = scorer.score([panel], tile);
            } else {
                for (scores, half) in scores.as_chunks_mut().0.iter_mut().zip(tile.as_chunks().0) {
                    [*scores] = scorer.score::<1, 4>([panel], half);
                }
            }
            scorer.record(panel, tile, scores);
        }
    }
    scored
}

#[derive(Clone, Copy)]
struct Panel<'a> {
    group: usize,
    /// The largest among its centroids.
    norm: f32,
    header: &'a [Line; HEADER],
    words: &'a [[Line; 2]],
}

impl<'a> Panel<'a> {
    #[inline(always)]
    fn new(search: &'a ShortlistSearch, group: usize, round: usize) -> Self {
        let number = group * search.groups.panels_each + round;
        let len = search.quantizer.panel_len();
        let lines = &search.panels[number * len..][..len];
        let (header, words) = lines.split_first_chunk().expect("a panel has a header");
        Self { group, norm: search.norms[number], header, words: words.as_chunks().0 }
    }
}

/// A tile holds numbers of `rows`, each of which has `stride` words in `codes`: a panel's or more.
struct TileScorer<'a, S, P> {
    simd: S,
    products: P,
    rows: &'a mut [RowState],
    codes: &'a [u32],
    stride: usize,
    kept: &'a mut [Line],
    /// The first free one in `kept`, which has at least [`TILE`] from there on.
    slot: usize,
    /// Whether rows are likely to find much better centroids than they start with.
    without_bounds: bool,
    /// What is still to be fetched, and the cache lines of it that fall to one tile.
    next: &'a [u8],
    lines_per_tile: usize,
}

impl<S: Simd, P: CodeProducts<S>> TileScorer<'_, S, P> {
    #[inline(always)]
    fn score<const PANELS: usize, const ROWS: usize>(
        &self,
        panels: [Panel; PANELS],
        tile: &[u16; ROWS],
    ) -> [[S::Vector; ROWS]; PANELS] {
        let Self { simd, products, .. } = *self;
        // SAFETY: a tile holds numbers of `rows`.
        let terms = |i: usize| unsafe { &self.rows.get_unchecked(usize::from(tile[i])).terms };
        let mut sums = [[products.start(0); PANELS]; ROWS];
        let mut codes = [self.codes.as_ptr(); ROWS];
        for i in 0..ROWS {
            sums[i] = [products.start(terms(i).start); PANELS];
            codes[i] = codes[i].wrapping_add(usize::from(tile[i]) * self.stride);
        }
        for j in 0..panels[0].words.len() {
            for i in 0..ROWS {
                // SAFETY: a row's code has at least as many words as a panel.
                let row = unsafe { [*codes[i].add(2 * j), *codes[i].add(2 * j + 1)] };
                for (sums, panel) in sums[i].iter_mut().zip(&panels) {
                    // SAFETY: all panels have the same length.
                    *sums = products.step(*sums, unsafe { panel.words.get_unchecked(j) }, row);
                }
            }
        }
        let mut scores = [[simd.splat(0.0); ROWS]; PANELS];
        for (p, scores) in scores.iter_mut().enumerate() {
            let [bias, scale, per_remainder, per_norm] = panels[p].header;
            for (i, score) in scores.iter_mut().enumerate() {
                let product = simd.mul(products.finish(sums[i][p]), simd.load(&scale.0));
                *score = simd.mul_add(
                    simd.splat(terms(i).norm),
                    simd.load(&per_norm.0),
                    simd.load(&bias.0),
                );
                *score = simd.mul_add(
                    simd.splat(terms(i).remainder),
                    simd.load(&per_remainder.0),
                    *score,
                );
                *score = simd.mul_add(simd.splat(terms(i).scale), product, *score);
            }
        }
        scores
    }

    /// Gives each row its least score, and keeps the scores that may hold its winner.
    #[inline(always)]
    fn record(&mut self, panel: Panel, tile: &[u16; TILE], scores: [S::Vector; TILE]) {
        let group = panel.group % CentroidGroups::MAX_COUNT;
        let least = self.simd.least_of_each(scores);
        // Once the slots run out, the next is overwritten again and again, and nobody is sent
        // there.
        let has_room = self.slot + 2 * TILE <= self.kept.len();
        for i in 0..TILE {
            // SAFETY: a tile holds numbers of `rows`.
            let row = unsafe { self.rows.get_unchecked_mut(usize::from(tile[i])) };
            // SAFETY: `slot` grows by at most `TILE` here, and only if that leaves `TILE` more.
            unsafe { self.kept.get_unchecked_mut(self.slot) }.0 = self.simd.store(scores[i]);
            // Without a branch, which could not be predicted.
            let keep = usize::from(has_room & (least[i] <= row.keep_limit));
            row.slots[group] = (self.slot * keep) as u16;
            self.slot += keep;
            row.least[group / LANES].0[group % LANES] = least[i];
        }
        if self.without_bounds {
            for (&i, least) in tile.iter().zip(least) {
                let row = &mut self.rows[usize::from(i)];
                let keep_limit = least + row.terms.score_error * panel.norm;
                row.keep_limit =
                    if keep_limit < row.keep_limit { keep_limit } else { row.keep_limit };
            }
        }
        let (now, later) =
            self.next.split_at(self.next.len().min(self.lines_per_tile * CACHE_LINE));
        now.iter().step_by(CACHE_LINE).for_each(|byte| prefetch(byte));
        self.next = later;
    }
}
