//! Shards that are made on a GPU, or read from one by the host.
//!
//! Rows go up through a host buffer, a piece at a time. They come down by a gather kernel that
//! writes to pinned memory, so that scattered rows cost one round trip.

use std::ops::Range;
use std::sync::Arc;

use super::arguments::{GatherArguments, IdArguments, Segment, TableArguments, Tier};
use super::launch::{self, staged_rows};
use super::reach::{ensure_alive, reader_of};
use crate::cuda::array::DeviceArray;
use crate::cuda::ipc::IpcAllocation;
use crate::cuda::{Context, Gpu, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory, parallel};
use crate::table::Table;
use crate::table::codec::Codec;
use crate::table::format::GpuTarget;
use crate::table::shard::{Lender, Place, Shard};
use crate::table::shards::{Shards, row_bytes};

/// Rows that a lookup into host memory sorts by their shard at a time.
const ROWS_AT_ONCE: usize = 1 << 18;

/// Fills `out` with the numbered rows of a shard that is in `allocation`, counted from its first.
fn download(shard: &Shard, allocation: &IpcAllocation, rows: &[i64], out: &mut [u8]) -> Result<()> {
    let (gpu, address) =
        reader_of(allocation).map_err(|e| e.about("the rows are only on a GPU"))?;
    let context = gpu.enter()?;
    let stream = context.new_stream()?;
    let row_bytes = out.len() / rows.len();
    let (offset, stride) = shard.position();
    let segment = Segment::new(0, address + offset as u64, stride, Tier::Local);
    let misalignment = segment.base | stride as u64 | row_bytes as u64;
    let step = staged_rows(row_bytes);
    for (rows, out) in rows.chunks(step).zip(out.chunks_mut(step * row_bytes)) {
        interrupt::check()?;
        // One piece of pinned memory has the segment, the numbers and then the rows.
        let head = [bytemuck::bytes_of(&segment), bytemuck::cast_slice(rows)].concat();
        let start = head.len().next_multiple_of(16);
        let mut staging = context.staging(start + out.len(), stream.get())?;
        staging.bytes_mut()[..head.len()].copy_from_slice(&head);
        let table = TableArguments {
            rows: shard.rows() as u64,
            row_bytes: row_bytes as u64,
            segments: staging.address,
            segment_count: 1,
            ..TableArguments::default()
        };
        let ids = IdArguments::packed(staging.address + size_of::<Segment>() as u64, rows.len());
        let target = GpuTarget::bytes(staging.address + start as u64, row_bytes);
        let job = GatherArguments::new(table, ids, &target);
        launch::gather(&context, job, misalignment, stream.get())?;
        context.wait(stream.get())?;
        out.copy_from_slice(&staging.bytes_mut()[start..][..out.len()]);
    }
    Ok(())
}

/// A table's `rows`, which `gpu` finds from `address` on, `stride` bytes apart.
pub(crate) struct GpuShard {
    pub(crate) rows: Range<usize>,
    pub(crate) gpu: &'static Gpu,
    pub(crate) address: u64,
    pub(crate) stride: isize,
}

impl Table {
    /// The shards that are on GPUs, in order. It does not call CUDA if there are none.
    ///
    /// A selection has none, since its rows lie in no runs, and nor has a compressed table. The host
    /// reads those rows instead.
    pub(crate) fn gpu_shards(&self) -> Result<Vec<GpuShard>> {
        let mut found = Vec::new();
        if self.selection.is_some() || self.codec.is_some() {
            return Ok(found);
        }
        for (shard, first) in self.shards.current().iter() {
            let Some(allocation) = shard.gpu_allocation() else { continue };
            let (gpu, start) = reader_of(allocation)?;
            let (offset, stride) = shard.position();
            let rows = first..first + shard.rows();
            found.push(GpuShard { rows, gpu, address: start + offset as u64, stride });
        }
        Ok(found)
    }

    /// Fails if rows that are only on a GPU have gone with their exporter.
    pub(crate) fn ensure_alive(&self) -> Result<()> {
        self.shards.gpu_allocations().try_for_each(|allocation| ensure_alive(allocation))
    }
}

impl Shards {
    /// The GPU memory of each shard that has any.
    pub(super) fn gpu_allocations(&self) -> impl Iterator<Item = &Arc<IpcAllocation>> {
        self.list().iter().filter_map(Shard::gpu_allocation)
    }

    /// `copy_rows` for a list with shards on GPUs. The rows of each shard are read together.
    pub(in crate::table) fn download_rows(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let bytes = self.row_bytes();
        let outs = out.chunks_mut((ROWS_AT_ONCE * bytes).max(1));
        for (rows, out) in rows.chunks(ROWS_AT_ONCE).zip(outs) {
            interrupt::check()?;
            let shard_and_position = |(position, &row): (usize, &i64)| {
                assert!((row as usize) < self.len());
                (self.shard_of(row as usize), position)
            };
            let mut order =
                memory::collect(rows.iter().enumerate().map(shard_and_position), "a lookup")?;
            order.sort_unstable();
            for group in order.chunk_by(|one, next| one.0 == next.0) {
                let (shard, first) = self.shard(group[0].0);
                let local = group.iter().map(|&(_, position)| rows[position] - first as i64);
                let local = memory::collect(local, "a lookup")?;
                let mut packed = memory::zeroed(local.len() * bytes, "rows from a GPU")?;
                match shard.gpu_allocation() {
                    Some(allocation) => download(shard, allocation, &local, &mut packed)?,
                    None => shard.read_on_host(0, &local, &mut packed),
                }
                for (row, &(_, position)) in packed.chunks_exact(bytes).zip(group) {
                    out[position * bytes..][..bytes].copy_from_slice(row);
                }
            }
        }
        Ok(())
    }

    /// Reads a caller's CUDA array in place while `lender` lives, or copies it if a row is not
    /// contiguous. Waits for the array's GPU, since any stream may be writing it.
    pub(in crate::table) fn borrow_on_gpu(rows: &DeviceArray, lender: Lender) -> Result<Self> {
        let bytes = row_bytes(rows.dtype(), rows.shape())?;
        let span = rows.span();
        rows.gpu.enter()?.synchronize()?;
        let Some((first, stride)) = rows.contiguous_rows().filter(|_| !span.is_empty()) else {
            if !span.is_empty() {
                fallback!(
                    "a GPU array whose rows are not each contiguous cannot be borrowed, so it is \
                     copied by way of the host; make it contiguous first"
                );
            }
            let on_host = Self::copy_of(rows.download(Stream::LEGACY)?.array())?;
            return on_host.select_on_gpu(None, rows.gpu.ordinal, on_host.len(), &|row| row);
        };
        let allocation =
            IpcAllocation::borrow(rows.gpu, span.start, (span.end - span.start) as usize, lender);
        let place = Place::Gpu(Arc::new(allocation));
        let offset = (first - span.start) as usize;
        let shard = Shard::within(place, offset, rows.shape()[0], bytes, stride)?;
        Self::new(rows.dtype(), &rows.shape()[1..], vec![shard])
    }

    /// `count` rows on a GPU, of which row `i` is our row `pick(i)`, through any codec.
    pub(in crate::table) fn select_on_gpu(
        &self,
        codec: Option<&Codec>,
        ordinal: i32,
        count: usize,
        pick: &dyn Fn(usize) -> usize,
    ) -> Result<Self> {
        let context = Gpu::get(ordinal)?.enter()?;
        let dtype = codec.map_or(self.dtype(), Codec::dtype);
        let row_shape = codec.map_or(self.row_shape(), Codec::row_shape);
        if count * self.row_bytes() == 0 {
            return Self::from_shared(
                SharedMemory::new(0)?,
                dtype,
                &[&[count], row_shape].concat(),
            );
        }
        Self::new(dtype, row_shape, vec![self.upload(codec, &context, count, pick)?])
    }

    fn upload(
        &self,
        codec: Option<&Codec>,
        context: &Context,
        count: usize,
        pick: &dyn Fn(usize) -> usize,
    ) -> Result<Shard> {
        let bytes = codec.map_or(self.row_bytes(), Codec::row_bytes);
        let stream = context.new_stream()?;
        let (allocation, address) = IpcAllocation::new(context, count * bytes)?;
        let step = staged_rows(bytes);
        let mut buffer = memory::zeroed(step.min(count) * bytes, "rows for a GPU")?;
        for piece in parallel::ranges(count, step) {
            let picked = Vec::from_iter(piece.clone().map(|i| pick(i) as i64));
            let buffer = &mut buffer[..piece.len() * bytes];
            self.read(codec, &picked, buffer)?;
            context.write(address + (piece.start * bytes) as u64, buffer, stream.get())?;
        }
        Shard::packed(Place::Gpu(Arc::new(allocation)), 0, count, bytes)
    }

    /// These shards, with those on GPUs copied to shared memory.
    pub(in crate::table) fn on_host(&self) -> Result<Self> {
        let (copy, _) =
            self.current().copy_to_shared_memory(|shard| shard.gpu_allocation().is_some())?;
        Ok(copy)
    }

    /// These shards, with the borrowed ones on GPUs copied to allocations of our own, on the same GPUs.
    pub(in crate::table) fn with_own_allocations(&self) -> Result<Self> {
        fallback!(
            "a borrowed GPU array cannot be exported, so it is copied on its GPU; to hold it once, \
             put host rows on the GPU with `devices`"
        );
        let mut list = Vec::new();
        for (shard, first) in self.iter() {
            list.push(match (shard.gpu_allocation(), shard.lent_gpu_span()) {
                (Some(allocation), Some(lent)) => {
                    self.own_copy(shard, first, allocation, lent.start)?
                }
                _ => shard.clone(),
            });
        }
        self.with_list(list)
    }

    /// A copy of the shard whose first row is `first`, and whose `allocation` was lent at `address`.
    fn own_copy(
        &self,
        shard: &Shard,
        first: usize,
        allocation: &IpcAllocation,
        address: u64,
    ) -> Result<Shard> {
        let (gpu, _) = reader_of(allocation)?;
        let context = gpu.enter()?;
        let bytes = self.row_bytes();
        if shard.position() != (0, bytes as isize) {
            return self.upload(None, &context, shard.rows(), &|i| first + i);
        }
        let (copy, copy_address) = IpcAllocation::new(&context, shard.rows() * bytes)?;
        let stream = context.new_stream()?;
        context.copy(copy_address, address, copy.len, stream.get())?;
        context.wait(stream.get())?;
        Shard::packed(Place::Gpu(Arc::new(copy)), 0, shard.rows(), bytes)
    }
}
