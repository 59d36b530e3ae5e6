//! Gathers into device memory.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Reader;
use super::faults::Batch;
use super::layout::{self, BUCKETS, Decoding, Gather, Ids, MapKind, Order, THREADS, Tier, WARP};
use super::view::View;
use crate::cuda::array::{DeviceArray, Input, refuse_capture};
use crate::cuda::{Context, Kernel, Stream, block};
use crate::error::{Result, ensure, error};
use crate::host::fork::lock;
use crate::host::log::fallback;
use crate::host::{memory, parallel};
use crate::tensor::check_rows;
use crate::tensor::codec::{Codec, Storage};

/// From this many ids on, sorting the reads of host rows is taken to be worth three more launches.
const SORTED_FROM: u64 = 16384;
/// Bytes of rows that pass through the host at a time.
pub(super) const STAGED_BYTES: usize = 8 << 20;
/// As many blocks as a multiprocessor has registers for. Kernels loop over the rest.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

fn overlap(a: Range<u64>, b: Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl Reader<'_> {
    /// Queues a gather. Ids on the host are checked now; ids on the GPU, by [`Self::check`].
    pub(crate) fn gather(&self, ids: &Input, out: &DeviceArray, stream: Stream) -> Result<()> {
        let shape = match ids {
            Input::Host(ids) => ids.shape(),
            Input::Device(ids) => ids.shape(),
        };
        let address = self.gpu_target(&[shape, self.row_shape()].concat(), out)?;
        let context = out.gpu.enter()?;
        match ids {
            Input::Host(ids) => {
                let ids = memory::ids(ids)?;
                self.gather_rows(&context, &self.rows_of(&ids, shape)?, address, stream)
            }
            Input::Device(ids) => {
                let (here, there) = (ids.gpu.ordinal, out.gpu.ordinal);
                ensure!(
                    here == there,
                    InvalidArgument,
                    "ids is on GPU {here}, but out is on GPU {there}"
                );
                ensure!(!overlap(ids.span(), out.span()), InvalidArgument, "out overlaps ids");
                self.gather_ids(&context, ids, address, stream)
            }
        }
    }

    /// The address of `out`, after a check that it can take a result of that shape from this table.
    pub(crate) fn gpu_target(&self, shape: &[usize], out: &DeviceArray) -> Result<u64> {
        let (dtype, address) = (self.dtype(), out.output_address(self.dtype(), shape)?);
        for table in [self.rows].into_iter().chain(self.resident) {
            table.ensure_apart(out.span(), "out")?;
        }
        ensure!(
            self.codec.is_none() || address.is_multiple_of(dtype.size() as u64),
            InvalidArgument,
            "out is not aligned for {dtype}"
        );
        Ok(address)
    }

    /// Queues a copy of the numbered rows, which must exist, to `out` on the current GPU.
    pub(crate) fn gather_rows(
        &self,
        context: &Context,
        rows: &[i64],
        out: u64,
        stream: Stream,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        refuse_capture(context, stream, "a gather by ids in host memory")?;
        self.rows.ensure_rows_unchanged(rows)?;
        let view = self.view(context)?;
        let (bytes, mut nearby) = (size_of_val(rows), None);
        let mut numbers = context.staging(bytes, stream)?;
        let mut address = numbers.address;
        let copy = bytemuck::cast_slice_mut(&mut numbers.bytes_mut()[..bytes]);
        copy.copy_from_slice(rows);
        // The caller's memory may have changed since it was checked; this copy cannot.
        let rows = &*copy;
        check_rows(rows, self.rows.len(), "table")?;
        // A kernel reads the numbers in place, unless a sort would read them again and again.
        if view.sorts(rows.len() as u64) {
            let on_gpu = nearby.insert(context.scratch(bytes, stream)?).address;
            context.send_pinned(on_gpu, std::mem::replace(&mut address, on_gpu), bytes, stream)?;
        }
        let mut job = view.job(Ids::packed(address, rows.len()), out, self.codec);
        job.table.map_kind = MapKind::RowNumbers as u64;
        match view.bytes(Tier::Staged) {
            0 => view.launch(context, job, stream, false),
            _ => self.stage(context, &view, job, |i| Some(rows[i]), stream),
        }
    }

    fn gather_ids(
        &self,
        context: &Context,
        ids: &DeviceArray,
        out: u64,
        stream: Stream,
    ) -> Result<()> {
        memory::ensure_id_dtype("ids", ids.dtype())?;
        let (width, count) =
            (ids.dtype().size() as u64, ids.shape().iter().product::<usize>() as u64);
        let (first, stride) = ids.flat().ok_or_else(|| {
            error!(InvalidArgument, "ids on a GPU must be contiguous if they have several axes")
        })?;
        ensure!(
            first.is_multiple_of(width),
            InvalidArgument,
            "ids is not aligned for {}",
            ids.dtype()
        );
        if count == 0 {
            return Ok(());
        }
        self.rows.ensure_unchanged()?;
        let (view, capturing) = (self.view(context)?, context.is_capturing(stream)?);
        let unsigned = ids.dtype().is_unsigned();
        let layout = Ids { first, stride: stride as i64, width, unsigned: unsigned.into(), count };
        let mut job = view.job(layout, out, self.codec);
        let shape = Vec::from_iter([0].into_iter().chain(ids.shape().iter().skip(1).copied()));
        (job.fault, job.first_position) = view.faults.record(
            context,
            (!capturing).then_some(stream),
            Batch { shape, unsigned },
        )?;
        self.views.unchecked_ids.store(true, Ordering::Relaxed);
        if view.bytes(Tier::Staged) == 0 {
            return view.launch(context, job, stream, capturing);
        }
        refuse_capture(context, stream, "a gather of rows that could not be pinned or reached")?;
        let copy = ids.download(stream)?;
        let ids = memory::ids(copy.array())?;
        self.lookup.ensure_unchanged()?;
        self.stage(context, &view, job, |i| self.lookup.row(i.into(), ids[i]).ok(), stream)
    }

    /// Runs the job in pieces, for each of which the host first copies the rows that the GPU
    /// cannot read into pinned memory. `row_at` gives the row at a position, if its id is good.
    fn stage(
        &self,
        context: &Context,
        view: &View,
        job: Gather,
        row_at: impl Fn(usize) -> Option<i64>,
        stream: Stream,
    ) -> Result<()> {
        let bytes = self.rows.row_bytes();
        let out_bytes = self.codec.map_or(bytes, Codec::row_bytes);
        for piece in parallel::ranges(job.ids.count as usize, STAGED_BYTES.div_ceil(bytes.max(64)))
        {
            let staged = |i| row_at(i).filter(|&row| view.is_staged(row as usize, self.hot));
            let rows = Vec::from_iter(piece.clone().map(staged));
            let mut staging = context.staging(piece.len() * bytes, stream)?;
            // The kernel ignores the other positions. Repeating one row there keeps this one gather.
            if let Some(&filler) = rows.iter().flatten().next() {
                let rows = Vec::from_iter(rows.iter().map(|row| row.unwrap_or(filler)));
                self.rows.copy_rows(&rows, &mut staging.bytes_mut()[..piece.len() * bytes])?;
            }
            let first = job.ids.first.wrapping_add_signed(piece.start as i64 * job.ids.stride);
            let part = Gather {
                ids: Ids { first, count: piece.len() as u64, ..job.ids },
                out: job.out + (piece.start * out_bytes) as u64,
                staging: staging.address,
                first_position: job.first_position + piece.start as u64,
                ..job
            };
            view.launch(context, part, stream, false)?;
        }
        Ok(())
    }
}

impl View {
    fn job(&self, ids: Ids, out: u64, codec: Option<&Codec>) -> Gather {
        Gather {
            table: self.table,
            ids,
            out,
            hits: self.faults.counters.address,
            codec: codec.into(),
            ..Gather::default()
        }
    }

    fn launch(
        &self,
        context: &Context,
        job: Gather,
        stream: Stream,
        capturing: bool,
    ) -> Result<()> {
        // Even a failure may have queued some of the work.
        let queued = self.queue(context, job, stream, capturing);
        self.in_flight.note(context, (!capturing).then_some(stream));
        queued
    }

    fn sorts(&self, count: u64) -> bool {
        self.bytes(Tier::Pinned) > 0 && (SORTED_FROM..=u32::MAX.into()).contains(&count)
    }

    fn queue(
        &self,
        context: &Context,
        mut job: Gather,
        stream: Stream,
        capturing: bool,
    ) -> Result<()> {
        if !capturing {
            block::reclaim();
        }
        let mut loan = None;
        if self.sorts(job.ids.count) {
            let bytes = (BUCKETS + job.ids.count as usize) * size_of::<u32>();
            let scratch = if capturing {
                let spare = context.spare_scratch(bytes)?;
                let address = spare.as_ref().map(|memory| memory.address);
                lock(&self.captured).extend(spare);
                address
            } else {
                Some(loan.insert(context.scratch(bytes, stream)?).address)
            };
            if let Some(scratch) = scratch {
                job.order = sort(context, &job, scratch, stream)?;
            } else {
                fallback!(
                    "a captured gather has no working memory, so it reads host rows unsorted; run \
                     a gather of that size before the capture"
                );
            }
        }
        launch(context, job, self.misalignment, stream)
    }
}

fn blocks(context: &Context, threads: usize) -> usize {
    threads.div_ceil(THREADS).min(context.multiprocessors * BLOCKS_PER_MULTIPROCESSOR)
}

/// Queues the sort of a job's positions, and returns the address of the result.
fn sort(context: &Context, job: &Gather, counts: u64, stream: Stream) -> Result<u64> {
    let counts_bytes = BUCKETS * size_of::<u32>();
    let shift = job.table.rows.div_ceil(BUCKETS as u64).next_power_of_two().ilog2().into();
    let order = Order {
        table: job.table,
        ids: job.ids,
        counts,
        order: counts + counts_bytes as u64,
        shift,
    };
    let ([count, scan, place], blocks) =
        (layout::order_kernels(), blocks(context, job.ids.count as usize));
    context.zero(counts, counts_bytes, stream)?;
    for (kernel, blocks) in [(count, blocks), (scan, 1), (place, blocks)] {
        context.launch(kernel, blocks, &order, stream)?;
    }
    Ok(order.order)
}

/// The widest kernel that the addresses allow, and the loads that it makes for one row.
fn choose_kernel(job: &Gather, misalignment: u64) -> (Kernel, u64) {
    let Decoding { storage, values, row_bytes, .. } = job.codec;
    if storage == 0 {
        let width = (misalignment | job.out | 16).trailing_zeros();
        return (layout::gather_kernels()[width as usize], job.table.row_bytes >> width);
    }
    let (load, store) =
        (if storage == Storage::Int8 as u64 { 4 } else { 8 }, 4 * row_bytes / values);
    let [one, four] = layout::decode_kernels();
    match (values % 4, misalignment % load, job.out % store.min(16)) {
        (0, 0, 0) => (four, values / 4),
        _ => (one, values),
    }
}

/// Queues a gather from rows whose addresses and size have no bit set but those of `misalignment`.
pub(super) fn launch(
    context: &Context,
    mut job: Gather,
    misalignment: u64,
    stream: Stream,
) -> Result<()> {
    let (kernel, units) = choose_kernel(&job, misalignment);
    // A full tile for each warp, unless that would leave multiprocessors idle.
    let (count, warps) = (job.ids.count as usize, blocks(context, usize::MAX) * THREADS / WARP);
    let narrow = WARP / (units as usize).max(1);
    let tile = count.div_ceil(warps).max(narrow).clamp(1, WARP);
    job.tile = tile as u64;
    context.launch(kernel, blocks(context, count.div_ceil(tile) * WARP), &job, stream)
}
