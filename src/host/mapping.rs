//! Mappings that start on a huge page boundary. On huge pages, random reads miss the TLB
//! far less, and first touch is several times faster.
//!
//! `mmap` cannot be asked for an alignment. So a larger range is reserved, its ends are given back,
//! and the memory is mapped over the rest.

use std::fs::File;
use std::ops::Range;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

pub(super) const HUGE_PAGE: usize = 2 << 20;
/// A multiple of every page size in use.
const GRANULE: usize = 64 << 10;

/// From Linux 6.1. Neither `rustix` nor every target of `libc` has it.
const MADV_COLLAPSE: i32 = 25;

pub(super) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a `Mapping` owns an address range and never touches its contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Shares the first `len` bytes of `file`, or without one maps private zeros.
    pub(super) fn new(len: usize, file: Option<&File>) -> io::Result<Self> {
        Self::with_access(len, file, ProtFlags::READ | ProtFlags::WRITE)
    }

    pub(super) fn read_only(len: usize, file: &File) -> io::Result<Self> {
        Self::with_access(len, Some(file), ProtFlags::READ)
    }

    fn with_access(len: usize, file: Option<&File>, access: ProtFlags) -> io::Result<Self> {
        let len = len.max(1).checked_next_multiple_of(GRANULE);
        let len =
            len.filter(|len| *len <= isize::MAX as usize).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self::reserve(len)?;
        let start = mapping.start.cast();
        // SAFETY: it replaces only the range that was just reserved, which nothing uses yet.
        unsafe {
            match file {
                Some(file) => {
                    mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)?
                }
                None => mmap_anonymous(start, len, access, MapFlags::PRIVATE | MapFlags::FIXED)?,
            }
        };
        mapping.advise(0..len, Advice::HugePages);
        Ok(mapping)
    }

    /// Turns a shared mapping of `file` into one whose pages are copied when they are written.
    pub(super) fn make_private(&self, file: &File) -> io::Result<()> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is ours, and shows the same bytes afterwards.
        unsafe { mmap(self.start.cast(), self.len, access, flags, file, 0)? };
        Ok(())
    }

    /// An aligned range of addresses, with no access to them yet.
    fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range, and only parts of that range are unmapped.
        unsafe {
            let padded_len = len + HUGE_PAGE;
            let padded =
                mmap_anonymous(ptr::null_mut(), padded_len, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let before = padded.addr().next_multiple_of(HUGE_PAGE) - padded.addr();
            let start = padded.byte_add(before);
            // An end that stays mapped costs only addresses.
            if before > 0 {
                let _ = munmap(padded, before);
            }
            let _ = munmap(start.byte_add(len), HUGE_PAGE - before);
            Ok(Self { start: start.cast(), len })
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the kernel took the advice.
    pub(super) fn advise(&self, range: Range<usize>, advice: Advice) -> bool {
        assert!(range.end <= self.len);
        let start = self.start.wrapping_add(range.start).cast();
        let advice = match advice {
            Advice::HugePages => mm::Advice::LinuxHugepage,
            Advice::HideFromChildren => mm::Advice::LinuxDontFork,
            Advice::ShowToChildren => mm::Advice::LinuxDoFork,
            Advice::HugePagesNow => {
                // SAFETY: as below.
                return unsafe { libc::madvise(start, range.len(), MADV_COLLAPSE) } == 0;
            }
        };
        // SAFETY: the range is ours, and no `Advice` changes what this process reads there.
        unsafe { madvise(start, range.len(), advice) }.is_ok()
    }
}

pub(super) enum Advice {
    HugePages,
    /// It works even where huge pages of shared memory are off.
    HugePagesNow,
    HideFromChildren,
    ShowToChildren,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever borrowed it is gone.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
