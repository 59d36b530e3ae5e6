//! A gather from several sources at once: a store's cache and its files, or the ranks of a job.
//!
//! A source is a table, or rows that lie end to end, as in a message. Each row of the result is
//! named by a *slot*, which has the number of its source in the high bits and the row of that source
//! in the low ones. So every row goes straight from where it is to its place in the output. The slot
//! of an absent id is -1, which names no source.

use std::borrow::Cow;
use std::sync::atomic::Ordering;

use super::format::RowFormat;
use super::placement::HostCache;
use super::shards::PlainShards;
use super::{Table, row_loop};
use crate::array::RowsMut;
use crate::error::Result;
use crate::host::mapped_file::Access;
use crate::host::memory;

/// A slot has the number of a source above this many bits, and a row of that source in them.
pub(crate) const ROW_BITS: u32 = 40;

/// The source and the row that a slot names.
#[inline(always)]
pub(crate) fn split_slot(slot: usize) -> (usize, usize) {
    (slot >> ROW_BITS, slot & ((1 << ROW_BITS) - 1))
}

fn slot(source: usize, row: usize) -> i64 {
    (source << ROW_BITS | row) as i64
}

/// Rows on the host, as they are stored.
#[derive(Clone, Copy)]
pub(crate) enum MergeSource<'a> {
    Table(&'a Table),
    Packed(&'a [u8]),
}

/// A source whose rows are in memory, and can be lent one by one.
enum ReadySource<'a> {
    Packed(&'a [u8]),
    Sharded(PlainShards<'a>),
    /// The rows that were wanted of a table that needs a conversion, or has rows on GPUs.
    Converted(Vec<u8>),
}

/// The rows that the slots take from one source, in their order.
fn rows_from(source: usize, slots: &[i64]) -> Result<Vec<i64>> {
    let named = slots.iter().map(|&slot| split_slot(slot as usize));
    let rows = named.filter(|&(of, _)| of == source).map(|(_, row)| row as i64);
    memory::collect(rows, "row numbers")
}

/// The slots of one source, to be changed. The first change copies them all.
fn slots_of<'a>(
    source: usize,
    slots: &'a mut Cow<[i64]>,
) -> Result<impl Iterator<Item = &'a mut i64> + use<'a>> {
    if let Cow::Borrowed(given) = *slots {
        *slots = memory::collect(given.iter().copied(), "row numbers")?.into();
    }
    Ok(slots.to_mut().iter_mut().filter(move |slot| split_slot(**slot as usize).0 == source))
}

impl Table {
    /// Fills `out` with the row of each slot. All `sources` store rows as this table does.
    pub(crate) fn merge(
        &self,
        sources: &[MergeSource],
        slots: &[i64],
        format: &RowFormat,
        mut out: RowsMut,
    ) -> Result<()> {
        let mut slots = Cow::from(slots);
        let mut ready = Vec::new();
        // Each is one more source, after those that were given.
        let mut caches = Vec::new();
        for (number, &source) in sources.iter().enumerate() {
            ready.push(match source {
                MergeSource::Packed(rows) => ReadySource::Packed(rows),
                MergeSource::Table(table) => {
                    if table.selection.is_some() {
                        for own in slots_of(number, &mut slots)? {
                            *own = slot(number, table.shard_row(split_slot(*own as usize).1));
                        }
                    }
                    if let Some(cache) = &table.placement.cache {
                        table.divert_to_cache(
                            cache,
                            number,
                            sources.len() + caches.len(),
                            &mut slots,
                        )?;
                        caches.push(ReadySource::Packed(cache.bytes()));
                    }
                    table.make_ready(number, &mut slots)?
                }
            });
        }
        ready.extend(caches);

        let ready = ready.as_slice();
        let bytes = self.shards.row_bytes();
        let row = move |slot: usize| {
            let (source, row) = split_slot(slot);
            match &ready[source] {
                ReadySource::Packed(rows) => &rows[row * bytes..][..bytes],
                ReadySource::Sharded(shards) => shards.row(row),
                ReadySource::Converted(rows) => &rows[row * bytes..][..bytes],
            }
        };
        match out.as_packed().filter(|_| !format.converts() && !format.fills()) {
            Some(out) => row_loop::copy_rows(row, bytes, &slots, out),
            None => row_loop::convert_rows(row, format, &slots, out),
        }
    }

    /// Points those slots of this table whose rows are in its cache at the source that is the cache.
    fn divert_to_cache(
        &self,
        cache: &HostCache,
        own_number: usize,
        cache_number: usize,
        slots: &mut Cow<[i64]>,
    ) -> Result<()> {
        let slot_of = cache.finder();
        let mut hits = 0;
        for own in slots_of(own_number, slots)? {
            let (_, row) = split_slot(*own as usize);
            if let Some(cached) = slot_of(row) {
                *own = slot(cache_number, cached);
                hits += 1;
            }
        }
        self.hits.cache.fetch_add(hits, Ordering::Relaxed);
        Ok(())
    }

    /// Brings into memory the rows that the slots take from this table, the source of that `number`.
    fn make_ready(&self, number: usize, slots: &mut Cow<[i64]>) -> Result<ReadySource<'_>> {
        let plain = self.shards.plain(Access::Scattered);
        let mut rows = Vec::new();
        if self.has_files() || plain.is_none() {
            rows = rows_from(number, slots)?;
            self.note_disk_hits(&rows);
        }
        if let Some(shards) = plain {
            self.shards.bring(&rows)?;
            return Ok(shards.packed().map_or(ReadySource::Sharded(shards), ReadySource::Packed));
        }
        let mut converted =
            memory::zeroed(rows.len() * self.shards.row_bytes(), "a lookup's rows")?;
        self.shards.read(None, &rows, &mut converted)?;
        for (row, own) in slots_of(number, slots)?.enumerate() {
            *own = slot(number, row);
        }
        Ok(ReadySource::Converted(converted))
    }
}
