//! What a binding needs in order to take other libraries' GPU arrays, and rowfeed's scratch memory.

use std::ffi::c_void;

use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::cuda::{self, Gpu, RecordedEvent, Stream};

/// A point in a stream. It tells when the arrays of the calls before it may be freed.
pub struct rowfeed_event(RecordedEvent);

/// Marks the end of the work that is queued on a GPU's stream so far. While the stream is being
/// captured nothing is queued, and `*event` is set to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_event_record(
    device: i32,
    stream: *mut c_void,
    event: *mut *mut rowfeed_event,
) -> rowfeed_status {
    guard(|| {
        ptr::put(event, "event", std::ptr::null_mut())?;
        if let Some(recorded) = RecordedEvent::record(device, Stream::from_raw(stream))? {
            ptr::put(event, "event", handle::give(rowfeed_event(recorded)))?;
        }
        Ok(())
    })
}

/// Sets `*reached` to 1 if the work before the event has run, and else to 0. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_event_query(
    event: *const rowfeed_event,
    reached: *mut i32,
) -> rowfeed_status {
    guard(|| ptr::put(reached, "reached", handle::get(event, "event")?.0.query()?.into()))
}

/// Frees the event, whether or not it has been reached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_event_free(event: *mut rowfeed_event) {
    handle::free(event);
}

/// Finds the GPU whose memory `data` points into. For managed or pinned memory, that is the GPU
/// which was current when it was allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_gpu_find(data: *const c_void, device: *mut i32) -> rowfeed_status {
    guard(|| ptr::put(device, "device", cuda::device::holding(data as u64)?))
}

/// Makes later work on a GPU's `stream` wait for what is queued on its `earlier` stream now. It does
/// nothing while `stream` is being captured, since a graph runs whenever it is launched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_gpu_order(
    device: i32,
    stream: *mut c_void,
    earlier: *mut c_void,
) -> rowfeed_status {
    guard(|| Gpu::get(device)?.order(Stream::from_raw(stream), Stream::from_raw(earlier)))
}

/// Frees the GPU memory and the pinned memory that rowfeed keeps for later calls, after a wait for
/// the work that uses it. Without this call each GPU keeps at most ROWFEED_SCRATCH_BYTES of each
/// kind idle: by default 512 MiB. It does not load CUDA.
#[unsafe(no_mangle)]
pub extern "C" fn rowfeed_gpu_release_scratch() -> rowfeed_status {
    guard(Gpu::release_scratch)
}
