//! The reference order: slots read one stream of groups, and share their rank's queues of pieces.

use std::collections::VecDeque;
use std::ops::Range;

use super::allocate::{PURPOSE, defaults, no_memory};
use super::calendar_queue::Wheel;
use super::piece_queues::Queues;
use super::player::{Player, SequenceInput};
use crate::error::Result;
use crate::host::memory;
use crate::sampler::options::{Deal, Share};
use crate::sampler::randperm::Generator;

#[derive(Default)]
struct Slot {
    /// Its piece, as places among the members.
    frames: Range<usize>,
    /// Its entries of the group stream that are drawn and not yet read, as [`Queues::places`].
    groups: VecDeque<usize>,
}

pub(super) struct Reference {
    steps: u64,
    slots: Vec<Slot>,
    /// When their pieces end.
    ends: Wheel,
    /// Room for the slots that need a piece.
    vacant: Vec<usize>,
    /// Draws the group stream, which is the same on all ranks.
    stream: Generator,
    /// The global slot that the stream's next entry goes to.
    turn: usize,
    /// Room for a permutation of the groups.
    pass: Vec<usize>,
    queues: Queues,
}

impl Reference {
    pub(super) fn new(input: &SequenceInput) -> Result<Self> {
        let SequenceInput { groups, cuts, deal: Deal { share, seed, .. }, .. } = input;
        let cut_seed = seed.wrapping_add(cuts.seed_offset).wrapping_add(share.rank as u64);
        Ok(Self {
            steps: 0,
            slots: defaults(share.batch_size)?,
            ends: Wheel::new(share.batch_size)?,
            vacant: defaults(share.batch_size)?,
            stream: Generator::new(*seed),
            turn: 0,
            pass: memory::zeroed(groups.count(), PURPOSE)?,
            queues: Queues::new(input, Generator::new(cut_seed))?,
        })
    }

    /// Gives every slot a frame for one more step.
    fn advance(&mut self, input: &SequenceInput) -> Result<()> {
        let count = input.cuts.at(self.steps);
        for i in 0..self.ends.take(self.steps, &mut self.vacant).len() {
            let slot = self.vacant[i];
            if self.slots[slot].groups.is_empty() {
                self.deal(input)?;
            }
            let Slot { frames, groups } = &mut self.slots[slot];
            let group = groups.pop_front().expect("a pass reaches every slot");
            if let Some(&next) = groups.front() {
                self.queues.prefetch(next);
            }
            *frames = self.queues.take(group, count);
            self.ends.set(slot, self.steps + frames.len() as u64);
        }
        self.steps += 1;
        Ok(())
    }

    /// Slots read the stream at their own pace, so each pass over the groups is dealt out to them
    /// when the fastest needs it. A pass is no shorter than the global batch, so it reaches all.
    #[inline(never)]
    fn deal(&mut self, input: &SequenceInput) -> Result<()> {
        let Share { batch_size, rank, global_batch, .. } = input.deal.share;
        self.pass.copy_from_slice(&self.queues.places);
        self.stream.shuffle(&mut self.pass);
        for (slot, global_slot) in self.slots.iter_mut().zip(rank * batch_size..) {
            let first = (global_slot + global_batch - self.turn) % global_batch;
            let dealt = self.pass[first..].iter().step_by(global_batch);
            slot.groups.try_reserve(dealt.len()).map_err(no_memory)?;
            slot.groups.extend(dealt);
        }
        self.turn = (self.turn + self.pass.len()) % global_batch;
        Ok(())
    }
}

impl Player for Reference {
    fn steps(&self) -> u64 {
        self.steps
    }

    fn skip(&mut self, input: &SequenceInput, steps: u64) -> Result<()> {
        (0..steps).try_for_each(|_| self.advance(input))
    }

    fn step(&mut self, input: &SequenceInput, batch: &mut [i64], starts: &mut [u8]) -> Result<()> {
        let step = self.steps;
        self.advance(input)?;
        for (i, Slot { frames, .. }) in self.slots.iter().enumerate() {
            let frame = frames.end - (self.ends.get(i) - step) as usize;
            batch[i] = input.groups.member(frame) as i64;
            if let Some(start) = starts.get_mut(i) {
                *start = u8::from(frame == frames.start);
            }
        }
        Ok(())
    }
}
