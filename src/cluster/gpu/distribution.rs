//! Which GPU works on which rows, and how they reach it.
//!
//! A GPU reads the rows that it holds where they are. Its other rows are copied to it once, for as
//! far as there is room. The rest stream through it in every pass. Both go a block at a time
//! through pinned memory, into which the table decodes them if need be.

use std::ops::Range;

use bytemuck::Pod;

use super::arguments::{self, RowsArgs};
use super::group::GpuGroup;
use super::workspace::STREAMS;
use crate::cluster::rows::RankRows;
use crate::cuda::{Context, DeviceMemory, Gpu, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::{self, interrupt, memory, parallel};
use crate::table::Form;

/// The most bytes of rows in a block that streams.
const BLOCK_BYTES: usize = 16 << 20;
/// The most rows in such a block, whose numbers take more room than very narrow rows do.
const BLOCK_ROWS: usize = 1 << 20;
/// A row's weight, label and distance, and what seeding adds to those.
const BYTES_PER_ROW: usize = 20;

/// Where a kernel finds the rows of a run.
enum RunLocation {
    /// Row `i` is at `base + i * stride`.
    Strided {
        base: u64,
        stride: isize,
    },
    /// Row `i` is at `base + picks[i] * stride`.
    Indexed {
        base: u64,
        stride: isize,
        picks: DeviceMemory,
    },
    Streamed,
}

/// Consecutive rows that reach the GPU in one way. There is at least one.
struct RowRun {
    rows: Range<usize>,
    /// How many of the share's rows come before it.
    offset: usize,
    location: RunLocation,
}

/// The rows of one GPU. An array there with a value for each has them in the order of the runs.
pub(super) struct GpuShare {
    pub(super) gpu: &'static Gpu,
    pub(super) len: usize,
    runs: Vec<RowRun>,
    weights: Option<DeviceMemory>,
    /// What some runs point into.
    copies: Vec<DeviceMemory>,
    /// The rows of a block that streams.
    block: usize,
}

/// The shares of all GPUs.
pub(in crate::cluster) struct RowDistribution {
    /// One for each GPU, even if it has no rows.
    pub(super) shares: Vec<GpuShare>,
}

/// Rows that are ready for the kernels that are queued on `stream`.
pub(super) struct RowChunk {
    pub(super) rows: RowsArgs,
    pub(super) stream: Stream,
    /// Under [`STREAMS`]. The chunks of one stream never run at the same time.
    pub(super) stream_index: usize,
    /// Which share it is part of.
    pub(super) share: usize,
    /// The number of its first row, in the share and among all.
    offset: usize,
    pub(super) first: usize,
}

impl RowChunk {
    /// The address of its part of an `array` with four bytes for each row of the share.
    pub(super) fn part(&self, array: u64) -> u64 {
        array + 4 * self.offset as u64
    }
}

impl RowDistribution {
    /// Without `keep_copies`, it is for one pass, and no rows are copied ahead.
    pub(in crate::cluster) fn new(
        rows: &RankRows,
        gpus: &[&'static Gpu],
        keep_copies: bool,
    ) -> Result<Self> {
        let mut shares = Vec::from_iter(gpus.iter().map(|&gpu| GpuShare::new(gpu)));
        let mut foreign = vec![Vec::new(); shares.len()];
        let quota = rows.len.div_ceil(shares.len());
        let others = keep_own_rows(rows, &mut shares, quota)?;
        let mut loads = Vec::from_iter(shares.iter().map(|share| share.len));
        for mut range in others {
            while !range.is_empty() {
                let least_loaded =
                    (0..loads.len()).min_by_key(|&i| loads[i]).expect("there is a GPU");
                let taken = range.len().min(quota - loads[least_loaded]);
                foreign[least_loaded].push(range.start..range.start + taken);
                loads[least_loaded] += taken;
                range.start += taken;
            }
        }
        for (share, foreign) in shares.iter_mut().zip(foreign) {
            share.add_foreign_rows(rows, foreign, keep_copies)?;
        }
        Ok(Self { shares })
    }

    /// Whether some rows have to be sent again in every pass.
    pub(super) fn streams_rows(&self) -> bool {
        self.shares.iter().any(GpuShare::streams_rows)
    }

    /// Each run as one chunk on its GPU's main stream, in the order of the rows. Kernels cannot
    /// read the values of a run that streams, but can read its weights.
    pub(super) fn runs<A>(&self, rows: &RankRows, group: &GpuGroup<A>) -> Vec<RowChunk> {
        let mut chunks = Vec::new();
        for (number, share) in self.shares.iter().enumerate() {
            let whole = |run: &RowRun| self.chunk(rows, group, number, run, 0..run.rows.len());
            chunks.extend(share.runs.iter().map(whole));
        }
        chunks.sort_by_key(|chunk| chunk.first);
        chunks
    }

    /// The number of chunks that [`Self::runs`] gives.
    pub(super) fn run_count(&self) -> usize {
        self.shares.iter().map(|share| share.runs.len()).sum()
    }

    /// Has `queue` queue work on every row, in chunks of at most `most`. Later work on a GPU's main
    /// stream comes after all of it. The host waits only for room for rows that stream. A failure
    /// calls off what has been queued.
    pub(super) fn for_each_chunk<A>(
        &self,
        rows: &RankRows,
        most: usize,
        group: &GpuGroup<A>,
        queue: &mut dyn FnMut(&Context, &RowChunk) -> Result<()>,
    ) -> Result<()> {
        self.queue_chunks(rows, most, group, queue).inspect_err(|_| group.call_off())
    }

    fn queue_chunks<A>(
        &self,
        rows: &RankRows,
        most: usize,
        group: &GpuGroup<A>,
        queue: &mut dyn FnMut(&Context, &RowChunk) -> Result<()>,
    ) -> Result<()> {
        rows.table.ensure_alive()?;
        let streaming = self.shares.iter().zip(&group.members);
        let streaming = streaming.filter(|(share, _)| share.streams_rows());
        streaming.clone().try_for_each(|(_, (workspace, _))| workspace.fork())?;
        let mut remaining =
            Vec::from_iter(self.shares.iter().map(|share| share.chunks(most).enumerate()));
        // The GPUs take turns, so that all have work queued.
        let mut unfinished = true;
        while std::mem::take(&mut unfinished) {
            for (number, chunks) in remaining.iter_mut().enumerate() {
                let Some((turn, (run, part))) = chunks.next() else { continue };
                unfinished = true;
                interrupt::check()?;
                let workspace = &group.members[number].0;
                let context = workspace.enter()?;
                let mut chunk = self.chunk(rows, group, number, run, part.clone());
                let block;
                if matches!(run.location, RunLocation::Streamed) {
                    chunk.stream_index = turn % STREAMS;
                    chunk.stream = workspace.streams[chunk.stream_index].get();
                    group.wait_for(workspace, chunk.stream)?;
                    block = context.scratch(part.len() * sent_row_bytes(rows), chunk.stream)?;
                    chunk.rows.base = block.address;
                    let own = chunk.first..chunk.first + part.len();
                    send(&context, rows, own, block.address, chunk.stream)?;
                }
                queue(&context, &chunk)?;
            }
        }
        streaming.clone().try_for_each(|(_, (workspace, _))| workspace.join())
    }

    /// Brings to the host an `array` in which each GPU has four bytes for each of its rows.
    pub(super) fn download<A, T: Pod>(
        &self,
        group: &GpuGroup<A>,
        array: impl Fn(&A) -> u64,
        out: &mut [T],
    ) -> Result<()> {
        for (share, (workspace, arrays)) in self.shares.iter().zip(&group.members) {
            for run in &share.runs {
                workspace
                    .read(array(arrays) + 4 * run.offset as u64, &mut out[run.rows.clone()])?;
            }
        }
        Ok(())
    }

    /// A part of a run of the share with this number, on the main stream.
    fn chunk<A>(
        &self,
        rows: &RankRows,
        group: &GpuGroup<A>,
        share: usize,
        run: &RowRun,
        part: Range<usize>,
    ) -> RowChunk {
        let (base, stride, picks) = match &run.location {
            &RunLocation::Strided { base, stride } => {
                (advance(base, part.start, stride), stride, 0)
            }
            RunLocation::Indexed { base, stride, picks } => {
                (*base, *stride, picks.address + 8 * part.start as u64)
            }
            RunLocation::Streamed => (0, sent_row_bytes(rows) as isize, 0),
        };
        let offset = run.offset + part.start;
        let weights = self.shares[share].weights.as_ref();
        let rows = RowsArgs {
            base,
            stride: stride as i64,
            picks,
            weights: weights.map_or(0, |all| all.address + 4 * offset as u64),
            count: part.len() as u64,
            dim: rows.dim as u64,
            type_code: arguments::kernel_type(rows.table.dtype()).1,
        };
        let stream = group.members[share].0.stream();
        let first = run.rows.start + part.start;
        RowChunk { rows, stream, stream_index: 0, share, offset, first }
    }
}

/// The rows that a GPU compares with `k` centroids in some tens of milliseconds, after which it can
/// be stopped.
pub(super) fn chunk_rows(rows: &RankRows, k: usize) -> usize {
    (1usize << 39).div_ceil(k.max(arguments::TILE).saturating_mul(rows.dim))
}

/// Whether the kernels read the rows' own type.
fn is_readable(rows: &RankRows) -> bool {
    arguments::kernel_type(rows.table.dtype()).0 == rows.table.dtype()
}

/// The bytes of a row that [`send`] has copied.
fn sent_row_bytes(rows: &RankRows) -> usize {
    rows.dim * arguments::kernel_type(rows.table.dtype()).0.size()
}

/// Queues a copy of these rows to the current GPU: in their own type, if the kernels read that.
fn send(
    context: &Context,
    rows: &RankRows,
    range: Range<usize>,
    to: u64,
    stream: Stream,
) -> Result<()> {
    let len = range.len() * sent_row_bytes(rows);
    if !is_readable(rows) {
        let mut values: Vec<f32> = memory::zeroed(range.len() * rows.dim, "a block of rows")?;
        rows.copy_range(range, &mut values)?;
        return context.send(to, len, stream, |out| {
            out.copy_from_slice(bytemuck::cast_slice(&values));
            Ok(())
        });
    }
    let numbers = memory::collect(range.map(|i| rows.table_row(i) as i64), "a block of rows")?;
    context.send(to, len, stream, |out| rows.table.read(&numbers, Form::Decoded, out))
}

fn advance(address: u64, rows: usize, stride: isize) -> u64 {
    address.wrapping_add((rows as u64).wrapping_mul(stride as u64))
}

/// Gives each GPU the rows that it holds, and returns the rest. If one of the GPUs holds none, the
/// others keep only their `quota`.
fn keep_own_rows(
    rows: &RankRows,
    shares: &mut [GpuShare],
    quota: usize,
) -> Result<Vec<Range<usize>>> {
    let shards = rows.table.gpu_shards()?;
    let size = rows.table.dtype().size() as u64;
    let holds =
        |share: &GpuShare| shards.iter().any(|shard| shard.gpu.ordinal == share.gpu.ordinal);
    let quota = if shares.iter().all(holds) { rows.len } else { quota };
    let mut others = Vec::new();
    let mut next = 0;
    for shard in &shards {
        let stride = shard.stride;
        let aligned = (shard.address | stride as u64).is_multiple_of(size);
        let home = shares.iter_mut().find(|share| share.gpu.ordinal == shard.gpu.ordinal);
        let Some(share) = home else { continue };
        if !(aligned && is_readable(rows)) {
            fallback!(
                "clustering cannot read {}{} rows in place on a GPU, so it copies them by way of \
                 the host",
                if aligned { "" } else { "misaligned " },
                rows.table.dtype()
            );
            continue;
        }
        let start = rows.count_before(shard.rows.start);
        let end = rows.count_before(shard.rows.end);
        let kept = start..end.min(start + quota - share.len);
        let location = match &rows.sample {
            None => RunLocation::Strided { base: shard.address, stride },
            Some(sample) => RunLocation::Indexed {
                base: advance(shard.address, shard.rows.start, -stride),
                stride,
                picks: (share.gpu.enter()?)
                    .upload(bytemuck::cast_slice(&sample[kept.clone()]), "the sample")?,
            },
        };
        others.push(next..start);
        next = kept.end;
        share.push(kept, location);
    }
    others.push(next..rows.len);
    Ok(others)
}

impl GpuShare {
    fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, len: 0, runs: Vec::new(), weights: None, copies: Vec::new(), block: 1 }
    }

    fn push(&mut self, rows: Range<usize>, location: RunLocation) {
        if rows.is_empty() {
            return;
        }
        let offset = self.len;
        self.len += rows.len();
        self.runs.push(RowRun { rows, offset, location });
    }

    /// Adds the `foreign` rows, which are not on this GPU, and then fetches the weights of all.
    fn add_foreign_rows(
        &mut self,
        rows: &RankRows,
        foreign: Vec<Range<usize>>,
        keep_copies: bool,
    ) -> Result<()> {
        let context = self.gpu.enter()?;
        let row_bytes = sent_row_bytes(rows);
        let count: usize = foreign.iter().map(Range::len).sum();
        // A quarter is left for what grows with the centroids, and for the program around us.
        let free = context.free_memory()?.saturating_sub((self.len + count) * BYTES_PER_ROW);
        let limit = host::setting("ROWFEED_CLUSTER_GPU_BYTES")?.unwrap_or(usize::MAX);
        let budget = limit.min(free / 4 * 3);
        // Blocks come from a pool whose sizes are powers of two.
        self.block =
            ((1 << (budget / 4).clamp(1, BLOCK_BYTES).ilog2()) / row_bytes).clamp(1, BLOCK_ROWS);
        let mut capacity = match budget / row_bytes {
            _ if !keep_copies => 0,
            capacity if capacity >= count => capacity,
            capacity => {
                fallback!(
                    "GPU {} has room for {capacity} of the {count} rows that it clusters, so the \
                     others are sent again in every pass",
                    self.gpu.ordinal
                );
                capacity.saturating_sub(STREAMS * self.block)
            }
        };
        for range in foreign {
            let kept = range.len().min(capacity);
            if kept > 0 {
                let copy = self.copy_in(&context, rows, range.start..range.start + kept)?;
                let base = copy.address;
                let stride = row_bytes as isize;
                self.push(range.start..range.start + kept, RunLocation::Strided { base, stride });
                self.copies.push(copy);
                capacity -= kept;
            }
            self.push(range.start + kept..range.end, RunLocation::Streamed);
        }
        if rows.weights.is_some() {
            let mut weights: Vec<f32> = memory::zeroed(self.len, "weights")?;
            for (weight, i) in weights.iter_mut().zip(self.rows()) {
                interrupt::check_at(i)?;
                *weight = rows.weight(i);
            }
            self.weights = Some(context.upload(bytemuck::cast_slice(&weights), "weights")?);
        }
        Ok(())
    }

    fn copy_in(
        &self,
        context: &Context,
        rows: &RankRows,
        range: Range<usize>,
    ) -> Result<DeviceMemory> {
        let row_bytes = sent_row_bytes(rows);
        let copy = context.allocate(range.len() * row_bytes, "a copy of the rows")?;
        let streams: [_; STREAMS] = [context.new_stream()?, context.new_stream()?];
        for (part, stream) in parallel::ranges(range.len(), self.block).zip(streams.iter().cycle())
        {
            interrupt::check()?;
            context.wait(stream.get())?;
            let to = copy.address + (part.start * row_bytes) as u64;
            let block = range.start + part.start..range.start + part.end;
            send(context, rows, block, to, stream.get())?;
        }
        streams.iter().try_for_each(|stream| context.wait(stream.get()))?;
        Ok(copy)
    }

    fn streams_rows(&self) -> bool {
        self.runs.iter().any(|run| matches!(run.location, RunLocation::Streamed))
    }

    /// The numbers of its rows, in its own order.
    fn rows(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| run.rows.clone())
    }

    fn chunks(&self, most: usize) -> impl Iterator<Item = (&RowRun, Range<usize>)> {
        self.runs.iter().flat_map(move |run| {
            let streamed = matches!(run.location, RunLocation::Streamed);
            let most = if streamed { most.min(self.block) } else { most };
            parallel::ranges(run.rows.len(), most).map(move |part| (run, part))
        })
    }
}
