//! The feature store: a table whose rows are looked up by id.
//!
//! A store is made from a tensor in three steps: its ids get a map, its rows get their storage, and
//! the hottest get copies in faster tiers. By default it has every row on the host, so that a
//! lookup into host memory never calls CUDA; `gpu_only.rs` makes one that has not. What it shares
//! with tensors is on the [`Table`] that it dereferences to.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Table;
use super::codec::Storage;
use super::gpu_only::without_host_copy;
use super::id_map::IdMap;
use super::ids::Ids;
use super::kind::HandleKind;
use super::placement::Placement;
use super::selection::selected_rows;
use super::shard::Place;
use super::shards::Shards;
use super::string_ids::{StringIds, Strings};
use super::tensor::Tensor;
use super::tiers::Tiers;
use crate::array::Array;
use crate::error::{Result, ensure, error};

/// A table whose rows are looked up by id, and may be compressed or have copies in faster memory. A
/// clone shares the rows and the counters.
///
/// ```
/// use rowfeed::{Store, StoreOptions, Tensor};
///
/// let mut options = StoreOptions::default();
/// options.ids = Some((&[700i64, 42, 9]).into());
/// let store = Store::new(&Tensor::new(&[0.1f32, 0.2, 0.3])?, &options)?;
///
/// // Any process of this user can import these bytes, while the store lives.
/// let handle = store.export()?;
/// let imported = Store::import(&handle)?;
/// let mut out = [0.0f32];
/// imported.gather(&[42], &mut out)?;
/// assert_eq!(out, [0.2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Store(pub(super) Arc<Table>);

impl Deref for Store {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

/// How a store maps ids to rows, and how it holds them. Give at most one source of ids. Without
/// any, an id is a row number. The arrays are copied.
///
/// ```
/// use rowfeed::{Store, StoreOptions, Tensor};
///
/// let mut options = StoreOptions::default();
/// options.id2index = Some((&[1, -1, 0]).into());
/// let store = Store::new(&Tensor::new(&[0.1f32, 0.2])?, &options)?;
/// assert_eq!(store.ids()?, [2, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[non_exhaustive]
pub struct StoreOptions<'a> {
    /// `id2index[id]` is the row of `id`, or negative if it has none.
    pub id2index: Option<Array<'a>>,
    /// `ids[row]` is the id of `row`.
    pub ids: Option<Array<'a>>,
    /// In place of `ids`, a string for each row.
    pub string_ids: Option<Strings<'a>>,
    /// A store of as many rows, whose ids are shared.
    pub ids_from: Option<&'a Store>,
    /// Which rows get copies in faster memory.
    pub tiers: Tiers<'a>,
    /// With one, the store holds a compressed copy of a float table in its place.
    pub storage: Option<Storage>,
}

impl StoreOptions<'_> {
    /// The ids that these options give to a table of that many rows.
    pub(super) fn ids(&self, rows: usize) -> Result<Option<Ids>> {
        let sources = [
            ("ids_from", self.ids_from.is_some()),
            ("id2index", self.id2index.is_some()),
            ("ids", self.ids.is_some()),
            ("string_ids", self.string_ids.is_some()),
        ];
        let given = Vec::from_iter(sources.iter().filter(|source| source.1).map(|source| source.0));
        if let [one, other, ..] = given[..] {
            return Err(error!(
                InvalidArgument,
                "both {one} and {other} are given; pass one of them"
            ));
        }
        if let Some(other) = self.ids_from {
            let count = other.len();
            ensure!(
                count == rows,
                InvalidArgument,
                "ids_from is a store of {count} rows, but the table has {rows}"
            );
            return Ok(other.ids.clone());
        }
        if let Some(strings) = &self.string_ids {
            let count = strings.len();
            ensure!(
                count == rows,
                InvalidArgument,
                "ids has {count} entries, but the table has {rows} rows"
            );
            return Ok(Some(Ids::Strings(StringIds::new(rows, &|row| strings.get(row))?)));
        }
        let id_map = match (&self.id2index, &self.ids) {
            (Some(id2index), _) => IdMap::dense(&id2index.clone().named("id2index"), rows)?,
            (None, Some(ids)) => IdMap::sparse(&ids.clone().named("ids"), rows)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(Ids::Integers(id_map)))
    }
}

/// A store's ids as files hold them.
pub(crate) enum StoredIds {
    /// The row of each id.
    Id2Index(Tensor),
    /// The id of each row.
    Ids(Tensor),
    /// The same as strings: their bytes end to end, and where each starts and the last ends.
    Strings { text: Tensor, offsets: Tensor },
}

impl StoredIds {
    pub(super) fn into_ids(self, rows: usize) -> Result<Ids> {
        match self {
            Self::Id2Index(map) => IdMap::from_dense(map.shards.clone(), rows).map(Ids::Integers),
            Self::Ids(ids) => IdMap::from_saved_ids(&ids.shards, rows).map(Ids::Integers),
            Self::Strings { text, offsets } => {
                StringIds::from_saved(&text.shards, &offsets.shards, rows).map(Ids::Strings)
            }
        }
    }
}

/// Where a store's bytes are, and how many rows it has served.
///
/// ```
/// use rowfeed::{Store, StoreOptions, Tensor};
///
/// let store = Store::new(&Tensor::new(&[0.1f32, 0.2])?, &StoreOptions::default())?;
/// store.gather(&[0, 1, 0], &mut [0.0f32; 3])?;
/// assert_eq!(store.stats()?.host_hits, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StoreStats {
    /// Bytes of rows in shared memory.
    pub shared_bytes: usize,
    /// Bytes of rows in mapped files.
    pub file_bytes: usize,
    /// Bytes of rows in the caller's memory.
    pub borrowed_bytes: usize,
    /// Bytes of the id map.
    pub id_map_bytes: usize,
    /// Rows served into host memory.
    pub host_hits: u64,
    /// Bytes of rows on GPUs, over all device groups.
    pub gpu_bytes: usize,
    /// Bytes of host rows that a GPU reads in place.
    pub pinned_bytes: usize,
    /// Bytes of host rows that could not be pinned, and reach a GPU by staged copies.
    pub staged_bytes: usize,
    /// Rows that a GPU found in its own memory. Like the next three, it counts finished gathers.
    pub gpu_hits: u64,
    /// Rows that a GPU read from another.
    pub peer_hits: u64,
    /// Rows that a GPU read from pinned host memory.
    pub pinned_hits: u64,
    /// Rows that reached a GPU by staged copies.
    pub staged_hits: u64,
    /// Bytes of rows that host_bytes holds in memory.
    pub cache_bytes: usize,
    /// Rows that the host has read from those, for itself, for a GPU or for another rank.
    pub cache_hits: u64,
    /// Rows that it has read from a file instead, whether or not the kernel had that page in memory.
    pub disk_hits: u64,
    /// Bytes of rows that are on GPUs and not on the host. Only no_host_copy gives any.
    pub gpu_only_bytes: usize,
}

impl Store {
    /// A store over the rows of `tensor`, without a copy unless their storage changes.
    pub fn new(tensor: &Tensor, options: &StoreOptions) -> Result<Self> {
        let ids = options.ids(tensor.len())?;
        Self::place(&tensor.stored_as(options.storage, &|row| row)?, ids, &options.tiers)
    }

    /// A store over what was saved as `origin`. An id map in `options` takes the place of its own.
    pub(crate) fn from_saved(
        rows: &Tensor,
        ids: Option<StoredIds>,
        origin: &str,
        options: &StoreOptions,
    ) -> Result<Self> {
        let ids = match (options.ids(rows.len())?, ids) {
            (None, Some(ids)) => Some(ids.into_ids(rows.len()).map_err(|e| e.about(origin))?),
            (given, _) => given,
        };
        Self::keeping_storage(rows, ids, options)
    }

    /// A store whose rows stay as they are stored, unless `options` ask for another storage.
    pub(super) fn keeping_storage(
        rows: &Tensor,
        ids: Option<Ids>,
        options: &StoreOptions,
    ) -> Result<Self> {
        if options.storage.is_none() || options.storage == rows.storage() {
            return Self::place(rows, ids, &options.tiers);
        }
        Self::place(&rows.stored_as(options.storage, &|row| row)?, ids, &options.tiers)
    }

    /// Puts the hottest of `rows` on GPUs and in the cache, and by default all of them on the host.
    fn place(rows: &Tensor, ids: Option<Ids>, tiers: &Tiers) -> Result<Self> {
        let resident = (rows.has_gpu_shards() && !tiers.no_host_copy).then(|| rows.shards.clone());
        let shards = match &resident {
            Some(resident) => Arc::new(resident.on_host()?),
            None => rows.shards.clone(),
        };
        let whole =
            Table::new(HandleKind::Store, shards, rows.codec.clone(), rows.selection.clone());
        let (plain, hot) = match tiers.hot_copies(&whole)? {
            None => (whole, None),
            Some(copies) if tiers.no_host_copy => without_host_copy(&whole, copies)?,
            Some(copies) => {
                let hot = copies.into_tier_of(&whole)?;
                (whole, Some(hot))
            }
        };
        let placement = Arc::new(Placement { resident, hot, cache: tiers.host_cache(&plain)? });
        let store = Self(Arc::new(Table { ids, placement, ..plain }));
        if let Some(device) = tiers.device {
            store.prepare(device)?;
        }
        Ok(store)
    }

    /// The same rows, by number. Compressed ones stay compressed.
    pub fn tensor(&self) -> Tensor {
        Tensor::selecting(self.shards.clone(), self.codec.clone(), self.selection.clone())
    }

    /// [`Tensor::select`] for a store. The rows keep their ids, and their copies in faster tiers.
    pub fn select<'a>(&self, rows: impl Into<Array<'a>>) -> Result<Self> {
        let rows = selected_rows(&rows.into().named("rows"), self.len())?;
        let ids = self.ids.as_ref().map(|ids| ids.select(&rows)).transpose()?;
        let selection = self.tensor().select_existing(&rows)?.selection.clone();
        let plain =
            Table::new(HandleKind::Store, self.shards.clone(), self.codec.clone(), selection);
        Ok(Self(Arc::new(Table { ids, placement: self.placement.clone(), ..plain })))
    }

    /// The fraction of the rows that each device group holds.
    pub fn split_ratio(&self) -> f64 {
        self.placement.hot.as_ref().map_or(0.0, |hot| hot.rows as f64 / self.len().max(1) as f64)
    }

    /// The bytes of rows from files that it holds in shared memory.
    pub fn host_bytes(&self) -> usize {
        self.placement.cache.as_ref().map_or(0, |cache| cache.bytes().len())
    }

    /// Where the store's bytes are, and how many rows it has served in this process.
    pub fn stats(&self) -> Result<StoreStats> {
        let on_live_gpu =
            |place: &Place| matches!(place, Place::Gpu(allocation) if allocation.is_alive());
        let gpu_only_bytes = bytes_in(&self.shards, on_live_gpu);
        let copies = self.placement.copies().map(|copy| bytes_in(copy, on_live_gpu));
        // Without a host copy, the first device group's rows are among the store's own.
        let first_group = self.placement.hot.iter().flat_map(|hot| &hot.groups[0]);
        let counted_twice = first_group.map(|part| bytes_in(part, on_live_gpu)).sum::<usize>();
        let gpus = self.gpu_views.stats()?;
        let [gpu_hits, peer_hits, pinned_hits, staged_hits] = gpus.hits;
        Ok(StoreStats {
            // Rows that have been copied count both where they were and in shared memory.
            shared_bytes: bytes_in(self.shards.current(), |place| {
                matches!(place, Place::Shared(_))
            }),
            file_bytes: bytes_in(&self.shards, |place| matches!(place, Place::File(_))),
            borrowed_bytes: bytes_in(&self.shards, |place| matches!(place, Place::Borrowed(_))),
            id_map_bytes: self.ids.as_ref().map_or(0, Ids::size),
            cache_bytes: self.placement.cache.as_ref().map_or(0, |cache| cache.bytes().len()),
            host_hits: self.hits.host.load(Ordering::Relaxed),
            cache_hits: self.hits.cache.load(Ordering::Relaxed),
            disk_hits: self.hits.disk.load(Ordering::Relaxed),
            gpu_bytes: copies.sum::<usize>() + gpu_only_bytes.saturating_sub(counted_twice),
            gpu_only_bytes,
            pinned_bytes: gpus.pinned_bytes,
            staged_bytes: gpus.staged_bytes,
            gpu_hits,
            peer_hits,
            pinned_hits,
            staged_hits,
        })
    }
}

/// The bytes of the rows whose place is `counted`.
fn bytes_in(shards: &Shards, counted: impl Fn(&Place) -> bool) -> usize {
    let chosen = shards.list().iter().filter(|shard| counted(shard.place()));
    chosen.map(|shard| shard.rows() * shards.row_bytes()).sum()
}
