//! Ranks that are threads of one test. Each pair of ranks has a channel in each direction.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use super::communicator::{Communicator, parts};
use crate::error::Result;

pub(crate) struct Rank {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
    sent: AtomicUsize,
}

impl Rank {
    /// The bytes that this rank has put into collectives.
    pub(crate) fn sent(&self) -> usize {
        self.sent.load(Ordering::Relaxed)
    }
}

/// Runs `work` on each of `size` ranks. A rank that leaves the others in a collective, or joins it
/// with another length, makes them panic.
pub(crate) fn run<T: Send>(size: usize, work: impl Fn(Arc<Rank>) -> T + Sync) -> Vec<T> {
    let mut senders = vec![Vec::new(); size];
    let inbox = |_| {
        let connect = |to: &mut Vec<_>| {
            let (sender, receiver) = channel();
            to.push(sender);
            receiver
        };
        Mutex::new(senders.iter_mut().map(connect).collect())
    };
    let inboxes: Vec<_> = (0..size).map(inbox).collect();
    std::thread::scope(|scope| {
        let start = |(rank, (to, from))| {
            let rank = Arc::new(Rank { rank, to, from, sent: 0.into() });
            let work = &work;
            scope.spawn(move || work(rank))
        };
        let threads: Vec<_> = senders.into_iter().zip(inboxes).enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

impl Communicator for Rank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        let mut all = vec![0i64; values.len() * self.size()];
        self.all_gather(bytemuck::cast_slice(values), bytemuck::cast_slice_mut(&mut all))?;
        let len = values.len();
        for (i, value) in values.iter_mut().enumerate() {
            *value = all[i..].iter().step_by(len).sum();
        }
        Ok(())
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.sent.fetch_add(mine.len(), Ordering::Relaxed);
        self.to.iter().for_each(|to| to.send(mine.to_vec()).expect("a rank has left"));
        for (rank, from) in self.from.lock().unwrap().iter().enumerate() {
            let theirs = from.recv().expect("a rank has left");
            all[rank * mine.len()..][..mine.len()].copy_from_slice(&theirs);
        }
        Ok(())
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.sent.fetch_add(send.len(), Ordering::Relaxed);
        for (to, part) in self.to.iter().zip(parts(send_counts)) {
            to.send(send[part].to_vec()).expect("a rank has left");
        }
        for (from, part) in self.from.lock().unwrap().iter().zip(parts(receive_counts)) {
            receive[part].copy_from_slice(&from.recv().expect("a rank has left"));
        }
        Ok(())
    }
}
