//! The group sampler's reference order, which is that of MMDetection's `DistributedGroupSampler`.
//!
//! One stream of PyTorch's permutations shuffles each group, and then the batches of all ranks.
//! Each call therefore shuffles the whole epoch.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::layout::{EpochLayout, ITEMS_PER_TASK, look_up, wrapped};
use crate::error::Result;
use crate::host::scratch::Scratch;
use crate::host::{memory, parallel};
use crate::sampler::epoch_order::EpochSlice;
use crate::sampler::groups::SampleIndex;
use crate::sampler::interruptible;
use crate::sampler::randperm::TorchGenerator;

/// Work that one thread does from one state of the generator.
enum ShuffleTask<'a, N> {
    Members(Range<usize>, &'a mut [N]),
    Batches(&'a mut [N]),
}

impl<N: SampleIndex> EpochLayout<N> {
    fn own_batches(&self) -> Range<usize> {
        self.layout.rank * self.steps()..(self.layout.rank + 1) * self.steps()
    }

    pub(super) fn reference(&self, part: EpochSlice) -> Result<()> {
        let EpochSlice { place, indices, padding, .. } = part;
        let first = self.position(place);
        // Faulting in fresh pages would take a third of the time.
        let allocate = |len: usize, purpose: &str| {
            Scratch::new(len.saturating_mul(size_of::<N>())).map_err(|error| error.about(purpose))
        };
        let mut batches = allocate(self.batches(), "shuffling the batches of all ranks")?;
        let mut order = None;
        if !indices.is_empty() {
            order = Some(allocate(self.groups.samples(), "shuffling the samples")?);
        }
        let batches: &mut [N] = cast_slice_mut(&mut batches);
        let mut order: Option<&mut [N]> = order.as_deref_mut().map(cast_slice_mut);
        let generator = TorchGenerator::new(self.seed.wrapping_add(place.epoch));
        self.shuffle(generator, order.as_deref_mut(), batches)?;

        let batches = &batches[self.own_batches()];
        let batch_at = |step: usize| batches[step].get();
        if let Some(order) = order {
            self.fill(first, indices, batch_at, |group, offsets, out| {
                let group = self.groups.range(group);
                for (out, offset) in out.iter_mut().zip(offsets) {
                    *out = (group.start + wrapped(offset, group.len())) as i64;
                }
            })?;
            look_up(indices, |place| order[place].get())?;
        }
        self.mark_padding(first, padding, batch_at)
    }

    /// Shuffles each group's members into `order`, if that is wanted, and the batches' numbers
    /// into `batches`.
    ///
    /// All draw on one stream, but how much each takes is known beforehand, and skipping is far
    /// cheaper than shuffling. So each task skips to its own part of the stream.
    fn shuffle(
        &self,
        generator: TorchGenerator,
        order: Option<&mut [N]>,
        batches: &mut [N],
    ) -> Result<()> {
        let mut tasks = match order {
            Some(order) => self.split(order)?,
            None => Vec::new(),
        };
        tasks.push(ShuffleTask::Batches(batches));
        let count = self.groups.count();
        // A thread's state is its generator and the group at which that stands. Tasks come in
        // order, so it only ever moves forward.
        let work = |(generator, next): &mut (TorchGenerator, usize), task: ShuffleTask<N>| {
            let Range { start, end } = match &task {
                ShuffleTask::Members(groups, _) => groups.clone(),
                ShuffleTask::Batches(_) => count..count,
            };
            interruptible::for_each(start - *next, |skipped| {
                generator.skip(self.groups.range(*next + skipped).len());
            })?;
            *next = end;
            match task {
                ShuffleTask::Members(mut groups, mut order) => groups.try_for_each(|group| {
                    let members = &self.groups.members[self.groups.range(group)];
                    let shuffled = order.split_off_mut(..members.len()).expect("split by groups");
                    shuffled.copy_from_slice(members);
                    generator.shuffle_front(shuffled, members.len())
                }),
                ShuffleTask::Batches(batches) => {
                    interruptible::for_each(batches.len(), |i| batches[i] = N::new(i))?;
                    generator.shuffle_front(batches, self.own_batches().end)
                }
            }
        };
        parallel::fold(tasks.into_iter(), || Ok((generator.clone(), 0)), work).map(drop)
    }

    /// Cuts `order` between groups, into tasks that are not too small.
    fn split<'a>(&self, mut order: &'a mut [N]) -> Result<Vec<ShuffleTask<'a, N>>> {
        // With room for a last short task, and for that of the batches.
        let mut tasks =
            memory::with_capacity(order.len() / ITEMS_PER_TASK + 2, "shuffling the samples")?;
        let mut first = 0;
        interruptible::for_each(self.groups.count(), |last| {
            let len = self.groups.range(last).end - self.groups.range(first).start;
            if len >= ITEMS_PER_TASK || len == order.len() {
                let part = order.split_off_mut(..len).expect("the groups add up to the order");
                tasks.push(ShuffleTask::Members(first..last + 1, part));
                first = last + 1;
            }
        })?;
        Ok(tasks)
    }
}
