//! Lists of strings at the boundary.

use std::ffi::c_char;

use super::ptr;
use crate::error::Result;
use crate::table::Strings;

/// A view of UTF-8 strings in host memory. String i is the bytes of text from starts[i] up to
/// ends[i], and needs no NUL. For Arrow's offsets, ends is starts + 1.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_strings {
    /// May be NULL if size is 0.
    pub text: *const c_char,
    /// The bytes of text.
    pub size: usize,
    /// Where each string starts.
    pub starts: *const i64,
    /// Where each ends.
    pub ends: *const i64,
    /// The number of strings.
    pub count: usize,
}

impl rowfeed_strings {
    pub(super) fn of(strings: Option<Strings>) -> Self {
        let Some(Strings { text, starts, ends }) = strings else {
            let null = std::ptr::null();
            return Self { text: std::ptr::null(), size: 0, starts: null, ends: null, count: 0 };
        };
        Self {
            text: text.as_ptr().cast(),
            size: text.len(),
            starts: starts.as_ptr(),
            ends: ends.as_ptr(),
            count: starts.len(),
        }
    }

    pub(super) unsafe fn read<'a>(&self) -> Result<Strings<'a>> {
        Ok(Strings {
            text: ptr::list(self.text.cast(), self.size, "text")?,
            starts: ptr::list(self.starts, self.count, "starts")?,
            ends: ptr::list(self.ends, self.count, "ends")?,
        })
    }
}
