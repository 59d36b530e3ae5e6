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

pub(crate) type LogCallback = unsafe extern "C" fn(context: *mut c_void, message: *const c_char);

/// A callback that has been set. None is ever freed, since a thread may be using it.
struct LogSink {
    callback: LogCallback,
    context: *mut c_void,
    /// Keeps the one before it reachable, so that leak checkers do not report it.
    earlier: AtomicPtr<LogSink>,
}

/// The sink in use, or null.
static SINK: AtomicPtr<LogSink> = AtomicPtr::new(ptr::null_mut());
/// The latest sink, in use or not.
static LATEST: AtomicPtr<LogSink> = AtomicPtr::new(ptr::null_mut());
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

/// The oldest message about a fallback that costs speed or memory, which it removes from the log.
/// rowfeed itself never prints.
pub fn next_log_message() -> Option<String> {
    take().map(|message| message.to_string_lossy().into_owned())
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
pub(crate) unsafe fn set(callback: Option<LogCallback>, context: *mut c_void) {
    let Some(callback) = callback else {
        return SINK.store(ptr::null_mut(), Ordering::Release);
    };
    let sink: &LogSink =
        Box::leak(Box::new(LogSink { callback, context, earlier: AtomicPtr::default() }));
    let address = ptr::from_ref(sink).cast_mut();
    sink.earlier.store(LATEST.swap(address, Ordering::AcqRel), Ordering::Relaxed);
    SINK.store(address, Ordering::Release);
}

/// Hands the queued messages to the callback, if there is one. Call it with no lock held.
pub(crate) fn deliver() {
    // SAFETY: a sink is never freed.
    while let Some(sink) = unsafe { SINK.load(Ordering::Acquire).as_ref() }
        && let Some(message) = take()
    {
        // SAFETY: promised to `set`.
        unsafe { (sink.callback)(sink.context, message.as_ptr()) };
    }
}
