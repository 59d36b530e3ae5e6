//! The rules that hold for every engine: one process, one thread at a time, and no use after a
//! failure. Breaking any of them would pair the wrong messages, or hang.
//!
//! A [`Monitor`] never waits: a second thread gets an error. It has atomics and no lock, so that a
//! forked child can be told that it is one.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use crate::error::{Error, Result, ensure, error};
use crate::host::fork::Process;

/// What one rank has put into collectives and got from the other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub(crate) calls: u64,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

pub(crate) struct Monitor {
    process: Process,
    /// The thread that has claimed the communicator, or 0.
    owner: AtomicUsize,
    /// Whether the engine is running. A signal handler in Python can call us from inside it.
    running: AtomicBool,
    /// Whether the ranks have connected a partitioned store.
    exchanges: AtomicBool,
    failure: OnceLock<String>,
    calls: AtomicU64,
    sent: AtomicU64,
    received: AtomicU64,
}

/// One thread's use of a communicator. That thread may claim it again, as from a callback.
pub(crate) struct Claim<'a>(Option<&'a Monitor>);

impl Claim<'_> {
    pub(super) const NONE: Self = Self(None);
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(monitor) = self.0 {
            if std::thread::panicking() {
                let _ = monitor.failure.set("an internal error put the ranks out of step".into());
            }
            monitor.owner.store(0, Ordering::Release);
        }
    }
}

impl Monitor {
    pub(super) fn new() -> Self {
        Self {
            process: Process::current(),
            owner: 0.into(),
            running: false.into(),
            exchanges: false.into(),
            failure: OnceLock::new(),
            calls: 0.into(),
            sent: 0.into(),
            received: 0.into(),
        }
    }

    /// Whether this process is a forked child of the one that made the communicator.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != Process::current()
    }

    pub(super) fn claim(&self) -> Result<Claim<'_>> {
        thread_local!(static THREAD_ID: u8 = const { 0 });
        ensure!(
            !self.is_inherited(),
            InvalidArgument,
            "the communicator belongs to the process that made it, and this is a forked child; \
             make collective calls in the parent"
        );
        if let Some(failure) = self.failure.get() {
            return Err(error!(
                Peer,
                "the communicator is broken; make a new one on every rank. The cause: {failure}"
            ));
        }
        let me = THREAD_ID.with(|id| std::ptr::from_ref(id).addr());
        match self.owner.compare_exchange(0, me, Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => Ok(Claim(Some(self))),
            Err(owner) if owner == me && !self.running.load(Ordering::Relaxed) => Ok(Claim::NONE),
            Err(_) => Err(error!(
                InvalidArgument,
                "the communicator is in use by another call; give each thread a communicator of \
                 its own"
            )),
        }
    }

    pub(super) fn expect_exchanges(&self) {
        self.exchanges.store(true, Ordering::Relaxed);
    }

    pub(super) fn expects_exchanges(&self) -> bool {
        self.exchanges.load(Ordering::Relaxed)
    }

    pub(super) fn is_broken(&self) -> bool {
        self.failure.get().is_some()
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic {
            calls: self.calls.load(Ordering::Relaxed),
            sent: self.sent.load(Ordering::Relaxed),
            received: self.received.load(Ordering::Relaxed),
        }
    }

    /// Runs one collective of the engine, which sends and receives those bytes.
    pub(super) fn run(
        &self,
        sent: usize,
        received: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _claim = self.claim()?;
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.sent.fetch_add(sent as u64, Ordering::Relaxed);
        self.received.fetch_add(received as u64, Ordering::Relaxed);
        self.running.store(true, Ordering::Relaxed);
        let outcome = work();
        self.running.store(false, Ordering::Relaxed);
        outcome.inspect_err(|error: &Error| drop(self.failure.set(error.message.clone())))
    }
}
