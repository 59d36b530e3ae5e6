//! The caller's memory that a store's tables read, over which no output may lie.

use std::ops::Range;

use super::Table;
use crate::error::{Result, error};

/// Sorted by `start`.
pub(super) struct Borrowed(Vec<Reach>);

/// Of the rows that start at `start` or below, those of `table` reach furthest: up to `end`.
struct Reach {
    start: u64,
    end: u64,
    table: usize,
}

impl Borrowed {
    pub(super) fn of(tables: &[Table]) -> Self {
        let mut reaches = Vec::new();
        for (table, Table { store, .. }) in tables.iter().enumerate() {
            store.with_reader(|reader| {
                for rows in [reader.rows].into_iter().chain(reader.resident) {
                    let reach = |Range { start, end }| Reach { start, end, table };
                    reaches.extend(rows.borrowed_spans().map(reach));
                }
            });
        }
        reaches.sort_unstable_by_key(|reach| reach.start);
        for i in 1..reaches.len() {
            if reaches[i - 1].end > reaches[i].end {
                reaches[i] = Reach { start: reaches[i].start, ..reaches[i - 1] };
            }
        }
        Self(reaches)
    }

    pub(super) fn ensure_apart(&self, out: Range<u64>, tables: &[Table]) -> Result<()> {
        let below = &self.0[..self.0.partition_point(|reach| reach.start < out.end)];
        match below.last().filter(|reach| reach.end > out.start && !out.is_empty()) {
            None => Ok(()),
            Some(reach) => {
                let name = &tables[reach.table].name;
                Err(error!(InvalidArgument, "out overlaps the rows of table '{name}'"))
            }
        }
    }
}
