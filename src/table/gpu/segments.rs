//! Works out where one GPU finds each run of a table's rows, which is called a segment.
//!
//! A shard on a GPU within reach is read there. One on the host is pinned, and read over PCIe. Any
//! other is staged. Whatever the addresses point into is kept alive by a [`Backing`].

use std::sync::Arc;

use super::arguments::{Segment, Tier};
use super::reach::reader_of;
use crate::cuda::ipc::IpcAllocation;
use crate::cuda::pinning::{self, PinnedChunks};
use crate::cuda::{Context, DeviceMemory, PinnedMemory};
use crate::error::{ErrorKind, Result};
use crate::table::placement::{HotRows, Placement};
use crate::table::shard::{Place, Shard};
use crate::table::shards::Shards;

/// All that the addresses in a view point into.
#[derive(Default)]
pub(super) struct Backing {
    pins: Vec<PinnedChunks>,
    /// Copies of the rows that cross from one pinned chunk into the next.
    straddling_rows: Vec<PinnedMemory>,
    allocations: Vec<Arc<IpcAllocation>>,
    uploads: Vec<DeviceMemory>,
    /// Whether any is in memory that the caller has pinned.
    pub(super) borrows_host_rows: bool,
}

impl Backing {
    pub(super) fn is_alive(&self) -> bool {
        self.allocations.iter().all(|allocation| allocation.is_alive())
    }

    /// The address of a copy of `bytes`, or 0 for none.
    pub(super) fn upload(&mut self, context: &Context, bytes: &[u8], purpose: &str) -> Result<u64> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let copy = context.upload(bytes, purpose)?;
        let address = copy.address;
        self.uploads.push(copy);
        Ok(address)
    }

    /// The segment of a shard that is on a GPU within reach.
    fn on_gpu(
        &mut self,
        context: &Context,
        shard: &Shard,
        first: usize,
    ) -> Result<Option<Segment>> {
        let Some(allocation) = shard.gpu_allocation() else { return Ok(None) };
        let Some(address) = allocation.address(context)? else { return Ok(None) };
        self.allocations.push(allocation.clone());
        let tier = if allocation.uuid == context.uuid { Tier::Local } else { Tier::Peer };
        let (offset, stride) = shard.position();
        Ok(Some(Segment::new(first, address + offset as u64, stride, tier)))
    }

    /// The parts of this GPU's own group, or else of the first that it can read any of.
    pub(super) fn hot_parts(&mut self, context: &Context, hot: &HotRows) -> Result<Vec<Segment>> {
        let mut groups = Vec::from_iter(&hot.groups);
        groups.sort_by_key(|parts| {
            !parts
                .iter()
                .flat_map(Shards::gpu_allocations)
                .any(|allocation| allocation.uuid == context.uuid)
        });
        for parts in groups {
            let mut found = Vec::new();
            for part in parts {
                let segment = match part.list().first() {
                    Some(shard) => self.on_gpu(context, shard, 0)?,
                    None => None,
                };
                found.push(segment.unwrap_or(Segment::staged(0)));
            }
            if found.iter().any(|part| part.base != 0) {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// The segments of all the rows, apart from any hot copies. `within_reach` has those, if this
    /// GPU can read them all.
    pub(super) fn segments(
        &mut self,
        context: &Context,
        shards: &Shards,
        placement: &Placement,
        within_reach: Option<&HotRows>,
    ) -> Result<Vec<Segment>> {
        let resident = placement.resident.as_deref().map_or(shards, Shards::current);
        let mut segments = Vec::new();
        let mut can_copy = true;
        for (position, (mut shard, first)) in shards.iter().enumerate() {
            // Without a host copy, the first device group's rows are shards, which others need not reach.
            let rows = first..first + shard.rows();
            if shard.gpu_allocation().is_some() && within_reach.is_some_and(|hot| hot.has_all(rows))
            {
                segments.push(Segment::unused(first));
                continue;
            }
            if let Some(segment) = self.on_gpu(context, &resident.list()[position], first)? {
                segments.push(segment);
                continue;
            }
            if let Some(segment) = pinned_by_caller(context, shard, first)? {
                self.borrows_host_rows = true;
                segments.push(segment);
                continue;
            }
            // Pinning a file would hold all of it in memory, and not just what `host_bytes` allows.
            if shard.file().is_some() && placement.cache.is_some() {
                segments.push(Segment::staged(first));
                continue;
            }
            if let Some(allocation) = shard.gpu_allocation() {
                // Its rows are staged, which takes some GPU that can read them.
                reader_of(allocation)?;
            }
            // Pinning the caller's memory would outlast its use by us in ways that we cannot see,
            // and would make their own copies fail where they cross a chunk's edge.
            if shard.is_borrowed() && can_copy {
                match shards.without_borrowed_host_rows() {
                    Ok(copy) => shard = &copy.list()[position],
                    Err(error) if error.kind == ErrorKind::Cancelled => return Err(error),
                    Err(_) => can_copy = false,
                }
            }
            match self.pin(context, shard, first)? {
                Some(pinned) => segments.extend(pinned),
                None => segments.push(Segment::staged(first)),
            }
        }
        Ok(segments)
    }

    /// The segments of a plain shard of ours, or `None` if it is none or cannot be pinned.
    fn pin(
        &mut self,
        context: &Context,
        shard: &Shard,
        first: usize,
    ) -> Result<Option<Vec<Segment>>> {
        let (owner, writable): (Arc<dyn Send + Sync>, _) = match shard.place() {
            _ if shard.needs_conversion() => return Ok(None),
            Place::Shared(memory) => (memory.clone(), true),
            Place::File(file) => (file.clone(), false),
            Place::Borrowed(_) | Place::Gpu(_) => return Ok(None),
        };
        let (offset, stride) = shard.position();
        let bytes = shard.row(0).len();
        let wanted = offset..offset + (shard.rows() - 1) * stride as usize + bytes;
        let Some(pins) =
            PinnedChunks::new(context, owner, shard.place().bytes(), wanted, writable)?
        else {
            return Ok(None);
        };
        let mut segments = Vec::new();
        let mut straddling = Vec::new();
        let mut row = 0;
        while row < shard.rows() {
            let (address, left) = pins.locate(shard.row(row).as_ptr());
            if left < bytes {
                straddling.push((segments.len(), row));
            }
            segments.push(Segment::new(first + row, address, stride, Tier::Pinned));
            let more_in_chunk = left.saturating_sub(bytes).checked_div(stride as usize);
            row += 1 + more_in_chunk.unwrap_or(shard.rows());
        }
        // Neighbouring chunks need not be neighbours on the GPU.
        if !straddling.is_empty() {
            let Ok(mut copies) = context.allocate_pinned(straddling.len() * bytes, "rows") else {
                return Ok(None);
            };
            for (i, &(segment, row)) in straddling.iter().enumerate() {
                copies.bytes_mut()[i * bytes..][..bytes].copy_from_slice(shard.row(row));
                segments[segment].base = copies.address + (i * bytes) as u64;
            }
            self.straddling_rows.push(copies);
        }
        self.pins.push(pins);
        Ok(Some(segments))
    }
}

fn pinned_by_caller(context: &Context, shard: &Shard, first: usize) -> Result<Option<Segment>> {
    if !shard.is_borrowed() {
        return Ok(None);
    }
    let span = shard.span();
    let offset = shard.row(0).as_ptr() as u64 - span.start as u64;
    let start = pinning::pinned_by_caller(context, span)?;
    Ok(start.map(|start| Segment::new(first, start + offset, shard.position().1, Tier::Pinned)))
}
