//! Lists that go from rank to rank. All of these are collective.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::comm::Communicator;
use crate::error::Result;
use crate::host::memory;

/// Sends each rank its part of `items`, and returns the parts for this rank in rank order. The
/// parts lie end to end, and `counts` has their lengths.
pub(super) fn exchange<T: Pod>(
    comm: &dyn Communicator,
    items: &[T],
    counts: &[usize],
) -> Result<Vec<T>> {
    let sent = Vec::from_iter(counts.iter().map(|count| count * size_of::<T>()));
    let received = bytes_from_each(comm, &sent)?;
    let len = received.iter().sum::<usize>() / size_of::<T>();
    let mut theirs = comm.agree(memory::zeroed(len, "a message from other ranks"))?;
    comm.all_to_all(cast_slice(items), &sent, cast_slice_mut(&mut theirs), &received)?;
    Ok(theirs)
}

fn bytes_from_each(comm: &dyn Communicator, sent: &[usize]) -> Result<Vec<usize>> {
    let mut received = vec![0; comm.size()];
    let one_each = vec![size_of::<usize>(); comm.size()];
    comm.all_to_all(cast_slice(sent), &one_each, cast_slice_mut(&mut received), &one_each)?;
    Ok(received)
}

/// Gives every rank the `bytes` of rank `root`. The others' are ignored.
pub(super) fn broadcast(comm: &dyn Communicator, root: usize, bytes: &[u8]) -> Result<Vec<u8>> {
    let len = comm.share(Ok(bytes.len()))?[root];
    let purpose = "a message from another rank";
    let mut words: Vec<f32> =
        comm.agree(memory::zeroed(len.div_ceil(size_of::<f32>()), purpose))?;
    if comm.rank() == root {
        cast_slice_mut(&mut words)[..len].copy_from_slice(bytes);
    }
    comm.merge(&mut words)?;
    comm.agree(memory::collect(cast_slice::<_, u8>(&words)[..len].iter().copied(), purpose))
}
