//! Turns Rust values into handles, and callers' handles back into references.
//!
//! A process may have two copies of the library, which share no state and perhaps no layout. So
//! each handle is preceded by the address of [`THIS_COPY`] in the copy that made it.
//!
//! A handle that the caller frees is inside an `Arc`, whose count `_retain` raises and `_free` lowers.
//!
//! Each function requires that its pointer is NULL, or a live handle of that type from any copy.

use std::ffi::{CStr, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;

use super::guard::{catch, guard};
use super::ptr;
use super::status::rowfeed_status;
use crate::error::{Result, ensure};
use crate::host::log::fallback;

static THIS_COPY: u8 = 1;

/// Later releases keep this layout, so that any two copies can tell their handles apart.
#[repr(C, align(16))]
struct Maker(*const c_void);

/// What a handle points into. The handle is the address of `value`.
#[repr(C)]
pub(super) struct Tagged<T> {
    maker: Maker,
    pub(super) value: T,
}

fn this_copy() -> *const c_void {
    (&raw const THIS_COPY).cast()
}

impl<T> Tagged<T> {
    pub(super) fn new(value: T) -> Self {
        const { assert!(offset_of!(Self, value) == size_of::<Maker>()) };
        Self { maker: Maker(this_copy()), value }
    }

    /// The handle of the value at `tagged`.
    pub(super) fn handle(tagged: *mut Self) -> *mut T {
        tagged.wrapping_byte_add(size_of::<Maker>()).cast()
    }
}

/// The file of the library that has this address.
fn library_at(address: *const c_void) -> String {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and fills `found` unless it returns 0.
    unsafe {
        if libc::dladdr(address, found.as_mut_ptr()) == 0 {
            return "one that is not known".into();
        }
        CStr::from_ptr(found.assume_init().dli_fname).to_string_lossy().into()
    }
}

unsafe fn ensure_ours<T>(handle: *const T, name: &str) -> Result<()> {
    ensure!(!handle.is_null(), InvalidArgument, "{name} is NULL");
    let maker = handle.byte_sub(size_of::<Maker>()).cast::<*const c_void>().read();
    ensure!(
        maker == this_copy(),
        InvalidArgument,
        "{name} was made by another copy of rowfeed ({}) than this one ({}); load only one, or \
         pass tables between them as IPC handles",
        library_at(maker),
        library_at(this_copy())
    );
    Ok(())
}

pub(super) unsafe fn get<'a, T>(handle: *const T, name: &str) -> Result<&'a T> {
    ensure_ours(handle, name).map(|()| &*handle)
}

pub(super) unsafe fn get_mut<'a, T>(handle: *mut T, name: &str) -> Result<&'a mut T> {
    ensure_ours(handle, name).map(|()| &mut *handle)
}

pub(super) unsafe fn optional<'a, T>(handle: *const T, name: &str) -> Result<Option<&'a T>> {
    if handle.is_null() {
        return Ok(None);
    }
    get(handle, name).map(Some)
}

/// A handle for the caller to free.
pub(super) fn give<T>(value: T) -> *mut T {
    Tagged::handle(Arc::into_raw(Arc::new(Tagged::new(value))).cast_mut())
}

/// What [`give`] got from `Arc::into_raw` for this handle.
fn counted<T>(handle: *const T) -> *const Tagged<T> {
    handle.wrapping_byte_sub(size_of::<Maker>()).cast()
}

/// The whole body of an export that makes a handle. `*out` is NULL unless `make` succeeds.
pub(super) unsafe fn new<T>(
    out: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> rowfeed_status {
    new_with(out, name, |can_return| can_return.and_then(|()| make()))
}

/// [`new`] for a collective call, where `make` must tell the other ranks if `out` is NULL.
pub(super) unsafe fn new_with<T>(
    out: *mut *mut T,
    name: &str,
    make: impl FnOnce(Result<()>) -> Result<T>,
) -> rowfeed_status {
    guard(|| {
        let value = make(ptr::put(out, name, std::ptr::null_mut()))?;
        ptr::put(out, name, give(value))
    })
}

/// The whole body of an export that adds a reference to a handle.
pub(super) unsafe fn retain<T>(handle: *const T, name: &str) -> rowfeed_status {
    guard(|| {
        ensure_ours(handle, name)?;
        Arc::increment_strong_count(counted(handle));
        Ok(())
    })
}

/// The whole body of an export that frees a handle.
pub(super) unsafe fn free<T>(handle: *mut T) {
    if handle.is_null() {
        return;
    }
    // A `_free` has no way to report a failure.
    let _ = catch(|| {
        match ensure_ours(handle, "a handle") {
            Ok(()) => Arc::decrement_strong_count(counted(handle)),
            Err(error) => fallback!("{error}; it is not freed"),
        }
        Ok(())
    });
}
