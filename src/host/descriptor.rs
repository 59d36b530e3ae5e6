//! File descriptors, in a process whose other descriptors are not ours.
//!
//! The program may have closed its standard streams, so a new descriptor could become its stdout:
//! see [`open`]. It may also close ours, as a child does with `closefrom`: see [`Descriptor`].

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::fork::ProcessLocal;

/// Stand-ins for the standard streams that are closed, shared by the threads that are in [`open`].
static STAND_INS: ProcessLocal<Mutex<Weak<Mutex<Vec<File>>>>> = ProcessLocal::new();

/// Opens a file so that reading and writing it fail, as they do on a closed descriptor.
fn pin(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

/// Runs `make`, in which no new descriptor gets the number 0, 1 or 2. Every descriptor of ours is
/// made in here, and so are those of the libraries that we start.
///
/// Moving a descriptor afterwards would be too late for a thread that prints meanwhile.
pub(crate) fn open<T>(make: impl FnOnce() -> T) -> T {
    /// Gives the numbers back under the lock, so that nobody takes a closing one for a stream.
    struct Share(Option<Arc<Mutex<Vec<File>>>>);

    impl Drop for Share {
        fn drop(&mut self) {
            let _lock = STAND_INS.lock();
            self.0.take();
        }
    }

    let mut current = STAND_INS.lock();
    let stand_ins = current.upgrade().unwrap_or_default();
    *current = Arc::downgrade(&stand_ins);
    while let Ok(file) = pin(Path::new("/"))
        && file.as_raw_fd() <= libc::STDERR_FILENO
    {
        super::fork::lock(&stand_ins).push(file);
    }
    drop(current);
    let _share = Share(Some(stand_ins));
    make()
}

/// An open file that outlives the call that opened it. By then the program may have closed it and
/// reused the number, even for the same file. So it is used and closed only while it has our mark:
/// a position in the file that no other has. Nothing reads or writes at that position.
pub(crate) struct Descriptor {
    file: ManuallyDrop<File>,
    device: u64,
    inode: u64,
    mark: u64,
}

impl Descriptor {
    pub(crate) fn new(mut file: File) -> io::Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let metadata = file.metadata()?;
        // Past the end, where sealed memory cannot be written, and odd, unlike most real positions.
        let count = u64::from(COUNT.fetch_add(1, Ordering::Relaxed)) % (1 << 24);
        let mark = file.seek(SeekFrom::Start((metadata.len() | 0x5a5b) + 2 * count))?;
        let file = ManuallyDrop::new(file);
        Ok(Self { file, device: metadata.dev(), inode: metadata.ino(), mark })
    }

    /// The file, unless the program has closed it.
    pub(crate) fn get(&self) -> io::Result<&File> {
        let mut file = &*self.file;
        let is_ours =
            self.metadata().is_some() && file.stream_position().is_ok_and(|at| at == self.mark);
        is_ours.then_some(file).ok_or_else(|| {
            let fd = self.file.as_raw_fd();
            io::Error::other(format!(
                "this process has closed rowfeed's descriptor {fd}, as closefrom does; keep it \
                 open, or make or import the object after closing descriptors"
            ))
        })
    }

    /// The file's metadata, if the number still leads to that file.
    pub(crate) fn metadata(&self) -> Option<std::fs::Metadata> {
        let metadata = self.file.metadata().ok()?;
        (metadata.dev() == self.device && metadata.ino() == self.inode).then_some(metadata)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: the file is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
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
        let pinned = pin(path)?;
        let path = self::path(None, pinned.as_raw_fd());
        expected(&path)?.then(|| File::options().read(true).write(write).open(path)).transpose()
    })
}
