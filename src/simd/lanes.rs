//! Sixteen `f32` lanes on each instruction set, so that a kernel is written once.
//!
//! [`Simd`] lists the operations, and [`Portable`] does them with plain loops over arrays.

use bytemuck::{Pod, Zeroable};
use half::f16;

pub(crate) const LANES: usize = 16;

/// A vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub(crate) [f32; LANES]);

impl Line {
    pub(crate) const INFINITE: Self = Self([f32::INFINITY; LANES]);
}

/// A value of an implementing type proves that the processor has its instructions.
pub(crate) trait Simd: Copy {
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; LANES];
    fn abs(self, vector: Self::Vector) -> Self::Vector;
    fn sqrt(self, vector: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `then` where `a < b` and `otherwise` elsewhere, bit for bit.
    fn if_less(self, a_b: [Self::Vector; 2], then_otherwise: [Self::Vector; 2]) -> Self::Vector;
    /// Bit `i` says whether lane `i` is at most `limit`.
    fn at_most(self, vector: Self::Vector, limit: f32) -> u32;
    /// Adds the upper half to the lower until one lane is left.
    fn sum(self, vector: Self::Vector) -> f32;
    fn least(self, vector: Self::Vector) -> f32;
    fn load_i8(self, values: [i8; LANES]) -> Self::Vector;
    fn load_u8(self, values: [u8; LANES]) -> Self::Vector;
    fn load_bf16(self, values: [u16; LANES]) -> Self::Vector;
    fn load_f16(self, values: [u16; LANES]) -> Self::Vector;
    /// Rounds to the nearest, ties to even.
    fn store_f16(self, vector: Self::Vector) -> [u8; 2 * LANES];

    /// The first lane that is at most `limit`, or lane 0 if none is.
    #[inline(always)]
    fn first_at_most(self, vector: Self::Vector, limit: f32) -> u32 {
        self.at_most(vector, limit).trailing_zeros() % LANES as u32
    }

    /// The bits that are set in both.
    #[inline(always)]
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        integers(self, [a, b], |[a, b]| a & b)
    }

    /// The bits that are set in either.
    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        integers(self, [a, b], |[a, b]| a | b)
    }

    /// The low 16 bits of each lane of `low`, and above them those of `high`.
    #[inline(always)]
    fn pair_up(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        integers(self, [low, high], |[low, high]| low & 0xffff | high << 16)
    }

    /// Adds to each lane's `i32` the products of the two `i16` in `a` with the two in `b`.
    #[inline(always)]
    fn add_pair_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        integers(self, [sums, a, b], |[sum, a, b]| {
            sum.wrapping_add(i32::from(a as i16) * i32::from(b as i16))
                .wrapping_add((a >> 16) * (b >> 16))
        })
    }

    /// The lesser of each two lanes as `i32`.
    #[inline(always)]
    fn least_integers(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        integers(self, [a, b], |[a, b]| a.min(b))
    }

    /// The sum of each two lanes as `i32`, rounded to `f32`.
    #[inline(always)]
    fn integer_sum(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        integers(self, [a, b], |[a, b]| bytemuck::cast(a.wrapping_add(b) as f32))
    }

    /// Lanes 0, 1, 4, 5 and so on each get the sum of those lanes, and the others that of the
    /// others.
    #[inline(always)]
    fn sum_alternate_pairs(self, vector: Self::Vector) -> Self::Vector {
        let values = self.store(vector);
        let mut sums = [0.0; 2];
        for (i, value) in values.into_iter().enumerate() {
            sums[i / 2 % 2] += value;
        }
        self.load(&lanes(|i| sums[i / 2 % 2]))
    }

    /// The least lane of each vector.
    #[inline(always)]
    fn least_of_each(self, vectors: [Self::Vector; 8]) -> [f32; 8] {
        vectors.map(|vector| self.least(vector))
    }

    /// Lane `j` of vector `i` is lane `i` of line `j`.
    #[inline(always)]
    fn transpose(self, lines: &[Line; LANES]) -> [Self::Vector; LANES] {
        let mut vectors = [self.splat(0.0); LANES];
        for (i, vector) in vectors.iter_mut().enumerate() {
            *vector = self.load(&lanes(|j| lines[j].0[i]));
        }
        vectors
    }

    /// The low byte of each lane's bits.
    #[inline(always)]
    fn low_bytes(self, vector: Self::Vector) -> [u8; LANES] {
        self.store(vector).map(|lane| lane.to_bits() as u8)
    }

    /// Whether 24 vectors fit in registers with a few to spare.
    #[inline(always)]
    fn holds_wide_tiles(self) -> bool {
        false
    }

    /// `a * b + c`, rounded once or twice: whichever is faster.
    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.fma(a, b, c)
    }

    /// Fewer than [`LANES`] values, then zeros.
    #[inline(always)]
    fn load_partial(self, values: &[f32]) -> Self::Vector {
        let mut padded = [0.0; LANES];
        padded[..values.len()].copy_from_slice(values);
        self.load(&padded)
    }
}

/// Works on the lanes' bits.
#[inline(always)]
fn integers<S: Simd, const N: usize>(
    simd: S,
    vectors: [S::Vector; N],
    work: impl Fn([i32; N]) -> i32,
) -> S::Vector {
    let vectors = vectors.map(|vector| simd.store(vector));
    simd.load(&lanes(|i| bytemuck::cast(work(vectors.map(|vector| bytemuck::cast(vector[i]))))))
}

/// Plain Rust, which the compiler vectorises for the target's baseline.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> [f32; LANES] {
    let mut vector = [0.0; LANES];
    for (i, lane) in vector.iter_mut().enumerate() {
        *lane = value(i);
    }
    vector
}

impl Simd for Portable {
    type Vector = [f32; LANES];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        vector
    }

    #[inline(always)]
    fn load_i8(self, values: [i8; LANES]) -> Self::Vector {
        lanes(|i| values[i].into())
    }

    #[inline(always)]
    fn load_u8(self, values: [u8; LANES]) -> Self::Vector {
        lanes(|i| values[i].into())
    }

    #[inline(always)]
    fn load_bf16(self, values: [u16; LANES]) -> Self::Vector {
        lanes(|i| f32::from_bits(u32::from(values[i]) << 16))
    }

    #[inline(always)]
    fn load_f16(self, values: [u16; LANES]) -> Self::Vector {
        lanes(|i| f16::from_bits(values[i]).to_f32())
    }

    #[inline(always)]
    fn store_f16(self, vector: Self::Vector) -> [u8; 2 * LANES] {
        bytemuck::cast(vector.map(f16::from_f32))
    }

    #[inline(always)]
    fn abs(self, vector: Self::Vector) -> Self::Vector {
        lanes(|i| vector[i].abs())
    }

    #[inline(always)]
    fn sqrt(self, vector: Self::Vector) -> Self::Vector {
        lanes(|i| vector[i].sqrt())
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        lanes(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        lanes(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        lanes(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.if_less([a, b], [a, b])
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.if_less([a, b], [b, a])
    }

    #[inline(always)]
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        lanes(|i| a[i].mul_add(b[i], c[i]))
    }

    // The baseline of x86-64 has no fused form.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        lanes(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn if_less(self, [a, b]: [Self::Vector; 2], [x, y]: [Self::Vector; 2]) -> Self::Vector {
        lanes(|i| if a[i] < b[i] { x[i] } else { y[i] })
    }

    #[inline(always)]
    fn at_most(self, vector: Self::Vector, limit: f32) -> u32 {
        (0..LANES).fold(0, |bits, i| bits | u32::from(vector[i] <= limit) << i)
    }

    #[inline(always)]
    fn sum(self, mut vector: Self::Vector) -> f32 {
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                vector[i] += vector[i + half];
            }
        }
        vector[0]
    }

    #[inline(always)]
    fn least(self, vector: Self::Vector) -> f32 {
        vector.into_iter().fold(f32::INFINITY, f32::min)
    }
}
