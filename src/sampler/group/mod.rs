//! The group sampler: shuffled epochs in which each batch comes from one group.
//!
//! An epoch is a pure function of the sampler and the epoch's number. Each group is shuffled and
//! padded to whole global batches, and the batches of all groups are shuffled together.
//!
//! - `layout`: which group each batch belongs to before the shuffle.
//! - `elastic` and `reference`: the two ways to shuffle.

mod elastic;
mod layout;
mod reference;

use self::layout::{EpochLayout, EpochSlice};
use super::groups::{SampleGroups, SampleIndex};
use super::options::{Order, SamplerOptions, positive};
use super::state::OrderSettings;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};

pub(crate) struct GroupSampler {
    epochs: AnyEpochLayout,
    options: SamplerOptions,
    settings: OrderSettings,
}

/// Samples and batches are numbered in 32 bits where they fit.
enum AnyEpochLayout {
    U32(EpochLayout<u32>),
    Usize(EpochLayout<usize>),
}

impl GroupSampler {
    pub(crate) fn new(flags: &Array, options: SamplerOptions) -> Result<Self> {
        let fits = |count| u32::try_from(count).is_ok();
        if fits(flags.len()) {
            let epochs = EpochLayout::new(SampleGroups::new(flags)?, options.layout)?;
            if fits(epochs.batches()) {
                return Self::of(epochs, AnyEpochLayout::U32, options);
            }
        }
        Self::wide(SampleGroups::new(flags)?, options)
    }

    /// As if from `samples` equal flags.
    pub(crate) fn new_count(samples: i64, options: SamplerOptions) -> Result<Self> {
        ensure!(
            options.order != Some(Order::Reference),
            InvalidArgument,
            "a sample count ({samples}) can stand for the flags only in the elastic order; \
             for the reference order, pass that many zeros"
        );
        let options = SamplerOptions { order: Some(Order::Elastic), ..options };
        Self::wide(SampleGroups::single(positive("the sample count", samples)?), options)
    }

    /// The sampler that billions of samples get.
    pub(super) fn wide(groups: SampleGroups<usize>, options: SamplerOptions) -> Result<Self> {
        Self::of(EpochLayout::new(groups, options.layout)?, AnyEpochLayout::Usize, options)
    }

    fn of<N: SampleIndex>(
        epochs: EpochLayout<N>,
        width: fn(EpochLayout<N>) -> AnyEpochLayout,
        options: SamplerOptions,
    ) -> Result<Self> {
        let settings = OrderSettings::new("group", options, epochs.groups.fingerprint()?);
        Ok(Self { epochs: width(epochs), options, settings })
    }

    /// This rank's samples per epoch, padding included.
    pub(crate) fn length(&self) -> usize {
        match &self.epochs {
            AnyEpochLayout::U32(epochs) => epochs.len(),
            AnyEpochLayout::Usize(epochs) => epochs.len(),
        }
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.options.layout.batch_size
    }

    /// The order in force, which a restore may change.
    pub(crate) fn order(&self) -> Order {
        self.settings.order()
    }

    /// Writes all of this rank's samples in an epoch, as [`Self::slice`] does.
    pub(crate) fn epoch(
        &self,
        epoch: u64,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        self.write(epoch, 0, self.length(), indices, padding)
    }

    /// Fills `indices` with this rank's samples from `position` on, and `padding` with which of
    /// them are repeats that only fill a batch.
    pub(crate) fn slice(
        &self,
        epoch: u64,
        position: i64,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        let count = match indices.as_ref().or(padding.as_ref()) {
            Some(output) => output.vector_len()?,
            None => 0,
        };
        self.write(epoch, position, count, indices, padding)
    }

    fn write(
        &self,
        epoch: u64,
        position: i64,
        count: usize,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        let first = self.position(position)?;
        let len = self.length();
        ensure!(
            count <= len - first,
            InvalidArgument,
            "{count} samples from position {first} pass the end of this rank's epoch, which has {len}"
        );
        let indices = indices.map(|out| out.into_slice(&[count])).transpose()?;
        let padding = padding.map(|out| out.into_bytes(DType::Bool, &[count])).transpose()?;
        let part = EpochSlice { seed: self.options.seed, epoch, first, indices, padding };
        match (&self.epochs, self.settings.order()) {
            (AnyEpochLayout::U32(epochs), Order::Reference) => epochs.reference(part),
            (AnyEpochLayout::Usize(epochs), Order::Reference) => epochs.reference(part),
            (AnyEpochLayout::U32(epochs), Order::Elastic) => epochs.elastic(part),
            (AnyEpochLayout::Usize(epochs), Order::Elastic) => epochs.elastic(part),
        }
    }

    fn position(&self, position: i64) -> Result<usize> {
        let len = self.length();
        usize::try_from(position).ok().filter(|&position| position <= len).ok_or_else(|| {
            error!(InvalidArgument, "position is {position}, but must be from 0 to {len}")
        })
    }

    /// The state after `position` of this rank's samples in `epoch`.
    pub(crate) fn save(&self, epoch: u64, position: i64) -> Result<String> {
        let position = self.position(position)?;
        let batch_size = self.options.layout.batch_size;
        let step = position / batch_size;
        let offset = position % batch_size;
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
        let step = state.number("step")?;
        let offset = state.number("offset")?;
        let unit = state.number("offset_of")?;
        let batch_size = self.options.layout.batch_size as u64;
        ensure!(
            offset == 0 || unit == batch_size,
            InvalidArgument,
            "the state was saved {offset} samples into a batch of {unit}, but this sampler's \
             batch_size is {batch_size}; only a state saved between batches fits another"
        );
        let position = step.saturating_mul(batch_size).saturating_add(offset);
        let len = self.length();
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
