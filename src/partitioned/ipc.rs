//! The IPC handle of a partitioned store, from which a loader's worker fetches as its rank does.
//!
//! It has one [`PartitionedRecord`], and nested handles: for each table its store and its book of
//! owners, if it has one, and then for each mapped peer its stores. Its own rows are the
//! [`Credentials`].

use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

use super::book::Book;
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
    /// Each table's name, and its bounds if its book is of ranges.
    tables: Vec<(String, Option<Vec<i64>>)>,
    /// Each peer, and whether it is mapped.
    peers: Vec<(RankInfo, bool)>,
}

impl Partitioned {
    pub(crate) fn export(&self) -> Result<Vec<u8>> {
        self.ensure_open()?;
        let mut exporter = Exporter::new(HandleKind::Partitioned);
        exporter.add_rows(self.credentials.to_shared()?)?;
        let mut tables = Vec::new();
        for table in &self.catalog.tables {
            exporter.add_record(SectionTag::Nested, &table.store.export()?);
            if let Book::Owners(owners) = &table.book {
                exporter.add_record(SectionTag::Nested, &owners.export()?);
            }
            tables.push((table.name.clone(), table.book.bounds().map(Vec::from)));
        }
        let mut peers = Vec::new();
        for peer in &self.catalog.peers {
            for store in peer.mapped.iter().flatten() {
                exporter.add_record(SectionTag::Nested, &store.export()?);
            }
            peers.push((peer.info.clone(), peer.mapped.is_some()));
        }
        let record = PartitionedRecord { me: self.catalog.me.clone(), tables, peers };
        exporter.add_record(SectionTag::Partitions, &record);
        exporter.finish()
    }

    pub(crate) fn import(handle: &[u8], descriptors: &[RawFd]) -> Result<Self> {
        let importer = Importer::new(handle, HandleKind::Partitioned, descriptors)?;
        let incomplete = || error!(BadFormat, "the handle is damaged: it lacks a section");
        let record: PartitionedRecord =
            importer.records(SectionTag::Partitions).next().ok_or_else(incomplete)??;
        let credentials = Credentials::from_shared(&importer.rows()?)?;
        let mut nested = importer.records::<Vec<u8>>(SectionTag::Nested);
        let mut next_handle = || nested.next().ok_or_else(incomplete)?;

        let mut tables = Vec::new();
        for (name, bounds) in record.tables {
            let store = Store::import(&next_handle()?, descriptors)?;
            let book = match bounds {
                Some(bounds) => Book::new_ranges(&bounds)?,
                None => Book::from_tensor(Tensor::import(&next_handle()?, descriptors)?)?,
            };
            tables.push(PartitionedTable::new(&name, store, book));
        }
        let mut import_mapped = |table: &PartitionedTable| {
            let store = Store::import(&next_handle()?, descriptors)?;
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
        Ok(Self::from_catalog(Catalog::new(tables, record.me, peers), credentials, None))
    }
}
