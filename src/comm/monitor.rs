//! The rules that hold for every engine: one process, one thread at a time, and no use after a
//! failure. Breaking any of them would pair the wrong messages, or hang.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use super::Communicator;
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
    /// The thread whose turn it is, or 0.
    holder: AtomicUsize,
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
pub(crate) struct Turn<'a>(Option<&'a Monitor>);

impl Turn<'_> {
    pub(super) const NONE: Self = Self(None);
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(monitor) = self.0 {
            if std::thread::panicking() {
                let _ = monitor.failure.set("an internal error put the ranks out of step".into());
            }
            monitor.holder.store(0, Ordering::Release);
        }
    }
}

impl Monitor {
    pub(super) fn claim(&self) -> Result<Turn<'_>> {
        thread_local!(static MARK: u8 = const { 0 });
        ensure!(
            self.process == Process::current(),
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
        let me = MARK.with(|mark| std::ptr::from_ref(mark).addr());
        match self.holder.compare_exchange(0, me, Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => Ok(Turn(Some(self))),
            Err(holder) if holder == me && !self.running.load(Ordering::Relaxed) => Ok(Turn::NONE),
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
        let [calls, sent, received] =
            [&self.calls, &self.sent, &self.received].map(|count| count.load(Ordering::Relaxed));
        Traffic { calls, sent, received }
    }

    fn run(&self, sent: usize, received: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _turn = self.claim()?;
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.sent.fetch_add(sent as u64, Ordering::Relaxed);
        self.received.fetch_add(received as u64, Ordering::Relaxed);
        self.running.store(true, Ordering::Relaxed);
        let outcome = work();
        self.running.store(false, Ordering::Relaxed);
        outcome.inspect_err(|error: &Error| drop(self.failure.set(error.message.clone())))
    }
}

/// An engine under a [`Monitor`]. It is given only lengths that add up.
pub(crate) struct Monitored<E> {
    engine: Option<E>,
    monitor: Monitor,
}

impl<E: Communicator> Monitored<E> {
    pub(crate) fn new(engine: E) -> Self {
        let monitor = Monitor {
            process: Process::current(),
            holder: 0.into(),
            running: false.into(),
            exchanges: false.into(),
            failure: OnceLock::new(),
            calls: 0.into(),
            sent: 0.into(),
            received: 0.into(),
        };
        Self { engine: Some(engine), monitor }
    }

    fn engine(&self) -> &E {
        self.engine.as_ref().expect("the engine is there until the drop")
    }

    /// The bytes of a buffer of `len` that are for, or from, other ranks.
    fn remote(&self, len: usize, counts: &[usize]) -> usize {
        assert_eq!((counts.len(), counts.iter().sum()), (self.size(), len));
        len - counts[self.rank()]
    }
}

impl<E> Drop for Monitored<E> {
    fn drop(&mut self) {
        // A forked child that closed the engine would close it for the parent too.
        if self.monitor.process != Process::current() {
            std::mem::forget(self.engine.take());
        }
    }
}

impl<E: Communicator> Communicator for Monitored<E> {
    fn rank(&self) -> usize {
        self.engine().rank()
    }

    fn size(&self) -> usize {
        self.engine().size()
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let bytes = if self.size() == 1 { 0 } else { size_of_val(values) };
        self.monitor.run(bytes, bytes, || self.engine().sum(values))
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        assert_eq!(all.len(), mine.len() * self.size());
        // An empty slice has the address 1, which Open MPI reads as MPI_IN_PLACE.
        if mine.is_empty() {
            return Ok(());
        }
        let received = all.len() - mine.len();
        self.monitor.run(mine.len().min(received), received, || self.engine().all_gather(mine, all))
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        let sent = self.remote(send.len(), send_counts);
        self.monitor.run(sent, self.remote(receive.len(), receive_counts), || {
            self.engine().all_to_all(send, send_counts, receive, receive_counts)
        })
    }

    fn gpu(&self) -> Option<i32> {
        self.engine().gpu()
    }

    fn all_to_all_on_gpu(
        &self,
        send: u64,
        send_counts: &[usize],
        receive: u64,
        receive_counts: &[usize],
        stream: *mut c_void,
    ) -> Result<()> {
        let [sent, received] =
            [send_counts, receive_counts].map(|counts| self.remote(counts.iter().sum(), counts));
        self.monitor.run(sent, received, || {
            self.engine().all_to_all_on_gpu(send, send_counts, receive, receive_counts, stream)
        })
    }

    fn monitor(&self) -> Option<&Monitor> {
        Some(&self.monitor)
    }
}
