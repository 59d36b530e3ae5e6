//! The feature store: a table whose rows are looked up by id.
//!
//! A store is made from a tensor in three steps: its ids get a map, its rows get their storage, and
//! the hottest get copies in faster tiers. It always has every row on the host, so that a lookup
//! into host memory never calls CUDA. What it shares with tensors is on the [`Table`] that it
//! dereferences to.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Table;
use super::codec::Storage;
use super::gpu::views::GpuStats;
use super::id_map::IdMap;
use super::kind::HandleKind;
use super::placement::Placement;
use super::shard::Place;
use super::shards::Shards;
use super::tensor::Tensor;
use super::tiers::Tiers;
use crate::array::Array;
use crate::error::{Result, ensure, error};

/// An immutable table whose rows are looked up by id. A clone shares the rows and the counters.
#[derive(Clone)]
pub(crate) struct Store(pub(super) Arc<Table>);

impl Deref for Store {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

#[derive(Default)]
pub(crate) struct StoreOptions<'a> {
    /// `id2index[id]` is the row of `id`, or negative if it has none.
    pub(crate) id2index: Option<Array<'a>>,
    /// `ids[row]` is the id of `row`.
    pub(crate) ids: Option<Array<'a>>,
    /// A store of as many rows, whose map is shared.
    pub(crate) ids_from: Option<&'a Store>,
    pub(crate) tiers: Tiers<'a>,
    pub(crate) storage: Option<Storage>,
}

impl StoreOptions<'_> {
    /// The map that these options give to a table of that many rows.
    pub(super) fn id_map(&self, rows: usize) -> Result<Option<IdMap>> {
        if let Some(other) = self.ids_from {
            ensure!(
                self.id2index.is_none() && self.ids.is_none(),
                InvalidArgument,
                "both ids_from and an id map are given; pass one of them"
            );
            let count = other.len();
            ensure!(
                count == rows,
                InvalidArgument,
                "ids_from is a store of {count} rows, but the table has {rows}"
            );
            return Ok(other.id_map.clone());
        }
        match (&self.id2index, &self.ids) {
            (None, None) => Ok(None),
            (Some(id2index), None) => IdMap::dense(id2index, rows).map(Some),
            (None, Some(ids)) => IdMap::sparse(ids, rows).map(Some),
            _ => Err(error!(InvalidArgument, "both id2index and ids are given; pass one of them")),
        }
    }
}

/// An id map as files hold it.
pub(crate) enum StoredIds {
    /// The row of each id.
    Id2Index(Tensor),
    /// The id of each row.
    Ids(Tensor),
}

impl StoredIds {
    pub(super) fn into_id_map(self, rows: usize) -> Result<IdMap> {
        match self {
            Self::Id2Index(id2index) => IdMap::from_dense(id2index.shards.clone(), rows),
            Self::Ids(ids) => IdMap::from_saved_ids(&ids.shards, rows),
        }
    }
}

/// Where a store's bytes are, and how many rows it has served.
pub(crate) struct StoreStats {
    pub(crate) shared_bytes: usize,
    pub(crate) file_bytes: usize,
    pub(crate) borrowed_bytes: usize,
    pub(crate) id_map_bytes: usize,
    pub(crate) cache_bytes: usize,
    pub(crate) host_hits: u64,
    pub(crate) cache_hits: u64,
    pub(crate) disk_hits: u64,
    pub(crate) gpu_bytes: usize,
    pub(crate) gpus: GpuStats,
}

impl Store {
    /// A store over the rows of `tensor`, without a copy unless their storage changes.
    pub(crate) fn new(tensor: &Tensor, options: &StoreOptions) -> Result<Self> {
        let id_map = options.id_map(tensor.len())?;
        Self::place(&tensor.stored_as(options.storage, &|row| row)?, id_map, &options.tiers)
    }

    /// A store over what was saved as `origin`. An id map in `options` takes the place of its own.
    pub(crate) fn from_saved(
        rows: &Tensor,
        ids: Option<StoredIds>,
        origin: &str,
        options: &StoreOptions,
    ) -> Result<Self> {
        let id_map = match (options.id_map(rows.len())?, ids) {
            (None, Some(ids)) => Some(ids.into_id_map(rows.len()).map_err(|e| e.about(origin))?),
            (given, _) => given,
        };
        Self::keeping_storage(rows, id_map, options)
    }

    /// A store whose rows stay as they are stored, unless `options` ask for another storage.
    pub(super) fn keeping_storage(
        rows: &Tensor,
        id_map: Option<IdMap>,
        options: &StoreOptions,
    ) -> Result<Self> {
        if options.storage.is_none() || options.storage == rows.storage() {
            return Self::place(rows, id_map, &options.tiers);
        }
        Self::place(&rows.stored_as(options.storage, &|row| row)?, id_map, &options.tiers)
    }

    /// Puts all of `rows` on the host, and the hottest in its cache and on GPUs.
    fn place(rows: &Tensor, id_map: Option<IdMap>, tiers: &Tiers) -> Result<Self> {
        let resident = rows.has_gpu_shards().then(|| rows.shards.clone());
        let shards = match &resident {
            Some(resident) => Arc::new(resident.on_host()?),
            None => rows.shards.clone(),
        };
        let placement = Placement {
            resident,
            cache: tiers.host_cache(&shards)?,
            hot: tiers.hot_rows(&shards)?,
        };
        let plain = Table::new(HandleKind::Store, shards, rows.codec.clone());
        let store = Self(Arc::new(Table { id_map, placement, ..plain }));
        if let Some(device) = tiers.device {
            store.prepare(device)?;
        }
        Ok(store)
    }

    /// The same rows, by number. Compressed ones stay compressed.
    pub(crate) fn tensor(&self) -> Tensor {
        Tensor::over(self.shards.clone(), self.codec.clone())
    }

    pub(crate) fn stats(&self) -> Result<StoreStats> {
        let on_live_gpu =
            |place: &Place| matches!(place, Place::Gpu(allocation) if allocation.is_alive());
        Ok(StoreStats {
            // Rows that have been copied count both where they were and in shared memory.
            shared_bytes: bytes_in(self.shards.current(), |place| {
                matches!(place, Place::Shared(_))
            }),
            file_bytes: bytes_in(&self.shards, |place| matches!(place, Place::File(_))),
            borrowed_bytes: bytes_in(&self.shards, |place| matches!(place, Place::Borrowed(_))),
            id_map_bytes: self.id_map.as_ref().map_or(0, |id_map| id_map.bytes().len()),
            cache_bytes: self.placement.cache.as_ref().map_or(0, |cache| cache.bytes().len()),
            host_hits: self.hits.host.load(Ordering::Relaxed),
            cache_hits: self.hits.cache.load(Ordering::Relaxed),
            disk_hits: self.hits.disk.load(Ordering::Relaxed),
            gpu_bytes: self.placement.copies().map(|copy| bytes_in(copy, on_live_gpu)).sum(),
            gpus: self.gpu_views.stats()?,
        })
    }
}

/// The bytes of the rows whose place is `counted`.
fn bytes_in(shards: &Shards, counted: impl Fn(&Place) -> bool) -> usize {
    let chosen = shards.list().iter().filter(|shard| counted(shard.place()));
    chosen.map(|shard| shard.rows() * shards.row_bytes()).sum()
}
