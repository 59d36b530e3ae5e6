//! Makes a loader over each kind of source: a sampler, a sequence sampler, or a function.

use std::sync::Arc;

use super::callback::CallbackSource;
use super::pipeline::{Loader, LoaderOptions};
use super::samplers::{EpochSource, SequenceSource};
use super::source::BatchIds;
use crate::array::Array;
use crate::error::Result;
use crate::sampler::{Sampler, SequenceSampler};

impl Loader {
    /// A loader of the batches that `ids_of(epoch, step)` gives, until it gives `None` for the end
    /// of an epoch.
    ///
    /// The function runs on the thread that asks for batches. A loader resumes exactly if the ids
    /// depend on nothing but those two numbers.
    pub fn new(
        mut ids_of: impl FnMut(u64, u64) -> Result<Option<Vec<i64>>> + 'static,
        options: LoaderOptions,
    ) -> Result<Self> {
        let source = CallbackSource(Box::new(move |epoch, step, tables| {
            if let Some(ids) = ids_of(epoch, step)? {
                tables.fill(Some(Arc::new(BatchIds::copy_of(&Array::from(&ids))?)));
            }
            Ok(())
        }));
        Self::with_source(Box::new(source), options)
    }

    /// A loader of a sampler's batches. It starts at the sampler's place, and does not move the
    /// sampler.
    pub fn from_sampler(sampler: impl Into<Arc<Sampler>>, options: LoaderOptions) -> Result<Self> {
        Self::with_source(Box::new(EpochSource::new(sampler.into())), options)
    }

    /// The same for a sequence sampler, whose batches have no end.
    pub fn from_sequence(sampler: &SequenceSampler, options: LoaderOptions) -> Result<Self> {
        let mut loader = Self::with_source(Box::new(SequenceSource::new(sampler)), options)?;
        loader.seek(sampler.step() as i64)?;
        Ok(loader)
    }
}
