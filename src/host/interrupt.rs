//! Lets the calling thread stop a long call, as Python does on Ctrl-C.

use std::cell::Cell;
use std::ffi::c_void;
use std::time::{Duration, Instant};

use super::float_mode;
use crate::error::{Result, ensure};

/// Asking may have to wait for an interpreter's lock, so it is done rarely.
const INTERVAL: Duration = Duration::from_millis(50);

pub(crate) type Callback = unsafe extern "C" fn(context: *mut c_void) -> i32;

thread_local! {
    static HOOK: Cell<Option<(Callback, *mut c_void, Instant)>> = const { Cell::new(None) };
    static ASKING: Cell<bool> = const { Cell::new(false) };
}

/// Sets or removes this thread's hook.
///
/// # Safety
/// `callback(context)` must be safe to call on this thread until the hook is replaced.
pub(crate) unsafe fn set(callback: Option<Callback>, context: *mut c_void) {
    HOOK.set(callback.map(|callback| (callback, context, Instant::now())));
}

/// Fails if this thread's hook asks to stop. Call it with no lock held, between pieces of work.
pub(crate) fn check() -> Result<()> {
    let Some((callback, context, _)) = HOOK.get().filter(|hook| hook.2.elapsed() >= INTERVAL)
    else {
        return Ok(());
    };
    // The hook may call us in turn, and must not be asked again from inside itself.
    if ASKING.replace(true) {
        return Ok(());
    }
    // SAFETY: promised to `set`.
    let stop = float_mode::with_callers(|| unsafe { callback(context) }) != 0;
    ASKING.set(false);
    // It may have removed or replaced itself.
    HOOK.set(HOOK.get().map(|(callback, context, _)| (callback, context, Instant::now())));
    ensure!(!stop, Cancelled, "the call was interrupted");
    Ok(())
}
