//! Tables whose rows are spread over ranks.
//!
//! Every store, local or not, is asked by global id and answers through its own id map. A book
//! only picks whom to ask, so books that disagree can cause an error but never a wrong row.

mod assemble;
mod book;
mod borrowed;
mod connect;
mod credentials;
mod exchange;
mod fetch;
mod fetch_queue;
pub(crate) mod folders;
#[cfg_attr(not(feature = "grpc"), path = "offline.rs")]
mod grpc;
mod handle;
mod plan;
mod watched;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::book::Book;
use self::borrowed::Borrowed;
pub(crate) use self::connect::{Options, Part};
use self::credentials::Credentials;
use self::exchange::Group;
pub(crate) use self::exchange::Lookup;
pub(crate) use self::fetch::Fetch;
pub(crate) use self::fetch_queue::FetchQueue;
use self::grpc::Network;
use crate::error::{Result, ensure, error};
use crate::table::{Form, Store};

/// How long a store that is dropped without being closed goes on answering requests in progress.
const DRAIN_ON_DROP: Duration = Duration::from_secs(5);

/// What this process holds of one table.
pub(crate) struct Table {
    name: String,
    /// The ids that the book covers, then the shape of a row.
    shape: Vec<usize>,
    store: Store,
    book: Book,
}

impl Table {
    fn new(name: String, store: Store, book: Book) -> Self {
        Self { name, shape: [&[book.len()], &store.shape()[1..]].concat(), store, book }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// Of a row as it is stored, and so as it crosses between ranks.
    pub(crate) fn row_bytes(&self) -> usize {
        self.store.row_bytes_as(Form::Stored)
    }

    /// The local row of each id that another rank asks for.
    fn rows_for_peer(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let rows = self.store.find_rows(ids)?;
        match rows.iter().position(|&row| row < 0) {
            None => Ok(rows),
            Some(i) => Err(error!(
                BadId,
                "table '{}': the asking rank's book gives id {} to this rank's partition, but its \
                 store does not hold it",
                self.name,
                ids[i]
            )),
        }
    }
}

/// Who a rank is, and where it answers fetches.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) rank: usize,
    pub(crate) partition: usize,
    pub(crate) address: Option<String>,
}

/// The rank that this one asks for another partition's rows.
struct Peer {
    member: Member,
    /// Its stores, in the order of the tables, if they are mapped into this process.
    mapped: Option<Vec<Store>>,
}

/// Rows that this process has looked up and served.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) local_rows: AtomicU64,
    pub(crate) mapped_rows: AtomicU64,
    pub(crate) remote_rows: AtomicU64,
    pub(crate) served_rows: AtomicU64,
}

fn count(counter: &AtomicU64, rows: usize) {
    counter.fetch_add(rows as u64, Ordering::Relaxed);
}

pub(crate) struct Partitioned {
    /// In the order of their names, which is the same on every rank.
    tables: Arc<[Table]>,
    borrowed: Borrowed,
    me: Member,
    /// In the order of their partitions; none has this rank's.
    peers: Vec<Peer>,
    credentials: Credentials,
    /// `None` in a store that was imported from a handle.
    group: Option<Group>,
    network: Network,
    counters: Arc<Counters>,
    closed: AtomicBool,
}

impl Partitioned {
    pub(crate) fn tables(&self) -> &[Table] {
        &self.tables
    }

    pub(crate) fn member(&self) -> &Member {
        &self.me
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The position of the table with that name.
    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.tables.binary_search_by(|table| table.name().cmp(name)).map_err(|_| {
            let names = listed(self.tables.iter().map(Table::name));
            error!(BadId, "there is no table '{name}'; the tables are {names}")
        })
    }

    fn ensure_open(&self) -> Result<()> {
        let closed = self.closed.load(Ordering::Relaxed);
        ensure!(!closed, InvalidArgument, "the partitioned store is closed");
        Ok(())
    }

    /// Refuses new work, lets fetches in progress to and from this process end for at most
    /// `patience`, and stops the server and its threads.
    pub(crate) fn close(&self, patience: Duration) -> Result<()> {
        self.closed.store(true, Ordering::Relaxed);
        self.network.close(patience)
    }
}

impl Drop for Partitioned {
    fn drop(&mut self) {
        // An interrupt only cuts the wait short.
        let _ = self.close(DRAIN_ON_DROP);
    }
}

/// Where each of these lengths starts, if they lie end to end.
fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    lengths.scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect()
}

/// Names for a message.
fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 20;
    let more = if names.len() > SHOWN { ", ..." } else { "" };
    let quoted = Vec::from_iter(names.take(SHOWN).map(|name| format!("'{name}'")));
    format!("{}{more}", quoted.join(", "))
}

#[cfg(test)]
mod tests;
