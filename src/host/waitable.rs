//! A value that background threads change, and that the program's threads wait for.
//!
//! It is a mutex and a condition variable. A waiting thread wakes at every tick to look for an
//! interrupt, so that Ctrl-C stops the wait.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::fork::lock;
use super::interrupt;
use crate::error::Result;

/// How often a waiting thread looks for an interrupt.
const TICK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Waitable<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Waitable<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Condvar::new() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.value)
    }

    /// Wakes those who wait. Call it after a change.
    pub(crate) fn notify_all(&self) {
        self.changed.notify_all();
    }

    /// [`Self::notify_all`] for a change that only one of those who wait can use.
    pub(crate) fn notify_one(&self) {
        self.changed.notify_one();
    }

    /// The value, once it is `ready`. It is for our own threads, since it sees no interrupt.
    pub(crate) fn sleep_until(&self, ready: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        let waited = self.changed.wait_while(self.lock(), |value| !ready(value));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// The value, once it is `ready` or `timeout` has run out. The wait also ends at an interrupt,
    /// or when `check`, which runs now and then, fails.
    pub(crate) fn wait(
        &self,
        timeout: Duration,
        ready: impl Fn(&T) -> bool,
        check: impl Fn() -> Result<()>,
    ) -> Result<MutexGuard<'_, T>> {
        let start = Instant::now();
        loop {
            let tick = timeout.saturating_sub(start.elapsed()).min(TICK);
            let waited = self.changed.wait_timeout_while(self.lock(), tick, |value| !ready(value));
            let (value, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if ready(&value) || start.elapsed() >= timeout {
                return Ok(value);
            }
            drop(value);
            check()?;
            interrupt::check()?;
        }
    }
}
