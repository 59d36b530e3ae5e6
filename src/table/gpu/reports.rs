//! What a view's kernels report back: hits per tier, and bad ids.
//!
//! A kernel writes a bad id to a record in pinned memory, where the host sees it without a wait.
//! Each thread has a record for each of its streams, so that no thread is told of another's bad id
//! while that one can still be told itself.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::arguments::TIERS;
use crate::cuda::{Context, DeviceMemory, PinnedMemory, Stream};
use crate::error::Result;

/// Records are allocated ahead, so that a new stream or a capture needs no allocation.
const RECORDS_AT_ONCE: usize = 512;
/// The kernel's `Fault`: its state, a position and an id.
type FaultRecord = [AtomicU64; 3];
/// The state once a kernel has written the whole record.
const WHOLE: u64 = 2;
/// A record's position has the number of its [`IdBatch`] above this many bits.
const POSITION_BITS: u32 = 48;
/// Batches of further shapes have their bad ids named by a flat position.
const MAX_BATCHES: usize = 1024;

thread_local! {
    /// Stands for this thread, and is dropped when it ends.
    static THREAD: Arc<()> = Arc::default();
}

fn this_thread() -> Weak<()> {
    THREAD.try_with(Arc::downgrade).unwrap_or_default()
}

enum RecordOwner {
    Nobody,
    /// Any thread may launch a graph, on any stream.
    Graphs,
    Thread(Weak<()>, Stream),
}

impl RecordOwner {
    fn has_ended(&self) -> bool {
        matches!(self, Self::Thread(thread, _) if thread.strong_count() == 0)
    }

    /// Whether this is that thread's record for the stream, or with none for any stream.
    fn is(&self, thread: &Weak<()>, stream: Option<Stream>) -> bool {
        matches!(self, Self::Thread(own, its) if own.ptr_eq(thread) && stream.is_none_or(|s| s == *its))
    }
}

/// What a message needs to know about the ids of a gather.
#[derive(Clone, PartialEq)]
pub(super) struct IdBatch {
    /// The shape, with 0 for the first axis, on which no position depends.
    pub(super) shape: Vec<usize>,
    pub(super) unsigned: bool,
}

pub(super) struct BadId {
    pub(super) id: i64,
    pub(super) position: usize,
    pub(super) batch: IdBatch,
}

struct FaultRecords {
    memory: Vec<PinnedMemory>,
    /// Of each record that has been used.
    owners: Vec<RecordOwner>,
    /// The first two are flat: signed, then unsigned.
    batches: Vec<IdBatch>,
}

impl FaultRecords {
    fn grow(&mut self, context: &Context) -> Result<()> {
        let bytes = RECORDS_AT_ONCE * size_of::<FaultRecord>();
        let mut memory = context.allocate_pinned(bytes, "records of bad ids")?;
        memory.bytes_mut().fill(0);
        self.memory.push(memory);
        Ok(())
    }

    fn get(&self, number: usize) -> &FaultRecord {
        &self.memory[number / RECORDS_AT_ONCE].words().as_chunks().0[number % RECORDS_AT_ONCE]
    }

    fn number_of(&mut self, batch: IdBatch) -> usize {
        match self.batches.iter().position(|known| *known == batch) {
            Some(number) => number,
            None if self.batches.len() == MAX_BATCHES => usize::from(batch.unsigned),
            None => {
                self.batches.push(batch);
                self.batches.len() - 1
            }
        }
    }

    /// Clears the record, if a kernel has written all of it.
    fn take(&self, number: usize) -> Option<BadId> {
        let [state, position, id] = self.get(number);
        if state.load(Ordering::Acquire) != WHOLE {
            return None;
        }
        let position = position.load(Ordering::Relaxed);
        let id = id.load(Ordering::Relaxed) as i64;
        state.store(0, Ordering::Release);
        let batch = self.batches[(position >> POSITION_BITS) as usize].clone();
        Some(BadId { id, position: (position % (1 << POSITION_BITS)) as usize, batch })
    }
}

pub(super) struct KernelReports {
    pub(super) counters: DeviceMemory,
    records: Mutex<FaultRecords>,
}

impl KernelReports {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let batches = [false, true].map(|unsigned| IdBatch { shape: vec![0], unsigned }).into();
        let mut records = FaultRecords { memory: Vec::new(), owners: Vec::new(), batches };
        records.grow(context)?;
        let counters = context.upload(bytemuck::bytes_of(&[0u64; TIERS]), "counters")?;
        Ok(Self { counters, records: Mutex::new(records) })
    }

    /// The hits of the gathers that have run so far. It waits for none.
    pub(super) fn hits(&self, context: &Context) -> Result<[u64; TIERS]> {
        let mut hits = [0; TIERS];
        let stream = context.new_stream()?;
        context.read(self.counters.address, bytemuck::bytes_of_mut(&mut hits), stream.get())?;
        Ok(hits)
    }

    /// The address of this thread's record for the stream, or with none that of graphs, and the
    /// position that the kernel must give the batch's first id.
    pub(super) fn record(
        &self,
        context: &Context,
        stream: Option<Stream>,
        batch: IdBatch,
    ) -> Result<(u64, u64)> {
        let thread = this_thread();
        let mut records = self.records.lock();
        let owners = &records.owners;
        let own = owners.iter().position(|owner| match stream {
            Some(_) => owner.is(&thread, stream),
            None => matches!(owner, RecordOwner::Graphs),
        });
        let is_free =
            |owner: &RecordOwner| matches!(owner, RecordOwner::Nobody) || owner.has_ended();
        let number = own.or_else(|| owners.iter().position(is_free)).unwrap_or(owners.len());
        if number == records.memory.len() * RECORDS_AT_ONCE {
            records.grow(context)?;
        }
        if number == records.owners.len() {
            records.owners.push(RecordOwner::Nobody);
        }
        records.owners[number] =
            stream.map_or(RecordOwner::Graphs, |its| RecordOwner::Thread(thread, its));
        // Kernels reach pinned memory at the host's address.
        let address = records.get(number).as_ptr() as u64;
        Ok((address, (records.number_of(batch) as u64) << POSITION_BITS))
    }

    /// Takes a bad id that a kernel has met for this thread, for one that has ended, or in a graph.
    /// `finished` is a stream that has been waited for; this thread's others are then left alone.
    pub(super) fn take(&self, finished: Option<Stream>) -> Option<BadId> {
        let thread = this_thread();
        let mut records = self.records.lock();
        for number in 0..records.owners.len() {
            let owner = &records.owners[number];
            let own = owner.is(&thread, finished);
            if !(own || owner.has_ended() || matches!(owner, RecordOwner::Graphs)) {
                continue;
            }
            let found = records.take(number);
            if own && finished.is_some() {
                records.owners[number] = RecordOwner::Nobody;
            }
            if found.is_some() {
                return found;
            }
        }
        None
    }

    /// Takes a bad id, whoever's it is.
    pub(super) fn take_any(&self) -> Option<BadId> {
        let records = self.records.lock();
        (0..records.owners.len()).find_map(|number| records.take(number))
    }
}
