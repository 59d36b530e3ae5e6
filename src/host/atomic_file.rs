//! Files that appear whole and durable, or not at all.
//!
//! The bytes go to a file without a name, in the same folder. A commit syncs it, links it under a
//! temporary name, renames that over the path, and syncs the folder.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, accessat, linkat};

use super::access::FilePermissions;
use super::{descriptor, interrupt, limits, token};
use crate::error::{Error, Result, ensure};

/// Bytes written between looks for an interrupt.
const BLOCK: usize = 4 << 20;
/// How far writing may run ahead of the disk. It bounds the last sync, which is deaf to Ctrl-C.
const UNSYNCED: usize = 32 << 20;
/// Small writes are gathered up to this size.
const BUFFER: usize = 256 << 10;

/// A file being written. Until [`Self::commit`], whatever is at its path stays as it is.
pub(crate) struct AtomicFile {
    writer: BufWriter<File>,
    path: PathBuf,
    temporary: PathBuf,
    /// A file with no name vanishes even after `kill -9`, but not every file system has them.
    named: bool,
    durable: bool,
    written: usize,
}

fn failed(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), cause)
}

/// The absolute path at which a write to `path` lands. A link is followed, even to nothing yet, so
/// that the write replaces what it points to and not the link.
pub(crate) fn destination(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    loop {
        match fs::canonicalize(&path) {
            // A circle of links gives another error, so the loop ends.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => match fs::read_link(&path) {
                Ok(target) => path = path.with_file_name(target),
                Err(_) => return Ok(path),
            },
            other => return other,
        }
    }
}

impl AtomicFile {
    /// Starts a file of `size` bytes. It takes over the [`FilePermissions`] of the one that it replaces.
    pub(crate) fn create(path: &Path, size: u64) -> Result<Self> {
        Self::with_mode(path, size, 0o666)
    }

    /// The same, but a file that replaces none can be read by its owner alone.
    pub(crate) fn create_private(path: &Path, size: u64) -> Result<Self> {
        Self::with_mode(path, size, 0o600)
    }

    fn with_mode(path: &Path, size: u64, mode: u32) -> Result<Self> {
        let old = fs::metadata(path).ok();
        let replaceable = old.as_ref().is_none_or(|old| old.is_file());
        ensure!(replaceable, Io, "cannot write {}: it is not a regular file", path.display());
        limits::ensure_file_size(size).map_err(|error| error.about(path.display()))?;
        Self::start(path, mode).map_err(|cause| failed(path, cause))
    }

    fn start(path: &Path, mode: u32) -> io::Result<Self> {
        let path = destination(path)?;
        let access = FilePermissions::of(&path)?;
        if access.is_some() {
            // A rename would replace even a file that its owner has made read-only.
            accessat(CWD, &path, rustix::fs::Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let temporary = folder.join(format!(".rowfeed-{:032x}.tmp", token::random_token()?));
        let mut options = File::options();
        options.write(true).mode(if access.is_some() { 0o600 } else { mode });
        let unnamed =
            descriptor::open(|| options.clone().custom_flags(libc::O_TMPFILE).open(folder));
        let named = unnamed.is_err();
        let file =
            unnamed.or_else(|_| descriptor::open(|| options.create_new(true).open(&temporary)))?;
        let writer = BufWriter::with_capacity(BUFFER, file);
        let atomic = Self { writer, path, temporary, named, durable: true, written: 0 };
        if let Some(access) = access {
            access.give_to(atomic.writer.get_ref())?;
        }
        Ok(atomic)
    }

    /// With `false`, the file still appears whole, but need not survive a power cut.
    pub(crate) fn set_durable(&mut self, durable: bool) {
        self.durable = durable;
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for block in bytes.chunks(BLOCK) {
            let before = self.written;
            self.written += block.len();
            self.writer.write_all(block).map_err(|cause| failed(&self.path, cause))?;
            if self.written / BLOCK > before / BLOCK {
                interrupt::check()?;
                self.write_back().map_err(|cause| failed(&self.path, cause))?;
            }
        }
        Ok(())
    }

    /// Fails if the file may not grow by that many bytes. It is for one whose size was not known.
    pub(crate) fn ensure_room(&self, bytes: usize) -> Result<()> {
        let size = self.written.saturating_add(bytes) as u64;
        limits::ensure_file_size(size).map_err(|error| error.about(self.path.display()))
    }

    /// Replaces the first bytes, such as a header that counts what follows it.
    pub(crate) fn rewrite_start(&mut self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.written);
        let flushed = self.writer.flush();
        let rewritten = flushed.and_then(|()| self.writer.get_ref().write_all_at(bytes, 0));
        rewritten.map_err(|cause| failed(&self.path, cause))
    }

    /// Has the disk work while we do, and waits for what was written long ago.
    fn write_back(&self) -> io::Result<()> {
        if !self.durable {
            return Ok(());
        }
        let fd = self.writer.get_ref().as_raw_fd();
        // SAFETY: it takes no pointer. `rustix` lacks this call.
        let sync = |len: usize, flags| unsafe { libc::sync_file_range(fd, 0, len as i64, flags) };
        sync(self.written, libc::SYNC_FILE_RANGE_WRITE);
        let old = self.written.saturating_sub(UNSYNCED);
        if old == 0 || sync(old, libc::SYNC_FILE_RANGE_WAIT_BEFORE) == 0 {
            return Ok(());
        }
        // A failure that the wait has reported is not reported again by the last sync.
        let cause = io::Error::last_os_error();
        if cause.kind() == io::ErrorKind::Unsupported { Ok(()) } else { Err(cause) }
    }

    /// The name under which a process that is killed may leave the file.
    pub(crate) fn temporary(&self) -> &Path {
        &self.temporary
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.publish().map_err(|cause| failed(&self.path, cause))
    }

    fn publish(&mut self) -> io::Result<()> {
        let sync = |file: &File| if self.durable { file.sync_all() } else { Ok(()) };
        self.writer.flush()?;
        sync(self.writer.get_ref())?;
        if !self.named {
            let unnamed = descriptor::path(None, self.writer.get_ref().as_raw_fd());
            linkat(CWD, unnamed, CWD, &self.temporary, AtFlags::SYMLINK_FOLLOW)?;
            self.named = true;
        }
        fs::rename(&self.temporary, &self.path)?;
        self.named = false;
        let folder = self.path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        sync(&descriptor::open(|| File::open(folder))?)
    }
}

/// Whether it could be an [`AtomicFile::temporary`].
pub(crate) fn is_temporary(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b".rowfeed-") && name.ends_with(b".tmp")
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if self.named {
            // The error that brought us here is the one worth reporting.
            let _ = fs::remove_file(&self.temporary);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn written(path: &Path, text: &str) -> AtomicFile {
        let mut file = AtomicFile::create(path, text.len() as u64).unwrap();
        file.write(text.as_bytes()).unwrap();
        file
    }

    #[test]
    fn only_a_commit_replaces_the_file_and_it_keeps_the_mode() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        drop(written(&path, "dropped"));
        let file = written(&path, "new");
        assert!(is_temporary(file.temporary()));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        file.commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_stays_a_link_even_if_it_points_to_nothing_yet() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        symlink("target", &link).unwrap();
        written(&link, "new").commit().unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(folder.path().join("target")).unwrap(), b"new");
    }

    #[test]
    fn a_folder_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let error = AtomicFile::create(folder.path(), 0).err().unwrap();
        assert!(error.message.ends_with("it is not a regular file"));
    }
}
