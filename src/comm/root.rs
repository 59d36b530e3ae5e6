//! Bytes from rank 0 to all, and from all to rank 0, for programs that rank 0 drives.

use super::communicator::{BLOCK, Communicator};
use crate::error::{Result, ensure};

/// Replaces every rank's `bytes` with rank 0's.
pub(super) fn broadcast(comm: &dyn Communicator, bytes: &mut [u8]) -> Result<()> {
    let (_claim, ()) = comm.begin("broadcast", Ok(()))?;
    comm.ensure_same(&[("the size", &bytes.len())])?;
    // The other ranks add zeros, which keeps every bit.
    for block in bytes.chunks_mut(BLOCK * size_of::<i64>()) {
        let mut words = vec![0i64; block.len().div_ceil(size_of::<i64>())];
        if comm.rank() == 0 {
            bytemuck::cast_slice_mut(&mut words)[..block.len()].copy_from_slice(block);
        }
        comm.sum(&mut words)?;
        block.copy_from_slice(&bytemuck::cast_slice(&words)[..block.len()]);
    }
    Ok(())
}

/// Fills rank 0's `all` with every rank's `mine`, end to end in rank order.
pub(super) fn gather(comm: &dyn Communicator, mine: &[u8], all: &mut [u8]) -> Result<()> {
    let (_claim, ()) = comm.begin("gather", Ok(()))?;
    let sizes = comm.share(Ok((mine.len(), all.len())))?;
    let counts = Vec::from_iter(sizes.iter().map(|&(count, _)| count));
    let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
    let (_, room) = sizes[0];
    ensure!(room == total, InvalidArgument, "rank 0 has room for {room} bytes, but {total} come");
    let none = vec![0; comm.size()];
    let mut sent = none.clone();
    sent[0] = mine.len();
    match comm.rank() {
        0 => comm.all_to_all(mine, &sent, all, &counts),
        _ => comm.all_to_all(mine, &sent, &mut [], &none),
    }
}
