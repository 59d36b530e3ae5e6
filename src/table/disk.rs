//! The middle step of a lookup: bringing rows that are in files into memory, before any is copied.
//!
//! This file only says which bytes of which file each row is. `host::paging` decides whether they
//! need reading, and reads them all at once. A scan instead goes through each file's other mapping,
//! where the kernel reads ahead.

use std::ops::Range;

use super::Table;
use super::shards::Shards;
use crate::error::Result;
use crate::host::mapped_file::Access;
use crate::host::memory;
use crate::host::paging::FilePiece;

impl Table {
    /// Whether a lookup may have to read from a file.
    pub(crate) fn has_files(&self) -> bool {
        !self.shards.current().files().is_empty()
    }

    /// Waits until those of the numbered rows that exist are in memory, for a gather that comes later.
    pub(crate) fn bring(&self, rows: &[i64]) -> Result<()> {
        self.with_uncached(rows, &|shards, rows| {
            shards.ensure_rows_unchanged(rows)?;
            shards.residency.bring_ahead(rows.len(), &|i| shards.file_piece(rows[i] as usize))
        })
    }

    /// [`Self::bring`] for reads that follow at once, a few rows at a time. It is as cheap as a
    /// gather's own look while the files are in memory.
    pub(crate) fn bring_now(&self, rows: &[i64]) -> Result<()> {
        self.with_uncached(rows, &Shards::bring)
    }

    /// All the rows, if they are plain and lie end to end. Scattered ones must be brought first.
    pub(crate) fn packed(&self, access: Access) -> Option<&[u8]> {
        let is_plain = self.codec.is_none() && self.selection.is_none();
        self.shards.plain(access).filter(|_| is_plain)?.packed()
    }

    /// Fails if a scan of those [packed](Self::packed) rows cannot read them from their files.
    pub(crate) fn ensure_readable(&self, rows: Range<usize>) -> Result<()> {
        self.shards.ensure_readable(rows)
    }

    /// Has `bring` work on those of the rows that a lookup would read from the files.
    fn with_uncached(
        &self,
        rows: &[i64],
        bring: &dyn Fn(&Shards, &[i64]) -> Result<()>,
    ) -> Result<()> {
        if !self.has_files() {
            return Ok(());
        }
        let rows = &*self.shard_rows(rows)?;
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
        bring(self.shards.current(), rows)
    }
}

impl Shards {
    /// Checks the files of the numbered rows, and brings those rows into memory for a gather now.
    pub(super) fn bring(&self, rows: &[i64]) -> Result<()> {
        self.ensure_rows_unchanged(rows)?;
        self.bring_unchecked(rows)
    }

    /// [`Self::bring`] without the check. It passes over numbers that are of no row.
    pub(super) fn bring_unchecked(&self, rows: &[i64]) -> Result<()> {
        let shards = self.current();
        if shards.files().is_empty() {
            return Ok(());
        }
        let pieces = |i: usize| shards.file_piece(rows[i] as usize);
        shards.residency.bring(rows.len(), shards.row_bytes(), &pieces)
    }

    /// Readies the numbered rows for a worker in a long pass, and says how it is to read them. Rows
    /// that ascend closely are left to read-ahead, and others are brought page by page.
    pub(super) fn ready_for_pass(&self, rows: &[usize]) -> Result<Access> {
        /// Reading ahead over a longer gap between two rows costs more than a read of its own.
        const CLOSE_BYTES: usize = 32 << 10;
        if rows.is_empty() || self.current().files().is_empty() {
            return Ok(Access::Sequential);
        }
        let span = rows[0]..rows[rows.len() - 1] + 1;
        let skipped_bytes = span.len().saturating_sub(rows.len()) * self.row_bytes();
        if rows.is_sorted() && skipped_bytes <= rows.len() * CLOSE_BYTES {
            self.ensure_readable(span)?;
            return Ok(Access::Sequential);
        }
        self.bring_unchecked(bytemuck::cast_slice(rows))?;
        Ok(Access::Scattered)
    }

    /// Where the row is, if it lies in one piece in a file.
    fn file_piece(&self, row: usize) -> Option<FilePiece<'_>> {
        if row >= self.len() {
            return None;
        }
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
