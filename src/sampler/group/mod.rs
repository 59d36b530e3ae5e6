//! The group sampler: shuffled epochs in which each batch comes from one group.
//!
//! An epoch is a pure function of the sampler and the epoch's number. Each group is shuffled and
//! padded to whole global batches, and the batches of all groups are shuffled together. The padded
//! list is never built: a position in it leads to a group, and wraps around within that group.

mod elastic;
mod reference;

use std::ops::Range;

use super::groups::{Groups, Number};
use super::interruptible;
use super::share::{Deal, Order, Share, positive};
use super::state::Settings;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::{memory, parallel};

/// Elements that are worth a task of their own.
const TASK: usize = 1 << 16;

pub(crate) struct GroupSampler {
    plan: Width,
    deal: Deal,
    settings: Settings,
}

enum Width {
    Narrow(Plan<u32>),
    Wide(Plan<usize>),
}

impl GroupSampler {
    pub(crate) fn new(flags: &Array, deal: Deal) -> Result<Self> {
        let fits = |count| u32::try_from(count).is_ok();
        let narrow = fits(flags.len()).then(|| Plan::new(Groups::new(flags)?, deal.share));
        match narrow.transpose()?.filter(|plan| fits(plan.batches())) {
            Some(plan) => Self::of(plan, Width::Narrow, deal),
            None => Self::wide(Groups::new(flags)?, deal),
        }
    }

    /// As if from `samples` equal flags.
    pub(crate) fn from_count(samples: i64, deal: Deal) -> Result<Self> {
        ensure!(
            deal.order != Some(Order::Reference),
            InvalidArgument,
            "a sample count ({samples}) can stand for the flags only in the elastic order; \
             for the reference order, pass that many zeros"
        );
        let deal = Deal { order: Some(Order::Elastic), ..deal };
        Self::wide(Groups::single(positive("the sample count", samples)?), deal)
    }

    /// The sampler that billions of samples get.
    pub(super) fn wide(groups: Groups<usize>, deal: Deal) -> Result<Self> {
        Self::of(Plan::new(groups, deal.share)?, Width::Wide, deal)
    }

    fn of<N: Number>(plan: Plan<N>, width: fn(Plan<N>) -> Width, deal: Deal) -> Result<Self> {
        let settings = Settings::new("group", deal, plan.groups.identity()?);
        Ok(Self { plan: width(plan), deal, settings })
    }

    /// This rank's samples per epoch, padding included.
    pub(crate) fn len(&self) -> usize {
        match &self.plan {
            Width::Narrow(plan) => plan.len(),
            Width::Wide(plan) => plan.len(),
        }
    }

    /// Writes `count` of this rank's samples from `position` on, and which of them are repeats that
    /// only fill a batch.
    pub(crate) fn slice(
        &self,
        epoch: u64,
        position: i64,
        count: usize,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        let (first, len) = (self.position(position)?, self.len());
        ensure!(
            count <= len - first,
            InvalidArgument,
            "{count} samples from position {first} pass the end of this rank's epoch, which has {len}"
        );
        let indices = indices.map(|out| out.into_slice(&[count])).transpose()?;
        let padding = padding.map(|out| out.into_bytes(DType::Bool, &[count])).transpose()?;
        let part = Part { seed: self.deal.seed, epoch, first, indices, padding };
        match (&self.plan, self.settings.order()) {
            (Width::Narrow(plan), Order::Reference) => plan.reference(part),
            (Width::Wide(plan), Order::Reference) => plan.reference(part),
            (Width::Narrow(plan), Order::Elastic) => plan.elastic(part),
            (Width::Wide(plan), Order::Elastic) => plan.elastic(part),
        }
    }

    fn position(&self, position: i64) -> Result<usize> {
        let len = self.len();
        usize::try_from(position).ok().filter(|&position| position <= len).ok_or_else(|| {
            error!(InvalidArgument, "position is {position}, but must be from 0 to {len}")
        })
    }

    /// The state after `position` of this rank's samples in `epoch`.
    pub(crate) fn save(&self, epoch: u64, position: i64) -> Result<String> {
        let (position, batch_size) = (self.position(position)?, self.deal.share.batch_size);
        let (step, offset) = (position / batch_size, position % batch_size);
        // Whole steps mean the same on every world. A part of one needs to say of what.
        let unit = if offset > 0 { batch_size } else { 0 };
        Ok(self.settings.save(&[
            ("epoch", epoch),
            ("step", step as u64),
            ("offset", offset as u64),
            ("offset_of", unit as u64),
        ]))
    }

    /// The epoch and this rank's position in it. Later calls give the state's order.
    pub(crate) fn restore(&self, state: &[u8]) -> Result<(u64, i64)> {
        let (state, order) = self.settings.restore(state)?;
        let (step, offset) = (state.number("step")?, state.number("offset")?);
        let (unit, batch_size) = (state.number("offset_of")?, self.deal.share.batch_size as u64);
        ensure!(
            offset == 0 || unit == batch_size,
            InvalidArgument,
            "the state was saved {offset} samples into a batch of {unit}, but this sampler's \
             batch_size is {batch_size}; only a state saved between batches fits another"
        );
        let (position, len) = (step.saturating_mul(batch_size).saturating_add(offset), self.len());
        ensure!(
            offset < batch_size && position <= len as u64,
            BadFormat,
            "the state's step is {step} and its offset {offset}, but an epoch has {} steps of \
             {batch_size} samples",
            len as u64 / batch_size
        );
        let epoch = state.number("epoch")?;
        self.settings.set_order(order);
        Ok((epoch, position as i64))
    }
}

/// The part of an epoch that a call asks for. Outputs have the same length.
struct Part<'a> {
    seed: u64,
    epoch: u64,
    first: usize,
    indices: Option<&'a mut [i64]>,
    padding: Option<&'a mut [u8]>,
}

/// What all epochs have in common.
struct Plan<N> {
    groups: Groups<N>,
    share: Share,
    /// Each group's first batch before batches are shuffled, and the number of batches.
    first_batch: Vec<usize>,
}

impl<N: Number> Plan<N> {
    fn new(groups: Groups<N>, share: Share) -> Result<Self> {
        let Share { batch_size, world_size, global_batch, .. } = share;
        let mut first_batch = memory::zeroed(groups.count() + 1, "the batches of each group")?;
        let mut padded = 0usize;
        interruptible::for_each(groups.count(), |group| {
            let size = groups.range(group).len().checked_next_multiple_of(global_batch);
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
        Ok(Self { groups, share, first_batch })
    }

    /// The batches in an epoch, over all ranks.
    fn batches(&self) -> usize {
        self.first_batch[self.groups.count()]
    }

    fn steps(&self) -> usize {
        self.batches() / self.share.world_size
    }

    fn len(&self) -> usize {
        self.steps() * self.share.batch_size
    }

    /// Calls `write(group, offsets, part)` for each batch's part of `out`, which starts at position
    /// `first`. `batch_at(step)` is this rank's batch, and `offsets` are places in the padded group.
    fn fill<T: Send>(
        &self,
        first: usize,
        out: &mut [T],
        batch_at: impl Fn(usize) -> usize + Sync,
        write: impl Fn(usize, Range<usize>, &mut [T]) + Sync,
    ) -> Result<()> {
        let batch_size = self.share.batch_size;
        parallel::for_each(out.chunks_mut(TASK).enumerate(), |(task, mut out)| {
            let position = first + task * TASK;
            let (mut step, mut within) = (position / batch_size, position % batch_size);
            while !out.is_empty() {
                let batch = batch_at(step);
                let group = self.first_batch.partition_point(|&first| first <= batch) - 1;
                let offset = (batch - self.first_batch[group]) * batch_size + within;
                let (part, rest) = out.split_at_mut(out.len().min(batch_size - within));
                write(group, offset..offset + part.len(), part);
                (out, step, within) = (rest, step + 1, 0);
            }
            Ok(())
        })
    }

    fn mark_padding(
        &self,
        first: usize,
        padding: Option<&mut [u8]>,
        batch_at: impl Fn(usize) -> usize + Sync,
    ) -> Result<()> {
        self.fill(first, padding.unwrap_or_default(), batch_at, |group, offsets, out| {
            let size = self.groups.range(group).len();
            out.iter_mut().zip(offsets).for_each(|(out, offset)| *out = u8::from(offset >= size));
        })
    }
}

/// Turns places among the members into samples. In a loop of their own, these scattered reads
/// overlap.
fn look_up(places: &mut [i64], sample: impl Fn(usize) -> usize + Sync) -> Result<()> {
    parallel::for_each(places.chunks_mut(TASK), |places| {
        places.iter_mut().for_each(|place| *place = sample(*place as usize) as i64);
        Ok(())
    })
}

/// Where a place in a padded group leads in the group itself.
fn wrapped(offset: usize, size: usize) -> usize {
    if offset < size { offset } else { offset % size }
}
