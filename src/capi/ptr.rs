//! Turns callers' pointers into references.
//!
//! Each function requires that its pointer is NULL, or valid for what it returns for `'a`.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;

use crate::error::{Error, Result, ensure, error};
use crate::table::ipc;

fn null(name: &str) -> Error {
    error!(InvalidArgument, "{name} is NULL")
}

pub(super) unsafe fn get<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    pointer.as_ref().ok_or_else(|| null(name))
}

pub(super) unsafe fn get_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    pointer.as_mut().ok_or_else(|| null(name))
}

/// Stores a result in memory that may be uninitialised.
pub(super) unsafe fn put<T>(pointer: *mut T, name: &str, value: T) -> Result<()> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is NULL");
    pointer.write(value);
    Ok(())
}

/// With no elements, the pointer may be NULL.
pub(super) unsafe fn list<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(
        len <= isize::MAX as usize / size_of::<T>(),
        InvalidArgument,
        "{name} has length {len}"
    );
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is NULL, but has length {len}");
    Ok(slice::from_raw_parts(pointer, len))
}

/// [`list`] for elements that the call writes.
pub(super) unsafe fn list_mut<'a, T>(
    pointer: *mut T,
    len: usize,
    name: &str,
) -> Result<&'a mut [T]> {
    if list(pointer, len, name)?.is_empty() {
        return Ok(&mut []);
    }
    Ok(slice::from_raw_parts_mut(pointer, len))
}

/// Hands back a list whose length the caller cannot know: sets `*len`, and fills `buffer` unless
/// it is NULL.
pub(super) unsafe fn put_list<T: Copy>(
    values: &[T],
    buffer: *mut T,
    capacity: usize,
    (len, len_name): (*mut usize, &str),
) -> Result<()> {
    let needed = values.len();
    put(len, len_name, needed)?;
    if !buffer.is_null() || capacity > 0 {
        ensure!(
            !buffer.is_null(),
            InvalidArgument,
            "capacity is {capacity}, but the buffer is NULL"
        );
        ensure!(
            capacity >= needed,
            InvalidArgument,
            "capacity is {capacity}, but {needed} is needed"
        );
        buffer.copy_from_nonoverlapping(values.as_ptr(), needed);
    }
    Ok(())
}

pub(super) unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    get(pointer, "path")?;
    let bytes = CStr::from_ptr(pointer).to_bytes();
    // Messages quote a path, and a handle may hold its job's token.
    ensure!(!ipc::is_likely(bytes), InvalidArgument, "path is an IPC handle; import it instead");
    Ok(Path::new(OsStr::from_bytes(bytes)))
}

pub(super) unsafe fn optional_text<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    let text = CStr::from_ptr(pointer).to_str();
    text.map(Some).map_err(|_| error!(InvalidArgument, "{name} is not UTF-8"))
}
