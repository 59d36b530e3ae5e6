//! Which rows of a store also have a copy in a faster tier: on GPUs, or for a file's, in memory.
//!
//! Of the places that have a row, a GPU uses the first within its reach: a hot copy, the shard that
//! the store was made from, and then the store's own shard. The host uses its cache, and then the file.
//! `tiers.rs` chooses the rows.

use std::ops::Range;
use std::sync::Arc;

use super::shards::Shards;
use crate::dtype::DType;

#[derive(Default)]
pub(super) struct Placement {
    /// The shards that the store was made from, if some are on GPUs. They match its own one to one.
    pub(super) resident: Option<Arc<Shards>>,
    pub(super) hot: Option<HotRows>,
    /// With one, the store's shards are all plain.
    pub(super) cache: Option<HostCache>,
}

/// Copies of the most wanted rows of a store's files, in shared memory.
pub(super) struct HostCache {
    /// They lie end to end.
    pub(super) rows: Shards,
    /// For each row of the store, which of `rows` is its copy, as u32. Without it they are the first.
    pub(super) slots: Option<Shards>,
}

impl HostCache {
    /// The slot of a row that has no copy.
    pub(super) const ABSENT: u32 = u32::MAX;

    pub(super) fn bytes(&self) -> &[u8] {
        self.rows.bytes().unwrap_or_default()
    }

    /// Gives which of our rows is the copy of a row of the store.
    pub(super) fn finder(&self) -> impl Fn(usize) -> Option<usize> {
        let (slots, _) =
            self.slots.as_ref().and_then(Shards::bytes).unwrap_or_default().as_chunks();
        let count = self.rows.len();
        move |row| {
            let slot = slots.get(row).map_or(row, |&slot| u32::from_ne_bytes(slot) as usize);
            (slot < count).then_some(slot)
        }
    }

    fn fits(&self, shards: &Shards) -> bool {
        self.rows.row_bytes() == shards.row_bytes()
            && self.rows.bytes().is_some()
            && self.slots.as_ref().is_none_or(|slots| has_u32_for_each_row(slots, shards))
    }
}

fn has_u32_for_each_row(numbers: &Shards, shards: &Shards) -> bool {
    numbers.dtype() == DType::U32 && numbers.shape() == [shards.len()] && numbers.bytes().is_some()
}

/// Copies of a table's most wanted rows on GPUs.
pub(super) struct HotRows {
    /// Rows of a rank below this have copies.
    pub(super) rows: usize,
    /// The rank of each row, as u32. Without it a row's rank is its number.
    pub(super) ranks: Option<Shards>,
    /// Each group has all the copies. Of its `n` parts, part `r % n` has rank `r` as row `r / n`.
    pub(super) groups: Vec<Vec<Shards>>,
}

impl Placement {
    /// Every list of shards that may have some on a GPU.
    pub(super) fn copies(&self) -> impl Iterator<Item = &Shards> {
        let hot = self.hot.iter().flat_map(|hot| hot.groups.iter().flatten());
        hot.chain(self.resident.as_deref())
    }

    /// Whether a gather that takes these for copies of `shards` stays inside them.
    pub(super) fn fits(&self, shards: &Shards) -> bool {
        let matches = |resident: &Arc<Shards>| {
            let starts = resident.iter().map(|(_, first)| first);
            resident.shape() == shards.shape()
                && resident.row_bytes() == shards.row_bytes()
                && starts.eq(shards.iter().map(|(_, first)| first))
        };
        self.resident.as_ref().is_none_or(matches)
            && self.hot.as_ref().is_none_or(|hot| hot.fits(shards))
            && self.cache.as_ref().is_none_or(|cache| cache.fits(shards))
    }
}

impl HotRows {
    /// The bytes of `ranks`, or none.
    pub(super) fn rank_bytes(&self) -> &[u8] {
        self.ranks.as_ref().and_then(Shards::bytes).unwrap_or_default()
    }

    pub(super) fn rank_of(&self, row: usize) -> usize {
        let (ranks, _) = self.rank_bytes().as_chunks();
        ranks.get(row).map_or(row, |&rank| u32::from_ne_bytes(rank) as usize)
    }

    /// Whether each of those rows of the shards has a copy. A selection may have one twice.
    pub(super) fn has_all(&self, mut rows: Range<usize>) -> bool {
        self.rows >= rows.len() && rows.all(|row| self.rank_of(row) < self.rows)
    }

    fn fits(&self, shards: &Shards) -> bool {
        let part_fits = |parts: &[Shards], i: usize| {
            parts[i].row_bytes() == shards.row_bytes()
                && parts[i].len() == self.rows.saturating_sub(i).div_ceil(parts.len())
        };
        self.groups.iter().all(|parts| (0..parts.len()).all(|i| part_fits(parts, i)))
            && self.ranks.as_ref().is_none_or(|ranks| has_u32_for_each_row(ranks, shards))
    }
}
