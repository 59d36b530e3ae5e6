//! The life of one `ncclComm_t`, in which no wait is without a deadline.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::library::{Config, Handle, IN_PROGRESS, Library, SUCCESS, UniqueId};
use crate::cuda::{Context, Gpu};
use crate::error::{Result, ensure};
use crate::host::{self, descriptor, interrupt};

/// How long the caller waits for a communicator to close.
const GRACE: Duration = Duration::from_secs(2);
/// How long a waiting rank holds an interrupt back, in the hope that the others arrive and the call
/// ends in order. Heeding one here breaks the communicator.
const PATIENCE: Duration = Duration::from_secs(3);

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
    fn pause(self, doing: &str) -> Result<()> {
        let (waited, seconds) = (self.start.elapsed(), self.seconds);
        ensure!(
            waited.as_secs_f64() < seconds,
            Timeout,
            "NCCL was still {doing} after {seconds} s; another rank is dead, stopped or late"
        );
        if waited >= PATIENCE {
            interrupt::check()?;
        }
        match waited.as_millis() {
            0 => thread::yield_now(),
            _ => thread::sleep((waited / 32).min(Duration::from_millis(5))),
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) library: &'static Library,
    pub(super) handle: Handle,
    pub(super) gpu: &'static Gpu,
}

impl Link {
    /// Collective. NCCL takes its GPU from the current context.
    pub(super) fn join(
        context: &Context,
        id: UniqueId,
        (rank, size): (i32, i32),
        timeout: f64,
    ) -> Result<Self> {
        let (library, mut handle, mut config) = (Library::get()?, 0, Config::NON_BLOCKING);
        // NCCL starts threads here, and those open sockets until it has connected.
        let (link, joined) = descriptor::open(|| {
            // SAFETY: the pointers are to live locals, which NCCL is done with when it returns.
            let status = host::thread::with_signals_blocked(|| unsafe {
                (library.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config)
            });
            let link = Self { library, handle, gpu: context.gpu };
            (link, link.settle("connecting", status, Deadline::after(timeout)))
        });
        if joined.is_err() && handle != 0 {
            link.abort_and_drop(());
        }
        joined.map(|()| link)
    }

    /// Waits until a call that returned `status` has been carried out, or queued on its stream.
    pub(super) fn settle(self, doing: &str, status: u32, deadline: Deadline) -> Result<()> {
        if status != IN_PROGRESS {
            self.library.check(doing, status)?;
        }
        self.wait(doing, deadline, || Ok(true))
    }

    /// Waits until NCCL is idle and `done` holds. A failed operation may never finish by itself.
    pub(super) fn wait(
        self,
        doing: &str,
        deadline: Deadline,
        done: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        loop {
            // In this order, since a kernel may also end because of an error.
            let (finished, mut state) = (done()?, SUCCESS);
            // SAFETY: the communicator is open, and the output is a live local.
            let status = unsafe { (self.library.ncclCommGetAsyncError)(self.handle, &mut state) };
            self.library.check(doing, status)?;
            if state != IN_PROGRESS {
                self.library.check(doing, state)?;
                if finished {
                    return Ok(());
                }
            }
            deadline.pause(doing)?;
        }
    }

    /// Ends its kernels, and frees it and then `memory`. No copy of `self` may be used afterwards.
    pub(super) fn abort_and_drop(self, memory: impl Send + 'static) {
        self.in_background(|link| {
            // SAFETY: the communicator is open, and this is its last use.
            unsafe { (link.library.ncclCommAbort)(link.handle) };
            drop(memory);
        });
    }

    /// Frees it once its last messages have left. No copy of `self` may be used afterwards.
    pub(super) fn close(self, timeout: f64) {
        // SAFETY: the communicator is open until the last of these calls.
        self.in_background(move |link| unsafe {
            let status = (link.library.ncclCommFinalize)(link.handle);
            match link.settle("closing", status, Deadline::after(timeout)) {
                Ok(()) => (link.library.ncclCommDestroy)(link.handle),
                Err(_) => (link.library.ncclCommAbort)(link.handle),
            };
        });
    }

    /// Either way of ending may wait for the other ranks of this host, which the caller must not.
    fn in_background(self, end: impl FnOnce(Self) + Send + 'static) {
        let (ended, has_ended) = mpsc::channel();
        let work = move || {
            let context = self.gpu.enter();
            end(self);
            drop(context);
            let _ = ended.send(());
        };
        if host::thread::spawn("rowfeed-nccl", work).is_ok() {
            let _ = has_ended.recv_timeout(GRACE);
        }
    }
}
