//! The library's sockets, which a forked child closes.
//!
//! If a child kept them, a dead parent would look alive to its peers for as long as any of its
//! loader workers ran. So every socket is in a registry, which a fork handler goes through.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::descriptor::{self, Descriptor, DescriptorIdentity};
use super::fork::lock;

/// A fork takes this lock, so a child never sees a socket that is open but not yet registered.
static REGISTRY: Mutex<BTreeSet<DescriptorIdentity>> = Mutex::new(BTreeSet::new());

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<DescriptorIdentity>>>> =
        const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    // This fails only in a thread's last destructors, and that child then keeps the sockets.
    let _ = FORKING.try_with(|held| held.replace(Some(lock(&REGISTRY))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut registry)) = FORKING.try_with(RefCell::take) else { return };
    for socket in registry.iter().filter(|socket| socket.is_open()) {
        // SAFETY: the socket's owner lives on a thread that the child does not have, or is leaked.
        unsafe { rustix::io::close(socket.fd) };
    }
    // Freeing memory is not safe here.
    std::mem::forget(std::mem::take(&mut *registry));
}

/// Has children close one socket. Keep it until the socket is closed.
pub(crate) struct SocketRegistration(DescriptorIdentity);

/// Opens a socket, while forks are held off. `make` must not block, or drop a
/// [`SocketRegistration`].
pub(crate) fn open<T: AsRawFd>(
    make: impl FnOnce() -> io::Result<T>,
) -> io::Result<(T, SocketRegistration)> {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.swap(true, Ordering::Relaxed) {
        // SAFETY: the child's handler only makes system calls, and the library is never unmapped.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    let mut registry = lock(&REGISTRY);
    let socket = descriptor::open(make)?;
    let identity = DescriptorIdentity::of_socket(socket.as_raw_fd())?;
    registry.insert(identity);
    Ok((socket, SocketRegistration(identity)))
}

impl Drop for SocketRegistration {
    fn drop(&mut self) {
        lock(&REGISTRY).remove(&self.0);
    }
}

/// A socket that is used and closed only while its number still leads to it.
pub(crate) struct RegisteredSocket<T> {
    /// First, so that it is closed before it leaves the registry.
    socket: Descriptor<T>,
    _registration: SocketRegistration,
}

impl<T> RegisteredSocket<T> {
    /// `socket` has the descriptor that [`open`] registered, though perhaps in another type by now.
    pub(crate) fn new(socket: T, registration: SocketRegistration) -> Self {
        Self {
            socket: Descriptor::with_identity(socket, registration.0),
            _registration: registration,
        }
    }

    pub(crate) fn get(&self) -> io::Result<&T> {
        self.socket.get()
    }

    pub(crate) fn get_mut(&mut self) -> io::Result<&mut T> {
        self.socket.get_mut()
    }
}
