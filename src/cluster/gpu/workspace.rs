//! The arrays that one job has on one GPU, in one allocation, with the streams that work on them.

use bytemuck::Pod;

use crate::cuda::{Context, DeviceMemory, Event, Gpu, OwnStream, Stream};
use crate::error::Result;

/// The streams on each GPU. One's block of rows is on its way while the other's is worked on.
pub(super) const STREAMS: usize = 2;

pub(super) struct Workspace {
    /// All work is on the first, the *main* stream, but for some of the rows that stream.
    pub(super) streams: [OwnStream; STREAMS],
    event: Event,
    pub(super) gpu: &'static Gpu,
    /// The address of a flag. Long kernels do nothing once it is set.
    pub(super) stop: u64,
    _memory: DeviceMemory,
}

impl Workspace {
    /// One allocation of zeros, and the addresses in it of arrays with these many `bytes`.
    pub(super) fn new<const N: usize>(
        gpu: &'static Gpu,
        bytes: [usize; N],
        purpose: &str,
    ) -> Result<(Self, [u64; N])> {
        let mut len = size_of::<u32>();
        let offsets = bytes.map(|bytes| {
            let offset = usize::next_multiple_of(len, 256);
            len = offset + bytes;
            offset as u64
        });
        let context = gpu.enter()?;
        let memory = context.allocate(len, purpose)?;
        let streams = [context.new_stream()?, context.new_stream()?];
        let event = context.new_event()?;
        context.zero(memory.address, len, streams[0].get())?;
        let addresses = offsets.map(|offset| memory.address + offset);
        Ok((Self { streams, event, gpu, stop: memory.address, _memory: memory }, addresses))
    }

    pub(super) fn enter(&self) -> Result<Context> {
        self.gpu.enter()
    }

    /// The main stream.
    pub(super) fn stream(&self) -> Stream {
        self.streams[0].get()
    }

    /// An event at the end of a stream's work so far. The next call moves it.
    pub(super) fn mark(&self, stream: Stream) -> Result<&Event> {
        self.enter()?.record(&self.event, stream)?;
        Ok(&self.event)
    }

    /// Makes the main stream's later work wait for what is queued on that of `other`.
    pub(super) fn follow(&self, other: &Self) -> Result<()> {
        let event = other.mark(other.stream())?;
        self.enter()?.order_after(event, self.stream())
    }

    /// Makes the second stream's later work wait for what is queued on the main one.
    pub(super) fn fork(&self) -> Result<()> {
        let event = self.mark(self.stream())?;
        self.enter()?.order_after(event, self.streams[1].get())
    }

    /// The reverse of [`Self::fork`].
    pub(super) fn join(&self) -> Result<()> {
        let event = self.mark(self.streams[1].get())?;
        self.enter()?.order_after(event, self.stream())
    }

    /// Sets the stop flag, ahead of the queued work.
    pub(super) fn call_off(&self) -> Result<()> {
        let context = self.enter()?;
        context.write(self.stop, &[1], context.new_stream()?.get())
    }

    /// Queues the filling of `len` bytes.
    pub(super) fn fill(&self, address: u64, byte: u8, len: usize) -> Result<()> {
        self.enter()?.fill(address, byte, len, self.stream())
    }

    /// Copies in the main stream's order, and waits for that, as [`Self::read`] does.
    pub(super) fn write<T: Pod>(&self, to: u64, values: &[T]) -> Result<()> {
        self.enter()?.write(to, bytemuck::cast_slice(values), self.stream())
    }

    pub(super) fn read<T: Pod>(&self, from: u64, out: &mut [T]) -> Result<()> {
        self.enter()?.read(from, bytemuck::cast_slice_mut(out), self.stream())
    }
}
