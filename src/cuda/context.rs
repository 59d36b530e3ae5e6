//! A GPU's primary context, and the guard that makes it current on one thread.
//!
//! Every call that needs a context is a method of [`ContextGuard`], and every destructor pushes
//! one. So no call runs in the caller's context, and none changes which context that is.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;

use cudarc::driver::sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::{CUcontext, CUdevice};

use super::device;
use super::driver::{Driver, cuda};
use crate::error::Result;
use crate::host;

/// The context that all libraries in the process share for one GPU. It is never released.
pub(crate) struct PrimaryContext {
    pub(crate) ordinal: i32,
    /// The same in every process, unlike the ordinal.
    pub(crate) uuid: [u8; 16],
    pub(crate) multiprocessors: usize,
    device: CUdevice,
    pub(super) handle: CUcontext,
}

// SAFETY: the handle is only passed to the driver, which lets any thread use a context.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    pub(super) fn retain(ordinal: i32) -> Result<Self> {
        let driver = Driver::get()?;
        let device = device::get(ordinal)?;
        let uuid = device::uuid(device)?;
        let multiprocessors = device::multiprocessors(device)?;
        let mut handle = null_mut();
        // SAFETY: the output is a live local.
        let retain = || unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) };
        host::start_library(retain)?;
        Ok(Self { ordinal, uuid, multiprocessors, device, handle })
    }

    /// Makes the context current until the result is dropped. It fails in a forked child, so that
    /// no destructor calls the driver there.
    pub(super) fn push(&'static self) -> Result<ContextGuard> {
        self.push_on(Driver::get()?)
    }

    /// [`Self::push`], for a caller that has just got the driver, and so knows it is no forked child.
    pub(super) fn push_on(&'static self, driver: &'static Driver) -> Result<ContextGuard> {
        // SAFETY: the context is retained for good.
        unsafe { cuda!(driver, cuCtxPushCurrent_v2(self.handle))? };
        let mut guard =
            ContextGuard { primary: self, driver, callers_mode: None, thread: PhantomData };
        // In the default mode, our allocating or polling would ruin a capture on any other thread.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the mode is a live local of the enum's size.
        unsafe { cuda!(driver, cuThreadExchangeStreamCaptureMode((&raw mut mode).cast()))? };
        guard.callers_mode = Some(mode);
        Ok(guard)
    }
}

/// Proof that a context is current on this thread. Drop these in the reverse order of pushing.
pub(crate) struct ContextGuard {
    pub(super) primary: &'static PrimaryContext,
    pub(super) driver: &'static Driver,
    /// The thread's `CUstreamCaptureMode` before the push.
    callers_mode: Option<u32>,
    thread: PhantomData<*const ()>,
}

impl Deref for ContextGuard {
    type Target = PrimaryContext;

    fn deref(&self) -> &PrimaryContext {
        self.primary
    }
}

impl ContextGuard {
    /// Waits for all work on this GPU, the caller's included.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { cuda!(self.driver, cuCtxSynchronize()) }
    }

    /// Lets this GPU's kernels read the memory of `peer`, and says whether they can.
    pub(crate) fn enable_peer_access(&self, peer: &PrimaryContext) -> Result<bool> {
        if peer.ordinal == self.ordinal {
            return Ok(true);
        }
        if !device::can_access_peer(self.device, peer.device)? {
            return Ok(false);
        }
        // SAFETY: the peer's context is retained for good.
        let refusal = unsafe {
            cuda!(
                self.driver,
                cuCtxEnablePeerAccess(peer.handle, 0),
                unless CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                    | CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
                    | CUDA_ERROR_TOO_MANY_PEERS
            )?
        };
        Ok(matches!(refusal, None | Some(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the outputs are live locals. Neither call can fail while the driver works.
        unsafe {
            if let Some(mut mode) = self.callers_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)((&raw mut mode).cast());
            }
            (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
        }
    }
}
