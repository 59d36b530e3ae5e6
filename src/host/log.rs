//! Tells the program about fallbacks that cost speed or memory. The library never prints.
//!
//! A fallback may be taken on any thread and under any lock, so its message is only queued there.
//! It goes to the program's callback when a call ends, on the program's own thread.

use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use super::fork::ProcessLocal;

pub(crate) type Callback = unsafe extern "C" fn(context: *mut c_void, message: *const c_char);

/// Null, or a callback and its context. They are never freed, since a thread may be using them.
static LISTENER: AtomicPtr<(Callback, *mut c_void)> = AtomicPtr::new(ptr::null_mut());
/// It stays short: each place in the source adds one message at most.
static QUEUE: ProcessLocal<Mutex<VecDeque<String>>> = ProcessLocal::new();
/// Spares a call the lock while the queue is empty.
static PENDING: AtomicBool = AtomicBool::new(false);

/// Says what was wanted, why it failed, and what is done in its place. Each place in the source
/// speaks once in a process.
macro_rules! fallback {
    ($($message:tt)+) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::host::log::queue(format!($($message)+));
        }
    }};
}

pub(crate) use fallback;

pub(crate) fn queue(message: String) {
    let mut queue = QUEUE.lock();
    queue.push_back(message);
    PENDING.store(true, Ordering::Relaxed);
}

/// Removes the oldest message from the queue.
pub(crate) fn take() -> Option<CString> {
    if !PENDING.load(Ordering::Relaxed) {
        return None;
    }
    let mut queue = QUEUE.lock();
    let message = queue.pop_front();
    PENDING.store(!queue.is_empty(), Ordering::Relaxed);
    CString::new(message?.replace('\0', "\\0")).ok()
}

/// Sets or removes the process's callback.
///
/// # Safety
/// `callback(context, message)` must be safe to call on any thread that calls the library.
pub(crate) unsafe fn set(callback: Option<Callback>, context: *mut c_void) {
    let listener = callback.map(|callback| Box::into_raw(Box::new((callback, context))));
    LISTENER.store(listener.unwrap_or(ptr::null_mut()), Ordering::Release);
}

/// Hands the queued messages to the callback, if there is one. Call it with no lock held.
pub(crate) fn deliver() {
    // SAFETY: a listener is never freed.
    while let Some(&(callback, context)) = unsafe { LISTENER.load(Ordering::Acquire).as_ref() }
        && let Some(message) = take()
    {
        // SAFETY: promised to `set`.
        unsafe { callback(context, message.as_ptr()) };
    }
}
