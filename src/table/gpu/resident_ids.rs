//! Lookups whose ids are on a GPU and stay there, for the kernels of other modules.
//!
//! Such a kernel includes `kernels/table.cuh`, and is passed a [`GpuTableArguments`] and [`GpuIds`].
//! It checks the ids itself, so the gathers here report no bad one: they give it an absent id's row.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::arguments::{GatherArguments, IdArguments, Segment, TableArguments, Tier};
use super::launch;
use super::runs::GpuRun;
use super::view::GpuView;
use crate::cuda::array::DeviceArray;
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::host::arrays;
use crate::table::Table;
use crate::table::format::GpuTarget;

/// A kernel's `TableArguments`. They are valid while their [`GpuTable`] lives.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct GpuTableArguments(TableArguments);

/// A kernel's `IdArguments`: a vector of integers on a GPU.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct GpuIds(IdArguments);

impl GpuIds {
    /// Signed integers of `width` bytes that lie end to end.
    pub(crate) fn packed(first: u64, count: usize, width: usize) -> Self {
        let ids = IdArguments::packed(first, count);
        Self(IdArguments { stride: width as i64, width: width as u64, ..ids })
    }

    /// `None` unless the array is of aligned integers that are evenly spaced.
    pub(crate) fn of(ids: &DeviceArray) -> Option<Self> {
        arrays::ensure_id_dtype("ids", ids.dtype()).ok()?;
        let width = ids.dtype().size() as u64;
        let (first, stride) = ids.flat().filter(|(first, _)| first.is_multiple_of(width))?;
        let count = ids.shape().iter().product::<usize>() as u64;
        let unsigned = ids.dtype().is_unsigned().into();
        Some(Self(IdArguments { first, stride: stride as i64, width, unsigned, count }))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.count as usize
    }
}

/// A table as the kernels of one GPU read it.
pub(crate) struct GpuTable(Arc<GpuView>);

impl Table {
    pub(crate) fn on_gpu(&self, context: &Context) -> Result<GpuTable> {
        self.ensure_unchanged()?;
        self.view(context).map(GpuTable)
    }
}

impl GpuTable {
    pub(crate) fn arguments(&self) -> GpuTableArguments {
        GpuTableArguments(self.0.job(IdArguments::default(), &GpuTarget::bytes(0, 0)).table)
    }

    /// Whether some rows reach the GPU only if the host knows their ids, and copies them.
    pub(crate) fn needs_host(&self) -> bool {
        self.0.bytes(Tier::Staged) > 0
    }

    /// Queues a gather from a table that does not [need the host](Self::needs_host).
    pub(crate) fn gather(
        &self,
        context: &Context,
        ids: GpuIds,
        out: &GpuTarget,
        stream: Stream,
    ) -> Result<()> {
        assert!(!self.needs_host());
        if ids.len() == 0 || out.format.stored_row_bytes() == 0 {
            return Ok(());
        }
        self.0.launch(context, self.0.job(ids.0, out), stream, false)
    }
}

/// `gather_runs` for row numbers that are on the GPU.
pub(crate) fn gather_runs_by_gpu_ids(
    context: &Context,
    runs: &[GpuRun],
    rows: GpuIds,
    out: &GpuTarget,
    stream: Stream,
) -> Result<()> {
    let row_bytes = out.format.stored_row_bytes();
    if rows.len() == 0 || row_bytes == 0 {
        return Ok(());
    }
    let mut segments = Vec::new();
    let mut total = 0;
    for run in runs.iter().filter(|run| run.rows > 0) {
        segments.push(Segment::new(total, run.address, row_bytes as isize, Tier::Local));
        total += run.rows;
    }
    // The kernel searches them for each row, which from pinned memory would cross PCIe each time.
    let bytes: &[u8] = bytemuck::cast_slice(&segments);
    let on_gpu = context.scratch(bytes.len(), stream)?;
    context.send(on_gpu.address, bytes.len(), stream, |to| {
        to.copy_from_slice(bytes);
        Ok(())
    })?;
    let table = TableArguments {
        rows: total as u64,
        row_bytes: row_bytes as u64,
        segments: on_gpu.address,
        segment_count: segments.len() as u64,
        ..TableArguments::default()
    };
    let misalignment = segments.iter().fold(table.row_bytes, |bits, segment| bits | segment.base);
    launch::gather(context, GatherArguments::new(table, rows.0, out), misalignment, stream)
}
