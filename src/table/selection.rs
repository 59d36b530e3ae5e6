//! Selections: tables that are some of another's rows, in any order, without a copy.
//!
//! A selection lists which row of the shards each row of the table is. Everything outside the table
//! goes by the table's row numbers. The shards, and the copies in faster tiers, go by their own. The
//! list is in shared memory, so workers and GPUs get it as they get an id map.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::format::ABSENT;
use super::look_ahead::look_up_dense;
use super::shards::Shards;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::shared::SharedMemory;
use crate::host::{arrays, interrupt, memory};

/// Invariant: an aligned vector of i64, each of which is a row of the table's shards.
#[derive(Clone)]
pub(super) struct Selection(Arc<Shards>);

impl Selection {
    /// The first `count` of `shard_rows`.
    pub(super) fn new(count: usize, shard_rows: &mut dyn Iterator<Item = i64>) -> Result<Self> {
        let mut memory = SharedMemory::new(count.saturating_mul(size_of::<i64>()))?;
        let entries: &mut [i64] = bytemuck::cast_slice_mut(memory.bytes_mut());
        for (i, (entry, row)) in entries.iter_mut().zip(shard_rows).enumerate() {
            interrupt::check_at(i + 1)?;
            *entry = row;
        }
        Ok(Self(Arc::new(Shards::from_shared(memory, DType::I64, &[count])?)))
    }

    /// One that was exported or serialized, after a check that it fits `shards`.
    pub(super) fn from_entries(entries: Shards, shards: &Shards) -> Result<Self> {
        let selection = Self(Arc::new(entries));
        let rows = selection.shard_rows();
        let fits = selection.0.dtype() == DType::I64
            && selection.0.shape() == [rows.len()]
            && rows.iter().all(|&row| (row as usize) < shards.len());
        ensure!(fits, BadFormat, "the list of selected rows is damaged");
        Ok(selection)
    }

    pub(super) fn entries(&self) -> &Arc<Shards> {
        &self.0
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The shards' row for each of the table's.
    pub(super) fn shard_rows(&self) -> &[i64] {
        bytemuck::try_cast_slice(self.0.bytes().unwrap_or_default()).unwrap_or_default()
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Result<Self> {
        Ok(Self(Arc::new(self.0.slice(rows)?)))
    }
}

/// The shards' row for one of a table's, which must exist.
pub(super) fn shard_row(selection: Option<&Selection>, row: usize) -> usize {
    selection.map_or(row, |selection| selection.shard_rows()[row] as usize)
}

/// The same for many. [`ABSENT`] stays as it is.
pub(super) fn shard_rows<'a>(
    selection: Option<&Selection>,
    rows: &'a [i64],
) -> Result<Cow<'a, [i64]>> {
    const _: () = assert!(ABSENT == -1, "it is what a dense lookup gives for it");
    let Some(selection) = selection else { return Ok(rows.into()) };
    let entries = bytemuck::cast_slice(selection.shard_rows());
    look_up_dense::<8>(entries, rows, bytemuck::pod_read_unaligned).map(Cow::from)
}

/// The rows that a caller selects of a table of `len`: by their numbers, or by a bool for each row.
pub(super) fn selected_rows(rows: &Array, len: usize) -> Result<Vec<i64>> {
    let count = rows.vector_len()?;
    if rows.dtype() == DType::Bool {
        ensure!(
            count == len,
            InvalidArgument,
            "rows is a mask of {count} bools, but the table has {len} rows"
        );
        let mut mask = memory::zeroed::<u8>(count, "a mask")?;
        rows.copy_rows(0..count, &mut mask);
        let kept = (0..).zip(mask).filter(|&(_, keep)| keep != 0).map(|(row, _)| row);
        return memory::collect(kept, "selected rows");
    }
    // The caller's memory may change at any time; this copy cannot.
    let numbers = memory::collect(arrays::ids(rows)?.iter().copied(), "selected rows")?;
    for (i, &row) in numbers.iter().enumerate() {
        ensure!((row as usize) < len, BadId, "rows[{i}] is {row}, but the table has {len} rows");
    }
    Ok(numbers)
}
