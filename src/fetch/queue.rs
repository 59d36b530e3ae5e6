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

/// Tells one thread which of many fetches are over, without a look at the others.
///
/// ```
/// use std::time::Duration;
/// use rowfeed::{FetchQueue, GatherOptions, Stream, Tensor};
///
/// let tensor = Tensor::new(&[10, 11, 12])?;
/// let fetch = tensor.gather_async(&[2], &GatherOptions::default(), Stream::default())?;
/// let queue = FetchQueue::new();
/// queue.add(&fetch, 7)?;
/// assert_eq!(queue.take(Duration::from_secs(5))?, Some(7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FetchQueue {
    tags: Arc<Waitable<VecDeque<u64>>>,
    process: Process,
}

impl Default for FetchQueue {
    fn default() -> Self {
        Self::new()
    }
}

impl FetchQueue {
    /// An empty queue.
    pub fn new() -> Self {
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
    pub fn add(&self, fetch: &Fetch, tag: u64) -> Result<()> {
        let tags = self.tags()?.clone();
        fetch.replies()?.on_done(Box::new(move || {
            tags.lock().push_back(tag);
            tags.notify_all();
        }));
        Ok(())
    }

    /// The oldest tag, if there is one within `timeout`.
    pub fn take(&self, timeout: Duration) -> Result<Option<u64>> {
        Ok(self.tags()?.wait(timeout, |tags| !tags.is_empty(), || Ok(()))?.pop_front())
    }
}
