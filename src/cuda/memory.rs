//! Allocates device memory and pinned host memory, and copies between them.
//!
//! A copy from or to a slice waits until it is done, since the slice is only borrowed. The other
//! copies and the fills are only queued.

use std::ffi::c_void;
use std::slice;
use std::sync::atomic::AtomicU64;

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUpointer_attribute,
};

use super::context::{ContextGuard, PrimaryContext};
use super::driver::cuda;
use super::stream::Stream;
use crate::error::Result;
use crate::host::limits;

/// Uninitialised memory on one GPU. Freeing it waits for that GPU.
pub(crate) struct DeviceMemory {
    pub(super) primary: &'static PrimaryContext,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(context) = self.primary.push() {
            // SAFETY: the memory is ours.
            unsafe { (context.driver.cuMemFree_v2)(self.address) };
        }
    }
}

/// Host memory that kernels reach at the same address. Leave it alone while one may be using it.
pub(crate) struct PinnedMemory {
    primary: &'static PrimaryContext,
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
        if let Ok(context) = self.primary.push() {
            // SAFETY: the memory is ours.
            unsafe { (context.driver.cuMemFreeHost)(self.address as *mut c_void) };
        }
    }
}

impl ContextGuard {
    /// `purpose` completes "bytes for ...".
    pub(crate) fn allocate(&self, len: usize, purpose: &str) -> Result<DeviceMemory> {
        let mut address = 0;
        // SAFETY: the output is a live local.
        let allocated = unsafe { cuda!(self.driver, cuMemAlloc_v2(&mut address, len.max(1))) };
        if let Err(error) = allocated {
            let gpu = self.ordinal;
            let free =
                self.free_memory().map_or(String::new(), |free| format!(", with {free} free"));
            let failure = format!("cannot have {len} bytes for {purpose} on GPU {gpu}{free}");
            return Err(error.about(failure));
        }
        Ok(DeviceMemory { primary: self.primary, address, len })
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        let mut free = 0;
        // SAFETY: the outputs are live locals.
        unsafe { cuda!(self.driver, cuMemGetInfo_v2(&mut free, &mut 0))? };
        Ok(free)
    }

    pub(crate) fn allocate_pinned(&self, len: usize, purpose: &str) -> Result<PinnedMemory> {
        limits::ensure_memory(len, purpose)?;
        // Every GPU's kernels can reach it.
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        let mut start = std::ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuMemHostAlloc(&mut start, len.max(1), flags)) }
            .map_err(|error| error.about(format!("cannot pin {len} bytes for {purpose}")))?;
        Ok(PinnedMemory { primary: self.primary, address: start as u64, len })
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
            let from = bytes.as_ptr().cast();
            // SAFETY: the slice is borrowed until the wait is over.
            unsafe { cuda!(self.driver, cuMemcpyHtoDAsync_v2(to, from, bytes.len(), stream.0))? };
        }
        self.finish_copy(stream)
    }

    /// Copies from the device in the stream's order, and waits for that.
    pub(crate) fn read(&self, from: u64, out: &mut [u8], stream: Stream) -> Result<()> {
        if !out.is_empty() {
            let to = out.as_mut_ptr().cast();
            // SAFETY: the slice is borrowed until the wait is over.
            unsafe { cuda!(self.driver, cuMemcpyDtoHAsync_v2(to, from, out.len(), stream.0))? };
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

    /// Queues a copy between two GPUs. The driver takes it through the host unless they are peers.
    pub(crate) fn copy_between(
        &self,
        (to_gpu, to): (&PrimaryContext, u64),
        (from_gpu, from): (&PrimaryContext, u64),
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: it takes no host pointer, and both contexts are retained for good.
        unsafe {
            cuda!(
                self.driver,
                cuMemcpyPeerAsync(to, to_gpu.handle, from, from_gpu.handle, len, stream.0)
            )
        }
    }

    /// Queues a copy to the device from the address of [`PinnedMemory`].
    pub(crate) fn send_pinned(&self, to: u64, from: u64, len: usize, stream: Stream) -> Result<()> {
        let from = from as *const c_void;
        // SAFETY: the driver only reads, and its owner keeps pinned memory until the work is done.
        unsafe { cuda!(self.driver, cuMemcpyHtoDAsync_v2(to, from, len, stream.0)) }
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

    /// An attribute of an address, or `None` if CUDA knows no such address here. The attribute must
    /// be an integer or an address.
    pub(super) fn pointer_attribute(
        &self,
        attribute: CUpointer_attribute,
        address: u64,
    ) -> Result<Option<u64>> {
        let mut value = 0u64;
        let out = (&raw mut value).cast();
        // SAFETY: such an attribute has at most eight bytes, which are little-endian.
        let unknown = unsafe {
            cuda!(
                self.driver,
                cuPointerGetAttribute(out, attribute, address),
                unless CUDA_ERROR_INVALID_VALUE
            )?
        };
        Ok(unknown.is_none().then_some(value))
    }
}
