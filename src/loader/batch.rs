//! What a loader hands out for one table: ids, and their rows in memory of their own.
//!
//! Each table's rows are freed apart from the others', so that a program which keeps its labels does
//! not keep its features too.

use std::sync::Arc;

use super::gpu_memory::GpuRows;
use super::source::{BatchIds, BatchPlace};
use crate::cuda::{RecordedEvent, Stream};
use crate::dtype::DType;
use crate::error::Result;
use crate::host::scratch::Scratch;

pub(crate) struct Batch {
    pub(crate) place: BatchPlace,
    pub(crate) ids: Arc<BatchIds>,
    pub(crate) dtype: DType,
    /// That of the ids, then that of a row.
    pub(crate) shape: Vec<usize>,
    pub(crate) rows: BatchRows,
}

pub(crate) enum BatchRows {
    Host(Scratch),
    /// With the event that is reached once the rows are there.
    Gpu(GpuRows, RecordedEvent),
}

impl Batch {
    /// Makes the later work on `stream` wait for the rows, and their memory wait for that work.
    pub(super) fn hand_to(&mut self, stream: Stream) -> Result<()> {
        if let BatchRows::Gpu(rows, filled) = &mut self.rows {
            filled.order_before(stream)?;
            // Another thread may free the batch. The legacy stream is in order with each thread's.
            rows.stream = if stream == Stream::PER_THREAD { Stream::LEGACY } else { stream };
        }
        Ok(())
    }
}
