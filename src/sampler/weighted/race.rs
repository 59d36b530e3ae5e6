//! Weighted draws without replacement, as a race (Efraimidis and Spirakis).
//!
//! Each sample finishes after an exponential time whose rate is its weight. The order of finishing
//! is that of drawing one sample after another from those that are left.
//!
//! The times are sorted in two passes that each stay in the cache. Each chunk of samples is sorted
//! into buckets by the times' high bits. Each bucket is then gathered from all chunks, and sorted.

use std::f64::consts::{LN_2, SQRT_2};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::error::Result;
use crate::host::scratch::Scratch;
use crate::host::{memory, parallel};
use crate::random::KeyedRng;
use crate::sampler::interruptible;
use crate::sampler::weights::Weights;

const CHUNK: usize = 1 << 16;
const BUCKET_BITS: u32 = 11;
const BUCKETS: usize = 1 << BUCKET_BITS;
const MANTISSA_BITS: u32 = 52;
const MANTISSA: u64 = (1 << MANTISSA_BITS) - 1;
const ONE: u64 = 1f64.to_bits();

/// Where each bucket starts in a chunk, and where the last one ends.
type BucketStarts = [u32; BUCKETS + 1];

pub(super) struct Race {
    weights: Vec<f64>,
    /// The buckets divide the times from here on evenly. Earlier ones are in the first.
    earliest: u64,
    /// How far a time after `earliest` is shifted left to fill 64 bits.
    spread: u32,
    /// An *entry* has a sample in these bits, and the bits of its time that follow its bucket's
    /// in the others.
    sample_mask: u64,
}

impl Race {
    pub(super) fn new(weights: Weights) -> Result<Self> {
        let largest = weights.largest();
        let weights = weights.values;
        let mut smallest = largest;
        interruptible::for_each(weights.len(), |sample| {
            if weights[sample] > 0.0 {
                smallest = smallest.min(weights[sample]);
            }
        })?;
        let earliest = divided(1.0 / 1024.0, largest);
        // No exponential draw is that large.
        let latest = divided(64.0, smallest);
        let sample_mask = weights.len().next_power_of_two() as u64 - 1;
        Ok(Self { weights, earliest, spread: (latest - earliest).leading_zeros(), sample_mask })
    }

    /// When a sample finishes. Its weight is positive.
    fn time(&self, rng: KeyedRng, sample: usize) -> u64 {
        divided(exponential(rng.at(sample as u64)), self.weights[sample])
    }

    /// At least the first `wanted` samples to finish, in order, as `u64`.
    pub(super) fn run(&self, rng: KeyedRng, wanted: usize) -> Result<Scratch> {
        let purpose = "drawing without replacement";
        let allocate = |len: usize| Scratch::new(len * 8).map_err(|error| error.about(purpose));
        let count = self.weights.len();
        let mut entries = allocate(count)?;
        let mut starts = memory::filled([0; BUCKETS + 1], count.div_ceil(CHUNK), purpose)?;
        let chunks = cast_slice_mut::<u8, u64>(&mut entries).chunks_mut(CHUNK).zip(&mut starts);
        parallel::fold(
            chunks.enumerate(),
            || memory::zeroed(count.min(CHUNK), purpose),
            |times, (chunk, (entries, starts))| {
                self.sort_chunk(rng, chunk * CHUNK, &mut times[..entries.len()], entries, starts);
                Ok(())
            },
        )?;

        let mut sizes = Vec::new();
        let mut total = 0;
        while total < wanted {
            let bucket = sizes.len();
            let pieces = starts.iter().map(|starts| (starts[bucket + 1] - starts[bucket]) as usize);
            sizes.push(pieces.sum());
            total += sizes[bucket];
        }
        let mut finishers = allocate(total)?;
        let mut rest = cast_slice_mut::<u8, u64>(&mut finishers);
        let buckets = sizes.iter().map(|&size| rest.split_off_mut(..size).expect("they add up"));
        let entries: &[u64] = cast_slice(&entries);
        parallel::for_each(buckets.enumerate(), |(bucket, out)| {
            let mut filled = 0;
            for (entries, starts) in entries.chunks(CHUNK).zip(&starts) {
                let piece = &entries[starts[bucket] as usize..starts[bucket + 1] as usize];
                out[filled..filled + piece.len()].copy_from_slice(piece);
                filled += piece.len();
            }
            self.sort_bucket(rng, out)
        })?;
        Ok(finishers)
    }

    /// Writes the entries of the samples from `first` on, bucket after bucket. Those of weight 0
    /// are left out.
    fn sort_chunk(
        &self,
        rng: KeyedRng,
        first: usize,
        times: &mut [u64],
        entries: &mut [u64],
        starts: &mut BucketStarts,
    ) {
        let weights = &self.weights[first..first + times.len()];
        // Short loops let the processor overlap the long arithmetic of many samples.
        for (time, sample) in times.iter_mut().zip(first as u64..) {
            *time = rng.at(sample);
        }
        times.iter_mut().for_each(|time| *time = exponential(*time).to_bits());
        let bucket = |time: u64| (time >> (64 - BUCKET_BITS)) as usize;
        for (time, &weight) in times.iter_mut().zip(weights) {
            let finish = divided(f64::from_bits(*time), weight);
            *time = finish.saturating_sub(self.earliest) << self.spread;
            starts[bucket(*time) + 1] += u32::from(weight > 0.0);
        }
        (1..=BUCKETS).for_each(|bucket| starts[bucket] += starts[bucket - 1]);
        let mut next = *starts;
        for ((&time, &weight), sample) in times.iter().zip(weights).zip(first as u64..) {
            if weight > 0.0 {
                let place = &mut next[bucket(time)];
                entries[*place as usize] = time << BUCKET_BITS & !self.sample_mask | sample;
                *place += 1;
            }
        }
    }

    /// Turns a bucket's entries into its samples, in order of time and then of sample.
    fn sort_bucket(&self, rng: KeyedRng, entries: &mut [u64]) -> Result<()> {
        interruptible::sort(entries)?;
        let mask = self.sample_mask;
        for tied in entries.chunk_by_mut(|a, b| a & !mask == b & !mask) {
            tied.iter_mut().for_each(|entry| *entry &= mask);
            if tied.len() > 1 {
                tied.sort_by_cached_key(|&sample| self.time(rng, sample as usize));
            }
        }
        Ok(())
    }
}

/// `-ln(u)` for the uniform number `u` that these random bits stand for, to 13 digits. It is from
/// 2^-53 to 37. The system's `ln` would differ between machines in its last bit.
fn exponential(random: u64) -> f64 {
    // An odd multiple of 2^-53.
    let uniform = f64::from_bits(ONE | random >> 12) - (1.0 - f64::EPSILON / 2.0);
    // It is `m * 2^-halvings`, with `m` from the root of 1/2 to that of 2.
    let halvings = (SQRT_2.to_bits() - 1 - uniform.to_bits()) >> MANTISSA_BITS;
    let m = f64::from_bits(uniform.to_bits() + (halvings << MANTISSA_BITS));
    // ln(m) = 2 * (s + s^3 / 3 + s^5 / 5 + ...)
    let s = (m - 1.0) / (m + 1.0);
    let square = s * s;
    let terms = [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0];
    let series = terms.iter().fold(0.0, |sum, odd| sum * square + 2.0 / odd);
    f64::from(halvings as i32) * LN_2 - s * series
}

/// `time / weight` as the bits of a float with 12 bits of exponent and no sign, which no weight
/// overflows. Such bits are in the order of their values.
fn divided(time: f64, weight: f64) -> u64 {
    let is_subnormal = weight < f64::MIN_POSITIVE;
    let normal = if is_subnormal { weight * (1u64 << 63) as f64 } else { weight }.abs().to_bits();
    let quotient = time / f64::from_bits(ONE | normal & MANTISSA);
    let exponent = 2047 - (normal >> MANTISSA_BITS) + if is_subnormal { 63 } else { 0 };
    quotient.to_bits() + (exponent << MANTISSA_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, mix};

    #[test]
    fn the_logarithm_agrees_with_the_systems() {
        let extremes = [0, u64::MAX, 1 << 63, 1 << 12];
        for random in (0..10_000).map(|i| mix(i) >> (i % 50)).chain(extremes) {
            let expected = -(((random >> 12) as f64 + 0.5) / 2f64.powi(52)).ln();
            assert!((exponential(random) / expected - 1.0).abs() < 1e-13, "{random}");
        }
    }

    #[test]
    fn the_buckets_give_the_order_of_a_plain_sort() {
        let kinds: [fn(u64) -> f64; 3] =
            [|_| 1.0, |i| (mix(i) % 4) as f64, |i| f64::from_bits(mix(i) % f64::MAX.to_bits())];
        for weight in kinds {
            let values = Vec::from_iter((0..2 * CHUNK as u64 + 5).map(weight));
            let mut expected = Vec::from_iter((0..values.len()).filter(|&i| values[i] > 0.0));
            let race = Race::new(Weights::new(values, "weights").unwrap()).unwrap();
            let rng = KeyedRng::new(1, Purpose::Draws);
            expected.sort_by_cached_key(|&sample| race.time(rng, sample));
            for wanted in [1, expected.len()] {
                let finishers = race.run(rng, wanted).unwrap();
                assert!(cast_slice::<u8, usize>(&finishers)[..wanted] == expected[..wanted]);
            }
        }
    }
}
