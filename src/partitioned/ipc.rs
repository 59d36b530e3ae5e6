//! The IPC handle of a partitioned store, from which a loader's worker fetches as its rank does.
//!
//! It has one [`PartitionedRecord`], and nested handles: for each table its store and its book, unless
//! the record has all of that, and then for each mapped peer its stores. Its own rows are the
//! [`Credentials`].

use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::book::{Book, BookForm};
use super::catalog::{Catalog, Peer, RankInfo};
use super::credentials::Credentials;
use super::store::Partitioned;
use super::table::PartitionedTable;
use crate::error::{Result, ensure, error};
use crate::table::ipc::{Exporter, Importer, SectionTag};
use crate::table::{Form, HandleKind, Store, Tensor};

/// The order of the fields is the format.
#[derive(Serialize, Deserialize)]
struct PartitionedRecord {
    me: RankInfo,
    /// Each table's name and book.
    tables: Vec<(String, BookRecord)>,
    /// Each peer, and whether it is mapped.
    peers: Vec<(RankInfo, bool)>,
    map_same_host: bool,
}

/// The order of the variants is the format. Those without a value have a nested handle.
#[derive(Serialize, Deserialize)]
enum BookRecord {
    Owners,
    Ranges(Vec<i64>),
    Hashed(Vec<u32>),
    Sparse,
}

fn export_book(book: &Book, exporter: &mut Exporter) -> Result<BookRecord> {
    Ok(match &book.0 {
        BookForm::Owners(owners) => {
            exporter.add_record(SectionTag::Nested, &owners.export()?);
            BookRecord::Owners
        }
        BookForm::Ranges(bounds) => BookRecord::Ranges(bounds.to_vec()),
        BookForm::Hashed(buckets) => BookRecord::Hashed(buckets.to_vec()),
        BookForm::Sparse(owners) => {
            exporter.add_record(SectionTag::Nested, &owners.export()?);
            BookRecord::Sparse
        }
    })
}

impl Partitioned {
    /// An IPC handle, from which a worker process on this machine fetches as this rank does.
    pub fn export(&self) -> Result<Vec<u8>> {
        self.ensure_open()?;
        let mut exporter = Exporter::new(HandleKind::Partitioned);
        exporter.add_rows(self.credentials.to_shared()?)?;
        let mut tables = Vec::new();
        for table in &self.catalog.tables {
            exporter.add_record(SectionTag::Nested, &table.store.export()?);
            tables.push((table.name.clone(), export_book(&table.book, &mut exporter)?));
        }
        let mut peers = Vec::new();
        for peer in &self.catalog.peers {
            for store in peer.mapped.iter().flatten() {
                exporter.add_record(SectionTag::Nested, &store.export()?);
            }
            peers.push((peer.info.clone(), peer.mapped.is_some()));
        }
        let me = self.catalog.me.clone();
        let record = PartitionedRecord { me, tables, peers, map_same_host: self.map_same_host };
        exporter.add_record(SectionTag::Partitions, &record);
        exporter.finish()
    }

    /// The store of a handle that [`export`](Self::export) gave. It can fetch, but not exchange.
    pub fn import(handle: &[u8]) -> Result<Arc<Self>> {
        Self::import_with(handle, &[]).map(Arc::new)
    }

    pub(crate) fn import_with(handle: &[u8], descriptors: &[RawFd]) -> Result<Self> {
        let importer = Importer::new(handle, HandleKind::Partitioned, descriptors)?;
        let incomplete = || error!(BadFormat, "the handle is damaged: it lacks a section");
        let record: PartitionedRecord =
            importer.records(SectionTag::Partitions).next().ok_or_else(incomplete)??;
        let credentials = Credentials::from_shared(&importer.rows()?)?;
        let mut nested = importer.records::<Vec<u8>>(SectionTag::Nested);
        let mut next_handle = || nested.next().ok_or_else(incomplete)?;

        let mut tables = Vec::new();
        for (name, book) in record.tables {
            let store = Store::import_with(&next_handle()?, descriptors)?;
            let book = match book {
                BookRecord::Owners => {
                    Book::from_tensor(Tensor::import_with(&next_handle()?, descriptors)?)?
                }
                BookRecord::Ranges(bounds) => Book::new_ranges(&bounds)?,
                BookRecord::Hashed(buckets) => Book::from_buckets(buckets)?,
                BookRecord::Sparse => {
                    Book::from_store(Store::import_with(&next_handle()?, descriptors)?)?
                }
            };
            tables.push(PartitionedTable::new(&name, store, book));
        }
        let mut import_mapped = |table: &PartitionedTable| {
            let store = Store::import_with(&next_handle()?, descriptors)?;
            let alike = store.row_bytes_as(Form::Stored) == table.stored_row_bytes();
            ensure!(alike, BadFormat, "the handle is damaged: its stores differ in width");
            Ok(store)
        };
        let mut peers = Vec::new();
        for (info, is_mapped) in record.peers {
            let mapped = match is_mapped {
                true => Some(tables.iter().map(&mut import_mapped).collect::<Result<_>>()?),
                false => None,
            };
            peers.push(Peer { info, mapped });
        }
        let catalog = Catalog::new(tables, record.me, peers);
        Ok(Self::from_catalog(catalog, credentials, record.map_same_host, None))
    }
}
