//! The bodies that the tensor's and the store's functions share, since both are views of one table.

use std::ffi::c_void;
use std::ops::Deref;
use std::sync::Arc;

use super::array::{self, rowfeed_array};
use super::gather_options::{self, rowfeed_gather_options};
use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::cuda::Stream;
use crate::error::Result;
use crate::table::{Table, ensure_shard_count};

/// `rowfeed_tensor` or `rowfeed_store`.
pub(super) trait TableHandle {
    /// What messages call the argument.
    const NAME: &str;
    type View: Deref<Target = Table> + Clone + Into<Arc<Table>>;

    fn view(&self) -> &Self::View;
}

/// The whole body of an export that makes one call on a table.
pub(super) unsafe fn with<H: TableHandle>(
    table: *const H,
    call: impl FnOnce(&Table) -> Result<()>,
) -> rowfeed_status {
    guard(|| call(handle::get(table, H::NAME)?.view()))
}

/// The handle's table, for work that outlasts the call.
pub(super) unsafe fn shared<H: TableHandle>(table: *const H) -> Result<Arc<Table>> {
    Ok(handle::get(table, H::NAME)?.view().clone().into())
}

/// The tensors or stores of a list of shards.
pub(super) unsafe fn shards<'a, H: TableHandle + 'a>(
    shards: *const *const H,
    count: usize,
) -> Result<Vec<&'a H::View>> {
    ensure_shard_count(count)?;
    let shards = ptr::list(shards, count, "shards")?.iter().enumerate();
    shards.map(|(i, &shard)| Ok(handle::get(shard, &format!("shards[{i}]"))?.view())).collect()
}

pub(super) unsafe fn lookup(
    table: *const impl TableHandle,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    with(table, |table| {
        let stream = Stream::from_raw(stream);
        let ids = array::any_input_on(ids, "ids", Some(stream))?;
        let out = array::any_output_on(out, "out", Some(stream))?;
        table.lookup(ids, &gather_options::read(options)?, out, stream)
    })
}

pub(super) unsafe fn check(
    table: *const impl TableHandle,
    device: i32,
    stream: *mut c_void,
) -> rowfeed_status {
    with(table, |table| table.check(device, Stream::from_raw(stream)))
}

pub(super) unsafe fn prepare(table: *const impl TableHandle, device: i32) -> rowfeed_status {
    with(table, |table| table.prepare(device))
}
