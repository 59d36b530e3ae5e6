//! What a loader asks of a source of ids: the batch at a place, and a saved state for a place.
//!
//! A source keeps no place of its own. The loader has two: that of the next batch to read ahead, and
//! that of the next batch to hand out. Only the second is ever saved.

use std::sync::Arc;

use crate::array::Array;
use crate::error::{Result, ensure};
use crate::host::{arrays, memory};
pub(crate) use crate::sampler::Place as BatchPlace;

pub(crate) trait IdSource {
    /// The ids of the batch at `place` for each of that many `tables`, or `None` at the epoch's end.
    /// An error of the kind `Cancelled` is an interrupt, and any other belongs to the batch.
    fn ids(&mut self, place: BatchPlace, tables: usize) -> Result<Option<Vec<Arc<BatchIds>>>>;

    /// Where a new loader starts.
    fn first_place(&self) -> BatchPlace {
        BatchPlace::default()
    }

    /// The batches in an epoch, if that is known.
    fn steps(&self) -> Option<u64> {
        None
    }

    /// Whether the order depends on the epoch. An endless source has none.
    fn has_epochs(&self) -> bool {
        true
    }

    fn save(&self, place: BatchPlace) -> Result<String>;

    /// Changes nothing if it fails.
    fn restore(&mut self, state: &[u8]) -> Result<BatchPlace>;
}

/// The ids that a batch asks of one table.
pub(crate) struct BatchIds {
    pub(crate) values: Vec<i64>,
    pub(crate) shape: Vec<usize>,
    /// From a sampler, 1 for each id that is padding or that starts a piece, and 0 for the others.
    pub(crate) marks: Option<Vec<u8>>,
}

impl BatchIds {
    pub(crate) fn copy_of(ids: &Array) -> Result<Self> {
        let values = memory::collect(arrays::ids(ids)?.iter().copied(), "a batch's ids")?;
        ensure!(
            !ids.shape().is_empty(),
            InvalidArgument,
            "ids is the single number {}, but a batch is an array of ids",
            values[0]
        );
        Ok(Self { values, shape: ids.shape().to_vec(), marks: None })
    }

    pub(super) fn marked(values: Vec<i64>, marks: Vec<u8>) -> Self {
        Self { shape: vec![values.len()], values, marks: Some(marks) }
    }

    pub(super) fn array(&self) -> Array<'_> {
        Array::from_slice("ids", &self.values, &self.shape)
    }
}
