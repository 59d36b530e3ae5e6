//! Fills a store's cache: copies of the hottest rows of its files, in shared memory.
//!
//! The page cache would hold whole pages, and drop them under a scan. This holds just the rows that
//! were asked for, for good, and once for all the processes that share the store. They are in the
//! order of the files, so that filling it reads each page once.

use super::placement::HostCache;
use super::shards::Shards;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory};

/// Rows that are read at a time.
const ROWS_AT_ONCE: usize = 1 << 16;

/// How many rows of the files fit `host_bytes`.
pub(super) fn capacity(shards: &Shards, host_bytes: usize) -> Result<usize> {
    let rows = host_bytes.checked_div(shards.row_bytes()).unwrap_or(0).min(shards.rows_in_files);
    ensure!(
        rows == 0 || shards.unconverted.is_none(),
        InvalidArgument,
        "host_bytes is given, but the file is big-endian or in Fortran order, so its other rows \
         cannot be read one by one; save it as a plain .npy file"
    );
    let limit = HostCache::ABSENT;
    ensure!(
        rows < limit as usize,
        InvalidArgument,
        "host_bytes is room for {rows} rows; the limit is {limit}"
    );
    Ok(rows)
}

/// The numbers of the rows that are in files, ascending.
pub(super) fn file_rows(shards: &Shards) -> impl Iterator<Item = usize> {
    let in_files = shards.iter().filter(|(shard, _)| shard.file().is_some());
    in_files.flat_map(|(shard, first)| first..first + shard.rows())
}

/// A cache of the first `count` of the `chosen` rows, which ascend.
pub(super) fn fill(
    shards: &Shards,
    count: usize,
    chosen: &mut dyn Iterator<Item = usize>,
) -> Result<HostCache> {
    let row_bytes = shards.row_bytes();
    let mut copies = SharedMemory::new(count * row_bytes).map_err(|e| e.about("host_bytes"))?;
    let mut slots = None;
    let mut next_slot = 0;
    for out in copies.bytes_mut().chunks_mut(ROWS_AT_ONCE * row_bytes) {
        let rows = chosen.take(out.len() / row_bytes).map(|row| row as i64);
        let rows = memory::collect(rows, "the rows to cache")?;
        shards.read(None, &rows, out)?;
        for row in rows.into_iter().map(|row| row as usize) {
            // While the rows are the table's first, each is its own slot.
            if slots.is_none() && row != next_slot {
                slots = Some(own_slots(shards.len(), next_slot)?);
            }
            if let Some(slots) = &mut slots {
                bytemuck::cast_slice_mut(slots.bytes_mut())[row] = next_slot as u32;
            }
            next_slot += 1;
        }
    }
    let shape = [&[count], shards.row_shape()].concat();
    Ok(HostCache {
        rows: Shards::from_shared(copies, shards.dtype(), &shape)?,
        slots: slots
            .map(|all| Shards::from_shared(all, DType::U32, &[shards.len()]))
            .transpose()?,
    })
}

/// A slot for each of `rows`: its own number for the first `cached`, and none for the others.
fn own_slots(rows: usize, cached: usize) -> Result<SharedMemory> {
    let mut memory = SharedMemory::new(rows * size_of::<u32>())?;
    let slots: &mut [u32] = bytemuck::cast_slice_mut(memory.bytes_mut());
    for (row, slot) in slots.iter_mut().enumerate() {
        interrupt::check_at(row)?;
        *slot = if row < cached { row as u32 } else { HostCache::ABSENT };
    }
    Ok(memory)
}
