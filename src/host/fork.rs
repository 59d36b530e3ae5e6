//! State that a forked child must not share with its parent.
//!
//! At a fork another thread may hold any lock, and the child has none of the parent's threads. So
//! each lock and thread pool that a child may use lives in a [`ProcessLocal`], and the lock is
//! `std`'s, which is a plain futex. `parking_lot` keeps one global table of waiters, which a fork
//! can catch mid-change. It is only for CUDA's and NCCL's state, which such a child never reaches.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Names this process among its ancestors. The pid alone may be that of a dead one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process {
    pid: u32,
    forks: u32,
}

impl Process {
    pub(crate) fn current() -> Self {
        static FORKS: AtomicU32 = AtomicU32::new(0);
        static COUNTING: AtomicBool = AtomicBool::new(false);
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        if !COUNTING.load(Ordering::Relaxed) && !COUNTING.swap(true, Ordering::Relaxed) {
            // SAFETY: the handler only touches an atomic, and the library is never unmapped.
            unsafe { libc::pthread_atfork(None, None, Some(count)) };
        }
        Self { pid: std::process::id(), forks: FORKS.load(Ordering::Relaxed) }
    }
}

/// A value of which each process makes its own at first use. An inherited one is leaked untouched.
pub(crate) struct ProcessLocal<T: Send + Sync>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> ProcessLocal<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> &T {
        let process = Process::current();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: a published entry is freed only when `self` is dropped.
            if let Some((maker, value)) = unsafe { seen.as_ref() }
                && *maker == process
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((process, T::default())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread won the race, so `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T: Default + Send + Sync> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Default + Send> ProcessLocal<Mutex<T>> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        lock(self.get())
    }
}

impl<T: Send + Sync> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        let entry = *self.0.get_mut();
        // SAFETY: `entry` is null or came from `Box::into_raw`, and nothing borrows it any more.
        unsafe {
            if entry.as_ref().is_some_and(|(maker, _)| *maker == Process::current()) {
                drop(Box::from_raw(entry));
            }
        }
    }
}

/// Locks without regard to poison: one caught panic must not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
