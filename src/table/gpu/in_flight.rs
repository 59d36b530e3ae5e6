//! Knows when a view's gathers are over, without a wait for the whole GPU: that would ruin any
//! capture under way, and a garbage collector frees tables at any moment.
//!
//! An event follows the latest gather on each stream, and the view waits for those events.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use crate::cuda::{Context, Event, Stream};
use crate::error::Result;

/// Past this many streams, those that are done are forgotten.
const STREAMS_KEPT: usize = 256;

#[derive(Default)]
pub(super) struct InFlight {
    /// By thread too, since one handle names each thread's own default stream.
    latest: Mutex<HashMap<(ThreadId, Stream), Event>>,
    /// Set by a gather that no event follows.
    untracked: AtomicBool,
}

impl InFlight {
    /// Notes that a gather has been queued on the stream, or with none captured in a graph.
    pub(super) fn note(&self, context: &Context, stream: Option<Stream>) {
        if stream.is_none_or(|stream| self.record(context, stream).is_err()) {
            self.untracked.store(true, Ordering::Relaxed);
        }
    }

    fn record(&self, context: &Context, stream: Stream) -> Result<()> {
        let mut latest = self.latest.lock();
        if latest.len() > STREAMS_KEPT {
            latest.retain(|_, event| !context.is_reached(event).unwrap_or(false));
        }
        let event = match latest.entry((thread::current().id(), stream)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(context.new_event()?),
        };
        context.record(event, stream)
    }

    pub(super) fn wait(&self, context: &Context) -> Result<()> {
        let tracked = self.latest.lock().values().try_for_each(|event| context.wait_for(event));
        if tracked.is_ok() && !self.untracked.load(Ordering::Relaxed) {
            Ok(())
        } else {
            context.synchronize()
        }
    }
}
