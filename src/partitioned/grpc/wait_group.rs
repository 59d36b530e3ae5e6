//! Lets a closing store wait for the work that is still in progress.
//!
//! It polls, since closing is rare and must also look for an interrupt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::host::interrupt;

/// Counts things in progress: each holds a clone.
#[derive(Clone, Default)]
pub(super) struct WaitGroup(Arc<()>);

impl WaitGroup {
    pub(super) fn is_busy(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn wait(&self, timeout: Duration) -> Result<()> {
        wait_while(timeout, || self.is_busy())
    }
}

/// Running out of time is no error.
pub(super) fn wait_while(timeout: Duration, mut busy: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while busy() && start.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(1));
        interrupt::check()?;
    }
    Ok(())
}
