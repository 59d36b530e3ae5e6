//! Queues the gather kernels: chooses the widest that the addresses allow, and sizes its grid.
//!
//! A large gather of narrow rows from pinned memory is sorted by row first, so that reads over PCIe
//! go in order. CUDA cannot keep a kernel off a multiprocessor, so a gather that is capped to some
//! has just that many blocks, each as large as a block can be.

use super::arguments::{
    self, BUCKETS, Decoding, GatherArguments, MAX_THREADS, SortArguments, THREADS, WARP,
};
use crate::cuda::{Context, Kernel, Stream};
use crate::error::Result;

/// Bytes of rows that pass through the host at a time.
const STAGED_BYTES: usize = 8 << 20;
/// As many blocks as a multiprocessor has registers for. Kernels loop over the rest.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// The rows that pass through the host at a time.
pub(super) fn staged_rows(row_bytes: usize) -> usize {
    STAGED_BYTES.div_ceil(row_bytes.max(64))
}

/// The largest grid that a job may have.
struct Grid {
    blocks: usize,
    threads_per_block: usize,
}

impl Grid {
    fn of(context: &Context, job: &GatherArguments) -> Self {
        let cap = job.max_sms as usize;
        if (1..context.multiprocessors).contains(&cap) {
            return Self { blocks: cap, threads_per_block: MAX_THREADS };
        }
        let blocks = context.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
        Self { blocks, threads_per_block: THREADS }
    }
}

/// The scratch memory that [`sort`] needs for that many ids.
pub(super) fn sort_bytes(count: u64) -> usize {
    (BUCKETS + count as usize) * size_of::<u32>()
}

/// Queues the sort of a job's positions in `scratch`, and returns the address of the result.
pub(super) fn sort(
    context: &Context,
    job: &GatherArguments,
    scratch: u64,
    stream: Stream,
) -> Result<u64> {
    let counts_bytes = BUCKETS * size_of::<u32>();
    let sort = SortArguments {
        table: job.table,
        ids: job.ids,
        counts: scratch,
        order: scratch + counts_bytes as u64,
        shift: job.table.rows.div_ceil(BUCKETS as u64).next_power_of_two().ilog2().into(),
    };
    let [count, scan, place] = arguments::sort_kernels();
    let blocks = (job.ids.count as usize).div_ceil(THREADS).min(Grid::of(context, job).blocks);
    context.zero(scratch, counts_bytes, stream)?;
    context.launch(count, blocks, &sort, stream)?;
    context.launch(scan, 1, &sort, stream)?;
    context.launch(place, blocks, &sort, stream)?;
    Ok(sort.order)
}

/// The widest kernel that the addresses allow, and the loads that it makes for one row.
fn choose_kernel(job: &GatherArguments, misalignment: u64) -> (Kernel, u64) {
    let Decoding { storage, values, row_bytes, .. } = job.codec;
    let out_misalignment = job.out | job.out_stride;
    if storage == arguments::STORED_AS_IS {
        let width = (misalignment | out_misalignment | 16).trailing_zeros();
        return (arguments::gather_kernels()[width as usize], job.table.row_bytes >> width);
    }
    let [one, four, four_floats] = arguments::decode_kernels();
    let (kernel, load_bytes) = match storage {
        arguments::STORED_INT8 => (four, 4),
        arguments::STORED_F16 | arguments::STORED_BF16 => (four, 8),
        arguments::STORED_F32 => (four_floats, 16),
        _ => return (one, values),
    };
    let store_bytes = 4 * row_bytes / values;
    match (values % 4, misalignment % load_bytes, out_misalignment % store_bytes.min(16)) {
        (0, 0, 0) => (kernel, values / 4),
        _ => (one, values),
    }
}

/// Queues a gather from rows whose addresses and size have no bit set but those of `misalignment`.
pub(super) fn gather(
    context: &Context,
    mut job: GatherArguments,
    misalignment: u64,
    stream: Stream,
) -> Result<()> {
    let (kernel, loads) = choose_kernel(&job, misalignment);
    // A full tile for each warp, unless that would leave multiprocessors idle.
    let count = job.ids.count as usize;
    let grid = Grid::of(context, &job);
    let threads = grid.threads_per_block;
    let warps = grid.blocks * threads / WARP;
    let narrow = WARP / (loads as usize).max(1);
    let tile = count.div_ceil(warps).max(narrow).clamp(1, WARP);
    job.tile = tile as u64;
    let blocks = (count.div_ceil(tile) * WARP).div_ceil(threads).min(grid.blocks);
    context.launch(Kernel { threads, ..kernel }, blocks, &job, stream)
}
