//! What a loader hands out for one table: ids, and their rows in memory of their own.
//!
//! Each table's rows are freed apart from the others', so that a program which keeps its labels does
//! not keep its features too.

use std::sync::Arc;

use super::gpu_memory::GpuRows;
use super::source::{BatchIds, BatchPlace};
use crate::array::Array;
use crate::cuda::array::{DeviceArray, Input};
use crate::cuda::{RecordedEvent, Stream};
use crate::dtype::{DType, Element};
use crate::error::{Result, error};
use crate::graph::GraphSample;
use crate::host::scratch::Scratch;

/// One table's part of what a [`Loader`](crate::Loader) hands out: ids, and their rows in memory of
/// their own.
///
/// ```
/// use rowfeed::{Loader, LoaderOptions, Stream, Tensor};
///
/// let mut loader = Loader::new(|_, _| Ok(Some(vec![2, 0])), LoaderOptions::default())?;
/// loader.add(&Tensor::new(&[10u8, 11, 12])?)?;
/// let batch = loader.next(Stream::default())?.unwrap().remove(0);
/// assert_eq!(batch.ids(), [2, 0]);
/// assert_eq!(batch.values::<u8>()?, [12, 10]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Batch {
    pub(crate) place: BatchPlace,
    pub(crate) ids: Arc<BatchIds>,
    pub(crate) dtype: DType,
    /// That of the ids, then that of a row.
    pub(crate) shape: Vec<usize>,
    pub(crate) rows: BatchRows,
}

/// All that was looked up for one place.
#[derive(Default)]
pub(super) struct LookedUp {
    /// For each table.
    pub(super) batches: Vec<Batch>,
    /// If the loader has a graph.
    pub(super) sample: Option<GraphSample>,
}

pub(crate) enum BatchRows {
    Host(Scratch),
    /// With the event that is reached once the rows are there.
    Gpu(GpuRows, RecordedEvent),
}

impl Batch {
    /// The epoch and the step of the batch.
    pub fn place(&self) -> BatchPlace {
        self.place
    }

    /// The ids whose rows these are.
    pub fn ids(&self) -> &[i64] {
        &self.ids.values
    }

    /// For each id from a sampler, whether it is padding, or with a sequence sampler whether it
    /// starts a piece.
    pub fn marks(&self) -> Option<&[bool]> {
        self.ids.marks.as_deref().map(bytemuck::checked::cast_slice)
    }

    /// The rows, on the host or on the loader's GPU. Those on a GPU are ready for work on the
    /// stream that [`Loader::next`](crate::Loader::next) was given.
    pub fn rows(&self) -> Result<Input<'_>> {
        let Self { dtype, shape, .. } = self;
        let rows = match &self.rows {
            BatchRows::Host(bytes) => Input::Host(Array::from_bytes(bytes, *dtype, shape)?),
            BatchRows::Gpu(rows, _) => {
                Input::Device(DeviceArray::over(rows.gpu, rows.memory(), *dtype, shape)?)
            }
        };
        Ok(rows.named("the batch"))
    }

    /// The values of all the rows, end to end. Fails unless they are `T`s on the host.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        match self.rows()? {
            Input::Host(rows) => rows.values(),
            Input::Device(rows) => Err(error!(
                InvalidArgument,
                "the batch is on GPU {}, not on the host",
                rows.ordinal()
            )),
        }
    }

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
