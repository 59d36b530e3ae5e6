//! Multiplies two words of a row's code by those words of a panel's centroids.
//!
//! This is the innermost step of `tiles`, once for floats and once for each way to multiply bytes.

use crate::simd::{Line, Simd};

/// A value of an implementing type proves that the processor has its instructions.
pub(super) trait CodeProducts<S: Simd>: Copy {
    type Sums: Copy;

    fn start(self, value: i32) -> Self::Sums;
    fn step(self, sums: Self::Sums, centroids: &[Line; 2], row: [u32; 2]) -> Self::Sums;
    fn finish(self, sums: Self::Sums) -> S::Vector;
}

#[derive(Clone, Copy)]
pub(super) struct Float32Products<S>(pub(super) S);

impl<S: Simd> CodeProducts<S> for Float32Products<S> {
    type Sums = S::Vector;

    #[inline(always)]
    fn start(self, _: i32) -> S::Vector {
        self.0.splat(0.0)
    }

    #[inline(always)]
    fn step(self, sums: S::Vector, centroids: &[Line; 2], row: [u32; 2]) -> S::Vector {
        let Self(simd) = self;
        let sums =
            simd.mul_add(simd.load(&centroids[0].0), simd.splat(f32::from_bits(row[0])), sums);
        simd.mul_add(simd.load(&centroids[1].0), simd.splat(f32::from_bits(row[1])), sums)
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

    /// The centroids' bytes are unsigned and the row's signed. `VNNI` is true only if `S` has it.
    #[derive(Clone, Copy)]
    pub(in super::super) struct Int8Products<S, const VNNI: bool>(pub(in super::super) S);

    impl<const VNNI: bool> CodeProducts<Avx512> for Int8Products<Avx512, VNNI> {
        type Sums = __m512i;

        intrinsics! {
            fn start(value: i32) -> __m512i { _mm512_set1_epi32(value) }
            fn step(sums: __m512i, centroids: &[Line; 2], row: [u32; 2]) -> __m512i {
                let [a, b]: [__m512i; 2] = bytemuck::cast(*centroids);
                let x = _mm512_set1_epi32(row[0] as i32);
                let y = _mm512_set1_epi32(row[1] as i32);
                if VNNI {
                    return _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums, a, x), b, y);
                }
                let pairs = _mm512_add_epi16(_mm512_maddubs_epi16(a, x), _mm512_maddubs_epi16(b, y));
                _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            }
            fn finish(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
        }
    }

    impl<const VNNI: bool> CodeProducts<Avx2> for Int8Products<Avx2, VNNI> {
        type Sums = [__m256i; 2];

        intrinsics! {
            fn start(value: i32) -> [__m256i; 2] { [_mm256_set1_epi32(value); 2] }
            fn step(sums: [__m256i; 2], centroids: &[Line; 2], row: [u32; 2]) -> [__m256i; 2] {
                let mut sums = sums;
                let [a, b] = bytemuck::cast::<_, [[__m256i; 2]; 2]>(*centroids);
                let x = _mm256_set1_epi32(row[0] as i32);
                let y = _mm256_set1_epi32(row[1] as i32);
                for (half, sums) in sums.iter_mut().enumerate() {
                    let a = a[half];
                    let b = b[half];
                    *sums = if VNNI {
                        _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32(*sums, a, x), b, y)
                    } else {
                        let pairs = _mm256_add_epi16(_mm256_maddubs_epi16(a, x), _mm256_maddubs_epi16(b, y));
                        _mm256_add_epi32(*sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
                    };
                }
                sums
            }
            fn finish(sums: [__m256i; 2]) -> [__m256; 2] {
                [_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])]
            }
        }
    }
}
