//! The engine's GPU and the caller's stream, on which all of an exchange's work is queued.

use std::ffi::{CStr, c_void};

use bytemuck::NoUninit;

use super::kernels::kernel;
use crate::comm::Communicator;
use crate::cuda::array::{Input, Output};
use crate::cuda::{Context, DeviceMemory, Gpu, PooledMemory, Stream};
use crate::error::{ErrorKind, Result};
use crate::host::log::fallback;
use crate::partitioned::exchange::messages::ExchangeLookup;

/// Kernels loop over the rest of their work.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

pub(super) type GpuScratch<'a> = PooledMemory<'a, DeviceMemory>;

pub(in crate::partitioned::exchange) struct GpuQueue {
    pub(in crate::partitioned::exchange) context: Context,
    pub(super) stream: Stream,
    /// As the caller gave it, for the engine.
    pub(super) raw_stream: *mut c_void,
}

impl GpuQueue {
    /// `None` if the engine has no GPU that this process can use.
    pub(in crate::partitioned::exchange) fn of_engine(
        comm: &dyn Communicator,
        raw_stream: *mut c_void,
    ) -> Option<Self> {
        let context = Gpu::get(comm.gpu()?).ok()?.enter().ok()?;
        Some(Self { context, stream: Stream::from_raw(raw_stream), raw_stream })
    }

    /// The same, if there are lookups and all their ids and outputs are on that GPU.
    pub(in crate::partitioned::exchange) fn for_lookups(
        comm: &dyn Communicator,
        lookups: &[ExchangeLookup],
        raw_stream: *mut c_void,
    ) -> Option<Self> {
        let is_there = |lookup: &ExchangeLookup| match (&lookup.ids, &lookup.out) {
            (Input::Device(ids), Output::Device(out)) => {
                [ids, out].iter().all(|array| Some(array.gpu.ordinal) == comm.gpu())
            }
            _ => false,
        };
        let all_are_there = !lookups.is_empty() && lookups.iter().all(is_there);
        all_are_there.then(|| Self::of_engine(comm, raw_stream))?
    }

    /// Queues a kernel that has that many `items` to share among its threads.
    pub(super) fn launch(
        &self,
        name: &'static CStr,
        items: usize,
        arguments: &impl NoUninit,
    ) -> Result<()> {
        let kernel = kernel(name);
        let most = self.context.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
        let blocks = items.div_ceil(kernel.threads).clamp(1, most);
        self.context.launch(kernel, blocks, arguments, self.stream)
    }

    /// Queues a copy of `values` to an address.
    pub(super) fn send(&self, to: u64, values: &[impl NoUninit]) -> Result<()> {
        self.context.send(to, size_of_val(values), self.stream, |pinned| {
            pinned.copy_from_slice(bytemuck::cast_slice(values));
            Ok(())
        })
    }

    /// Waits for the stream, and fills `values` from an address.
    pub(super) fn read(&self, from: u64, values: &mut [impl bytemuck::Pod]) -> Result<()> {
        self.context.read(from, bytemuck::cast_slice_mut(values), self.stream)
    }

    pub(super) fn zero(&self, address: u64, len: usize) -> Result<()> {
        self.context.zero(address, len, self.stream)
    }

    pub(super) fn allocate(&self, layout: &ScratchLayout) -> Result<GpuScratch<'_>> {
        self.context.scratch(layout.len, self.stream).inspect_err(|error| {
            if error.kind == ErrorKind::OutOfMemory {
                fallback!(
                    "an exchange goes through the host, for want of room on the GPU: {error}"
                );
            }
        })
    }
}

/// The parts of one piece of scratch memory. The pool keeps few pieces, however many tables there are.
#[derive(Default)]
pub(super) struct ScratchLayout {
    pub(super) len: usize,
}

impl ScratchLayout {
    /// The offset of a new part, which suits the widest loads.
    pub(super) fn add(&mut self, bytes: usize) -> u64 {
        let start = self.len;
        self.len += bytes.next_multiple_of(16);
        start as u64
    }
}
