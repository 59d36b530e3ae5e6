//! Files mapped for reading, and what identifies one to another process.
//!
//! `numpy.save`, `torch.save` and `faiss.write_index` rewrite a file in place. A mapping then shows
//! the new bytes, or raises `SIGBUS` past the new end. So each call that reads a mapping first asks
//! [`MappedFile::ensure_unchanged`], and a long call asks again before it gives its result.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use memmap2::Mmap;
use rustix::fs::Stat;
use rustix::process::Resource;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::descriptor::{self, Descriptor};
use super::{interrupt, limits};
use crate::error::{Error, Result, ensure};

/// Changes when a file is replaced or rewritten. Part of the IPC handle's format.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Identity {
    fn from(file: Metadata) -> Self {
        let modified = (file.mtime(), file.mtime_nsec());
        Self { device: file.dev(), inode: file.ino(), size: file.size(), modified }
    }
}

impl From<Stat> for Identity {
    fn from(file: Stat) -> Self {
        let modified = (file.st_mtime, file.st_mtime_nsec);
        Self { device: file.st_dev, inode: file.st_ino, size: file.st_size as u64, modified }
    }
}

impl Identity {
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
    /// Absolute, so that it means the same in any process.
    pub(crate) path: PathBuf,
    pub(crate) identity: Identity,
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
        identity: Identity,
    ) -> io::Result<Option<Self>> {
        let same = |route: &Path| identity.is_at(route);
        let Some(file) = descriptor::open_if(route, false, same)? else { return Ok(None) };
        let mapped = Self::map(file, path.into())?;
        Ok((mapped.identity == identity).then_some(mapped))
    }

    fn map(file: File, path: PathBuf) -> io::Result<Self> {
        let identity = file.metadata()?.into();
        // SAFETY: readers treat the bytes as untrusted, and first ask `ensure_unchanged`. Only a
        // file that is cut short in the middle of a call can still raise `SIGBUS`.
        let map = unsafe { Mmap::map(&file) }?;
        // A table of thousands of files must not use up the program's descriptors.
        let spare = (file.as_raw_fd() as u64) < limits::soft_limit(Resource::Nofile) / 4;
        let file = if spare { Some(Descriptor::new(file)?) } else { None };
        Ok(Self { map, path, identity, file })
    }

    /// Fails if the file has been written to since it was mapped. It may have been replaced or
    /// deleted, since the mapping then keeps the old bytes. This costs one system call.
    pub(crate) fn ensure_unchanged(&self) -> Result<()> {
        let held = self.file.as_ref().and_then(Descriptor::stat).map(Identity::from);
        let Some(now) = held.or_else(|| fs::metadata(&self.path).ok().map(Identity::from)) else {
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
