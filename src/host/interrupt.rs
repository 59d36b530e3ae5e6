//! Lets the calling thread stop a long call, as Python does on Ctrl-C.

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

pub(crate) type Callback = unsafe extern "C" fn(context: *mut c_void) -> i32;

thread_local! {
    static HOOK: Cell<Option<(Callback, *mut c_void, Instant)>> = const { Cell::new(None) };
    static ASKING: Cell<bool> = const { Cell::new(false) };
    /// Null, or the flag of the parallel job that this thread is working on.
    static STOPPED: Cell<*const AtomicBool> = const { Cell::new(ptr::null()) };
}

/// Sets or removes this thread's hook.
///
/// # Safety
/// `callback(context)` must be safe to call on this thread until the hook is replaced.
pub(crate) unsafe fn set(callback: Option<Callback>, context: *mut c_void) {
    HOOK.set(callback.map(|callback| (callback, context, Instant::now())));
}

/// Runs `work`, in which [`check`] also fails once `stopped` is set. This is how the threads that
/// help with a job hear of an interrupt, since only the caller has a hook.
pub(super) fn sharing<T>(stopped: &AtomicBool, work: impl FnOnce() -> T) -> T {
    struct Restore(*const AtomicBool);

    impl Drop for Restore {
        fn drop(&mut self) {
            STOPPED.set(self.0);
        }
    }

    let _restore = Restore(STOPPED.replace(stopped));
    work()
}

/// [`check`] at every so many steps of a plain loop.
#[inline]
pub(crate) fn check_at(step: usize) -> Result<()> {
    if step.is_multiple_of(STEPS) { check() } else { Ok(()) }
}

/// Fails if this thread's hook asks to stop. Call it with no lock held, between pieces of work.
pub(crate) fn check() -> Result<()> {
    // SAFETY: `sharing` takes the pointer back before its borrow ends.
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
    let Some((callback, context, _)) = HOOK.get().filter(|hook| hook.2.elapsed() >= INTERVAL)
    else {
        return false;
    };
    // The hook may call us in turn, and must not be asked again from inside itself.
    if ASKING.replace(true) {
        return false;
    }
    // SAFETY: promised to `set`.
    let stop = float_mode::with_callers(|| unsafe { callback(context) }) != 0;
    ASKING.set(false);
    // It may have removed or replaced itself.
    HOOK.set(HOOK.get().map(|(callback, context, _)| (callback, context, Instant::now())));
    stop
}
