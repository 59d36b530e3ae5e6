//! Gathers into device memory.
//!
//! Ids on the host are checked and turned into row numbers there. Ids on the GPU are looked up by
//! the kernel, so that a graph can capture the gather, and a bad one is reported by a later call.
//! Rows that the GPU cannot read in place are *staged*: the host copies them to pinned memory first.

use std::sync::Arc;

use super::arguments::{GatherArguments, IdArguments, NO_ID_MAP, Tier};
use super::launch::staged_rows;
use super::reports::{BadId, IdBatch};
use super::view::GpuView;
use crate::array::Position;
use crate::cuda::array::{DeviceArray, Input, refuse_capture};
use crate::cuda::{Context, Gpu, NvtxRange, Stream, ipc};
use crate::error::{Error, Result, ensure, error};
use crate::host::{arrays, parallel};
use crate::table::Table;
use crate::table::codec::Form;
use crate::table::format::{ABSENT, GpuTarget, RowFormat};
use crate::table::id_map::check_row_numbers;

impl Table {
    /// Queues a gather. Ids on the host are checked now; ids on the GPU, by [`Self::check`].
    pub(in crate::table) fn gather_to_gpu(
        &self,
        ids: &Input,
        format: &RowFormat,
        out: &DeviceArray,
        stream: Stream,
    ) -> Result<()> {
        let shape = match ids {
            Input::Host(ids) => ids.shape(),
            Input::Device(ids) => ids.shape(),
        };
        let target = self.gpu_target(&[shape, self.row_shape()].concat(), format, out)?;
        let context = out.gpu.enter()?;
        match ids {
            Input::Host(ids) => {
                let ids = arrays::ids(ids)?;
                let rows = self.rows_of(&ids, shape, format)?;
                self.read_to_gpu(&context, &rows, &target, stream)
            }
            Input::Device(ids) => {
                ensure!(
                    ids.gpu.ordinal == out.gpu.ordinal,
                    InvalidArgument,
                    "ids is on GPU {}, but out is on GPU {}",
                    ids.gpu.ordinal,
                    out.gpu.ordinal
                );
                let overlaps = ids.footprint().overlaps(&out.footprint());
                ensure!(!overlaps, InvalidArgument, "out overlaps ids");
                self.gather_by_gpu_ids(&context, ids, &target, stream)
            }
        }
    }

    /// Where the rows go, after a check that `out` can take a result of that shape from this table.
    pub(crate) fn gpu_target(
        &self,
        shape: &[usize],
        format: &RowFormat,
        out: &DeviceArray,
    ) -> Result<GpuTarget> {
        let dtype = format.dtype;
        let stride = out.output_stride(dtype, shape, self.row_shape().len())?;
        let address = out.span().start;
        self.ensure_apart(out.span(), "out")?;
        ensure!(
            !format.converts() || address.is_multiple_of(dtype.size() as u64),
            InvalidArgument,
            "out is not aligned for {dtype}"
        );
        Ok(GpuTarget { address, stride, format: *format })
    }

    /// [`Self::read`] into memory of the current GPU, queued on `stream`. Where the format fills
    /// rows, a number may be [`ABSENT`].
    pub(crate) fn read_to_gpu(
        &self,
        context: &Context,
        rows: &[i64],
        out: &GpuTarget,
        stream: Stream,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        refuse_capture(context, stream, "a gather by ids in host memory")?;
        let view = self.view(context)?;
        let bytes = size_of_val(rows);
        let mut pinned = context.staging(bytes, stream)?;
        let mut address = pinned.address;
        let copy = bytemuck::cast_slice_mut(&mut pinned.bytes_mut()[..bytes]);
        copy.copy_from_slice(rows);
        // The caller's memory may change at any time; this copy cannot.
        let rows = &*copy;
        if !out.format.fills() {
            check_row_numbers(rows, self.len(), self.kind)?;
        }
        if self.has_files() {
            self.shards.ensure_rows_unchanged(&self.shard_rows(rows)?)?;
        }
        // A kernel reads the numbers in place, unless a sort would read them again and again.
        let on_gpu;
        if view.sorts(rows.len() as u64) {
            on_gpu = context.scratch(bytes, stream)?;
            context.send_pinned(on_gpu.address, address, bytes, stream)?;
            address = on_gpu.address;
        }
        let mut job = view.job(IdArguments::packed(address, rows.len()), out);
        job.table.map_kind = NO_ID_MAP;
        match view.bytes(Tier::Staged) {
            0 => view.launch(context, job, stream, false),
            _ => self.stage(context, &view, job, &|i| rows[i], stream),
        }
    }

    fn gather_by_gpu_ids(
        &self,
        context: &Context,
        ids: &DeviceArray,
        out: &GpuTarget,
        stream: Stream,
    ) -> Result<()> {
        arrays::ensure_id_dtype("ids", ids.dtype())?;
        let width = ids.dtype().size() as u64;
        let count = ids.shape().iter().product::<usize>() as u64;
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
        self.ensure_unchanged()?;
        let view = self.view(context)?;
        let capturing = context.is_capturing(stream)?;
        let unsigned = ids.dtype().is_unsigned();
        let arguments =
            IdArguments { first, stride: stride as i64, width, unsigned: unsigned.into(), count };
        let mut job = view.job(arguments, out);
        if !out.format.fills() {
            let shape = Vec::from_iter([0].into_iter().chain(ids.shape().iter().skip(1).copied()));
            let own_stream = (!capturing).then_some(stream);
            (job.fault, job.first_position) =
                view.reports.record(context, own_stream, IdBatch { shape, unsigned })?;
            self.gpu_views.note_unchecked_ids();
        }
        if view.bytes(Tier::Staged) == 0 {
            return view.launch(context, job, stream, capturing);
        }
        refuse_capture(context, stream, "a gather of rows that could not be pinned or reached")?;
        let copy = ids.download(stream)?;
        let ids = arrays::ids(copy.array())?;
        self.ensure_id_map_unchanged()?;
        let row_at = |i: usize| self.row_of(i.into(), ids[i]).unwrap_or(ABSENT);
        self.stage(context, &view, job, &row_at, stream)
    }

    /// Runs the job in pieces, for each of which the host first copies the rows that the GPU
    /// cannot read into pinned memory. `row_at` gives the row at a position, or [`ABSENT`].
    fn stage(
        &self,
        context: &Context,
        view: &GpuView,
        job: GatherArguments,
        row_at: &dyn Fn(usize) -> i64,
        stream: Stream,
    ) -> Result<()> {
        let _range = NvtxRange::push(c"rowfeed stage rows");
        let bytes = self.shards.row_bytes();
        let is_staged = |&row: &i64| {
            row != ABSENT && view.is_staged(self.shard_row(row as usize), &self.placement)
        };
        for piece in parallel::ranges(job.ids.count as usize, staged_rows(bytes)) {
            let staged = |i| Some((i - piece.start, Some(row_at(i)).filter(is_staged)?));
            let (positions, rows): (Vec<_>, Vec<_>) = piece.clone().filter_map(staged).unzip();
            let mut staging = context.staging(piece.len() * bytes, stream)?;
            let buffer = staging.bytes_mut();
            // One gather packs the rows, and each then moves up to its position. The kernel ignores
            // the other positions.
            self.read(&rows, Form::Stored, &mut buffer[..rows.len() * bytes])?;
            for (packed, &position) in positions.iter().enumerate().rev() {
                if packed != position {
                    buffer.copy_within(packed * bytes..(packed + 1) * bytes, position * bytes);
                }
            }
            let mut part = job.part(piece.start, piece.len());
            part.staging = staging.address;
            view.launch(context, part, stream, false)?;
        }
        Ok(())
    }

    /// The current GPU's view of this table.
    pub(super) fn view(&self, context: &Context) -> Result<Arc<GpuView>> {
        let is_current = |view: &GpuView| view.is_current(&self.shards, &self.placement);
        self.gpu_views.get_or_make(context.ordinal, is_current, || {
            let _range = NvtxRange::push(c"rowfeed prepare");
            self.ensure_unchanged()?;
            self.ensure_id_map_unchanged()?;
            self.shards.prepare_lookups()?;
            GpuView::new(
                context,
                &self.shards,
                self.selection.as_ref(),
                &self.placement,
                self.id_map(),
            )
        })
    }

    /// Does now what the first gather into the GPU with that ordinal would do: pins host rows, and
    /// loads the kernel.
    pub fn prepare(&self, ordinal: i32) -> Result<()> {
        self.view(&Gpu::get(ordinal)?.enter()?).map(drop)
    }

    /// Waits for `stream`, and fails if a gather on that GPU has met a bad id that has not been
    /// reported yet.
    ///
    /// It covers this thread's gathers on that stream, those of a graph, and those of a thread that
    /// has ended.
    pub fn check(&self, ordinal: i32, stream: Stream) -> Result<()> {
        let context = Gpu::get(ordinal)?.enter()?;
        refuse_capture(&context, stream, "a check")?;
        context.wait(stream)?;
        ipc::reclaim();
        match self.gpu_views.take_bad_id_on(ordinal, stream) {
            Some(bad) => Err(self.explain(&bad)),
            None => Ok(()),
        }
    }

    /// Fails for such a bad id on any stream, if its kernel has run. It makes no call to CUDA.
    pub(in crate::table) fn report_earlier_bad_id(&self) -> Result<()> {
        let Some((bad, gpu)) = self.gpu_views.take_bad_id() else { return Ok(()) };
        let earlier = format!("an earlier gather on GPU {gpu} gave zeros for a bad id");
        Err(self.explain(&bad).about(earlier))
    }

    fn explain(&self, BadId { id, position, batch }: &BadId) -> Error {
        let position = Position::new(*position, &batch.shape);
        if batch.unsigned && *id < 0 {
            return error!(BadId, "ids[{position}] is {}, which does not fit int64", *id as u64);
        }
        let reason = self.ensure_id_map_unchanged().and_then(|()| self.row_of(position, *id));
        reason.err().unwrap_or_else(|| error!(BadId, "ids[{position}] is {id}, which is bad"))
    }
}
