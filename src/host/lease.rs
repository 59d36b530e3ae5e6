//! Tells an exporter whether any importer still uses something, and importers whether it still
//! stands, in a way that survives `kill -9` of either.
//!
//! The exporter holds a write lock on one byte of a `memfd`, and each importer a read lock on the
//! next. A lock belongs to an open file that nothing but a mapping keeps open, and forks leave that
//! mapping out. So it ends with its process, no child inherits it, and closing another descriptor
//! of the file does not drop it, as it would drop a classic `fcntl` lock.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use super::descriptor;
use super::fork::Process;
use super::mapping::{Advice, Mapping};
use super::shared::SharedMemory;
use crate::error::{Error, Result};

const EXPORTER: i64 = 0;
const IMPORTERS: i64 = 1;

/// Sets or asks about a lock on one byte, and gives the lock's kind. `rustix` lacks these locks.
fn fcntl(fd: RawFd, command: i32, kind: i32, byte: i64) -> io::Result<i32> {
    let mut lock =
        libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: the locking commands take one `flock`.
    match unsafe { libc::fcntl(fd, command, &mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// A lock, until this is dropped.
pub(crate) struct FileLock {
    /// What keeps the locked file open.
    mapping: Option<Mapping>,
    process: Process,
}

impl FileLock {
    /// Locks any file, which is open for reading and writing, unless another has. Close it then.
    pub(crate) fn exclusive(file: &File) -> io::Result<Option<Self>> {
        Self::new(file, libc::F_WRLCK, 0)
    }

    fn new(file: &File, kind: i32, byte: i64) -> io::Result<Option<Self>> {
        match fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, kind, byte) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            other => other?,
        };
        let mapping = Mapping::new(1, Some(file))?;
        mapping.advise(0..mapping.len(), Advice::HideFromChildren);
        Ok(Some(Self { mapping: Some(mapping), process: Process::current() }))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if self.process != Process::current() {
            // A child never had the mapping, and may have another at its address.
            std::mem::forget(self.mapping.take());
        }
    }
}

/// The `memfd` whose bytes are locked.
pub(crate) struct Lease(pub(crate) SharedMemory);

impl Lease {
    /// A new lease, which stands while the exporter keeps the lock.
    pub(crate) fn offer() -> Result<(Self, FileLock)> {
        let lease = Self(SharedMemory::new(1)?);
        let file_lock =
            lease.lock(libc::F_WRLCK, EXPORTER)?.expect("nobody else knows the file yet");
        Ok((lease, file_lock))
    }

    /// An importer's lock, or `None` if the exporter has withdrawn or died.
    pub(crate) fn take(&self) -> Result<Option<FileLock>> {
        Ok(self.lock(libc::F_RDLCK, IMPORTERS)?.filter(|_| self.stands()))
    }

    /// Keeps new importers out while the lock lives. `None` if one has the lease.
    pub(crate) fn withdraw(&self) -> Option<FileLock> {
        self.lock(libc::F_WRLCK, IMPORTERS).ok().flatten()
    }

    pub(crate) fn stands(&self) -> bool {
        let held = self.0.fd().and_then(|fd| fcntl(fd, libc::F_OFD_GETLK, libc::F_WRLCK, EXPORTER));
        held.is_ok_and(|held| held != libc::F_UNLCK)
    }

    fn lock(&self, kind: i32, byte: i64) -> Result<Option<FileLock>> {
        let lock = || {
            let path = descriptor::path(None, self.0.fd()?);
            let file = descriptor::open(|| File::options().read(true).write(true).open(path))?;
            FileLock::new(&file, kind, byte)
        };
        lock().map_err(|cause| Error::io("cannot take a lease on GPU memory", cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_importer_keeps_the_exporter_from_withdrawing_and_sees_it_go() {
        let (lease, exporter) = Lease::offer().unwrap();
        let importer = lease.take().unwrap().unwrap();
        assert!(lease.withdraw().is_none());
        drop(importer);
        let withdrawn = lease.withdraw().unwrap();
        assert!(lease.take().unwrap().is_none());
        drop(withdrawn);
        assert!(lease.stands());
        drop(exporter);
        assert!(!lease.stands());
        assert!(lease.take().unwrap().is_none());
    }
}
