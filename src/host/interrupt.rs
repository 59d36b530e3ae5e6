//! Lets the calling thread stop a long call, as Python does on Ctrl-C.
//!
//! The program sets a hook on its thread. Long loops call [`check`], which asks the hook now and
//! then. The pool's threads have no hook, and see a flag that the calling thread sets for them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::float_mode;
use crate::error::{Result, ensure};

/// Asking may have to wait for an interpreter's lock, so it is done rarely.
pub(super) const INTERVAL: Duration = Duration::from_millis(50);
/// Steps of a plain loop, such as items copied, that take well under a millisecond.
pub(super) const STEPS: usize = 1 << 16;

pub(crate) type InterruptCallback = unsafe extern "C" fn(context: *mut c_void) -> i32;

#[derive(Clone, Copy)]
struct InterruptHook {
    callback: InterruptCallback,
    context: *mut c_void,
    last_asked: Instant,
}

thread_local! {
    static HOOK: Cell<Option<InterruptHook>> = const { Cell::new(None) };
    static ASKING: Cell<bool> = const { Cell::new(false) };
    /// Null, or the flag of the parallel job that this thread is working on.
    static STOPPED: Cell<*const AtomicBool> = const { Cell::new(ptr::null()) };
}

/// Sets or removes this thread's hook.
///
/// # Safety
/// `callback(context)` must be safe to call on this thread until the hook is replaced.
pub(crate) unsafe fn set(callback: Option<InterruptCallback>, context: *mut c_void) {
    HOOK.set(callback.map(|callback| InterruptHook {
        callback,
        context,
        last_asked: Instant::now(),
    }));
}

/// Runs `work`, in which [`check`] also fails once `stopped` is set. This is how the threads that
/// help with a job hear of an interrupt, since only the caller has a hook.
pub(crate) fn with_stop_flag<T>(stopped: &AtomicBool, work: impl FnOnce() -> T) -> T {
    struct RestoreFlag(*const AtomicBool);

    impl Drop for RestoreFlag {
        fn drop(&mut self) {
            STOPPED.set(self.0);
        }
    }

    let _restore = RestoreFlag(STOPPED.replace(stopped));
    work()
}

/// [`check`] at every so many steps of a plain loop.
#[inline]
pub(crate) fn check_at(step: usize) -> Result<()> {
    if step.is_multiple_of(STEPS) { check() } else { Ok(()) }
}

/// Fails if this thread's hook asks to stop. Call it with no lock held, between pieces of work.
pub(crate) fn check() -> Result<()> {
    // SAFETY: `with_stop_flag` takes the pointer back before its borrow ends.
    let stopped = unsafe { STOPPED.get().as_ref() };
    let stop = stopped.is_some_and(|stopped| stopped.load(Ordering::Relaxed)) || ask();
    if stop && let Some(stopped) = stopped {
        stopped.store(true, Ordering::Relaxed);
    }
    ensure!(!stop, Cancelled, "the call was interrupted");
    Ok(())
}

/// Whether the hook asks to stop, if it is time to ask it.
fn ask() -> bool {
    let Some(hook) = HOOK.get().filter(|hook| hook.last_asked.elapsed() >= INTERVAL) else {
        return false;
    };
    // The hook may call us in turn, and must not be asked again from inside itself.
    if ASKING.replace(true) {
        return false;
    }
    // SAFETY: promised to `set`.
    let stop = float_mode::with_callers(|| unsafe { (hook.callback)(hook.context) }) != 0;
    ASKING.set(false);
    // It may have removed or replaced itself.
    HOOK.set(HOOK.get().map(|hook| InterruptHook { last_asked: Instant::now(), ..hook }));
    stop
}
