//! One pass's search for the nearest centroids, by whichever method was chosen.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use crate::distance::{Batch, Effort, Narrow, Nearest, Scratch, Screen, Sheet, TILE_ROWS};
use crate::error::Result;
use crate::host::memory;

/// The rows that are labelled together, which stay in the second-level cache, and the rows of a
/// task, which takes about a millisecond.
pub(super) fn block_and_task(dim: usize, k: usize) -> (usize, usize) {
    let step = 4 * TILE_ROWS;
    // Longer blocks fill the screen's tiles better, and it holds wide rows as bytes.
    let block = ((3 << 15) / dim / step).clamp(1, if dim <= 64 { 10 } else { 6 }) * step;
    // With millions of centroids, a longer block would keep an interrupt waiting.
    let block = block.min(((1 << 33) / (k * dim) / step).max(1) * step);
    let work = block * (dim + 16) * (k + 32);
    // Each block but a task's last fetches the next, so a few go together unless they are slow.
    let blocks = ((1 << 25) / work).max(((1 << 30) / work).clamp(1, 6));
    (block, block * blocks)
}

pub(super) enum Search<'a> {
    Tiles(Nearest<'a>),
    Narrow(Box<Narrow>),
    /// With an account if the screen is of bytes.
    Screen(Box<Screen<'a>>, Option<Account>),
}

/// Whether bytes save more than their wider margin costs, in rough cycles. On tight clusters that
/// lie far apart they do not.
pub(super) struct Account {
    dim: i64,
    balance: AtomicI64,
    overdrawn: AtomicBool,
}

impl Account {
    /// Starts with a sixteenth of what floats would take over `rows` rows and `k` centroids, and
    /// at least a task's worth.
    pub(super) fn new(rows: usize, k: usize, dim: usize) -> Self {
        let credit = (rows.saturating_mul(k).saturating_mul(dim) / 32 / 16) as i64;
        let credit = credit.max(1 << 20);
        Self { dim: dim as i64, balance: credit.into(), overdrawn: false.into() }
    }

    fn enter(&self, Effort { panels, rivals }: Effort) {
        let gain = panels as i64 * self.dim / 3 - rivals as i64 * (self.dim / 8 + 30);
        if self.balance.fetch_add(gain, Relaxed) + gain < 0 {
            self.overdrawn.store(true, Relaxed);
        }
    }
}

/// One thread's working memory, and the result for its latest block.
pub(super) struct Block {
    labels: Vec<u32>,
    distances: Vec<f32>,
    room: Room,
}

enum Room {
    Tiles(Scratch),
    Narrow,
    Screen(Sheet),
}

impl Search<'_> {
    /// Room for `len` rows at a time.
    pub(super) fn block(&self, len: usize) -> Result<Block> {
        let room = match self {
            Self::Tiles(nearest) => Room::Tiles(Scratch::new(len, nearest.dim())?),
            Self::Narrow(_) => Room::Narrow,
            Self::Screen(screen, _) => Room::Screen(screen.sheet(len)?),
        };
        let labels = memory::zeroed(len, "labels")?;
        Ok(Block { labels, distances: memory::zeroed(len, "distances")?, room })
    }

    /// Once false, always false.
    pub(super) fn is_paying(&self) -> bool {
        !matches!(self, Self::Screen(_, Some(account)) if account.overdrawn.load(Relaxed))
    }

    /// The labels and distances of a batch. Renews its bounds, if it has any.
    pub(super) fn label<'b>(&self, batch: Batch, block: &'b mut Block) -> (&'b [u32], &'b [f32]) {
        let len = batch.rows.len() / self.dim();
        let (labels, distances) = (&mut block.labels[..len], &mut block.distances[..len]);
        match (self, &mut block.room) {
            (Self::Tiles(nearest), Room::Tiles(scratch)) => {
                nearest.find(batch.rows, scratch, labels, distances);
            }
            (Self::Narrow(narrow), _) => {
                batch.old.inspect(|old| labels.copy_from_slice(old));
                narrow.find(batch.rows, narrow.dim(), batch.bounds, labels, distances);
            }
            (Self::Screen(screen, account), Room::Screen(sheet)) => {
                let effort = screen.find(batch, sheet, labels, distances);
                account.iter().for_each(|account| account.enter(effort));
            }
            _ => unreachable!("a block serves the search that made it"),
        }
        (labels, distances)
    }

    fn dim(&self) -> usize {
        match self {
            Self::Tiles(nearest) => nearest.dim(),
            Self::Narrow(narrow) => narrow.dim(),
            Self::Screen(screen, _) => screen.dim(),
        }
    }
}
