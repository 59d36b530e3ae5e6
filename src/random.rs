//! Random choices as pure functions of a seed and a counter, the same on every rank and machine.
//!
//! A [`KeyedRng`] has a key and no state: number `i` is a hash of the key and `i`. So threads and
//! ranks can draw in any order, and a resumed job needs only its counters.

/// What the choices are for. The numbers are part of every result.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    // The samplers' elastic orders.
    Steps = 32,
    Members = 33,
    Passes = 34,
    Cuts = 35,
    Pieces = 36,
    Draws = 37,
    Turns = 38,
    Walks = 39,
    Pools = 40,
    Bundles = 41,
    // Clustering and indexes.
    Sample = 1,
    Start = 2,
    Split = 3,
    Balance = 4,
    Level = 5,
    Index = 16,
    // Graphs.
    Neighbors = 48,
    NeighborBatches = 49,
    Presampling = 50,
}

/// The finaliser of SplitMix64: a bijection in which every input bit affects every output bit.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// A counter-based generator.
#[derive(Clone, Copy)]
pub(crate) struct KeyedRng(u64);

impl KeyedRng {
    pub(crate) fn new(seed: u64, purpose: Purpose) -> Self {
        Self(mix(seed)).branch(purpose as usize)
    }

    /// An independent generator, such as that of one restart.
    pub(crate) fn branch(self, number: usize) -> Self {
        Self(self.at(number as u64))
    }

    /// The random number with this number.
    pub(crate) fn at(self, counter: u64) -> u64 {
        mix(self.0 ^ mix(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
    }

    /// The key, for a kernel that does what [`Self::at`] does.
    pub(crate) fn key(self) -> u64 {
        self.0
    }

    /// A number of 128 bits.
    pub(crate) fn wide(self) -> u128 {
        u128::from(self.at(0)) << 64 | u128::from(self.at(1))
    }

    /// A number under `limit`, which is far under `2^128`.
    pub(crate) fn below(self, limit: u128) -> u128 {
        self.wide() % limit
    }

    /// The first `wanted` swaps of a Fisher-Yates shuffle, which settle that many items.
    pub(crate) fn shuffle_front<T>(self, items: &mut [T], wanted: usize) {
        for i in 0..wanted {
            let scaled = u128::from(self.at(i as u64)) * (items.len() - i) as u128;
            items.swap(i, i + (scaled >> 64) as usize);
        }
    }
}

/// A shuffle of `0..len` that takes no memory: a Feistel network, repeated until it lands in range.
pub(crate) struct Permutation {
    len: usize,
    half_bits: u32,
    keys: [u64; 8],
}

impl Permutation {
    pub(crate) fn new(rng: KeyedRng, len: usize) -> Self {
        // Narrower halves would mix poorly.
        let half_bits = len.next_power_of_two().ilog2().div_ceil(2).max(4);
        Self { len, half_bits, keys: std::array::from_fn(|round| rng.at(round as u64)) }
    }

    pub(crate) fn at(&self, position: usize) -> usize {
        let mask = (1 << self.half_bits) - 1;
        let mut value = position as u64;
        loop {
            let mut left = value >> self.half_bits;
            let mut right = value & mask;
            for key in self.keys {
                (left, right) = (right, left ^ mix(key ^ right) & mask);
            }
            value = left << self.half_bits | right;
            if value < self.len as u64 {
                return value as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_has_every_number_once() {
        for len in [1, 2, 255, 256, 257, 5000] {
            let shuffle = Permutation::new(KeyedRng::new(7, Purpose::Start), len);
            let mut values: Vec<_> = (0..len).map(|position| shuffle.at(position)).collect();
            values.sort();
            assert!(values.into_iter().eq(0..len));
        }
    }

    #[test]
    fn every_first_pair_is_equally_likely() {
        let mut counts = [0.0f64; 25];
        for seed in 0..4000 {
            let shuffle = Permutation::new(KeyedRng::new(seed, Purpose::Start), 5);
            counts[5 * shuffle.at(0) + shuffle.at(1)] += 1.0;
        }
        let pairs = (0..25).filter(|pair| pair / 5 != pair % 5);
        let chi_square: f64 = pairs.map(|pair| (counts[pair] - 200.0).powi(2) / 200.0).sum();
        // The 99.9th percentile for 19 degrees of freedom.
        assert!(chi_square < 43.8, "{chi_square}");
    }
}
