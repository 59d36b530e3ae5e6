//! Moves rows to a GPU, and reads rows that are on one from the host.

use std::ops::Range;
use std::sync::Arc;

use super::gather::{self, STAGED_BYTES};
use super::layout::{Gather, Ids, Segment, Table, Tier};
use crate::cuda::array::DeviceArray;
use crate::cuda::block::Block;
use crate::cuda::{Context, Gpu, Stream};
use crate::error::{Result, ensure, error};
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory, parallel};
use crate::tensor::shard::{Lender, Place, Shard};
use crate::tensor::{Tensor, row_bytes};

/// Rows that a lookup into host memory sorts by their shard at a time.
const ROWS_AT_ONCE: usize = 1 << 18;

fn ensure_alive(block: &Block) -> Result<()> {
    ensure!(
        block.is_alive(),
        StaleHandle,
        "the tensor's GPU rows are gone: their exporter has ended, or freed them before the import"
    );
    Ok(())
}

/// A GPU that can read the block, by preference its own, and the block's address there.
pub(super) fn reader_of(block: &Block) -> Result<(&'static Gpu, u64)> {
    ensure_alive(block)?;
    let candidates = Gpu::find(block.uuid)?.map_or(0..Gpu::count()?, |home| home..home + 1);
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

impl Shard {
    /// Fills `out` with the numbered rows of this shard, which is on a GPU.
    fn fetch(&self, block: &Block, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let (gpu, address) = reader_of(block)?;
        let (context, bytes) = (gpu.enter()?, out.len() / rows.len());
        let (own, (offset, stride)) = (context.new_stream()?, self.position());
        let segment = Segment::new(0, address + offset as u64, stride, Tier::Local);
        let step = STAGED_BYTES.div_ceil(bytes.max(64));
        for (rows, out) in rows.chunks(step).zip(out.chunks_mut(step * bytes)) {
            interrupt::check()?;
            let head = [bytemuck::bytes_of(&segment), bytemuck::cast_slice(rows)].concat();
            let start = head.len().next_multiple_of(16);
            let mut staging = context.staging(start + out.len(), own.get())?;
            staging.bytes_mut()[..head.len()].copy_from_slice(&head);
            let (rows_here, row_bytes, segments) =
                (self.rows() as u64, bytes as u64, staging.address);
            let job = Gather {
                table: Table {
                    rows: rows_here,
                    row_bytes,
                    segments,
                    segment_count: 1,
                    ..Table::default()
                },
                ids: Ids::packed(segments + size_of::<Segment>() as u64, rows.len()),
                out: segments + start as u64,
                ..Gather::default()
            };
            gather::launch(&context, job, segment.base | stride as u64 | row_bytes, own.get())?;
            context.wait(own.get())?;
            out.copy_from_slice(&staging.bytes_mut()[start..][..out.len()]);
        }
        Ok(())
    }
}

/// A table's `rows`, which `gpu` finds from `address` on, `stride` bytes apart.
pub(crate) struct GpuShard {
    pub(crate) rows: Range<usize>,
    pub(crate) gpu: &'static Gpu,
    pub(crate) address: u64,
    pub(crate) stride: isize,
}

impl Tensor {
    /// The shards that are on GPUs, in order. It does not call CUDA if there are none.
    pub(crate) fn gpu_shards(&self) -> Result<Vec<GpuShard>> {
        let mut found = Vec::new();
        for (shard, &first) in self.current().shards.iter().zip(&self.starts) {
            let Place::Gpu(block) = shard.place() else { continue };
            let ((gpu, start), (offset, stride)) = (reader_of(block)?, shard.position());
            let (rows, address) = (first..first + shard.rows(), start + offset as u64);
            found.push(GpuShard { rows, gpu, address, stride });
        }
        Ok(found)
    }

    /// The GPU memory of each shard that has any.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Arc<Block>> {
        self.shards.iter().filter_map(|shard| match shard.place() {
            Place::Gpu(block) => Some(block),
            _ => None,
        })
    }

    pub(crate) fn ensure_alive(&self) -> Result<()> {
        self.blocks().try_for_each(|block| ensure_alive(block))
    }

    /// `copy_rows` for a table with shards on GPUs.
    pub(in crate::tensor) fn fetch_rows(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let bytes = self.row_bytes;
        for (rows, out) in
            rows.chunks(ROWS_AT_ONCE).zip(out.chunks_mut((ROWS_AT_ONCE * bytes).max(1)))
        {
            interrupt::check()?;
            let shard_and_position = |(position, &row): (usize, &i64)| {
                assert!((row as usize) < self.len());
                (self.shard_of(row as usize), position)
            };
            let mut order =
                memory::collect(rows.iter().enumerate().map(shard_and_position), "a lookup")?;
            order.sort_unstable();
            for group in order.chunk_by(|one, next| one.0 == next.0) {
                let shard = &self.shards[group[0].0];
                let first = self.starts[group[0].0] as i64;
                let local =
                    memory::collect(group.iter().map(|&(_, i)| rows[i] - first), "a lookup")?;
                let mut fetched = Vec::new();
                if let Place::Gpu(block) = shard.place() {
                    fetched = memory::zeroed(local.len() * bytes, "rows from a GPU")?;
                    shard.fetch(block, &local, &mut fetched)?;
                }
                for (i, &(_, position)) in group.iter().enumerate() {
                    let row = fetched.get(i * bytes..(i + 1) * bytes);
                    let row = row.unwrap_or_else(|| shard.row(local[i] as usize));
                    out[position * bytes..][..bytes].copy_from_slice(row);
                }
            }
        }
        Ok(())
    }

    /// Reads a caller's CUDA array in place while `lender` lives, or copies it if a row is not
    /// contiguous. Waits for the array's GPU, since any stream may be writing it.
    pub(crate) fn borrow_on_gpu(rows: &DeviceArray, lender: Lender) -> Result<Self> {
        let (bytes, span) = (row_bytes(rows.dtype(), rows.shape())?, rows.span());
        rows.gpu.enter()?.synchronize()?;
        let Some((first, stride)) = rows.contiguous_rows().filter(|_| !span.is_empty()) else {
            if !span.is_empty() {
                fallback!(
                    "a GPU array whose rows are not each contiguous cannot be borrowed, so it is \
                     copied by way of the host; make it contiguous first"
                );
            }
            let copy = rows.download(Stream::LEGACY)?;
            return Self::copy(copy.array())?.to_gpu(rows.gpu.ordinal);
        };
        let block = Block::borrow(rows.gpu, span.start, (span.end - span.start) as usize, lender);
        let (place, offset) = (Place::Gpu(Arc::new(block)), (first - span.start) as usize);
        let shard = Shard::within(place, offset, rows.shape()[0], bytes, stride)?;
        Self::from_shards(rows.dtype(), &rows.shape()[1..], vec![shard])
    }

    /// A copy on a GPU.
    pub(crate) fn to_gpu(&self, ordinal: i32) -> Result<Self> {
        self.select_on_gpu(ordinal, self.len(), |row| row)
    }

    /// A table on a GPU of `count` rows, of which row `i` is a copy of our row `pick(i)`.
    pub(crate) fn select_on_gpu(
        &self,
        ordinal: i32,
        count: usize,
        pick: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let context = Gpu::get(ordinal)?.enter()?;
        if count * self.row_bytes == 0 {
            return Self::from_shared(
                SharedMemory::new(0)?,
                self.dtype,
                &[&[count], self.row_shape()].concat(),
            );
        }
        let shard = self.upload(&context, 0..count, pick)?;
        Self::from_shards(self.dtype, self.row_shape(), vec![shard])
    }

    fn upload(
        &self,
        context: &Context,
        rows: Range<usize>,
        pick: impl Fn(usize) -> usize,
    ) -> Result<Shard> {
        let (bytes, stream) = (self.row_bytes, context.new_stream()?);
        let (block, address) = Block::new(context, rows.len() * bytes)?;
        let step = STAGED_BYTES.div_ceil(bytes.max(64));
        let mut buffer = memory::zeroed(step.min(rows.len()) * bytes, "rows for a GPU")?;
        for piece in parallel::ranges(rows.len(), step) {
            let picked = Vec::from_iter(piece.clone().map(|i| pick(rows.start + i) as i64));
            let buffer = &mut buffer[..piece.len() * bytes];
            self.copy_rows(&picked, buffer)?;
            context.write(address + (piece.start * bytes) as u64, buffer, stream.get())?;
        }
        Shard::within(Place::Gpu(Arc::new(block)), 0, rows.len(), bytes, bytes as isize)
    }

    /// This table with `replace(its rows, its block)` for each shard on a GPU, if that gives one.
    fn map_gpu_shards(
        &self,
        replace: impl Fn(Range<usize>, &Block) -> Result<Option<Shard>>,
    ) -> Result<Self> {
        let shards = self.shards.iter().zip(&self.starts).map(|(shard, &first)| {
            let Place::Gpu(block) = shard.place() else { return Ok(shard.clone()) };
            Ok(replace(first..first + shard.rows(), block)?.unwrap_or_else(|| shard.clone()))
        });
        Self::from_shards(self.dtype, self.row_shape(), shards.collect::<Result<_>>()?)
    }

    /// This table with its GPU shards copied to shared memory; itself if it has none.
    pub(crate) fn on_host(self: &Arc<Self>) -> Result<Arc<Self>> {
        if !self.has_gpu_shards {
            return Ok(self.clone());
        }
        let bytes = self.row_bytes;
        let copy = self.current().map_gpu_shards(|rows, _| {
            let (mut memory, step) =
                (SharedMemory::new(rows.len() * bytes)?, STAGED_BYTES.div_ceil(bytes.max(64)));
            for (first, out) in
                rows.clone().step_by(step).zip(memory.bytes_mut().chunks_mut(step * bytes))
            {
                self.copy_rows(&Vec::from_iter((first as i64..).take(out.len() / bytes)), out)?;
            }
            Shard::within(Place::Shared(Arc::new(memory)), 0, rows.len(), bytes, bytes as isize)
                .map(Some)
        });
        copy.map(Arc::new)
    }

    /// This table with its borrowed GPU shards copied to blocks of our own, on the same GPUs.
    pub(in crate::tensor) fn with_own_blocks(&self) -> Result<Self> {
        fallback!(
            "a borrowed GPU array cannot be exported, so it is copied on its GPU; to hold it once, \
             put host rows on the GPU with `devices`"
        );
        self.map_gpu_shards(|rows, block| {
            let Some(lent) = block.lent_span() else { return Ok(None) };
            let (context, bytes) = (reader_of(block)?.0.enter()?, self.row_bytes);
            if self.shards[self.shard_of(rows.start)].position() != (0, bytes as isize) {
                return self.upload(&context, rows, |row| row).map(Some);
            }
            let ((copy, address), stream) =
                (Block::new(&context, rows.len() * bytes)?, context.new_stream()?);
            context.copy(address, lent.start, copy.len, stream.get())?;
            context.wait(stream.get())?;
            Shard::within(Place::Gpu(Arc::new(copy)), 0, rows.len(), bytes, bytes as isize)
                .map(Some)
        })
    }
}
