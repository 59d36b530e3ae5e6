//! Tensors and stores as bytes that outlive the process.

use std::ffi::c_void;

use super::handle;
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::table::{self, TableHandle};
use super::tensor::rowfeed_tensor;
use crate::error::{Result, ensure, error};
use crate::host::float_mode;
use crate::table::{Store, Tensor};

/// Takes the next `size` bytes. Returns 0, or anything else to fail the call.
pub type rowfeed_write_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, data: *const c_void, size: usize) -> i32>;

/// Fills `data` with exactly the next `size` bytes. Returns 0, or anything else to fail the call.
pub type rowfeed_read_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, data: *mut c_void, size: usize) -> i32>;

pub(super) unsafe fn sink(
    write: rowfeed_write_callback,
    context: *mut c_void,
) -> Result<impl FnMut(&[u8]) -> Result<()>> {
    let write = write.ok_or_else(|| error!(InvalidArgument, "write is NULL"))?;
    Ok(move |bytes: &[u8]| {
        let size = bytes.len();
        let status = float_mode::with_callers(|| write(context, bytes.as_ptr().cast(), size));
        ensure!(status == 0, Io, "cannot write {size} bytes of the serialized table");
        Ok(())
    })
}

pub(super) unsafe fn source(
    read: rowfeed_read_callback,
    context: *mut c_void,
) -> Result<impl FnMut(&mut [u8]) -> Result<()>> {
    let read = read.ok_or_else(|| error!(InvalidArgument, "read is NULL"))?;
    Ok(move |bytes: &mut [u8]| {
        let size = bytes.len();
        let status = float_mode::with_callers(|| read(context, bytes.as_mut_ptr().cast(), size));
        ensure!(status == 0, Io, "cannot read {size} more bytes of the serialized table");
        Ok(())
    })
}

unsafe fn serialize(
    table: *const impl TableHandle,
    write: rowfeed_write_callback,
    context: *mut c_void,
) -> rowfeed_status {
    table::with(table, |table| table.serialize_with(&mut sink(write, context)?))
}

/// Gives `write`, piece by piece, bytes from which any later process can make the same tensor.
///
/// Rows in a file go by its path, and all others by value, as do those of a file that has been
/// replaced or deleted. Equal tensors give equal bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_serialize(
    tensor: *const rowfeed_tensor,
    write: rowfeed_write_callback,
    context: *mut c_void,
) -> rowfeed_status {
    serialize(tensor, write, context)
}

/// Makes a tensor on the host from what rowfeed_tensor_serialize wrote, and reads no more than that.
/// Fails with ROWFEED_ERROR_STALE_HANDLE if another file has taken the place of one of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_deserialize(
    read: rowfeed_read_callback,
    context: *mut c_void,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        Tensor::deserialize_with(&mut source(read, context)?).map(rowfeed_tensor)
    })
}

/// rowfeed_tensor_serialize for a store. It keeps the id map and the storage, but no GPU option.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_serialize(
    store: *const rowfeed_store,
    write: rowfeed_write_callback,
    context: *mut c_void,
) -> rowfeed_status {
    serialize(store, write, context)
}

/// rowfeed_tensor_deserialize for a store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_deserialize(
    read: rowfeed_read_callback,
    context: *mut c_void,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        Store::deserialize_with(&mut source(read, context)?).map(rowfeed_store)
    })
}
