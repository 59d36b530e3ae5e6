//! What one rank knows of its job: the tables, itself, and one peer for each other partition.
//!
//! It is fixed once the ranks have connected, but for its counters. Lookups plan against it, and
//! the server's threads share it to answer other ranks.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::borrowed::BorrowedSpans;
use super::names::{canonical, listed};
use super::table::PartitionedTable;
use crate::error::{Result, error};
use crate::table::Store;

/// Who a rank is, and where it answers fetches. The order of the fields is a format.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RankInfo {
    pub(crate) rank: usize,
    pub(crate) partition: usize,
    pub(crate) address: Option<String>,
}

/// The rank that this one asks for another partition's rows.
pub(super) struct Peer {
    pub(super) info: RankInfo,
    /// Its stores, in the order of the tables, if they are mapped into this process.
    pub(super) mapped: Option<Vec<Store>>,
}

/// A count of rows that any thread may add to.
#[derive(Default)]
pub(crate) struct RowCounter(AtomicU64);

impl RowCounter {
    pub(super) fn add(&self, rows: usize) {
        self.0.fetch_add(rows as u64, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Rows that this process has looked up, by where they came from, and rows that it has served.
#[derive(Default)]
pub(crate) struct RowCounters {
    pub(crate) local: RowCounter,
    pub(crate) mapped: RowCounter,
    pub(crate) remote: RowCounter,
    pub(crate) served: RowCounter,
}

pub(super) struct Catalog {
    /// In the order of their names, which is the same on every rank.
    pub(super) tables: Vec<PartitionedTable>,
    pub(super) borrowed: BorrowedSpans,
    pub(super) me: RankInfo,
    /// In the order of their partitions; none has this rank's.
    pub(super) peers: Vec<Peer>,
    pub(super) counters: RowCounters,
}

impl Catalog {
    pub(super) fn new(tables: Vec<PartitionedTable>, me: RankInfo, peers: Vec<Peer>) -> Self {
        let borrowed = BorrowedSpans::of(&tables);
        Self { tables, borrowed, me, peers, counters: RowCounters::default() }
    }

    /// The position of the table with that name.
    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let find = |name: &str| self.tables.binary_search_by(|table| table.name.as_str().cmp(name));
        find(name).or_else(|_| find(&canonical(name))).map_err(|_| {
            let names = listed(self.tables.iter().map(|table| table.name.as_str()));
            error!(BadId, "there is no table '{name}'; the tables are {names}")
        })
    }

    /// The position of the peer that holds `partition`, if any does.
    #[inline]
    pub(super) fn peer_of(&self, partition: i64) -> Option<usize> {
        let partition = usize::try_from(partition).ok()?;
        // Where it stands if the partitions have no gaps, as is usual.
        let guess = partition - usize::from(partition > self.me.partition);
        if self.peers.get(guess).is_some_and(|peer| peer.info.partition == partition) {
            return Some(guess);
        }
        self.peers.binary_search_by_key(&partition, |peer| peer.info.partition).ok()
    }
}
