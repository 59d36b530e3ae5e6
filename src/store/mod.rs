//! The feature store: a table whose rows are looked up by id.

mod id_map;
mod ids;
mod ipc;
pub(crate) mod lookup;
mod serial;
mod tiers;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use self::id_map::IdMap;
pub(crate) use self::tiers::Tiers;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::codec::{Codec, Storage};
use crate::tensor::device::{DeviceStats, Hot, Reader, RowNumbers, Views};
use crate::tensor::files::{self, safetensors};
use crate::tensor::{Place, Tensor};

#[derive(Default)]
pub(crate) struct Options<'a> {
    /// `id2index[id]` is the row of `id`, or negative if it has none.
    pub(crate) id2index: Option<Array<'a>>,
    /// `ids[row]` is the id of `row`.
    pub(crate) ids: Option<Array<'a>>,
    /// A store of as many rows, whose map is shared.
    pub(crate) ids_from: Option<&'a Store>,
    pub(crate) tiers: Tiers<'a>,
    pub(crate) storage: Option<Storage>,
}

impl Options<'_> {
    fn id_map(&self, rows: usize) -> Result<Option<IdMap>> {
        if let Some(other) = self.ids_from {
            ensure!(
                self.id2index.is_none() && self.ids.is_none(),
                InvalidArgument,
                "both ids_from and an id map are given; pass one of them"
            );
            let count = other.rows.len();
            ensure!(
                count == rows,
                InvalidArgument,
                "ids_from is a store of {count} rows, but the table has {rows}"
            );
            return other.map.as_ref().map(IdMap::share).transpose();
        }
        match (&self.id2index, &self.ids) {
            (None, None) => Ok(None),
            (Some(id2index), None) => IdMap::dense(id2index, rows).map(Some),
            (None, Some(ids)) => IdMap::sparse(ids, rows).map(Some),
            _ => Err(error!(InvalidArgument, "both id2index and ids are given; pass one of them")),
        }
    }
}

#[derive(Default)]
pub(crate) struct Stats {
    pub(crate) shared_bytes: usize,
    pub(crate) file_bytes: usize,
    pub(crate) borrowed_bytes: usize,
    pub(crate) id_map_bytes: usize,
    pub(crate) host_hits: u64,
    pub(crate) gpu_bytes: usize,
    pub(crate) device: DeviceStats,
}

pub(crate) struct Store {
    /// First, so that queued gathers are waited for before the rows go.
    views: Views,
    /// All on the host, so that a lookup into host memory never calls CUDA.
    rows: Arc<Tensor>,
    /// With one, the rows are compressed, here and on GPUs.
    codec: Option<Codec>,
    /// The table that the store was made from, if that has shards on GPUs.
    resident: Option<Arc<Tensor>>,
    hot: Option<Hot>,
    /// Without one, an id is a row number.
    map: Option<IdMap>,
    host_hits: AtomicU64,
}

impl Store {
    fn assemble(
        rows: Arc<Tensor>,
        codec: Option<Codec>,
        map: Option<IdMap>,
        resident: Option<Arc<Tensor>>,
        hot: Option<Hot>,
    ) -> Self {
        Self {
            views: Views::default(),
            rows,
            codec,
            resident,
            hot,
            map,
            host_hits: AtomicU64::new(0),
        }
    }

    /// `table` is encoded already if it comes with a `codec`.
    fn place(
        table: Arc<Tensor>,
        codec: Option<Codec>,
        map: Option<IdMap>,
        Options { tiers, storage, .. }: &Options,
    ) -> Result<Self> {
        let rows = table.on_host()?;
        let wanted = storage.filter(|_| codec.is_none());
        let encoded = wanted.map_or(Ok(None), |storage| rows.encode(storage, |row| row))?;
        let (resident, rows, codec) = match encoded {
            Some((rows, codec)) => (None, Arc::new(rows), Some(codec)),
            None => ((!Arc::ptr_eq(&rows, &table)).then_some(table), rows, codec),
        };
        let hot = tiers.place(&rows)?;
        let store = Self::assemble(rows, codec, map, resident, hot);
        tiers.device.map_or(Ok(()), |device| store.with_reader(|reader| reader.prepare(device)))?;
        Ok(store)
    }

    pub(crate) fn new(rows: Arc<Tensor>, options: &Options) -> Result<Self> {
        let map = options.id_map(rows.len())?;
        Self::place(rows, None, map, options)
    }

    /// Maps a table file, or a folder of them. An id map in `options` takes the place of a saved one.
    pub(crate) fn open(path: &Path, name: Option<&str>, options: &Options) -> Result<Self> {
        if name.is_none()
            && let Some(paths) = files::shards_with_ids(path)?
        {
            let parts = paths.iter().map(|path| Self::open(path, None, &Options::default()));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let joined = Self::concat(&Vec::from_iter(&parts), options);
            return joined.map_err(|error| error.about(path.display()));
        }
        let files::Contents { rows, codec, id2index, ids } = files::open(path, name)?;
        if let Some((saved, wanted)) = codec.as_ref().map(Codec::storage).zip(options.storage) {
            let (path, saved, wanted) = (path.display(), saved.name(), wanted.name());
            ensure!(
                saved == wanted,
                InvalidArgument,
                "storage is {wanted}, but {path} holds its rows as {saved}; open it without a storage"
            );
        }
        let map = match (options.id_map(rows.len())?, id2index, ids) {
            (None, Some(id2index), _) => Some(IdMap::from_dense(id2index)),
            (None, None, Some(ids)) => Some(IdMap::from_saved_ids(&ids, rows.len())),
            (given, ..) => given.map(Ok),
        };
        let map = map.transpose().map_err(|error| error.about(path.display()))?;
        Self::place(Arc::new(rows), codec, map, options)
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let ids;
        let map = match &self.map {
            None => None,
            Some(IdMap::Dense(id2index)) => Some((safetensors::ID2INDEX, id2index)),
            Some(IdMap::Sparse(slots)) => {
                ids = id_map::ids_by_row(slots, self.rows.len())?;
                Some((safetensors::IDS, &ids))
            }
        };
        files::save(path, self.rows.current(), self.codec(), map)
    }

    /// The rows as they are stored, which may be compressed.
    pub(crate) fn rows(&self) -> &Arc<Tensor> {
        &self.rows
    }

    pub(crate) fn codec(&self) -> Option<&Codec> {
        self.codec.as_ref()
    }

    /// The element type that lookups give.
    pub(crate) fn dtype(&self) -> DType {
        self.codec().map_or(self.rows.dtype(), Codec::dtype)
    }

    /// The number of rows, then the shape that lookups give to one.
    pub(crate) fn shape(&self) -> &[usize] {
        self.codec().map_or(self.rows.shape(), Codec::shape)
    }

    /// The table that lookups see. That of compressed rows is a decoded copy.
    pub(crate) fn table(&self) -> Result<Arc<Tensor>> {
        self.codec().map_or(Ok(self.rows.clone()), |codec| self.rows.decode(codec).map(Arc::new))
    }

    /// Calls `read` with this store as a gather reads it.
    pub(crate) fn with_reader<T>(&self, read: impl FnOnce(&Reader) -> T) -> T {
        let rows = self.rows.current();
        let resident = self.resident.as_deref().map(Tensor::current);
        let hot = self.hot.as_ref();
        let lookup = &RowNumbers { rows: rows.len(), owner: "store" };
        let reader =
            Reader { rows, resident, hot, lookup, codec: self.codec(), views: &self.views };
        match &self.map {
            None => read(&reader),
            Some(map) => read(&Reader { lookup: &map.over(rows.len()), ..reader }),
        }
    }

    pub(crate) fn gather(&self, ids: &Array, out: ArrayMut) -> Result<()> {
        self.with_reader(|reader| reader.gather_to_host(ids, out))?;
        self.host_hits.fetch_add(ids.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn stats(&self) -> Result<Stats> {
        let mut stats = Stats {
            id_map_bytes: self.map.as_ref().map_or(0, |map| map.bytes().len()),
            host_hits: self.host_hits.load(Ordering::Relaxed),
            device: self.views.stats()?,
            ..Stats::default()
        };
        let copies = self
            .hot
            .iter()
            .flat_map(|hot| hot.groups.iter().flatten())
            .chain(self.resident.as_deref());
        let on_gpus = copies
            .flat_map(Tensor::places)
            .filter(|(place, _)| matches!(place, Place::Gpu(block) if block.is_alive()));
        for (place, bytes) in self.rows.places().chain(on_gpus) {
            *match place {
                Place::Shared(_) => &mut stats.shared_bytes,
                Place::File(_) => &mut stats.file_bytes,
                Place::Borrowed(_) => &mut stats.borrowed_bytes,
                Place::Gpu(_) => &mut stats.gpu_bytes,
            } += bytes;
        }
        if self.rows.has_shared_copy() {
            stats.shared_bytes += stats.borrowed_bytes;
        }
        Ok(stats)
    }
}
