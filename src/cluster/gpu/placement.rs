//! Which GPU works on which rows, and how they reach it.
//!
//! A GPU reads the rows that it holds where they are. Its other rows are copied to it once, as
//! stored, for as far as there is room. The rest stream through it in every pass.

use std::ops::Range;

use super::layout;
use crate::cluster::rows::Rows;
use crate::cuda::{Context, DeviceMemory, Gpu, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::{self, interrupt, memory, parallel};
use crate::table::Form;

/// The most bytes of rows in a block that streams.
const BLOCK_BYTES: usize = 16 << 20;
/// The most rows in such a block, whose numbers take more room than very narrow rows do.
const BLOCK_ROWS: usize = 1 << 20;
/// A row's weight, label and distance, and another label and distance while seeding.
const BYTES_PER_ROW: usize = 20;
/// The streams on each GPU. One's block is on its way while the other's is worked on.
pub(super) const TRACKS: usize = 2;

/// Where a kernel finds the rows of a run.
enum Source {
    /// Row `i` is at `base + i * stride`.
    Even {
        base: u64,
        stride: isize,
    },
    /// Row `i` is at `base + picks[i] * stride`.
    Picked {
        base: u64,
        stride: isize,
        picks: DeviceMemory,
    },
    Streamed,
}

struct Run {
    rows: Range<usize>,
    /// How many of the share's rows come before it.
    offset: usize,
    source: Source,
}

/// The rows of one GPU. An array there with a value for each has them in the order of the runs.
pub(super) struct Share {
    pub(super) gpu: &'static Gpu,
    pub(super) len: usize,
    runs: Vec<Run>,
    weights: Option<DeviceMemory>,
    /// What some runs point into.
    copies: Vec<DeviceMemory>,
    /// The rows of a block that streams.
    block: usize,
}

pub(crate) struct Placement {
    /// None is empty.
    pub(super) shares: Vec<Share>,
}

/// Rows that are ready for the kernels that are queued on `stream`.
pub(super) struct Piece {
    pub(super) rows: layout::Rows,
    pub(super) stream: Stream,
    /// Under [`TRACKS`]. The pieces of a track never run at the same time.
    pub(super) track: usize,
    /// Which share it is part of.
    pub(super) share: usize,
    /// The number of its first row, in the share and among all.
    offset: usize,
    pub(super) first: usize,
}

impl Piece {
    /// The address of its part of an `array` with four bytes for each row of the share.
    pub(super) fn part(&self, array: u64) -> u64 {
        array + 4 * self.offset as u64
    }
}

impl Placement {
    /// Without `lasting`, it is for one pass, and no rows are copied ahead.
    pub(in crate::cluster) fn new(rows: &Rows, lasting: bool) -> Result<Self> {
        let mut shares = Vec::from_iter(rows.gpus.iter().map(|&gpu| Share::new(gpu)));
        let mut loose = vec![Vec::new(); shares.len()];
        let quota = rows.len.div_ceil(shares.len());
        let others = keep_own_rows(rows, &mut shares, quota)?;
        let mut loads = Vec::from_iter(shares.iter().map(|share| share.len));
        for mut range in others {
            while !range.is_empty() {
                let idlest = (0..loads.len()).min_by_key(|&i| loads[i]).expect("there is a GPU");
                let taken = range.len().min(quota - loads[idlest]);
                loose[idlest].push(range.start..range.start + taken);
                loads[idlest] += taken;
                range.start += taken;
            }
        }
        for (share, loose) in shares.iter_mut().zip(loose) {
            share.take_in(rows, loose, lasting)?;
        }
        shares.retain(|share| share.len > 0);
        Ok(Self { shares })
    }

    /// Has `queue` queue work on every row, in pieces of at most `most`, and waits for that work.
    pub(super) fn sweep(
        &self,
        rows: &Rows,
        most: usize,
        mut queue: impl FnMut(&Context, &Piece) -> Result<()>,
    ) -> Result<()> {
        rows.tensor.ensure_alive()?;
        let mut progress = Vec::new();
        for share in &self.shares {
            let context = share.gpu.enter()?;
            let streams: [_; TRACKS] = [context.new_stream()?, context.new_stream()?];
            progress.push((share.pieces(most).enumerate(), streams));
        }
        // The GPUs take turns, so that all have work queued.
        let mut unfinished = true;
        while std::mem::take(&mut unfinished) {
            for (number, (share, (pieces, streams))) in
                self.shares.iter().zip(&mut progress).enumerate()
            {
                let Some((turn, (run, part))) = pieces.next() else { continue };
                unfinished = true;
                interrupt::check()?;
                let (context, track) = (share.gpu.enter()?, turn % TRACKS);
                let (stream, offset) = (streams[track].get(), run.offset + part.start);
                let own = run.rows.start + part.start..run.rows.start + part.end;
                context.wait(stream)?;
                let block;
                let (base, stride, picks) = match &run.source {
                    &Source::Even { base, stride } => {
                        (advance(base, part.start, stride), stride, 0)
                    }
                    Source::Picked { base, stride, picks } => {
                        (*base, *stride, picks.address + 8 * part.start as u64)
                    }
                    Source::Streamed => {
                        let row_bytes = sent_row_bytes(rows);
                        block = context.scratch(own.len() * row_bytes, stream)?;
                        send(&context, rows, own.clone(), block.address, stream)?;
                        (block.address, row_bytes as isize, 0)
                    }
                };
                let rows = layout::Rows {
                    base,
                    stride: stride as i64,
                    picks,
                    weights: share
                        .weights
                        .as_ref()
                        .map_or(0, |all| all.address + 4 * offset as u64),
                    count: own.len() as u64,
                    dim: rows.dim as u64,
                    type_code: layout::kernel_type(rows.tensor.dtype()).1,
                };
                queue(
                    &context,
                    &Piece { rows, stream, track, share: number, offset, first: own.start },
                )?;
            }
        }
        for (share, (_, streams)) in self.shares.iter().zip(&progress) {
            let context = share.gpu.enter()?;
            streams.iter().try_for_each(|stream| context.wait(stream.get()))?;
        }
        Ok(())
    }
}

/// Whether the kernels read the rows' own type.
fn is_readable(rows: &Rows) -> bool {
    layout::kernel_type(rows.tensor.dtype()).0 == rows.tensor.dtype()
}

/// The bytes of a row that [`send`] has copied.
fn sent_row_bytes(rows: &Rows) -> usize {
    rows.dim * layout::kernel_type(rows.tensor.dtype()).0.size()
}

/// Queues a copy of these rows to the current GPU: as they are stored, if the kernels read that.
fn send(
    context: &Context,
    rows: &Rows,
    range: Range<usize>,
    to: u64,
    stream: Stream,
) -> Result<()> {
    let len = range.len() * sent_row_bytes(rows);
    if !is_readable(rows) {
        let mut values: Vec<f32> = memory::zeroed(range.len() * rows.dim, "a block of rows")?;
        rows.copy_each(range.zip(values.chunks_mut(rows.dim)))?;
        return context.send(to, len, stream, |out| {
            out.copy_from_slice(bytemuck::cast_slice(&values));
            Ok(())
        });
    }
    let numbers = memory::collect(range.map(|i| rows.stored(i) as i64), "a block of rows")?;
    context.send(to, len, stream, |out| rows.tensor.read(&numbers, Form::Decoded, out))
}

fn advance(address: u64, rows: usize, stride: isize) -> u64 {
    address.wrapping_add((rows as u64).wrapping_mul(stride as u64))
}

/// Gives each GPU the rows that it holds, and returns the rest. If one of the GPUs holds none, the
/// others keep only their `quota`.
fn keep_own_rows(rows: &Rows, shares: &mut [Share], quota: usize) -> Result<Vec<Range<usize>>> {
    let (shards, size) = (rows.tensor.gpu_shards()?, rows.tensor.dtype().size() as u64);
    let holds = |share: &Share| shards.iter().any(|shard| shard.gpu.ordinal == share.gpu.ordinal);
    let quota = if shares.iter().all(holds) { rows.len } else { quota };
    let (mut others, mut next) = (Vec::new(), 0);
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
                rows.tensor.dtype()
            );
            continue;
        }
        let [start, end] = [shard.rows.start, shard.rows.end].map(|row| rows.before(row));
        let kept = start..end.min(start + quota - share.len);
        let source = match &rows.sample {
            None => Source::Even { base: shard.address, stride },
            Some(sample) => Source::Picked {
                base: advance(shard.address, shard.rows.start, -stride),
                stride,
                picks: (share.gpu.enter()?)
                    .upload(bytemuck::cast_slice(&sample[kept.clone()]), "the sample")?,
            },
        };
        others.push(std::mem::replace(&mut next, kept.end)..start);
        share.push(kept, source);
    }
    others.push(next..rows.len);
    Ok(others)
}

impl Share {
    fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, len: 0, runs: Vec::new(), weights: None, copies: Vec::new(), block: 1 }
    }

    fn push(&mut self, rows: Range<usize>, source: Source) {
        let offset = self.len;
        self.len += rows.len();
        self.runs.push(Run { rows, offset, source });
    }

    /// Adds the `loose` rows, which are not on this GPU, and then fetches the weights of all.
    fn take_in(&mut self, rows: &Rows, loose: Vec<Range<usize>>, lasting: bool) -> Result<()> {
        let (context, row_bytes) = (self.gpu.enter()?, sent_row_bytes(rows));
        let count: usize = loose.iter().map(Range::len).sum();
        // A quarter is left for what grows with the centroids, and for the program around us.
        let free = context.free_memory()?.saturating_sub((self.len + count) * BYTES_PER_ROW);
        let limit = host::setting("ROWFEED_CLUSTER_GPU_BYTES")?.unwrap_or(usize::MAX);
        let budget = limit.min(free / 4 * 3);
        // Blocks come from a pool whose sizes are powers of two.
        self.block =
            ((1 << (budget / 4).clamp(1, BLOCK_BYTES).ilog2()) / row_bytes).clamp(1, BLOCK_ROWS);
        let mut room = match budget / row_bytes {
            _ if !lasting => 0,
            room if room >= count => room,
            room => {
                fallback!(
                    "GPU {} has room for {room} of the {count} rows that it clusters, so the others \
                     are sent again in every pass",
                    self.gpu.ordinal
                );
                room.saturating_sub(TRACKS * self.block)
            }
        };
        for range in loose {
            let kept = range.len().min(room);
            if kept > 0 {
                let copy = self.copy_in(&context, rows, range.start..range.start + kept)?;
                let (base, stride) = (copy.address, row_bytes as isize);
                self.push(range.start..range.start + kept, Source::Even { base, stride });
                self.copies.push(copy);
                room -= kept;
            }
            self.push(range.start + kept..range.end, Source::Streamed);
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

    fn copy_in(&self, context: &Context, rows: &Rows, range: Range<usize>) -> Result<DeviceMemory> {
        let row_bytes = sent_row_bytes(rows);
        let copy = context.allocate(range.len() * row_bytes, "a copy of the rows")?;
        let streams: [_; TRACKS] = [context.new_stream()?, context.new_stream()?];
        for (part, stream) in parallel::ranges(range.len(), self.block).zip(streams.iter().cycle())
        {
            interrupt::check()?;
            context.wait(stream.get())?;
            let to = copy.address + (part.start * row_bytes) as u64;
            send(
                context,
                rows,
                range.start + part.start..range.start + part.end,
                to,
                stream.get(),
            )?;
        }
        streams.iter().try_for_each(|stream| context.wait(stream.get()))?;
        Ok(copy)
    }

    /// The numbers of its rows, in its own order.
    fn rows(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| run.rows.clone())
    }

    /// Each run's rows, and the address of its part of an `array` with four bytes for each row.
    pub(super) fn parts(&self, array: u64) -> impl Iterator<Item = (Range<usize>, u64)> {
        self.runs.iter().map(move |run| (run.rows.clone(), array + 4 * run.offset as u64))
    }

    fn pieces(&self, most: usize) -> impl Iterator<Item = (&Run, Range<usize>)> {
        self.runs.iter().flat_map(move |run| {
            let streamed = matches!(run.source, Source::Streamed);
            let most = if streamed { most.min(self.block) } else { most };
            parallel::ranges(run.rows.len(), most).map(move |part| (run, part))
        })
    }
}
