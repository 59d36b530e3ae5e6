//! The group sampler: shuffled epochs in which each batch comes from one group.
//!
//! An epoch is a pure function of the sampler and the epoch's number. Each group is shuffled and
//! padded to whole global batches, and the batches of all groups are shuffled together.
//!
//! - `layout`: which group each batch belongs to before the shuffle.
//! - `elastic` and `reference`: the two ways to shuffle.
//! - `positions`: places as counts of samples, which `rowfeed_group_sampler_*` take.

mod elastic;
mod layout;
mod positions;
mod reference;

use self::layout::EpochLayout;
use super::epoch_order::{EpochOrder, EpochSlice, GroupOptions, SamplerKind, SamplerShape};
use super::epochs::Sampler;
use super::groups::{SampleGroups, SampleIndex};
use super::options::{Order, SamplerOptions, positive};
use super::state::OrderSettings;
use super::stream::GlobalStream;
use crate::array::Array;
use crate::error::{Result, ensure};

impl Sampler {
    /// A sampler whose batches each come from one group. `flags[i]` is the group of sample `i`.
    /// Each sample comes once in an epoch, apart from padding.
    pub fn group<'a>(
        flags: impl Into<Array<'a>>,
        own: GroupOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        let flags = &flags.into().named("flags");
        // Samples and batches are numbered in 32 bits where they fit.
        let fits = |count| u32::try_from(count).is_ok();
        if fits(flags.len()) {
            let epochs = EpochLayout::<u32>::new(SampleGroups::new(flags)?, own, options)?;
            if fits(epochs.batches()) {
                return Self::of_layout(epochs, own, options);
            }
        }
        Self::wide_group(SampleGroups::new(flags)?, own, options)
    }

    /// A group sampler with all `samples` in one group. It takes no memory for a sample.
    pub fn group_of_count(
        samples: i64,
        own: GroupOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        ensure!(
            options.order != Some(Order::Reference),
            InvalidArgument,
            "a sample count ({samples}) can stand for the flags only in the elastic order; \
             for the reference order, pass that many zeros"
        );
        let options = SamplerOptions { order: Some(Order::Elastic), ..options };
        Self::wide_group(SampleGroups::single(positive("the sample count", samples)?), own, options)
    }

    /// The sampler that billions of samples get.
    pub(super) fn wide_group(
        groups: SampleGroups<usize>,
        own: GroupOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        Self::of_layout(EpochLayout::new(groups, own, options)?, own, options)
    }

    fn of_layout<N: SampleIndex>(
        epochs: EpochLayout<N>,
        own: GroupOptions,
        mut options: SamplerOptions,
    ) -> Result<Self> {
        let usual = GroupOptions::default();
        if own != usual {
            ensure!(
                options.order != Some(Order::Reference),
                InvalidArgument,
                "{}, but the reference order always shuffles and pads; use the elastic order",
                if own.drop_last { "drop_last is set" } else { "shuffle is off" }
            );
            options.order = Some(Order::Elastic);
        }
        let settings = OrderSettings::new("group", options, epochs.groups.fingerprint()?)
            .with_later_field("shuffle", own.shuffle, usual.shuffle)
            .with_later_field("drop_last", own.drop_last, usual.drop_last);
        let samples = match own.drop_last {
            true => epochs.steps() * options.layout.global_batch,
            false => epochs.groups.samples(),
        };
        let largest_batch = options.layout.batch_size;
        let shape = SamplerShape { kind: SamplerKind::Group(own), samples, largest_batch };
        Ok(Self::new(Box::new(epochs), shape, settings))
    }
}

impl<N: SampleIndex> EpochOrder for EpochLayout<N> {
    fn steps(&self) -> usize {
        EpochLayout::steps(self)
    }

    fn stream(&self) -> Option<GlobalStream> {
        None
    }

    fn write(&self, part: EpochSlice) -> Result<()> {
        match part.order {
            Order::Reference => self.reference(part),
            Order::Elastic => self.elastic(part),
        }
    }
}
