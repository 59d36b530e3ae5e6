//! A GPU as the rest of the library uses it: its primary context, kernels and working memory.
//!
//! [`Gpu::enter`] gives a [`Context`]. That has the methods of a [`ContextGuard`], which only call
//! the driver, and adds those that need what the [`Gpu`] keeps between calls.

use std::ops::Deref;

use parking_lot::Mutex;

use super::context::{ContextGuard, PrimaryContext};
use super::driver::Driver;
use super::kernel::{self, Kernel, KernelCache};
use super::memory::{DeviceMemory, PinnedMemory};
use super::pool::{self, PooledMemory, StreamOrderedPool};
use super::stream::{Event, Stream};
use crate::error::Result;

/// Each GPU in use. Its context, kernels and pools stay until the process ends, since making a
/// context again takes a large part of a second.
static IN_USE: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

pub(crate) struct Gpu {
    pub(super) primary: PrimaryContext,
    kernels: Mutex<KernelCache>,
    staging: StreamOrderedPool<PinnedMemory>,
    scratch: StreamOrderedPool<DeviceMemory>,
    pub(super) spare_events: Mutex<Vec<Event>>,
}

impl Deref for Gpu {
    type Target = PrimaryContext;

    fn deref(&self) -> &PrimaryContext {
        &self.primary
    }
}

impl Gpu {
    /// The GPU with that ordinal. The first call makes its context.
    pub(crate) fn get(ordinal: i32) -> Result<&'static Self> {
        Ok(Self::with_driver(ordinal)?.0)
    }

    /// [`Self::get`] and then [`Self::enter`], but with one look for a fork, which is a system call.
    pub(super) fn enter_ordinal(ordinal: i32) -> Result<Context> {
        let (gpu, driver) = Self::with_driver(ordinal)?;
        Ok(Context { gpu, guard: gpu.primary.push_on(driver)? })
    }

    fn with_driver(ordinal: i32) -> Result<(&'static Self, &'static Driver)> {
        // This comes before the lock, which a forked child must not take.
        let driver = Driver::get().map_err(|error| error.about(format_args!("GPU {ordinal}")))?;
        let mut in_use = IN_USE.lock();
        if let Some(gpu) = in_use.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok((gpu, driver));
        }
        let idle_limit = pool::idle_limit()?;
        let gpu = Box::leak(Box::new(Self {
            primary: PrimaryContext::retain(ordinal)?,
            kernels: Mutex::default(),
            staging: StreamOrderedPool::new(idle_limit),
            scratch: StreamOrderedPool::new(idle_limit),
            spare_events: Mutex::default(),
        }));
        in_use.push(gpu);
        Ok((gpu, driver))
    }

    /// Makes this GPU current until the result is dropped. It fails in a forked child.
    pub(crate) fn enter(&'static self) -> Result<Context> {
        Ok(Context { gpu: self, guard: self.primary.push()? })
    }

    /// Frees the scratch and staging memory that no call is using, on every GPU, after a wait for
    /// its queued work. It does not load the driver.
    pub(crate) fn release_scratch() -> Result<()> {
        if !Driver::is_started() {
            return Ok(());
        }
        let in_use = IN_USE.lock().clone();
        for gpu in in_use {
            let context = gpu.enter()?;
            gpu.scratch.release(&context)?;
            gpu.staging.release(&context)?;
        }
        Ok(())
    }
}

/// Proof that a GPU is current on this thread. Drop these in the reverse order of entering.
pub(crate) struct Context {
    pub(crate) gpu: &'static Gpu,
    guard: ContextGuard,
}

impl Deref for Context {
    type Target = ContextGuard;

    fn deref(&self) -> &ContextGuard {
        &self.guard
    }
}

impl Context {
    /// Loads a kernel ahead of its first launch, which would otherwise wait for the whole GPU.
    pub(crate) fn load(&self, kernel: Kernel) -> Result<()> {
        self.gpu.kernels.lock().load(self, kernel).map(drop)
    }

    /// Queues `blocks` blocks. `argument` must have the layout of the kernel's parameter.
    pub(crate) fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        argument: &impl bytemuck::NoUninit,
        stream: Stream,
    ) -> Result<()> {
        let function = self.gpu.kernels.lock().load(self, kernel)?;
        kernel::launch(self, function, blocks, kernel.threads, bytemuck::bytes_of(argument), stream)
    }

    /// At least `len` bytes of pinned memory that the host may fill now. Not for a capture.
    pub(crate) fn staging(
        &self,
        len: usize,
        stream: Stream,
    ) -> Result<PooledMemory<'_, PinnedMemory>> {
        let allocate = |len| self.allocate_pinned(len, "staging");
        self.gpu.staging.take_for_host(self, len, stream, allocate)
    }

    /// At least `len` bytes of device memory for the stream's next work. Not for a capture.
    pub(crate) fn scratch(
        &self,
        len: usize,
        stream: Stream,
    ) -> Result<PooledMemory<'_, DeviceMemory>> {
        let allocate = |len| self.allocate(len, "scratch");
        self.gpu.scratch.take_for_stream(self, len, stream, allocate)
    }

    /// Idle scratch memory for a graph to keep, if there is any: nothing is allocated.
    pub(crate) fn spare_scratch(&self, len: usize) -> Result<Option<DeviceMemory>> {
        self.gpu.scratch.remove_idle(self, len)
    }

    /// Queues a copy to the device of `len` bytes, which `fill` writes to pinned memory now.
    pub(crate) fn send(
        &self,
        to: u64,
        len: usize,
        stream: Stream,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut staging = self.staging(len, stream)?;
        fill(&mut staging.bytes_mut()[..len])?;
        self.send_pinned(to, staging.address, len, stream)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Every use of the GPU ends here, so no pool stays over its limit for long.
        self.gpu.scratch.trim(&self.guard);
        self.gpu.staging.trim(&self.guard);
    }
}
