//! The communicator that callers hold: an engine under a monitor, with the verbs of `rowfeed_comm`.

use std::ffi::c_void;
use std::sync::Arc;

use super::collectives::{Collectives, RustEngine};
use super::communicator::{Alone, Communicator, check_rank};
use super::monitored::Monitored;
use super::nccl::{self, NcclEngine, UniqueId};
use super::{check, root};
use crate::error::Result;

/// One rank's end of the collectives between the ranks of a job.
///
/// A call that is marked *collective* must be made by every rank, in the same order. If it fails on
/// one rank, it fails on all. A clone is the same communicator.
///
/// ```
/// use rowfeed::Comm;
///
/// let comm = Comm::alone();
/// // No rank goes on unless all have opened their files.
/// let opened = rowfeed::Tensor::open("no such shard.npy", None);
/// assert!(comm.agree(opened).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Comm(Arc<dyn Communicator>);

/// A rank's place in its job, and its traffic so far.
///
/// ```
/// let stats = rowfeed::Comm::alone().stats();
/// assert_eq!(stats.world_size, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CommStats {
    /// This process's number, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// The collectives that have run.
    pub calls: u64,
    /// The bytes that this rank has put into them.
    pub bytes_sent: u64,
    /// The bytes that it has taken from them.
    pub bytes_received: u64,
    /// Whether the engine has failed. Every later call then fails too.
    pub broken: bool,
}

impl Comm {
    /// A communicator over your own collectives.
    pub fn new(collectives: impl Collectives + 'static) -> Result<Self> {
        let rank = collectives.rank();
        let size = collectives.world_size();
        check_rank(rank, size)?;
        let collectives = Box::new(collectives);
        Ok(Self::with_engine(RustEngine { collectives, rank: rank as usize, size: size as usize }))
    }

    /// The communicator of a job that has one process.
    pub fn alone() -> Self {
        Self(Arc::new(Alone))
    }

    pub(crate) fn with_engine(engine: impl Communicator + 'static) -> Self {
        Self(Arc::new(Monitored::new(engine)))
    }

    /// An id for [`Self::new_nccl`]. One rank makes it, and gives it to the others.
    pub fn nccl_unique_id() -> Result<UniqueId> {
        nccl::unique_id()
    }

    /// Collective. Joins the ranks that pass the same `id`. `timeout` is in seconds.
    pub fn new_nccl(
        id: UniqueId,
        rank: i32,
        world_size: i32,
        device: i32,
        timeout: f64,
    ) -> Result<Self> {
        NcclEngine::join(id, rank, world_size, device, timeout).map(Self::with_engine)
    }

    /// Uses the caller's own NCCL communicator, and never aborts or destroys it.
    ///
    /// # Safety
    /// `nccl_comm` is an `ncclComm_t` that stays open for as long as the result is used.
    pub unsafe fn from_nccl(nccl_comm: *mut c_void, timeout: f64) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { NcclEngine::wrap(nccl_comm.cast(), timeout) }.map(Self::with_engine)
    }

    /// The collectives, for an object that is made with this communicator and may outlive it.
    pub(crate) fn communicator(&self) -> Arc<dyn Communicator> {
        self.0.clone()
    }

    /// This rank's place in the job, and its traffic so far.
    pub fn stats(&self) -> CommStats {
        let traffic = self.0.traffic();
        CommStats {
            rank: self.0.rank(),
            world_size: self.0.size(),
            calls: traffic.calls,
            bytes_sent: traffic.sent,
            bytes_received: traffic.received,
            broken: self.0.is_broken(),
        }
    }

    /// Collective. Returns `outcome` if it is a success on every rank, and otherwise fails on all
    /// with the lowest failing rank's error.
    ///
    /// With a failure, it can take the place of any other collective call that the other ranks are
    /// making.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.0.begin("agree", outcome).map(|(_claim, value)| value)
    }

    /// The arguments of a collective call. If they could not be read, this fails on every rank, in
    /// place of that call.
    pub(crate) fn arguments<T>(&self, read: Result<T>) -> Result<T> {
        read.or_else(|error| self.agree(Err(error)))
    }

    /// Collective. Replaces the seed with rank 0's.
    pub fn sync_random_seed(&self, seed: &mut u64) -> Result<()> {
        let (_claim, ()) = self.0.begin("sync_random_seed", Ok(()))?;
        let mut first = [if self.0.rank() == 0 { seed.cast_signed() } else { 0 }];
        self.0.sum(&mut first)?;
        *seed = first[0].cast_unsigned();
        Ok(())
    }

    /// Collective. Replaces the bytes with rank 0's.
    pub fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        root::broadcast(&*self.0, bytes)
    }

    /// Collective. Fills rank 0's `all` with every rank's `mine`, end to end in rank order.
    pub fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        root::gather(&*self.0, mine, all)
    }

    /// Collective. Runs every collective on known bytes, of which the longest message has `bytes`.
    pub fn check(&self, bytes: usize) -> Result<()> {
        check::check(&*self.0, bytes)
    }
}
