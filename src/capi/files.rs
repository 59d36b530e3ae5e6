//! Table files, apart from any handle.

use std::ffi::c_char;

use super::guard::guard;
use super::partitioned::item;
use super::ptr;
use super::status::rowfeed_status;
use crate::error::Result;
use crate::formats;

/// Sets `order[i]` to the position in `paths` of the one that comes i-th. Both have `count` entries.
///
/// Paths that differ only in their numbers, also in their folders' names, come as the shards of a
/// folder do. Any others stay as they are listed. No file is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_shards_get_order(
    paths: *const *const c_char,
    count: usize,
    order: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let paths = (0..count).map(|i| ptr::path(item(paths, count, i, "paths")?));
        let positions = formats::shard_order(&paths.collect::<Result<Vec<_>>>()?);
        for (i, position) in positions.into_iter().enumerate() {
            ptr::put(order.wrapping_add(i), "order", position)?;
        }
        Ok(())
    })
}
