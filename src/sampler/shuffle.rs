//! A shuffle of `0..len` that takes no memory, and is asked for many positions at once.
//!
//! It is a Feistel network, like [`crate::random::Permutation`], whose results are fixed by the group
//! sampler's order. Here the high half counts up to any number, not to a power of two. So a value
//! hardly ever lands out of range, and several positions can go through the rounds side by side.

use crate::random::{KeyedRng, mix};

/// Up to this length the shuffle is made in a table, since narrow halves mix poorly.
const SMALL: usize = 64;
/// Below this length the network has twice the rounds, for the same reason.
const NARROW: usize = 1 << 12;
/// Positions whose rounds the processor can overlap.
const LANES: usize = 8;

/// Replaces each position, which is under `len`, by the item that the shuffle has there.
pub(super) fn shuffle_positions(rng: KeyedRng, len: usize, positions: &mut [i64]) {
    if len <= SMALL {
        let mut table: [u8; SMALL] = std::array::from_fn(|item| item as u8);
        rng.shuffle_front(&mut table[..len], len);
        positions.iter_mut().for_each(|position| *position = table[*position as usize].into());
        return;
    }
    let network = Network::new(rng, len);
    let (whole, rest) = positions.as_chunks_mut::<LANES>();
    whole.iter_mut().for_each(|lanes| *lanes = network.apply(*lanes));
    rest.iter_mut().for_each(|position| [*position] = network.apply([*position]));
    for position in positions {
        while *position >= len as i64 {
            [*position] = network.apply([*position]);
        }
    }
}

struct Network {
    key: u64,
    low_bits: u32,
    /// How many values the high half has.
    highs: u64,
    /// Each changes the low half and then the high one.
    rounds: u64,
}

impl Network {
    fn new(rng: KeyedRng, len: usize) -> Self {
        let low_bits = len.ilog2() / 2;
        let highs = len.div_ceil(1 << low_bits) as u64;
        Self { key: rng.at(0), low_bits, highs, rounds: if len < NARROW { 6 } else { 3 } }
    }

    #[inline(always)]
    fn apply<const N: usize>(&self, values: [i64; N]) -> [i64; N] {
        let mask = (1 << self.low_bits) - 1;
        let mut high = values.map(|value| value as u64 >> self.low_bits);
        let mut low = values.map(|value| value as u64 & mask);
        for round in 0..self.rounds {
            // A half has at most 31 bits, so no two hashes have the same input.
            let low_key = self.key ^ (2 * round) << 32;
            let high_key = self.key ^ (2 * round + 1) << 32;
            for lane in 0..N {
                low[lane] ^= mix(low_key ^ high[lane]) & mask;
            }
            for lane in 0..N {
                let scaled = u128::from(mix(high_key ^ low[lane])) * u128::from(self.highs);
                let sum = high[lane] + (scaled >> 64) as u64;
                high[lane] = sum.min(sum.wrapping_sub(self.highs));
            }
        }
        std::array::from_fn(|lane| (high[lane] << self.low_bits | low[lane]) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    #[test]
    fn every_item_comes_once() {
        for len in [1, 2, SMALL, SMALL + 1, 127, NARROW - 1, NARROW, 70_001] {
            let mut items = Vec::from_iter(0..len as i64);
            shuffle_positions(KeyedRng::new(3, Purpose::Walks), len, &mut items);
            items.sort_unstable();
            assert!(items.into_iter().eq(0..len as i64));
        }
    }

    #[test]
    fn the_distance_between_neighbours_is_uniform() {
        for len in [SMALL + 1, NARROW] {
            let expected = 50.0;
            let mut counts = vec![0.0f64; len];
            for seed in 0..50 * (len as u64 - 1) {
                let mut pair = [0, 1];
                shuffle_positions(KeyedRng::new(seed, Purpose::Walks), len, &mut pair);
                counts[(pair[1] - pair[0]).rem_euclid(len as i64) as usize] += 1.0;
            }
            let squares = counts[1..].iter().map(|count| (count - expected).powi(2) / expected);
            let chi_square: f64 = squares.sum();
            let freedom = len as f64 - 2.0;
            assert!((chi_square - freedom).abs() < 4.0 * (2.0 * freedom).sqrt(), "{chi_square}");
        }
    }
}
