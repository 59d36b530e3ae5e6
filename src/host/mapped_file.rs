//! Files mapped for reading, and what identifies one to another process.
//!
//! `numpy.save`, `torch.save` and `faiss.write_index` rewrite a file in place. A mapping then shows
//! the new bytes, or raises `SIGBUS` past the new end. So each call that reads a mapping first asks
//! [`MappedFile::ensure_unchanged`], and a long call asks again before it gives its result.
//!
//! Read-ahead belongs to a mapping. A scan needs it, and a lookup of single rows must not have it.
//! So a large file is mapped twice, once for each kind of [`Access`].

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use memmap2::{Advice, Mmap};
use once_cell::race::OnceBox;
use rustix::fs::Stat;
use rustix::process::Resource;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::descriptor::{self, Descriptor};
use super::{interrupt, limits};
use crate::error::{Error, Result, ensure, error};

/// The most that the kernel is sure to read for one piece of advice.
const ADVISED_BYTES: usize = 128 << 10;
/// What a scan has mapped, and so checked, at a time.
const SCANNED_BYTES: usize = 2 << 20;
/// A smaller file is mapped once, since read-ahead cannot waste much on it.
const SCATTERED_FROM: usize = 256 << 10;
/// A process may have 65,530 mappings, and a table may take half of them for its files' first ones.
const MAX_SCATTERED_MAPS: usize = 8192;

static SCATTERED_MAPS: AtomicUsize = AtomicUsize::new(0);

/// How a file is read.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    /// A fault reads the pages around it too.
    Sequential,
    /// A fault reads one page.
    Scattered,
}

/// A file's second mapping, without read-ahead.
struct ScatteredMap(Mmap);

impl ScatteredMap {
    /// `None` if the file is not worth one, or the process has no room for it.
    fn new(file: &File, len: usize) -> Option<Self> {
        if len < SCATTERED_FROM || SCATTERED_MAPS.load(Ordering::Relaxed) >= MAX_SCATTERED_MAPS {
            return None;
        }
        // SAFETY: as for the first mapping.
        let map = unsafe { memmap2::MmapOptions::new().len(len).map(file) }.ok()?;
        map.advise(Advice::Random).ok()?;
        SCATTERED_MAPS.fetch_add(1, Ordering::Relaxed);
        Some(Self(map))
    }
}

impl Drop for ScatteredMap {
    fn drop(&mut self) {
        SCATTERED_MAPS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Changes when a file is replaced or rewritten. Part of the IPC handle's format.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FileIdentity {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for FileIdentity {
    fn from(file: Metadata) -> Self {
        let modified = (file.mtime(), file.mtime_nsec());
        Self { device: file.dev(), inode: file.ino(), size: file.size(), modified }
    }
}

impl From<Stat> for FileIdentity {
    fn from(file: Stat) -> Self {
        let modified = (file.st_mtime, file.st_mtime_nsec);
        Self { device: file.st_dev, inode: file.st_ino, size: file.st_size as u64, modified }
    }
}

impl FileIdentity {
    pub(crate) fn is_at(self, path: &Path) -> io::Result<bool> {
        Ok(Self::from(fs::metadata(path)?) == self)
    }

    fn is_same_file(self, other: Self) -> bool {
        self.device == other.device && self.inode == other.inode
    }

    /// Waits until a further write would get another time. Files take theirs from a clock that
    /// ticks every few milliseconds, and some file systems keep only whole seconds.
    fn wait_for_next_tick(self) -> Result<()> {
        loop {
            let now = clock_gettime(ClockId::RealtimeCoarse);
            let same_time = match self.modified {
                (seconds, 0) => seconds == now.tv_sec,
                modified => modified == (now.tv_sec, now.tv_nsec),
            };
            if !same_time {
                return Ok(());
            }
            interrupt::check()?;
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}

pub(crate) struct MappedFile {
    map: Mmap,
    /// As long as `map`.
    scattered: Option<ScatteredMap>,
    /// For each [`SCANNED_BYTES`] of the file, whether a scan has read them.
    scanned: OnceBox<Vec<AtomicBool>>,
    /// Absolute, so that it means the same in any process.
    pub(crate) path: PathBuf,
    pub(crate) identity: FileIdentity,
    /// Reaches the file after it is renamed, replaced or deleted.
    file: Option<Descriptor>,
}

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io(format_args!("cannot open {}", path.display()), cause);
        // Without the flag, opening a named pipe waits for a writer.
        let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = descriptor::open(open).map_err(failed)?;
        let regular = file.metadata().map_err(failed)?.is_file();
        ensure!(regular, Io, "cannot map {}: it is not a regular file", path.display());
        let absolute = fs::canonicalize(path).or_else(|_| std::path::absolute(path));
        let mapped = Self::map(file, absolute.map_err(failed)?).map_err(failed)?;
        mapped.identity.wait_for_next_tick()?;
        mapped.ensure_unchanged()?;
        Ok(mapped)
    }

    /// Maps the file behind `route`, if it is the one known as `path` with that identity.
    pub(crate) fn reopen(
        route: &Path,
        path: &Path,
        identity: FileIdentity,
    ) -> io::Result<Option<Self>> {
        let same = |route: &Path| identity.is_at(route);
        let Some(file) = descriptor::open_if(route, false, same)? else { return Ok(None) };
        let mapped = Self::map(file, path.into())?;
        Ok((mapped.identity == identity).then_some(mapped))
    }

    fn map(file: File, path: PathBuf) -> io::Result<Self> {
        let identity = file.metadata()?.into();
        // SAFETY: readers treat the bytes as untrusted, and first ask `ensure_unchanged`. What can
        // still raise `SIGBUS` is in `docs/topics/disk.md`.
        let map = unsafe { Mmap::map(&file) }?;
        let scattered = ScatteredMap::new(&file, map.len());
        // A table of thousands of files must not use up the program's descriptors.
        let spare = (file.as_raw_fd() as u64) < limits::soft_limit(Resource::Nofile) / 4;
        let file = if spare { Some(Descriptor::new(file)?) } else { None };
        Ok(Self { map, scattered, scanned: OnceBox::new(), path, identity, file })
    }

    /// Fails if the file has been written to since it was mapped. It may have been replaced or
    /// deleted, since the mapping then keeps the old bytes. This costs one system call.
    pub(crate) fn ensure_unchanged(&self) -> Result<()> {
        let held = self.file.as_ref().and_then(Descriptor::stat).map(FileIdentity::from);
        let Some(now) = held.or_else(|| fs::metadata(&self.path).ok().map(FileIdentity::from))
        else {
            return Ok(());
        };
        let change = if now.size < self.identity.size { "cut short" } else { "rewritten" };
        ensure!(
            now == self.identity || !now.is_same_file(self.identity),
            Io,
            "{} has been {change} since it was opened; open it again. To replace a file that is \
             in use, write a new one and rename it",
            self.path.display()
        );
        Ok(())
    }

    pub(crate) fn fd(&self) -> Option<RawFd> {
        self.file.as_ref()?.get().ok().map(File::as_raw_fd)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// [`Self::bytes`], through the mapping for [`Access::Scattered`].
    pub(crate) fn scattered_bytes(&self) -> &[u8] {
        self.map_for(Access::Scattered)
    }

    fn map_for(&self, access: Access) -> &Mmap {
        match (access, &self.scattered) {
            (Access::Scattered, Some(scattered)) => &scattered.0,
            _ => &self.map,
        }
    }

    /// Starts to read just the pages of those bytes, unless they are in memory.
    pub(super) fn start_reading(&self, bytes: Range<usize>) {
        for start in bytes.clone().step_by(ADVISED_BYTES) {
            let len = ADVISED_BYTES.min(bytes.end - start);
            // It is only advice: what it does not read, a fault will.
            let _ = self.map.advise_range(Advice::WillNeed, start, len);
        }
    }

    /// Waits until those bytes are in memory, and maps them. Fails where a fault would raise `SIGBUS`.
    pub(super) fn wait_for(&self, access: Access, bytes: Range<usize>) -> Result<()> {
        let waited =
            self.map_for(access).advise_range(Advice::PopulateRead, bytes.start, bytes.len());
        // Any other refusal, such as that of Linux before 5.14, leaves the pages to their faults.
        let cause = waited.err().and_then(|cause| cause.raw_os_error());
        if !matches!(cause, Some(libc::EFAULT | libc::EHWPOISON)) {
            return Ok(());
        }
        self.ensure_unchanged()?;
        Err(error!(
            Io,
            "cannot read bytes {} to {} of {}: its disk or its file server has failed",
            bytes.start,
            bytes.end,
            self.path.display()
        ))
    }

    /// Fails if a scan that comes to those bytes for the first time cannot read them.
    pub(crate) fn ensure_readable(&self, bytes: Range<usize>) -> Result<()> {
        let len = self.map.len();
        let unscanned = || (0..len.div_ceil(SCANNED_BYTES)).map(|_| AtomicBool::new(false));
        let scanned = self.scanned.get_or_init(|| Box::new(unscanned().collect()));
        let parts = bytes.start / SCANNED_BYTES..bytes.end.div_ceil(SCANNED_BYTES);
        for (part, is_scanned) in parts.clone().zip(&scanned[parts]) {
            if !is_scanned.load(Ordering::Relaxed) {
                let start = part * SCANNED_BYTES;
                self.wait_for(Access::Sequential, start..len.min(start + SCANNED_BYTES))?;
                is_scanned.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_is_noticed_and_a_replacement_keeps_the_old_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows");
        for (bytes, change) in [("new bytes", "rewritten"), ("new", "cut short")] {
            fs::write(&path, "old bytes").unwrap();
            let mapped = MappedFile::open(&path).unwrap();
            fs::write(&path, bytes).unwrap();
            assert!(mapped.ensure_unchanged().unwrap_err().message.contains(change));
        }
        let mapped = MappedFile::open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        fs::write(&path, "another file").unwrap();
        mapped.ensure_unchanged().unwrap();
        assert_eq!(mapped.bytes(), b"new");
    }
}
