//! The table writer, which streams rows to a file. Shims over `TableWriter`.

use std::ffi::c_char;
use std::sync::Arc;

use super::array::{self, rowfeed_array, rowfeed_dtype};
use super::guard::guard;
use super::status::rowfeed_status;
use super::store::{read_storage, rowfeed_store};
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::formats::TableWriter;
use crate::table::Tensor;

/// A table file that is being written. Until it is finished, whatever is at its path stays. A forked
/// child can only free it.
pub struct rowfeed_table_writer(TableWriter);

/// Starts a file of rows that have that dtype and shape, of `ndim` axes, which may be 0. Its format
/// goes by its name, as for rowfeed_store_save. `storage` is a ROWFEED_STORAGE_ value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_new(
    path: *const c_char,
    dtype: rowfeed_dtype,
    row_shape: *const i64,
    ndim: i32,
    storage: i64,
    writer: *mut *mut rowfeed_table_writer,
) -> rowfeed_status {
    handle::new(writer, "writer", || {
        let row_shape = array::read_shape(row_shape, ndim)?;
        let storage = read_storage(storage)?;
        TableWriter::new(ptr::path(path)?, dtype.parse()?, &row_shape, storage)
            .map(rowfeed_table_writer)
    })
}

/// Frees the writer. A file that was not finished leaves nothing behind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_free(writer: *mut rowfeed_table_writer) {
    handle::free(writer);
}

/// Appends `rows`, from the host or a GPU. Rows of the wrong dtype or shape change nothing. After
/// any other failure, the writer can only be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_append(
    writer: *mut rowfeed_table_writer,
    rows: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let rows = Tensor::borrow(&array::any_input(rows, "rows")?, Arc::new(()))?;
        handle::get_mut(writer, "writer")?.0.append(&rows)
    })
}

/// The same for all the rows of a tensor, which are read a block at a time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_append_tensor(
    writer: *mut rowfeed_table_writer,
    rows: *const rowfeed_tensor,
) -> rowfeed_status {
    guard(|| handle::get_mut(writer, "writer")?.0.append(&handle::get(rows, "rows")?.0))
}

/// Makes the file appear, whole and durable. `ids_from` is NULL, or a store of as many rows, whose
/// ids the file gets. After it succeeds, the writer can only be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_finish(
    writer: *mut rowfeed_table_writer,
    ids_from: *const rowfeed_store,
) -> rowfeed_status {
    guard(|| {
        let ids_from = handle::optional(ids_from, "ids_from")?.map(|store| &store.0);
        handle::get_mut(writer, "writer")?.0.finish(ids_from)
    })
}
