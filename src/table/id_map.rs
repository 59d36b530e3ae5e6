//! Maps from ids to row numbers.
//!
//! A dense map is a vector with the row of each id. A sparse one is a hash table, for ids of any
//! size. Either is held as a shard, so it is shared with workers and copied to GPUs as rows are.
//! A table without a map takes ids as row numbers, which only need a check.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::format::ABSENT;
use super::kind::HandleKind;
use super::look_ahead::{AHEAD, look_up, look_up_dense};
use super::shards::{PlainShards, Shards};
use crate::array::{Array, Position};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::mapped_file::Access;
use crate::host::shared::SharedMemory;
use crate::host::{arrays, interrupt, memory};
use crate::simd::copy::prefetch;

/// An id and its row plus one, so that zeroed memory is empty.
type Bucket = [i64; 2];

/// The numbers are those of the GPU's kernels, for which 0 is no map.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IdMapKind {
    /// The row of each id as an i32, or a negative number for none.
    Dense32 = 1,
    /// The same as an i64.
    Dense64 = 2,
    /// A hash table of [`Bucket`]s with linear probing, at most two thirds full.
    Sparse = 3,
}

#[derive(Clone)]
pub(super) struct IdMap {
    kind: IdMapKind,
    /// Invariant: they lie end to end on the host, and are aligned if they are buckets.
    entries: Arc<Shards>,
    /// Of the table.
    rows: usize,
    /// See [`Self::first_of_consecutive_ids`].
    first: Arc<OnceBox<Option<i64>>>,
}

/// Every id of a map, in the order of their rows. The ids of one row ascend.
pub(super) struct IdListing {
    pub(super) ids: Vec<i64>,
    /// The row of each id, unless each row has exactly one.
    pub(super) rows: Option<Vec<i64>>,
}

/// Fails at the first id that is not a row number of the `owner`, which has `rows` rows.
pub(super) fn check_row_numbers(ids: &[i64], rows: usize, owner: HandleKind) -> Result<()> {
    // The sign bit says whether any id is bad. Unlike a search, this loop is vectorised.
    let last = rows as i64 - 1;
    if ids.iter().fold(0, |any, &id| any | id | last.wrapping_sub(id)) >= 0 {
        return Ok(());
    }
    ids.iter().enumerate().try_for_each(|(i, &id)| check_row_number(i.into(), id, rows, owner))
}

pub(super) fn check_row_number(i: Position, id: i64, rows: usize, owner: HandleKind) -> Result<()> {
    ensure!(id >= 0, BadId, "ids[{i}] is {id}, but a row number cannot be negative");
    ensure!((id as usize) < rows, BadId, "ids[{i}] is {id}, but the {owner} has {rows} rows");
    Ok(())
}

/// Where the search for `id` starts among that many buckets. Part of the IPC handle's format.
fn home(id: i64, buckets: usize) -> usize {
    // SplitMix64's finaliser: real ids are sequential, strided, or differ only in their high bits.
    let mut hash = id as u64;
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((u128::from(hash ^ (hash >> 31)) * buckets as u128) >> 64) as usize
}

/// The bucket that holds `id`, or the empty one where it belongs.
fn probe(buckets: &[Bucket], id: i64) -> Option<usize> {
    let home = home(id, buckets.len());
    (home..buckets.len()).chain(0..home).find(|&at| buckets[at][1] == 0 || buckets[at][0] == id)
}

fn sparse_row(buckets: &[Bucket], id: i64) -> i64 {
    probe(buckets, id).map_or(-1, |at| buckets[at][1].wrapping_sub(1))
}

/// An i32 or an i64, at any alignment.
#[inline(always)]
fn integer(bytes: &[u8]) -> i64 {
    match bytes.len() {
        4 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

/// Making a map.
impl IdMap {
    fn new(kind: IdMapKind, entries: Arc<Shards>, rows: usize) -> Self {
        Self { kind, entries, rows, first: Arc::default() }
    }

    /// A checked copy of the row of each id.
    pub(super) fn dense(id2index: &Array, rows: usize) -> Result<Self> {
        id2index.vector_len()?;
        arrays::ensure_id_dtype("id2index", id2index.dtype())?;
        let entries = match id2index.dtype() {
            DType::I32 | DType::I64 => Shards::copy_of(id2index)?,
            _ => {
                let widened = arrays::ids(id2index)?;
                Shards::copy_of(&Array::from_slice("id2index", &widened, id2index.shape()))?
            }
        };
        let map = Self::from_dense(Arc::new(entries), rows)?;
        for (i, (id, row)) in map.dense_entries().enumerate() {
            interrupt::check_at(i)?;
            ensure!(row < rows, BadId, "id2index[{id}] is {row}, but the store has {rows} rows");
        }
        Ok(map)
    }

    /// A dense map that was saved or exported. Its entries are checked as they are used, so that
    /// opening it reads none of them.
    pub(super) fn from_dense(entries: Arc<Shards>, rows: usize) -> Result<Self> {
        let kind = match (entries.dtype(), entries.shape(), entries.bytes()) {
            (DType::I32, [_], Some(_)) => IdMapKind::Dense32,
            (DType::I64, [_], Some(_)) => IdMapKind::Dense64,
            _ => return Err(error!(BadFormat, "id2index is not a vector of integers")),
        };
        Ok(Self::new(kind, entries, rows))
    }

    /// A hash table of the id of each row.
    pub(super) fn sparse(ids: &Array, rows: usize) -> Result<Self> {
        let count = ids.vector_len()?;
        ensure!(
            count == rows,
            InvalidArgument,
            "ids has {count} entries, but the table has {rows} rows"
        );
        Self::hash(&arrays::ids(ids)?, |&id| id)
    }

    /// [`Self::sparse`] for ids that were saved.
    pub(super) fn from_saved_ids(ids: &Shards, rows: usize) -> Result<Self> {
        let fits = ids.dtype() == DType::I64 && ids.shape() == [rows];
        let Some(bytes) = ids.bytes().filter(|_| fits) else {
            return Err(error!(BadFormat, "ids is not {rows} int64, one for each row"));
        };
        // As bytes, since another program may have rewritten the file without aligning it.
        ids.while_unchanged(|| Self::hash(bytes.as_chunks().0, |&id| i64::from_le_bytes(id)))
    }

    /// A hash table that was exported.
    pub(super) fn from_sparse(entries: Arc<Shards>, rows: usize) -> Result<Self> {
        let buckets = bytemuck::try_cast_slice::<u8, Bucket>(entries.bytes().unwrap_or_default());
        let usable = buckets.is_ok_and(|buckets| !buckets.is_empty());
        ensure!(usable, BadFormat, "the handle's id map is not a hash table");
        Ok(Self::new(IdMapKind::Sparse, entries, rows))
    }

    /// The map of a table of just these rows, which must exist.
    pub(super) fn select(&self, rows: &[i64]) -> Result<Self> {
        let mut positions = memory::filled(ABSENT, self.rows, "selected rows")?;
        for (position, &row) in (0..).zip(rows) {
            let earlier = std::mem::replace(&mut positions[row as usize], position);
            ensure!(
                earlier == ABSENT,
                InvalidArgument,
                "rows[{earlier}] and rows[{position}] are both {row}, but an id can have only one row"
            );
        }
        let IdListing { ids, rows: own_rows } = self.listing()?;
        let Some(own_rows) = own_rows else { return Self::hash(rows, |&row| ids[row as usize]) };
        // Only a dense map can give a row no id or several.
        let mut id2index = memory::filled(ABSENT, self.entries.len(), "id2index")?;
        for (id, row) in ids.into_iter().zip(own_rows) {
            id2index[id as usize] = positions[row as usize];
        }
        Self::dense(&Array::from_slice("id2index", &id2index, &[id2index.len()]), rows.len())
    }

    fn hash<T>(ids: &[T], value: impl Fn(&T) -> i64) -> Result<Self> {
        let count = ids.len() + ids.len() / 2 + 1;
        let mut memory = SharedMemory::new(count * size_of::<Bucket>())?;
        let buckets: &mut [Bucket] = bytemuck::cast_slice_mut(memory.bytes_mut());
        for (row, id) in ids.iter().map(&value).enumerate() {
            interrupt::check_at(row)?;
            if let Some(later) = ids.get(row + AHEAD) {
                prefetch(buckets[home(value(later), count)].as_ptr().cast());
            }
            let bucket = &mut buckets[probe(buckets, id).expect("the table is never full")];
            ensure!(
                bucket[1] == 0,
                InvalidArgument,
                "ids[{row}] is {id}, a duplicate of ids[{}]; each row needs an id of its own",
                bucket[1] - 1
            );
            *bucket = [id, row as i64 + 1];
        }
        let entries = Shards::from_shared(memory, DType::I64, &[count, 2])?;
        Ok(Self::new(IdMapKind::Sparse, Arc::new(entries), ids.len()))
    }
}

/// Looking ids up.
impl IdMap {
    pub(super) fn kind(&self) -> IdMapKind {
        self.kind
    }

    pub(super) fn entries(&self) -> &Arc<Shards> {
        &self.entries
    }

    pub(super) fn entry_bytes(&self) -> usize {
        match self.kind {
            IdMapKind::Dense32 => size_of::<i32>(),
            IdMapKind::Dense64 => size_of::<i64>(),
            IdMapKind::Sparse => size_of::<Bucket>(),
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.entries.bytes().expect("an id map is contiguous")
    }

    fn buckets(&self) -> &[Bucket] {
        bytemuck::cast_slice(self.bytes())
    }

    /// What the map says of each id, unchecked: its row, or a negative number if it has none.
    fn entries_of(&self, ids: &[i64]) -> Result<Vec<i64>> {
        self.entries.ensure_unchanged()?;
        // Only a dense map can be in a file, and an id is then the number of its entry.
        self.entries.bring_unchecked(ids)?;
        let entries = self.entries.plain(Access::Scattered).and_then(PlainShards::packed);
        let entries = entries.unwrap_or_default();
        match self.kind {
            IdMapKind::Dense32 => look_up_dense::<4>(entries, ids, integer),
            IdMapKind::Dense64 => look_up_dense::<8>(entries, ids, integer),
            IdMapKind::Sparse => {
                let buckets = self.buckets();
                let ask = |id| {
                    // The search for an absent id often runs on into the next line.
                    let start = buckets[home(id, buckets.len())].as_ptr();
                    prefetch(start.cast());
                    prefetch(start.wrapping_add(8).cast());
                };
                look_up(ids, ask, |id| sparse_row(buckets, id))
            }
        }
    }

    /// The row of each id, or [`ABSENT`] if it has none.
    pub(super) fn find(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let mut rows = self.entries_of(ids)?;
        rows.iter_mut().for_each(|row| *row = ABSENT.max(*row));
        match rows.iter().position(|&row| row >= self.rows as i64) {
            Some(i) => Err(self.damaged(ids[i], rows[i])),
            None => Ok(rows),
        }
    }

    /// The row of each id. Fails at the first that has none.
    pub(super) fn rows(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let mut rows = self.entries_of(ids)?;
        for (i, row) in rows.iter_mut().enumerate() {
            if *row as usize >= self.rows {
                *row = self.row(i.into(), ids[i])?;
            }
        }
        Ok(rows)
    }

    /// The row of the id at position `i`, or why it has none.
    pub(super) fn row(&self, i: Position, id: i64) -> Result<i64> {
        let row = if self.kind == IdMapKind::Sparse {
            let row = sparse_row(self.buckets(), id);
            ensure!(row >= 0, BadId, "ids[{i}] is {id}, which is absent from the store's ids");
            row
        } else {
            let entry = self.bytes().chunks_exact(self.entry_bytes()).nth(id as usize);
            let row = integer(entry.ok_or_else(|| {
                let covered = self.entries.len();
                error!(BadId, "ids[{i}] is {id}, but id2index covers only the {covered} ids from 0")
            })?);
            ensure!(row >= 0, BadId, "ids[{i}] is {id}, which is absent: id2index[{id}] is {row}");
            row
        };
        if (row as usize) < self.rows { Ok(row) } else { Err(self.damaged(id, row)) }
    }

    /// The id of row 0, if the map is sparse and its ids count up from there, as those of a range of
    /// a larger table do. A row is then found by a subtraction.
    pub(super) fn first_of_consecutive_ids(&self) -> Option<i64> {
        if self.kind != IdMapKind::Sparse {
            return None;
        }
        let find_first = || {
            // Any other order of ids shows within a few buckets.
            let offset = |&[id, row]: &Bucket| id.wrapping_sub(row).wrapping_add(1);
            let first = offset(self.buckets().iter().find(|bucket| bucket[1] != 0)?);
            let follows = |bucket: &Bucket| (bucket[1] == 0) | (offset(bucket) == first);
            self.buckets().iter().all(follows).then_some(first)
        };
        *self.first.get_or_init(|| Box::new(find_first()))
    }

    fn damaged(&self, id: i64, row: i64) -> Error {
        error!(
            BadFormat,
            "the id map is damaged: it puts id {id} in row {row}, but the store has {} rows",
            self.rows
        )
    }
}

/// Listing the ids.
impl IdMap {
    pub(super) fn count(&self) -> Result<usize> {
        match self.kind {
            IdMapKind::Sparse => Ok(self.rows),
            _ => self.entries.while_unchanged(|| Ok(self.dense_entries().count())),
        }
    }

    pub(super) fn listing(&self) -> Result<IdListing> {
        if self.kind != IdMapKind::Sparse {
            return self.entries.while_unchanged(|| self.dense_listing());
        }
        let mut ids = memory::zeroed(self.rows, "a store's ids")?;
        self.place_sparse_ids(&mut ids)?;
        Ok(IdListing { ids, rows: None })
    }

    /// The id of each row of a sparse map.
    pub(super) fn ids_by_row(&self) -> Result<Shards> {
        let mut memory = SharedMemory::new(self.rows * size_of::<i64>())?;
        self.place_sparse_ids(bytemuck::cast_slice_mut(memory.bytes_mut()))?;
        Shards::from_shared(memory, DType::I64, &[self.rows])
    }

    fn place_sparse_ids(&self, ids: &mut [i64]) -> Result<()> {
        for (i, &[id, row]) in self.buckets().iter().enumerate() {
            interrupt::check_at(i)?;
            if let Some(entry) = ids.get_mut((row as usize).wrapping_sub(1)) {
                *entry = id;
            }
        }
        Ok(())
    }

    /// Each id of a dense map that has a row, with that row, which is unchecked.
    fn dense_entries(&self) -> impl Iterator<Item = (i64, usize)> {
        let rows = self.bytes().chunks_exact(self.entry_bytes()).map(integer);
        (0..).zip(rows).filter_map(|(id, row)| Some((id, usize::try_from(row).ok()?)))
    }

    /// A counting sort of the ids by their rows.
    fn dense_listing(&self) -> Result<IdListing> {
        let mut next = memory::zeroed::<usize>(self.rows, "a store's ids")?;
        for (i, (id, row)) in self.dense_entries().enumerate() {
            interrupt::check_at(i)?;
            *next.get_mut(row).ok_or_else(|| self.damaged(id, row as i64))? += 1;
        }
        let one_each = next.iter().all(|&count| count == 1);
        let mut total = 0;
        for count in &mut next {
            total += std::mem::replace(count, total);
        }
        let mut ids = memory::zeroed(total, "a store's ids")?;
        let mut rows = if one_each { None } else { Some(memory::zeroed(total, "a store's ids")?) };
        for (i, (id, row)) in self.dense_entries().enumerate() {
            interrupt::check_at(i)?;
            ids[next[row]] = id;
            if let Some(rows) = &mut rows {
                rows[next[row]] = row as i64;
            }
            next[row] += 1;
        }
        Ok(IdListing { ids, rows })
    }
}
