//! Checks that a table's files still hold the rows that it was opened on.

use std::sync::Arc;

use super::Tensor;
use super::shard::{Place, Shard};
use crate::error::Result;
use crate::host::mapped_file::MappedFile;

/// Checking a file takes about as long as finding the shards of this many rows.
const ROWS_PER_CHECK: usize = 16;

fn file_of(shard: &Shard) -> Option<&Arc<MappedFile>> {
    match shard.place() {
        Place::File(file) => Some(file),
        _ => None,
    }
}

/// The files behind the shards. One that backs neighbouring shards is listed once.
pub(super) fn files_of(shards: &[Shard]) -> Vec<Arc<MappedFile>> {
    let mut files = Vec::from_iter(shards.iter().filter_map(file_of).cloned());
    files.dedup_by(|one, other| Arc::ptr_eq(one, other));
    files
}

impl Tensor {
    /// Fails if one of the table's files has been rewritten or cut short.
    pub(crate) fn ensure_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.ensure_unchanged())
    }

    /// The same, but it may pass over files that hold none of the numbered rows.
    pub(crate) fn ensure_rows_unchanged(&self, rows: &[i64]) -> Result<()> {
        if self.files.len() <= 1 + rows.len() / ROWS_PER_CHECK {
            return self.ensure_unchanged();
        }
        let mut shards = Vec::from_iter(rows.iter().map(|&row| self.shard_of(row as usize)));
        shards.sort_unstable();
        shards.dedup();
        let mut files = shards.into_iter().filter_map(|shard| file_of(&self.shards[shard]));
        files.try_for_each(|file| file.ensure_unchanged())
    }

    /// Runs a long `read` of the table, whose result counts only if no file changed meanwhile.
    pub(crate) fn while_unchanged<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ensure_unchanged()?;
        let result = read();
        self.ensure_unchanged()?;
        result
    }
}
