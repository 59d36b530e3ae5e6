//! Deals a global stream out to the ranks.
//!
//! An epoch of a weighted, mixture or token sampler is one list of *items* that does not depend on
//! the ranks: samples for the first two, and batches for the third. At each step the ranks take the
//! next `batch_size` items in turn. Past its end the list starts again, marked as padding, until the
//! last step is full.
//!
//! So a state is just the count of items used. On another world that count need not be a whole
//! number of steps. The rest of that epoch is then *shifted*: its steps are numbered so that the
//! last is still the epoch's last, and the first starts at the first unused item.

use super::options::BatchLayout;
use super::place::Place;
use crate::error::{Result, ensure};
use crate::host::parallel;

/// The most items in an epoch, padding included.
pub(super) const MAX_ITEMS: usize = 1 << 60;
/// Few enough for a task's working memory to stay in a core's cache.
pub(super) const ITEMS_PER_TASK: usize = 1 << 13;

#[derive(Clone, Copy)]
pub(super) struct GlobalStream {
    /// The items of an epoch over all ranks, without padding.
    pub(super) len: usize,
    layout: BatchLayout,
}

impl GlobalStream {
    pub(super) fn new(len: usize, layout: BatchLayout) -> Result<Self> {
        let BatchLayout { batch_size, world_size, global_batch, .. } = layout;
        ensure!(
            len.checked_next_multiple_of(global_batch).is_some_and(|padded| padded <= MAX_ITEMS),
            InvalidArgument,
            "an epoch of {len} samples, padded to a multiple of batch_size {batch_size} times \
             world_size {world_size}, is too large: it may have 2^60"
        );
        Ok(Self { len, layout })
    }

    pub(super) fn steps(&self) -> usize {
        self.len.div_ceil(self.layout.global_batch)
    }

    /// The number of the first item of a step, which may be outside the list.
    fn start(&self, step: usize, shift: i64) -> i64 {
        shift + (step * self.layout.global_batch) as i64
    }

    /// The items that all ranks have used before the step of `place`.
    pub(super) fn used(&self, place: Place) -> u64 {
        self.start(place.step as usize, place.shift).clamp(0, self.len as i64) as u64
    }

    /// The place at which item `used` is next. That is at most `len`.
    pub(super) fn place_after(&self, epoch: u64, used: usize) -> Place {
        let left = self.len - used;
        let step = self.steps() - left.div_ceil(self.layout.global_batch);
        let shift = if left == 0 { 0 } else { used as i64 - self.start(step, 0) };
        Place { epoch, step: step as u64, offset: 0, shift }
    }

    /// This rank's items from `skipped` after `place` on, each with whether it is padding.
    pub(super) fn items(
        &self,
        place: Place,
        skipped: usize,
    ) -> impl Iterator<Item = (usize, bool)> + use<> {
        let BatchLayout { batch_size, global_batch, rank, .. } = self.layout;
        let len = self.len as i64;
        let position = place.offset as usize + skipped;
        let mut within = position % batch_size;
        let step = place.step as usize + position / batch_size;
        let mut next = self.start(step, place.shift) + (rank * batch_size + within) as i64;
        std::iter::repeat_with(move || {
            let number = next;
            next += 1;
            within += 1;
            if within == batch_size {
                within = 0;
                next += (global_batch - batch_size) as i64;
            }
            let is_padding = !(0..len).contains(&number);
            (if is_padding { number.rem_euclid(len) } else { number } as usize, is_padding)
        })
    }

    /// For a stream of samples. Writes this rank's item numbers from `place` on, and has `draw`
    /// replace each task's numbers by their samples.
    pub(super) fn fill(
        &self,
        place: Place,
        indices: &mut [i64],
        draw: &(dyn Fn(&mut [i64]) -> Result<()> + Sync),
    ) -> Result<()> {
        parallel::for_each(indices.chunks_mut(ITEMS_PER_TASK).enumerate(), |(task, numbers)| {
            let items = self.items(place, task * ITEMS_PER_TASK);
            numbers.iter_mut().zip(items).for_each(|(out, (number, _))| *out = number as i64);
            draw(numbers)
        })
    }

    /// For a stream of samples. Writes which of this rank's are padding, from `place` on.
    pub(super) fn mark_padding(&self, place: Place, padding: &mut [u8]) -> Result<()> {
        parallel::for_each(padding.chunks_mut(ITEMS_PER_TASK).enumerate(), |(task, marks)| {
            let items = self.items(place, task * ITEMS_PER_TASK);
            marks.iter_mut().zip(items).for_each(|(out, (_, is_padding))| *out = is_padding.into());
            Ok(())
        })
    }
}
