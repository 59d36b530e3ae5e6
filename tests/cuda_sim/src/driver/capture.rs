//! Capturing streams into graphs, and the calls that a capture forbids.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::queue::Work;
use super::streams::StreamKind;
use super::{Driver, Gpu, Handle, Out, find, new_handle, out, this_thread};
use crate::error::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub(super) struct Capture {
    pub gpu: Gpu,
    origin: Handle,
    thread: u64,
    mode: u32,
    nodes: Vec<Work>,
    invalid: bool,
}

/// The nodes of a capture that a stream or event comes after.
#[derive(Clone)]
pub(super) struct CaptureDependencies {
    pub capture: Handle,
    nodes: BTreeSet<usize>,
}

pub(super) struct Graph {
    nodes: Vec<Work>,
    executable: bool,
}

impl Driver {
    pub(super) fn invalidate(&mut self, capture: Handle, error: Error) -> Error {
        self.captures.entry(capture).and_modify(|capture| capture.invalid = true);
        error
    }

    pub(super) fn forbid_captures(&mut self, concerned: impl Fn(&Capture) -> bool) -> Result {
        let captures = self.captures.values_mut().filter(|capture| concerned(capture));
        let count = captures.map(|capture| capture.invalid = true).count();
        require!(count == 0, STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture");
        Ok(())
    }

    /// For a call that allocates, frees or waits, which the modes of thread and capture may forbid.
    pub(super) fn forbid_in_capture(&mut self) -> Result {
        let mode = self.thread().capture_mode;
        let thread = this_thread();
        self.forbid_captures(|capture| {
            let own = capture.thread == thread && capture.mode != RELAXED && mode != RELAXED;
            own || capture.mode == GLOBAL && mode == GLOBAL
        })
    }

    /// For a call that a capturing stream never allows.
    pub(super) fn forbid_capturing(&mut self, key: Handle) -> Result {
        let Some(CaptureDependencies { capture, .. }) = self.streams[&key].capture else {
            return Ok(());
        };
        Err(self
            .invalidate(capture, violation!(STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing")))
    }

    /// The capture that work on this stream would wait for, if it is the legacy one.
    fn implied_capture(&self, key: Handle) -> Option<Handle> {
        let legacy =
            Some(&self.streams[&key]).filter(|stream| stream.role == StreamKind::Legacy)?;
        let mut linked = self.streams.values().filter(|s| s.gpu == legacy.gpu && s.blocks());
        linked.find_map(|stream| Some(stream.capture.as_ref()?.capture))
    }

    pub(super) fn forbid_legacy_in_capture(&mut self, key: Handle) -> Result {
        let Some(capture) = self.implied_capture(key) else { return Ok(()) };
        let error =
            violation!(STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture");
        Err(self.invalidate(capture, error))
    }

    pub(super) fn capture(&mut self, key: Handle, work: Work) -> Result {
        let progress =
            find(&mut self.streams, key, "stream")?.capture.as_mut().ok_or(ILLEGAL_STATE)?;
        let capture = find(&mut self.captures, progress.capture, "capture")?;
        if capture.invalid {
            return Err(STREAM_CAPTURE_INVALIDATED.into());
        }
        progress.nodes.insert(capture.nodes.len());
        capture.nodes.push(work);
        Ok(())
    }

    /// Makes a stream wait for a captured event, which draws it into the capture.
    pub(super) fn join_capture(&mut self, key: Handle, event: CaptureDependencies) -> Result {
        require!(
            self.captures.contains_key(&event.capture),
            INVALID_VALUE,
            "the event's capture has ended"
        );
        let stream = find(&mut self.streams, key, "stream")?;
        let error = match &mut stream.capture {
            _ if stream.role == StreamKind::Legacy => {
                violation!(STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot capture")
            }
            Some(own) if own.capture != event.capture => {
                violation!(STREAM_CAPTURE_MERGE, "two captures would merge")
            }
            own => {
                own.get_or_insert(event.clone()).nodes.extend(event.nodes);
                return Ok(());
            }
        };
        Err(self.invalidate(event.capture, error))
    }

    fn graph(&mut self, handle: Handle, executable: bool) -> Result<Vec<Work>> {
        let graph = find(&mut self.graphs, handle, "graph")?;
        require!(
            graph.executable == executable,
            INVALID_HANDLE,
            "a graph of the other kind is needed"
        );
        Ok(graph.nodes.clone())
    }

    fn new_graph(&mut self, nodes: Vec<Work>, executable: bool) -> Handle {
        let handle = new_handle();
        self.graphs.insert(handle, Graph { nodes, executable });
        handle
    }
}

exports!(
    fn cuStreamBeginCapture_v2(d: _, stream: Handle, mode: u32) {
        require!(mode <= RELAXED, INVALID_VALUE, "unknown mode {mode}");
        let (origin, stream) = d.resolve(stream)?;
        require!(
            stream.role != StreamKind::Legacy,
            STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot capture"
        );
        require!(stream.capture.is_none(), ILLEGAL_STATE, "the stream is capturing already");
        let capture = new_handle();
        let gpu = stream.gpu;
        let thread = this_thread();
        stream.capture = Some(CaptureDependencies { capture, nodes: BTreeSet::new() });
        d.captures.insert(
            capture,
            Capture { gpu, origin, thread, mode, nodes: Vec::new(), invalid: false },
        );
    }

    fn cuStreamEndCapture(d: _, stream: Handle, graph: Out<Handle>) {
        let (key, stream) = d.resolve(stream)?;
        let graph = out(graph)?;
        *graph = 0;
        let progress = stream
            .capture
            .clone()
            .ok_or_else(|| violation!(ILLEGAL_STATE, "the stream is not capturing"))?;
        let Capture { origin, thread, mode, .. } = d.captures[&progress.capture];
        require!(origin == key, STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
        require!(
            mode == RELAXED || thread == this_thread(),
            STREAM_CAPTURE_WRONG_THREAD,
            "the capture began on another thread"
        );
        for stream in d.streams.values_mut() {
            stream.capture.take_if(|other| other.capture == progress.capture);
        }
        let capture = d.captures.remove(&progress.capture).filter(|capture| !capture.invalid);
        let nodes = capture.ok_or(STREAM_CAPTURE_INVALIDATED)?.nodes;
        require!(
            nodes.len() == progress.nodes.len(),
            STREAM_CAPTURE_UNJOINED,
            "a forked stream was not joined"
        );
        *graph = d.new_graph(nodes, false);
    }

    /// Gives 0 for no capture, 1 for an active one and 2 for one that is invalidated.
    fn cuStreamIsCapturing(d: _, stream: Handle, status: Out<u32>) {
        let (key, stream) = d.resolve(stream)?;
        let capture = stream.capture.as_ref().map(|progress| progress.capture);
        if d.implied_capture(key).is_some() {
            return Err(STREAM_CAPTURE_IMPLICIT.into());
        }
        *out(status)? = capture.map_or(0, |capture| 1 + u32::from(d.captures[&capture].invalid));
    }

    fn cuThreadExchangeStreamCaptureMode(d: _, mode: Out<u32>) {
        let mode = out(mode)?;
        require!(*mode <= RELAXED, INVALID_VALUE, "unknown mode {mode}");
        std::mem::swap(&mut d.thread().capture_mode, mode);
    }

    fn cuGraphInstantiateWithFlags(d: _, executable: Out<Handle>, graph: Handle, _flags: u64) {
        let nodes = d.graph(graph, false)?;
        *out(executable)? = d.new_graph(nodes, true);
    }

    /// The nodes run in the order in which they were captured.
    fn cuGraphLaunch(d: _, executable: Handle, stream: Handle) {
        let nodes = d.graph(executable, true)?;
        let (key, _) = d.resolve(stream)?;
        d.forbid_capturing(key)?;
        d.enqueue(key, Arc::new(move |d| nodes.iter().try_for_each(|work| work(d))))?;
    }

    fn cuGraphDestroy(d: _, graph: Handle) {
        d.graph(graph, false)?;
        d.graphs.remove(&graph);
    }

    fn cuGraphExecDestroy(d: _, executable: Handle) {
        d.graph(executable, true)?;
        d.graphs.remove(&executable);
    }
);
