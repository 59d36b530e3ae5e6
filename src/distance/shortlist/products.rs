//! Multiplies a word of a row's code by that word of a panel's centroids.
//!
//! This is the innermost step of `tiles`, once for floats and once for each way to multiply bytes.

use crate::simd::{Line, Simd};

/// A value of an implementing type proves that the processor has its instructions.
pub(super) trait CodeProducts<S: Simd>: Copy {
    type Sums: Copy;
    /// Whether a code may have more than one segment.
    const SEGMENTED: bool;

    fn start(self, values: &Line) -> Self::Sums;
    fn step(self, sums: Self::Sums, centroids: &Line, row: u32) -> Self::Sums;
    fn finish(self, sums: Self::Sums) -> S::Vector;
}

#[derive(Clone, Copy)]
pub(super) struct Float32Products<S>(pub(super) S);

impl<S: Simd> CodeProducts<S> for Float32Products<S> {
    type Sums = S::Vector;
    const SEGMENTED: bool = false;

    #[inline(always)]
    fn start(self, _: &Line) -> S::Vector {
        self.0.splat(0.0)
    }

    #[inline(always)]
    fn step(self, sums: S::Vector, centroids: &Line, row: u32) -> S::Vector {
        let Self(simd) = self;
        simd.mul_add(simd.load(&centroids.0), simd.splat(f32::from_bits(row)), sums)
    }

    #[inline(always)]
    fn finish(self, sums: S::Vector) -> S::Vector {
        sums
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::Int8Products;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{CodeProducts, Line};
    use crate::simd::x86::{Avx2, Avx512, intrinsics};

    /// The row's bytes are unsigned and the centroids' signed. `VNNI` is true only if `S` has it.
    /// Without it, each lane holds two sums of 16 bits.
    #[derive(Clone, Copy)]
    pub(in super::super) struct Int8Products<S, const VNNI: bool>(pub(in super::super) S);

    impl<const VNNI: bool> CodeProducts<Avx512> for Int8Products<Avx512, VNNI> {
        type Sums = __m512i;
        const SEGMENTED: bool = !VNNI;

        #[inline(always)]
        fn start(self, values: &Line) -> __m512i {
            bytemuck::cast(*values)
        }

        intrinsics! {
            fn step(sums: __m512i, centroids: &Line, row: u32) -> __m512i {
                let centroids: __m512i = bytemuck::cast(*centroids);
                let row = _mm512_set1_epi32(row as i32);
                match VNNI {
                    true => _mm512_dpbusd_epi32(sums, row, centroids),
                    false => _mm512_add_epi16(sums, _mm512_maddubs_epi16(row, centroids)),
                }
            }
            fn finish(sums: __m512i) -> __m512 {
                let sums = if VNNI { sums } else { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) };
                _mm512_cvtepi32_ps(sums)
            }
        }
    }

    impl<const VNNI: bool> CodeProducts<Avx2> for Int8Products<Avx2, VNNI> {
        type Sums = [__m256i; 2];
        const SEGMENTED: bool = !VNNI;

        #[inline(always)]
        fn start(self, values: &Line) -> [__m256i; 2] {
            bytemuck::cast(*values)
        }

        intrinsics! {
            fn step(sums: [__m256i; 2], centroids: &Line, row: u32) -> [__m256i; 2] {
                let mut sums = sums;
                let centroids: [__m256i; 2] = bytemuck::cast(*centroids);
                let row = _mm256_set1_epi32(row as i32);
                for (sums, centroids) in sums.iter_mut().zip(centroids) {
                    *sums = match VNNI {
                        true => _mm256_dpbusd_avx_epi32(*sums, row, centroids),
                        false => _mm256_add_epi16(*sums, _mm256_maddubs_epi16(row, centroids)),
                    };
                }
                sums
            }
            fn finish(sums: [__m256i; 2]) -> [__m256; 2] {
                let [mut low, mut high] = sums;
                if !VNNI {
                    low = _mm256_madd_epi16(low, _mm256_set1_epi16(1));
                    high = _mm256_madd_epi16(high, _mm256_set1_epi16(1));
                }
                [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
            }
        }
    }
}
