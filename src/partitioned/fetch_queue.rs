//! Tells one thread which of many fetches are over, without a look at the others.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::fetch::Fetch;
use super::watched::Watched;
use crate::error::{Result, ensure};
use crate::host::fork::Process;

pub(crate) struct FetchQueue {
    tags: Arc<Watched<VecDeque<u64>>>,
    process: Process,
}

impl FetchQueue {
    pub(crate) fn new() -> Self {
        Self { tags: Arc::default(), process: Process::current() }
    }

    fn tags(&self) -> Result<&Arc<Watched<VecDeque<u64>>>> {
        ensure!(
            self.process == Process::current(),
            InvalidArgument,
            "a queue of fetches belongs to the process that made it; make another in this forked \
             child"
        );
        Ok(&self.tags)
    }

    /// Has `tag` join the queue once the fetch is over.
    pub(crate) fn add(&self, fetch: &Fetch, tag: u64) -> Result<()> {
        let tags = self.tags()?.clone();
        fetch.notify(Box::new(move || {
            tags.lock().push_back(tag);
            tags.announce();
        }))
    }

    /// The oldest tag, if there is one within `patience`.
    pub(crate) fn take(&self, patience: Duration) -> Result<Option<u64>> {
        Ok(self.tags()?.wait(patience, |tags| !tags.is_empty(), || Ok(()))?.pop_front())
    }
}
