//! An ordered list of shards with one dtype and one shape of row: a table's rows as they are stored.
//!
//! All that a small read needs to know about the whole list is worked out when the list is made.
//! So a read costs one binary search for each row, however many shards there are.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use once_cell::race::OnceBox;

use super::shard::{Place, Shard};
use super::spans::SpanIndex;
use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::fork::Process;
use crate::host::mapped_file::{Access, MappedFile};
use crate::host::paging::Residency;
use crate::host::shared::SharedMemory;

/// Each file costs a mapping, and this is half of those that Linux allows a process by default.
pub(crate) const MAX_SHARDS: usize = 32_768;
/// Runs of rows, of which one shard has many if it is a file of small batches.
const MAX_EXTENTS: usize = 1 << 21;
/// Working memory is often some number of rows, even for a table that has none.
const MAX_ROW_BYTES: usize = 1 << 30;

pub(super) struct Shards {
    dtype: DType,
    /// The number of rows, then the shape of one.
    shape: Vec<usize>,
    row_bytes: usize,
    /// None is empty.
    list: Vec<Shard>,
    /// The first row of each shard.
    starts: Vec<usize>,
    /// Those behind the shards. One that backs neighbouring shards is listed once.
    files: Vec<Arc<MappedFile>>,
    pub(super) rows_in_files: usize,
    pub(super) residency: Residency,
    /// The addresses of all rows that an output could lie over.
    spans: SpanIndex<()>,
    has_gpu_shards: bool,
    /// Whether a shard is in the caller's host memory.
    pub(super) borrows_host_rows: bool,
    /// Whether a shard is in the caller's GPU memory.
    pub(super) borrows_gpu_rows: bool,
    /// Present if a shard is column-major or big-endian.
    pub(super) unconverted: Option<Unconverted>,
    /// The same list with some of its shards copied, once that is needed. See `copies.rs`.
    pub(super) copy: OnceBox<Shards>,
}

/// Decides which lookup makes the plain copy of shards that need a conversion.
pub(super) struct Unconverted {
    pub(super) opened_by: Process,
    pub(super) copy_begun: AtomicBool,
}

/// The bytes in one row of a table, after a check that `shape` is that of a table.
pub(crate) fn row_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(
        !shape.is_empty(),
        InvalidArgument,
        "a table needs at least one axis, but has shape []"
    );
    byte_size(dtype, shape)?;
    let bytes = byte_size(dtype, &shape[1..])?;
    ensure!(
        bytes <= MAX_ROW_BYTES,
        InvalidArgument,
        "a row of shape {shape:?} of {dtype} has {bytes} bytes, but the limit is {MAX_ROW_BYTES}; \
         the first axis must count the rows"
    );
    Ok(bytes)
}

pub(crate) fn ensure_shard_count(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_SHARDS,
        InvalidArgument,
        "there are {count} shards, but the limit is {MAX_SHARDS}; join some of them"
    );
    Ok(())
}

pub(crate) fn ensure_extent_count(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_EXTENTS,
        InvalidArgument,
        "the rows lie in {count} extents, but the limit is {MAX_EXTENTS}; write larger batches"
    );
    Ok(())
}

/// The addresses of a shard's rows, if they are plain or in the caller's GPU array.
fn addresses(shard: &Shard) -> Range<u64> {
    let host = shard.span();
    shard.lent_gpu_span().unwrap_or(host.start as u64..host.end as u64)
}

impl Shards {
    pub(super) fn new(dtype: DType, row_shape: &[usize], mut list: Vec<Shard>) -> Result<Self> {
        list.retain(|shard| shard.rows() > 0);
        ensure_extent_count(list.len())?;
        let mut files = Vec::from_iter(list.iter().filter_map(Shard::file).cloned());
        files.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let in_memory = list.iter().filter(|shard| shard.file().is_none());
        ensure_shard_count(files.len() + in_memory.count())?;
        let mut starts = Vec::with_capacity(list.len());
        let mut rows = 0usize;
        for shard in &list {
            starts.push(rows);
            rows = rows.saturating_add(shard.rows());
        }
        let shape = [&[rows], row_shape].concat();
        let in_files = list.iter().filter(|shard| shard.file().is_some());
        let unconverted = list.iter().any(Shard::needs_conversion).then(|| Unconverted {
            opened_by: Process::current(),
            copy_begun: AtomicBool::new(false),
        });
        Ok(Self {
            dtype,
            row_bytes: row_bytes(dtype, &shape)?,
            shape,
            starts,
            files,
            rows_in_files: in_files.map(Shard::rows).fold(0, usize::saturating_add),
            residency: Residency::default(),
            spans: SpanIndex::new(list.iter().map(|shard| (addresses(shard), ()))),
            has_gpu_shards: list.iter().any(|shard| shard.gpu_allocation().is_some()),
            borrows_host_rows: list.iter().any(Shard::is_borrowed),
            borrows_gpu_rows: list.iter().any(|shard| shard.lent_gpu_span().is_some()),
            unconverted,
            list,
            copy: OnceBox::new(),
        })
    }

    /// One row-major shard that fills `memory`.
    pub(super) fn from_shared(memory: SharedMemory, dtype: DType, shape: &[usize]) -> Result<Self> {
        let row_bytes = row_bytes(dtype, shape)?;
        let shard = Shard::packed(Place::Shared(Arc::new(memory)), 0, shape[0], row_bytes)?;
        Self::new(dtype, &shape[1..], vec![shard])
    }

    /// Other shards, of our dtype and shape of row.
    pub(super) fn with_list(&self, list: Vec<Shard>) -> Result<Self> {
        Self::new(self.dtype, self.row_shape(), list)
    }

    /// Consecutive rows, without a copy. Panics if they are not all ours.
    pub(super) fn slice(&self, rows: Range<usize>) -> Result<Self> {
        assert!(rows.start <= rows.end && rows.end <= self.len());
        self.with_list(self.current().parts(rows).map(|(shard, own)| shard.slice(own)).collect())
    }

    /// Each shard that has some of those rows, and which of its own they are.
    pub(super) fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (&Shard, Range<usize>)> {
        let positions = if rows.is_empty() {
            0..0
        } else {
            self.shard_of(rows.start)..self.shard_of(rows.end - 1) + 1
        };
        positions.map(move |position| {
            let (shard, first) = self.shard(position);
            (shard, rows.start.saturating_sub(first)..shard.rows().min(rows.end - first))
        })
    }

    pub(super) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    /// The number of rows.
    pub(super) fn len(&self) -> usize {
        self.shape[0]
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    pub(super) fn list(&self) -> &[Shard] {
        &self.list
    }

    /// Each shard, with the number of its first row.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Shard, usize)> {
        self.list.iter().zip(self.starts.iter().copied())
    }

    /// The shard at that position, and the number of its first row.
    pub(super) fn shard(&self, position: usize) -> (&Shard, usize) {
        (&self.list[position], self.starts[position])
    }

    /// The position of the shard that has `row`.
    #[inline]
    pub(super) fn shard_of(&self, row: usize) -> usize {
        self.starts.partition_point(|&start| start <= row) - 1
    }

    pub(super) fn files(&self) -> &[Arc<MappedFile>] {
        &self.files
    }

    pub(super) fn has_gpu_shards(&self) -> bool {
        self.has_gpu_shards
    }

    /// The list that every read goes to: this one, until some of its shards have been copied. So a
    /// change to the caller's array cannot make this process differ from a worker or a GPU.
    #[inline]
    pub(super) fn current(&self) -> &Self {
        let mut latest = self;
        while let Some(copy) = latest.copy.get() {
            latest = copy;
        }
        latest
    }

    /// The [current](Self::current) shards, if all are plain.
    #[inline]
    pub(super) fn plain(&self, access: Access) -> Option<PlainShards<'_>> {
        let shards = self.current();
        let is_plain = !shards.has_gpu_shards && shards.unconverted.is_none();
        is_plain.then_some(PlainShards { shards, access })
    }

    /// The bytes of consecutive rows, if they lie end to end in one plain shard.
    pub(super) fn in_place(&self, rows: Range<usize>) -> Option<&[u8]> {
        if rows.is_empty() {
            return Some(&[]);
        }
        let (shard, first) = self.current().shard(self.shard_of(rows.start));
        let start = (rows.start - first) * self.row_bytes;
        shard.bytes(Access::Sequential)?.get(start..start + rows.len() * self.row_bytes)
    }

    /// [`Self::in_place`] for all the rows.
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        self.in_place(0..self.len())
    }

    /// The addresses of the rows that are in the caller's memory, on the host or on a GPU.
    pub(super) fn borrowed_spans(&self) -> impl Iterator<Item = Range<u64>> {
        let is_lent = |shard: &&Shard| shard.is_borrowed() || shard.lent_gpu_span().is_some();
        self.list.iter().filter(is_lent).map(addresses)
    }

    /// Whether any rows are at those addresses.
    pub(super) fn overlap(&self, other: &Range<u64>) -> bool {
        self.spans.overlapping(other).is_some()
    }
}

/// Shards that can all lend their rows. Only the table's own loops use this.
#[derive(Clone, Copy)]
pub(super) struct PlainShards<'a> {
    shards: &'a Shards,
    access: Access,
}

impl<'a> PlainShards<'a> {
    /// The shard, if there is just one. Loops over it need no search.
    pub(super) fn only(self) -> Option<&'a Shard> {
        let [only] = self.shards.list() else { return None };
        Some(only)
    }

    /// All the rows, if they lie end to end.
    pub(super) fn packed(self) -> Option<&'a [u8]> {
        self.only()?.bytes(self.access)
    }

    /// One row, at any alignment. Panics past the end.
    #[inline]
    pub(super) fn row(self, row: usize) -> &'a [u8] {
        let position = self.shards.shard_of(row);
        self.shards.list[position].row_for(self.access, row - self.shards.starts[position])
    }
}
