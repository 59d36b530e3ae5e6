//! Collectives for programs that rank 0 drives.

use std::ffi::c_void;

use super::comm::rowfeed_comm;
use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::error::{Result, ensure};

/// Collective. Replaces the `size` bytes at `data`, in host memory, with rank 0's.
///
/// Every rank passes the same `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_broadcast(
    comm: *const rowfeed_comm,
    data: *mut c_void,
    size: usize,
) -> rowfeed_status {
    guard(|| {
        let comm = &handle::get(comm, "comm")?.0;
        comm.broadcast(comm.arguments(ptr::list_mut(data.cast(), size, "data"))?)
    })
}

/// Collective. Fills `all` on rank 0 with every rank's `size` bytes, end to end in rank order.
///
/// Both are in host memory. On rank 0 `all_size` is the sum of the sizes. The other ranks pass NULL
/// and 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_gather(
    comm: *const rowfeed_comm,
    mine: *const c_void,
    size: usize,
    all: *mut c_void,
    all_size: usize,
) -> rowfeed_status {
    let buffers = || -> Result<(&[u8], &mut [u8])> {
        let mine: &[u8] = ptr::list(mine.cast(), size, "mine")?;
        let sent = mine.as_ptr_range();
        let start = all.cast_const().cast::<u8>();
        let overlaps = start < sent.end && sent.start < start.wrapping_add(all_size);
        ensure!(!overlaps, InvalidArgument, "all overlaps mine");
        Ok((mine, ptr::list_mut(all.cast(), all_size, "all")?))
    };
    guard(|| {
        let comm = &handle::get(comm, "comm")?.0;
        let (mine, all) = comm.arguments(buffers())?;
        comm.gather(mine, all)
    })
}
