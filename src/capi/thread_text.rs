//! A C string for each thread, which C code may read for as long as the thread runs any code.
//!
//! A Rust thread-local is destroyed before the program's static destructors run. The value of a
//! POSIX key is freed after a thread's C++ destructors, and not at all in `exit`.

use std::ffi::{CStr, c_char};
use std::ptr;

use once_cell::race::OnceBox;

pub(super) struct ThreadText(OnceBox<Option<libc::pthread_key_t>>);

/// The message of the thread's latest failure.
pub(super) static LAST_ERROR: ThreadText = ThreadText(OnceBox::new());
/// The log message that the thread took last.
pub(super) static LAST_LOGGED: ThreadText = ThreadText(OnceBox::new());

impl ThreadText {
    /// `None` if the process has used up its keys. A status then has to do without its message.
    fn key(&self) -> Option<libc::pthread_key_t> {
        *self.0.get_or_init(|| {
            let mut key = 0;
            // SAFETY: every value of the key comes from `strdup`.
            let failed = unsafe { libc::pthread_key_create(&mut key, Some(libc::free)) };
            Box::new((failed == 0).then_some(key))
        })
    }

    /// Valid until this thread's next [`Self::set`]. It is "" before the first.
    pub(super) fn get(&self) -> *const c_char {
        // SAFETY: the key is never deleted.
        let text =
            self.key().map_or(ptr::null_mut(), |key| unsafe { libc::pthread_getspecific(key) });
        if text.is_null() { c"".as_ptr() } else { text.cast() }
    }

    pub(super) fn set(&self, text: &CStr) {
        let Some(key) = self.key() else { return };
        // SAFETY: each value comes from `strdup`, and the one that the key does not hold is freed.
        unsafe {
            let old = libc::pthread_getspecific(key);
            let new = libc::strdup(text.as_ptr()).cast();
            let stored = libc::pthread_setspecific(key, new) == 0;
            libc::free(if stored { old } else { new });
        }
    }
}
