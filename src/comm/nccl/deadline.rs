//! The pause between two polls of NCCL. It grows with the wait, and ends in an error at the
//! timeout.

use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Result, ensure};
use crate::host::interrupt;

/// How long a waiting rank holds an interrupt back, in the hope that the others arrive and the call
/// ends in order. Heeding one here breaks the communicator.
const INTERRUPT_DELAY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    seconds: f64,
}

impl Deadline {
    pub(super) fn after(seconds: f64) -> Self {
        Self { start: Instant::now(), seconds }
    }

    /// Fails once it has passed. Otherwise pauses, for a small part of the time waited so far.
    pub(super) fn pause(self, doing: &str) -> Result<()> {
        let waited = self.start.elapsed();
        let seconds = self.seconds;
        ensure!(
            waited.as_secs_f64() < seconds,
            Timeout,
            "NCCL was still {doing} after {seconds} s; another rank is dead, stopped or late"
        );
        if waited >= INTERRUPT_DELAY {
            interrupt::check()?;
        }
        match waited.as_millis() {
            0 => thread::yield_now(),
            _ => thread::sleep((waited / 32).min(Duration::from_millis(5))),
        }
        Ok(())
    }
}
