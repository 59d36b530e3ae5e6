//! Recorded events, by which a binding learns when a call's arrays may be freed.
//!
//! A binding records one after every gather. So the CUDA event of a dropped one is kept with its
//! [`Gpu`] for the next one, and recording allocates nothing.

use std::ffi::c_void;

use super::driver::Driver;
use super::gpu::{Context, Gpu};
use super::stream::{Event, Stream};
use crate::error::Result;

const MAX_SPARE_EVENTS: usize = 64;

/// An event that has been recorded.
pub(crate) struct RecordedEvent {
    gpu: &'static Gpu,
    event: Option<Event>,
}

impl RecordedEvent {
    /// The end of the work so far on a GPU's stream, or `None` while that is being captured.
    pub(crate) fn record(ordinal: i32, stream: Stream) -> Result<Option<Self>> {
        Self::record_in(&Gpu::get(ordinal)?.enter()?, stream)
    }

    fn record_in(context: &Context, stream: Stream) -> Result<Option<Self>> {
        if context.is_capturing(stream)? {
            return Ok(None);
        }
        let spare = context.gpu.spare_events.lock().pop();
        let event = match spare {
            Some(event) => event,
            None => context.new_event()?,
        };
        let recorded = Self { gpu: context.gpu, event: Some(event) };
        context.record(recorded.event(), stream)?;
        Ok(Some(recorded))
    }

    /// Whether the work before the event has run. It does not wait.
    pub(crate) fn query(&self) -> Result<bool> {
        self.gpu.enter()?.is_reached(self.event())
    }

    /// Makes the later work on `stream`, but not the host, wait for the event.
    pub(crate) fn order_before(&self, stream: Stream) -> Result<()> {
        self.gpu.enter()?.order_after(self.event(), stream)
    }

    /// The `CUevent`.
    pub(crate) fn raw(&self) -> *mut c_void {
        self.event().handle.cast()
    }

    fn event(&self) -> &Event {
        self.event.as_ref().expect("held until the drop")
    }
}

impl Drop for RecordedEvent {
    fn drop(&mut self) {
        let event = self.event.take().expect("held until the drop");
        // A forked child must not take the parent's lock.
        if Driver::is_started() {
            let mut spare = self.gpu.spare_events.lock();
            if spare.len() < MAX_SPARE_EVENTS {
                spare.push(event);
            }
        }
    }
}

impl Gpu {
    /// Makes the later work on `stream` wait for the work on `earlier`, except in a capture.
    pub(crate) fn order(&'static self, stream: Stream, earlier: Stream) -> Result<()> {
        let context = self.enter()?;
        if stream == earlier || context.is_capturing(stream)? {
            return Ok(());
        }
        if let Some(end) = RecordedEvent::record_in(&context, earlier)? {
            context.order_after(end.event(), stream)?;
        }
        Ok(())
    }
}
