//! A group sampler whose places are *positions*: counts of this rank's samples in an epoch. All its
//! batches have one size, and its steps are never shifted, so that says all that a place does.

use crate::array::ArrayMut;
use crate::error::{Result, ensure};
use crate::sampler::epoch_order::SamplerKind;
use crate::sampler::epochs::Sampler;
use crate::sampler::place::Place;

pub(crate) struct GroupPositions<'a>(&'a Sampler);

impl Sampler {
    pub(crate) fn positions(&self) -> Result<GroupPositions<'_>> {
        ensure!(
            matches!(self.shape().kind, SamplerKind::Group(_)),
            InvalidArgument,
            "sampler is not a group sampler; use the rowfeed_sampler_ functions, which take any kind"
        );
        Ok(GroupPositions(self))
    }
}

impl GroupPositions<'_> {
    fn batch_size(&self) -> u64 {
        self.0.options().layout.batch_size as u64
    }

    /// This rank's samples per epoch, padding included.
    pub(crate) fn length(&self) -> usize {
        (self.0.steps() * self.batch_size()) as usize
    }

    pub(crate) fn place(&self, epoch: u64, position: i64) -> Result<Place> {
        let len = self.length();
        ensure!(
            (0..=len as i64).contains(&position),
            InvalidArgument,
            "position is {position}, but must be from 0 to {len}"
        );
        let step = position as u64 / self.batch_size();
        Ok(Place { offset: position as u64 % self.batch_size(), ..Place::new(epoch, step) })
    }

    pub(crate) fn position(&self, place: Place) -> i64 {
        (place.step * self.batch_size() + place.offset) as i64
    }

    /// Writes all of this rank's samples in an epoch, as [`Sampler::slice`] does.
    pub(crate) fn epoch(
        &self,
        epoch: u64,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        self.0.write(Place::new(epoch, 0), self.length(), indices, padding)
    }
}
