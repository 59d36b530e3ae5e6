//! The boundary that every export crosses: no panic, no output and no change of mode gets out.

use std::cell::Cell;
use std::ffi::CString;
use std::panic;
use std::sync::atomic::{AtomicBool, Ordering};

use super::status::{self, ROWFEED_OK, rowfeed_status};
use super::thread_text::LAST_ERROR;
use crate::error::Result;
use crate::host::{float_mode, log, thread};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs the body of an export, and turns its result into a status and a message.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> rowfeed_status {
    report(catch(body))
}

fn report(outcome: Result<()>) -> rowfeed_status {
    log::deliver();
    let Err(error) = outcome else { return ROWFEED_OK };
    LAST_ERROR.set(&CString::new(error.message.replace('\0', "\\0")).unwrap_or_default());
    status::of(error.kind)
}

/// Runs `body` in the default floating-point mode, with a panic as an error.
pub(super) fn catch(body: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut body = Some(body);
    catch_once(&mut || body.take().expect("it is called once")())
}

/// Not generic, so that the exports share one copy.
fn catch_once(body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    silence_our_panics();
    let outer = INSIDE.replace(true);
    let outcome = float_mode::with_default(|| thread::catch_panic(body));
    INSIDE.set(outer);
    outcome
}

/// A Rust program that links this crate shares the hook, and keeps its own for its own panics.
fn silence_our_panics() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Relaxed)
        && !std::thread::panicking()
        && !INSTALLED.swap(true, Ordering::Relaxed)
    {
        let theirs = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !INSIDE.get() && !thread::is_ours() {
                theirs(info);
            }
        }));
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::host::parallel;

    #[test]
    fn a_panic_in_a_task_is_a_status_whose_message_outlives_later_successes() {
        let status = guard(|| parallel::for_each(0..64, |_| panic!("planted")));
        assert_eq!(status, status::ROWFEED_ERROR_INTERNAL);
        assert_eq!(guard(|| parallel::for_each(0..64, |_| Ok(()))), ROWFEED_OK);
        // SAFETY: the message lives until this thread's next failure.
        assert!(unsafe { CStr::from_ptr(LAST_ERROR.get()) }.to_str().unwrap().ends_with("planted"));
    }
}
