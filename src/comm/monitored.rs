//! Puts an engine under a [`Monitor`]: each collective claims the communicator, is counted, and
//! breaks the communicator if it fails.

use std::ffi::c_void;

use super::communicator::{Communicator, QueueSum};
use super::monitor::Monitor;
use crate::error::Result;

/// An engine under a [`Monitor`]. It is given only lengths that add up.
pub(super) struct Monitored<E> {
    engine: Option<E>,
    monitor: Monitor,
}

impl<E: Communicator> Monitored<E> {
    pub(super) fn new(engine: E) -> Self {
        Self { engine: Some(engine), monitor: Monitor::new() }
    }

    fn engine(&self) -> &E {
        self.engine.as_ref().expect("the engine is there until the drop")
    }

    /// The bytes of a buffer of `len` that are for, or from, other ranks.
    fn remote(&self, len: usize, counts: &[usize]) -> usize {
        assert_eq!(counts.len(), self.size());
        assert_eq!(counts.iter().sum::<usize>(), len);
        len - counts[self.rank()]
    }
}

impl<E> Drop for Monitored<E> {
    fn drop(&mut self) {
        // A forked child that closed the engine would close it for the parent too.
        if self.monitor.is_inherited() {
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
        let received = self.remote(receive.len(), receive_counts);
        self.monitor.run(sent, received, || {
            self.engine().all_to_all(send, send_counts, receive, receive_counts)
        })
    }

    fn chunk_bytes(&self) -> usize {
        self.engine().chunk_bytes()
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
        all_use_gpus: bool,
    ) -> Result<()> {
        let sent = self.remote(send_counts.iter().sum(), send_counts);
        let received = self.remote(receive_counts.iter().sum(), receive_counts);
        self.monitor.run(sent, received, || {
            self.engine().all_to_all_on_gpu(
                send,
                send_counts,
                receive,
                receive_counts,
                stream,
                all_use_gpus,
            )
        })
    }

    fn sums_on_gpu(&self) -> bool {
        self.engine().sums_on_gpu()
    }

    fn sum_on_gpu(
        &self,
        values: usize,
        stream: *mut c_void,
        work: &mut dyn FnMut(QueueSum) -> Result<()>,
    ) -> Result<()> {
        let bytes = if self.size() == 1 { 0 } else { values * size_of::<i64>() };
        self.monitor.run(bytes, bytes, || self.engine().sum_on_gpu(values, stream, work))
    }

    fn monitor(&self) -> Option<&Monitor> {
        Some(&self.monitor)
    }
}
