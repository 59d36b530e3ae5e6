//! What the GPU needs in order to find the source of an id: the books, and who holds each partition.
//!
//! Each is copied when it is first needed, and stays while the partitioned store lives.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use bytemuck::Zeroable;

use super::kernels::{BookArguments, BookKind, NO_SOURCE};
use crate::cuda::{Context, DeviceMemory};
use crate::error::Result;
use crate::partitioned::book::{Book, BookForm};
use crate::partitioned::catalog::{Catalog, Peer};
use crate::table::{GpuIds, GpuTable};

/// The peers in the order of their sources. Source 0 is the local store, so the first is source 1.
pub(super) fn peers_by_source(catalog: &Catalog) -> impl Iterator<Item = &Peer> {
    let mapped = catalog.peers.iter().filter(|peer| peer.mapped.is_some());
    mapped.chain(catalog.peers.iter().filter(|peer| peer.mapped.is_none()))
}

/// A book as a kernel reads it.
pub(super) struct GpuBook {
    pub(super) arguments: BookArguments,
    _ids: Option<GpuTable>,
}

/// All are on the engine's GPU.
#[derive(Default)]
pub(in crate::partitioned::exchange) struct GpuBooks {
    /// By the addresses of a book's bytes, so that tables that share a book share its copy.
    entries: HashMap<Range<usize>, DeviceMemory>,
    sources: Option<DeviceMemory>,
}

impl GpuBooks {
    pub(super) fn book(&mut self, context: &Context, book: &Book) -> Result<GpuBook> {
        let (kind, width) = match &book.0 {
            BookForm::Owners(entries) => (BookKind::Owners, entries.row_bytes()),
            BookForm::Ranges(_) => (BookKind::Ranges, size_of::<i64>()),
            BookForm::Hashed(_) => (BookKind::Hashed, size_of::<u32>()),
            BookForm::Sparse(entries) => (BookKind::Sparse, entries.row_bytes()),
        };
        let ids = match &book.0 {
            BookForm::Sparse(entries) => Some(entries.on_gpu(context)?),
            _ => None,
        };
        if let BookForm::Owners(entries) = &book.0 {
            entries.ensure_unchanged()?;
        }
        let bytes = book.bytes();
        let start = bytes.as_ptr().addr();
        let copy = match self.entries.entry(start..start + bytes.len()) {
            Entry::Occupied(copied) => copied.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(context.upload(bytes, "a partition book")?),
        };
        let arguments = BookArguments {
            kind: kind as u64,
            entries: GpuIds::packed(copy.address, bytes.len() / width, width),
            ids: ids.as_ref().map_or(Zeroable::zeroed(), GpuTable::arguments),
        };
        Ok(GpuBook { arguments, _ids: ids })
    }

    /// The source of each partition, as a `u32`.
    pub(super) fn sources(
        &mut self,
        context: &Context,
        catalog: &Catalog,
    ) -> Result<&DeviceMemory> {
        if let Some(ref sources) = self.sources {
            return Ok(sources);
        }
        let last_peer = catalog.peers.last().map_or(0, |peer| peer.info.partition);
        let mut sources = vec![NO_SOURCE; last_peer.max(catalog.me.partition) + 1];
        sources[catalog.me.partition] = 0;
        for (source, peer) in (1..).zip(peers_by_source(catalog)) {
            sources[peer.info.partition] = source;
        }
        Ok(self.sources.insert(context.upload(bytemuck::cast_slice(&sources), "a partition book")?))
    }
}
