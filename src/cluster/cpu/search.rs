//! One pass's search for the nearest centroids, by whichever method was chosen.
//!
//! The 8-bit shortlist also counts what it saves and what it wastes, so that the engine can give it
//! up in mid-pass.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use crate::distance::{DirectSearch, TILE_ROWS, TileScratch, TileSearch};
use crate::distance::{LowDimSearch, RowBatch, ShortlistCounts, ShortlistScratch, ShortlistSearch};
use crate::error::Result;
use crate::host::memory;

/// The rows that are labelled together, which stay in the second-level cache, and the rows of a
/// task, which takes about a millisecond.
pub(super) fn block_and_task(dim: usize, k: usize) -> (usize, usize) {
    let step = 4 * TILE_ROWS;
    // Longer blocks fill the 8-bit shortlist's tiles better, and it holds wide rows as bytes.
    let block = ((3 << 15) / dim / step).clamp(1, if dim <= 64 { 10 } else { 6 }) * step;
    // With few centroids the time goes on reading rows, and this block and the next must both fit.
    let block = if k <= ShortlistSearch::MAX_FEW {
        block.min(((3 << 13) / dim / step).max(1) * step)
    } else {
        block
    };
    // With millions of centroids, a longer block would keep an interrupt waiting.
    let block = block.min(((1 << 33) / (k * dim) / step).max(1) * step);
    let work = block * (dim + 16) * (k + 32);
    // Each block but a task's last fetches the next, so a few go together unless they are slow.
    let blocks = ((1 << 25) / work).max(((1 << 30) / work).clamp(1, 6));
    (block, block * blocks)
}

pub(super) enum CentroidSearch<'a> {
    Direct(DirectSearch<'a>),
    Tiles(TileSearch<'a>),
    LowDim(Box<LowDimSearch>),
    /// With a payoff if its codes are bytes.
    Shortlist(Box<ShortlistSearch<'a>>, Option<Int8Payoff>),
}

/// Whether bytes save more than their wider margin costs, in rough cycles. On tight clusters that
/// lie far apart they do not.
pub(super) struct Int8Payoff {
    dim: i64,
    balance: AtomicI64,
    is_loss: AtomicBool,
}

impl Int8Payoff {
    /// Starts with a sixteenth of what floats would take over `rows` rows and `k` centroids, and
    /// at least a task's worth.
    pub(super) fn new(rows: usize, k: usize, dim: usize) -> Self {
        let allowance = (rows.saturating_mul(k).saturating_mul(dim) / 32 / 16) as i64;
        let allowance = allowance.max(1 << 20);
        Self { dim: dim as i64, balance: allowance.into(), is_loss: false.into() }
    }

    fn record(&self, ShortlistCounts { panels, false_positives }: ShortlistCounts) {
        let gain = panels as i64 * self.dim / 2 - false_positives as i64 * (self.dim / 8 + 30);
        if self.balance.fetch_add(gain, Relaxed) + gain < 0 {
            self.is_loss.store(true, Relaxed);
        }
    }
}

/// One thread's working memory, and the result for its latest block.
pub(super) struct SearchScratch {
    labels: Vec<u32>,
    distances: Vec<f32>,
    method: MethodScratch,
}

enum MethodScratch {
    Tiles(TileScratch),
    None,
    Shortlist(Box<ShortlistScratch>),
}

impl CentroidSearch<'_> {
    /// Room for `len` rows at a time.
    pub(super) fn scratch(&self, len: usize) -> Result<SearchScratch> {
        let method = match self {
            Self::Tiles(search) => MethodScratch::Tiles(TileScratch::new(len, search.dim())?),
            Self::Direct(_) | Self::LowDim(_) => MethodScratch::None,
            Self::Shortlist(search, _) => {
                MethodScratch::Shortlist(ShortlistScratch::new(search, len)?.into())
            }
        };
        let labels = memory::zeroed(len, "labels")?;
        Ok(SearchScratch { labels, distances: memory::zeroed(len, "distances")?, method })
    }

    /// False once 8-bit codes have cost more than they saved. It then stays false.
    pub(super) fn is_paying(&self) -> bool {
        !matches!(self, Self::Shortlist(_, Some(payoff)) if payoff.is_loss.load(Relaxed))
    }

    /// The labels and distances of a batch. Renews its bounds, if it has any.
    pub(super) fn label<'b>(
        &self,
        batch: RowBatch,
        scratch: &'b mut SearchScratch,
    ) -> (&'b [u32], &'b [f32]) {
        let len = batch.rows.len() / self.dim();
        let labels = &mut scratch.labels[..len];
        let distances = &mut scratch.distances[..len];
        match (self, &mut scratch.method) {
            (Self::Direct(search), _) => search.find(batch.rows, batch.next, labels, distances),
            (Self::Tiles(search), MethodScratch::Tiles(scratch)) => {
                search.find(batch.rows, scratch, labels, distances);
            }
            (Self::LowDim(search), _) => {
                if let Some(old) = batch.old {
                    labels.copy_from_slice(old);
                }
                search.find(batch.rows, search.dim(), batch.bounds, labels, distances);
            }
            (Self::Shortlist(search, payoff), MethodScratch::Shortlist(scratch)) => {
                let counts = search.find(batch, scratch, labels, distances);
                if let Some(payoff) = payoff {
                    payoff.record(counts);
                }
            }
            _ => unreachable!("a scratch serves the search that made it"),
        }
        (labels, distances)
    }

    fn dim(&self) -> usize {
        match self {
            Self::Direct(search) => search.dim,
            Self::Tiles(search) => search.dim(),
            Self::LowDim(search) => search.dim(),
            Self::Shortlist(search, _) => search.dim(),
        }
    }
}
