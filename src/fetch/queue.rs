//! Tells one thread which of many fetches are done, without a look at the others.
//!
//! Each fetch that is added pushes a tag of the caller's choice onto the queue when it is done.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::future::Fetch;
use crate::error::{Result, ensure};
use crate::host::fork::Process;
use crate::host::waitable::Waitable;

pub(crate) struct FetchQueue {
    tags: Arc<Waitable<VecDeque<u64>>>,
    process: Process,
}

impl FetchQueue {
    pub(crate) fn new() -> Self {
        Self { tags: Arc::new(Waitable::new(VecDeque::new())), process: Process::current() }
    }

    fn tags(&self) -> Result<&Arc<Waitable<VecDeque<u64>>>> {
        ensure!(
            self.process == Process::current(),
            InvalidArgument,
            "a queue of fetches belongs to the process that made it; make another in this forked \
             child"
        );
        Ok(&self.tags)
    }

    /// Has `tag` join the queue once the fetch is done.
    pub(crate) fn add(&self, fetch: &Fetch, tag: u64) -> Result<()> {
        let tags = self.tags()?.clone();
        fetch.replies()?.on_done(Box::new(move || {
            tags.lock().push_back(tag);
            tags.notify_all();
        }));
        Ok(())
    }

    /// The oldest tag, if there is one within `timeout`.
    pub(crate) fn take(&self, timeout: Duration) -> Result<Option<u64>> {
        Ok(self.tags()?.wait(timeout, |tags| !tags.is_empty(), || Ok(()))?.pop_front())
    }
}
