//! The life of one `ncclComm_t`, in which no wait is without a deadline.
//!
//! An operation that has failed may never finish. So our communicators are non-blocking: a call
//! returns at once, and we poll for its outcome. Closing or aborting one can wait for other ranks
//! all the same, so that is done on a thread of its own.

use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::Duration;

use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use super::deadline::Deadline;
use super::library::{self, IN_PROGRESS, NcclLibrary, SUCCESS};
use crate::cuda::entry_points::Status;
use crate::cuda::{Context, Gpu};
use crate::error::Result;
use crate::host::{self, descriptor};

/// How long the caller waits for a communicator to close.
const CLOSE_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) struct NcclComm {
    pub(super) library: &'static NcclLibrary,
    pub(super) handle: ncclComm_t,
    pub(super) gpu: &'static Gpu,
}

// SAFETY: the handle is only passed to NCCL, by one thread at a time.
unsafe impl Send for NcclComm {}

impl NcclComm {
    /// Collective. NCCL takes its GPU from the current context.
    pub(super) fn join(
        context: &Context,
        id: ncclUniqueId,
        rank: i32,
        size: i32,
        timeout: f64,
    ) -> Result<Self> {
        let library = NcclLibrary::get()?;
        let mut config = library::NON_BLOCKING;
        let mut comm = Self { library, handle: null_mut(), gpu: context.gpu };
        // NCCL starts threads here, and those open sockets until it has connected.
        let joined = descriptor::open(|| {
            // SAFETY: the pointers are to live locals, which NCCL is done with when it returns.
            let status = host::thread::with_signals_blocked(|| unsafe {
                (library.ncclCommInitRankConfig)(&mut comm.handle, size, id, rank, &mut config)
            });
            comm.complete("connecting", status, Deadline::after(timeout))
        });
        if joined.is_err() && !comm.handle.is_null() {
            comm.abort_and_drop(());
        }
        joined.map(|()| comm)
    }

    /// Waits until a call that returned `status` has been carried out, or queued on its stream.
    pub(super) fn complete(self, doing: &str, status: Status, deadline: Deadline) -> Result<()> {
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
            let finished = done()?;
            let mut state = SUCCESS;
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
        self.in_background(|comm| {
            // SAFETY: the communicator is open, and this is its last use.
            unsafe { (comm.library.ncclCommAbort)(comm.handle) };
            drop(memory);
        });
    }

    /// Frees it once its last messages have left. No copy of `self` may be used afterwards.
    pub(super) fn close(self, timeout: f64) {
        // SAFETY: the communicator is open until the last of these calls.
        self.in_background(move |comm| unsafe {
            let status = (comm.library.ncclCommFinalize)(comm.handle);
            match comm.complete("closing", status, Deadline::after(timeout)) {
                Ok(()) => (comm.library.ncclCommDestroy)(comm.handle),
                Err(_) => (comm.library.ncclCommAbort)(comm.handle),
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
            let _ = has_ended.recv_timeout(CLOSE_WAIT);
        }
    }
}
