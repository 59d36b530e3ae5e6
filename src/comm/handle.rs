//! The communicator that callers hold: an engine under a monitor, with the verbs of `rowfeed_comm`.

use std::ffi::c_void;
use std::sync::Arc;

use super::communicator::Communicator;
use super::monitor::Traffic;
use super::monitored::Monitored;
use super::nccl::{self, NcclEngine, UniqueId};
use super::{check, root};
use crate::error::Result;

/// One rank's end of the collectives between the ranks of a job.
pub(crate) struct Comm(Arc<dyn Communicator>);

/// A rank's place in its job, and its traffic so far.
pub(crate) struct CommStats {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) traffic: Traffic,
    /// Whether the engine has failed.
    pub(crate) broken: bool,
}

impl Comm {
    pub(crate) fn new(engine: impl Communicator + 'static) -> Self {
        Self(Arc::new(Monitored::new(engine)))
    }

    /// An id for [`Self::new_nccl`]. One rank makes it, and gives it to the others.
    pub(crate) fn nccl_unique_id() -> Result<UniqueId> {
        nccl::unique_id()
    }

    /// Collective. Joins the ranks that pass the same `id`. `timeout` is in seconds.
    pub(crate) fn new_nccl(
        id: UniqueId,
        rank: i32,
        world_size: i32,
        device: i32,
        timeout: f64,
    ) -> Result<Self> {
        NcclEngine::join(id, rank, world_size, device, timeout).map(Self::new)
    }

    /// Uses the caller's own NCCL communicator, and never aborts or destroys it.
    ///
    /// # Safety
    /// `nccl_comm` is an `ncclComm_t` that stays open for as long as the result is used.
    pub(crate) unsafe fn from_nccl(nccl_comm: *mut c_void, timeout: f64) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { NcclEngine::wrap(nccl_comm.cast(), timeout) }.map(Self::new)
    }

    /// The collectives, for an object that is made with this communicator and may outlive it.
    pub(crate) fn communicator(&self) -> Arc<dyn Communicator> {
        self.0.clone()
    }

    pub(crate) fn stats(&self) -> CommStats {
        CommStats {
            rank: self.0.rank(),
            world_size: self.0.size(),
            traffic: self.0.traffic(),
            broken: self.0.is_broken(),
        }
    }

    /// Collective. Fails on every rank if `outcome` is a failure on any. With a failure, it can
    /// take the place of any other call that the other ranks are making.
    pub(crate) fn agree(&self, outcome: Result<()>) -> Result<()> {
        self.0.begin("agree", outcome).map(drop)
    }

    /// Collective. Replaces the seed with rank 0's. A rank that has none passes its error.
    pub(crate) fn sync_random_seed(&self, seed: Result<&mut u64>) -> Result<()> {
        let (_claim, seed) = self.0.begin("sync_random_seed", seed)?;
        let mut first = [if self.0.rank() == 0 { seed.cast_signed() } else { 0 }];
        self.0.sum(&mut first)?;
        *seed = first[0].cast_unsigned();
        Ok(())
    }

    /// Collective. Replaces the bytes with rank 0's.
    pub(crate) fn broadcast(&self, bytes: Result<&mut [u8]>) -> Result<()> {
        root::broadcast(&*self.0, bytes)
    }

    /// Collective. Fills rank 0's second buffer with every rank's first, in rank order.
    pub(crate) fn gather(&self, buffers: Result<(&[u8], &mut [u8])>) -> Result<()> {
        root::gather(&*self.0, buffers)
    }

    /// Collective. Runs every collective on known bytes, of which the longest message has `bytes`.
    pub(crate) fn check(&self, bytes: usize) -> Result<()> {
        check::check(&*self.0, bytes)
    }
}
