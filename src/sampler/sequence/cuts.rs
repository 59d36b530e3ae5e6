//! How a scene is cut into pieces: how many there are at each step, and the frames of each, given
//! the offsets at which they start.

use std::ops::Range;

use crate::error::{Result, error};
use crate::sampler::options::positive;

/// How groups are cut into pieces.
#[derive(Clone, Copy)]
pub(crate) struct Cuts {
    pub(crate) pieces: usize,
    pub(crate) warmup_pieces: usize,
    pub(crate) warmup_steps: u64,
    /// Added to the seed of the reference order's cut generator.
    pub(crate) seed_offset: u64,
}

impl Cuts {
    pub(crate) fn new(
        pieces: i64,
        warmup_pieces: i64,
        warmup_steps: i64,
        seed_offset: u64,
    ) -> Result<Self> {
        Ok(Self {
            pieces: positive("pieces", pieces)?,
            warmup_pieces: positive("warmup_pieces", warmup_pieces)?,
            warmup_steps: step_count("warmup_steps", warmup_steps)?,
            seed_offset,
        })
    }

    pub(super) fn most(self) -> usize {
        self.at(0).max(self.pieces)
    }

    pub(super) fn at(self, step: u64) -> usize {
        if step < self.warmup_steps { self.warmup_pieces } else { self.pieces }
    }
}

pub(super) fn step_count(name: &str, value: i64) -> Result<u64> {
    value
        .try_into()
        .map_err(|_| error!(InvalidArgument, "{name} is {value}, but must be at least 0"))
}

/// The pieces of `frames` that start at `offsets`, the first of which is 0, in ascending order.
#[inline]
pub(super) fn pieces(
    frames: Range<usize>,
    offsets: &mut [usize],
) -> impl Iterator<Item = Range<usize>> {
    offsets[1..].sort_unstable();
    (0..offsets.len()).map(move |i| {
        let end = offsets.get(i + 1).map_or(frames.end, |next| frames.start + next);
        frames.start + offsets[i]..end
    })
}

pub(super) fn count_up(buffer: &mut [usize]) -> &mut [usize] {
    buffer.iter_mut().enumerate().for_each(|(i, item)| *item = i);
    buffer
}
