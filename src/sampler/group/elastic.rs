//! The group sampler's elastic order.
//!
//! Whole global batches are shuffled, so the order is the same on any number of ranks. The shuffles
//! are keyed bijections, so any part of an epoch can be computed on its own, in constant memory.

use super::layout::{EpochLayout, look_up, wrapped};
use crate::error::Result;
use crate::random::{KeyedRng, Permutation, Purpose};
use crate::sampler::epoch_order::EpochSlice;
use crate::sampler::groups::SampleIndex;

/// Up to this size a group is shuffled in a table. A [`Permutation`] would miss its range too
/// often.
const SMALL: usize = 64;

impl<N: SampleIndex> EpochLayout<N> {
    pub(super) fn elastic(&self, part: EpochSlice) -> Result<()> {
        let EpochSlice { place, indices, padding, .. } = part;
        let first = self.position(place);
        let rng = |purpose| KeyedRng::new(self.seed, purpose).branch(place.epoch as usize);
        let steps = Permutation::new(rng(Purpose::Steps), self.steps());
        let members = rng(Purpose::Members);
        let batch_at = |step| {
            let global_batch = if self.shuffles { steps.at(step) } else { step };
            global_batch * self.layout.world_size + self.layout.rank
        };
        self.fill(first, indices, batch_at, |group, offsets, out| {
            let range = self.groups.range(group);
            let rng = members.branch(group);
            let size = range.len();
            let places = out.iter_mut().zip(offsets.map(|offset| wrapped(offset, size)));
            let member = |place: usize| (range.start + place) as i64;
            if !self.shuffles {
                places.for_each(|(out, place)| *out = member(place));
            } else if size <= SMALL {
                let mut table: [u8; SMALL] = std::array::from_fn(|place| place as u8);
                rng.shuffle_front(&mut table[..size], size);
                places.for_each(|(out, place)| *out = member(table[place].into()));
            } else {
                let shuffle = Permutation::new(rng, size);
                places.for_each(|(out, place)| *out = member(shuffle.at(place)));
            }
        })?;
        look_up(indices, |place| self.groups.member(place))?;
        self.mark_padding(first, padding, batch_at)
    }
}
