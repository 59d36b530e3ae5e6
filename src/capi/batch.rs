//! The batches that a loader hands out.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use super::array::{
    ROWFEED_DEVICE_CPU, ROWFEED_DEVICE_CUDA, rowfeed_array, rowfeed_device, rowfeed_dtype,
};
use super::guard::guard;
use super::handle;
use super::sized::{self, Versioned};
use super::status::rowfeed_status;
use crate::dtype::DType;
use crate::loader::{Batch, BatchRows};

const HOST: rowfeed_device = rowfeed_device { device_type: ROWFEED_DEVICE_CPU, device_id: 0 };

/// The ids of one batch, and their rows in one table. It stays valid until it is freed, whatever
/// becomes of its loader and its table.
pub struct rowfeed_batch {
    batch: Batch,
    /// What rowfeed_batch_info points to.
    ids: rowfeed_array,
    marks: Option<rowfeed_array>,
    rows: rowfeed_array,
    /// That of the rows, which starts with that of the ids.
    _shape: Vec<i64>,
}

impl rowfeed_batch {
    pub(super) fn new(mut batch: Batch) -> Self {
        let shape = Vec::from_iter(batch.shape.iter().map(|&length| length as i64));
        let array = |data: *mut c_void, device, dtype, ndim: usize| rowfeed_array {
            data,
            device,
            ndim: ndim as i32,
            dtype: rowfeed_dtype::of(dtype),
            shape: shape.as_ptr(),
            strides: null(),
            byte_offset: 0,
        };
        let (data, device) = match &mut batch.rows {
            BatchRows::Host(rows) => (rows.as_mut_ptr().cast(), HOST),
            BatchRows::Gpu(rows, _) => (
                rows.memory().address as *mut c_void,
                rowfeed_device { device_type: ROWFEED_DEVICE_CUDA, device_id: rows.gpu.ordinal },
            ),
        };
        let rows = array(data, device, batch.dtype, shape.len());
        let axes = batch.ids.shape.len();
        let ids = array(batch.ids.values.as_ptr().cast_mut().cast(), HOST, DType::I64, axes);
        let marks = batch.ids.marks.as_ref();
        let marks =
            marks.map(|marks| array(marks.as_ptr().cast_mut().cast(), HOST, DType::Bool, axes));
        Self { batch, ids, marks, rows, _shape: shape }
    }
}

/// What a batch holds. The arrays are contiguous, and last as long as the handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_batch_info {
    /// Set this to sizeof(rowfeed_batch_info).
    pub struct_size: usize,
    /// The batch's epoch.
    pub epoch: u64,
    /// Its number in that epoch, counted from 0.
    pub step: i64,
    /// int64, on the host. Do not write to them.
    pub ids: *const rowfeed_array,
    /// A bool for each id, on the host: from a group sampler whether it is padding, and from a
    /// sequence sampler whether it starts a piece. NULL for other sources. Do not write to them.
    pub marks: *const rowfeed_array,
    /// The shape of ids, followed by that of a row. They are yours to change.
    pub rows: *const rowfeed_array,
    /// For rows on a GPU, the CUevent or cudaEvent_t that is reached once they are there. Otherwise
    /// NULL.
    pub event: *mut c_void,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_batch_info {}

/// The batch's place, ids and rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_batch_get_info(
    batch: *const rowfeed_batch,
    info: *mut rowfeed_batch_info,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_batch { batch, ids, marks, rows, .. } = handle::get(batch, "batch")?;
        let value = rowfeed_batch_info {
            struct_size: 0,
            epoch: batch.place.epoch,
            step: batch.place.step as i64,
            ids,
            marks: marks.as_ref().map_or(null(), std::ptr::from_ref),
            rows,
            event: match &batch.rows {
                BatchRows::Host(_) => null_mut(),
                BatchRows::Gpu(_, filled) => filled.raw(),
            },
        };
        sized::write(info, "info", value)
    })
}

/// Frees a batch. Its rows on a GPU last until the work has run that is queued by now on the stream
/// for which it was taken. That stream must still exist, and must first wait for any other stream
/// that uses the rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_batch_free(batch: *mut rowfeed_batch) {
    handle::free(batch);
}
