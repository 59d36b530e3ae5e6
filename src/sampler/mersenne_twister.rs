//! The Mersenne twister MT19937, which is PyTorch's generator on the CPU.
//!
//! Unlike a library's, this one can skip words without tempering them, and fills a buffer in bulk.

const WORDS: usize = 624;
/// A new word is made of the oldest two, and of the one this far after the oldest.
const REACH: usize = 397;

#[derive(Clone)]
pub(super) struct MersenneTwister {
    state: [u32; WORDS],
    /// The words of `state` that have been used.
    used: usize,
}

impl MersenneTwister {
    pub(super) fn new(seed: u32) -> Self {
        let mut state = [seed; WORDS];
        for i in 1..WORDS {
            let last = state[i - 1];
            state[i] = (last ^ last >> 30).wrapping_mul(1_812_433_253).wrapping_add(i as u32);
        }
        Self { state, used: WORDS }
    }

    #[inline]
    pub(super) fn word(&mut self) -> u32 {
        if self.used >= WORDS {
            self.twist();
        }
        self.used += 1;
        temper(self.state[self.used - 1])
    }

    #[inline]
    pub(super) fn fill(&mut self, mut words: &mut [u32]) {
        while !words.is_empty() {
            if self.used == WORDS {
                self.twist();
            }
            let (now, later) = words.split_at_mut(words.len().min(WORDS - self.used));
            now.iter_mut().zip(&self.state[self.used..]).for_each(|(to, &from)| *to = temper(from));
            self.used += now.len();
            words = later;
        }
    }

    #[inline]
    pub(super) fn skip(&mut self, mut words: usize) {
        while words > WORDS - self.used {
            words -= WORDS - self.used;
            self.twist();
        }
        self.used += words;
    }

    /// Replaces every word of the state. Neither loop wraps round, so both are vectorised.
    #[inline(never)]
    fn twist(&mut self) {
        let next = |oldest: u32, second: u32, far: u32| {
            let joined = oldest & 1 << 31 | second & u32::MAX >> 1;
            far ^ joined >> 1 ^ (second & 1).wrapping_neg() & 0x9908_b0df
        };
        let state = &mut self.state;
        for i in 0..WORDS - REACH {
            state[i] = next(state[i], state[i + 1], state[i + REACH]);
        }
        for i in WORDS - REACH..WORDS - 1 {
            state[i] = next(state[i], state[i + 1], state[i + REACH - WORDS]);
        }
        state[WORDS - 1] = next(state[WORDS - 1], state[0], state[REACH - 1]);
        self.used = 0;
    }
}

fn temper(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c_5680;
    word ^= word << 15 & 0xefc6_0000;
    word ^ word >> 18
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_taken_in_any_way_are_those_of_another_implementation() {
        for seed in [0, 42, u32::MAX] {
            let mut ours = MersenneTwister::new(seed);
            let mut theirs = rand_mt::Mt::new(seed);
            let lengths = [0, 1, 622, 623, 624, 625, 2000];
            for (skipped, filled) in lengths.iter().flat_map(|&a| lengths.map(|b| (a, b))) {
                let expected = Vec::from_iter((0..=skipped + filled).map(|_| theirs.next_u32()));
                let mut words = vec![0; filled];
                ours.skip(skipped);
                ours.fill(&mut words);
                words.push(ours.word());
                assert_eq!(words, expected[skipped..]);
            }
        }
    }
}
