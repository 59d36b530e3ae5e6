//! Lookups in the background: in a table of this process, or one-sided in a partitioned store.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;

use rustix::io::fcntl_getfd;

use super::array::{self, rowfeed_array};
use super::gather_options::{self, rowfeed_gather_options};
use super::guard::guard;
use super::partitioned::{rowfeed_partitioned, seconds, text};
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::table::{self, TableHandle};
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cuda::Stream;
use crate::error::{Result, ensure};
use crate::fetch::Fetch;

/// A lookup whose rows arrive in the background, from a disk or from other ranks. It belongs to the
/// process that started it.
pub struct rowfeed_fetch(pub(super) Fetch);

/// The caller keeps the descriptor open for as long as the result is used.
unsafe fn open_descriptor(descriptor: c_int) -> Result<BorrowedFd<'static>> {
    let open = descriptor >= 0 && fcntl_getfd(BorrowedFd::borrow_raw(descriptor)).is_ok();
    ensure!(open, InvalidArgument, "descriptor is {descriptor}, which is not open");
    Ok(BorrowedFd::borrow_raw(descriptor))
}

unsafe fn prefetch(
    table: *const impl TableHandle,
    ids: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let ids = array::any_input(ids, "ids")?;
        crate::fetch::prefetch(table::shared(table)?, &ids, Stream::from_raw(stream))
    })
}

unsafe fn gather_async(
    table: *const impl TableHandle,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    stream: *mut c_void,
    fetch: *mut *mut rowfeed_fetch,
) -> rowfeed_status {
    handle::new(fetch, "fetch", || {
        let ids = array::any_input(ids, "ids")?;
        let stream = Stream::from_raw(stream);
        let options = gather_options::read(options)?;
        crate::fetch::gather_async(table::shared(table)?, &ids, &options, stream).map(rowfeed_fetch)
    })
}

/// Starts to read the rows of `ids` from their files, so that a later gather finds them in memory.
/// It does not wait for the disk.
///
/// A bad id fails this call, and a failed read fails that gather. The reads are dropped if 1024
/// calls, or calls for 2^24 rows, are already queued. Ids on a GPU are first copied to the host, in
/// the order of `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_prefetch(
    tensor: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    prefetch(tensor, ids, stream)
}

/// As rowfeed_tensor_prefetch, through the store's id map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_prefetch(
    store: *const rowfeed_store,
    ids: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    prefetch(store, ids, stream)
}

/// rowfeed_tensor_prefetch, with a fetch that is over once the rows are in memory or a read has
/// failed. rowfeed_fetch_read then copies them, as `options` say. Where a prefetch would be dropped,
/// this call waits for room in the queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_gather_async(
    tensor: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    stream: *mut c_void,
    fetch: *mut *mut rowfeed_fetch,
) -> rowfeed_status {
    gather_async(tensor, ids, options, stream, fetch)
}

/// As rowfeed_tensor_gather_async, through the store's id map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_gather_async(
    store: *const rowfeed_store,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    stream: *mut c_void,
    fetch: *mut *mut rowfeed_fetch,
) -> rowfeed_status {
    gather_async(store, ids, options, stream, fetch)
}

/// Starts a lookup of `ids` in `table`, in which other ranks take no part but through their servers.
///
/// An id that this process can tell is bad fails this call. The fetch fails later if a rank lacks
/// an id, is dead (ROWFEED_ERROR_PEER), or has not answered within `timeout` seconds
/// (ROWFEED_ERROR_TIMEOUT), which may be infinite. Any number may be in progress. Ids on a GPU are
/// first copied to the host, in the order of `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_new(
    parts: *const rowfeed_partitioned,
    table: *const c_char,
    ids: *const rowfeed_array,
    timeout: f64,
    stream: *mut c_void,
    fetch: *mut *mut rowfeed_fetch,
) -> rowfeed_status {
    rowfeed_partitioned_gather_async(parts, table, ids, std::ptr::null(), timeout, stream, fetch)
}

/// rowfeed_fetch_new with options. An id counts as absent if the book gives it no owner, or its
/// owner's store does not hold it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_gather_async(
    parts: *const rowfeed_partitioned,
    table: *const c_char,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    timeout: f64,
    stream: *mut c_void,
    fetch: *mut *mut rowfeed_fetch,
) -> rowfeed_status {
    handle::new(fetch, "fetch", || {
        let options = gather_options::read(options)?;
        let parts = &handle::get(parts, "parts")?.parts;
        let table = text(table, "table")?;
        let ids = array::any_input(ids, "ids")?;
        let timeout = seconds(timeout, "timeout")?;
        parts.fetch(table, &ids, &options, timeout, Stream::from_raw(stream)).map(rowfeed_fetch)
    })
}

/// Cancels the fetch if it is in progress, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_free(fetch: *mut rowfeed_fetch) {
    handle::free(fetch);
}

/// Waits at most `timeout` seconds, or with 0 only polls. Sets `*over` to 1 if the fetch has
/// succeeded, failed or been cancelled, and to 0 if it goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_wait(
    fetch: *const rowfeed_fetch,
    timeout: f64,
    over: *mut i32,
) -> rowfeed_status {
    guard(|| {
        ptr::put(over, "over", 0)?;
        let finished = handle::get(fetch, "fetch")?.0.wait(seconds(timeout, "timeout")?)?;
        ptr::put(over, "over", finished.into())
    })
}

/// Waits until the fetch is over. Then returns its failure, or fills `out` as rowfeed_store_gather
/// would from the whole table. Rows are copied to `out` only now, by this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_read(
    fetch: *const rowfeed_fetch,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let fetch = &handle::get(fetch, "fetch")?.0;
        fetch.read(array::any_output(out, "out")?, Stream::from_raw(stream))
    })
}

/// Fails if rowfeed_fetch_read would refuse `out`. It neither waits nor writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_check_output(
    fetch: *const rowfeed_fetch,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let out = array::any_output(out, "out")?;
        handle::get(fetch, "fetch")?.0.check_output(out, Stream::from_raw(stream))
    })
}

/// Ends the fetch at once with ROWFEED_ERROR_CANCELLED, unless it is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_cancel(fetch: *const rowfeed_fetch) -> rowfeed_status {
    guard(|| handle::get(fetch, "fetch")?.0.cancel())
}

/// Adds 1 to the eventfd `descriptor` once the fetch is over, or now if it is, for an event loop.
/// Keep the descriptor open until then. This replaces an earlier call for that fetch, and
/// rowfeed_fetch_queue_add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_notify(
    fetch: *const rowfeed_fetch,
    descriptor: c_int,
) -> rowfeed_status {
    guard(|| {
        let eventfd = open_descriptor(descriptor)?;
        handle::get(fetch, "fetch")?.0.notify(eventfd)
    })
}
