//! A value that background threads change, and that the program's threads wait for.
//!
//! It is a mutex and a condition variable. A waiting thread wakes at every tick to look for an
//! interrupt, so that Ctrl-C stops the wait.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::host::fork::lock;
use crate::host::interrupt;

/// How often a waiting thread looks for an interrupt.
const TICK: Duration = Duration::from_millis(50);

pub(super) struct Waitable<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Waitable<T> {
    pub(super) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Condvar::new() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.value)
    }

    /// Wakes those who wait. Call it after a change.
    pub(super) fn notify_all(&self) {
        self.changed.notify_all();
    }

    /// The value, once it is `ready` or `timeout` has run out. The wait also ends at an interrupt,
    /// or when `check`, which runs now and then, fails.
    pub(super) fn wait(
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
