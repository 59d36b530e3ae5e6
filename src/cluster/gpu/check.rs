//! Checks rows on the GPUs that read them.
//!
//! A kernel reduces each GPU's rows to their bit range and the first row with a refused value. Only
//! that row comes to the host, for the error's message.

use std::slice;

use super::arguments::{self, CheckResult, ClusterKernel};
use super::distribution::{GpuShare, RowChunk, RowDistribution, chunk_rows};
use super::group::GpuGroup;
use super::workspace::Workspace;
use crate::cluster::rows::RankRows;
use crate::cuda::{Context, Gpu};
use crate::distance::{self, BitRange};
use crate::error::{Result, error};

/// The bit range of weight times value, or the error for the first value that is refused.
pub(in crate::cluster) fn check_values(rows: &RankRows, gpus: &[&'static Gpu]) -> Result<BitRange> {
    let distribution = RowDistribution::new(rows, gpus, false)?;
    let allocate = |share: &GpuShare| {
        let bytes = [size_of::<CheckResult>()];
        let (workspace, [check_result]) = Workspace::new(share.gpu, bytes, "checking rows")?;
        Ok((workspace, check_result))
    };
    let group = GpuGroup::new(distribution.shares.iter().map(allocate), 0)?;
    distribution.for_each_chunk(rows, chunk_rows(rows, 1), &group, &mut |context, chunk| {
        queue(context, chunk, group.members[chunk.share].1)
    })?;
    group.wait()?;
    conclude(rows, &group, |&check_result| check_result)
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
pub(super) fn conclude<A>(
    rows: &RankRows,
    group: &GpuGroup<A>,
    check_result: impl Fn(&A) -> u64,
) -> Result<BitRange> {
    let mut range = BitRange::EMPTY;
    let mut refused = 0;
    for (workspace, arrays) in &group.members {
        let mut found = CheckResult::default();
        workspace.read(check_result(arrays), slice::from_mut(&mut found))?;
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
