//! Stores without a host copy, whose hot rows are only on GPUs.
//!
//! The hot rows of the first device group become the store's own first shards. The cold rows follow.
//! Those in files or on GPUs stay where they are. Those in host memory are packed into new memory,
//! so that the memory which they came from can be freed. A selection then puts the rows back in
//! their order, unless they are in it already.
//!
//! So such a store reads as any table with shards on GPUs does.

use std::ops::Range;
use std::sync::Arc;

use super::Table;
use super::placement::HotRows;
use super::row_loop::fill_in_parallel;
use super::selection::Selection;
use super::shard::{Place, Shard};
use super::shards::Shards;
use super::tiers::{self, HotCopies};
use crate::error::Result;
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory};

/// In place of the new number of a cold row, until that is known.
const COLD: i64 = -1;

/// The cold rows of one shard of the source.
#[derive(Clone, Default)]
struct ColdRows {
    count: usize,
    /// From the lowest to the highest, by their numbers in the shard.
    span: Range<usize>,
}

/// Where the cold rows of one shard of the source go.
#[derive(Clone, Copy)]
enum Destination {
    /// They keep their distances: the source's row `from` gets the number `to`.
    InPlace { from: usize, to: usize },
    /// The next one goes to that `slot` of the packed memory, and gets that `number`.
    Packed { slot: usize, number: usize },
}

/// A table of the same rows that reads the hot ones from their `copies`, and the hot rows that its
/// placement needs if there are several device groups.
pub(super) fn without_host_copy(
    source: &Table,
    copies: HotCopies,
) -> Result<(Table, Option<HotRows>)> {
    let parts = &copies.groups[0];
    let mut list = Vec::from_iter(parts.iter().flat_map(Shards::list).cloned());
    let first_parts = source.shards.with_list(list.clone())?;
    let number_of_rank = |rank: usize| first_parts.shard(rank % parts.len()).1 + rank / parts.len();

    let mut numbers = memory::collect((0..source.len()).map(|_| COLD), "the places of rows")?;
    for rank in 0..copies.rows {
        interrupt::check_at(rank)?;
        numbers[copies.row_of(rank)] = number_of_rank(rank) as i64;
    }
    list.extend(source.while_unchanged(|| place_cold_rows(source, copies.rows, &mut numbers))?);
    let shards = source.shards.with_list(list)?;

    let in_order = numbers.iter().copied().eq(0..shards.len() as i64);
    let selection = (!in_order).then(|| Selection::new(source.len(), &mut numbers.into_iter()));
    let needs_ranks = copies.groups.len() > 1 && parts.len() > 1;
    let ranks = needs_ranks.then(|| tiers::ranks(copies.rows, &number_of_rank, shards.len()));
    let hot = HotRows { rows: copies.rows, ranks: ranks.transpose()?, groups: copies.groups };
    let table =
        Table::new(source.kind, Arc::new(shards), source.codec.clone(), selection.transpose()?);
    Ok((table, Some(hot).filter(|hot| hot.groups.len() > 1)))
}

/// Whether the shard's rows cost host memory that would be freed with it.
fn is_in_memory(shard: &Shard) -> bool {
    matches!(shard.place(), Place::Shared(_) | Place::Borrowed(_))
}

/// The shards of the rows that are [`COLD`] in `numbers`, which get their numbers from `first` on.
fn place_cold_rows(source: &Table, first: usize, numbers: &mut [i64]) -> Result<Vec<Shard>> {
    let shards = source.shards.current();
    let cold_rows = find_cold_rows(source, numbers)?;

    let mut destinations = Vec::new();
    let mut next_number = first;
    let mut packed_count = 0;
    for ((shard, start), cold) in shards.iter().zip(&cold_rows) {
        if is_in_memory(shard) {
            destinations.push(Destination::Packed { slot: packed_count, number: next_number });
            packed_count += cold.count;
            next_number += cold.count;
        } else {
            let from = start + cold.span.start;
            destinations.push(Destination::InPlace { from, to: next_number });
            next_number += cold.span.len();
        }
    }

    let mut to_pack = memory::zeroed::<i64>(packed_count, "the places of rows")?;
    for (row, new_number) in numbers.iter_mut().enumerate().filter(|entry| *entry.1 == COLD) {
        interrupt::check_at(row)?;
        let row = source.shard_row(row);
        match &mut destinations[shards.shard_of(row)] {
            Destination::InPlace { from, to } => *new_number = (row - *from + *to) as i64,
            Destination::Packed { slot, number } => {
                to_pack[*slot] = row as i64;
                *new_number = *number as i64;
                *slot += 1;
                *number += 1;
            }
        }
    }

    let packed = pack(shards, &to_pack)?;
    let mut list = Vec::new();
    let mut slot = 0;
    for (shard, cold) in shards.list().iter().zip(cold_rows) {
        if is_in_memory(shard) {
            list.push(packed.slice(slot..slot + cold.count));
            slot += cold.count;
        } else {
            list.push(shard.slice(cold.span));
        }
    }
    Ok(list)
}

/// For each shard of the source.
fn find_cold_rows(source: &Table, numbers: &[i64]) -> Result<Vec<ColdRows>> {
    let shards = &source.shards;
    let mut all = vec![ColdRows::default(); shards.list().len()];
    for row in (0..numbers.len()).filter(|&row| numbers[row] == COLD) {
        interrupt::check_at(row)?;
        let row = source.shard_row(row);
        let position = shards.shard_of(row);
        let row = row - shards.shard(position).1;
        let cold = &mut all[position];
        let lowest = if cold.count == 0 { row } else { cold.span.start.min(row) };
        cold.span = lowest..cold.span.end.max(row + 1);
        cold.count += 1;
    }
    Ok(all)
}

/// A copy of the numbered rows in shared memory.
fn pack(shards: &Shards, rows: &[i64]) -> Result<Shard> {
    let row_bytes = shards.row_bytes();
    let mut memory = SharedMemory::new(rows.len() * row_bytes)?;
    fill_in_parallel(memory.bytes_mut(), row_bytes, |range, out| {
        shards.read(None, &rows[range], out)
    })?;
    Shard::packed(Place::Shared(Arc::new(memory)), 0, rows.len(), row_bytes)
}
