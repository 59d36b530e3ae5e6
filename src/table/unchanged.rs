//! Checks that a table's files still hold the rows that it was opened on.
//!
//! Each check is one system call for each file. A short read checks the files that it touches
//! before it starts. A long one checks them all, before and after.

use std::sync::Arc;

use super::Table;
use super::shards::Shards;
use crate::error::Result;

/// Checking a file takes about as long as finding the shards of this many rows.
const ROWS_PER_CHECK: usize = 16;

impl Shards {
    /// Fails if one of the files has been rewritten or cut short.
    pub(super) fn ensure_unchanged(&self) -> Result<()> {
        self.current().files().iter().try_for_each(|file| file.ensure_unchanged())
    }

    /// The same, but it may pass over files that hold none of the numbered rows.
    pub(super) fn ensure_rows_unchanged(&self, rows: &[i64]) -> Result<()> {
        let current = self.current();
        if current.files().len() <= 1 + rows.len() / ROWS_PER_CHECK {
            return self.ensure_unchanged();
        }
        let mut touched = Vec::from_iter(rows.iter().map(|&row| self.shard_of(row as usize)));
        touched.sort_unstable();
        touched.dedup();
        let files = touched.into_iter().filter_map(|position| current.list()[position].file());
        let mut files = Vec::from_iter(files);
        files.dedup_by(|one, other| Arc::ptr_eq(one, other));
        files.into_iter().try_for_each(|file| file.ensure_unchanged())
    }

    /// Runs a long `read`, whose result counts only if no file changed meanwhile.
    pub(super) fn while_unchanged<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        // Another thread may copy the shards meanwhile, and these are the files that were read.
        let files = self.current().files();
        let check = || files.iter().try_for_each(|file| file.ensure_unchanged());
        check()?;
        let result = read();
        check()?;
        result
    }
}

impl Table {
    /// Fails if one of the table's files has been rewritten or cut short.
    pub(crate) fn ensure_unchanged(&self) -> Result<()> {
        self.shards.ensure_unchanged()
    }

    /// Runs a long `read` of the table, whose result counts only if no file changed meanwhile.
    pub(crate) fn while_unchanged<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.shards.while_unchanged(read)
    }
}
