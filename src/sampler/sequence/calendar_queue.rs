//! Which slots need something new at each step, without a look at those that do not.

use super::allocate::PURPOSE;
use crate::error::Result;
use crate::host::memory;

/// The steps after which the wheel comes round.
const ROUND: usize = 256;

pub(super) struct CalendarQueue {
    /// For each step modulo [`ROUND`], one bit for each slot that is due then.
    bits: Vec<u64>,
    /// The step at which each slot is due.
    steps: Vec<u64>,
}

impl CalendarQueue {
    /// All slots are due at step 0.
    pub(super) fn new(slots: usize) -> Result<Self> {
        let steps = memory::zeroed(slots, PURPOSE)?;
        let mut queue = Self { bits: memory::zeroed(ROUND * slots.div_ceil(64), PURPOSE)?, steps };
        (0..slots).for_each(|slot| queue.set(slot, 0));
        Ok(queue)
    }

    fn words(&self) -> usize {
        self.bits.len() / ROUND
    }

    fn row(&self, step: u64) -> usize {
        step as usize % ROUND * self.words()
    }

    /// The step that was last set for a slot.
    pub(super) fn get(&self, slot: usize) -> u64 {
        self.steps[slot]
    }

    /// Makes a slot that has been taken due again.
    pub(super) fn set(&mut self, slot: usize, step: u64) {
        let row = self.row(step);
        self.bits[row + slot / 64] |= 1 << (slot % 64);
        self.steps[slot] = step;
    }

    /// Takes off the slots that are due at `step`, and lists them in `buffer` in ascending order.
    #[inline]
    pub(super) fn take<'a>(&mut self, step: u64, buffer: &'a mut [usize]) -> &'a [usize] {
        let (row, words, mut count) = (self.row(step), self.words(), 0);
        for (i, word) in self.bits[row..][..words].iter_mut().enumerate() {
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
