//! A lookup in progress, which the caller can wait for, cancel or read.
//!
//! A [`Fetch`] joins the [`Replies`] that background threads fill with a [`PendingLookup`], which
//! knows how to make the result from them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::replies::Replies;
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::error::{Result, ensure, error};
use crate::host::fork::Process;
use crate::host::scratch::Scratch;

/// A lookup that is planned, and whose requests are out.
pub(crate) trait PendingLookup: Send + Sync {
    /// Fails if [`Self::read`] would refuse `out`.
    fn check_output(&self, out: Output, stream: Stream) -> Result<()>;

    /// Calls `wait`, which gives the reply to each request, and then fills `out`.
    fn read(
        &self,
        wait: &dyn Fn() -> Result<Vec<Arc<Scratch>>>,
        out: Output,
        stream: Stream,
    ) -> Result<()>;

    /// Fails if the replies can never come.
    fn ensure_running(&self) -> Result<()> {
        Ok(())
    }

    /// Withdraws the requests.
    fn abort(&self) {}

    /// In a forked child, leaks what belongs to threads that are not there.
    fn abandon(&mut self) {}
}

/// A lookup whose rows are on their way, from a disk or from other ranks. Dropping it cancels it.
///
/// ```
/// use rowfeed::{GatherOptions, Stream, Tensor};
///
/// let tensor = Tensor::new(&[10, 11, 12])?;
/// let fetch = tensor.gather_async(&[2, 0], &GatherOptions::default(), Stream::default())?;
/// // Other work goes here.
/// let mut out = [0; 2];
/// fetch.read(&mut out, Stream::default())?;
/// assert_eq!(out, [12, 10]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Fetch {
    lookup: Box<dyn PendingLookup>,
    replies: Arc<Replies>,
    process: Process,
}

impl Fetch {
    pub(crate) fn new(lookup: Box<dyn PendingLookup>, replies: Arc<Replies>) -> Self {
        Self { lookup, replies, process: Process::current() }
    }

    pub(super) fn replies(&self) -> Result<&Replies> {
        ensure!(
            self.process == Process::current(),
            InvalidArgument,
            "a fetch belongs to the process that started it; start another in this forked child"
        );
        Ok(&self.replies)
    }

    /// Whether the fetch has succeeded, failed or been cancelled, after at most `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.replies()?.wait(timeout, &|| self.lookup.ensure_running())
    }

    /// Fails if [`Self::read`] would refuse `out`.
    pub(crate) fn check_output(&self, out: Output, stream: Stream) -> Result<()> {
        self.lookup.check_output(out, stream)
    }

    /// Waits for the rows, and fills `out` with them.
    pub fn read<'a>(&self, out: impl Into<Output<'a>>, stream: Stream) -> Result<()> {
        let out = out.into().named("out");
        let wait = || self.wait(Duration::MAX).and_then(|_| self.replies.outcome());
        self.lookup.read(&wait, out, stream)
    }

    /// Stops the fetch, unless it is over. A later read then fails.
    pub fn cancel(&self) -> Result<()> {
        self.replies()?.record(Err(error!(Cancelled, "the fetch was cancelled")));
        self.lookup.abort();
        Ok(())
    }

    /// Adds 1 to `eventfd` once the fetch is done. It replaces an earlier call, and a queue.
    pub(crate) fn notify(&self, eventfd: BorrowedFd<'static>) -> Result<()> {
        // An eventfd refuses the write only if it is already readable.
        let write = move || _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
        self.replies()?.on_done(Box::new(write));
        Ok(())
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if self.cancel().is_err() {
            // In a forked child these belong to threads that are not there.
            std::mem::forget(self.replies.clone());
            self.lookup.abandon();
        }
    }
}
