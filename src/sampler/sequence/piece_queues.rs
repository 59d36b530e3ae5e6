//! Each group's queue of pieces, in the reference order.
//!
//! A replay visits the groups at random, so all that a visit needs lies side by side, at a place
//! that stands for the group and can be prefetched.

use std::ops::Range;

use super::allocate::PURPOSE;
use super::cuts::{count_up, pieces};
use super::player::SequenceInput;
use crate::error::Result;
use crate::host::memory;
use crate::sampler::randperm::TorchGenerator;
use crate::simd::copy::prefetch;

/// The entries of a group before its pieces.
const HEAD: usize = 2;

pub(super) struct PieceQueues {
    /// For each group: its frames, which of its pieces are yet to be played, and room for those.
    entries: Vec<Range<usize>>,
    /// Where each group's entries start.
    pub(super) places: Vec<usize>,
    cut_generator: TorchGenerator,
    /// 0, 1, 2 and so on between cuts, for the frames of any group.
    offsets: Vec<usize>,
}

impl PieceQueues {
    pub(super) fn new(input: &SequenceInput, cut_generator: TorchGenerator) -> Result<Self> {
        let SequenceInput { groups, cuts, .. } = input;
        let all = (0..groups.count()).map(|group| groups.range(group));
        let buffer = |frames: &Range<usize>| HEAD + cuts.most().min(frames.len());
        let mut entries =
            memory::with_capacity(all.clone().map(|frames| buffer(&frames)).sum(), PURPOSE)?;
        let mut places = memory::with_capacity(groups.count(), PURPOSE)?;
        for frames in all {
            let place = entries.len();
            let buffer = buffer(&frames);
            places.push(place);
            entries.push(frames);
            entries.resize(place + buffer, 0..0);
        }
        let mut offsets = memory::zeroed(groups.largest_size(), PURPOSE)?;
        count_up(&mut offsets);
        Ok(Self { entries, places, cut_generator, offsets })
    }

    /// Starts loading a group's entries as far as its second piece.
    pub(super) fn prefetch(&self, place: usize) {
        for entry in [place, place + HEAD + 1] {
            prefetch(self.entries.as_ptr().wrapping_add(entry).cast());
        }
    }

    /// The group's next piece. If it has none, it is first cut into at most `count`.
    #[inline]
    pub(super) fn take(&mut self, place: usize, count: usize) -> Range<usize> {
        let [frames, left, queue @ ..] = &mut self.entries[place..] else {
            unreachable!("a group has its head")
        };
        if left.start == left.end {
            let count = count.min(frames.len());
            let offsets = &mut self.offsets[..frames.len()];
            let queue = &mut queue[..count];
            let picked = self.cut_generator.shuffle_front_and_skip(offsets, count);
            // Past the picked offsets, only the places that they came from have changed.
            let (front, rest) = offsets.split_at_mut(picked);
            for &offset in front.iter().filter(|&&offset| offset >= picked) {
                rest[offset - picked] = offset;
            }
            // The pieces start at 0 and at the first `count - 1` other offsets.
            let starts = &mut front[..count];
            let zero = starts.iter().position(|&start| start == 0).unwrap_or(count - 1);
            starts[zero] = starts[0];
            starts[0] = 0;
            for (buffer, piece) in queue.iter_mut().zip(pieces(frames.clone(), starts)) {
                *buffer = piece;
            }
            count_up(front);
            self.cut_generator.shuffle_front_and_skip(queue, count);
            *left = 0..count;
        }
        queue[left.next().expect("a group has at least one piece")].clone()
    }
}
