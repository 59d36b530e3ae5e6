//! A gather from several sources at once: the last step of a lookup whose rows are on many ranks.
//!
//! A source is a table, or the rows of a message. Each row of the result is named by a *slot*,
//! which has the number of its source in the high bits and the row of that source in the low ones.
//! So every row goes straight from where it is to its place in the output.

use super::codec::Form;
use super::shards::PlainShards;
use super::{Table, row_loop};
use crate::error::Result;
use crate::host::memory;

/// A slot has the number of a source above this many bits, and a row of that source in them.
pub(crate) const ROW_BITS: u32 = 40;

/// The source and the row that a slot names.
#[inline(always)]
pub(crate) fn split_slot(slot: usize) -> (usize, usize) {
    (slot >> ROW_BITS, slot & ((1 << ROW_BITS) - 1))
}

/// Rows on the host, as they are stored.
#[derive(Clone, Copy)]
pub(crate) enum MergeSource<'a> {
    Table(&'a Table),
    Packed(&'a [u8]),
}

/// A source whose rows can be lent one by one.
#[derive(Clone, Copy)]
enum PlainSource<'a> {
    Packed(&'a [u8]),
    Sharded(PlainShards<'a>),
}

/// The rows that the slots take from one source, in their order.
fn rows_from(source: usize, slots: &[i64]) -> Result<Vec<i64>> {
    let named = slots.iter().map(|&slot| split_slot(slot as usize));
    let rows = named.filter(|&(of, _)| of == source).map(|(_, row)| row as i64);
    memory::collect(rows, "row numbers")
}

impl Table {
    /// Fills `out` with the decoded row of each slot. All `sources` store rows as this table does.
    pub(crate) fn merge(
        &self,
        sources: &[MergeSource],
        slots: &[i64],
        out: &mut [u8],
    ) -> Result<()> {
        let mut plain = Vec::with_capacity(sources.len());
        for (number, &source) in sources.iter().enumerate() {
            let table = match source {
                MergeSource::Table(table) => table,
                MergeSource::Packed(rows) => {
                    plain.push(PlainSource::Packed(rows));
                    continue;
                }
            };
            if let Some(rows) = table.shards.bytes() {
                table.ensure_unchanged()?;
                plain.push(PlainSource::Packed(rows));
            } else if let Some(shards) = table.shards.plain() {
                // It may have far more files than the lookup has rows.
                table.shards.ensure_rows_unchanged(&rows_from(number, slots)?)?;
                plain.push(PlainSource::Sharded(shards));
            } else {
                return self.merge_after_reading(table, number, sources, slots, out);
            }
        }
        let plain = plain.as_slice();
        let bytes = self.shards.row_bytes();
        let row = move |slot: usize| {
            let (source, row) = split_slot(slot);
            match plain[source] {
                PlainSource::Packed(rows) => &rows[row * bytes..][..bytes],
                PlainSource::Sharded(shards) => shards.row(row),
            }
        };
        match self.codec() {
            None => row_loop::copy_rows(row, bytes, slots, out),
            Some(codec) => row_loop::decode_rows(row, codec, slots, out),
        }
    }

    /// [`Self::merge`], where `table`, the source with that `number`, cannot lend its rows.
    fn merge_after_reading(
        &self,
        table: &Table,
        number: usize,
        sources: &[MergeSource],
        slots: &[i64],
        out: &mut [u8],
    ) -> Result<()> {
        let rows = rows_from(number, slots)?;
        let mut packed = memory::zeroed(rows.len() * table.shards.row_bytes(), "a lookup's rows")?;
        table.read(&rows, Form::Stored, &mut packed)?;
        let mut sources = sources.to_vec();
        sources[number] = MergeSource::Packed(&packed);
        let mut slots = memory::collect(slots.iter().copied(), "row numbers")?;
        let own = slots.iter_mut().filter(|slot| split_slot(**slot as usize).0 == number);
        for (row, slot) in own.enumerate() {
            *slot = (number << ROW_BITS | row) as i64;
        }
        self.merge(&sources, &slots, out)
    }
}
