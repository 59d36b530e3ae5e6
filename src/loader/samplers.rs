//! The samplers as sources of ids. A loader's state is then the sampler's own, so each can restore
//! the other's, on as many ranks as the sampler's order allows.

use std::sync::Arc;

use super::source::{BatchIds, BatchPlace, IdSource};
use crate::array::ArrayMut;
use crate::dtype::DType;
use crate::error::Result;
use crate::host::memory;
use crate::sampler::{BatchBlock, Latest, Sampler, SequenceSampler};

/// A sampler with epochs. It starts at the sampler's cursor, and leaves that where it is.
pub(crate) struct EpochSource {
    sampler: Arc<Sampler>,
    block: Latest<BatchBlock>,
}

impl EpochSource {
    pub(crate) fn new(sampler: Arc<Sampler>) -> Self {
        Self { sampler, block: Latest::new() }
    }
}

impl IdSource for EpochSource {
    fn ids(&mut self, place: BatchPlace, tables: usize) -> Result<Option<Vec<Arc<BatchIds>>>> {
        if place.step >= self.sampler.steps() {
            return Ok(None);
        }
        let batch = self.sampler.batch(place, &self.block)?;
        let ids = BatchIds::marked(
            batch.indices().to_vec(),
            bytemuck::cast_slice(batch.padding()).to_vec(),
        );
        let shared = Arc::new(ids);
        Ok(Some(vec![shared; tables]))
    }

    fn first_place(&self) -> BatchPlace {
        self.sampler.place()
    }

    fn steps(&self) -> Option<u64> {
        Some(self.sampler.steps())
    }

    fn save(&self, place: BatchPlace) -> Result<String> {
        self.sampler.save(place)
    }

    fn restore(&mut self, state: &[u8]) -> Result<BatchPlace> {
        self.sampler.place_of(state)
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
        let size = sampler.batch_size();
        let mut indices = memory::zeroed::<i64>(size, "a sampler's batch")?;
        let mut starts = memory::zeroed::<u8>(size, "a sampler's batch")?;
        sampler.next(
            ArrayMut::from_slice("indices", &mut indices, &[size]),
            Some(ArrayMut::from_bytes(&mut starts, DType::Bool, &[size])?),
        )?;
        let shared = Arc::new(BatchIds::marked(indices, starts));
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
