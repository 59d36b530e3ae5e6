//! IPC handles: short byte strings from which another process maps the same rows.
//!
//! A handle names each place that holds rows, and has a section for each part of the table: its
//! shards, its selection, its codec, its ids and its faster tiers. `format` has the bytes of a handle, and
//! `places` how another process reaches what one names.

mod format;
mod places;

use std::os::fd::RawFd;
use std::sync::Arc;

pub(crate) use self::format::{Exporter, Importer, SectionTag, descriptors, is_likely};
use super::Table;
use super::codec::Codec;
use super::id_map::{IdMap, IdMapKind};
use super::ids::Ids;
use super::kind::HandleKind;
use super::placement::{HostCache, HotRows, Placement};
use super::selection::Selection;
use super::shards::Shards;
use super::store::Store;
use super::string_ids::StringIds;
use super::tensor::Tensor;
use crate::error::{Result, ensure};

const STRING_ID_TAGS: [SectionTag; 3] =
    [SectionTag::IdText, SectionTag::IdOffsets, SectionTag::IdBuckets];

impl Exporter {
    /// Adds the rows of a plain tensor as the handle's own.
    pub(crate) fn add_rows(&mut self, rows: &Tensor) -> Result<()> {
        self.add(SectionTag::Rows, &rows.shards)
    }
}

impl Importer {
    /// What [`Exporter::add_rows`] added.
    pub(crate) fn rows(&self) -> Result<Tensor> {
        self.own_shards().map(Tensor::from)
    }
}

impl Table {
    /// An IPC handle: a few bytes from which any process of this user maps the same rows, for as
    /// long as this table lives.
    ///
    /// Borrowed rows are first copied to shared memory, and from then on this table reads that copy
    /// too.
    pub fn export(&self) -> Result<Vec<u8>> {
        self.ensure_alive()?;
        let mut exporter = Exporter::new(self.kind);
        exporter.add(SectionTag::Rows, &self.shards)?;
        if let Some(codec) = &self.codec {
            exporter.add_record(SectionTag::Codec, &codec.record());
        }
        if let Some(selection) = &self.selection {
            exporter.add(SectionTag::Selection, selection.entries())?;
        }
        if let Some(ids) = &self.ids {
            export_ids(ids, &mut exporter)?;
        }
        if let Some(resident) = &self.placement.resident {
            exporter.add(SectionTag::GpuRows, resident)?;
        }
        if let Some(hot) = &self.placement.hot {
            export_hot_rows(hot, &mut exporter)?;
        }
        if let Some(cache) = &self.placement.cache {
            exporter.add(SectionTag::CachedRows, &cache.rows)?;
            if let Some(slots) = &cache.slots {
                exporter.add(SectionTag::CacheSlots, slots)?;
            }
        }
        exporter.finish()
    }

    fn import(kind: HandleKind, handle: &[u8], passed: &[RawFd]) -> Result<Arc<Self>> {
        let importer = Importer::new(handle, kind, passed)?;
        let shards = importer.own_shards()?;
        let selection = importer.shards(SectionTag::Selection)?;
        let selection =
            selection.map(|entries| Selection::from_entries(entries, &shards)).transpose()?;
        let ids = import_ids(&importer, selection.as_ref().map_or(shards.len(), Selection::len))?;
        let placement = Placement {
            resident: importer.shards(SectionTag::GpuRows)?.map(Arc::new),
            hot: import_hot_rows(&importer)?,
            cache: match importer.shards(SectionTag::CachedRows)? {
                Some(rows) => {
                    Some(HostCache { rows, slots: importer.shards(SectionTag::CacheSlots)? })
                }
                None => None,
            },
        };
        let is_whole = match kind {
            HandleKind::Store => placement.fits(&shards),
            _ => ids.is_none() && placement.cache.is_none() && placement.copies().next().is_none(),
        };
        ensure!(
            is_whole,
            BadFormat,
            "the handle is damaged: its copies of rows do not match its table"
        );
        let codec = match importer.records(SectionTag::Codec).next() {
            Some(record) => {
                Some(Codec::from_record(&record?, &shards).map_err(|e| e.about("the handle"))?)
            }
            None => None,
        };
        let table = Self {
            ids,
            placement: Arc::new(placement),
            ..Self::new(kind, Arc::new(shards), codec, selection)
        };
        table.ensure_alive()?;
        Ok(Arc::new(table))
    }
}

impl Tensor {
    /// Maps the rows of a handle that a tensor's [`export`](Table::export) gave.
    pub fn import(handle: &[u8]) -> Result<Self> {
        Self::import_with(handle, &[])
    }

    /// `passed` are this process's copies of the handle's [`descriptors`], if it needs them.
    pub(crate) fn import_with(handle: &[u8], passed: &[RawFd]) -> Result<Self> {
        Table::import(HandleKind::Tensor, handle, passed).map(Self)
    }
}

impl Store {
    /// Maps the rows and the ids of a handle that a store's [`export`](Table::export) gave.
    pub fn import(handle: &[u8]) -> Result<Self> {
        Self::import_with(handle, &[])
    }

    /// As [`Tensor::import_with`].
    pub(crate) fn import_with(handle: &[u8], passed: &[RawFd]) -> Result<Self> {
        Table::import(HandleKind::Store, handle, passed).map(Self)
    }
}

fn export_ids(ids: &Ids, exporter: &mut Exporter) -> Result<()> {
    match ids {
        Ids::Integers(id_map) => {
            let is_sparse = id_map.kind() == IdMapKind::Sparse;
            let tag = if is_sparse { SectionTag::SparseMap } else { SectionTag::DenseMap };
            exporter.add(tag, id_map.entries())
        }
        Ids::Strings(StringIds { text, offsets, buckets }) => {
            let mut parts = STRING_ID_TAGS.into_iter().zip([text, offsets, buckets]);
            parts.try_for_each(|(tag, part)| exporter.add(tag, part))
        }
    }
}

fn import_ids(importer: &Importer, rows: usize) -> Result<Option<Ids>> {
    if let Some(entries) = importer.shards(SectionTag::DenseMap)? {
        return Ok(Some(Ids::Integers(IdMap::from_dense(Arc::new(entries), rows)?)));
    }
    if let Some(entries) = importer.shards(SectionTag::SparseMap)? {
        return Ok(Some(Ids::Integers(IdMap::from_sparse(Arc::new(entries), rows)?)));
    }
    let [text, offsets, buckets] = STRING_ID_TAGS.map(|tag| importer.shards(tag));
    let (Some(text), Some(offsets), Some(buckets)) = (text?, offsets?, buckets?) else {
        return Ok(None);
    };
    Ok(Some(Ids::Strings(StringIds::from_exported([text, offsets, buckets], rows)?)))
}

fn export_hot_rows(hot: &HotRows, exporter: &mut Exporter) -> Result<()> {
    if let Some(ranks) = &hot.ranks {
        exporter.add(SectionTag::HotRanks, ranks)?;
    }
    for (parts, group) in hot.groups.iter().zip(0..) {
        for (part, position) in parts.iter().zip(0..) {
            exporter.add(SectionTag::HotPart(group, position), part)?;
        }
    }
    Ok(())
}

fn import_hot_rows(importer: &Importer) -> Result<Option<HotRows>> {
    let mut groups = Vec::new();
    loop {
        let group = groups.len() as u32;
        let mut parts = Vec::new();
        while let Some(part) = importer.shards(SectionTag::HotPart(group, parts.len() as u32))? {
            parts.push(part);
        }
        if parts.is_empty() {
            break;
        }
        groups.push(parts);
    }
    let Some(first) = groups.first() else { return Ok(None) };
    let rows = first.iter().map(Shards::len).sum();
    Ok(Some(HotRows { rows, ranks: importer.shards(SectionTag::HotRanks)?, groups }))
}
