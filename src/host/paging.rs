//! Brings scattered pieces of mapped files into memory, with all their reads in flight at once.
//!
//! Left to page faults, a thread waits for each piece in turn. So the kernel is first told of every
//! page that is wanted (`MADV_WILLNEED`), which starts the reads, and only then asked to map them
//! (`MADV_POPULATE_READ`), which waits. Unlike a fault, that reports a failed read as an error.
//!
//! Those two calls cost far more than copying a row that is in memory already. So they are first
//! tried on a sample, and made for the rest only if the sample went to the disk. The thread's own
//! counts of reads and major faults say whether it did. `mincore` cannot: it calls every page
//! resident in a file that the caller may not write.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use super::mapped_file::{Access, MappedFile};
use super::{memory, parallel};
use crate::error::Result;

/// The most pieces in a sample. It takes about 100 µs, as one read does, and is likely to catch the
/// 2% of absent pieces from which on it pays to advise them all.
const MAX_SAMPLE: usize = 64;
/// While files seem to be in memory, one piece is tried for this many bytes that are read.
const BYTES_PER_SAMPLE: usize = 1 << 20;
/// A smaller piece takes about as long to copy as one of this size.
const LEAST_PIECE_BYTES: usize = 512;
/// For this many lookups after one that went to the disk, the sample is the largest.
const WARY_LOOKUPS: u32 = 16;
/// A thread looks at its count of major faults once for this many pages that it reads.
const PAGES_PER_LOOK: usize = 1024;
/// Runs of pages that one task advises or maps.
const RUNS_PER_TASK: usize = 128;

/// Goes up whenever a thread finds that it has waited for a page that no sample foresaw.
static SURPRISES: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static PAGES_SINCE_LOOK: Cell<usize> = const { Cell::new(0) };
    static MAJOR_FAULTS_SEEN: Cell<libc::c_long> = const { Cell::new(0) };
}

/// Some bytes of a file, which will be read with [`Access::Scattered`].
pub(crate) struct FilePiece<'a> {
    pub(crate) file: &'a MappedFile,
    pub(crate) bytes: Range<usize>,
}

/// The piece at each position of a lookup, or `None` where no file is read.
pub(crate) type Pieces<'a, 'b> = &'b dyn Fn(usize) -> Option<FilePiece<'a>>;

/// What the recent lookups in one table or index say about whether its files are in memory.
pub(crate) struct Residency {
    wary_lookups: AtomicU32,
    surprises_seen: AtomicU32,
}

impl Default for Residency {
    fn default() -> Self {
        Self { wary_lookups: WARY_LOOKUPS.into(), surprises_seen: 0.into() }
    }
}

impl Residency {
    /// Brings `count` pieces, of about `bytes_each`, into memory for a lookup that follows at once.
    /// While the files have been in memory lately, a small lookup makes no system call here.
    pub(crate) fn bring(&self, count: usize, bytes_each: usize, pieces: Pieces) -> Result<()> {
        let pages_each = bytes_each.div_ceil(rustix::param::page_size());
        if self.is_wary(count.saturating_mul(pages_each)) {
            return self.bring_ahead(count, pieces);
        }
        let bytes = count.saturating_mul(bytes_each.max(LEAST_PIECE_BYTES));
        self.bring_if_absent(count, bytes / BYTES_PER_SAMPLE, pieces)
    }

    /// [`Self::bring`] for a lookup that comes later, so that there is time for the largest sample.
    pub(crate) fn bring_ahead(&self, count: usize, pieces: Pieces) -> Result<()> {
        self.bring_if_absent(count, MAX_SAMPLE, pieces)
    }

    fn bring_if_absent(&self, count: usize, sample: usize, pieces: Pieces) -> Result<()> {
        let sample = sample.min(MAX_SAMPLE).min(count);
        if sample == 0 || !sample_goes_to_disk(count, sample, pieces)? {
            return Ok(());
        }
        self.wary_lookups.store(WARY_LOOKUPS, Ordering::Relaxed);
        bring_all(count, pieces)
    }

    /// Counts one lookup of that many pages. Races between threads only cost or save a sample.
    fn is_wary(&self, pages: usize) -> bool {
        look_for_major_faults(pages);
        let surprises = SURPRISES.load(Ordering::Relaxed);
        if self.surprises_seen.load(Ordering::Relaxed) != surprises {
            self.surprises_seen.store(surprises, Ordering::Relaxed);
            self.wary_lookups.store(WARY_LOOKUPS, Ordering::Relaxed);
        }
        let left = self.wary_lookups.load(Ordering::Relaxed);
        if left > 0 {
            self.wary_lookups.store(left - 1, Ordering::Relaxed);
        }
        left > 0
    }
}

/// How often this thread has waited for a page, and how many blocks it has had read.
#[derive(PartialEq)]
struct DiskUse {
    major_faults: libc::c_long,
    blocks_read: libc::c_long,
}

impl DiskUse {
    fn so_far() -> Self {
        let mut usage = MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: the call fills the struct, or leaves its zeros, which are valid too.
        let usage = unsafe {
            libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
            usage.assume_init()
        };
        Self { major_faults: usage.ru_majflt, blocks_read: usage.ru_inblock }
    }
}

/// Now and then, tells every table if this thread has waited for a page. Any of them may be why.
fn look_for_major_faults(pages: usize) {
    let since_look = PAGES_SINCE_LOOK.get().saturating_add(pages);
    if since_look < PAGES_PER_LOOK {
        return PAGES_SINCE_LOOK.set(since_look);
    }
    PAGES_SINCE_LOOK.set(0);
    let faults = DiskUse::so_far().major_faults;
    if MAJOR_FAULTS_SEEN.replace(faults) != faults {
        SURPRISES.fetch_add(1, Ordering::Relaxed);
    }
}

/// Brings one page of `sample` evenly spaced pieces, and says whether any had to be read.
fn sample_goes_to_disk(count: usize, sample: usize, pieces: Pieces) -> Result<bool> {
    let picked = (1..=sample).filter_map(|i| pieces(i * count / sample - 1));
    let picked = picked.filter(|piece| !piece.bytes.is_empty());
    // The pages at the ends of a long piece may have come with its neighbours.
    let middle =
        |bytes: Range<usize>| bytes.start.midpoint(bytes.end)..bytes.start.midpoint(bytes.end) + 1;
    let picked = Vec::from_iter(picked.map(|piece| (piece.file, middle(piece.bytes))));
    let before = DiskUse::so_far();
    for (file, byte) in &picked {
        file.start_reading(byte.clone());
    }
    if DiskUse::so_far() != before {
        return Ok(true);
    }
    // Not every file system counts its reads. The read that began last is the likeliest to be
    // waited for, which counts as a major fault.
    for (file, byte) in picked.iter().rev() {
        file.wait_for(Access::Scattered, byte.clone())?;
    }
    Ok(DiskUse::so_far() != before)
}

/// Starts the reads of all the pieces, in the order of their files, and then waits for them.
fn bring_all(count: usize, pieces: Pieces) -> Result<()> {
    let runs = runs_of_pages(memory::collect((0..count).filter_map(pieces), "a lookup's reads")?);
    parallel::for_each(runs.chunks(RUNS_PER_TASK), |runs| {
        runs.iter().for_each(|run| run.file.start_reading(run.bytes.clone()));
        Ok(())
    })?;
    parallel::for_each(runs.chunks(RUNS_PER_TASK), |runs| {
        runs.iter().try_for_each(|run| run.file.wait_for(Access::Scattered, run.bytes.clone()))
    })
}

/// Sorts the pieces, and joins those whose pages touch into runs that take milliseconds to read.
fn runs_of_pages(mut pieces: Vec<FilePiece>) -> Vec<FilePiece> {
    const LONGEST_JOINED: usize = 128 << 10;
    let page = rustix::param::page_size();
    pieces.retain(|piece| !piece.bytes.is_empty());
    pieces.sort_unstable_by_key(|piece| (std::ptr::from_ref(piece.file), piece.bytes.start));
    pieces.dedup_by(|next, run| {
        let joins = std::ptr::eq(run.file, next.file)
            && next.bytes.start / page <= run.bytes.end.div_ceil(page)
            && run.bytes.len() < LONGEST_JOINED;
        if joins {
            run.bytes.end = run.bytes.end.max(next.bytes.end);
        }
        joins
    });
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn file_of(len: usize) -> (tempfile::NamedTempFile, MappedFile) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), vec![1; len]).unwrap();
        let mapped = MappedFile::open(file.path()).unwrap();
        (file, mapped)
    }

    #[test]
    fn pieces_are_joined_only_where_no_page_lies_between_them() {
        let page = rustix::param::page_size();
        let files = [file_of(1), file_of(1)];
        let piece = |file: usize, start: usize, len: usize| FilePiece {
            file: &files[file].1,
            bytes: start..start + len,
        };
        let pieces = vec![
            piece(0, 3 * page, 1),
            piece(1, 4 * page, 1),
            piece(0, 10, 5),
            piece(0, page + 7, 1),
            piece(0, 12, 1),
            piece(0, 2 * page, 0),
        ];
        let runs = Vec::from_iter(runs_of_pages(pieces).into_iter().map(|run| run.bytes));
        assert_eq!(runs, [10..page + 8, 3 * page..3 * page + 1, 4 * page..4 * page + 1]);
    }

    /// Pages past the end of a file fail to be read, as those on a bad disk do.
    #[test]
    fn a_page_that_cannot_be_read_is_an_error_that_names_the_file() {
        let (file, mapped) = file_of(1 << 20);
        file.as_file().set_len(1 << 19).unwrap();
        let pieces = |i: usize| Some(FilePiece { file: &mapped, bytes: i << 12..(i << 12) + 9 });
        bring_all(128, &pieces).unwrap();
        let errors = [
            bring_all(256, &pieces),
            Residency::default().bring(256, 9, &pieces),
            mapped.ensure_readable(0..1 << 20),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert_eq!(error.kind, ErrorKind::Io);
            assert!(error.message.contains(mapped.path.to_str().unwrap()), "{error}");
        }
    }

    #[test]
    fn small_lookups_in_a_resident_file_soon_stop_taking_samples() {
        let (_file, mapped) = file_of(1 << 16);
        let asked = Cell::new(0);
        let pieces = |i: usize| {
            asked.set(asked.get() + 1);
            Some(FilePiece { file: &mapped, bytes: i..i + 1 })
        };
        let residency = Residency::default();
        for _ in 0..1000 {
            residency.bring(8, 1, &pieces).unwrap();
        }
        // Other tests' threads may report some major faults of their own.
        assert!((8 * WARY_LOOKUPS as usize..4000).contains(&asked.get()), "{}", asked.get());
    }
}
