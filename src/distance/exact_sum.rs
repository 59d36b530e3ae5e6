//! Exact sums in fixed point.
//!
//! A sum is *defined* as the real sum of its terms, rounded once to `f64`, ties to even. It is held
//! as `i64` limbs, each with enough headroom that no carry is needed until the end. Adding limbs is
//! associative and reversible, so the order of terms, threads and ranks cannot matter, and neither
//! can the choice of [`FixedPoint`].

use serde::{Deserialize, Serialize};

use crate::simd::copy::{CACHE_LINE, prefetch};
use crate::simd::{LANES, kernel};

/// The binary places that some `f32` values occupy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BitRange {
    /// The bits of the largest magnitude. Those of a NaN are larger than any number's.
    pub(crate) largest: u32,
    /// Every value is a multiple of two to this power.
    pub(crate) low: i32,
}

impl BitRange {
    pub(crate) const EMPTY: Self = Self { largest: 0, low: 128 };
    pub(crate) const ONE: Self = Self { largest: 1f32.to_bits(), low: 0 };

    pub(crate) fn join(self, other: Self) -> Self {
        Self { largest: self.largest.max(other.largest), low: self.low.min(other.low) }
    }

    /// Whether every value is a number whose magnitude is at most `limit`.
    pub(crate) fn is_within(self, limit: f32) -> bool {
        self.largest <= limit.to_bits()
    }

    /// Every magnitude is under two to this power.
    fn high(self) -> i32 {
        (self.largest >> 23) as i32 - 126
    }
}

kernel! {
    /// The bit range of each value times `weight`, rounded to `f32`.
    pub(crate) fn bit_range(_, values: &[f32], weight: f32) -> BitRange {
        let BitRange { mut largest, mut low } = BitRange::EMPTY;
        for value in values {
            let bits = (value * weight).to_bits() & 0x7fff_ffff;
            let significand = (bits | 1 << 23) as i32;
            // The conversion to `f32` finds the lowest set bit's place, in a form that vectorises.
            let place = ((significand & significand.wrapping_neg()) as f32).to_bits() >> 23;
            let lowest = ((bits >> 23).max(1) + place) as i32 - 127 - 150;
            largest = largest.max(bits);
            low = low.min(if bits == 0 { BitRange::EMPTY.low } else { lowest });
        }
        BitRange { largest, low }
    }
}

/// The format of a sum. Limb `i` counts units of `2^(low + i * bits)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FixedPoint {
    pub(crate) low: i32,
    pub(crate) bits: i32,
    pub(crate) limbs: usize,
    /// Whether there is one limb, and any sum's fits in an `i32`.
    pub(crate) fits_i32: bool,
}

impl FixedPoint {
    /// For sums of at most `terms` values from `bit_range`.
    pub(crate) fn new(bit_range: BitRange, terms: usize) -> Self {
        let format = Self::between(bit_range.low, bit_range.high(), terms);
        if format.limbs == 1 {
            return format;
        }
        // With the top limb full, most values have no bits for any other.
        Self { low: bit_range.high() - format.limbs as i32 * format.bits, ..format }
    }

    /// For sums of at most `terms` exact products of a value from `bit_range` and any `f32`.
    pub(crate) fn for_products(bit_range: BitRange, terms: usize) -> Self {
        Self::between(bit_range.low - 149, bit_range.high() + 128, terms)
    }

    fn between(low: i32, high: i32, terms: usize) -> Self {
        // A term puts at most `2^bits` in a limb, and `move_units` needs that to be under `2^51`.
        let bits = (terms.leading_zeros() as i32 - 1).clamp(1, 50);
        let places = (high - low).max(1);
        let fits_i32 = places + (usize::BITS - terms.leading_zeros()) as i32 <= 31;
        Self { low, bits, limbs: (places as usize).div_ceil(bits as usize), fits_i32 }
    }

    /// Adding this to a value rounds it to the limb's unit and leaves the count in the low bits.
    #[inline(always)]
    fn rounder(self, limb: usize) -> f64 {
        1.5 * power_of_two(self.low + limb as i32 * self.bits + 52)
    }

    /// Adds one term to the limbs of one sum.
    #[inline]
    pub(crate) fn add(self, mut term: f64, sum: &mut [i64]) {
        let exponent = (term.to_bits() >> 52 & 0x7ff) as i32 - 1023;
        let top = ((exponent - self.low).max(0) / self.bits) as usize;
        for limb in (0..self.limbs.min(top + 1)).rev() {
            move_units(&mut term, self.rounder(limb), &mut sum[limb]);
            if term == 0.0 {
                break;
            }
        }
    }

    /// [`Self::add`] for each of many costs times weights, in a format [`Self::for_products`].
    ///
    /// A few are first added as floats, while that is exact. The format has room for their sum,
    /// since no cost is over `2^124`.
    #[inline]
    pub(crate) fn add_costs(self, terms: impl Iterator<Item = f64>, sum: &mut [i64]) {
        let mut held = 0.0;
        for (i, term) in terms.enumerate() {
            let both = held + term;
            if i % 8 != 0 && both - held == term && both - term == held {
                held = both;
            } else {
                self.add(std::mem::replace(&mut held, term), sum);
            }
        }
        self.add(held, sum);
    }

    /// The sum whose limb `i` is `limbs[i * stride]`.
    #[inline]
    pub(crate) fn round(self, limbs: &[i64], stride: usize) -> f64 {
        let (leading, exponent) = match self.limbs {
            1 => return limbs[0] as f64 * power_of_two(self.low),
            2 => {
                let sum = (i128::from(limbs[stride]) << self.bits) + i128::from(limbs[0]);
                // Below `2^105` both parts are exact, so adding them rounds once. Converting an
                // `i128` is a slow call.
                let high = sum >> 52;
                let low = sum as i64 & ((1 << 52) - 1);
                if high.unsigned_abs() < 1 << 53 {
                    return (high as i64 as f64 * power_of_two(52) + low as f64)
                        * power_of_two(self.low);
                }
                (sum, self.low)
            }
            _ => self.leading_bits(limbs, stride),
        };
        leading as f64 * power_of_two(exponent)
    }

    /// An integer and an exponent that round to the same `f64` as the whole sum.
    fn leading_bits(self, limbs: &[i64], stride: usize) -> (i128, i32) {
        // From the top down until there are ample bits: what lower limbs can still add is then a
        // carry into the last 64, and a fraction.
        let mut leading = 0i128;
        let mut rest = self.limbs;
        while rest > 0 && leading.unsigned_abs() < 1 << (125 - self.bits) {
            rest -= 1;
            leading = (leading << self.bits) + i128::from(limbs[rest * stride]);
        }
        let mut carry = 0i128;
        let mut fraction = false;
        for limb in 0..rest {
            carry += i128::from(limbs[limb * stride]);
            fraction |= carry & ((1 << self.bits) - 1) != 0;
            carry >>= self.bits;
        }
        // The fraction is never negative, and a set last bit stands for it.
        ((leading + carry) | i128::from(fraction), self.low + rest as i32 * self.bits)
    }
}

#[inline(always)]
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Moves the nearest whole number of a limb's units from `term` to `limb`. Nothing is lost.
#[inline(always)]
fn move_units(term: &mut f64, rounder: f64, limb: &mut i64) {
    let shifted = *term + rounder;
    *limb = limb.wrapping_add(shifted.to_bits().wrapping_sub(rounder.to_bits()) as i64);
    *term -= shifted - rounder;
}

/// Every value is a multiple of two to this power. It looks at their exponents alone.
#[inline(always)]
fn lowest_place(values: impl Iterator<Item = f32>) -> i32 {
    // Zero wraps around, and so does not count.
    let below = |value: f32| value.abs().to_bits().wrapping_sub(1);
    (values.map(below).fold(u32::MAX, u32::min) >> 23) as i32 - 150
}

kernel! {
    /// Adds `weight * row`, rounded to `f32`, to `sums`: limb 0 of every column, then limb 1, and
    /// so on. The opposite weight undoes it exactly.
    pub(crate) fn add_row(_, format: FixedPoint, row: &[f32], weight: f32, sums: &mut [i64]) {
        const BLOCK: usize = 64;
        let top = format.limbs - 1;
        let (lower_sums, top_sums) = sums[..format.limbs * row.len()].split_at_mut(top * row.len());
        // Many centroids' sums outgrow the cache.
        for sum in top_sums.iter().step_by(CACHE_LINE / size_of::<i64>()) {
            prefetch(std::ptr::from_ref(sum).cast());
        }
        let top_rounder = format.rounder(top);
        let top_place = format.low + top as i32 * format.bits;
        if top == 0 || lowest_place(row.iter().map(|value| value * weight)) >= top_place {
            for (value, sum) in row.iter().zip(top_sums) {
                move_units(&mut f64::from(value * weight), top_rounder, sum);
            }
            return;
        }
        if top == 1 {
            let low_rounder = format.rounder(0);
            for ((value, top_sum), low_sum) in row.iter().zip(top_sums).zip(lower_sums) {
                let mut term = f64::from(value * weight);
                move_units(&mut term, top_rounder, top_sum);
                move_units(&mut term, low_rounder, low_sum);
            }
            return;
        }
        let mut terms = [0.0; BLOCK];
        for (block, values) in row.chunks(BLOCK).enumerate() {
            for (term, value) in terms.iter_mut().zip(values) {
                *term = f64::from(value * weight);
            }
            for limb in (0..format.limbs).rev() {
                let rounder = format.rounder(limb);
                let sums = &mut sums[limb * row.len() + block * BLOCK..][..values.len()];
                for (term, sum) in terms.iter_mut().zip(sums) {
                    move_units(term, rounder, sum);
                }
            }
        }
    }
}

kernel! {
    /// [`FixedPoint::add_costs`] for costs without weights. Costs of like magnitude, which are
    /// the rule, add up exactly as `f64` in any order.
    pub(crate) fn add_unweighted_costs(_, format: FixedPoint, costs: &[f32], sum: &mut [i64]) {
        let largest = costs.iter().map(|cost| cost.abs().to_bits()).fold(0, u32::max);
        let low = lowest_place(costs.iter().copied());
        // Any sum of the costs is under two to this power.
        let high = (largest >> 23) as i32 - 126 + costs.len().next_power_of_two().ilog2() as i32;
        if high - low > f64::MANTISSA_DIGITS as i32 || high > f32::MAX_EXP {
            return format.add_costs(costs.iter().map(|&cost| cost.into()), sum);
        }
        let (whole, tail) = costs.as_chunks::<LANES>();
        let mut sums = [0.0; LANES];
        for costs in whole {
            sums.iter_mut().zip(costs).for_each(|(sum, &cost)| *sum += f64::from(cost));
        }
        format.add(sums.into_iter().chain(tail.iter().map(|&cost| cost.into())).sum(), sum);
    }
}

kernel! {
    /// Rounds the sums that [`add_row`] has made.
    pub(crate) fn round_row(_, format: FixedPoint, limbs: &[i64], sums: &mut [f64]) {
        let dim = sums.len();
        let unit = power_of_two(format.low);
        if format.limbs == 1 {
            sums.iter_mut().zip(limbs).for_each(|(sum, &limb)| *sum = limb as f64 * unit);
        } else {
            for (column, sum) in sums.iter_mut().enumerate() {
                *sum = format.round(&limbs[column..], dim);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use num_bigint::BigInt;
    use num_traits::{FromPrimitive, ToPrimitive};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::simd::InstructionSet;

    fn exact(terms: impl Iterator<Item = f64>) -> f64 {
        let sum: BigInt = terms.map(|t| BigInt::from_f64(t * 2f64.powi(300)).unwrap()).sum();
        sum.to_f64().unwrap() * 2f64.powi(-300)
    }

    fn finite() -> impl Strategy<Value = f32> {
        use prop::num::f32::{NEGATIVE, NORMAL, POSITIVE, SUBNORMAL, ZERO};
        let power = (-149..128, any::<bool>())
            .prop_map(|(e, minus)| power_of_two(e) as f32 * if minus { -1.0 } else { 1.0 });
        prop_oneof![POSITIVE | NEGATIVE | NORMAL | SUBNORMAL | ZERO, -4f32..4.0, power]
    }

    fn sum_of(set: InstructionSet, values: &[f32], terms: usize) -> f64 {
        let format = FixedPoint::new(bit_range(set, values, 1.0), terms);
        let mut limbs = vec![0; format.limbs];
        values.iter().for_each(|&value| add_row(set, format, &[value], 1.0, &mut limbs));
        format.round(&limbs, 1)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn sums_are_the_real_sum_rounded_once_in_any_format(
            kept in prop::collection::vec(finite(), 0..8),
            cancelled in prop::collection::vec(finite(), 0..8),
            headroom in 5u32..50,
        ) {
            let values: Vec<_> = cancelled.iter().flat_map(|&v| [v, -v]).chain(kept).collect();
            for set in InstructionSet::available() {
                let expected = exact(values.iter().map(|&v| v.into()));
                prop_assert_eq!(sum_of(set, &values, 1usize << headroom), expected);
            }
        }

        #[test]
        fn unweighted_costs_are_exact_at_any_spread_of_magnitudes(
            significands in prop::collection::vec(-(1i32 << 24)..1 << 24, 0..70),
            least in -149i32..70,
            spread in 0i32..31,
        ) {
            let cost = |(i, &significand): (usize, &i32)| {
                let exponent = least + if i % 5 == 0 { 0 } else { spread };
                (f64::from(significand.abs()) * power_of_two(exponent)) as f32
                    * if significand % 7 == 0 { -1.0 } else { 1.0 }
            };
            let costs = Vec::from_iter(significands.iter().enumerate().map(cost));
            let format = FixedPoint::for_products(BitRange::ONE, 200);
            for set in InstructionSet::available() {
                let mut limbs = vec![0; format.limbs];
                add_unweighted_costs(set, format, &costs, &mut limbs);
                // Taking them out again leaves even an error that rounding would hide.
                costs.iter().for_each(|&cost| format.add(-f64::from(cost), &mut limbs));
                prop_assert_eq!(format.round(&limbs, 1), 0.0);
            }
        }

        #[test]
        fn products_are_exact(pairs in prop::collection::vec((finite(), finite()), 0..20)) {
            let weights: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
            let range = bit_range(InstructionSet::Portable, &weights, 1.0);
            let format = FixedPoint::for_products(range, 20);
            let terms = || pairs.iter().map(|&(a, b)| f64::from(a) * f64::from(b));
            let mut limbs = vec![0; format.limbs];
            terms().for_each(|term| format.add(term, &mut limbs));
            prop_assert_eq!(format.round(&limbs, 1), exact(terms()));
        }
    }

    #[test]
    fn costs_are_exact_however_they_are_grouped() {
        let largest = f64::from(2f32.powi(124));
        let ordinary = (1..30).map(|i| f64::from(0.1 * i as f32));
        let extremes = [[largest; 20], [f64::from(1e-40f32); 20], [-largest; 20]].concat();
        let terms = Vec::from_iter(ordinary.clone().chain(extremes).chain(ordinary));
        for most in 7..50 {
            let format = FixedPoint::for_products(BitRange::ONE, 1 << most);
            let mut limbs = vec![0; format.limbs];
            format.add_costs(terms.iter().copied(), &mut limbs);
            assert_eq!(format.round(&limbs, 1), exact(terms.iter().copied()));
        }
    }

    #[test]
    fn a_distant_bit_breaks_a_tie() {
        let big = 2f32.powi(100);
        let half_ulp = 2f32.powi(47);
        let smallest = f32::from_bits(1);
        let down = f64::from(big);
        let up = f64::from(big).next_up();
        for sign in [1.0, -1.0] {
            for (last, expected) in [(0.0, down), (-smallest, down), (smallest, up)] {
                let values = [big, half_ulp, last].map(|value| sign * value);
                let sum = sum_of(InstructionSet::Portable, &values, 3);
                assert_eq!(sum, f64::from(sign) * expected);
            }
        }
    }

    #[test]
    fn a_limb_holds_as_many_of_the_largest_terms_as_were_announced() {
        let largest = 2f32.powi(48).next_down();
        let terms = (1 << 15) - 1;
        let mut values = vec![largest; terms];
        values[0] = 1.0;
        let expected = exact(values.iter().map(|&v| v.into()));
        assert_eq!(
            FixedPoint::new(bit_range(InstructionSet::Portable, &values, 1.0), terms).limbs,
            1
        );
        assert_eq!(sum_of(InstructionSet::Portable, &values, terms), expected);
    }
}
