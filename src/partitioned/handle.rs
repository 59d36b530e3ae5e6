//! The IPC handle of a partitioned store, from which a loader's worker fetches as its rank does.
//!
//! It has one [`Record`], and nested handles: for each table its store and its book of owners, if
//! it has one, and then for each mapped peer its stores. Its own rows are the
//! [`Credentials`].

use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::borrowed::Borrowed;
use super::credentials::Credentials;
use super::grpc::Network;
use super::{Book, Member, Partitioned, Peer, Table};
use crate::error::{Result, ensure, error};
use crate::table::Store;
use crate::table::Tensor;
use crate::table::ipc::{Exporter, Importer, SectionTag};
use crate::table::{Form, HandleKind};

/// The order of the fields here and in [`Member`] is the format.
#[derive(Serialize, Deserialize)]
struct Record {
    me: Member,
    /// Each table's name, and its bounds if its book is of ranges.
    tables: Vec<(String, Option<Vec<i64>>)>,
    /// Each peer, and whether it is mapped.
    peers: Vec<(Member, bool)>,
}

impl Partitioned {
    pub(crate) fn export(&self) -> Result<Vec<u8>> {
        self.ensure_open()?;
        let mut exporter = Exporter::new(HandleKind::Partitioned);
        exporter.add_rows(self.credentials.to_shared()?)?;
        let mut tables = Vec::new();
        for Table { name, store, book, .. } in self.tables.iter() {
            exporter.add_record(SectionTag::Nested, &store.export()?);
            tables.push(match book {
                Book::Ranges(bounds) => (name.clone(), Some(bounds.to_vec())),
                Book::Owners(owners) => {
                    exporter.add_record(SectionTag::Nested, &owners.export()?);
                    (name.clone(), None)
                }
            });
        }
        for store in self.peers.iter().flat_map(|peer| peer.mapped.iter().flatten()) {
            exporter.add_record(SectionTag::Nested, &store.export()?);
        }
        let peers = self.peers.iter().map(|peer| (peer.member.clone(), peer.mapped.is_some()));
        let record = Record { me: self.me.clone(), tables, peers: peers.collect() };
        exporter.add_record(SectionTag::Partitions, &record);
        exporter.finish()
    }

    pub(crate) fn import(handle: &[u8], descriptors: &[RawFd]) -> Result<Self> {
        let importer = Importer::new(handle, HandleKind::Partitioned, descriptors)?;
        let incomplete = || error!(BadFormat, "the handle is damaged: it lacks a section");
        let record = importer.records(SectionTag::Partitions).next().ok_or_else(incomplete)?;
        let Record { me, tables, peers } = record?;
        let credentials = Credentials::from_shared(&importer.rows()?)?;
        let mut nested = importer.records::<Vec<u8>>(SectionTag::Nested);
        let mut next = || nested.next().ok_or_else(incomplete)?;

        let tables = tables.into_iter().map(|(name, bounds)| {
            let store = Store::import(&next()?, descriptors)?;
            let book = match bounds {
                Some(bounds) => Book::from_bounds(&bounds),
                None => Book::from_table(Tensor::import(&next()?, descriptors)?),
            };
            Ok(Table::new(name, store, book?))
        });
        let tables = tables.collect::<Result<Arc<[Table]>>>()?;
        let mut map = |table: &Table| {
            let store = Store::import(&next()?, descriptors)?;
            let alike = store.row_bytes_as(Form::Stored) == table.row_bytes();
            ensure!(alike, BadFormat, "the handle is damaged: its stores differ in width");
            Ok(store)
        };
        let peers = peers.into_iter().map(|(member, mapped)| {
            let mapped = mapped.then(|| tables.iter().map(&mut map).collect()).transpose()?;
            Ok(Peer { member, mapped })
        });
        let peers = peers.collect::<Result<_>>()?;
        let (network, counters, closed) = (Network::new(), Arc::default(), false.into());
        let borrowed = Borrowed::of(&tables);
        Ok(Self {
            tables,
            borrowed,
            me,
            peers,
            credentials,
            group: None,
            network,
            counters,
            closed,
        })
    }
}
