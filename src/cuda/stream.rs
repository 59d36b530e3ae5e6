//! Streams, which are queues of work on a GPU, and events, which are points in them.
//!
//! A [`Stream`] is only a name, usually the caller's. [`OwnStream`] and [`Event`] are ours, and are
//! destroyed when they are dropped.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::sys::{CUevent, CUstream};

use super::context::{ContextGuard, PrimaryContext};
use super::driver::cuda;
use crate::error::Result;

// cudarc lacks these two, which cuda.h defines as pointers. A test compares them with it.
const CU_STREAM_LEGACY: usize = 1;
const CU_STREAM_PER_THREAD: usize = 2;

/// A CUDA stream that your program owns. A call that has an array on a GPU works in that stream's
/// order. With all arrays on the host, it is not used: pass the default.
///
/// ```
/// use rowfeed::Stream;
///
/// assert_eq!(Stream::default(), Stream::LEGACY);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub(super) CUstream);

// SAFETY: the handle is only passed to the driver, which lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Default for Stream {
    fn default() -> Self {
        Self::LEGACY
    }
}

impl Stream {
    /// The legacy default stream, which NULL also names.
    pub const LEGACY: Self = Self(without_provenance_mut(CU_STREAM_LEGACY));
    /// The default stream of whichever thread uses it.
    pub const PER_THREAD: Self = Self(without_provenance_mut(CU_STREAM_PER_THREAD));

    /// The stream with that `cudaStream_t`.
    ///
    /// # Safety
    /// It must be NULL, or a stream that is not destroyed while a call or a batch uses it.
    pub unsafe fn new(stream: *mut c_void) -> Self {
        Self::from_raw(stream)
    }

    pub(crate) fn from_raw(stream: *mut c_void) -> Self {
        if stream.is_null() { Self::LEGACY } else { Self(stream.cast()) }
    }

    pub(crate) fn raw(self) -> *mut c_void {
        self.0.cast()
    }
}

/// A stream of ours, which waits for no other.
pub(crate) struct OwnStream {
    primary: &'static PrimaryContext,
    stream: Stream,
}

impl OwnStream {
    pub(crate) fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if let Ok(context) = self.primary.push() {
            // SAFETY: the stream is ours. The wait keeps a failed call's work from outliving it.
            unsafe {
                (context.driver.cuStreamSynchronize)(self.stream.0);
                (context.driver.cuStreamDestroy_v2)(self.stream.0);
            }
        }
    }
}

/// A point in a stream.
pub(crate) struct Event {
    primary: &'static PrimaryContext,
    pub(super) handle: CUevent,
}

// SAFETY: the handle is only passed to the driver, which lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(context) = self.primary.push() {
            // SAFETY: the event is ours.
            unsafe { (context.driver.cuEventDestroy_v2)(self.handle) };
        }
    }
}

impl ContextGuard {
    pub(crate) fn new_stream(&self) -> Result<OwnStream> {
        let mut handle = null_mut();
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuStreamCreate(&mut handle, CU_STREAM_NON_BLOCKING as u32))? };
        Ok(OwnStream { primary: self.primary, stream: Stream(handle) })
    }

    /// Blocks until the stream's work is done.
    pub(crate) fn wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: a stream is ours or is one that the caller vouches for, here and below.
        unsafe { cuda!(self.driver, cuStreamSynchronize(stream.0)) }
    }

    /// Whether the stream's work is being recorded into a graph.
    pub(crate) fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0u32;
        // SAFETY: the output is a live local of the enum's size.
        unsafe { cuda!(self.driver, cuStreamIsCapturing(stream.0, (&raw mut status).cast()))? };
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE as u32)
    }

    pub(crate) fn new_event(&self) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING as u32))? };
        Ok(Event { primary: self.primary, handle })
    }

    /// Moves the event to the end of the stream's work so far.
    pub(crate) fn record(&self, event: &Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuEventRecord(event.handle, stream.0)) }
    }

    pub(crate) fn is_reached(&self, event: &Event) -> Result<bool> {
        // SAFETY: the event is alive.
        let pending =
            unsafe { cuda!(self.driver, cuEventQuery(event.handle), unless CUDA_ERROR_NOT_READY)? };
        Ok(pending.is_none())
    }

    /// Blocks until the event is reached.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuEventSynchronize(event.handle)) }
    }

    /// Makes the stream's later work, but not the host, wait for the event.
    pub(crate) fn order_after(&self, event: &Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuStreamWaitEvent(stream.0, event.handle, 0)) }
    }
}
