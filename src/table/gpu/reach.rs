//! Whether a shard's GPU memory is still there, and which GPU can read it.
//!
//! Imported memory goes with its exporter, and its own GPU may be hidden from this process.

use crate::cuda::ipc::IpcAllocation;
use crate::cuda::{Gpu, device};
use crate::error::{Result, ensure, error};

pub(super) fn ensure_alive(block: &IpcAllocation) -> Result<()> {
    ensure!(
        block.is_alive(),
        StaleHandle,
        "the tensor's GPU rows are gone: their exporter has ended, or freed them before the import"
    );
    Ok(())
}

/// A GPU that can read the block, by preference its own, and the block's address there.
pub(super) fn reader_of(block: &IpcAllocation) -> Result<(&'static Gpu, u64)> {
    ensure_alive(block)?;
    let candidates =
        device::with_uuid(block.uuid)?.map_or(0..device::count()?, |home| home..home + 1);
    for ordinal in candidates {
        let gpu = Gpu::get(ordinal)?;
        if let Some(address) = block.address(&gpu.enter()?)? {
            return Ok((gpu, address));
        }
    }
    ensure_alive(block)?;
    let uuid = u128::from_be_bytes(block.uuid);
    let cause = block.refusal().map_or(String::new(), |cause| format!(" ({cause})"));
    Err(error!(
        Device,
        "no GPU here can read the tensor's rows on GPU {uuid:032x}{cause}; is it visible, or a peer?"
    ))
}
