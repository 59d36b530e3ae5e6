//! IPC handles of tensors and stores.

use std::ffi::{c_int, c_void};

use super::guard::guard;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::table::{self, TableHandle};
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::error::Result;
use crate::table::{Store, Tensor, ipc};

/// How to import an IPC handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_import_options {
    /// Set by rowfeed_import_options_init.
    pub struct_size: usize,
    /// This process's copies of what rowfeed_ipc_get_descriptors lists, in any order. They are needed
    /// only if the exporter is hidden in /proc, or may be gone. They stay the caller's to close.
    pub descriptors: *const c_int,
    /// The length of descriptors.
    pub descriptor_count: usize,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_import_options {}

impl Options for rowfeed_import_options {
    const DEFAULT: Self =
        Self { struct_size: 0, descriptors: std::ptr::null(), descriptor_count: 0 };
}

pub(super) unsafe fn import<T>(
    handle: *const c_void,
    size: usize,
    options: *const rowfeed_import_options,
    import: impl FnOnce(&[u8], &[c_int]) -> Result<T>,
) -> Result<T> {
    let options = sized::read(options)?;
    let descriptors = ptr::list(options.descriptors, options.descriptor_count, "descriptors")?;
    import(ptr::list(handle.cast(), size, "handle")?, descriptors)
}

unsafe fn export(
    table: *const impl TableHandle,
    handle: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    table::with(table, |table| {
        ptr::put_list(&table.export()?, handle.cast(), capacity, (size, "size"))
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_import_options_init(
    options: *mut rowfeed_import_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Writes an IPC handle: bytes from which any process of this user on this machine can import the
/// tensor, for as long as this process holds it.
///
/// `*size` is set to the handle's size. Call with a NULL `handle` and a `capacity` of 0 to learn
/// it. The first export copies borrowed rows, to shared memory or on their GPU, and the tensor
/// then reads that copy, as its importers do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_export(
    tensor: *const rowfeed_tensor,
    handle: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    export(tensor, handle, capacity, size)
}

/// Maps the rows of an exported tensor, without a copy. Host rows then no longer need the
/// exporter. GPU rows need it alive, and it keeps them until the last importer has let go.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_import(
    handle: *const c_void,
    size: usize,
    options: *const rowfeed_import_options,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        import(handle, size, options, Tensor::import_with).map(rowfeed_tensor)
    })
}

/// rowfeed_tensor_export for a store. The handle includes the id map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_export(
    store: *const rowfeed_store,
    handle: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    export(store, handle, capacity, size)
}

/// rowfeed_tensor_import for a store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_import(
    handle: *const c_void,
    size: usize,
    options: *const rowfeed_import_options,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        import(handle, size, options, Store::import_with).map(rowfeed_store)
    })
}

/// Lists the file descriptors behind an IPC handle that this process exported, to be passed to an
/// importer over a Unix socket or by inheritance. They belong to the object: do not close them.
///
/// `*count` is set to their number. Call with a NULL `descriptors` and a `capacity` of 0 to learn it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_ipc_get_descriptors(
    handle: *const c_void,
    size: usize,
    descriptors: *mut c_int,
    capacity: usize,
    count: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let found = ipc::descriptors(ptr::list(handle.cast(), size, "handle")?)?;
        ptr::put_list(&found, descriptors, capacity, (count, "count"))
    })
}
