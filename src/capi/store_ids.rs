//! What ids a store holds, and in which rows.

use std::ffi::c_void;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::strings::rowfeed_strings;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cuda::Stream;
use crate::host::memory;

/// Sets `*has_ids` to 1 if the store has an id map or string ids, and to 0 if its ids are row numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_has_ids(
    store: *const rowfeed_store,
    has_ids: *mut i32,
) -> rowfeed_status {
    guard(|| ptr::put(has_ids, "has_ids", handle::get(store, "store")?.0.has_ids().into()))
}

/// Lists every id that the store holds, in the order of their rows. That is the id of each row,
/// unless id2index gives a row no id or several. It fails if the ids are strings.
///
/// `*count` is set to their number. Call with a NULL `ids` and a `capacity` of 0 to learn it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_ids(
    store: *const rowfeed_store,
    ids: *mut i64,
    capacity: usize,
    count: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let store = &handle::get(store, "store")?.0;
        if ids.is_null() && capacity == 0 {
            return ptr::put(count, "count", store.id_count()?);
        }
        ptr::put_list(&store.ids()?, ids, capacity, (count, "count"))
    })
}

/// Makes a tensor with the row of each id that rowfeed_store_get_ids lists. That is the tensor of
/// rowfeed_store_get_tensor, unless id2index gives a row no id or several. Nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_rows_of_ids(
    store: *const rowfeed_store,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        Ok(rowfeed_tensor(handle::get(store, "store")?.0.rows_of_ids()?))
    })
}

/// Points `ids` at the id of each row, for as long as the handle lives, if the store's ids are
/// strings. Otherwise it sets `ids->starts` to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_string_ids(
    store: *const rowfeed_store,
    ids: *mut rowfeed_strings,
) -> rowfeed_status {
    guard(|| ptr::put(ids, "ids", rowfeed_strings::of(handle::get(store, "store")?.0.string_ids())))
}

/// Fills `rows`, int64 of the shape of `ids`, with the row number of each id, or with -1 if the store
/// does not hold it. Arrays on a GPU are copied in the order of `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_find(
    store: *const rowfeed_store,
    ids: *const rowfeed_array,
    rows: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let store = &handle::get(store, "store")?.0;
        array::ensure_apart(&[(rows, "rows")], &[(ids, "ids")])?;
        array::ensure_apart_from_table(&[(rows, "rows")], store)?;
        let ids = array::any_input(ids, "ids")?;
        store.find(&ids, array::any_output(rows, "rows")?, Stream::from_raw(stream))
    })
}

/// The same for a store whose ids are strings. `rows` has room for `ids->count` numbers. Gathers from
/// such a store take those row numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_find_strings(
    store: *const rowfeed_store,
    ids: *const rowfeed_strings,
    rows: *mut i64,
) -> rowfeed_status {
    guard(|| {
        let ids = ptr::get(ids, "ids")?.read()?;
        let mut found = memory::zeroed(ids.len(), "a lookup")?;
        handle::get(store, "store")?.0.find_strings(&ids, &mut found)?;
        ptr::put_list(&found, rows, ids.len(), (&mut 0, "count"))
    })
}
