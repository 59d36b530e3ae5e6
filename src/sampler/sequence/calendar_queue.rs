//! Finds the slots that need something new at a step, without looking at all the others.
//!
//! It is a calendar queue: a ring of buckets, one for each step modulo [`BUCKETS`]. A bucket is a
//! bit set of slots. A slot that is due on a later lap stays in its bucket until then.

use super::allocate::PURPOSE;
use crate::error::Result;
use crate::host::memory;

/// The steps in one lap of the ring.
const BUCKETS: usize = 256;

pub(super) struct CalendarQueue {
    /// For each step modulo [`BUCKETS`], one bit for each slot that is due then.
    bits: Vec<u64>,
    /// The step at which each slot is due.
    steps: Vec<u64>,
}

impl CalendarQueue {
    /// All slots are due at step 0.
    pub(super) fn new(slots: usize) -> Result<Self> {
        let steps = memory::zeroed(slots, PURPOSE)?;
        let mut queue =
            Self { bits: memory::zeroed(BUCKETS * slots.div_ceil(64), PURPOSE)?, steps };
        (0..slots).for_each(|slot| queue.set(slot, 0));
        Ok(queue)
    }

    fn words(&self) -> usize {
        self.bits.len() / BUCKETS
    }

    fn bucket(&self, step: u64) -> usize {
        step as usize % BUCKETS * self.words()
    }

    /// The step that was last set for a slot.
    pub(super) fn get(&self, slot: usize) -> u64 {
        self.steps[slot]
    }

    /// Makes a slot that has been taken due again.
    pub(super) fn set(&mut self, slot: usize, step: u64) {
        let bucket = self.bucket(step);
        self.bits[bucket + slot / 64] |= 1 << (slot % 64);
        self.steps[slot] = step;
    }

    /// Takes off the slots that are due at `step`, and lists them in `buffer` in ascending order.
    #[inline]
    pub(super) fn take<'a>(&mut self, step: u64, buffer: &'a mut [usize]) -> &'a [usize] {
        let bucket = self.bucket(step);
        let words = self.words();
        let mut count = 0;
        for (i, word) in self.bits[bucket..][..words].iter_mut().enumerate() {
            let mut bits = *word;
            while bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                bits &= bits - 1;
                if self.steps[64 * i + bit] == step {
                    *word ^= 1 << bit;
                    buffer[count] = 64 * i + bit;
                    count += 1;
                }
            }
        }
        &buffer[..count]
    }
}
