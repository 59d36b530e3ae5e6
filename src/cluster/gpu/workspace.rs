//! The arrays that one pass has on one GPU, in one allocation, with a stream for their copies.

use bytemuck::Pod;

use super::distribution::GpuShare;
use crate::cuda::{Context, DeviceMemory, Gpu, OwnStream};
use crate::error::Result;

/// Copies wait until they are done, so they are in order with a pass, which waits too.
pub(super) struct Workspace {
    pub(super) stream: OwnStream,
    gpu: &'static Gpu,
    _memory: DeviceMemory,
}

impl Workspace {
    /// One allocation of zeros, and the addresses in it of arrays with these many `bytes`.
    pub(super) fn new<const N: usize>(
        share: &GpuShare,
        bytes: [usize; N],
        purpose: &str,
    ) -> Result<(Self, [u64; N])> {
        let mut len = 0;
        let offsets = bytes.map(|bytes| {
            let offset = usize::next_multiple_of(len, 256);
            len = offset + bytes;
            offset as u64
        });
        let context = share.gpu.enter()?;
        let memory = context.allocate(len, purpose)?;
        let stream = context.new_stream()?;
        context.zero(memory.address, len, stream.get())?;
        context.wait(stream.get())?;
        let addresses = offsets.map(|offset| memory.address + offset);
        Ok((Self { stream, gpu: share.gpu, _memory: memory }, addresses))
    }

    pub(super) fn enter(&self) -> Result<Context> {
        self.gpu.enter()
    }

    pub(super) fn write<T: Pod>(&self, to: u64, values: &[T]) -> Result<()> {
        self.enter()?.write(to, bytemuck::cast_slice(values), self.stream.get())
    }

    pub(super) fn read<T: Pod>(&self, from: u64, out: &mut [T]) -> Result<()> {
        self.enter()?.read(from, bytemuck::cast_slice_mut(out), self.stream.get())
    }
}
