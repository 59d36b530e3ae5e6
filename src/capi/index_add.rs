//! Appending to an index file in one call. A shim over `add_to_index`.

use std::ffi::c_char;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::index_builder::{rowfeed_index_builder_options, with_options};
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cuda::array::HostCopy;
use crate::index::build;

/// Adds a table's rows to the trained index in the file at `path`, which Faiss may have written.
///
/// The file is replaced by one with all the rows, or else stays as it is, even after a kill. The
/// call fails if another job is writing that index. Handles that are open keep the old rows.
///
/// `ids` is as for rowfeed_index_builder_add. The file decides the metric, so that and the seed of
/// `options` are not used. With a `work_dir`, the same call goes on where a killed one was, and adds
/// nothing if that one had finished. `count` gets the number of rows that the index then has. All
/// four may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_add(
    path: *const c_char,
    rows: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    work_dir: *const c_char,
    options: *const rowfeed_index_builder_options,
    count: *mut i64,
) -> rowfeed_status {
    let arguments = || {
        let work_dir = if work_dir.is_null() { None } else { Some(ptr::path(work_dir)?) };
        let rows = handle::get(rows, "rows")?.0.clone();
        Ok((ptr::path(path)?, rows, array::optional_on_host(ids, "ids")?, work_dir))
    };
    guard(|| {
        let total = with_options(options, arguments, |(path, rows, ids, work_dir), options| {
            build::add_to_index(path, rows, ids.as_ref().map(HostCopy::array), work_dir, &options)
        })?;
        if count.is_null() { Ok(()) } else { ptr::put(count, "count", total as i64) }
    })
}
