//! The samplers as sources of ids. A loader's state is then the sampler's own, so each can restore
//! the other's, on as many ranks as the sampler's order allows.

use std::sync::Arc;

use super::source::{BatchIds, BatchPlace, IdSource};
use crate::array::ArrayMut;
use crate::dtype::DType;
use crate::error::Result;
use crate::host::memory;
use crate::sampler::{GroupSampler, Order, SequenceSampler};

/// How many samples of the elastic order are worked out at a time.
const BLOCK_SAMPLES: usize = 1 << 12;

/// That many samples with their marks, which `fill` writes.
fn sample(count: usize, fill: &dyn Fn(ArrayMut, ArrayMut) -> Result<()>) -> Result<BatchIds> {
    let mut indices = memory::zeroed::<i64>(count, "a sampler's batches")?;
    let mut marks = memory::zeroed::<u8>(count, "a sampler's batches")?;
    fill(
        ArrayMut::from_slice("indices", &mut indices, &[count]),
        ArrayMut::from_bytes(&mut marks, DType::Bool, &[count])?,
    )?;
    Ok(BatchIds::marked(indices, marks))
}

pub(crate) struct GroupSource {
    sampler: Arc<GroupSampler>,
    block: Option<EpochBlock>,
}

/// Whole batches of an epoch, from the sample at position `first` on.
struct EpochBlock {
    epoch: u64,
    order: Order,
    first: usize,
    samples: BatchIds,
}

impl GroupSource {
    pub(crate) fn new(sampler: Arc<GroupSampler>) -> Self {
        Self { sampler, block: None }
    }

    /// A block that has the batch which starts at position `first`.
    fn block_at(&mut self, epoch: u64, first: usize) -> Result<&EpochBlock> {
        let sampler = &self.sampler;
        let order = sampler.order();
        let has_batch = |block: &EpochBlock| {
            let positions = block.first..block.first + block.samples.values.len();
            block.epoch == epoch && block.order == order && positions.contains(&first)
        };
        if let Some(block) = self.block.take().filter(has_batch) {
            return Ok(self.block.insert(block));
        }
        let left = sampler.length() - first;
        let count = match order {
            // It shuffles the whole epoch for any part of it.
            Order::Reference => left,
            Order::Elastic => left.min(BLOCK_SAMPLES.next_multiple_of(sampler.batch_size())),
        };
        let samples = sample(count, &|indices, padding| {
            sampler.slice(epoch, first as i64, Some(indices), Some(padding))
        })?;
        Ok(self.block.insert(EpochBlock { epoch, order, first, samples }))
    }
}

impl IdSource for GroupSource {
    fn ids(&mut self, place: BatchPlace, tables: usize) -> Result<Option<Vec<Arc<BatchIds>>>> {
        if Some(place.step) >= self.steps() {
            return Ok(None);
        }
        let batch_size = self.sampler.batch_size();
        let first = place.step as usize * batch_size;
        let block = self.block_at(place.epoch, first)?;
        let start = first - block.first;
        let batch = start + place.offset..start + batch_size;
        let marks = block.samples.marks.as_ref().expect("a sampler marks its samples");
        let values = block.samples.values[batch.clone()].to_vec();
        let shared = Arc::new(BatchIds::marked(values, marks[batch].to_vec()));
        Ok(Some(vec![shared; tables]))
    }

    fn steps(&self) -> Option<u64> {
        Some((self.sampler.length() / self.sampler.batch_size()) as u64)
    }

    fn save(&self, place: BatchPlace) -> Result<String> {
        let position = place.step as usize * self.sampler.batch_size() + place.offset;
        self.sampler.save(place.epoch, position as i64)
    }

    fn restore(&mut self, state: &[u8]) -> Result<BatchPlace> {
        let (epoch, position) = self.sampler.restore(state)?;
        let batch_size = self.sampler.batch_size();
        let step = position as usize / batch_size;
        Ok(BatchPlace { epoch, step: step as u64, offset: position as usize % batch_size })
    }
}

/// It reads ahead in a copy of the sampler, so the caller's stays where it is.
pub(crate) struct SequenceSource(SequenceSampler);

impl SequenceSource {
    pub(crate) fn new(sampler: &SequenceSampler) -> Self {
        Self(sampler.copy())
    }
}

impl IdSource for SequenceSource {
    fn ids(&mut self, place: BatchPlace, tables: usize) -> Result<Option<Vec<Arc<BatchIds>>>> {
        let sampler = &self.0;
        sampler.seek(place.step as i64)?;
        let batch =
            sample(sampler.batch_size(), &|indices, starts| sampler.next(indices, Some(starts)))?;
        let shared = Arc::new(batch);
        Ok(Some(vec![shared; tables]))
    }

    fn has_epochs(&self) -> bool {
        false
    }

    fn save(&self, place: BatchPlace) -> Result<String> {
        self.0.save(place.step as i64)
    }

    fn restore(&mut self, state: &[u8]) -> Result<BatchPlace> {
        self.0.restore(state)?;
        Ok(BatchPlace::new(0, self.0.step()))
    }
}
