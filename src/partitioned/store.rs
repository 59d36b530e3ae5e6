//! The partitioned store itself: a rank's catalog, and its two ways to reach remote rows.
//!
//! `connect` and `ipc` make one, and `fetch` starts one-sided lookups on it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::catalog::{Catalog, RankInfo, RowCounters};
use super::credentials::Credentials;
use super::exchange::{ExchangeLookup, Exchanger};
use super::grpc::Network;
use super::table::PartitionedTable;
use crate::error::{Error, Kind, Result, ensure, error};

/// How long a store that is dropped without being closed goes on answering requests in progress.
const DRAIN_ON_DROP: Duration = Duration::from_secs(5);

pub(crate) struct Partitioned {
    pub(super) catalog: Arc<Catalog>,
    pub(super) credentials: Credentials,
    /// As the rank was given it.
    pub(crate) map_same_host: bool,
    /// `None` in a store that was imported from a handle.
    exchanger: Option<Exchanger>,
    pub(super) network: Network,
    closed: AtomicBool,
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

    /// In the order of their names.
    pub(crate) fn tables(&self) -> &[PartitionedTable] {
        &self.catalog.tables
    }

    pub(crate) fn table(&self, name: &str) -> Result<&PartitionedTable> {
        Ok(&self.catalog.tables[self.catalog.position(name)?])
    }

    /// The rank that connected.
    pub(crate) fn info(&self) -> &RankInfo {
        &self.catalog.me
    }

    pub(crate) fn encrypts(&self) -> bool {
        self.credentials.keys.is_some()
    }

    pub(crate) fn counters(&self) -> &RowCounters {
        &self.catalog.counters
    }

    /// Collective. Fills the output of each lookup. A rank whose arguments could not be read joins
    /// with that error.
    pub(crate) fn exchange(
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
    pub(crate) fn decline_exchange(&self, kind: Option<Kind>, message: Option<&str>) -> Result<()> {
        let kind = kind.unwrap_or(Kind::Cancelled);
        let message = message.unwrap_or("it declined the exchange").into();
        self.exchange(Err(Error { kind, message }), std::ptr::null_mut())
    }

    /// Refuses new work, lets fetches in progress to and from this process end for at most
    /// `timeout`, and stops the server and its threads.
    pub(crate) fn close(&self, timeout: Duration) -> Result<()> {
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
