//! [`Simd`] for AVX-512, where a vector is one register, and for AVX2, where it is two.
//!
//! Only `detect` makes an [`Avx512`] or an [`Avx2`], so holding one makes the intrinsics sound.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{LANES, Simd};

/// Defines methods whose bodies call the intrinsics that `self` vouches for.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:tt: $type:ty),*) -> $result:ty $body:block)+) => {
        $(#[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only if the processor has the instructions. The only ones that
            // touch memory are masked loads, whose masks end where the slice does.
            unsafe { $body }
        })+
    };
}

pub(crate) use intrinsics;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512 {
    vnni: bool,
}

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let vnni = is_x86_feature_detected!("avx512vnni");
        Avx2::detect().and(found.then_some(Self { vnni }))
    }

    /// Whether the processor also has AVX-512 VNNI.
    pub(crate) fn has_vnni(self) -> bool {
        self.vnni
    }

    pub(super) fn without_vnni(self) -> Self {
        Self { vnni: false }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;

    #[inline(always)]
    fn holds_wide_tiles(self) -> bool {
        true
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        bytemuck::cast(*values)
    }

    #[inline(always)]
    fn store(self, vector: __m512) -> [f32; LANES] {
        bytemuck::cast(vector)
    }

    #[inline(always)]
    fn sum_alternate_pairs(self, vector: __m512) -> __m512 {
        cast(Avx2 { vnni: false }.sum_alternate_pairs(cast(vector)))
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_i8(values: [i8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytemuck::cast(values)))
        }
        fn load_u8(values: [u8; LANES]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(cast(values))) }
        fn load_bf16(values: [u16; LANES]) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bytemuck::cast(values))))
        }
        fn load_f16(values: [u16; LANES]) -> __m512 { _mm512_cvtph_ps(bytemuck::cast(values)) }
        fn store_f16(vector: __m512) -> [u8; 2 * LANES] {
            bytemuck::cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        fn abs(vector: __m512) -> __m512 { _mm512_abs_ps(vector) }
        fn sqrt(vector: __m512) -> __m512 { _mm512_sqrt_ps(vector) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn if_less([a, b]: [__m512; 2], [then, otherwise]: [__m512; 2]) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn at_most(vector: __m512, limit: f32) -> u32 {
            _mm512_cmp_ps_mask::<_CMP_LE_OQ>(vector, _mm512_set1_ps(limit)).into()
        }
        fn sum(vector: __m512) -> f32 {
            Avx2 { vnni: false }.sum([_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector)])
        }
        fn least(vector: __m512) -> f32 {
            Avx2 { vnni: false }.least([_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector)])
        }
        fn least_of_each(vectors: [__m512; 8]) -> [f32; 8] {
            // Each step halves the lanes that a vector has, and packs two vectors into one.
            let mut twos = [vectors[0]; 4];
            for (i, two) in twos.iter_mut().enumerate() {
                let a = vectors[2 * i];
                let b = vectors[2 * i + 1];
                *two = _mm512_min_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            }
            let [a, b, c, d] = twos;
            let low = _mm512_min_ps(_mm512_shuffle_ps::<0x44>(a, b), _mm512_shuffle_ps::<0xee>(a, b));
            let high = _mm512_min_ps(_mm512_shuffle_ps::<0x44>(c, d), _mm512_shuffle_ps::<0xee>(c, d));
            let all = _mm512_min_ps(
                _mm512_shuffle_f32x4::<0x44>(low, high),
                _mm512_shuffle_f32x4::<0xee>(low, high),
            );
            bytemuck::cast(_mm256_min_ps(
                _mm512_castps512_ps256(_mm512_shuffle_f32x4::<0x08>(all, all)),
                _mm512_castps512_ps256(_mm512_shuffle_f32x4::<0x0d>(all, all)),
            ))
        }
        fn and(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn or(a: __m512, b: __m512) -> __m512 { _mm512_or_ps(a, b) }
        fn pair_up(low: __m512, high: __m512) -> __m512 {
            cast(_mm512_mask_blend_epi16(0xaaaa_aaaa, cast(low), _mm512_slli_epi32::<16>(cast(high))))
        }
        fn add_pair_products(sums: __m512, a: __m512, b: __m512) -> __m512 {
            cast(_mm512_add_epi32(cast(sums), _mm512_madd_epi16(cast(a), cast(b))))
        }
        fn least_integers(a: __m512, b: __m512) -> __m512 { cast(_mm512_min_epi32(cast(a), cast(b))) }
        fn integer_sum(a: __m512, b: __m512) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_add_epi32(cast(a), cast(b)))
        }
        fn low_bytes(vector: __m512) -> [u8; LANES] {
            bytemuck::cast(_mm512_cvtepi32_epi8(_mm512_castps_si512(vector)))
        }
        fn load_partial(values: &[f32]) -> __m512 {
            _mm512_maskz_loadu_ps((1 << (values.len() % LANES)) - 1, values.as_ptr())
        }
    }
}

/// AVX2, with the FMA, F16C and bit counting that always come with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2 {
    vnni: bool,
}

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("popcnt");
        found.then_some(Self { vnni: is_x86_feature_detected!("avxvnni") })
    }

    /// Whether the processor also has AVX-VNNI.
    pub(crate) fn has_vnni(self) -> bool {
        self.vnni
    }

    pub(super) fn without_vnni(self) -> Self {
        Self { vnni: false }
    }
}

type Pair = [__m256; 2];
type Integers = [__m256i; 2];

impl Simd for Avx2 {
    type Vector = Pair;

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Pair {
        bytemuck::cast(*values)
    }

    #[inline(always)]
    fn store(self, vector: Pair) -> [f32; LANES] {
        bytemuck::cast(vector)
    }

    intrinsics! {
        fn splat(value: f32) -> Pair { [_mm256_set1_ps(value); 2] }
        fn load_i8(values: [i8; LANES]) -> Pair {
            let [low, high]: [i64; 2] = bytemuck::cast(values);
            [
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(low))),
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(high))),
            ]
        }
        fn load_u8(values: [u8; LANES]) -> Pair {
            let [low, high]: [i64; 2] = cast(values);
            [
                _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(low))),
                _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(high))),
            ]
        }
        fn load_bf16(values: [u16; LANES]) -> Pair {
            let [low, high]: [__m128i; 2] = bytemuck::cast(values);
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low))),
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high))),
            ]
        }
        fn load_f16(values: [u16; LANES]) -> Pair {
            let [low, high]: [__m128i; 2] = bytemuck::cast(values);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
        fn store_f16(vector: Pair) -> [u8; 2 * LANES] {
            bytemuck::cast([
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector[0]),
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector[1]),
            ])
        }
        fn abs(vector: Pair) -> Pair {
            let sign = _mm256_set1_ps(-0.0);
            [_mm256_andnot_ps(sign, vector[0]), _mm256_andnot_ps(sign, vector[1])]
        }
        fn sqrt(vector: Pair) -> Pair { [_mm256_sqrt_ps(vector[0]), _mm256_sqrt_ps(vector[1])] }
        fn add(a: Pair, b: Pair) -> Pair { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
        fn sub(a: Pair, b: Pair) -> Pair { [_mm256_sub_ps(a[0], b[0]), _mm256_sub_ps(a[1], b[1])] }
        fn mul(a: Pair, b: Pair) -> Pair { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
        fn min(a: Pair, b: Pair) -> Pair { [_mm256_min_ps(a[0], b[0]), _mm256_min_ps(a[1], b[1])] }
        fn max(a: Pair, b: Pair) -> Pair { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
        fn fma(a: Pair, b: Pair, c: Pair) -> Pair {
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
        }
        fn if_less([a, b]: [Pair; 2], [then, otherwise]: [Pair; 2]) -> Pair {
            [
                _mm256_blendv_ps(otherwise[0], then[0], _mm256_cmp_ps::<_CMP_LT_OQ>(a[0], b[0])),
                _mm256_blendv_ps(otherwise[1], then[1], _mm256_cmp_ps::<_CMP_LT_OQ>(a[1], b[1])),
            ]
        }
        fn at_most(vector: Pair, limit: f32) -> u32 {
            let limit = _mm256_set1_ps(limit);
            let low = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(vector[0], limit));
            let high = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(vector[1], limit));
            (low | high << 8) as u32
        }
        fn sum(vector: Pair) -> f32 {
            let eight = _mm256_add_ps(vector[0], vector[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn least(vector: Pair) -> f32 {
            let eight = _mm256_min_ps(vector[0], vector[1]);
            let four = _mm_min_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_min_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_min_ss(two, _mm_movehdup_ps(two)))
        }
        fn sum_alternate_pairs(vector: Pair) -> Pair {
            let eight = _mm256_add_ps(vector[0], vector[1]);
            let four = _mm256_add_ps(eight, _mm256_permute2f128_ps::<1>(eight, eight));
            [_mm256_add_ps(four, _mm256_permute_ps::<0xb1>(four)); 2]
        }
        fn least_of_each(vectors: [Pair; 8]) -> [f32; 8] {
            let mut twos = [vectors[0][0]; 4];
            for (i, two) in twos.iter_mut().enumerate() {
                let a = vectors[2 * i];
                let b = vectors[2 * i + 1];
                let a = _mm256_min_ps(a[0], a[1]);
                let b = _mm256_min_ps(b[0], b[1]);
                *two = _mm256_min_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            }
            let [a, b, c, d] = twos;
            let low = _mm256_min_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xee>(a, b));
            let high = _mm256_min_ps(_mm256_shuffle_ps::<0x44>(c, d), _mm256_shuffle_ps::<0xee>(c, d));
            bytemuck::cast(_mm256_min_ps(
                _mm256_permute2f128_ps::<0x20>(low, high),
                _mm256_permute2f128_ps::<0x31>(low, high),
            ))
        }
        fn and(a: Pair, b: Pair) -> Pair { [_mm256_and_ps(a[0], b[0]), _mm256_and_ps(a[1], b[1])] }
        fn or(a: Pair, b: Pair) -> Pair { [_mm256_or_ps(a[0], b[0]), _mm256_or_ps(a[1], b[1])] }
        fn pair_up(low: Pair, high: Pair) -> Pair {
            let [[a, b], [c, d]]: [Integers; 2] = cast([low, high]);
            let c = _mm256_slli_epi32::<16>(c);
            let d = _mm256_slli_epi32::<16>(d);
            cast([_mm256_blend_epi16::<0xaa>(a, c), _mm256_blend_epi16::<0xaa>(b, d)])
        }
        fn add_pair_products(sums: Pair, a: Pair, b: Pair) -> Pair {
            let [sums, a, b]: [Integers; 3] = cast([sums, a, b]);
            cast([
                _mm256_add_epi32(sums[0], _mm256_madd_epi16(a[0], b[0])),
                _mm256_add_epi32(sums[1], _mm256_madd_epi16(a[1], b[1])),
            ])
        }
        fn least_integers(a: Pair, b: Pair) -> Pair {
            let [a, b]: [Integers; 2] = cast([a, b]);
            cast([_mm256_min_epi32(a[0], b[0]), _mm256_min_epi32(a[1], b[1])])
        }
        fn integer_sum(a: Pair, b: Pair) -> Pair {
            let [a, b]: [Integers; 2] = cast([a, b]);
            [
                _mm256_cvtepi32_ps(_mm256_add_epi32(a[0], b[0])),
                _mm256_cvtepi32_ps(_mm256_add_epi32(a[1], b[1])),
            ]
        }
        fn low_bytes(vector: Pair) -> [u8; LANES] {
            let mask = _mm256_set1_epi32(0xff);
            let low = _mm256_and_si256(_mm256_castps_si256(vector[0]), mask);
            let high = _mm256_and_si256(_mm256_castps_si256(vector[1]), mask);
            let halves = _mm256_packus_epi32(low, high);
            let bytes = _mm256_packus_epi16(halves, halves);
            let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
            bytemuck::cast(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, order)))
        }
        fn load_partial(values: &[f32]) -> Pair {
            let start = values.as_ptr();
            let len = _mm256_set1_epi32(values.len() as i32);
            let low = _mm256_cmpgt_epi32(len, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let high = _mm256_cmpgt_epi32(len, _mm256_setr_epi32(8, 9, 10, 11, 12, 13, 14, 15));
            [_mm256_maskload_ps(start, low), _mm256_maskload_ps(start.wrapping_add(8), high)]
        }
    }
}
