//! What clustering needs at the least, and what a budget leaves for optional caches.
//!
//! These are bounds on what is allocated, for any data. `tests/python/test_kmeans_budget.py`
//! holds them against what a process really takes.

use super::capped;
use super::dataset::Dataset;
use super::options::{Init, KMeansOptions};
use super::sums::CentroidSums;
use crate::comm::{self, Communicator};
use crate::distance::TILE_ROWS;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::host::parallel;

const MIB: u128 = 1 << 20;

/// Sizes are in bytes, and too wide to overflow.
pub(super) struct Budget {
    limit: Option<u128>,
    threads: u128,
    /// Held from start to end.
    held: u128,
    /// For a thread that labels rows.
    per_thread: u128,
    per_row: u128,
    per_centroid: u128,
}

impl Budget {
    /// For `k` centroids, trained on `kept` of this rank's `rows`.
    pub(super) fn new(
        rows: &Dataset,
        kept: usize,
        k: usize,
        options: &KMeansOptions,
        ranks: usize,
    ) -> Result<Self> {
        let sums = 8 * CentroidSums::new(rows, 0)?.format.width() as u128;
        let row = 4 * rows.dim.next_multiple_of(16) as u128;
        // The centroids, the last pass's, the packed ones and those that refill empty clusters;
        // then the best run's and the given ones.
        let copies = 4
            + u128::from(options.restarts > 1)
            + u128::from(matches!(options.init, Init::Centroids(_)));
        let len = rows.len as u128;
        let k = k as u128;
        let ranks = ranks as u128;
        let weights = if rows.weights.is_some() { 4 * len } else { 0 };
        let sample = if options.max_rows_per_centroid > 0 { 8 * kept as u128 + len / 8 } else { 0 };
        // Ranks add up a block of sums at a time, and may have to compare their distinct rows.
        let blocks = 3 * (k * sums).min(8 * comm::BLOCK as u128 + sums);
        let distinct = (k * ranks).min(rows.total as u128);
        let messages = if ranks > 1 { blocks + 128 * distinct } else { 0 };
        // A GPU gets its rows through pinned blocks, and its weights from a copy.
        let gpus = rows.gpus.len() as u128;
        let staging = 96 * MIB * gpus + weights * gpus.min(1);
        let file = if options.checkpoint.is_some() { 4 * MIB } else { 0 };
        // The table decodes rows of another type into a buffer of its own, and then converts them.
        let converts =
            rows.table.dtype() != DType::F32 && rows.table.in_place(0..rows.len).is_none();
        let decoded_row = if converts { rows.table.row_bytes() as u128 } else { 0 };
        let mut per_row = 8;
        let mut per_centroid = copies * row + sums + 192;
        if options.cap().is_some() {
            per_row += capped::BYTES_PER_ROW as u128;
            per_centroid += sums + capped::BYTES_PER_CENTROID as u128;
        }
        Ok(Self {
            limit: (options.memory_budget > 0).then_some(options.memory_budget as u128),
            threads: parallel::threads()? as u128,
            held: MIB + weights + sample + messages + staging + file,
            per_thread: 3 * MIB + 4 * TILE_ROWS as u128 * (row + decoded_row) + sums,
            per_row,
            per_centroid,
        })
    }

    /// One flat clustering of `len` rows, each with a label and, now and then, a distance.
    pub(super) fn flat(&self, len: usize, k: usize) -> u128 {
        self.per_row * len as u128 + k.next_multiple_of(16) as u128 * self.per_centroid
    }

    /// Collective. The bytes that are left if the work needs `bytes`.
    pub(super) fn spare(&self, comm: &dyn Communicator, bytes: u128) -> Result<usize> {
        let Self { limit, threads, .. } = *self;
        let least = self.held + threads * self.per_thread + bytes;
        let short = limit.filter(|&limit| limit < least).map(|limit| (least, limit, threads));
        // Naming the neediest rank gives a number that does for all.
        let all = comm.share(Ok(short))?.into_iter().enumerate();
        match all.filter_map(|(rank, short)| Some((short?, rank))).max() {
            None => Ok(limit.map_or(usize::MAX, |limit| (limit - least) as usize)),
            Some(((least, limit, threads), rank)) => {
                let error = error!(
                    InvalidArgument,
                    "memory_budget is {limit}, but must be at least {least} bytes for these rows \
                     and options with threads set to {threads}"
                );
                Err(if comm.size() > 1 { error.about(format_args!("rank {rank}")) } else { error })
            }
        }
    }
}
