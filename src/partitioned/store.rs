//! The partitioned store itself: a rank's catalog, and its two ways to reach remote rows.
//!
//! `connect` and `ipc` make one, and `fetch` starts one-sided lookups on it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::catalog::{Catalog, RankInfo};
use super::credentials::Credentials;
use super::exchange::{ExchangeLookup, Exchanger};
use super::grpc::Network;
use super::table::PartitionedTable;
use crate::cuda::Stream;
use crate::error::{Error, Result, ensure, error};

/// How long a store that is dropped without being closed goes on answering requests in progress.
const DRAIN_ON_DROP: Duration = Duration::from_secs(5);

/// Named tables whose rows are spread over the ranks of a job. Any rank can look up any row, by a
/// collective [`exchange`](Self::exchange) or a one-sided [`fetch`](Self::fetch).
///
/// ```
/// use std::time::Duration;
/// use rowfeed::{Book, Comm, Partitioned, PartitionedOptions, PartitionedTable};
/// use rowfeed::{Store, StoreOptions, Tensor};
/// use rowfeed::{GatherOptions, Stream};
///
/// let rows = Store::new(&Tensor::new(&[10, 11, 12])?, &StoreOptions::default())?;
/// let table = PartitionedTable::new("x", rows, Book::new_ranges(&[0, 3])?);
/// let parts = Partitioned::new(vec![table], &Comm::alone(), PartitionedOptions::default())?;
///
/// let timeout = Duration::from_secs(60);
/// let fetch = parts.fetch("x", &[2], &GatherOptions::default(), timeout, Stream::default())?;
/// let mut out = [0];
/// fetch.read(&mut out, Stream::default())?;
/// assert_eq!(out, [12]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Partitioned {
    pub(super) catalog: Arc<Catalog>,
    pub(super) credentials: Credentials,
    /// As the rank was given it.
    pub(crate) map_same_host: bool,
    /// `None` in a store that was imported from a handle.
    exchanger: Option<Exchanger>,
    pub(super) network: Network,
    closed: AtomicBool,
}

/// Who a rank is, and how many rows it has looked up and served.
///
/// ```
/// # use rowfeed::{Book, Comm, Partitioned, PartitionedOptions, PartitionedTable};
/// # use rowfeed::{Store, StoreOptions, Tensor};
/// # let rows = Store::new(&Tensor::new(&[10, 11, 12])?, &StoreOptions::default())?;
/// # let table = PartitionedTable::new("x", rows, Book::new_ranges(&[0, 3])?);
/// # let parts = Partitioned::new(vec![table], &Comm::alone(), PartitionedOptions::default())?;
/// assert_eq!(parts.stats().remote_rows, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionedStats {
    /// The rank that joined the store.
    pub rank: usize,
    /// The partition that it holds.
    pub partition: usize,
    /// Where it answers fetches, if it listens.
    pub address: Option<String>,
    /// Rows that this process has found in its own partition.
    pub local_rows: u64,
    /// Rows that it has read in place from other ranks on this machine.
    pub mapped_rows: u64,
    /// Rows that have come to it over the network.
    pub remote_rows: u64,
    /// Rows that it has sent to other ranks.
    pub served_rows: u64,
}

impl Partitioned {
    pub(super) fn from_catalog(
        catalog: Catalog,
        credentials: Credentials,
        map_same_host: bool,
        exchanger: Option<Exchanger>,
    ) -> Self {
        Self {
            catalog: Arc::new(catalog),
            credentials,
            map_same_host,
            exchanger,
            network: Network::new(),
            closed: AtomicBool::new(false),
        }
    }

    /// The tables, in the order of their names.
    pub fn tables(&self) -> &[PartitionedTable] {
        &self.catalog.tables
    }

    /// The table of that name.
    pub fn table(&self, name: &str) -> Result<&PartitionedTable> {
        Ok(&self.catalog.tables[self.catalog.position(name)?])
    }

    /// The rank that connected.
    pub(crate) fn info(&self) -> &RankInfo {
        &self.catalog.me
    }

    pub(crate) fn encrypts(&self) -> bool {
        self.credentials.keys.is_some()
    }

    /// Who this rank is, and how many rows it has looked up and served.
    pub fn stats(&self) -> PartitionedStats {
        let RankInfo { rank, partition, address } = self.info().clone();
        let counters = &self.catalog.counters;
        PartitionedStats {
            rank,
            partition,
            address,
            local_rows: counters.local.get(),
            mapped_rows: counters.mapped.get(),
            remote_rows: counters.remote.get(),
            served_rows: counters.served.get(),
        }
    }

    /// Collective. Fills the output of each lookup. Each rank asks for its own ids, or for none.
    pub fn exchange(&self, lookups: Vec<ExchangeLookup>, stream: Stream) -> Result<()> {
        self.exchange_or_decline(Ok(lookups), stream.raw())
    }

    /// [`Self::exchange`]. A rank whose arguments could not be read joins with that error.
    pub(crate) fn exchange_or_decline(
        &self,
        lookups: Result<Vec<ExchangeLookup>>,
        raw_stream: *mut c_void,
    ) -> Result<()> {
        let exchanger = self.exchanger.as_ref().ok_or_else(|| {
            error!(InvalidArgument, "a store made from a handle cannot exchange; use fetch here")
        })?;
        let lookups = lookups.and_then(|lookups| self.ensure_open().map(|()| lookups));
        exchanger.exchange(&self.catalog, lookups, raw_stream)
    }

    /// Collective. Takes the place of an exchange, which then fails on all ranks, this one too.
    pub fn decline_exchange(&self, error: Error) -> Result<()> {
        self.exchange_or_decline(Err(error), std::ptr::null_mut())
    }

    /// Refuses new work, lets fetches in progress to and from this process end for at most
    /// `timeout`, and stops the server and its threads.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        self.closed.store(true, Ordering::Relaxed);
        self.network.close(timeout)
    }

    pub(super) fn ensure_open(&self) -> Result<()> {
        let closed = self.closed.load(Ordering::Relaxed);
        ensure!(!closed, InvalidArgument, "the partitioned store is closed");
        Ok(())
    }
}

impl Drop for Partitioned {
    fn drop(&mut self) {
        // An interrupt only cuts the wait short.
        let _ = self.close(DRAIN_ON_DROP);
    }
}
