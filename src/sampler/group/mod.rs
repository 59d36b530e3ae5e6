//! The group sampler: shuffled epochs in which each batch comes from one group.
//!
//! An epoch is a pure function of the sampler and the epoch's number. Each group is shuffled and
//! padded to whole global batches, and the batches of all groups are shuffled together. The padded
//! list is never built: a position in it leads to a group, and wraps around within that group.

mod elastic;
mod layout;
mod reference;

use self::layout::{Part, Plan};
use super::groups::{Groups, Number};
use super::options::{Deal, Order, positive};
use super::state::Settings;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};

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
