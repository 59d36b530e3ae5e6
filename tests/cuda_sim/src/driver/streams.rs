//! Streams, events and host functions: what each piece of work has to wait for.

use std::sync::Arc;
use std::time::Instant;

use super::capture::CaptureDependencies;
use super::devices::context_handle;
use super::queue::{TaskId, Work};
use super::{Driver, Gpu, Handle, IN_HOST_FUNCTION, Out, find, new_handle, out, this_thread};
use crate::error::*;

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StreamKind {
    Legacy,
    PerThread(u64),
    Blocking,
    NonBlocking,
}

pub(super) struct Stream {
    pub gpu: Gpu,
    pub role: StreamKind,
    last: TaskId,
    pub capture: Option<CaptureDependencies>,
}

impl Stream {
    pub fn is_created(&self) -> bool {
        matches!(self.role, StreamKind::Blocking | StreamKind::NonBlocking)
    }

    /// Whether this stream and the legacy one wait for each other.
    pub fn blocks(&self) -> bool {
        matches!(self.role, StreamKind::Blocking | StreamKind::PerThread(_))
    }
}

pub(super) struct Event {
    pub gpu: Gpu,
    timed: bool,
    last: TaskId,
    capture: Option<CaptureDependencies>,
    reached: Option<Instant>,
}

fn nothing() -> Work {
    Arc::new(|_| Ok(()))
}

impl Driver {
    fn new_stream(&mut self, gpu: Gpu, role: StreamKind) -> Handle {
        let handle = new_handle();
        self.streams.insert(handle, Stream { gpu, role, last: 0, capture: None });
        handle
    }

    /// The legacy or a per-thread stream, which is made on first use.
    fn implicit(&mut self, gpu: Gpu, role: StreamKind) -> Handle {
        let known =
            self.streams.iter().find(|(_, stream)| (stream.gpu, stream.role) == (gpu, role));
        known.map(|(&key, _)| key).unwrap_or_else(|| self.new_stream(gpu, role))
    }

    /// Turns a caller's stream, which may be one of the three special values, into a key.
    pub(super) fn resolve(&mut self, stream: Handle) -> Result<(Handle, &mut Stream)> {
        let mut key = stream;
        if stream <= 2 {
            let gpu = self.current()?;
            let role =
                if stream == 2 { StreamKind::PerThread(this_thread()) } else { StreamKind::Legacy };
            key = self.implicit(gpu, role);
        }
        Ok((key, find(&mut self.streams, key, "stream")?))
    }

    /// What new work on a stream that is not capturing has to wait for.
    fn predecessors(&mut self, key: Handle) -> Result<Vec<TaskId>> {
        self.forbid_legacy_in_capture(key)?;
        let stream = &self.streams[&key];
        let linked =
            |a: &Stream, b: &Stream| a.gpu == b.gpu && a.role == StreamKind::Legacy && b.blocks();
        let others =
            self.streams.values().filter(|other| linked(stream, other) || linked(other, stream));
        Ok(others.chain([stream]).map(|stream| stream.last).collect())
    }

    fn enqueue_after(&mut self, key: Handle, work: Work, also: TaskId) -> Result<TaskId> {
        let after = [self.predecessors(key)?, vec![also]].concat();
        let stream = find(&mut self.streams, key, "stream")?;
        stream.last = self.queue.push(stream.gpu, work, after);
        Ok(stream.last)
    }

    /// Queues work, or adds it to the graph that the stream is capturing.
    pub(super) fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        match self.resolve(stream)? {
            (key, Stream { capture: Some(_), .. }) => self.capture(key, work),
            (key, _) => self.enqueue_after(key, work, 0).map(drop),
        }
    }

    /// What the host has to wait for on a stream.
    fn outstanding(&mut self, stream: Handle) -> Result<Vec<TaskId>> {
        let (key, _) = self.resolve(stream)?;
        self.forbid_capturing(key)?;
        self.forbid_in_capture()?;
        // Only the legacy stream stands for other streams too.
        let stream = &self.streams[&key];
        if stream.role == StreamKind::Legacy {
            self.predecessors(key)
        } else {
            Ok(vec![stream.last])
        }
    }

    pub(super) fn synchronize(&mut self, stream: Handle) -> Result {
        let goals = self.outstanding(stream)?;
        self.finish(goals)
    }

    /// What the host has to wait for on an event.
    fn recorded(&mut self, event: Handle) -> Result<Vec<TaskId>> {
        let event = find(&mut self.events, event, "event")?;
        let last = event.last;
        if let Some(capture) = event.capture.as_ref().map(|progress| progress.capture) {
            return Err(self.invalidate(
                capture,
                violation!(CAPTURED_EVENT, "the event was recorded in a capture"),
            ));
        }
        self.forbid_in_capture()?;
        Ok(vec![last])
    }

    fn create_stream(&mut self, flags: u32) -> Result<Handle> {
        require!(flags <= NON_BLOCKING, INVALID_VALUE, "unknown flags {flags:#x}");
        let gpu = self.current()?;
        Ok(self.new_stream(
            gpu,
            if flags == NON_BLOCKING { StreamKind::NonBlocking } else { StreamKind::Blocking },
        ))
    }
}

exports!(
    fn cuStreamCreate(d: _, stream: Out<Handle>, flags: u32) {
        *out(stream)? = d.create_stream(flags)?;
    }

    fn cuStreamCreateWithPriority(d: _, stream: Out<Handle>, flags: u32, _priority: i32) {
        *out(stream)? = d.create_stream(flags)?;
    }

    /// The stream's work stays queued.
    fn cuStreamDestroy_v2(d: _, stream: Handle) {
        find(&mut d.streams, stream, "stream")?;
        d.forbid_capturing(stream)?;
        if let Some(gone) = d.streams.remove(&stream).filter(Stream::blocks) {
            // The legacy stream still has to wait for it.
            let legacy = d.implicit(gone.gpu, StreamKind::Legacy);
            let legacy = find(&mut d.streams, legacy, "stream")?;
            legacy.last = d.queue.push(gone.gpu, nothing(), vec![legacy.last, gone.last]);
        }
    }

    /// Fails on a stream that is capturing, as the real one is reported to.
    fn cuStreamGetId(d: _, stream: Handle, id: Out<u64>) {
        let (key, _) = d.resolve(stream)?;
        d.forbid_capturing(key)?;
        *out(id)? = key;
    }

    fn cuStreamGetCtx(d: _, stream: Handle, context: Out<Handle>) {
        *out(context)? = context_handle(d.resolve(stream)?.1.gpu);
    }

    fn cuStreamGetFlags(d: _, stream: Handle, flags: Out<u32>) {
        *out(flags)? = (d.resolve(stream)?.1.role == StreamKind::NonBlocking).into();
    }

    fn cuStreamSynchronize(d: _, stream: Handle) {
        d.synchronize(stream)?;
    }

    fn cuStreamQuery(d: _, stream: Handle) {
        let goals = d.outstanding(stream)?;
        d.poll(goals)?;
    }

    fn cuStreamWaitEvent(d: _, stream: Handle, event: Handle, flags: u32) {
        require!(flags == 0, INVALID_VALUE, "flags {flags:#x} are not simulated");
        let event = find(&mut d.events, event, "event")?;
        let last = event.last;
        let captured = event.capture.clone();
        let (key, stream) = d.resolve(stream)?;
        match (captured, stream.capture.as_ref().map(|progress| progress.capture)) {
            (Some(progress), _) => d.join_capture(key, progress)?,
            (None, None) => _ = d.enqueue_after(key, nothing(), last)?,
            (None, Some(_)) if last == 0 => {}
            (None, Some(capture)) => {
                let error =
                    violation!(STREAM_CAPTURE_ISOLATION, "a capture waits for work outside it");
                return Err(d.invalidate(capture, error));
            }
        }
    }

    /// The function runs on the thread that waits for it, with the driver locked.
    fn cuLaunchHostFunc(d: _, stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        let function = function.ok_or_else(|| violation!(INVALID_VALUE, "the function is null"))?;
        let work = move |_: &mut Driver| {
            IN_HOST_FUNCTION.set(true);
            function(data);
            IN_HOST_FUNCTION.set(false);
            Ok(())
        };
        d.enqueue(stream, Arc::new(work))?;
    }

    fn cuEventCreate(d: _, event: Out<Handle>, flags: u32) {
        require!(flags < 4, INVALID_VALUE, "flags {flags:#x} are not simulated");
        let gpu = d.current()?;
        let event = out(event)?;
        let timed = flags & DISABLE_TIMING == 0;
        *event = new_handle();
        d.events.insert(*event, Event { gpu, timed, last: 0, capture: None, reached: None });
    }

    fn cuEventDestroy_v2(d: _, event: Handle) {
        find(&mut d.events, event, "event")?;
        d.events.remove(&event);
    }

    fn cuEventRecord(d: _, event: Handle, stream: Handle) {
        let gpu = find(&mut d.events, event, "event")?.gpu;
        let (key, stream) = d.resolve(stream)?;
        require!(stream.gpu == gpu, INVALID_HANDLE, "the event and the stream are in two contexts");
        let capture = stream.capture.clone();
        let stamp = move |d: &mut Driver| {
            d.events.entry(event).and_modify(|event| event.reached = Some(Instant::now()));
            Ok(())
        };
        let last = if capture.is_some() { 0 } else { d.enqueue_after(key, Arc::new(stamp), 0)? };
        let event = find(&mut d.events, event, "event")?;
        (event.last, event.capture, event.reached) = (last, capture, None);
    }

    fn cuEventSynchronize(d: _, event: Handle) {
        let goals = d.recorded(event)?;
        d.finish(goals)?;
    }

    fn cuEventQuery(d: _, event: Handle) {
        let goals = d.recorded(event)?;
        d.poll(goals)?;
    }

    fn cuEventElapsedTime(d: _, milliseconds: Out<f32>, start: Handle, end: Handle) {
        let mut reached = |event| {
            let event = find(&mut d.events, event, "event")?;
            require!(event.timed && event.last != 0, INVALID_HANDLE, "the event has no time");
            event.reached.ok_or(Error::from(NOT_READY))
        };
        *out(milliseconds)? = (reached(end)? - reached(start)?).as_secs_f32() * 1e3;
    }
);
