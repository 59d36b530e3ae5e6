//! The sequence sampler's elastic order.
//!
//! Every rank follows the same [`GroupSchedule`] for the slots of all ranks, and cuts only its own
//! slots' scenes into pieces. The cuts depend on the seed, the scene and its first step alone, so a
//! seek need not replay them.

use std::ops::Range;

use super::allocate::{PURPOSE, defaults, no_memory};
use super::cuts::{count_up, pieces};
use super::player::{Player, SequenceInput};
use super::schedule::{GroupSchedule, ScheduledGroup};
use crate::error::Result;
use crate::host::memory;
use crate::random::{KeyedRng, Purpose};

/// How one of this rank's slots plays its group.
#[derive(Default)]
struct ElasticSlot {
    /// The step at which the group of `pieces` ends.
    end: u64,
    /// Those not yet over, as places among the members, the current one last.
    pieces: Vec<Range<usize>>,
    /// The step at which the current one started.
    since: u64,
}

pub(super) struct ElasticPlayer {
    schedule: GroupSchedule,
    slots: Vec<ElasticSlot>,
    /// A buffer for any group's offsets.
    scratch: Vec<usize>,
}

impl ElasticPlayer {
    pub(super) fn new(input: &SequenceInput) -> Result<Self> {
        let SequenceInput { groups, options, .. } = input;
        let passes = KeyedRng::new(options.seed, Purpose::Passes);
        Ok(Self {
            schedule: GroupSchedule::new(groups.count(), options.layout.global_batch, passes)?,
            slots: defaults(options.layout.batch_size)?,
            scratch: memory::zeroed(groups.largest_size(), PURPOSE)?,
        })
    }
}

impl ElasticSlot {
    /// Cuts the group into pieces, by choices that depend on nothing played before.
    fn begin(
        &mut self,
        input: &SequenceInput,
        scheduled: ScheduledGroup,
        buffer: &mut [usize],
    ) -> Result<()> {
        let frames = input.groups.range(scheduled.group);
        self.end = scheduled.end;
        self.since = scheduled.end - frames.len() as u64;
        let rng = |purpose| {
            KeyedRng::new(input.options.seed, purpose)
                .branch(self.since as usize)
                .branch(scheduled.group)
        };
        let count = input.cuts.at(self.since).min(frames.len());
        let offsets = count_up(&mut buffer[..frames.len()]);
        rng(Purpose::Cuts).shuffle_front(&mut offsets[1..], count - 1);
        self.pieces.clear();
        self.pieces.try_reserve_exact(count).map_err(no_memory)?;
        self.pieces.extend(pieces(frames, &mut offsets[..count]));
        rng(Purpose::Pieces).shuffle_front(&mut self.pieces, count);
        self.pieces.reverse();
        Ok(())
    }

    /// The place among the members of the frame at `step`, which is before `end`.
    fn frame(&mut self, step: u64) -> usize {
        loop {
            let piece = self.pieces.last().expect("the pieces cover the group");
            match (step - self.since) as usize {
                played if played < piece.len() => return piece.start + played,
                _ => self.since += piece.len() as u64,
            }
            self.pieces.pop();
        }
    }
}

impl Player for ElasticPlayer {
    fn steps(&self) -> u64 {
        self.schedule.step
    }

    fn skip(&mut self, input: &SequenceInput, steps: u64) -> Result<()> {
        (0..steps).for_each(|_| self.schedule.advance(&input.groups));
        Ok(())
    }

    fn step(&mut self, input: &SequenceInput, batch: &mut [i64], starts: &mut [u8]) -> Result<()> {
        let step = self.schedule.step;
        self.schedule.advance(&input.groups);
        let first = input.options.layout.rank * batch.len();
        for (i, slot) in self.slots.iter_mut().enumerate() {
            let scheduled = self.schedule.scheduled(first + i);
            if slot.end != scheduled.end {
                slot.begin(input, scheduled, &mut self.scratch)?;
            }
            batch[i] = input.groups.member(slot.frame(step)) as i64;
            if let Some(start) = starts.get_mut(i) {
                *start = u8::from(slot.since == step);
            }
        }
        Ok(())
    }
}
