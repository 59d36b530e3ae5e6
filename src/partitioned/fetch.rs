//! The one-sided lookup.
//!
//! Replies land in buffers of the fetch's own, and the caller's thread gathers the result from
//! them. So no background thread ever holds the caller's memory, and cancelling needs no wait.

use std::sync::Arc;
use std::time::Duration;

use super::Partitioned;
use super::credentials::Credentials;
use super::grpc::Task;
use super::plan::Plan;
use super::watched::Watched;
use crate::array::Array;
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::error::{Error, Result, ensure, error};
use crate::host::fork::Process;
use crate::host::scratch::Scratch;

type Signal = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    /// The reply to each of the plan's requests.
    replies: Vec<Option<Arc<Scratch>>>,
    awaited: usize,
    failure: Option<Error>,
    signal: Option<Signal>,
}

impl State {
    fn finished(&self) -> bool {
        self.awaited == 0 || self.failure.is_some()
    }
}

type Progress = Watched<State>;

impl Progress {
    /// Records one reply, or a failure. Does nothing once the fetch is over.
    fn record(&self, outcome: Result<(usize, Scratch)>) {
        let mut state = self.lock();
        if state.finished() {
            return;
        }
        match outcome {
            Ok((request, rows)) => {
                state.replies[request] = Some(Arc::new(rows));
                state.awaited -= 1;
            }
            Err(error) => state.failure = Some(error),
        }
        if state.finished() {
            // Under the lock, so that no signal comes after a cancel has returned.
            state.signal.take().into_iter().for_each(|signal| signal());
            drop(state);
            self.announce();
        }
    }
}

/// What to ask of one peer.
#[cfg_attr(not(feature = "grpc"), expect(dead_code))]
pub(super) struct Call<'a> {
    pub(super) rank: usize,
    pub(super) address: &'a str,
    pub(super) credentials: &'a Credentials,
    pub(super) table: usize,
    pub(super) row_bytes: usize,
    pub(super) ids: &'a [i64],
    pub(super) timeout: Duration,
}

/// Where one reply goes. If it is dropped unused the fetch fails, so no waiter is left behind.
#[cfg_attr(not(feature = "grpc"), expect(dead_code))]
pub(super) struct Delivery {
    progress: Option<Arc<Progress>>,
    request: usize,
}

impl Delivery {
    #[cfg(feature = "grpc")]
    pub(super) fn deliver(mut self, rows: Result<Scratch>) {
        if let Some(progress) = self.progress.take() {
            progress.record(rows.map(|rows| (self.request, rows)));
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(progress) = &self.progress {
            progress.record(Err(error!(Cancelled, "the store was closed during the fetch")));
        }
    }
}

pub(crate) struct Fetch {
    plan: Plan,
    progress: Arc<Progress>,
    tasks: Vec<Task>,
    process: Process,
    parts: Arc<Partitioned>,
}

impl Partitioned {
    /// Sends the requests of a lookup, which fails if they are not all answered within `timeout`.
    pub(crate) fn fetch(
        self: &Arc<Self>,
        name: &str,
        ids: &Array,
        timeout: Duration,
    ) -> Result<Fetch> {
        self.ensure_open()?;
        let plan = self.plan(self.position(name)?, ids)?;
        let awaited = plan.requests.len();
        let state = State { replies: vec![None; awaited], awaited, ..State::default() };
        let progress = Arc::<Progress>::default();
        *progress.lock() = state;
        let (parts, process) = (self.clone(), Process::current());
        let mut fetch = Fetch { plan, progress, tasks: Vec::new(), process, parts };
        let Fetch { plan, progress, tasks, .. } = &mut fetch;
        for (number, request) in plan.requests.iter().enumerate() {
            let (member, ids) =
                (&self.peers[request.peer].member, &plan.wanted[request.ids.clone()]);
            let address = member.address.as_deref().ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "table '{name}': id {} is on rank {}, which is not mapped and listens on no \
                     address that this host can reach; give it one with listen, or use exchange",
                    ids[0],
                    member.rank
                )
            })?;
            let call = Call {
                rank: member.rank,
                address,
                credentials: &self.credentials,
                table: plan.table,
                row_bytes: self.tables[plan.table].row_bytes(),
                ids,
                timeout,
            };
            let delivery = Delivery { progress: Some(progress.clone()), request: number };
            tasks.push(self.network.call(&call, delivery)?);
        }
        Ok(fetch)
    }
}

impl Fetch {
    fn progress(&self) -> Result<&Progress> {
        ensure!(
            self.process == Process::current(),
            InvalidArgument,
            "a fetch belongs to the process that started it; start another in this forked child"
        );
        Ok(&self.progress)
    }

    /// Whether the fetch is over, well or badly, after at most `patience`.
    pub(crate) fn wait(&self, patience: Duration) -> Result<bool> {
        let can_end = || self.tasks.first().map_or(Ok(()), Task::ensure_running);
        Ok(self.progress()?.wait(patience, State::finished, can_end)?.finished())
    }

    /// Fails if [`Self::read`] would refuse `out`.
    pub(crate) fn check_output(&self, out: Output, stream: Stream) -> Result<()> {
        self.plan.target(&self.parts, out, stream).map(drop)
    }

    /// Waits for the replies, and gathers the result.
    pub(crate) fn read(&self, out: Output, stream: Stream) -> Result<()> {
        let mut target = self.plan.target(&self.parts, out, stream)?;
        self.wait(Duration::MAX)?;
        let replies = match &*self.progress.lock() {
            State { failure: Some(error), .. } => return Err(error.clone()),
            State { replies, .. } => replies.clone(),
        };
        let replies = Vec::from_iter(replies.iter().flatten().map(|rows| &rows[..]));
        self.plan.assemble(&self.parts, &replies, &mut target, stream)
    }

    pub(crate) fn cancel(&self) -> Result<()> {
        self.progress()?.record(Err(error!(Cancelled, "the fetch was cancelled")));
        self.tasks.iter().for_each(Task::abort);
        Ok(())
    }

    /// Has `signal`, which must not block, run once the fetch is over. It replaces an earlier one.
    pub(crate) fn notify(&self, signal: Signal) -> Result<()> {
        let mut state = self.progress()?.lock();
        match state.finished() {
            true => signal(),
            false => state.signal = Some(signal),
        }
        Ok(())
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if self.cancel().is_err() {
            // In a forked child these belong to threads that are not there.
            std::mem::forget((self.progress.clone(), std::mem::take(&mut self.tasks)));
        }
    }
}
