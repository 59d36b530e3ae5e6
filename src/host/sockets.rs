//! The library's sockets.
//!
//! A forked child closes them. If it kept them, a dead parent would look alive to its peers for as
//! long as any of its loader workers ran. And once the program has closed one, its number is left
//! alone.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::descriptor;
use super::fork::lock;

/// A descriptor, and the device and inode behind it: the number may have been closed and reused.
type Entry = (RawFd, Option<(u64, u64)>);

/// A fork takes this lock, so a child never sees a socket that is open but not yet listed.
static LISTED: Mutex<BTreeSet<Entry>> = Mutex::new(BTreeSet::new());

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<Entry>>>> =
        const { RefCell::new(None) };
}

fn entry(fd: RawFd) -> Entry {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` if it returns 0.
    let status =
        unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
    (fd, status.map(|status| (status.st_dev, status.st_ino)))
}

extern "C" fn before_fork() {
    // This fails only in a thread's last destructors, and that child then keeps the sockets.
    let _ = FORKING.try_with(|held| held.replace(Some(lock(&LISTED))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut listed)) = FORKING.try_with(RefCell::take) else { return };
    for &(fd, _) in listed.iter().filter(|&&listed| entry(listed.0) == listed) {
        // SAFETY: the socket's owner lives on a thread that the child does not have, or is leaked.
        unsafe { libc::close(fd) };
    }
    // Freeing memory is not safe here.
    std::mem::forget(std::mem::take(&mut *listed));
}

/// Has children close one socket. Keep it until the socket is closed.
pub(crate) struct Listing(Entry);

/// Opens a socket, while forks are held off. `make` must not block, or drop a [`Listing`].
pub(crate) fn open<T: AsRawFd>(make: impl FnOnce() -> io::Result<T>) -> io::Result<(T, Listing)> {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.swap(true, Ordering::Relaxed) {
        // SAFETY: the child's handler only makes system calls, and the library is never unmapped.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    let mut listed = lock(&LISTED);
    let socket = descriptor::open(make)?;
    let entry = entry(socket.as_raw_fd());
    listed.insert(entry);
    Ok((socket, Listing(entry)))
}

impl Listing {
    fn ensure_open(&self) -> io::Result<()> {
        let (fd, _) = self.0;
        if entry(fd) == self.0 {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "this process has closed rowfeed's descriptor {fd}, as closefrom does; keep it open, \
             or make or import the store after closing descriptors"
        )))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        lock(&LISTED).remove(&self.0);
    }
}

/// A socket that is used and closed only while its number still leads to it.
pub(crate) struct Listed<T> {
    socket: ManuallyDrop<T>,
    listing: Listing,
}

impl<T> Listed<T> {
    pub(crate) fn new(socket: T, listing: Listing) -> Self {
        Self { socket: ManuallyDrop::new(socket), listing }
    }

    pub(crate) fn get(&self) -> io::Result<&T> {
        self.listing.ensure_open().map(|()| &*self.socket)
    }

    pub(crate) fn get_mut(&mut self) -> io::Result<&mut T> {
        self.listing.ensure_open().map(|()| &mut *self.socket)
    }
}

impl<T> Drop for Listed<T> {
    fn drop(&mut self) {
        if self.listing.ensure_open().is_ok() {
            // SAFETY: the socket is not used again.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}
