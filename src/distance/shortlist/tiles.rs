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
use crate::simd::copy::{CACHE_LINE, prefetch_front};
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
    let without_bounds = !search.rules.has_bounds();
    let mut scorer = TileScorer {
        without_bounds,
        lines_per_row: search.is_few.then_some(count),
        simd,
        products,
        rows,
        codes,
        stride,
        segment_words: search.quantizer.segment_words(),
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
                scorer.record(panel, tile, &first);
                scorer.record(pair[1], tile, &second);
            }
        }
        let list = &mut lists[group * list_len..];
        let len = usize::from(lens[group]);
        list[len..len + TILE].fill(padding_row);
        let listed = list[..len.next_multiple_of(TILE)].as_chunks::<TILE>().0;
        // The scores of a half that is all padding stay stale.
        let mut scores = [simd.splat(0.0); TILE];
        for tile in listed.iter().chain(if group < paired { &[] } else { dense }) {
            if simd.holds_wide_tiles() {
                [scores] = scorer.score([panel], tile);
            } else {
                for (scores, half) in scores.as_chunks_mut().0.iter_mut().zip(tile.as_chunks().0) {
                    if half[0] != padding_row {
                        [*scores] = scorer.score::<1, 4>([panel], half);
                    }
                }
            }
            scorer.record(panel, tile, &scores);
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
    words: &'a [Line],
    /// For each segment.
    starts: &'a [Line],
}

impl<'a> Panel<'a> {
    #[inline(always)]
    fn new(search: &'a ShortlistSearch, group: usize, round: usize) -> Self {
        let number = group * search.groups.panels_each + round;
        let len = search.quantizer.panel_len();
        let lines = &search.panels[number * len..][..len];
        let (header, rest) = lines.split_first_chunk().expect("a panel has a header");
        let (words, starts) = rest.split_at(search.quantizer.words());
        Self { group, norm: search.norms[number], header, words, starts }
    }
}

/// A tile holds numbers of `rows`, each of which has `stride` words in `codes`: a panel's or more.
struct TileScorer<'a, S, P> {
    simd: S,
    products: P,
    rows: &'a mut [RowState],
    codes: &'a [u32],
    stride: usize,
    segment_words: usize,
    kept: &'a mut [Line],
    /// The first free one in `kept`.
    slot: usize,
    /// Whether rows are likely to find much better centroids than they start with.
    without_bounds: bool,
    /// If all scores are kept, how many lines of `kept` each row has.
    lines_per_row: Option<usize>,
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
        let simd = self.simd;
        // SAFETY: a tile holds numbers of `rows`.
        let terms = |i: usize| unsafe { &self.rows.get_unchecked(usize::from(tile[i])).terms };
        let mut codes = [self.codes.as_ptr(); ROWS];
        for i in 0..ROWS {
            codes[i] = codes[i].wrapping_add(usize::from(tile[i]) * self.stride);
        }
        let mut scores = self.multiply(panels, codes, 0);
        for segment in 1..if P::SEGMENTED { panels[0].starts.len() } else { 1 } {
            let more = self.multiply(panels, codes, segment);
            for p in 0..PANELS {
                for i in 0..ROWS {
                    scores[p][i] = simd.add(scores[p][i], more[p][i]);
                }
            }
        }
        for (p, scores) in scores.iter_mut().enumerate() {
            let [bias, scale, per_remainder, per_norm] = panels[p].header;
            for (i, score) in scores.iter_mut().enumerate() {
                let product = simd.mul(*score, simd.load(&scale.0));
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

    /// The products of `codes`, which point into `self.codes`, with the panels over one segment.
    #[inline(always)]
    fn multiply<const PANELS: usize, const ROWS: usize>(
        &self,
        panels: [Panel; PANELS],
        codes: [*const u32; ROWS],
        segment: usize,
    ) -> [[S::Vector; ROWS]; PANELS] {
        let Self { simd, products, segment_words, .. } = *self;
        let mut sums = [[products.start(&panels[0].starts[segment]); ROWS]; PANELS];
        for p in 1..PANELS {
            sums[p] = [products.start(&panels[p].starts[segment]); ROWS];
        }
        let first = segment * segment_words;
        let end = panels[0].words.len().min(first + segment_words);
        // With more than two words at a time, the sums no longer stay in registers.
        for pair in first / 2..end / 2 {
            self.add_word(&mut sums, panels, codes, 2 * pair);
            self.add_word(&mut sums, panels, codes, 2 * pair + 1);
        }
        let mut found = [[simd.splat(0.0); ROWS]; PANELS];
        for p in 0..PANELS {
            for i in 0..ROWS {
                found[p][i] = products.finish(sums[p][i]);
            }
        }
        found
    }

    /// Adds the products of word `j`, which is one of a panel's.
    #[inline(always)]
    fn add_word<const PANELS: usize, const ROWS: usize>(
        &self,
        sums: &mut [[P::Sums; ROWS]; PANELS],
        panels: [Panel; PANELS],
        codes: [*const u32; ROWS],
        j: usize,
    ) {
        for i in 0..ROWS {
            // SAFETY: a row's code has at least as many words as a panel.
            let row = unsafe { *codes[i].add(j) };
            for p in 0..PANELS {
                // SAFETY: all panels have the same length.
                let centroids = unsafe { panels[p].words.get_unchecked(j) };
                sums[p][i] = self.products.step(sums[p][i], centroids, row);
            }
        }
    }

    /// Gives each row its least score, and keeps the scores that may hold its winner.
    #[inline(always)]
    fn record(&mut self, panel: Panel, tile: &[u16; TILE], scores: &[S::Vector; TILE]) {
        prefetch_front(&mut self.next, self.lines_per_tile * CACHE_LINE);
        let group = panel.group % CentroidGroups::MAX_COUNT;
        if let Some(lines) = self.lines_per_row {
            for i in 0..TILE {
                self.kept[usize::from(tile[i]) * lines + group].0 = self.simd.store(scores[i]);
            }
            return;
        }
        let least = self.simd.least_of_each(*scores);
        let mut wanted = 0u32;
        for i in 0..TILE {
            // SAFETY: a tile holds numbers of `rows`.
            let row = unsafe { self.rows.get_unchecked_mut(usize::from(tile[i])) };
            row.least[group / LANES].0[group % LANES] = least[i];
            wanted |= u32::from(least[i] <= row.keep_limit) << i;
        }
        while wanted != 0 {
            let i = wanted.trailing_zeros() as usize % TILE;
            wanted &= wanted - 1;
            let row = &mut self.rows[usize::from(tile[i])];
            if let Some(line) = self.kept.get_mut(self.slot) {
                line.0 = self.simd.store(scores[i]);
                row.slots[group] = self.slot as u16;
                self.slot += 1;
            }
            if self.without_bounds {
                let keep_limit = least[i] + row.terms.score_error * panel.norm;
                row.keep_limit =
                    if keep_limit < row.keep_limit { keep_limit } else { row.keep_limit };
            }
        }
    }
}
