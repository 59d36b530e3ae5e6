//! The middle step of a lookup: bringing rows that are in files into memory, before any is copied.
//!
//! This file only says which bytes of which file each row is. `host::paging` decides whether they
//! need reading, and reads them all at once. A scan instead goes through each file's other mapping,
//! where the kernel reads ahead.

use std::ops::Range;

use super::Table;
use super::shards::Shards;
use crate::error::Result;
use crate::host::memory;
use crate::host::paging::FilePiece;

impl Table {
    /// Whether a lookup may have to read from a file.
    pub(crate) fn has_files(&self) -> bool {
        !self.shards.current().files().is_empty()
    }

    /// Waits until the numbered rows, which must exist, are in memory, for a gather that comes later.
    pub(crate) fn bring(&self, rows: &[i64]) -> Result<()> {
        if !self.has_files() {
            return Ok(());
        }
        let uncached;
        let rows = match &self.placement.cache {
            None => rows,
            Some(cache) => {
                let slot_of = cache.finder();
                let is_uncached = |row: &i64| slot_of(*row as usize).is_none();
                uncached = memory::collect(rows.iter().copied().filter(is_uncached), "a lookup")?;
                &uncached
            }
        };
        let shards = self.shards.current();
        shards.ensure_rows_unchanged(rows)?;
        shards.residency.bring_ahead(rows.len(), &|i| shards.file_piece(rows[i] as usize))
    }
}

impl Shards {
    /// Checks the files of the numbered rows, and brings those rows into memory for a gather now.
    pub(super) fn bring(&self, rows: &[i64]) -> Result<()> {
        let shards = self.current();
        if shards.files().is_empty() {
            return Ok(());
        }
        shards.ensure_rows_unchanged(rows)?;
        let pieces = |i: usize| shards.file_piece(rows[i] as usize);
        shards.residency.bring(rows.len(), shards.row_bytes(), &pieces)
    }

    /// Where the row is, if it lies in one piece in a file.
    fn file_piece(&self, row: usize) -> Option<FilePiece<'_>> {
        let (shard, first) = self.shard(self.shard_of(row));
        shard.file_piece(row - first..row - first + 1)
    }

    /// How many of the numbered rows are in files.
    pub(super) fn count_in_files(&self, rows: &[i64]) -> usize {
        let shards = self.current();
        match shards.rows_in_files {
            0 => 0,
            all if all == self.len() => rows.len(),
            _ => rows.iter().filter(|&&row| shards.is_in_file(row as usize)).count(),
        }
    }

    pub(super) fn is_in_file(&self, row: usize) -> bool {
        self.list()[self.shard_of(row)].file().is_some()
    }

    /// Fails if a scan that comes to these rows for the first time cannot read them from their files.
    pub(super) fn ensure_readable(&self, rows: Range<usize>) -> Result<()> {
        let shards = self.current();
        if rows.is_empty() || shards.files().is_empty() {
            return Ok(());
        }
        for (shard, own_rows) in shards.parts(rows) {
            if let Some(piece) = shard.file_piece(own_rows) {
                piece.file.ensure_readable(piece.bytes)?;
            }
        }
        Ok(())
    }
}
