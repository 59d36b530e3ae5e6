//! The tensor builder, which fills shared memory block by block. Shims over `TensorBuilder`.

use std::ffi::c_void;

use super::array::{self, rowfeed_array, rowfeed_dtype};
use super::guard::guard;
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::table::TensorBuilder;

/// A table in shared memory that is being filled, by any number of threads at once. A forked child can only free it.
pub struct rowfeed_tensor_builder(TensorBuilder);

/// Reserves all the memory for a table of that shape, whose first axis is the rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_new(
    shape: *const i64,
    ndim: i32,
    dtype: rowfeed_dtype,
    builder: *mut *mut rowfeed_tensor_builder,
) -> rowfeed_status {
    handle::new(builder, "builder", || {
        TensorBuilder::new(dtype.parse()?, &array::read_shape(shape, ndim)?)
            .map(rowfeed_tensor_builder)
    })
}

/// Frees the builder, and its table unless that was finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_free(builder: *mut rowfeed_tensor_builder) {
    handle::free(builder);
}

/// Copies `rows` into the table from `first_row` on. Blocks may come in any order, and overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_write(
    builder: *mut rowfeed_tensor_builder,
    first_row: i64,
    rows: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| handle::get(builder, "builder")?.0.write(first_row, &array::any_input(rows, "rows")?))
}

/// Sets `*data` to the rows from `start` up to `stop`, for the caller to fill in place and then
/// commit. The memory is valid until the builder is freed. Writes after the finish do not reach the
/// table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_lend(
    builder: *mut rowfeed_tensor_builder,
    start: i64,
    stop: i64,
    data: *mut *mut c_void,
) -> rowfeed_status {
    guard(|| ptr::put(data, "data", handle::get(builder, "builder")?.0.lend(start..stop)?.cast()))
}

/// Counts rows that were filled in place as written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_commit(
    builder: *mut rowfeed_tensor_builder,
    start: i64,
    stop: i64,
) -> rowfeed_status {
    guard(|| handle::get(builder, "builder")?.0.commit(start..stop))
}

/// Turns the table into a tensor, without a copy. It fails while a row has not been written. After
/// it succeeds, the builder can only be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_finish(
    builder: *mut rowfeed_tensor_builder,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        handle::get(builder, "builder")?.0.finish().map(rowfeed_tensor)
    })
}
