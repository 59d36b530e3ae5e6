//! A sampler with epochs: what the group, weighted, mixture and token samplers share.
//!
//! An [`EpochOrder`] gives the samples at a place. This adds the checks of places and outputs, the
//! saved state of a place, single batches, and a cursor that rolls over epochs.

use std::ops::Range;
use std::sync::Arc;

use super::epoch_order::{EpochOrder, EpochSlice, SamplerShape};
use super::latest::Latest;
use super::options::{Order, SamplerOptions};
use super::place::{Cursor, Place};
use super::state::{OrderSettings, SavedState};
use super::stream::GlobalStream;
use crate::array::ArrayMut;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::{interrupt, memory};

/// About how many samples are worked out at a time for single batches.
const BLOCK_SAMPLES: usize = 1 << 12;

/// Decides which samples one rank trains on at each step of each epoch. Every rank works out its
/// own batches from the same input and seed, so nothing is communicated.
///
/// There are four kinds: [`group`](Self::group), [`weighted`](Self::weighted),
/// [`mixture`](Self::mixture) and [`token`](Self::token).
///
/// ```
/// use rowfeed::{GroupOptions, Sampler, SamplerOptions};
///
/// let flags = [0, 1, 0, 1, 0, 1, 0, 1];
/// let options = SamplerOptions::new(2, 1, 0)?;
/// let sampler = Sampler::group(&flags, GroupOptions::default(), options)?;
/// sampler.next()?;
/// let state = sampler.save(sampler.place())?;
///
/// let resumed = Sampler::group(&flags, GroupOptions::default(), options)?;
/// resumed.restore(state.as_bytes())?;
/// assert_eq!(resumed.next()?.indices(), sampler.next()?.indices());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Sampler {
    epochs: Box<dyn EpochOrder>,
    shape: SamplerShape,
    settings: OrderSettings,
    cursor: Cursor,
    cursor_block: Latest<BatchBlock>,
}

/// Consecutive whole batches.
pub(crate) struct BatchBlock {
    order: Order,
    first: Place,
    /// Where each batch starts, and where the last one ends.
    starts: Vec<usize>,
    indices: Vec<i64>,
    padding: Vec<u8>,
}

/// One rank's batch, from [`Sampler::next`].
///
/// ```
/// use rowfeed::{GroupOptions, Sampler, SamplerOptions};
///
/// // Three samples do not fill a batch of four, so one comes twice.
/// let options = SamplerOptions::new(4, 1, 0)?;
/// let batch = Sampler::group_of_count(3, GroupOptions::default(), options)?.next()?;
/// assert_eq!(batch.padding().iter().filter(|&&is_padding| is_padding).count(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SampledBatch {
    block: Arc<BatchBlock>,
    range: Range<usize>,
}

impl SampledBatch {
    /// The numbers of the samples.
    pub fn indices(&self) -> &[i64] {
        &self.block.indices[self.range.clone()]
    }

    /// For each sample, whether it is a repeat that only fills a step.
    pub fn padding(&self) -> &[bool] {
        bytemuck::checked::cast_slice(&self.block.padding[self.range.clone()])
    }
}

impl Sampler {
    pub(super) fn new(
        epochs: Box<dyn EpochOrder>,
        shape: SamplerShape,
        settings: OrderSettings,
    ) -> Self {
        Self { epochs, shape, settings, cursor: Cursor::new(), cursor_block: Latest::new() }
    }

    pub(crate) fn shape(&self) -> SamplerShape {
        self.shape
    }

    /// The options that the sampler was made with.
    pub fn options(&self) -> SamplerOptions {
        self.settings.options()
    }

    /// The order in force, which a restore may change.
    pub fn order(&self) -> Order {
        self.settings.order()
    }

    /// The batches in an epoch.
    pub fn steps(&self) -> u64 {
        self.epochs.steps() as u64
    }

    /// A rank's items in one step. A token sampler's one item is a whole batch.
    fn step_items(&self) -> u64 {
        self.options().layout.batch_size as u64
    }

    fn check(&self, place: Place) -> Result<()> {
        let steps = self.steps();
        let Place { step, offset, shift, .. } = place;
        ensure!(
            step <= steps,
            InvalidArgument,
            "step is {}, but must be from 0 to {steps}, the epoch's end",
            step as i64
        );
        let last_offset = if step == steps { 0 } else { self.step_items() - 1 };
        ensure!(
            offset <= last_offset,
            InvalidArgument,
            "offset is {}, but must be from 0 to {last_offset} at step {step}",
            offset as i64
        );
        let global_batch = self.options().layout.global_batch as u64;
        ensure!(
            shift == 0 || (self.epochs.stream().is_some() && shift.unsigned_abs() < global_batch),
            InvalidArgument,
            "shift is {shift}, but must be 0, or what restoring a state gave"
        );
        Ok(())
    }

    // Any part of an epoch

    /// This rank's samples from `place` to the end of its epoch, padding included.
    pub fn length(&self, place: Place) -> Result<usize> {
        self.length_up_to(place, usize::MAX)
    }

    /// As [`Self::length`], but it may stop counting at `enough`.
    fn length_up_to(&self, place: Place, enough: usize) -> Result<usize> {
        self.check(place)?;
        let Some(sizes) = self.epochs.batch_sizes(place)? else {
            return Ok(((self.steps() - place.step) * self.step_items() - place.offset) as usize);
        };
        let mut length = 0;
        for (batch, size) in sizes.enumerate() {
            interrupt::check_at(batch + 1)?;
            length += size;
            if length >= enough {
                break;
            }
        }
        Ok(length)
    }

    /// The sizes of the batches from `place` to the end of its epoch.
    fn sizes_from(&self, place: Place) -> Result<Box<dyn Iterator<Item = usize> + '_>> {
        let whole = self.step_items();
        let size = move |step| if step == place.step { whole - place.offset } else { whole };
        let equal = (place.step..self.steps()).map(move |step| size(step) as usize);
        Ok(self.epochs.batch_sizes(place)?.unwrap_or_else(|| Box::new(equal)))
    }

    /// Fills `sizes` with those of this rank's batches from `place` on.
    pub fn batch_sizes(&self, place: Place, sizes: ArrayMut) -> Result<()> {
        self.check(place)?;
        let count = sizes.vector_len()?;
        let steps = self.steps();
        ensure!(
            count as u64 <= steps - place.step,
            InvalidArgument,
            "{count} batches from step {} pass the end of the epoch, which has {steps}",
            place.step
        );
        let sizes = sizes.into_slice::<i64>(&[count])?;
        sizes.iter_mut().zip(self.sizes_from(place)?).for_each(|(out, size)| *out = size as i64);
        Ok(())
    }

    /// Fills `indices`, of `i64`, with this rank's samples from `place` on. Fills `padding`, of
    /// [`DType::Bool`], with which of them are repeats that only fill a step.
    pub fn slice(
        &self,
        place: Place,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        let count = match indices.as_ref().or(padding.as_ref()) {
            Some(output) => output.vector_len()?,
            None => 0,
        };
        let left = self.length_up_to(place, count)?;
        ensure!(
            count <= left,
            InvalidArgument,
            "{count} samples from step {} pass the end of this rank's epoch, which has {left} left",
            place.step
        );
        self.write(place, count, indices, padding)
    }

    /// As [`Self::slice`], for outputs that must have `count` samples, which the epoch has.
    pub(super) fn write(
        &self,
        place: Place,
        count: usize,
        indices: Option<ArrayMut>,
        padding: Option<ArrayMut>,
    ) -> Result<()> {
        let (indices, padding) = outputs(count, indices, padding)?;
        self.epochs.write(EpochSlice { order: self.order(), place, indices, padding })
    }

    // One batch at a time

    /// The batch at `place`, which is before the end of its epoch. `cache` keeps its neighbours.
    pub(crate) fn batch(&self, place: Place, cache: &Latest<BatchBlock>) -> Result<SampledBatch> {
        let order = self.order();
        let has_batch = |block: &BatchBlock| {
            let first = block.first;
            let steps = first.step..first.step + block.starts.len() as u64 - 1;
            let is_same_epoch = first.epoch == place.epoch && first.shift == place.shift;
            is_same_epoch && block.order == order && steps.contains(&place.step)
        };
        let block = cache.get(has_batch, || self.block(Place { offset: 0, ..place }, order))?;
        let batch = (place.step - block.first.step) as usize;
        let range = block.starts[batch] + place.offset as usize..block.starts[batch + 1];
        Ok(SampledBatch { block, range })
    }

    fn block(&self, first: Place, order: Order) -> Result<BatchBlock> {
        let purpose = "a sampler's batches";
        let enough = match order {
            // It shuffles the whole epoch for any part of it.
            Order::Reference => usize::MAX,
            Order::Elastic => BLOCK_SAMPLES,
        };
        let mut count = 0;
        let ends = self.sizes_from(first)?.map_while(|size| {
            (count < enough).then(|| {
                count += size;
                count
            })
        });
        let starts = memory::collect(std::iter::once(0).chain(ends), purpose)?;
        let mut indices = memory::zeroed(count, purpose)?;
        let mut padding = memory::zeroed(count, purpose)?;
        let part = EpochSlice { order, place: first, indices: &mut indices, padding: &mut padding };
        self.epochs.write(part)?;
        Ok(BatchBlock { order, first, starts, indices, padding })
    }

    // The cursor

    /// The place of the batch that [`Self::next`] gives. It is never the end of an epoch.
    pub fn place(&self) -> Place {
        self.cursor.with(|place| *place)
    }

    /// Makes `place` that of the next batch. It takes no longer for a late place than for an early
    /// one.
    pub fn seek(&self, place: Place) -> Result<()> {
        self.check(place)?;
        self.cursor.with(|cursor| *cursor = self.rolled_over(place));
        Ok(())
    }

    fn rolled_over(&self, place: Place) -> Place {
        if place.step < self.steps() { place } else { Place::new(place.epoch.wrapping_add(1), 0) }
    }

    /// The batch at [`place`](Self::place). The sampler then moves on, into the next epoch after
    /// the last batch of one. After a failure it has not moved.
    pub fn next(&self) -> Result<SampledBatch> {
        loop {
            let place = self.place();
            let batch = self.batch(place, &self.cursor_block)?;
            // If another thread has taken this batch meanwhile, this one tries the next.
            let is_ours = self.cursor.with(|cursor| {
                let is_unmoved = *cursor == place;
                if is_unmoved {
                    *cursor = self.rolled_over(place.next());
                }
                is_unmoved
            });
            if is_ours {
                return Ok(batch);
            }
        }
    }

    /// Writes [`Self::next`]'s batch to the front of the outputs, and returns its size.
    pub(crate) fn next_into(&self, indices: ArrayMut, padding: Option<ArrayMut>) -> Result<usize> {
        let room = indices.vector_len()?;
        let largest = self.shape.largest_batch;
        ensure!(
            room >= largest,
            InvalidArgument,
            "indices has room for {room} samples, but this sampler's batches have up to {largest}"
        );
        let (indices, padding) = outputs(room, Some(indices), padding)?;
        let batch = self.next()?;
        let size = batch.indices().len();
        indices[..size].copy_from_slice(batch.indices());
        if !padding.is_empty() {
            padding[..size].copy_from_slice(bytemuck::cast_slice(batch.padding()));
        }
        Ok(size)
    }

    // States

    /// The state of a job that goes on at `place`, as a few hundred bytes of JSON.
    pub fn save(&self, place: Place) -> Result<String> {
        self.check(place)?;
        let stream = self.epochs.stream();
        let mut fields = vec![("epoch", place.epoch)];
        fields.push(match stream {
            Some(stream) => ("used", stream.used(place)),
            None => ("step", place.step),
        });
        // Whole steps mean the same on every world. A part of one needs to say of what.
        let is_partial = place.offset > 0;
        fields.push(("offset", place.offset));
        fields.push(("offset_of", if is_partial { self.step_items() } else { 0 }));
        if is_partial && stream.is_some() {
            fields.push(("global_batch", self.options().layout.global_batch as u64));
        }
        Ok(self.settings.save(&fields))
    }

    /// The place at which a saved job goes on. Later calls give the state's order.
    pub(crate) fn place_of(&self, state: &[u8]) -> Result<Place> {
        let (state, order) = self.settings.restore(state)?;
        let offset = state.number("offset")?;
        let unit = state.number("offset_of")?;
        let batch_size = self.step_items();
        ensure!(
            offset == 0 || unit == batch_size,
            InvalidArgument,
            "the state was saved {offset} samples into a batch of {unit}, but this sampler's \
             batch_size is {batch_size}; only a state saved between batches fits another"
        );
        let start = match self.epochs.stream() {
            Some(stream) => self.place_in_stream(&state, stream, offset)?,
            None => Place::new(state.number("epoch")?, state.number("step")?),
        };
        let place = Place { offset, ..start };
        ensure!(
            self.check(place).is_ok(),
            BadFormat,
            "the state's step is {} and its offset {offset}, but an epoch has {} steps of \
             {batch_size} samples",
            place.step,
            self.steps()
        );
        self.settings.set_order(order);
        Ok(place)
    }

    fn place_in_stream(
        &self,
        state: &SavedState,
        stream: GlobalStream,
        offset: u64,
    ) -> Result<Place> {
        if offset > 0 {
            let saved = state.number("global_batch")?;
            let own = self.options().layout.global_batch as u64;
            ensure!(
                saved == own,
                InvalidArgument,
                "the state was saved within a global batch of {saved}, but this sampler's is \
                 {own}; only a state saved between batches fits another"
            );
        }
        let used = state.number("used")?;
        ensure!(
            used <= stream.len as u64,
            BadFormat,
            "the state's used is {used}, but an epoch has only {}",
            stream.len
        );
        Ok(stream.place_after(state.number("epoch")?, used as usize))
    }

    /// Moves to the place of a state that [`save`](Self::save) gave on any rank, and returns that
    /// place.
    pub fn restore(&self, state: &[u8]) -> Result<Place> {
        let place = self.place_of(state)?;
        self.seek(place).map(|()| place)
    }
}

/// The memory of outputs of `count` samples. That of one which is not given is empty.
fn outputs<'a, 'b>(
    count: usize,
    indices: Option<ArrayMut<'a>>,
    padding: Option<ArrayMut<'b>>,
) -> Result<(&'a mut [i64], &'b mut [u8])> {
    let indices = indices.map(|out| out.into_slice(&[count])).transpose()?;
    let padding = padding.map(|out| out.into_bytes(DType::Bool, &[count])).transpose()?;
    Ok((indices.unwrap_or_default(), padding.unwrap_or_default()))
}
