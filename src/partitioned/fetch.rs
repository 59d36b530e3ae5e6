//! The one-sided lookup: one call to each peer that has remote rows, answered in the background.
//!
//! Replies land in buffers of the fetch's own, and the caller's thread gathers the result from
//! them. So no background thread ever holds the caller's memory, and cancelling needs no wait.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::call::FetchCall;
use super::grpc::CallHandle;
use super::plan::LookupPlan;
use super::store::Partitioned;
use super::waitable::Waitable;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Error, Result, ensure, error};
use crate::host::fork::Process;
use crate::host::scratch::Scratch;

struct FetchState {
    /// The reply to each of the plan's requests.
    replies: Vec<Option<Arc<Scratch>>>,
    /// How many of those have yet to come.
    awaited: usize,
    failure: Option<Error>,
    on_done: Option<Box<dyn FnOnce() + Send>>,
}

impl FetchState {
    fn new(requests: usize) -> Self {
        Self { replies: vec![None; requests], awaited: requests, failure: None, on_done: None }
    }

    fn is_done(&self) -> bool {
        self.awaited == 0 || self.failure.is_some()
    }
}

/// Records the reply to one request, or a failure. Does nothing once the fetch is done.
fn record(shared: &Waitable<FetchState>, outcome: Result<(usize, Scratch)>) {
    let mut state = shared.lock();
    if state.is_done() {
        return;
    }
    match outcome {
        Ok((request, rows)) => {
            state.replies[request] = Some(Arc::new(rows));
            state.awaited -= 1;
        }
        Err(error) => state.failure = Some(error),
    }
    if state.is_done() {
        // Under the lock, so that it cannot run after a cancel has returned.
        if let Some(on_done) = state.on_done.take() {
            on_done();
        }
        drop(state);
        shared.notify_all();
    }
}

/// Where one reply goes. If it is dropped unused the fetch fails, so no waiter is left behind.
struct ReplySender {
    state: Option<Arc<Waitable<FetchState>>>,
    request: usize,
}

impl ReplySender {
    fn send(mut self, rows: Result<Scratch>) {
        if let Some(state) = self.state.take() {
            record(&state, rows.map(|rows| (self.request, rows)));
        }
    }
}

impl Drop for ReplySender {
    fn drop(&mut self) {
        if let Some(state) = &self.state {
            record(state, Err(error!(Cancelled, "the store was closed during the fetch")));
        }
    }
}

pub(crate) struct Fetch {
    plan: LookupPlan,
    state: Arc<Waitable<FetchState>>,
    calls: Vec<CallHandle>,
    process: Process,
    parts: Arc<Partitioned>,
}

impl Fetch {
    /// Sends the requests of a lookup, which fails if they are not all answered within `timeout`.
    /// Ids on a GPU are first copied to the host, in the order of `stream`.
    pub(crate) fn new(
        parts: &Arc<Partitioned>,
        table: &str,
        ids: &Input,
        timeout: Duration,
        stream: Stream,
    ) -> Result<Self> {
        let ids = ids.to_host(stream)?;
        parts.ensure_open()?;
        let plan = LookupPlan::new(&parts.catalog, table, ids.array())?;
        let mut fetch = Self {
            state: Arc::new(Waitable::new(FetchState::new(plan.requests.len()))),
            plan,
            calls: Vec::new(),
            process: Process::current(),
            parts: parts.clone(),
        };
        // If one call cannot start, dropping the fetch cancels the earlier ones.
        for request in 0..fetch.plan.requests.len() {
            let call = fetch.start_call(request, timeout)?;
            fetch.calls.push(call);
        }
        Ok(fetch)
    }

    /// Sends the plan's request with that number.
    fn start_call(&self, request: usize, timeout: Duration) -> Result<CallHandle> {
        let catalog = &self.parts.catalog;
        let table = &catalog.tables[self.plan.table];
        let peer = &catalog.peers[self.plan.requests[request].peer].info;
        let ids = self.plan.ids_of(&self.plan.requests[request]);
        let address = peer.address.as_deref().ok_or_else(|| {
            error!(
                InvalidArgument,
                "table '{}': id {} is on rank {}, which is not mapped and listens on no address \
                 that this host can reach; give it one with listen, or use exchange",
                table.name,
                ids[0],
                peer.rank
            )
        })?;
        let call = FetchCall {
            rank: peer.rank,
            address,
            credentials: &self.parts.credentials,
            table: self.plan.table,
            row_bytes: table.stored_row_bytes(),
            ids,
            timeout,
        };
        let sender = ReplySender { state: Some(self.state.clone()), request };
        self.parts.network.call(&call, move |rows| sender.send(rows))
    }

    fn state(&self) -> Result<&Waitable<FetchState>> {
        ensure!(
            self.process == Process::current(),
            InvalidArgument,
            "a fetch belongs to the process that started it; start another in this forked child"
        );
        Ok(&self.state)
    }

    /// Whether the fetch has succeeded, failed or been cancelled, after at most `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> Result<bool> {
        // All calls run on one runtime, so the first speaks for them all.
        let ensure_running = || match self.calls.first() {
            Some(call) => call.ensure_running(),
            None => Ok(()),
        };
        Ok(self.state()?.wait(timeout, FetchState::is_done, ensure_running)?.is_done())
    }

    /// Fails if [`Self::read`] would refuse `out`.
    pub(crate) fn check_output(&self, out: Output, stream: Stream) -> Result<()> {
        self.plan.target(&self.parts.catalog, out, stream).map(drop)
    }

    /// Waits for the replies, and gathers the result.
    pub(crate) fn read(&self, out: Output, stream: Stream) -> Result<()> {
        let mut target = self.plan.target(&self.parts.catalog, out, stream)?;
        self.wait(Duration::MAX)?;
        let replies = match &*self.state.lock() {
            FetchState { failure: Some(error), .. } => return Err(error.clone()),
            FetchState { replies, .. } => replies.clone(),
        };
        let replies = Vec::from_iter(replies.iter().flatten().map(|rows| &rows[..]));
        self.plan.assemble(&self.parts.catalog, &replies, &mut target, stream)
    }

    pub(crate) fn cancel(&self) -> Result<()> {
        record(self.state()?, Err(error!(Cancelled, "the fetch was cancelled")));
        self.calls.iter().for_each(CallHandle::abort);
        Ok(())
    }

    /// Adds 1 to `eventfd` once the fetch is done. See [`Self::on_done`].
    pub(crate) fn notify(&self, eventfd: BorrowedFd<'static>) -> Result<()> {
        // An eventfd refuses the write only if it is already readable.
        self.on_done(move || _ = rustix::io::write(eventfd, &1u64.to_ne_bytes()))
    }

    /// Runs `callback`, which must not block, once the fetch is done. It replaces an earlier one.
    pub(super) fn on_done(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = self.state()?.lock();
        if state.is_done() {
            callback();
        } else {
            state.on_done = Some(Box::new(callback));
        }
        Ok(())
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if self.cancel().is_err() {
            // In a forked child these belong to threads that are not there.
            std::mem::forget(self.state.clone());
            std::mem::forget(std::mem::take(&mut self.calls));
        }
    }
}
