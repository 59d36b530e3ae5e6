//! The unified tensor. Shims over `Tensor`; what it shares with the store is in `table.rs`.

use std::ffi::{c_char, c_void};
use std::ptr::null;
use std::sync::Arc;

use super::array::{self, rowfeed_array, rowfeed_dtype};
use super::gather_options::rowfeed_gather_options;
use super::guard::guard;
use super::sized::{self, Versioned};
use super::status::rowfeed_status;
use super::table::{self, TableHandle};
use super::{handle, ptr};
use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::Result;
use crate::host::float_mode;
use crate::table::{MAX_SHARDS, Tensor};

/// The most shards that one tensor can have. A file counts once, however many extents it has.
pub const ROWFEED_MAX_SHARDS: usize = 32768;
const _: () = assert!(ROWFEED_MAX_SHARDS == MAX_SHARDS);

/// An immutable table of rows, in any number of shards and places.
pub struct rowfeed_tensor(pub(super) Tensor);

impl TableHandle for rowfeed_tensor {
    const NAME: &str = "tensor";
    type View = Tensor;

    fn view(&self) -> &Tensor {
        &self.0
    }
}

/// The shape and element type of a table.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_layout {
    /// Set this to sizeof(rowfeed_layout).
    pub struct_size: usize,
    /// The number of rows, then the shape of one. Valid until the handle is freed.
    pub shape: *const i64,
    /// The length of shape, at least 1.
    pub ndim: i32,
    /// The element type.
    pub dtype: rowfeed_dtype,
    /// Bytes in one row, as a gather gives it.
    pub row_bytes: i64,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_layout {}

/// `shape` is a table's, and lives as long as its handle.
pub(super) unsafe fn write_layout(
    dtype: DType,
    shape: &[usize],
    layout: *mut rowfeed_layout,
) -> Result<()> {
    let value = rowfeed_layout {
        struct_size: 0,
        shape: bytemuck::cast_slice(shape).as_ptr(),
        ndim: shape.len() as i32,
        dtype: rowfeed_dtype::of(dtype),
        row_bytes: byte_size(dtype, &shape[1..])? as i64,
    };
    sized::write(layout, "layout", value)
}

pub(super) unsafe fn get_layout(
    table: *const impl TableHandle,
    layout: *mut rowfeed_layout,
) -> rowfeed_status {
    table::with(table, |table| write_layout(table.dtype(), table.shape(), layout))
}

/// Calls the caller's `release(context)` when it is dropped.
struct Release(Option<unsafe extern "C" fn(*mut c_void)>, *mut c_void);

// SAFETY: the header says that any of the caller's threads may run the callback.
unsafe impl Send for Release {}
// SAFETY: only `drop` touches it.
unsafe impl Sync for Release {}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: the caller gave us this pair to be called once.
            float_mode::with_callers(|| unsafe { release(self.1) });
        }
    }
}

/// Makes a tensor of a copy of `rows`, in shared memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_new(
    rows: *const rowfeed_array,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        Tensor::new(&array::any_input(rows, "rows")?).map(rowfeed_tensor)
    })
}

/// Makes a tensor that reads the data of `rows` in place. Keep that data alive until
/// `release(context)` is called, or with a NULL `release` until all that reads it is freed. Changes
/// to it show until an export or a GPU has copied it: from then on the tensor reads that copy.
///
/// `release` is called exactly once, even if this call fails, on the thread that frees the last
/// handle to need the rows, or on one that is prefetching other rows of that handle from a file.
/// Rows that are not each contiguous, as in a transposed array, are copied and released at once. For
/// rows on a GPU, this waits for the work queued there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_borrow(
    rows: *const rowfeed_array,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    let lender = Arc::new(Release(release, context));
    handle::new(tensor, "tensor", || {
        Tensor::borrow(&array::any_input(rows, "rows")?, lender).map(rowfeed_tensor)
    })
}

/// Maps a .npy, .npz, .safetensors, .fvecs, .bvecs, .ivecs, .fbin, .f16bin, .ibin, .u8bin or .i8bin
/// file. If it is later rewritten or cut short, each call that reads it fails. A compressed array
/// of a .npz file is inflated into shared memory instead. One that is big-endian or in Fortran order
/// is copied there by the first gather or export, but not by k-means or an index build.
///
/// `path` may also be a folder of shards, or have a `*` in any part. The shards are joined by name,
/// with part2 before part10. Backups and drafts are passed over.
///
/// `name` picks a tensor of each .safetensors or .npz file that has several, and is otherwise NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_open(
    path: *const c_char,
    name: *const c_char,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        Tensor::open(ptr::path(path)?, ptr::optional_text(name, "name")?).map(rowfeed_tensor)
    })
}

/// Makes a tensor of the rows of `count` others, in order, without a copy. They need the same
/// dtype and row shape, unless they have no rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_concat(
    shards: *const *const rowfeed_tensor,
    count: usize,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        Tensor::concat(&table::shards(shards, count)?).map(rowfeed_tensor)
    })
}

/// Makes a tensor of the rows of `source` from `start` up to `stop`, without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_slice(
    source: *const rowfeed_tensor,
    start: i64,
    stop: i64,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        handle::get(source, "source")?.0.slice(start..stop).map(rowfeed_tensor)
    })
}

/// Makes a tensor of some rows of `source`, without a copy of them. `rows` is a vector with their
/// numbers, in any order, or with a bool for each row. The list takes 8 bytes for each selected row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_select(
    source: *const rowfeed_tensor,
    rows: *const rowfeed_array,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        let rows = array::any_input(rows, "rows")?.settled_on_host()?;
        handle::get(source, "source")?.0.select(rows.array()).map(rowfeed_tensor)
    })
}

/// Makes a copy of `source` in the memory of a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_to_device(
    source: *const rowfeed_tensor,
    device: i32,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        handle::get(source, "source")?.0.to_device(device).map(rowfeed_tensor)
    })
}

/// Frees the handle. The rows stay for as long as another handle or process uses them.
///
/// It waits for the tensor's queued gathers; if one was captured in a graph, for its whole GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_free(tensor: *mut rowfeed_tensor) {
    handle::free(tensor);
}

/// The tensor's shape and element type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_get_layout(
    tensor: *const rowfeed_tensor,
    layout: *mut rowfeed_layout,
) -> rowfeed_status {
    get_layout(tensor, layout)
}

/// If the tensor is one plain shard in host memory, sets `*data` to its first row and `*row_stride`
/// to the bytes from one row to the next. Otherwise it sets `*data` to NULL.
///
/// The rows stay there until the handle is freed. A write to any but borrowed ones faults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_get_data(
    tensor: *const rowfeed_tensor,
    data: *mut *const c_void,
    row_stride: *mut i64,
) -> rowfeed_status {
    guard(|| {
        let (first, stride) = handle::get(tensor, "tensor")?.0.lend()?.unwrap_or((null(), 0));
        ptr::put(data, "data", first.cast())?;
        ptr::put(row_stride, "row_stride", stride as i64)
    })
}

/// Copies the rows that `ids` number to `out`.
///
/// `ids` has any integer dtype and any shape. `out` has the tensor's dtype, and the shape of `ids`
/// followed by that of a row. Each of its rows is contiguous, and they are evenly spaced, so it may be
/// some columns of a wider array. An `out` that is read-only, or overlaps `ids` or the rows, is refused.
///
/// With `ids` or `out` in host memory, a bad id fails the call and nothing is written. With `out`
/// on a GPU, the work is queued on `stream`, a CUstream or cudaStream_t of that GPU, or NULL for
/// its default stream. With both on the GPU the call can be captured in a graph, and a bad id gives
/// a row of zeros and an error: from rowfeed_tensor_check, or else from this thread's first gather
/// after that kernel has run, which then does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_gather(
    tensor: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    table::lookup(tensor, ids, null(), out, stream)
}

/// rowfeed_tensor_gather with options, which may convert the rows and fill those of absent ids.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_lookup(
    tensor: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    table::lookup(tensor, ids, options, out, stream)
}

/// Waits for a GPU's stream. Fails with ROWFEED_ERROR_BAD_ID, naming one bad id, if since the last
/// report this thread has gathered any on that stream, or a graph or a thread that has ended has
/// on any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_check(
    tensor: *const rowfeed_tensor,
    device: i32,
    stream: *mut c_void,
) -> rowfeed_status {
    table::check(tensor, device, stream)
}

/// Does now what the first gather on that GPU would do: loads the kernels, pins the host rows and
/// opens the memory of other GPUs and processes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_prepare(
    tensor: *const rowfeed_tensor,
    device: i32,
) -> rowfeed_status {
    table::prepare(tensor, device)
}
