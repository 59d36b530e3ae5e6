//! One GPU's map of a table: for each run of rows, the address at which its kernels find them.

use std::sync::{Arc, Mutex};

use super::faults::{BadId, Faults};
use super::in_flight::InFlight;
use super::layout::{self, Segment, Table, Tier};
use super::{Hot, Reader};
use crate::cuda::block::{self, Block};
use crate::cuda::pins::{self, Pins};
use crate::cuda::{Context, DeviceMemory, Gpu, PinnedMemory};
use crate::error::{Kind, Result};
use crate::host::log::fallback;
use crate::tensor::shard::{Place, Shard};

/// All that the addresses in a view point into.
#[derive(Default)]
struct Backing {
    pins: Vec<Pins>,
    /// Copies of the rows that cross from one pinned chunk into the next.
    seams: Vec<PinnedMemory>,
    blocks: Vec<Arc<Block>>,
    tables: Vec<DeviceMemory>,
    /// Whether any is in memory that the caller has pinned.
    borrows_host_rows: bool,
}

pub(super) struct View {
    pub(super) gpu: &'static Gpu,
    pub(super) table: Table,
    /// Has a bit set wherever any row's address, or the row size, has one.
    pub(super) misalignment: u64,
    pub(super) faults: Faults,
    pub(super) in_flight: InFlight,
    /// Scratch memory that captured graphs use.
    pub(super) captured: Mutex<Vec<DeviceMemory>>,
    segments: Vec<Segment>,
    hot_parts: Vec<Segment>,
    tier_bytes: [usize; layout::TIERS],
    borrows_gpu_rows: bool,
    backing: Backing,
}

impl View {
    pub(super) fn new(context: &Context, reader: &Reader) -> Result<Self> {
        let kernels = layout::gather_kernels().into_iter().chain(layout::decode_kernels());
        for kernel in kernels.chain(layout::order_kernels()) {
            context.load(kernel)?;
        }
        let (rows, row_bytes) = (reader.rows.len(), reader.rows.row_bytes());
        let mut backing = Backing::default();
        let hot_parts = reader.hot.map_or(Ok(vec![]), |hot| backing.hot_parts(context, hot))?;
        let hot = reader.hot.filter(|_| !hot_parts.is_empty());
        let all_hot =
            hot.is_some_and(|hot| hot.rows == rows) && hot_parts.iter().all(|part| part.base != 0);
        let segments = match all_hot || row_bytes == 0 {
            // No byte is ever read through this one.
            true => vec![Segment::new(0, 0, 0, Tier::Local)],
            false => backing.segments(context, reader)?,
        };

        let (map_kind, map) = reader.lookup.for_kernel();
        let ranks = hot.and_then(|hot| hot.ranks.as_ref()?.bytes()).unwrap_or_default();
        let table = Table {
            rows: rows as u64,
            row_bytes: row_bytes as u64,
            segments: backing.upload(
                context,
                bytemuck::cast_slice(&segments),
                "a table's layout",
            )?,
            segment_count: segments.len() as u64,
            map_kind: map_kind as u64,
            map: backing.upload(context, map, "the id map")?,
            map_length: (map.len() / map_kind.entry_bytes()) as u64,
            hot_rows: hot.map_or(0, |hot| hot.rows as u64),
            hot_ranks: backing.upload(context, ranks, "the ranks of rows")?,
            hot_parts: backing.upload(
                context,
                bytemuck::cast_slice(&hot_parts),
                "a table's layout",
            )?,
            hot_part_count: hot_parts.len() as u64,
        };
        let misalignment = segments
            .iter()
            .chain(&hot_parts)
            .fold(row_bytes as u64, |bits, segment| bits | segment.base | segment.stride as u64);
        let ends = segments.iter().skip(1).map(|next| next.first).chain([rows as u64]);
        let tier_bytes = [Tier::Local, Tier::Peer, Tier::Pinned, Tier::Staged].map(|tier| {
            let own = segments.iter().zip(ends.clone()).filter(|(segment, _)| segment.is(tier));
            own.map(|(segment, end)| (end - segment.first) as usize * row_bytes).sum()
        });
        let staged = tier_bytes[Tier::Staged as usize];
        if staged > 0 {
            fallback!(
                "GPU {} cannot read {staged} bytes of rows in place, since they could not be pinned \
                 or are on a GPU that is no peer, so the host copies them for each gather",
                context.ordinal
            );
        }
        if reader.hot.is_some()
            && (hot_parts.is_empty() || hot_parts.iter().any(|part| part.base == 0))
        {
            fallback!(
                "GPU {} cannot reach all of a store's rows on other GPUs, so it reads those from \
                 the host; give it a device group of its own",
                context.ordinal
            );
        }
        let (gpu, faults, captured) = (context.gpu, Faults::new(context)?, Mutex::default());
        Ok(Self {
            gpu,
            table,
            misalignment,
            faults,
            in_flight: InFlight::default(),
            captured,
            segments,
            hot_parts,
            tier_bytes,
            borrows_gpu_rows: reader.resident.unwrap_or(reader.rows).borrows_gpu_rows,
            backing,
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        self.backing.blocks.iter().all(|block| block.is_alive())
    }

    /// Whether it reads the caller's memory, which the table no longer does.
    pub(super) fn is_outdated(&self, reader: &Reader) -> bool {
        (self.backing.borrows_host_rows && !reader.rows.borrows_host_rows)
            || (self.borrows_gpu_rows && !reader.resident.unwrap_or(reader.rows).borrows_gpu_rows)
    }

    /// Bytes of the table whose own place, apart from any hot copy, is in that tier.
    pub(super) fn bytes(&self, tier: Tier) -> usize {
        self.tier_bytes[tier as usize]
    }

    /// Whether the kernel will look for this row in the staging buffer. See `locate` there.
    pub(super) fn is_staged(&self, row: usize, hot: Option<&Hot>) -> bool {
        let ranks = hot.and_then(|hot| hot.ranks.as_ref());
        let rank =
            ranks.map_or(row, |ranks| bytemuck::pod_read_unaligned::<u32>(ranks.row(row)) as usize);
        if rank < self.table.hot_rows as usize
            && self.hot_parts[rank % self.hot_parts.len()].base != 0
        {
            return false;
        }
        self.segments[self.segments.partition_point(|segment| segment.first <= row as u64) - 1]
            .is(Tier::Staged)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // Gathers may still be queued on any stream. Better a leak than a fault.
        if self.gpu.enter().and_then(|context| self.in_flight.wait(&context)).is_err() {
            std::mem::forget(std::mem::take(&mut self.backing));
        } else if let Some(BadId { id, .. }) = self.faults.take_any() {
            fallback!(
                "a gather on GPU {} gave zeros for the bad id {id}, and its table was freed before \
                 a call could report that; call check after the last gather",
                self.gpu.ordinal
            );
        }
        block::reclaim();
    }
}

impl Backing {
    /// The address of a copy of `bytes`, or 0 for none.
    fn upload(&mut self, context: &Context, bytes: &[u8], purpose: &str) -> Result<u64> {
        if bytes.is_empty() {
            return Ok(0);
        }
        self.tables.push(context.upload(bytes, purpose)?);
        Ok(self.tables[self.tables.len() - 1].address)
    }

    /// The segment of a shard that is on a GPU within reach.
    fn on_gpu(
        &mut self,
        context: &Context,
        shard: &Shard,
        first: usize,
    ) -> Result<Option<Segment>> {
        let Place::Gpu(block) = shard.place() else { return Ok(None) };
        let Some(address) = block.address(context)? else { return Ok(None) };
        self.blocks.push(block.clone());
        let tier = if block.uuid == context.uuid { Tier::Local } else { Tier::Peer };
        let (offset, stride) = shard.position();
        Ok(Some(Segment::new(first, address + offset as u64, stride, tier)))
    }

    /// The parts of this GPU's own group, or else of the first that it can read any of.
    fn hot_parts(&mut self, context: &Context, hot: &Hot) -> Result<Vec<Segment>> {
        let mut groups = Vec::from_iter(&hot.groups);
        groups.sort_by_key(|parts| {
            !parts.iter().flat_map(|part| part.blocks()).any(|block| block.uuid == context.uuid)
        });
        for parts in groups {
            let mut found = Vec::new();
            for part in parts {
                let segment = part.shards.first().map(|shard| self.on_gpu(context, shard, 0));
                found.push(segment.transpose()?.flatten().unwrap_or(Segment::new(
                    0,
                    0,
                    0,
                    Tier::Staged,
                )));
            }
            if found.iter().any(|part| part.base != 0) {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    fn segments(&mut self, context: &Context, reader: &Reader) -> Result<Vec<Segment>> {
        let (rows, mut segments) = (reader.rows, Vec::new());
        let mut refused = false;
        for (i, (shard, &first)) in rows.shards.iter().zip(&rows.starts).enumerate() {
            let resident = reader.resident.map_or(shard, |resident| &resident.shards[i]);
            let staged = Segment::new(first, 0, 0, Tier::Staged);
            if let Some(segment) = self.on_gpu(context, resident, first)? {
                segments.push(segment);
            } else if let Place::Gpu(block) = shard.place() {
                super::transfer::reader_of(block)?;
                segments.push(staged);
            } else if let Some(segment) = pinned_by_caller(context, shard, first)? {
                self.borrows_host_rows = true;
                segments.push(segment);
            } else {
                // Pinning the caller's memory would outlast its use by us in ways that we cannot
                // see, and would make their own copies fail where they cross a chunk's edge.
                let own = match (shard.is_borrowed() && !refused).then(|| rows.host_shareable()) {
                    Some(Err(error)) if error.kind != Kind::Cancelled => None,
                    Some(copy) => Some(&copy?.shards[i]),
                    None => Some(shard),
                };
                refused |= own.is_none();
                let pinned = own.map(|shard| self.pin(context, shard, first)).transpose()?;
                segments.extend(pinned.flatten().unwrap_or(vec![staged]));
            }
        }
        Ok(segments)
    }

    /// The segments of a shard of ours on the host, or `None` if it cannot be pinned.
    fn pin(
        &mut self,
        context: &Context,
        shard: &Shard,
        first: usize,
    ) -> Result<Option<Vec<Segment>>> {
        let (owner, writable): (Arc<dyn Send + Sync>, _) = match shard.place() {
            Place::Shared(memory) => (memory.clone(), true),
            Place::File(file) => (file.clone(), false),
            Place::Borrowed(_) | Place::Gpu(_) => return Ok(None),
        };
        let ((offset, stride), bytes) = (shard.position(), shard.row(0).len());
        let wanted = offset..offset + (shard.rows() - 1) * stride as usize + bytes;
        let Some(pins) = Pins::new(context, owner, shard.place().bytes(), wanted, writable)? else {
            return Ok(None);
        };
        let (mut segments, mut seams, mut row) = (Vec::new(), Vec::new(), 0);
        while row < shard.rows() {
            let (address, left) = pins.locate(shard.row(row).as_ptr());
            if left < bytes {
                seams.push((segments.len(), row));
            }
            segments.push(Segment::new(first + row, address, stride, Tier::Pinned));
            row +=
                left.saturating_sub(bytes).checked_div(stride as usize).unwrap_or(shard.rows()) + 1;
        }
        // Neighbouring chunks need not be neighbours on the GPU.
        if !seams.is_empty() {
            let Ok(mut copies) = context.allocate_pinned(seams.len() * bytes, "rows") else {
                return Ok(None);
            };
            for (i, &(segment, row)) in seams.iter().enumerate() {
                copies.bytes_mut()[i * bytes..][..bytes].copy_from_slice(shard.row(row));
                segments[segment].base = copies.address + (i * bytes) as u64;
            }
            self.seams.push(copies);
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
    let start = pins::pinned_by_caller(context, span)?;
    Ok(start.map(|start| Segment::new(first, start + offset, shard.position().1, Tier::Pinned)))
}
