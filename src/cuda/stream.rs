//! Streams and events.

use std::ffi::c_void;

use super::driver::{Driver, Handle, cuda};
use super::gpu::{Context, Gpu};
use crate::error::Result;
use crate::host::fork::lock;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const MAX_SPARE_EVENTS: usize = 64;

/// A stream that someone else owns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub(super) Handle);

impl Stream {
    /// The legacy default stream, which NULL also names.
    pub(crate) const LEGACY: Self = Self(1);

    pub(crate) fn from_raw(stream: *mut c_void) -> Self {
        Self((stream as Handle).max(Self::LEGACY.0))
    }

    pub(crate) fn raw(self) -> usize {
        self.0
    }
}

/// A stream of ours, which waits for no other.
pub(crate) struct OwnStream(&'static Gpu, Handle);

impl OwnStream {
    pub(crate) fn get(&self) -> Stream {
        Stream(self.1)
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if let Ok(context) = self.0.enter() {
            // SAFETY: the stream is ours. The wait keeps a failed call's work from outliving it.
            unsafe {
                (context.driver.cuStreamSynchronize)(self.1);
                (context.driver.cuStreamDestroy_v2)(self.1);
            }
        }
    }
}

/// A point in a stream.
pub(crate) struct Event(&'static Gpu, Handle);

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(context) = self.0.enter() {
            // SAFETY: the event is ours.
            unsafe { (context.driver.cuEventDestroy_v2)(self.1) };
        }
    }
}

/// An event that has been recorded. It is used again once dropped, so that marking allocates nothing.
pub(crate) struct Marker(Option<Event>);

impl Marker {
    fn event(&self) -> &Event {
        self.0.as_ref().expect("held until the drop")
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        self.event().0.enter()?.is_reached(self.event())
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let event = self.0.take().expect("held until the drop");
        // A forked child must not take the parent's lock.
        if Driver::get().is_ok() {
            let mut spare = lock(&event.0.spare_events);
            if spare.len() < MAX_SPARE_EVENTS {
                spare.push(event);
            }
        }
    }
}

impl Context {
    /// The end of the stream's work so far, or `None` while it is being captured.
    pub(crate) fn mark(&self, stream: Stream) -> Result<Option<Marker>> {
        if self.is_capturing(stream)? {
            return Ok(None);
        }
        let spare = lock(&self.spare_events).pop();
        let marker = Marker(Some(spare.map_or_else(|| self.new_event(), Ok)?));
        self.record(marker.event(), stream)?;
        Ok(Some(marker))
    }

    /// Makes the later work on `stream` wait for the work on `earlier`, except in a capture.
    pub(crate) fn order_streams(&self, stream: Stream, earlier: Stream) -> Result<()> {
        if stream == earlier || self.is_capturing(stream)? {
            return Ok(());
        }
        self.mark(earlier)?.map_or(Ok(()), |marker| self.order_after(marker.event(), stream))
    }

    pub(crate) fn new_stream(&self) -> Result<OwnStream> {
        let mut stream = 0;
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))? };
        Ok(OwnStream(self.gpu, stream))
    }

    /// Blocks until the stream's work is done.
    pub(crate) fn wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: a stream is ours or is one that the caller vouches for, here and below.
        unsafe { cuda!(self.driver, cuStreamSynchronize(stream.0)) }
    }

    /// Whether the stream's work is being recorded into a graph.
    pub(crate) fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuStreamIsCapturing(stream.0, &mut status))? };
        Ok(status != 0)
    }

    pub(crate) fn new_event(&self) -> Result<Event> {
        let mut event = 0;
        // SAFETY: the output is a live local.
        unsafe { cuda!(self.driver, cuEventCreate(&mut event, EVENT_DISABLE_TIMING))? };
        Ok(Event(self.gpu, event))
    }

    pub(crate) fn record(&self, event: &Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuEventRecord(event.1, stream.0)) }
    }

    pub(crate) fn is_reached(&self, event: &Event) -> Result<bool> {
        // SAFETY: the event is alive.
        Ok(unsafe { cuda!(self.driver, cuEventQuery(event.1), unless NOT_READY)? }.is_none())
    }

    /// Blocks until the event is reached.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuEventSynchronize(event.1)) }
    }

    /// Makes the stream's later work, but not the host, wait for the event.
    pub(crate) fn order_after(&self, event: &Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(self.driver, cuStreamWaitEvent(stream.0, event.1, 0)) }
    }
}
