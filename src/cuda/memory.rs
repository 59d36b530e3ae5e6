//! Device memory, pinned host memory, and copies between them.

use std::slice;
use std::sync::atomic::AtomicU64;

use super::driver::cuda;
use super::gpu::{Context, Gpu};
use super::stream::Stream;
use crate::error::Result;
use crate::host::limits;

/// `PORTABLE | DEVICEMAP`: every GPU's kernels can reach it.
pub(super) const FOR_ALL_GPUS: u32 = 1 | 2;

pub(super) const POINTER_MEMORY_TYPE: u32 = 2;
pub(super) const POINTER_DEVICE_POINTER: u32 = 3;
pub(super) const POINTER_IS_MANAGED: u32 = 8;
pub(super) const POINTER_DEVICE_ORDINAL: u32 = 9;
pub(super) const POINTER_RANGE_START: u32 = 11;
pub(super) const MEMORY_TYPE_DEVICE: u64 = 2;

/// Uninitialised memory on one GPU. Freeing it waits for that GPU.
pub(crate) struct DeviceMemory {
    pub(crate) gpu: &'static Gpu,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(context) = self.gpu.enter() {
            // SAFETY: the memory is ours.
            unsafe { (context.driver.cuMemFree_v2)(self.address) };
        }
    }
}

/// Host memory that kernels reach at the same address. Leave it alone while one may be using it.
pub(crate) struct PinnedMemory {
    gpu: &'static Gpu,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl PinnedMemory {
    /// For memory that a kernel may be writing.
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory is ours, mapped, initialised and aligned to a page.
        unsafe { slice::from_raw_parts(self.address as *const AtomicU64, self.len / 8) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours, mapped and initialised, and `&mut self` excludes other users.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if let Ok(context) = self.gpu.enter() {
            // SAFETY: the memory is ours.
            unsafe { (context.driver.cuMemFreeHost)(self.address as *mut u8) };
        }
    }
}

impl Context {
    /// `purpose` completes "bytes for ...".
    pub(crate) fn allocate(&self, len: usize, purpose: &str) -> Result<DeviceMemory> {
        let mut address = 0;
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuMemAlloc_v2(&mut address, len.max(1))) }.map_err(
            |error| {
                let free =
                    self.free_memory().map_or(String::new(), |free| format!(", with {free} free"));
                error.about(format!(
                    "cannot have {len} bytes for {purpose} on GPU {}{free}",
                    self.ordinal
                ))
            },
        )?;
        Ok(DeviceMemory { gpu: self.gpu, address, len })
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        let mut free = 0;
        // SAFETY: the outputs are live locals.
        unsafe { cuda!(self.driver, cuMemGetInfo_v2(&mut free, &mut 0))? };
        Ok(free)
    }

    pub(crate) fn allocate_pinned(&self, len: usize, purpose: &str) -> Result<PinnedMemory> {
        limits::ensure_memory(len, purpose)?;
        let mut start = std::ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuMemHostAlloc(&mut start, len.max(1), FOR_ALL_GPUS)) }
            .map_err(|error| error.about(format!("cannot pin {len} bytes for {purpose}")))?;
        Ok(PinnedMemory { gpu: self.gpu, address: start as u64, len })
    }

    /// A copy of `bytes` on this GPU, ready for any stream.
    pub(crate) fn upload(&self, bytes: &[u8], purpose: &str) -> Result<DeviceMemory> {
        let memory = self.allocate(bytes.len(), purpose)?;
        self.write(memory.address, bytes, self.new_stream()?.get())?;
        Ok(memory)
    }

    /// Copies to the device in the stream's order, and waits for that.
    pub(crate) fn write(&self, to: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the slice is borrowed until the wait is over.
            unsafe {
                cuda!(self.driver, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr(), bytes.len(), stream.0))?
            };
        }
        self.finish_copy(stream)
    }

    /// Copies from the device in the stream's order, and waits for that.
    pub(crate) fn read(&self, from: u64, out: &mut [u8], stream: Stream) -> Result<()> {
        if !out.is_empty() {
            // SAFETY: the slice is borrowed until the wait is over.
            unsafe {
                cuda!(
                    self.driver,
                    cuMemcpyDtoHAsync_v2(out.as_mut_ptr(), from, out.len(), stream.0)
                )?
            };
        }
        self.finish_copy(stream)
    }

    /// No copy may outlive the borrow of its host memory, even if the wait for it fails.
    fn finish_copy(&self, stream: Stream) -> Result<()> {
        self.wait(stream).inspect_err(|_| drop(self.synchronize()))
    }

    /// Queues a copy between device addresses.
    pub(crate) fn copy(&self, to: u64, from: u64, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: it takes no host pointer.
        unsafe { cuda!(self.driver, cuMemcpyDtoDAsync_v2(to, from, len, stream.0)) }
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

    /// Queues a copy to the device from the address of [`PinnedMemory`].
    pub(crate) fn send_pinned(&self, to: u64, from: u64, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the driver only reads, and its lender keeps pinned memory until the work is done.
        unsafe { cuda!(self.driver, cuMemcpyHtoDAsync_v2(to, from as *const u8, len, stream.0)) }
    }

    /// Queues the zeroing of device memory.
    pub(crate) fn zero(&self, address: u64, len: usize, stream: Stream) -> Result<()> {
        self.fill(address, 0, len, stream)
    }

    /// Queues the filling of device memory with one byte.
    pub(crate) fn fill(&self, address: u64, byte: u8, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: it takes no host pointer.
        unsafe { cuda!(self.driver, cuMemsetD8Async(address, byte, len, stream.0)) }
    }

    /// One of the `POINTER_` facts about an address, or `None` if CUDA knows none here.
    pub(super) fn pointer_fact(&self, fact: u32, address: u64) -> Result<Option<u64>> {
        let mut value = 0u64;
        // SAFETY: each of those facts has at most eight bytes, which are little-endian.
        let unknown = unsafe {
            let value = (&raw mut value).cast();
            cuda!(self.driver, cuPointerGetAttribute(value, fact, address), unless INVALID_VALUE)?
        };
        Ok(unknown.is_none().then_some(value))
    }
}
