//! The squared distances between the codes of a tile of rows and those of some panels.
//!
//! A panel's bytes are shifted by `LEVELS`, since the instructions multiply unsigned bytes by signed
//! ones. For a row's code `p` and a panel's code `q`, the product is then `P = p·q + LEVELS Σp`, and
//!
//! ```text
//! |p - q|² = |q|² + (|p|² + 2 LEVELS Σp) - 2 P
//! ```
//!
//! All of it is in `i32`. Only the result is rounded to `f32`, which keeps its sign.

use bytemuck::cast;

use super::grid::{CodeSums, LEVELS, TILE};
#[cfg(target_arch = "x86_64")]
use crate::simd::x86::{Avx2, Avx512};
use crate::simd::{InstructionSet, LANES, Line, Portable};

/// The codes of [`TILE`] rows.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub(super) words: &'a [u32],
    pub(super) sums: &'a [CodeSums; TILE],
}

/// Fills `out[panel][row]`. A panel is a line of `i32` that take the place of `|q|²`, and then a
/// line for each word of the codes.
pub(super) fn distances(
    set: InstructionSet,
    tile: Tile,
    panels: &[Line],
    out: &mut [[Line; TILE]],
) {
    #[cfg(target_arch = "x86_64")]
    macro_rules! with {
        ($simd:ident: $type:ty, $vnni:literal, $rows:literal, $features:literal) => {{
            #[target_feature(enable = $features)]
            fn run(simd: $type, tile: Tile, panels: &[Line], out: &mut [[Line; TILE]]) {
                multiply::<$rows>(x86::Bytes::<_, $vnni>(simd), tile, panels, out);
            }
            // SAFETY: `simd` proves that the processor has these features.
            unsafe { run($simd, tile, panels, out) }
        }};
    }
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512(simd) => match simd.has_vnni() {
            true => with!(simd: Avx512, true, 8, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"),
            false => with!(simd: Avx512, false, 8, "avx512f,avx512bw,avx512dq,avx512vl"),
        },
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2(simd) => match simd.has_vnni() {
            true => with!(simd: Avx2, true, 4, "avx2,avxvnni"),
            false => with!(simd: Avx2, false, 4, "avx2"),
        },
        InstructionSet::Portable => multiply::<1>(Portable, tile, panels, out),
    }
}

/// The sums of `ROWS` rows stay in registers while a panel streams past.
#[inline(always)]
fn multiply<const ROWS: usize>(
    products: impl ByteProducts,
    tile: Tile,
    panels: &[Line],
    out: &mut [[Line; TILE]],
) {
    let words = tile.words.len() / TILE;
    let pairs = words / 2;
    for (panel, out) in panels.chunks_exact(1 + words).zip(out) {
        let lines = &panel[1..].as_chunks::<2>().0[..pairs];
        for first in (0..TILE).step_by(ROWS) {
            let mut codes = [&[][..]; ROWS];
            for (i, code) in codes.iter_mut().enumerate() {
                *code = &tile.words[(first + i) * words..].as_chunks::<2>().0[..pairs];
            }
            let mut sums = [products.zero(); ROWS];
            for (j, lines) in lines.iter().enumerate() {
                for (sum, code) in sums.iter_mut().zip(codes) {
                    // SAFETY: `lines` and each code have `pairs` items.
                    *sum = products.add(*sum, lines, *unsafe { code.get_unchecked(j) });
                }
            }
            for (row, sum) in (first..).zip(sums) {
                let CodeSums { squares, values } = tile.sums[row];
                out[row] = products.distances(sum, &panel[0], squares + 2 * LEVELS * values);
            }
        }
    }
}

/// A value of an implementing type proves that the processor has its instructions.
trait ByteProducts: Copy {
    type Sums: Copy;

    fn zero(self) -> Self::Sums;
    /// Adds the products of two words of a row with those words of a panel.
    fn add(self, sums: Self::Sums, panel: &[Line; 2], row: [u32; 2]) -> Self::Sums;
    /// `panel_terms + row_term - 2 sums`.
    fn distances(self, sums: Self::Sums, panel_terms: &Line, row_term: i32) -> Line;
}

impl ByteProducts for Portable {
    type Sums = [i32; LANES];

    #[inline(always)]
    fn zero(self) -> Self::Sums {
        [0; LANES]
    }

    #[inline(always)]
    fn add(self, mut sums: Self::Sums, panel: &[Line; 2], row: [u32; 2]) -> Self::Sums {
        // In lanes of 16 bits, which the compiler can vectorise for any processor.
        let mut halves = [0i16; 2 * LANES];
        for (line, word) in panel.iter().zip(row) {
            let row: [i16; 2 * LANES] = cast([word; LANES]);
            let line: [i16; 2 * LANES] = cast(*line);
            for ((half, ours), theirs) in halves.iter_mut().zip(row).zip(line) {
                *half += (ours << 8 >> 8) * (theirs & 0xff) + (ours >> 8) * (theirs >> 8);
            }
        }
        for (sum, both) in sums.iter_mut().zip(cast::<_, [i32; LANES]>(halves)) {
            *sum += (both << 16 >> 16) + (both >> 16);
        }
        sums
    }

    #[inline(always)]
    fn distances(self, sums: Self::Sums, panel_terms: &Line, row_term: i32) -> Line {
        let terms: [i32; LANES] = cast(*panel_terms);
        Line(std::array::from_fn(|lane| (terms[lane] + row_term - 2 * sums[lane]) as f32))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{ByteProducts, Line, cast};
    use crate::simd::x86::{Avx2, Avx512, intrinsics};

    /// `VNNI` is true only if `S` has it.
    #[derive(Clone, Copy)]
    pub(super) struct Bytes<S, const VNNI: bool>(pub(super) S);

    impl<const VNNI: bool> ByteProducts for Bytes<Avx512, VNNI> {
        type Sums = __m512i;

        intrinsics! {
            fn zero() -> __m512i { _mm512_setzero_si512() }
            fn add(sums: __m512i, panel: &[Line; 2], row: [u32; 2]) -> __m512i {
                let [a, b]: [__m512i; 2] = cast(*panel);
                let x = _mm512_set1_epi32(row[0] as i32);
                let y = _mm512_set1_epi32(row[1] as i32);
                if VNNI {
                    return _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums, a, x), b, y);
                }
                let pairs = _mm512_add_epi16(_mm512_maddubs_epi16(a, x), _mm512_maddubs_epi16(b, y));
                _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            }
            fn distances(sums: __m512i, panel_terms: &Line, row_term: i32) -> Line {
                let terms = _mm512_add_epi32(cast(*panel_terms), _mm512_set1_epi32(row_term));
                cast(_mm512_cvtepi32_ps(_mm512_sub_epi32(terms, _mm512_add_epi32(sums, sums))))
            }
        }
    }

    impl<const VNNI: bool> ByteProducts for Bytes<Avx2, VNNI> {
        type Sums = [__m256i; 2];

        intrinsics! {
            fn zero() -> [__m256i; 2] { [_mm256_setzero_si256(); 2] }
            fn add(sums: [__m256i; 2], panel: &[Line; 2], row: [u32; 2]) -> [__m256i; 2] {
                let mut sums = sums;
                let [a, b]: [[__m256i; 2]; 2] = cast(*panel);
                let x = _mm256_set1_epi32(row[0] as i32);
                let y = _mm256_set1_epi32(row[1] as i32);
                for ((sums, a), b) in sums.iter_mut().zip(a).zip(b) {
                    *sums = if VNNI {
                        _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32(*sums, a, x), b, y)
                    } else {
                        let pairs = _mm256_add_epi16(_mm256_maddubs_epi16(a, x), _mm256_maddubs_epi16(b, y));
                        _mm256_add_epi32(*sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
                    };
                }
                sums
            }
            fn distances(sums: [__m256i; 2], panel_terms: &Line, row_term: i32) -> Line {
                let mut halves = [_mm256_setzero_ps(); 2];
                let panel_terms: [__m256i; 2] = cast(*panel_terms);
                for ((half, sums), terms) in halves.iter_mut().zip(sums).zip(panel_terms) {
                    let terms = _mm256_add_epi32(terms, _mm256_set1_epi32(row_term));
                    *half = _mm256_cvtepi32_ps(_mm256_sub_epi32(terms, _mm256_add_epi32(sums, sums)));
                }
                cast(halves)
            }
        }
    }
}
