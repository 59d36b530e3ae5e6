//! The collectives that a Rust caller supplies, and the engine that is made of them.

use super::communicator::Communicator;
use crate::error::Result;

/// The three collectives that rowfeed needs from your MPI, or from whatever else carries your job's
/// traffic.
///
/// Every rank makes the same calls in the same order, on the thread that has called rowfeed.
/// [`Comm::check`](crate::Comm::check) tests an implementation.
///
/// ```
/// use rowfeed::{Collectives, Comm, Result};
///
/// struct OneRank;
///
/// impl Collectives for OneRank {
///     fn rank(&self) -> i32 {
///         0
///     }
///
///     fn world_size(&self) -> i32 {
///         1
///     }
///
///     fn sum(&self, _values: &mut [i64]) -> Result<()> {
///         Ok(())
///     }
///
///     fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
///         all.copy_from_slice(mine);
///         Ok(())
///     }
///
///     fn all_to_all(&self, send: &[u8], _: &[usize], receive: &mut [u8], _: &[usize]) -> Result<()> {
///         receive.copy_from_slice(send);
///         Ok(())
///     }
/// }
///
/// Comm::new(OneRank)?.check(1024)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Collectives: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> i32;

    /// The number of ranks.
    fn world_size(&self) -> i32;

    /// Replaces each value with its sum over the ranks.
    fn sum(&self, values: &mut [i64]) -> Result<()>;

    /// Fills `all` with each rank's `mine`, in rank order. All have the same length.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()>;

    /// Sends each rank its part of `send`, and fills `receive` with each rank's part for this one.
    /// The parts lie end to end in rank order, and the two lists have the bytes of each.
    fn all_to_all(
        &self,
        send: &[u8],
        send_bytes: &[usize],
        receive: &mut [u8],
        receive_bytes: &[usize],
    ) -> Result<()>;
}

/// It keeps the rank and the size that were checked, whatever the caller's methods say later.
pub(super) struct RustEngine {
    pub(super) collectives: Box<dyn Collectives>,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Communicator for RustEngine {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        self.collectives.sum(values)
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.collectives.all_gather(mine, all)
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.collectives.all_to_all(send, send_counts, receive, receive_counts)
    }
}
