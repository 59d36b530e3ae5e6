//! Calls that belong to no handle: versions, the last error, threads, interrupts and the log.

use std::ffi::{c_char, c_void};

use super::guard::guard;
use super::ptr;
use super::status::rowfeed_status;
use super::thread_text::{LAST_ERROR, LAST_LOGGED};
use crate::host::{interrupt, log, parallel};

/// Changes, with the SONAME, only if programs built against an older header would break.
pub const ROWFEED_ABI_VERSION: u32 = 1;

/// The ROWFEED_ABI_VERSION of the library that is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_abi_version() -> u32 {
    ROWFEED_ABI_VERSION
}

/// The release, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The message of this thread's latest failure, or "". It is UTF-8, and valid until this thread's
/// next failure. It works in static destructors too.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_last_error() -> *const c_char {
    LAST_ERROR.get()
}

/// Sets how many threads a call may use, the calling one included, for the whole process.
///
/// 0 restores the default: ROWFEED_THREADS if that is set, else what the main thread's CPU
/// affinity and the cgroup's quota allow. No result depends on it.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_set_threads(threads: i32) -> rowfeed_status {
    guard(|| parallel::set_threads(threads.into()))
}

/// Caps the threads of the calling thread's calls, and leaves other threads' calls as they are.
///
/// 0 lifts the cap. `*previous`, unless it is NULL, gets the cap before, with which to restore it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_limit_threads(threads: i32, previous: *mut i32) -> rowfeed_status {
    guard(|| {
        let before = parallel::limit_threads(threads.into())? as i32;
        if previous.is_null() { Ok(()) } else { ptr::put(previous, "previous", before) }
    })
}

/// How many threads a call on this thread may use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_get_threads(threads: *mut i32) -> rowfeed_status {
    guard(|| ptr::put(threads, "threads", parallel::threads()? as i32))
}

/// Makes long calls on this thread ask `should_stop(context)` about every 50 ms, on this thread.
///
/// If it returns non-zero, the call ends with ROWFEED_ERROR_CANCELLED. It and `context` are kept
/// until the next call on this thread. NULL removes the callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_set_interrupt(
    should_stop: Option<unsafe extern "C" fn(context: *mut c_void) -> i32>,
    context: *mut c_void,
) {
    interrupt::set(should_stop, context);
}

/// Has `log(context, message)` hear of each fallback that costs speed or memory, once a process.
///
/// It is called as a call ends, on the thread that made that call and with no lock held. Earlier
/// messages have waited for it. The message is UTF-8, and valid until it returns. NULL removes the
/// callback, though a call that is ending on another thread may still use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_set_log(
    log: Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>,
    context: *mut c_void,
) {
    log::set(log, context);
}

/// Takes the oldest message that no log callback has heard, or returns NULL. It is valid until this
/// thread's next call of this function.
///
/// It is for a language whose callbacks need a lock, such as Python's.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_next_log_message() -> *const c_char {
    let Some(message) = log::take() else { return std::ptr::null() };
    LAST_LOGGED.set(&message);
    LAST_LOGGED.get()
}
