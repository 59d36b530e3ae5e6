//! Starts the library's own threads. A new thread would take its signal mask and its processors
//! from whichever of the program's threads happened to call first.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::thread::{self, JoinHandle};

use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::descriptor;
use crate::error::{Result, error};

/// A thread raises these on itself. Blocked, they would end the process without its handlers.
const FAULTS: [i32; 6] =
    [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

thread_local! {
    static OURS: Cell<bool> = const { Cell::new(false) };
}

/// Whether the library started this thread.
pub(crate) fn is_ours() -> bool {
    OURS.get()
}

/// The first step of each of our threads. It moves to the processors of the process, which are
/// those of the main thread. From now on its parallel tasks stay on it, and its panics are silent.
pub(crate) fn on_start() {
    OURS.set(true);
    if let Ok(processors) = sched_getaffinity(Some(getpid())) {
        // If this is refused, the thread runs where its maker does.
        let _ = sched_setaffinity(None, &processors);
    }
}

/// Runs `start`. The threads that it starts never take a signal that is meant for the program.
pub(crate) fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    struct RestoreMask(libc::sigset_t);

    impl Drop for RestoreMask {
        fn drop(&mut self) {
            // SAFETY: the set is one that the system filled.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
        }
    }

    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::zeroed();
    // SAFETY: `sigfillset` fills `blocked`, and any bytes are a valid set.
    let _restore = unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for signal in FAULTS {
            libc::sigdelset(blocked.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
        RestoreMask(before.assume_init())
    };
    start()
}

/// Runs a call in which another library may open descriptors and start threads for us.
pub(crate) fn start_library<T>(start: impl FnOnce() -> T) -> T {
    descriptor::open(|| with_signals_blocked(start))
}

/// Starts one of our threads.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let builder = thread::Builder::new().name(name.into());
    with_signals_blocked(|| {
        builder.spawn(|| {
            on_start();
            work()
        })
    })
}

/// Runs `work`, with a panic as an error.
pub(crate) fn catch_panic(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(error!(Internal, "internal error in rowfeed, please report it: {text}"))
    })
}

/// How many threads the process's affinity and its cgroup's quota can keep busy.
pub(super) fn processors() -> usize {
    let count = || descriptor::open(thread::available_parallelism).map_or(1, usize::from);
    if sched_getaffinity(None).ok() == sched_getaffinity(Some(getpid())).ok() {
        return count();
    }
    // The standard library counts the calling thread's processors.
    spawn("rowfeed-count", count).ok().and_then(|counting| counting.join().ok()).unwrap_or(1)
}
