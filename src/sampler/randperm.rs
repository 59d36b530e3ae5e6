//! Reproduces `torch.randperm` on the CPU, which the reference orders are made of.
//!
//! It is a Fisher-Yates shuffle that draws from a Mersenne twister. The number of words that a
//! shuffle draws depends only on its length, so a generator can skip a shuffle without doing it.

use std::ops::Range;

use super::mersenne_twister::MersenneTwister;
use crate::error::Result;
use crate::host::{interrupt, parallel};
use crate::simd::copy::prefetch;

/// From this length up, PyTorch draws 64 bits per element and shuffles from the inside out.
const LONG_SHUFFLE: usize = u32::MAX as usize / 20;
/// Swaps drawn at a time, so that their cache misses pass while the next ones are drawn.
const SWAPS_PER_BLOCK: usize = 128;
/// Steps between two looks for an interrupt.
const INTERRUPT_INTERVAL: usize = 1 << 18;

#[derive(Clone)]
pub(super) struct TorchGenerator(MersenneTwister);

impl TorchGenerator {
    /// Like PyTorch, this uses only the low 32 bits of the seed.
    pub(super) fn new(seed: u64) -> Self {
        Self(MersenneTwister::new(seed as u32))
    }

    /// Makes `items[i]` what `items[p[i]]` was, where `p` is the next `randperm(items.len())`.
    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        self.swap(items, 0..steps(items.len()));
    }

    /// A [`Self::shuffle`] that can be interrupted, and need only get the first `wanted` items
    /// right. Unless that is all of them, the generator is left short of the next permutation.
    pub(super) fn shuffle_front<T>(&mut self, items: &mut [T], wanted: usize) -> Result<()> {
        // Step `i` of a short shuffle settles item `i`. A long one settles none before its end.
        let len = items.len();
        let needed = if len < LONG_SHUFFLE { steps(len).min(wanted) } else { len };
        parallel::ranges(needed, INTERRUPT_INTERVAL).try_for_each(|interval| {
            if interval.start > 0 {
                interrupt::check()?;
            }
            self.swap(items, interval);
            Ok(())
        })
    }

    /// A [`Self::shuffle`] that need only get the first `wanted` items right, and yet leaves the
    /// generator at the next permutation. Returns how many it did get right.
    #[inline]
    pub(super) fn shuffle_front_and_skip<T>(&mut self, items: &mut [T], wanted: usize) -> usize {
        let len = items.len();
        if len >= LONG_SHUFFLE {
            self.shuffle(items);
            return len;
        }
        let swaps = steps(len).min(wanted);
        for i in 0..swaps {
            items.swap(i, i + (self.0.word() % (len - i) as u32) as usize);
        }
        self.skip(len - swaps);
        wanted
    }

    /// Moves on as a shuffle of `len` items would.
    #[inline]
    pub(super) fn skip(&mut self, len: usize) {
        self.0.skip(if len < LONG_SHUFFLE { steps(len) } else { 2 * len });
    }

    /// Takes some of a shuffle's steps, each of which swaps an item with its partner.
    fn swap<T>(&mut self, items: &mut [T], steps: Range<usize>) {
        let len = items.len();
        let mut words = [0; 2 * SWAPS_PER_BLOCK];
        let mut partners = [0; SWAPS_PER_BLOCK];
        for first in steps.clone().step_by(SWAPS_PER_BLOCK) {
            let partners = &mut partners[..SWAPS_PER_BLOCK.min(steps.end - first)];
            let count = partners.len();
            let mut set = |k: usize, partner: usize| {
                partners[k] = partner;
                prefetch(items.as_ptr().wrapping_add(partner).cast());
            };
            if len < LONG_SHUFFLE {
                self.0.fill(&mut words[..count]);
                for (k, &word) in words[..count].iter().enumerate() {
                    set(k, first + k + (word % (len - first - k) as u32) as usize);
                }
            } else {
                self.0.fill(&mut words[..2 * count]);
                for (k, &[high, low]) in words[..2 * count].as_chunks().0.iter().enumerate() {
                    let drawn = u64::from(high) << 32 | u64::from(low);
                    set(k, (drawn % (first + k + 1) as u64) as usize);
                }
            }
            partners.iter().zip(first..).for_each(|(&j, i)| items.swap(i, j));
        }
    }
}

fn steps(len: usize) -> usize {
    if len < LONG_SHUFFLE { len.saturating_sub(1) } else { len }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn randperm(generator: &mut TorchGenerator, len: usize) -> Vec<u32> {
        let mut items: Vec<u32> = (0..len as u32).collect();
        generator.shuffle(&mut items);
        items
    }

    // The expected values in these tests are PyTorch's.

    #[test]
    fn successive_permutations_continue_one_stream() {
        for (seed, first, second) in [
            (0, [4, 1, 7, 5, 3, 9, 0, 8, 6, 2], [3, 2, 4, 0, 1]),
            ((1 << 32) + 42, [2, 6, 1, 8, 4, 5, 0, 9, 3, 7], [3, 0, 1, 2, 4]),
            (u64::MAX, [1, 4, 6, 2, 0, 5, 8, 7, 9, 3], [2, 4, 3, 0, 1]),
        ] {
            let mut generator = TorchGenerator::new(seed);
            assert_eq!(randperm(&mut generator, 10), first);
            assert_eq!(randperm(&mut generator, 1), [0]);
            assert_eq!(randperm(&mut generator, 5), second);
        }
    }

    /// Low bytes stand for the numbers, so that this takes a quarter of the memory.
    fn low_bytes(len: usize) -> Vec<u8> {
        let mut items = (0..=u8::MAX).collect::<Vec<_>>().repeat(len.div_ceil(256));
        items.truncate(len);
        items
    }

    #[test]
    fn the_longest_short_permutation() {
        let mut items = low_bytes(214_748_363);
        TorchGenerator::new(42).shuffle_front(&mut items, 3).unwrap();
        assert_eq!(items[..3], [105_399_001, 199_900_638, 3_068_019].map(|n: u32| n as u8));
    }

    #[test]
    fn the_shortest_long_permutation() {
        let mut items = low_bytes(214_748_364);
        let mut generator = TorchGenerator::new(42);
        let mut skipped = TorchGenerator::new(42);
        generator.shuffle_front(&mut items, 3).unwrap();
        let front = &items[..3];
        let back = &items[items.len() - 3..];
        assert_eq!(front, [85_514_504, 93_417_259, 199_404_010].map(|n: u32| n as u8));
        assert_eq!(back, [168_254_967, 57_301_355, 144_026_194].map(|n: u32| n as u8));
        skipped.skip(items.len());
        assert_eq!(generator.0.word(), skipped.0.word());
    }

    #[test]
    fn skipping_leaves_the_generator_where_shuffling_does() {
        let mut shuffled = TorchGenerator::new(7);
        let mut skipped = TorchGenerator::new(7);
        for len in [0, 1, 2, 127, 128, 129, 130, 625, 5000] {
            randperm(&mut shuffled, len);
            skipped.skip(len);
            assert_eq!(shuffled.0.word(), skipped.0.word());
        }
    }
}
