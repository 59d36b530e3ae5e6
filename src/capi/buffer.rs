//! Recycled memory for outputs.

use std::ffi::c_void;

use super::handle;
use super::status::rowfeed_status;
use crate::host::buffer::Buffer;

/// Host memory for a large output. It comes from a pool, which saves the page faults that would
/// otherwise cost more than a gather.
pub struct rowfeed_buffer(Buffer);

/// Takes `bytes` of page-aligned memory, with unspecified contents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_buffer_new(
    bytes: usize,
    buffer: *mut *mut rowfeed_buffer,
) -> rowfeed_status {
    handle::new(buffer, "buffer", || Buffer::new(bytes).map(rowfeed_buffer))
}

/// Gives the memory back to the pool, which keeps at most ROWFEED_POOL_BYTES: by default 2 GiB, or
/// an eighth of the memory if that is less.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_buffer_free(buffer: *mut rowfeed_buffer) {
    handle::free(buffer);
}

/// The buffer's memory, or NULL for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_buffer_get_data(buffer: *const rowfeed_buffer) -> *mut c_void {
    handle::get(buffer, "buffer").map_or(std::ptr::null_mut(), |buffer| buffer.0.data().cast())
}
