//! What a fetch waits for: a reply to each of its requests, from background threads.
//!
//! A reply from another rank has the rows. One from the disk is empty, since its rows are then in
//! the page cache. The first failure ends the fetch, and later replies are dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::error::{Error, Result, error};
use crate::host::interrupt;
use crate::host::scratch::Scratch;
use crate::host::waitable::Waitable;

struct FetchState {
    /// The reply to each request.
    replies: Vec<Option<Arc<Scratch>>>,
    /// How many of those have yet to come.
    awaited: usize,
    failure: Option<Error>,
    on_done: Option<Box<dyn FnOnce() + Send>>,
}

impl FetchState {
    fn is_done(&self) -> bool {
        self.awaited == 0 || self.failure.is_some()
    }
}

pub(crate) struct Replies {
    state: Waitable<FetchState>,
    /// Stops the work on requests that are still out.
    failed: AtomicBool,
}

impl Replies {
    pub(crate) fn new(requests: usize) -> Arc<Self> {
        let replies = vec![None; requests];
        let state = FetchState { replies, awaited: requests, failure: None, on_done: None };
        Arc::new(Self { state: Waitable::new(state), failed: AtomicBool::new(false) })
    }

    pub(crate) fn sender(self: &Arc<Self>, request: usize) -> ReplySender {
        ReplySender { replies: self.clone(), request, sent: false }
    }

    /// Records the reply to one request, or a failure. Does nothing once the fetch is done.
    pub(super) fn record(&self, outcome: Result<(usize, Scratch)>) {
        let mut state = self.state.lock();
        if state.is_done() {
            return;
        }
        match outcome {
            Ok((request, rows)) => {
                state.replies[request] = Some(Arc::new(rows));
                state.awaited -= 1;
            }
            Err(error) => {
                state.failure = Some(error);
                self.failed.store(true, Ordering::Relaxed);
            }
        }
        if state.is_done() {
            // Under the lock, so that it cannot run after a cancel has returned.
            if let Some(on_done) = state.on_done.take() {
                on_done();
            }
            drop(state);
            self.state.notify_all();
        }
    }

    /// Whether the fetch is done, after at most `timeout`. The wait ends when `check` fails.
    pub(super) fn wait(&self, timeout: Duration, check: &dyn Fn() -> Result<()>) -> Result<bool> {
        Ok(self.state.wait(timeout, FetchState::is_done, check)?.is_done())
    }

    /// The replies of a fetch that is done, or its failure.
    pub(super) fn outcome(&self) -> Result<Vec<Arc<Scratch>>> {
        let state = self.state.lock();
        match &state.failure {
            Some(error) => Err(error.clone()),
            None => Ok(state.replies.iter().flatten().cloned().collect()),
        }
    }

    /// Runs `callback`, which must not block, once the fetch is done. It replaces an earlier one.
    pub(super) fn on_done(&self, callback: Box<dyn FnOnce() + Send>) {
        let mut state = self.state.lock();
        if state.is_done() {
            callback();
        } else {
            state.on_done = Some(callback);
        }
    }
}

/// Where one reply goes. If it is dropped unused the fetch fails, so no waiter is left behind.
pub(crate) struct ReplySender {
    replies: Arc<Replies>,
    request: usize,
    sent: bool,
}

impl ReplySender {
    pub(crate) fn send(mut self, rows: Result<Scratch>) {
        self.sent = true;
        self.replies.record(rows.map(|rows| (self.request, rows)));
    }

    /// Whether the fetch has neither failed nor been cancelled.
    pub(super) fn is_awaited(&self) -> bool {
        !self.replies.failed.load(Ordering::Relaxed)
    }

    /// Runs `work`, which is interrupted if the fetch is cancelled.
    pub(super) fn while_awaited(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        interrupt::with_stop_flag(&self.replies.failed, || interrupt::check().and_then(|()| work()))
    }
}

impl Drop for ReplySender {
    fn drop(&mut self) {
        if !self.sent {
            self.replies.record(Err(error!(Cancelled, "the store was closed during the fetch")));
        }
    }
}
