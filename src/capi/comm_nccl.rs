//! Communicators over NCCL.

use std::ffi::c_void;

use super::comm::rowfeed_comm;
use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::comm::Comm;

/// The size of an ncclUniqueId.
pub const ROWFEED_NCCL_ID_BYTES: usize = 128;

/// Writes ROWFEED_NCCL_ID_BYTES to `id`. One rank makes it, and gives it to the others.
///
/// This and the next function use the libnccl.so.2 that the process has loaded, or else load it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_nccl_unique_id(id: *mut u8) -> rowfeed_status {
    guard(|| ptr::put(id.cast::<[u8; ROWFEED_NCCL_ID_BYTES]>(), "id", Comm::nccl_unique_id()?))
}

/// Collective. Makes a communicator of the ranks that pass the same `id`, each with its own GPU.
///
/// `timeout` is the most seconds to wait here or in one collective, or INFINITY. A rank that cannot
/// start has no way yet to tell the others, so they time out. It takes 64 MiB of the GPU's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_new_nccl(
    id: *const u8,
    rank: i32,
    world_size: i32,
    device: i32,
    timeout: f64,
    comm: *mut *mut rowfeed_comm,
) -> rowfeed_status {
    handle::new(comm, "comm", || {
        let id = ptr::get(id.cast::<[u8; ROWFEED_NCCL_ID_BYTES]>(), "id")?;
        Comm::new_nccl(*id, rank, world_size, device, timeout).map(rowfeed_comm)
    })
}

/// Makes a communicator around your own ncclComm_t, which must outlive its use. Not collective.
///
/// rowfeed never aborts or destroys yours. Only an abort ends a collective that has failed, so if
/// rowfeed_comm_stats says broken, call ncclCommAbort before you wait for the GPU. If yours is
/// blocking, `timeout` cannot cover the connections that NCCL makes on first use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_from_nccl(
    nccl_comm: *mut c_void,
    timeout: f64,
    comm: *mut *mut rowfeed_comm,
) -> rowfeed_status {
    handle::new(comm, "comm", || {
        ptr::get(nccl_comm.cast::<()>(), "nccl_comm")?;
        Comm::from_nccl(nccl_comm, timeout).map(rowfeed_comm)
    })
}
