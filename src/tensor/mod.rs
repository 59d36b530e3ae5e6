//! The unified tensor: an ordered list of shards that reads as one immutable table.

mod builder;
pub(crate) mod codec;
mod compose;
pub(crate) mod device;
pub(crate) mod files;
#[allow(unsafe_code)]
pub(crate) mod gather;
pub(crate) mod handle;
pub(crate) mod serial;
#[allow(unsafe_code)]
mod shard;
mod unchanged;

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

pub(crate) use self::builder::Builder;
use self::device::{Reader, Views};
use self::shard::Shard;
pub(crate) use self::shard::{Lender, Place};
use crate::array::{Array, ArrayMut, Position, byte_size};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::log::fallback;
use crate::host::mapped_file::MappedFile;
use crate::host::shared::SharedMemory;
use crate::host::{memory, parallel};

/// Bytes that one task of a bulk copy moves.
const COPY_TASK: usize = 4 << 20;
/// Each file costs a mapping, and this is half of those that Linux allows a process by default.
pub(crate) const MAX_SHARDS: usize = 32_768;
/// Working memory is often some number of rows, even for a table that has none.
const MAX_ROW_BYTES: usize = 1 << 30;

pub(crate) struct Tensor {
    /// First, so that queued gathers are waited for before the shards go.
    views: Views,
    dtype: DType,
    /// The number of rows, then the shape of one.
    shape: Vec<usize>,
    row_bytes: usize,
    /// None is empty.
    shards: Vec<Shard>,
    /// The first row of each shard.
    starts: Vec<usize>,
    has_gpu_shards: bool,
    /// Whether a shard is in the caller's host memory.
    borrows_host_rows: bool,
    /// Whether a shard is in the caller's GPU memory.
    borrows_gpu_rows: bool,
    /// Those behind the shards.
    files: Vec<Arc<MappedFile>>,
    /// This table with its borrowed host shards copied to shared memory, once that is needed.
    host_shareable: OnceBox<Tensor>,
    /// That table with its borrowed GPU shards copied too.
    shareable: OnceBox<Tensor>,
}

/// The bytes in one row of a table, after a check that `shape` is that of a table.
fn row_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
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

impl Tensor {
    fn from_shards(dtype: DType, row_shape: &[usize], mut shards: Vec<Shard>) -> Result<Self> {
        shards.retain(|shard| shard.rows() > 0);
        ensure_shard_count(shards.len())?;
        let mut rows = 0usize;
        let starts = Vec::from_iter(shards.iter().map(|shard| {
            let start = rows;
            rows = rows.saturating_add(shard.rows());
            start
        }));
        let shape = [&[rows], row_shape].concat();
        let row_bytes = row_bytes(dtype, &shape)?;
        let has_gpu_shards = shards.iter().any(|shard| matches!(shard.place(), Place::Gpu(_)));
        let files = unchanged::files_of(&shards);
        let borrows_host_rows = shards.iter().any(Shard::is_borrowed);
        let borrows_gpu_rows = shards.iter().any(|shard| shard.lent_gpu_span().is_some());
        let (views, host_shareable, shareable) = Default::default();
        Ok(Self {
            views,
            dtype,
            shape,
            row_bytes,
            shards,
            starts,
            has_gpu_shards,
            borrows_host_rows,
            borrows_gpu_rows,
            files,
            host_shareable,
            shareable,
        })
    }

    /// A row-major table that fills `memory`.
    pub(crate) fn from_shared(memory: SharedMemory, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = row_bytes(dtype, shape)?;
        let shard =
            Shard::within(Place::Shared(Arc::new(memory)), 0, shape[0], bytes, bytes as isize)?;
        Self::from_shards(dtype, &shape[1..], vec![shard])
    }

    /// A copy of `rows` in shared memory.
    pub(crate) fn copy(rows: &Array) -> Result<Self> {
        let mut builder = Builder::new(rows.dtype(), rows.shape())?;
        builder.write(0, rows)?;
        builder.finish()
    }

    /// Reads `rows` in place while `lender` lives, or copies them if a row is not contiguous.
    pub(crate) fn borrow(rows: &Array<'static>, lender: Lender) -> Result<Self> {
        let bytes = row_bytes(rows.dtype(), rows.shape())?;
        match Shard::borrowed(rows, bytes, lender) {
            Ok(shard) => Self::from_shards(rows.dtype(), &rows.shape()[1..], vec![shard]),
            Err(_lent_until_copied) => {
                fallback!(
                    "an array whose rows are not each contiguous cannot be borrowed, so it is \
                     copied; make it row-major to hold it once"
                );
                Self::copy(rows)
            }
        }
    }

    /// A table of `dim` columns over `values`.
    pub(crate) fn from_vec(values: Vec<f32>, dim: usize) -> Result<Self> {
        Self::from_shards(DType::F32, &[dim], vec![Shard::owning(values, dim)])
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    /// The number of rows.
    pub(crate) fn len(&self) -> usize {
        self.shape[0]
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    pub(crate) fn has_gpu_shards(&self) -> bool {
        self.has_gpu_shards
    }

    /// Where the rows live, with the bytes in each place.
    pub(crate) fn places(&self) -> impl Iterator<Item = (&Place, usize)> {
        self.shards.iter().map(|shard| (shard.place(), shard.rows() * self.row_bytes))
    }

    /// Whether the borrowed host rows have been copied to shared memory, for an export or a GPU.
    pub(crate) fn has_shared_copy(&self) -> bool {
        self.host_shareable.get().is_some()
    }

    /// The table that every read goes to: this one, until its borrowed rows have been copied. So
    /// a change to the caller's array cannot make this process differ from a worker or a GPU.
    #[inline]
    pub(crate) fn current(&self) -> &Self {
        self.shareable.get().or(self.host_shareable.get()).unwrap_or(self)
    }

    /// The addresses of the rows that are in the caller's memory, on the host or on a GPU.
    pub(crate) fn borrowed_spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.current().shards.iter().filter_map(|shard| {
            let host = shard.is_borrowed().then(|| shard.span());
            host.map(|span| span.start as u64..span.end as u64).or_else(|| shard.lent_gpu_span())
        })
    }

    /// Fails if the addresses of the output called `name` overlap rows that this table reads.
    pub(crate) fn ensure_apart(&self, output: Range<u64>, name: &str) -> Result<()> {
        let overlaps = |shard: &Shard| {
            let host = shard.span();
            let rows = shard.lent_gpu_span().unwrap_or(host.start as u64..host.end as u64);
            rows.start.max(output.start) < rows.end.min(output.end)
        };
        let apart = !self.current().shards.iter().any(overlaps);
        ensure!(apart, InvalidArgument, "{name} overlaps the table's own rows");
        Ok(())
    }

    #[inline]
    fn shard_of(&self, row: usize) -> usize {
        self.starts.partition_point(|&start| start <= row) - 1
    }

    /// One row, at any alignment. Panics past the end, and for a row on a GPU: see `on_host`.
    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[u8] {
        let shard = self.shard_of(row);
        self.current().shards[shard].row(row - self.starts[shard])
    }

    /// Consecutive rows, as [`Self::row`] gives them.
    pub(crate) fn rows(&self, rows: Range<usize>) -> impl Iterator<Item = &[u8]> {
        assert!(rows.end <= self.len());
        let first = self.starts.partition_point(|&start| start <= rows.start).saturating_sub(1);
        let shards = self.current().shards[first..].iter().zip(&self.starts[first..]);
        shards.take_while(move |&(_, &start)| start < rows.end).flat_map(move |(shard, &start)| {
            let local = rows.start.saturating_sub(start)..shard.rows().min(rows.end - start);
            local.map(move |row| shard.row(row))
        })
    }

    /// The whole table, if it is one contiguous piece.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        match self.current().shards.as_slice() {
            [] => Some(&[]),
            [only] => only.bytes(),
            _ => None,
        }
    }

    /// Fills `out` with the rows that `ids` number.
    pub(crate) fn gather(&self, ids: &Array, out: ArrayMut) -> Result<()> {
        self.with_reader(|reader| reader.gather_to_host(ids, out))
    }

    /// This table in a form that another process can map.
    fn shareable(&self) -> Result<&Self> {
        let table = self.host_shareable()?;
        if !table.borrows_gpu_rows {
            return Ok(table);
        }
        self.shareable.get_or_try_init(|| table.with_own_blocks().map(Box::new))
    }

    /// This table, with the same shards, but none in host memory that is the caller's.
    fn host_shareable(&self) -> Result<&Self> {
        if !self.borrows_host_rows {
            return Ok(self);
        }
        self.host_shareable.get_or_try_init(|| {
            // One piece of memory for all, since each piece costs a descriptor.
            let bytes = self.row_bytes;
            let lent = self.shards.iter().filter(|shard| shard.is_borrowed()).cloned().collect();
            let lent = Self::from_shards(self.dtype, self.row_shape(), lent)?;
            let mut memory = SharedMemory::new(lent.len() * bytes)?;
            fallback!(
                "other processes and GPUs cannot read a borrowed array, so its {} bytes are copied; \
                 to hold them once, use a file, a builder, or a copy and drop the array",
                lent.len() * bytes
            );
            copy_in_parallel(memory.bytes_mut(), bytes, |rows, out| {
                let targets = out.chunks_exact_mut(bytes);
                lent.rows(rows).zip(targets).for_each(|(row, out)| out.copy_from_slice(row));
            })?;
            let (place, mut starts) = (Place::Shared(Arc::new(memory)), lent.starts.iter());
            let shards =
                self.shards.iter().map(|shard| match shard.is_borrowed().then(|| starts.next()) {
                    Some(Some(start)) => Shard::within(
                        place.clone(),
                        start * bytes,
                        shard.rows(),
                        bytes,
                        bytes as isize,
                    ),
                    _ => Ok(shard.clone()),
                });
            Self::from_shards(self.dtype, self.row_shape(), shards.collect::<Result<_>>()?)
                .map(Box::new)
        })
    }
}

impl Reader<'_> {
    /// Fills `out` with the rows of `ids`. Nothing is written unless every id is good.
    pub(crate) fn gather_to_host(&self, ids: &Array, out: ArrayMut) -> Result<()> {
        ensure!(!out.overlaps(ids.span()), InvalidArgument, "out overlaps ids");
        let values = memory::ids(ids)?;
        let out = self.host_target(&[ids.shape(), self.row_shape()].concat(), out)?;
        let rows = self.rows_of(&values, ids.shape())?;
        match self.codec {
            None => self.rows.copy_rows(&rows, out),
            Some(codec) => self.rows.decode_rows(codec, &rows, out),
        }
    }

    /// The bytes of `out`, after a check that it can take a result of that shape from this table.
    pub(crate) fn host_target<'a>(
        &self,
        shape: &[usize],
        out: ArrayMut<'a>,
    ) -> Result<&'a mut [u8]> {
        let span = out.span();
        self.rows.ensure_apart(span.start as u64..span.end as u64, out.name())?;
        out.into_bytes(self.dtype(), shape)
    }
}

/// Has `copy` fill `out`, which holds rows of `row_bytes`, one range of rows at a time.
fn copy_in_parallel(
    out: &mut [u8],
    row_bytes: usize,
    copy: impl Fn(Range<usize>, &mut [u8]) + Sync,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let step = COPY_TASK.div_ceil(row_bytes);
    let tasks = parallel::ranges(out.len() / row_bytes, step).zip(out.chunks_mut(step * row_bytes));
    parallel::for_each(tasks, |(rows, out)| {
        copy(rows, out);
        Ok(())
    })
}

/// Fails at the first id that is not a row number of the `owner`, which has `rows` rows.
pub(crate) fn check_rows(ids: &[i64], rows: usize, owner: &str) -> Result<()> {
    // The sign bit says whether any id is bad. Unlike a search, this loop is vectorised.
    let last = rows as i64 - 1;
    if ids.iter().fold(0, |any, &id| any | id | last.wrapping_sub(id)) >= 0 {
        return Ok(());
    }
    ids.iter().enumerate().try_for_each(|(i, &id)| check_row(i.into(), id, rows, owner))
}

fn check_row(i: Position, id: i64, rows: usize, owner: &str) -> Result<()> {
    ensure!(id >= 0, BadId, "ids[{i}] is {id}, but a row number cannot be negative");
    ensure!((id as usize) < rows, BadId, "ids[{i}] is {id}, but the {owner} has {rows} rows");
    Ok(())
}

#[cfg(test)]
mod tests;
