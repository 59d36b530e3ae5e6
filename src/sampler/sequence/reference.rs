//! The sequence sampler's reference order, which is that of StreamPETR's sampler.
//!
//! All ranks draw the same stream of groups, whose entries go to the slots of all ranks in turn. A
//! slot whose piece has ended reads its next group, and takes a piece from its rank's queue for
//! that group.

use std::collections::VecDeque;
use std::ops::Range;

use super::allocate::{PURPOSE, defaults, no_memory};
use super::calendar_queue::CalendarQueue;
use super::piece_queues::PieceQueues;
use super::player::{Player, SequenceInput};
use crate::error::Result;
use crate::host::memory;
use crate::sampler::options::{BatchLayout, SamplerOptions};
use crate::sampler::randperm::TorchGenerator;

#[derive(Default)]
struct ReferenceSlot {
    /// Its piece, as places among the members.
    frames: Range<usize>,
    /// Its entries of the group stream that are drawn and not yet read, as [`PieceQueues::places`].
    groups: VecDeque<usize>,
}

pub(super) struct ReferencePlayer {
    steps: u64,
    slots: Vec<ReferenceSlot>,
    /// When their pieces end.
    ends: CalendarQueue,
    /// A buffer for the slots that need a piece.
    vacant: Vec<usize>,
    /// Draws the group stream, which is the same on all ranks.
    group_stream: TorchGenerator,
    /// The global slot that the stream's next entry goes to.
    next_slot: usize,
    /// A buffer for a permutation of the groups.
    permutation: Vec<usize>,
    queues: PieceQueues,
}

impl ReferencePlayer {
    pub(super) fn new(input: &SequenceInput) -> Result<Self> {
        let SequenceInput { groups, cuts, options: SamplerOptions { layout, seed, .. }, .. } =
            input;
        let cut_seed = seed.wrapping_add(cuts.seed_offset).wrapping_add(layout.rank as u64);
        Ok(Self {
            steps: 0,
            slots: defaults(layout.batch_size)?,
            ends: CalendarQueue::new(layout.batch_size)?,
            vacant: defaults(layout.batch_size)?,
            group_stream: TorchGenerator::new(*seed),
            next_slot: 0,
            permutation: memory::zeroed(groups.count(), PURPOSE)?,
            queues: PieceQueues::new(input, TorchGenerator::new(cut_seed))?,
        })
    }

    /// Gives every slot a frame for one more step.
    fn advance(&mut self, input: &SequenceInput) -> Result<()> {
        let count = input.cuts.at(self.steps);
        for i in 0..self.ends.take(self.steps, &mut self.vacant).len() {
            let slot = self.vacant[i];
            if self.slots[slot].groups.is_empty() {
                self.distribute_pass(input)?;
            }
            let ReferenceSlot { frames, groups } = &mut self.slots[slot];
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

    /// Slots read the stream at their own pace, so each pass over the groups is distributed to them
    /// when the fastest needs it. A pass is no shorter than the global batch, so it reaches all.
    #[inline(never)]
    fn distribute_pass(&mut self, input: &SequenceInput) -> Result<()> {
        let BatchLayout { batch_size, rank, global_batch, .. } = input.options.layout;
        self.permutation.copy_from_slice(&self.queues.places);
        self.group_stream.shuffle(&mut self.permutation);
        for (slot, global_slot) in self.slots.iter_mut().zip(rank * batch_size..) {
            let first = (global_slot + global_batch - self.next_slot) % global_batch;
            let dealt = self.permutation[first..].iter().step_by(global_batch);
            slot.groups.try_reserve(dealt.len()).map_err(no_memory)?;
            slot.groups.extend(dealt);
        }
        self.next_slot = (self.next_slot + self.permutation.len()) % global_batch;
        Ok(())
    }
}

impl Player for ReferencePlayer {
    fn steps(&self) -> u64 {
        self.steps
    }

    fn skip(&mut self, input: &SequenceInput, steps: u64) -> Result<()> {
        (0..steps).try_for_each(|_| self.advance(input))
    }

    fn step(&mut self, input: &SequenceInput, batch: &mut [i64], starts: &mut [u8]) -> Result<()> {
        let step = self.steps;
        self.advance(input)?;
        for (i, ReferenceSlot { frames, .. }) in self.slots.iter().enumerate() {
            let frame = frames.end - (self.ends.get(i) - step) as usize;
            batch[i] = input.groups.member(frame) as i64;
            if let Some(start) = starts.get_mut(i) {
                *start = u8::from(frame == frames.start);
            }
        }
        Ok(())
    }
}
