//! The threads that bring rows from files into memory, for lookups that do not wait for them.
//!
//! Each process has one bounded queue of reads. A thread starts when a read is queued, and ends when
//! it finds the queue empty. A queued read does not keep its table alive.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

use super::replies::ReplySender;
use crate::error::{Error, Result};
use crate::host::fork::ProcessLocal;
use crate::host::log::fallback;
use crate::host::scratch::Scratch;
use crate::host::thread;
use crate::host::waitable::Waitable;
use crate::table::{PlannedGather, Table};

/// One thread keeps a disk busy. The others keep a short read from waiting behind a long one.
const MAX_THREADS: usize = 4;
pub(super) const MAX_READS: usize = 1024;
/// The queue is full once its reads have this many rows, whose numbers take 128 MiB.
pub(super) const MAX_ROWS: usize = 1 << 24;

static READS: ProcessLocal<Waitable<ReadQueue>> = ProcessLocal::new();

pub(super) struct DiskRead {
    table: Weak<Table>,
    rows: Arc<Vec<i64>>,
    /// A prefetch has nobody to tell.
    sender: Option<ReplySender>,
}

impl DiskRead {
    pub(super) fn new(gather: &PlannedGather, sender: Option<ReplySender>) -> Self {
        Self { table: Arc::downgrade(&gather.table), rows: gather.rows.clone(), sender }
    }

    fn is_wanted(&self) -> bool {
        self.table.strong_count() > 0 && self.sender.as_ref().is_none_or(ReplySender::is_awaited)
    }

    fn run(self) {
        let bring = || {
            thread::catch_panic(&mut || match self.table.upgrade() {
                Some(table) => table.bring(&self.rows),
                None => Ok(()),
            })
        };
        match self.sender {
            // The gather that follows a prefetch meets the same error, and reports it.
            None => drop(bring()),
            Some(sender) => {
                let brought = sender.while_awaited(&bring);
                sender.send(brought.and_then(|()| Scratch::new(0)));
            }
        }
    }
}

#[derive(Default)]
pub(super) struct ReadQueue {
    /// Oldest first.
    pub(super) waiting: VecDeque<DiskRead>,
    threads: usize,
}

impl ReadQueue {
    fn has_room(&self) -> bool {
        let rows = self.waiting.iter().map(|read| read.rows.len());
        self.waiting.len() < MAX_READS && rows.sum::<usize>() < MAX_ROWS
    }

    /// Whether another read fits, if need be in the place of those that nobody wants any more.
    pub(super) fn make_room(&mut self) -> bool {
        if !self.has_room() {
            self.waiting.retain(DiskRead::is_wanted);
        }
        self.has_room()
    }
}

/// Queues a read, unless the queue is full.
pub(super) fn offer(read: DiskRead) -> Result<()> {
    let mut queue = READS.get().lock();
    if queue.make_room() {
        return push(queue, read);
    }
    fallback!(
        "prefetches come faster than the disk reads them, so some are dropped and their gathers \
         wait for the disk; prefetch less far ahead"
    );
    Ok(())
}

/// Queues a read, after a wait for room.
pub(super) fn submit(read: DiskRead) -> Result<()> {
    let reads = READS.get();
    reads.lock().make_room();
    push(reads.wait(Duration::MAX, ReadQueue::has_room, || Ok(()))?, read)
}

fn push(mut queue: MutexGuard<ReadQueue>, read: DiskRead) -> Result<()> {
    if queue.threads < MAX_THREADS {
        match thread::spawn("rowfeed-disk", work) {
            Ok(_detached) => queue.threads += 1,
            Err(_) if queue.threads > 0 => {}
            Err(cause) => return Err(Error::io("cannot start a thread to read ahead", cause)),
        }
    }
    queue.waiting.push_back(read);
    Ok(())
}

fn work() {
    let reads = READS.get();
    loop {
        let mut queue = reads.lock();
        let Some(read) = queue.waiting.pop_front() else {
            queue.threads -= 1;
            return;
        };
        drop(queue);
        reads.notify_all();
        read.run();
    }
}
