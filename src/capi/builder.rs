//! The tensor builder, which fills shared memory block by block. Shims over `TensorBuilder`.

use super::array::{self, rowfeed_array, rowfeed_dtype};
use super::guard::guard;
use super::handle;
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use crate::table::TensorBuilder;

/// A table in shared memory that is being filled. A forked child can only free it.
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
    guard(|| {
        handle::get_mut(builder, "builder")?.0.write(first_row, &array::any_input(rows, "rows")?)
    })
}

/// Turns the table into a tensor, without a copy. It fails while a row has not been written. After
/// it succeeds, the builder can only be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_finish(
    builder: *mut rowfeed_tensor_builder,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        handle::get_mut(builder, "builder")?.0.finish().map(rowfeed_tensor)
    })
}
