//! The caller's memory that a store's tables read, over which no output may lie.
//!
//! The addresses are indexed once, so a lookup's check costs the same for any number of tables.

use std::ops::Range;

use super::table::PartitionedTable;
use crate::error::{Result, error};
use crate::table::SpanIndex;

/// Each span is labelled with its table's position.
pub(super) struct BorrowedSpans(SpanIndex<usize>);

impl BorrowedSpans {
    pub(super) fn of(tables: &[PartitionedTable]) -> Self {
        let spans = tables.iter().enumerate().flat_map(|(position, table)| {
            table.store.borrowed_spans().map(move |span| (span, position))
        });
        Self(SpanIndex::new(spans))
    }

    pub(super) fn ensure_apart(&self, out: Range<u64>, tables: &[PartitionedTable]) -> Result<()> {
        let Some(position) = self.0.overlapping(&out) else { return Ok(()) };
        Err(error!(InvalidArgument, "out overlaps the rows of table '{}'", tables[position].name))
    }
}
