//! Maps a position in an epoch to a group, and to an offset in that group.
//!
//! Before they are shuffled, the batches of all groups lie end to end, each group padded to whole
//! global batches, or cut down to them. That list is never built. A binary search finds a batch's
//! group, and an offset past the group's end wraps around to its start.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::host::{memory, parallel};
use crate::sampler::epoch_order::GroupOptions;
use crate::sampler::groups::{SampleGroups, SampleIndex};
use crate::sampler::interruptible;
use crate::sampler::options::{BatchLayout, SamplerOptions};
use crate::sampler::place::Place;

/// Elements that are worth a task of their own.
pub(super) const ITEMS_PER_TASK: usize = 1 << 16;

/// What all epochs have in common.
pub(super) struct EpochLayout<N> {
    pub(super) groups: SampleGroups<N>,
    pub(super) layout: BatchLayout,
    pub(super) seed: u64,
    pub(super) shuffles: bool,
    /// Each group's first batch before batches are shuffled, and the number of batches.
    first_batch: Vec<usize>,
}

impl<N: SampleIndex> EpochLayout<N> {
    pub(super) fn new(
        groups: SampleGroups<N>,
        own: GroupOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        let SamplerOptions { layout, seed, .. } = options;
        let BatchLayout { batch_size, world_size, global_batch, .. } = layout;
        let mut first_batch = memory::zeroed(groups.count() + 1, "the batches of each group")?;
        let mut padded = 0usize;
        interruptible::for_each(groups.count(), |group| {
            let size = groups.range(group).len();
            let size = match own.drop_last {
                true => Some(size - size % global_batch),
                false => size.checked_next_multiple_of(global_batch),
            };
            padded = padded.saturating_add(size.unwrap_or(usize::MAX));
            first_batch[group + 1] = padded / batch_size;
        })?;
        ensure!(
            padded <= isize::MAX as usize / 8,
            InvalidArgument,
            "an epoch of {} samples, with each group padded to a multiple of batch_size \
             {batch_size} times world_size {world_size}, is too large: it cannot be addressed",
            groups.samples()
        );
        ensure!(
            padded > 0,
            InvalidArgument,
            "drop_last leaves no batch, since the largest group has {} samples, fewer than \
             batch_size {batch_size} times world_size {world_size}; use a smaller batch",
            groups.largest_size()
        );
        Ok(Self { groups, layout, seed, shuffles: own.shuffle, first_batch })
    }

    /// The batches in an epoch, over all ranks.
    pub(super) fn batches(&self) -> usize {
        self.first_batch[self.groups.count()]
    }

    pub(super) fn steps(&self) -> usize {
        self.batches() / self.layout.world_size
    }

    /// This rank's samples before a place in its epoch.
    pub(super) fn position(&self, place: Place) -> usize {
        place.step as usize * self.layout.batch_size + place.offset as usize
    }

    /// Calls `write(group, offsets, part)` for each batch's part of `out`, which starts at position
    /// `first`. `batch_at(step)` is this rank's batch, and `offsets` are places in the padded
    /// group.
    pub(super) fn fill<T: Send>(
        &self,
        first: usize,
        out: &mut [T],
        batch_at: impl Fn(usize) -> usize + Sync,
        write: impl Fn(usize, Range<usize>, &mut [T]) + Sync,
    ) -> Result<()> {
        let batch_size = self.layout.batch_size;
        parallel::for_each(out.chunks_mut(ITEMS_PER_TASK).enumerate(), |(task, mut out)| {
            let position = first + task * ITEMS_PER_TASK;
            let mut step = position / batch_size;
            let mut within = position % batch_size;
            while !out.is_empty() {
                let batch = batch_at(step);
                let group = self.first_batch.partition_point(|&first| first <= batch) - 1;
                let offset = (batch - self.first_batch[group]) * batch_size + within;
                let (part, rest) = out.split_at_mut(out.len().min(batch_size - within));
                write(group, offset..offset + part.len(), part);
                out = rest;
                step += 1;
                within = 0;
            }
            Ok(())
        })
    }

    pub(super) fn mark_padding(
        &self,
        first: usize,
        padding: &mut [u8],
        batch_at: impl Fn(usize) -> usize + Sync,
    ) -> Result<()> {
        self.fill(first, padding, batch_at, |group, offsets, out| {
            let size = self.groups.range(group).len();
            out.iter_mut().zip(offsets).for_each(|(out, offset)| *out = u8::from(offset >= size));
        })
    }
}

/// Turns places among the members into samples. In a loop of their own, these scattered reads
/// overlap.
pub(super) fn look_up(places: &mut [i64], sample: impl Fn(usize) -> usize + Sync) -> Result<()> {
    parallel::for_each(places.chunks_mut(ITEMS_PER_TASK), |places| {
        places.iter_mut().for_each(|place| *place = sample(*place as usize) as i64);
        Ok(())
    })
}

/// Where a place in a padded group leads in the group itself.
pub(super) fn wrapped(offset: usize, size: usize) -> usize {
    if offset < size { offset } else { offset % size }
}
