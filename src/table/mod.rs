//! The table: immutable rows in any number of shards, and the calls that read them.
//!
//! A [`Table`] has five parts. Its *shards* hold the rows as they are stored. A *selection* says
//! which of those are the table's. A *codec* says what compressed rows stand for. Its *ids* lead to
//! row numbers. The *placement* says which rows also have copies in a faster tier. [`Tensor`] and
//! [`Store`] are the two views that users hold.
//!
//! Nothing outside this folder gets a pointer to one row. Rows are read in batches, by calls that
//! can fail, so a reader need not know whether they are in memory, in a file, on a GPU or
//! compressed.
//!
//! | Files | Job |
//! |---|---|
//! | `tensor`, `store`, `store_ids`, `builder` | The handles, and how each is made |
//! | `lookup`, `planned`, `format` | A gather: ids in, rows out, at once or in steps, and as which dtype |
//! | `read`, `merge` | Reads by row number, for k-means, indexes, files and the network |
//! | `disk` | Brings rows from their files before they are copied |
//! | `row_loop`, `write_mode` | The loop that copies or decodes rows on the host, and how it writes |
//! | `shards`, `shard`, `extent`, `spans`, `selection` | Where the stored rows are |
//! | `copies`, `unchanged` | When shards must be copied, and whether their files are still the same |
//! | `codec`, `compress` | Compressed rows |
//! | `ids`, `id_map`, `string_ids`, `look_ahead` | From ids to row numbers |
//! | `placement`, `tiers`, `host_cache`, `gpu/` | Copies of hot rows, and gathers into GPUs |
//! | `gpu_only` | Stores whose hot rows have no copy on the host |
//! | `ipc/`, `serial/` | A table as bytes, for another process now or later |

#[allow(unsafe_code)]
mod builder;
mod codec;
mod compress;
mod copies;
mod disk;
mod extent;
mod format;
mod gpu;
mod gpu_only;
mod host_cache;
mod id_map;
mod ids;
pub(crate) mod ipc;
mod kind;
pub(crate) mod look_ahead;
mod lookup;
mod merge;
mod placement;
mod planned;
mod read;
#[allow(unsafe_code)]
mod row_loop;
mod selection;
mod serial;
#[allow(unsafe_code)]
mod shard;
mod shards;
mod spans;
mod store;
mod store_ids;
mod string_ids;
mod tensor;
mod tiers;
mod unchanged;
mod write_mode;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use self::builder::TensorBuilder;
pub use self::codec::Storage;
pub(crate) use self::codec::{Codec, Form, STORAGES};
pub(crate) use self::extent::Extent;
pub use self::format::GatherOptions;
pub(crate) use self::format::{ABSENT, GpuTarget, RowFormat};
pub(crate) use self::gpu::resident_ids::{
    GpuIds, GpuTable, GpuTableArguments, gather_runs_by_gpu_ids,
};
pub(crate) use self::gpu::runs::{GpuRun, gather_runs};
use self::gpu::views::GpuViews;
use self::id_map::IdMap;
use self::ids::Ids;
pub(crate) use self::kind::HandleKind;
pub(crate) use self::merge::{MergeSource, ROW_BITS, split_slot};
use self::placement::Placement;
pub(crate) use self::planned::PlannedGather;
use self::selection::Selection;
pub(crate) use self::shard::Place;
use self::shards::Shards;
pub(crate) use self::shards::{MAX_SHARDS, ensure_extent_count, ensure_shard_count, row_bytes};
pub(crate) use self::spans::SpanIndex;
pub(crate) use self::store::StoredIds;
pub use self::store::{Store, StoreOptions, StoreStats};
pub use self::string_ids::Strings;
pub use self::tensor::Tensor;
pub use self::tiers::Tiers;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::mapped_file::MappedFile;

/// What a [`Tensor`] and a [`Store`] have in common: immutable rows, and the calls that read them.
///
/// Both dereference to a `Table`, so a function that takes `&Table` works with either. Any number
/// of threads may read one at once.
///
/// ```
/// use rowfeed::{Array, Table, Tensor};
///
/// fn first_row(table: &Table) -> rowfeed::Result<Vec<f32>> {
///     let mut row = vec![0.0; table.row_shape().iter().product()];
///     table.gather(&[0], &mut row)?;
///     Ok(row)
/// }
///
/// let tensor = Tensor::new(Array::from(&[1.0f32, 2.0, 3.0, 4.0]).reshape(&[2, 2])?)?;
/// assert_eq!(first_row(&tensor)?, [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Table {
    /// First, so that queued gathers are waited for before the rows go.
    gpu_views: GpuViews,
    /// A store's are all on the host, unless it was made without a host copy.
    shards: Arc<Shards>,
    /// Without one, the table has all the rows of its shards, in their order.
    selection: Option<Selection>,
    /// With one, the rows are compressed, here and on GPUs.
    codec: Option<Codec>,
    /// Without them, an id is a row number.
    ids: Option<Ids>,
    placement: Arc<Placement>,
    kind: HandleKind,
    /// The number of rows, then the shape of a decoded one.
    shape: Vec<usize>,
    hits: Hits,
}

/// Counts of the rows that the host has served. Each GPU counts its own.
#[derive(Default)]
struct Hits {
    /// Those that gathers have put in host memory.
    host: AtomicU64,
    /// Those that were read from the cache.
    cache: AtomicU64,
    /// Those that were read from a file.
    disk: AtomicU64,
}

impl Table {
    /// A table whose ids are its row numbers, and which has no copies on GPUs.
    fn new(
        kind: HandleKind,
        shards: Arc<Shards>,
        codec: Option<Codec>,
        selection: Option<Selection>,
    ) -> Self {
        let rows = selection.as_ref().map_or(shards.len(), Selection::len);
        let row_shape = codec.as_ref().map_or(shards.row_shape(), Codec::row_shape);
        Self {
            gpu_views: GpuViews::default(),
            shape: [&[rows], row_shape].concat(),
            shards,
            selection,
            codec,
            ids: None,
            placement: Arc::default(),
            kind,
            hits: Hits::default(),
        }
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.shape[0]
    }

    /// Whether the table has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The element type of decoded rows.
    pub fn dtype(&self) -> DType {
        self.codec().map_or(self.shards.dtype(), Codec::dtype)
    }

    /// The number of rows, then the shape of a decoded one.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape of a decoded row.
    pub fn row_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    /// The bytes in a decoded row.
    pub fn row_bytes(&self) -> usize {
        self.row_bytes_as(Form::Decoded)
    }

    pub(crate) fn row_bytes_as(&self, form: Form) -> usize {
        self.decoder(form).map_or(self.shards.row_bytes(), Codec::row_bytes)
    }

    /// The element type and the shape of the table as it is stored.
    pub(crate) fn stored_layout(&self) -> (DType, Vec<usize>) {
        (self.shards.dtype(), [&[self.len()], self.shards.row_shape()].concat())
    }

    /// Whether a gather takes integers other than plain row numbers.
    pub(crate) fn has_integer_ids(&self) -> bool {
        self.id_map().is_some()
    }

    /// What turns the integers that a gather takes into row numbers, unless they are those.
    fn id_map(&self) -> Option<&IdMap> {
        let Some(Ids::Integers(id_map)) = &self.ids else { return None };
        Some(id_map)
    }

    /// The shards' row for each of these rows of the table.
    fn shard_rows<'a>(&self, rows: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        selection::shard_rows(self.selection.as_ref(), rows)
    }

    /// The shards' row for one row of the table.
    fn shard_row(&self, row: usize) -> usize {
        selection::shard_row(self.selection.as_ref(), row)
    }

    pub(crate) fn codec(&self) -> Option<&Codec> {
        self.codec.as_ref()
    }

    /// How the rows are compressed, if they are.
    pub fn storage(&self) -> Option<Storage> {
        self.codec().map(Codec::storage)
    }

    /// The codec that a read of rows in that form must apply.
    fn decoder(&self, form: Form) -> Option<&Codec> {
        self.codec().filter(|_| form == Form::Decoded)
    }

    /// Whether some rows are only on a GPU. Such a table needs CUDA, and any exporter, for a read.
    pub(crate) fn has_gpu_shards(&self) -> bool {
        self.shards.has_gpu_shards()
    }

    /// Whether any rows are read from that file.
    pub(crate) fn reads_file(&self, file: &MappedFile) -> bool {
        self.shards.current().files().iter().any(|own| own.identity == file.identity)
    }

    /// The shards that reads go to: the table's own, then those that it was made from on GPUs.
    fn all_shards(&self) -> impl Iterator<Item = &Shards> {
        [&self.shards].into_iter().chain(&self.placement.resident).map(|shards| shards.current())
    }

    /// The addresses of the rows that are in the caller's memory, on the host or on a GPU.
    pub(crate) fn borrowed_spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.all_shards().flat_map(Shards::borrowed_spans)
    }

    /// Fails if the addresses of the output called `name` overlap rows that this table reads.
    pub(crate) fn ensure_apart(&self, output: Range<u64>, name: &str) -> Result<()> {
        let overlaps = self.all_shards().any(|shards| shards.overlap(&output));
        ensure!(!overlaps, InvalidArgument, "{name} overlaps the table's own rows");
        Ok(())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}", self.shape, self.dtype())
    }
}

#[cfg(test)]
mod tests;
