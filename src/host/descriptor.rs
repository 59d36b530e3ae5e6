//! File descriptors, in a process whose other descriptors are not ours.
//!
//! The program may have closed its standard streams, so a new descriptor could become its stdout:
//! see [`open`]. It may also close ours, as a child does with `closefrom`: see [`Descriptor`].

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{Mode, OFlags, Stat, fstat, tell};

use super::fork::{ProcessLocal, lock};

/// Stand-ins for the standard streams that are closed, shared by the threads that are in [`open`].
static STAND_INS: ProcessLocal<Mutex<Weak<Mutex<Vec<OwnedFd>>>>> = ProcessLocal::new();

/// Opens a file so that reading and writing it fail, as they do on a closed descriptor.
fn open_path_only(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Runs `make`, in which no new descriptor gets the number 0, 1 or 2. Every descriptor of ours is
/// made in here, and so are those of the libraries that we start.
///
/// Moving a descriptor afterwards would be too late for a thread that prints meanwhile.
pub(crate) fn open<T>(make: impl FnOnce() -> T) -> T {
    let _guard = StandInGuard::new();
    make()
}

/// While one lives, each standard stream that is closed has a stand-in under its number.
struct StandInGuard(Option<Arc<Mutex<Vec<OwnedFd>>>>);

impl StandInGuard {
    fn new() -> Self {
        let mut current = STAND_INS.lock();
        let stand_ins = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&stand_ins);
        while let Ok(file) = open_path_only(Path::new("/"))
            && file.as_raw_fd() <= libc::STDERR_FILENO
        {
            lock(&stand_ins).push(file);
        }
        Self(Some(stand_ins))
    }
}

impl Drop for StandInGuard {
    fn drop(&mut self) {
        // The numbers go back under the lock, so that nobody takes a closing one for a stream.
        let _lock = STAND_INS.lock();
        self.0.take();
    }
}

/// Tells a descriptor of ours from another that has the same number, after the program closed ours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DescriptorIdentity {
    pub(super) fd: RawFd,
    device: u64,
    inode: u64,
    /// The program may open the same file again, so ours is left at a position that no other has.
    /// A socket needs none: it cannot be opened again.
    position: Option<u64>,
}

impl DescriptorIdentity {
    #[cfg(feature = "grpc")]
    pub(super) fn of_socket(fd: RawFd) -> io::Result<Self> {
        let stat = fstat(borrow(fd))?;
        Ok(Self { fd, device: stat.st_dev, inode: stat.st_ino, position: None })
    }

    /// The status of the file or socket, if the number still leads to it.
    fn stat(self) -> Option<Stat> {
        let stat = fstat(borrow(self.fd)).ok()?;
        (stat.st_dev == self.device && stat.st_ino == self.inode).then_some(stat)
    }

    /// Whether the number is still ours. It only makes system calls, so a fork handler may ask.
    pub(super) fn is_open(self) -> bool {
        self.stat().is_some() && self.position.is_none_or(|ours| tell(borrow(self.fd)) == Ok(ours))
    }

    fn ensure_open(self) -> io::Result<()> {
        if self.is_open() {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "this process has closed rowfeed's descriptor {}, as closefrom does; keep it open, or \
             make or import the object after closing descriptors",
            self.fd
        )))
    }
}

fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number is not -1, since it was open once. It is used only to ask what it leads
    // to, which changes nothing, and fails with `EBADF` if it is closed.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// An open file or socket that outlives the call that opened it. By then the program may have
/// closed it and reused the number. So it is used and closed only while its identity holds.
pub(crate) struct Descriptor<T = File> {
    owner: ManuallyDrop<T>,
    identity: DescriptorIdentity,
}

impl Descriptor<File> {
    /// Moves the file's position, at which nothing must read or write from now on.
    pub(crate) fn new(mut file: File) -> io::Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let stat = fstat(&file)?;
        // Past the end, where sealed memory cannot be written, and odd, unlike most real positions.
        let count = u64::from(COUNT.fetch_add(1, Ordering::Relaxed)) % (1 << 24);
        let position = file.seek(SeekFrom::Start((stat.st_size as u64 | 0x5a5b) + 2 * count))?;
        let identity = DescriptorIdentity {
            fd: file.as_raw_fd(),
            device: stat.st_dev,
            inode: stat.st_ino,
            position: Some(position),
        };
        Ok(Self::with_identity(file, identity))
    }

    /// The file's status, if the number still leads to that file. It costs one system call.
    pub(super) fn stat(&self) -> Option<Stat> {
        self.identity.stat()
    }
}

impl<T> Descriptor<T> {
    /// `owner` closes the descriptor of `identity` when it is dropped.
    pub(super) fn with_identity(owner: T, identity: DescriptorIdentity) -> Self {
        Self { owner: ManuallyDrop::new(owner), identity }
    }

    /// The file or socket, unless the program has closed it.
    pub(crate) fn get(&self) -> io::Result<&T> {
        self.identity.ensure_open()?;
        Ok(&self.owner)
    }

    #[cfg(feature = "grpc")]
    pub(super) fn get_mut(&mut self) -> io::Result<&mut T> {
        self.identity.ensure_open()?;
        Ok(&mut self.owner)
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        if self.identity.is_open() {
            // SAFETY: the owner is not used again.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}

/// The path of a descriptor of process `pid`, or of this process.
pub(crate) fn path(pid: Option<u32>, fd: RawFd) -> PathBuf {
    pid.map_or_else(|| format!("/proc/self/fd/{fd}"), |pid| format!("/proc/{pid}/fd/{fd}")).into()
}

/// Opens `path` if `expected`, given a path that stays with the same file, says it is the one.
///
/// Pids and descriptors are reused, so the path may lead anywhere by now. Opening a pipe can hang
/// and opening a device can act on it; a look through `O_PATH` does neither.
pub(super) fn open_if(
    path: &Path,
    write: bool,
    expected: impl FnOnce(&Path) -> io::Result<bool>,
) -> io::Result<Option<File>> {
    open(|| {
        let held = open_path_only(path)?;
        let path = self::path(None, held.as_raw_fd());
        if !expected(&path)? {
            return Ok(None);
        }
        File::options().read(true).write(write).open(path).map(Some)
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::FromRawFd;

    use super::*;

    /// Closes `fd` and reuses its number for `other`, in one step, as the program around us might.
    fn reuse(fd: RawFd, other: impl std::os::fd::AsFd) -> OwnedFd {
        // SAFETY: the number is open, and its `Descriptor` must not close it from now on.
        let mut taken = unsafe { OwnedFd::from_raw_fd(fd) };
        rustix::io::dup2(other, &mut taken).unwrap();
        taken
    }

    #[test]
    fn a_number_that_was_reused_for_the_same_file_is_neither_used_nor_closed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let ours = Descriptor::new(File::open(&file).unwrap()).unwrap();
        let theirs = reuse(ours.get().unwrap().as_raw_fd(), File::open(&file).unwrap());
        assert!(ours.get().unwrap_err().to_string().contains("has closed rowfeed's descriptor"));
        let stat = ours.stat().expect("it is the same file");
        drop(ours);
        assert_eq!(fstat(&theirs).unwrap().st_ino, stat.st_ino);
    }

    #[cfg(feature = "grpc")]
    #[test]
    fn nor_is_the_number_of_a_socket() {
        let (socket, other) = std::os::unix::net::UnixStream::pair().unwrap();
        let identity = DescriptorIdentity::of_socket(socket.as_raw_fd()).unwrap();
        let ours = Descriptor::with_identity(socket, identity);
        let theirs = reuse(ours.get().unwrap().as_raw_fd(), &other);
        assert!(ours.get().is_err());
        drop(ours);
        assert_eq!(fstat(&theirs).unwrap().st_ino, fstat(&other).unwrap().st_ino);
    }
}
