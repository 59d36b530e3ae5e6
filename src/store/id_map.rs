//! Maps from ids to row numbers. Each is a table itself, so it is shared and saved like the rows.

use std::borrow::Cow;

use super::lookup::{AHEAD, TASK, look_up, look_up_dense};
use crate::array::{Array, Position};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory};
use crate::simd::copy::prefetch;
use crate::tensor::Tensor;
use crate::tensor::device::{Lookup, MapKind};

/// An id and its row plus one, so that zeroed memory is empty.
type Slot = [i64; 2];

/// Invariant: the tensor is contiguous.
pub(super) enum IdMap {
    /// The row of each id, as i32 or i64; negative for none.
    Dense(Tensor),
    /// A hash table of [`Slot`]s with linear probing, at most two thirds full.
    Sparse(Tensor),
}

/// Every id of a map, in the order of their rows. The ids of one row ascend.
pub(super) struct Listing {
    pub(super) ids: Vec<i64>,
    /// The row of each id, unless each row has exactly one.
    pub(super) rows: Option<Vec<i64>>,
}

/// Asks for an interrupt now and then, in a loop whose steps count from 0.
pub(super) fn check_interrupt(step: usize) -> Result<()> {
    if step.is_multiple_of(TASK) { interrupt::check() } else { Ok(()) }
}

fn damaged(id: i64, row: i64, rows: usize) -> Error {
    error!(
        BadFormat,
        "the id map is damaged: it puts id {id} in row {row}, but the store has {rows} rows"
    )
}

/// Where the search for `id` starts among `slots` slots. Part of the IPC handle's format.
fn home(id: i64, slots: usize) -> usize {
    // SplitMix64's finaliser: real ids are sequential, strided, or differ only in their high bits.
    let mut hash = id as u64;
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((u128::from(hash ^ (hash >> 31)) * slots as u128) >> 64) as usize
}

/// The slot that holds `id`, or the empty one where it belongs.
fn probe(slots: &[Slot], id: i64) -> Option<usize> {
    let home = home(id, slots.len());
    (home..slots.len()).chain(0..home).find(|&slot| slots[slot][1] == 0 || slots[slot][0] == id)
}

fn slots(table: &Tensor) -> Option<&[Slot]> {
    bytemuck::try_cast_slice(table.bytes()?).ok()
}

impl IdMap {
    pub(super) fn dense(id2index: &Array, rows: usize) -> Result<Self> {
        id2index.vector_len()?;
        memory::ensure_id_dtype("id2index", id2index.dtype())?;
        let map = Self::Dense(match id2index.dtype() {
            DType::I32 | DType::I64 => Tensor::copy(id2index)?,
            _ => {
                let widened = memory::ids(id2index)?;
                Tensor::copy(&Array::from_slice("id2index", &widened, id2index.shape()))?
            }
        });
        for (i, (id, row)) in map.dense_entries().enumerate() {
            check_interrupt(i)?;
            ensure!(row < rows, BadId, "id2index[{id}] is {row}, but the store has {rows} rows");
        }
        Ok(map)
    }

    /// A dense map that was saved or exported. Its entries are checked as they are used, so that
    /// opening it reads none of them.
    pub(super) fn from_dense(table: Tensor) -> Result<Self> {
        let integers = matches!(table.dtype(), DType::I32 | DType::I64) && table.shape().len() == 1;
        ensure!(
            integers && table.bytes().is_some(),
            BadFormat,
            "id2index is not a vector of integers"
        );
        Ok(Self::Dense(table))
    }

    pub(super) fn sparse(ids: &Array, rows: usize) -> Result<Self> {
        let count = ids.vector_len()?;
        ensure!(
            count == rows,
            InvalidArgument,
            "ids has {count} entries, but the table has {rows} rows"
        );
        Self::hash(&memory::ids(ids)?, |&id| id)
    }

    pub(super) fn from_saved_ids(ids: &Tensor, rows: usize) -> Result<Self> {
        let fits = ids.dtype() == DType::I64 && ids.shape() == [rows];
        let bytes = ids.bytes().filter(|_| fits);
        let bytes =
            bytes.ok_or_else(|| error!(BadFormat, "ids is not {rows} int64, one for each row"))?;
        // As bytes, since another program may have rewritten the file without aligning it.
        ids.while_unchanged(|| Self::hash(bytes.as_chunks().0, |&id| i64::from_le_bytes(id)))
    }

    pub(super) fn from_sparse(table: Tensor) -> Result<Self> {
        let usable = slots(&table).is_some_and(|slots| !slots.is_empty());
        ensure!(usable, BadFormat, "the handle's id map is not a hash table");
        Ok(Self::Sparse(table))
    }

    fn hash<T>(ids: &[T], value: impl Fn(&T) -> i64) -> Result<Self> {
        let count = ids.len() + ids.len() / 2 + 1;
        let mut memory = SharedMemory::new(count * size_of::<Slot>())?;
        let slots: &mut [Slot] = bytemuck::cast_slice_mut(memory.bytes_mut());
        for (row, id) in ids.iter().map(&value).enumerate() {
            check_interrupt(row)?;
            if let Some(later) = ids.get(row + AHEAD) {
                prefetch(slots[home(value(later), count)].as_ptr().cast());
            }
            let slot = &mut slots[probe(slots, id).expect("the table is never full")];
            ensure!(
                slot[1] == 0,
                InvalidArgument,
                "ids[{row}] is {id}, a duplicate of ids[{}]; each row needs an id of its own",
                slot[1] - 1
            );
            *slot = [id, row as i64 + 1];
        }
        Tensor::from_shared(memory, DType::I64, &[count, 2]).map(Self::Sparse)
    }

    pub(super) fn table(&self) -> &Tensor {
        let (Self::Dense(table) | Self::Sparse(table)) = self;
        table
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.table().bytes().expect("an id map is contiguous")
    }

    /// The same map, without a copy.
    pub(super) fn share(&self) -> Result<Self> {
        Ok(match self {
            Self::Dense(table) => Self::Dense(Tensor::concat(&[table])?),
            Self::Sparse(table) => Self::Sparse(Tensor::concat(&[table])?),
        })
    }

    /// Each id of a dense map that has a row, with that row, which is unchecked.
    pub(super) fn dense_entries(&self) -> impl Iterator<Item = (i64, usize)> {
        let rows = self.bytes().chunks_exact(self.table().dtype().size()).map(integer);
        (0..).zip(rows).filter_map(|(id, row)| Some((id, usize::try_from(row).ok()?)))
    }

    /// The ids of a table with that many rows.
    pub(super) fn listing(&self, rows: usize) -> Result<Listing> {
        let Self::Sparse(table) = self else {
            return self.table().while_unchanged(|| self.dense_listing(rows));
        };
        let mut ids = memory::zeroed(rows, "a store's ids")?;
        place_ids(table, &mut ids)?;
        Ok(Listing { ids, rows: None })
    }

    /// A counting sort of the ids by their rows.
    fn dense_listing(&self, rows: usize) -> Result<Listing> {
        let mut next = memory::zeroed::<usize>(rows, "a store's ids")?;
        for (i, (id, row)) in self.dense_entries().enumerate() {
            check_interrupt(i)?;
            *next.get_mut(row).ok_or_else(|| damaged(id, row as i64, rows))? += 1;
        }
        let one_each = next.iter().all(|&count| count == 1);
        let mut total = 0;
        for count in &mut next {
            total += std::mem::replace(count, total);
        }
        let mut ids = memory::zeroed(total, "a store's ids")?;
        let mut listed = (!one_each).then(|| memory::zeroed(total, "a store's ids")).transpose()?;
        for (i, (id, row)) in self.dense_entries().enumerate() {
            check_interrupt(i)?;
            ids[next[row]] = id;
            if let Some(listed) = &mut listed {
                listed[next[row]] = row as i64;
            }
            next[row] += 1;
        }
        Ok(Listing { ids, rows: listed })
    }

    /// The map of a table with that many rows.
    pub(super) fn over(&self, rows: usize) -> Mapped<'_> {
        let kind = match self {
            Self::Dense(table) if table.dtype() == DType::I32 => MapKind::Dense32,
            Self::Dense(_) => MapKind::Dense64,
            Self::Sparse(_) => MapKind::Sparse,
        };
        Mapped { kind, table: self.table(), bytes: self.bytes(), rows }
    }
}

/// An i32 or an i64, at any alignment.
#[inline(always)]
fn integer(bytes: &[u8]) -> i64 {
    match bytes.len() {
        4 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

pub(super) struct Mapped<'a> {
    kind: MapKind,
    table: &'a Tensor,
    bytes: &'a [u8],
    rows: usize,
}

impl Mapped<'_> {
    /// What the map says of each id, unchecked: its row, or a negative number if it has none.
    pub(super) fn find(&self, ids: &[i64]) -> Result<Vec<i64>> {
        self.ensure_unchanged()?;
        match self.kind {
            MapKind::Dense32 => look_up_dense::<4>(self.bytes, ids, integer),
            MapKind::Sparse => {
                let slots: &[Slot] = bytemuck::cast_slice(self.bytes);
                let ask = |id| {
                    // The search for an absent id often runs on into the next line.
                    let start = slots[home(id, slots.len())].as_ptr();
                    prefetch(start.cast());
                    prefetch(start.wrapping_add(8).cast());
                };
                look_up(ids, ask, |id| sparse_row(slots, id))
            }
            _ => look_up_dense::<8>(self.bytes, ids, integer),
        }
    }
}

fn sparse_row(slots: &[Slot], id: i64) -> i64 {
    probe(slots, id).map_or(-1, |slot| slots[slot][1].wrapping_sub(1))
}

impl Lookup for Mapped<'_> {
    fn rows<'a>(&self, ids: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        let mut found = self.find(ids)?;
        for (i, row) in found.iter_mut().enumerate().filter(|(_, row)| **row as usize >= self.rows)
        {
            *row = self.row(i.into(), ids[i])?;
        }
        Ok(found.into())
    }

    fn row(&self, i: Position, id: i64) -> Result<i64> {
        let (width, rows) = (self.kind.entry_bytes(), self.rows);
        let row = if let MapKind::Sparse = self.kind {
            let row = sparse_row(bytemuck::cast_slice(self.bytes), id);
            ensure!(row >= 0, BadId, "ids[{i}] is {id}, which is absent from the store's ids");
            row
        } else {
            let entry = self.bytes.chunks_exact(width).nth(id as usize);
            let row = integer(entry.ok_or_else(|| {
                let covered = self.bytes.len() / width;
                error!(BadId, "ids[{i}] is {id}, but id2index covers only the {covered} ids from 0")
            })?);
            ensure!(row >= 0, BadId, "ids[{i}] is {id}, which is absent: id2index[{id}] is {row}");
            row
        };
        if (row as usize) < rows { Ok(row) } else { Err(damaged(id, row, rows)) }
    }

    fn ensure_unchanged(&self) -> Result<()> {
        self.table.ensure_unchanged()
    }

    fn for_kernel(&self) -> (MapKind, &[u8]) {
        (self.kind, self.bytes)
    }
}

/// The id of each row, from a sparse map's table.
pub(super) fn ids_by_row(table: &Tensor, rows: usize) -> Result<Tensor> {
    let mut memory = SharedMemory::new(rows * size_of::<i64>())?;
    place_ids(table, bytemuck::cast_slice_mut(memory.bytes_mut()))?;
    Tensor::from_shared(memory, DType::I64, &[rows])
}

fn place_ids(table: &Tensor, ids: &mut [i64]) -> Result<()> {
    for slots in slots(table).expect("checked when the map was made").chunks(TASK) {
        interrupt::check()?;
        for &[id, row] in slots {
            if let Some(entry) = ids.get_mut((row as usize).wrapping_sub(1)) {
                *entry = id;
            }
        }
    }
    Ok(())
}
