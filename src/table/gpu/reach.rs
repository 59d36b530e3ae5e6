//! Whether a shard's GPU memory is still there, and which GPU can read it.
//!
//! Imported memory goes with its exporter, and its own GPU may be hidden from this process.

use crate::cuda::ipc::IpcAllocation;
use crate::cuda::{Gpu, device};
use crate::error::{Result, ensure, error};

pub(super) fn ensure_alive(allocation: &IpcAllocation) -> Result<()> {
    ensure!(
        allocation.is_alive(),
        StaleHandle,
        "the table's GPU rows are gone: their exporter has ended, or freed them before the import"
    );
    Ok(())
}

/// A GPU that can read the allocation, by preference its own, and the allocation's address there.
pub(super) fn reader_of(allocation: &IpcAllocation) -> Result<(&'static Gpu, u64)> {
    ensure_alive(allocation)?;
    let candidates =
        device::with_uuid(allocation.uuid)?.map_or(0..device::count()?, |home| home..home + 1);
    for ordinal in candidates {
        let gpu = Gpu::get(ordinal)?;
        if let Some(address) = allocation.address(&gpu.enter()?)? {
            return Ok((gpu, address));
        }
    }
    ensure_alive(allocation)?;
    let uuid = u128::from_be_bytes(allocation.uuid);
    let cause = allocation.refusal().map_or(String::new(), |cause| format!(" ({cause})"));
    Err(error!(
        Device,
        "no GPU here can read the table's rows on GPU {uuid:032x}{cause}; is it visible, or a peer?"
    ))
}
