//! Brings the rows that a search is about to scan from the file into memory.
//!
//! An IVF search knows its lists before it scans any. `host::paging` starts the reads of them all,
//! and the scan then uses the file's mapping without read-ahead, so no other list is read. A `Flat`
//! index is read from front to back, with read-ahead.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::list_rows::{ListRows, plain_halves};
use super::tasks::ListVisit;
use crate::distance::StoredRows;
use crate::error::Result;
use crate::host::mapped_file::MappedFile;
use crate::host::paging::{FilePiece, Residency};
use crate::host::{limits, memory};
use crate::index::faiss::{InvertedList, InvertedLists};
use crate::index::model::Model;

/// Lists of fewer bytes than this are taken to fit in memory, since asking takes time too.
const SURE_TO_FIT_BYTES: usize = 256 << 20;

/// Lists that were brought before are sampled this many times less often than a gather's rows, so
/// that one query of a few MiB makes no system call.
const SAMPLE_THINNING: usize = 8;

/// What an index knows about which of its lists are in memory.
pub(super) struct ListPaging {
    /// Whether each list has been brought before. Few others can be absent.
    brought: Vec<AtomicBool>,
    /// Notices when the kernel has dropped such lists again.
    residency: Residency,
}

impl ListPaging {
    pub(super) fn new(lists: &InvertedLists) -> Result<Self> {
        let brought =
            memory::collect((0..lists.len()).map(|_| AtomicBool::new(false)), "the lists")?;
        Ok(Self { brought, residency: Residency::default() })
    }

    /// Brings the lists of these visits into memory. Returns the mapping in which to scan them.
    pub(super) fn bring<'a>(
        &self,
        file: &'a MappedFile,
        lists: &InvertedLists,
        visits: &[ListVisit],
    ) -> Result<&'a [u8]> {
        let mut visited_bytes = 0usize;
        let mut new_lists = Vec::new();
        for visit in visits {
            let list = visit.list as usize;
            visited_bytes = visited_bytes.saturating_add(lists.byte_range(list).len());
            if !self.brought[list].load(Relaxed) {
                memory::reserve(&mut new_lists, 1, "the lists to visit")?;
                new_lists.push(list);
            }
        }
        // The last lists would push out the first, and those would come back a page at a time.
        if !fits_in_memory(visited_bytes.min(file.bytes().len())) {
            return Ok(file.bytes());
        }

        // A piece is sampled at its last page, and a list shares that page with the next list. So
        // each list is two pieces: all the first halves come first, and then the second halves.
        let half = |list: usize, is_second: bool| {
            let Range { start, end } = lists.byte_range(list);
            let middle = start.midpoint(end);
            Some(FilePiece { file, bytes: if is_second { middle..end } else { start..middle } })
        };
        new_lists.sort_unstable();
        new_lists.dedup();
        let count = new_lists.len();
        self.residency.bring_ahead(2 * count, &|i| half(new_lists[i % count], i >= count))?;
        for list in new_lists {
            self.brought[list].store(true, Relaxed);
        }
        let count = visits.len();
        let bytes_each = visited_bytes / (2 * count).max(1) / SAMPLE_THINNING;
        self.residency
            .bring(2 * count, bytes_each, &|i| half(visits[i % count].list as usize, i >= count))?;
        Ok(file.scattered_bytes())
    }
}

/// Whether so many bytes can stay in memory, with as much again to spare.
fn fits_in_memory(bytes: usize) -> bool {
    bytes < SURE_TO_FIT_BYTES || limits::ensure_memory(2 * bytes, "the lists to visit").is_ok()
}

/// The one list of a `Flat` or `SQfp16` index. A block that cannot be read is an error, and not a
/// fault.
pub(super) struct FlatFileRows<'a> {
    file: &'a MappedFile,
    list: InvertedList<'a>,
    /// Where the first row is in the file.
    offset: usize,
    model: &'a Model,
}

impl<'a> FlatFileRows<'a> {
    pub(super) fn new(file: &'a MappedFile, lists: &InvertedLists, model: &'a Model) -> Self {
        Self { file, list: lists.get(file.bytes(), 0), offset: lists.byte_range(0).start, model }
    }
}

impl ListRows for FlatFileRows<'_> {
    fn len(&self, _: usize) -> usize {
        self.list.len
    }

    fn id(&self, _: usize, row: usize) -> i64 {
        self.list.id(row)
    }

    fn buffer_len(&self, _: usize) -> usize {
        if self.model.is_flat_fp16 { self.model.dim } else { 0 }
    }

    fn rows<'a>(
        &'a self,
        _: usize,
        rows: Range<usize>,
        buffer: &'a mut Vec<f32>,
    ) -> Result<StoredRows<'a>> {
        let offset_of = |row: usize| self.offset + row * self.model.code_size();
        self.file.ensure_readable(offset_of(rows.start)..offset_of(rows.end))?;
        let codes = self.list.codes_from(rows.start);
        Ok(match self.model.is_flat_fp16 {
            true => plain_halves(codes, self.model.dim, buffer),
            false => StoredRows::Floats(codes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::distance::CostMetric;
    use crate::error::ErrorKind;
    use crate::index::faiss;

    /// Pages past the end of a file fail to be read, as those on a bad disk do.
    #[test]
    fn rows_that_cannot_be_read_are_an_error_that_names_the_file() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let model = Model::flat(CostMetric::L2, 1024);
        faiss::write_head(&mut file, &model, &[1024], None).unwrap();
        file.as_file().set_len(5 << 20).unwrap();
        let (mapped, _, lists) = faiss::open(file.path()).unwrap();
        file.as_file().set_len(3 << 20).unwrap();

        let rows = FlatFileRows::new(&mapped, &lists, &model);
        assert!(rows.rows(0, 0..10, &mut Vec::new()).is_ok());
        let visit = ListVisit { query: 0, list: 0, cost: 0.0 };
        let errors = [
            rows.rows(0, 1000..1010, &mut Vec::new()).err(),
            ListPaging::new(&lists).unwrap().bring(&mapped, &lists, &[visit]).err(),
        ];
        for error in errors.map(Option::unwrap) {
            assert_eq!(error.kind, ErrorKind::Io);
            assert!(error.message.contains(mapped.path.to_str().unwrap()), "{error}");
        }
    }
}
