//! Checks rows on the GPUs that read them.
//!
//! A kernel reduces each GPU's rows to their bit range and the first row with a refused value. Only
//! that row comes to the host, for the error's message.

use std::slice;

use super::arguments::{self, CheckResult, ClusterKernel};
use super::distribution::{RowChunk, RowDistribution, chunk_rows};
use super::workspace::Workspace;
use crate::cluster::rows::RankRows;
use crate::cuda::{Context, Gpu};
use crate::distance::{self, BitRange};
use crate::error::{Result, error};

/// The bit range of weight times value, or the error for the first value that is refused.
pub(in crate::cluster) fn check_values(rows: &RankRows, gpus: &[&'static Gpu]) -> Result<BitRange> {
    let distribution = RowDistribution::new(rows, gpus, false)?;
    let mut workspaces = Vec::new();
    for share in &distribution.shares {
        workspaces.push(Workspace::new(share, [size_of::<CheckResult>()], "checking rows")?);
    }
    distribution.for_each_chunk(rows, chunk_rows(rows, 1), &mut |context, chunk| {
        queue(context, chunk, workspaces[chunk.share].1[0])
    })?;
    conclude(rows, workspaces.iter().map(|(workspace, [check_result])| (workspace, *check_result)))
}

/// Adds what is found in the chunk to the [`CheckResult`] at that address.
pub(super) fn queue(context: &Context, chunk: &RowChunk, check_result: u64) -> Result<()> {
    let limit = distance::value_limit(chunk.rows.dim as usize).to_bits().into();
    let args =
        arguments::CheckArgs { rows: chunk.rows, first: chunk.first as u64, limit, check_result };
    let blocks = arguments::blocks(context, chunk.rows.count as usize);
    context.launch(ClusterKernel::Check.kernel(), blocks, &args, chunk.stream)
}

/// The result of [`check_values`], from each GPU's result.
pub(super) fn conclude<'a>(
    rows: &RankRows,
    all: impl Iterator<Item = (&'a Workspace, u64)>,
) -> Result<BitRange> {
    let mut range = BitRange::EMPTY;
    let mut refused = 0;
    for (workspace, address) in all {
        let mut found = CheckResult::default();
        workspace.read(address, slice::from_mut(&mut found))?;
        let low = BitRange::EMPTY.low - found.depth as i32;
        range = range.join(BitRange { largest: found.largest as u32, low });
        refused = refused.max(found.refused);
    }
    if refused == 0 {
        return Ok(range);
    }
    let row = !refused as usize;
    let mut buffer = rows.buffer()?;
    rows.recheck(row, rows.block(row..row + 1, &mut buffer)?, false)?;
    Err(error!(InvalidArgument, "rows[{}] changed while it was being read", rows.table_row(row)))
}
