//! A gather on a GPU from rows that belong to no table, such as those of a message.
//!
//! It is `merge.rs` for a GPU. The runs and the row numbers go to the kernel in pinned memory,
//! so no view is needed.

use super::arguments::{GatherArguments, IdArguments, Segment, TableArguments, Tier};
use super::launch;
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::table::format::GpuTarget;

/// Rows that lie end to end, in memory that the current GPU can read.
#[derive(Clone, Copy)]
pub(crate) struct GpuRun {
    pub(crate) address: u64,
    pub(crate) rows: usize,
}

/// Queues a copy to `out` of the numbered `rows`, which count through the runs. Any other number
/// gets the row of an absent id.
pub(crate) fn gather_runs(
    context: &Context,
    runs: &[GpuRun],
    rows: &[i64],
    out: &GpuTarget,
    stream: Stream,
) -> Result<()> {
    let row_bytes = out.format.stored_row_bytes();
    if rows.is_empty() || row_bytes == 0 {
        return Ok(());
    }
    let mut segments = Vec::new();
    let mut total = 0;
    for run in runs.iter().filter(|run| run.rows > 0) {
        segments.push(Segment::new(total, run.address, row_bytes as isize, Tier::Local));
        total += run.rows;
    }
    let head = size_of_val(segments.as_slice());
    let numbers = size_of_val(rows);
    let mut staging = context.staging(head + numbers, stream)?;
    staging.bytes_mut()[..head].copy_from_slice(bytemuck::cast_slice(&segments));
    staging.bytes_mut()[head..][..numbers].copy_from_slice(bytemuck::cast_slice(rows));
    let table = TableArguments {
        rows: total as u64,
        row_bytes: row_bytes as u64,
        segments: staging.address,
        segment_count: segments.len() as u64,
        ..TableArguments::default()
    };
    let ids = IdArguments::packed(staging.address + head as u64, rows.len());
    let job = GatherArguments::new(table, ids, out);
    let misalignment = segments.iter().fold(table.row_bytes, |bits, segment| bits | segment.base);
    launch::gather(context, job, misalignment, stream)
}
