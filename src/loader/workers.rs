//! The threads that look a loader's batches up, each a whole batch at a time.
//!
//! They take tasks from one queue, oldest first. If the caller wants a batch that no thread has
//! begun, it runs that task itself, with the help of the thread pool. So a loader also works with no
//! threads at all.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::batch::LookedUp;
use super::lookup::BatchLookup;
use super::source::{BatchIds, BatchPlace};
use crate::error::{ErrorKind, Result};
use crate::host::fork::Process;
use crate::host::log::fallback;
use crate::host::waitable::Waitable;
use crate::host::{interrupt, thread};

/// The lookup of one batch.
pub(super) struct BatchTask {
    pub(super) place: BatchPlace,
    /// For each table.
    pub(super) ids: Vec<Arc<BatchIds>>,
    outcome: Waitable<Option<Result<LookedUp>>>,
}

/// What the threads share with the caller.
struct TaskQueue {
    lookup: BatchLookup,
    /// The tasks that no thread has begun, oldest first.
    waiting: Waitable<VecDeque<Arc<BatchTask>>>,
    stopped: AtomicBool,
}

impl TaskQueue {
    fn run(&self, task: &BatchTask) -> Result<LookedUp> {
        let mut found = LookedUp::default();
        thread::catch_panic(&mut || {
            found = self.lookup.run(task.place, &task.ids)?;
            Ok(())
        })?;
        Ok(found)
    }

    fn work(&self) {
        let is_stopped = || self.stopped.load(Ordering::Relaxed);
        loop {
            let task =
                self.waiting.sleep_until(|tasks| !tasks.is_empty() || is_stopped()).pop_front();
            let Some(task) = task else { return };
            let outcome = interrupt::with_stop_flag(&self.stopped, || self.run(&task));
            *task.outcome.lock() = Some(outcome);
            task.outcome.notify_all();
        }
    }
}

/// Dropping it interrupts the lookups in progress, and waits for the threads to end.
pub(super) struct Workers {
    queue: Arc<TaskQueue>,
    threads: Vec<JoinHandle<()>>,
    process: Process,
}

impl Workers {
    pub(super) fn start(lookup: &BatchLookup, count: usize) -> Self {
        let queue = Arc::new(TaskQueue {
            lookup: lookup.clone(),
            waiting: Waitable::default(),
            stopped: AtomicBool::new(false),
        });
        let mut threads = Vec::new();
        for _ in 0..count {
            let queue = queue.clone();
            match thread::spawn("rowfeed-loader", move || queue.work()) {
                Ok(thread) => threads.push(thread),
                Err(cause) => fallback!(
                    "cannot start a loader's thread ({cause}), so fewer batches are looked up ahead"
                ),
            }
        }
        Self { queue, threads, process: Process::current() }
    }

    /// Whether the threads are those of this process's parent.
    pub(super) fn are_inherited(&self) -> bool {
        self.process != Process::current()
    }

    pub(super) fn submit(&self, place: BatchPlace, ids: Vec<Arc<BatchIds>>) -> Arc<BatchTask> {
        let task = Arc::new(BatchTask { place, ids, outcome: Waitable::default() });
        self.queue.waiting.lock().push_back(task.clone());
        self.queue.waiting.notify_one();
        task
    }

    /// The outcome of the oldest task. The outer error is an interrupt, which leaves the task to be
    /// finished later.
    pub(super) fn finish(&self, task: &Arc<BatchTask>) -> Result<Result<LookedUp>> {
        let mut waiting = self.queue.waiting.lock();
        if waiting.front().is_some_and(|first| Arc::ptr_eq(first, task)) {
            waiting.pop_front();
            drop(waiting);
            return match self.queue.run(task) {
                Err(error) if error.kind == ErrorKind::Cancelled => {
                    self.queue.waiting.lock().push_front(task.clone());
                    self.queue.waiting.notify_one();
                    Err(error)
                }
                outcome => Ok(outcome),
            };
        }
        drop(waiting);
        let outcome = task.outcome.wait(Duration::MAX, Option::is_some, || Ok(()))?.take();
        Ok(outcome.expect("the wait has no timeout"))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.are_inherited() {
            // A thread that is not here may have been changing the queue.
            std::mem::forget(threads);
            std::mem::forget(self.queue.clone());
            return;
        }
        let mut waiting = self.queue.waiting.lock();
        waiting.clear();
        self.queue.stopped.store(true, Ordering::Relaxed);
        drop(waiting);
        self.queue.waiting.notify_all();
        for thread in threads {
            // A lookup's panic is its outcome, so a thread has none.
            let _ = thread.join();
        }
    }
}
