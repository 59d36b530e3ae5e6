//! The options that an object was made with, kept for its `_get_options`.

use std::ptr::null;

use super::sized::{self, Versioned};
use crate::error::Result;

/// A copy of a caller's options that points to nothing of the caller's.
pub(super) struct Kept<T> {
    options: T,
    /// What `options` points to.
    _devices: Vec<i32>,
}

impl<T: Versioned> Kept<T> {
    /// `options` gets the address of a copy of `devices`, and must set its other pointers to NULL.
    pub(super) fn new(devices: &[i32], options: impl FnOnce(*const i32) -> T) -> Self {
        let devices = devices.to_vec();
        let address = if devices.is_empty() { null() } else { devices.as_ptr() };
        Self { options: options(address), _devices: devices }
    }

    /// `out` is as for [`sized::write`].
    pub(super) unsafe fn write(&self, out: *mut T) -> Result<()> {
        sized::write(out, "options", self.options)
    }
}
