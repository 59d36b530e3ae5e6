//! Rows without ids are numbered on from the index's number of rows. This makes sure that none of
//! those numbers is an id already, as it is once rows have been removed.

use std::cell::Cell;
use std::ops::Range;

use super::add::AddCall;
use super::base_index::BaseIndex;
use super::sorted_run;
use super::work_folder::WorkFolder;
use crate::error::{Result, ensure};
use crate::host::{interrupt, parallel};

/// Ids that are read between looks for an interrupt.
const INTERRUPT_INTERVAL: usize = 1 << 20;

/// What has been found, so that each id is usually read once however many adds follow.
#[derive(Clone, Copy)]
pub(super) struct IdScan {
    /// How many of the adds have been read.
    adds: usize,
    /// The least id that is not behind the numbering, or `i64::MAX`.
    next: i64,
    largest: i64,
}

impl IdScan {
    fn note(&mut self, id: i64, first: i64) {
        self.largest = self.largest.max(id);
        if id >= first {
            self.next = self.next.min(id);
        }
    }
}

/// The rows that an index has so far.
pub(super) struct UsedIds<'a> {
    pub(super) base: Option<&'a BaseIndex>,
    /// Those that `base` does not hold.
    pub(super) adds: &'a [AddCall],
    pub(super) code_size: usize,
    pub(super) found: &'a Cell<Option<IdScan>>,
}

impl UsedIds<'_> {
    /// Not collective.
    pub(super) fn ensure_free(&self, folder: &WorkFolder, wanted: Range<usize>) -> Result<()> {
        let first = wanted.start as i64;
        let mut found = match self.found.get().filter(|found| found.next >= first) {
            Some(found) => found,
            None => self.read_base(first)?,
        };
        for add in self.adds[found.adds..].iter().filter(|add| add.has_given_ids) {
            for block in 0..add.blocks() {
                interrupt::check()?;
                let (name, key) = add.block(block);
                // The write refuses a block that is damaged.
                folder.load(&name, key, |contents| {
                    sorted_run::each_id(contents, self.code_size, |id| found.note(id, first))
                })?;
            }
        }
        found.adds = self.adds.len();
        self.found.set(Some(found));
        ensure!(
            found.next >= wanted.end as i64,
            InvalidArgument,
            "rows without ids would be numbered from {first} to {}, but the index has the id {} \
             already; pass ids. The largest in use is {}",
            wanted.end - 1,
            found.next,
            found.largest.max(first - 1)
        );
        Ok(())
    }

    fn read_base(&self, first: i64) -> Result<IdScan> {
        let mut found = IdScan { adds: 0, next: i64::MAX, largest: -1 };
        let Some(base) = self.base.filter(|base| base.lists.has_ids()) else {
            return Ok(found);
        };
        base.ensure_unchanged()?;
        for list in (0..base.lists.len()).map(|list| base.list(list)) {
            for rows in parallel::ranges(list.len, INTERRUPT_INTERVAL) {
                interrupt::check()?;
                rows.for_each(|row| found.note(list.id(row), first));
            }
        }
        Ok(found)
    }
}
