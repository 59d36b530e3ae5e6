//! Memory that other processes can map: an anonymous `memfd`. It needs no room in `/dev/shm` and
//! vanishes with its last user, however that ends.
//!
//! Another process opens it as `/proc/<pid>/fd/<fd>`. Pids and descriptors are reused, so the
//! memory's name has a random token, which the importer checks first.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::slice;

use once_cell::race::OnceBox;
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals,
    memfd_create,
};
use rustix::io::retry_on_intr;

use super::descriptor::Descriptor;
use super::log::fallback;
use super::mapping::{Advice, HUGE_PAGE, Mapping};
use super::token::random_token;
use super::{descriptor, limits, parallel};
use crate::error::{Error, Result};

/// No process can resize the memory, so no read of it can fault. There is no seal against writes,
/// which would allow only read-only pinning for a GPU.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub(crate) struct SharedMemory {
    file: Descriptor,
    mapping: Mapping,
    /// A second mapping, once a caller has been lent the memory to read.
    read_only: OnceBox<Mapping>,
    len: usize,
    token: u128,
}

/// The token goes in the name, where it can be checked without opening the file.
fn name(token: u128) -> String {
    format!("rowfeed-{token:032x}")
}

impl SharedMemory {
    /// `len` zeros, all reserved now, so that touching them later cannot raise `SIGBUS`.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let action = || format!("cannot reserve {len} bytes of shared memory");
        limits::ensure_memory(len, "shared memory")?;
        limits::ensure_file_size(len as u64).map_err(|error| error.about(action()))?;
        let memory = Self::create(len).map_err(|cause| Error::io(action(), cause))?;
        parallel::for_each(parallel::ranges(len, 16 * HUGE_PAGE), |range| {
            memory.reserve(range).map_err(|cause| match cause.kind() {
                io::ErrorKind::StorageFull => {
                    Error::io(action(), io::ErrorKind::OutOfMemory.into())
                }
                _ => Error::io(action(), cause),
            })
        })?;
        Ok(memory)
    }

    /// Whether the kernel puts such memory on huge pages now.
    pub(crate) fn gets_huge_pages() -> Result<bool> {
        Ok(Self::new(HUGE_PAGE)?.mapping.advise(0..HUGE_PAGE, Advice::HugePagesNow))
    }

    fn create(len: usize) -> io::Result<Self> {
        let token = random_token()?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(descriptor::open(|| memfd_create(name(token), flags))?);
        file.set_len(len as u64)?;
        retry_on_intr(|| fcntl_add_seals(&file, SEALS))?;
        Self::map(file, len, token)
    }

    fn map(file: File, len: usize, token: u128) -> io::Result<Self> {
        let mapping = Mapping::new(len, Some(&file))?;
        Ok(Self { file: Descriptor::new(file)?, mapping, read_only: OnceBox::new(), len, token })
    }

    fn reserve(&self, range: Range<usize>) -> io::Result<()> {
        let file = self.file.get()?;
        let allocate = |start: usize, len: usize| {
            retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start as u64, len as u64))
        };
        // One small page is enough to collapse into a huge one, and leaves nothing to copy.
        for start in range.clone().step_by(HUGE_PAGE).take(range.len() / HUGE_PAGE) {
            allocate(start, 1)?;
            if !self.mapping.advise(start..start + HUGE_PAGE, Advice::HugePagesNow) {
                fallback!(
                    "the kernel gave shared memory no huge pages, so random reads of it are \
                     slower; it takes Linux 6.1, and memory that is not fragmented"
                );
                break;
            }
        }
        Ok(allocate(range.start, range.len())?)
    }

    /// The token of the memory that a descriptor's path leads to, if that is ours.
    pub(crate) fn token_at(path: &Path) -> Option<u128> {
        let link = fs::read_link(path).ok()?;
        let hex = link.to_str()?.strip_prefix("/memfd:rowfeed-")?.strip_suffix(" (deleted)")?;
        u128::from_str_radix(hex, 16).ok()
    }

    /// Whether a descriptor's path leads to the memory with that token.
    pub(crate) fn is_at(path: &Path, token: u128) -> io::Result<bool> {
        Ok(fs::read_link(path)?.into_os_string() == *format!("/memfd:{} (deleted)", name(token)))
    }

    /// Maps the memory behind a descriptor's path, if it is the memory with that token.
    pub(crate) fn open(path: &Path, token: u128) -> io::Result<Option<Self>> {
        let named = |path: &Path| Self::is_at(path, token);
        let Some(file) = descriptor::open_if(path, true, named)? else { return Ok(None) };
        if !retry_on_intr(|| fcntl_get_seals(&file))?.contains(SEALS) {
            return Ok(None);
        }
        let len = file.metadata()?.len() as usize;
        Self::map(file, len, token).map(Some)
    }

    pub(crate) fn token(&self) -> u128 {
        self.token
    }

    /// Fails if the program has closed the descriptor. The memory stays mapped even then.
    pub(crate) fn fd(&self) -> io::Result<RawFd> {
        self.file.get().map(File::as_raw_fd)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the seals keep `len` bytes mapped, and memory is written only before it is
        // shared.
        unsafe { slice::from_raw_parts(self.mapping.start(), self.len) }
    }

    /// [`Self::bytes`] at other addresses, where a write faults. So no mistake of whoever is lent
    /// them can change the rows of this process or another.
    pub(crate) fn read_only_bytes(&self) -> io::Result<&[u8]> {
        let map = || Mapping::read_only(self.len, self.file.get()?).map(Box::new);
        let mapping = self.read_only.get_or_try_init(map)?;
        // SAFETY: as for `bytes`.
        Ok(unsafe { slice::from_raw_parts(mapping.start(), self.len) })
    }

    /// For several writers at once, who must keep apart, and have no slice of the whole.
    pub(crate) fn address(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// The same memory at other addresses. Later writes to the present ones no longer reach it.
    pub(crate) fn hand_over(&self) -> Result<Self> {
        let hand_over = || {
            let file = self.file.get()?;
            let heir = Self::map(descriptor::open(|| file.try_clone())?, self.len, self.token)?;
            self.mapping.make_private(file)?;
            Ok(heir)
        };
        hand_over().map_err(|cause| Error::io("cannot map shared memory", cause))
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `&mut self` excludes every other reference in this process.
        unsafe { slice::from_raw_parts_mut(self.mapping.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_opens_only_with_its_token_and_cannot_be_resized() {
        let mut memory = SharedMemory::new(HUGE_PAGE + 5).unwrap();
        memory.bytes_mut()[HUGE_PAGE + 4] = 7;
        assert!(memory.bytes().as_ptr().addr().is_multiple_of(HUGE_PAGE));
        let path = descriptor::path(None, memory.fd().unwrap());
        assert_eq!(SharedMemory::token_at(&path), Some(memory.token()));
        assert!(SharedMemory::open(&path, memory.token() ^ 1).unwrap().is_none());
        let opened = SharedMemory::open(&path, memory.token()).unwrap().unwrap();
        assert!(opened.bytes() == memory.bytes());
        assert!(opened.file.get().unwrap().set_len(1).is_err());
    }

    #[test]
    fn memory_that_has_the_name_but_no_seals_is_refused() {
        let unsealed =
            memfd_create(name(5), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        let path = descriptor::path(None, unsealed.as_raw_fd());
        assert!(SharedMemory::is_at(&path, 5).unwrap());
        assert!(SharedMemory::open(&path, 5).unwrap().is_none());
    }
}
