//! Adds up arrays that several ranks have on their lead GPUs, without bringing them to the host.

use super::group::GpuGroup;
use crate::comm::{Communicator, QueueSum};
use crate::cuda::Gpu;
use crate::error::Result;
use crate::host::log::fallback;

/// How that is done. All ranks use the same way.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cluster) enum RankSum {
    /// There is no other rank.
    Alone,
    /// The communicator queues sums between our kernels.
    Queued,
    /// The communicator can only move GPU memory: see [`sum_by_all_to_all`].
    AllToAll,
}

impl RankSum {
    /// Collective. `None` unless every rank's first GPU is the one that its communicator works on.
    pub(in crate::cluster) fn choose(
        comm: &dyn Communicator,
        gpus: &[&'static Gpu],
    ) -> Result<Option<Self>> {
        let connected = gpus.first().is_some_and(|lead| Some(lead.ordinal) == comm.gpu());
        let queued = connected && comm.sums_on_gpu();
        if comm.size() == 1 && !queued {
            return Ok((!gpus.is_empty()).then_some(Self::Alone));
        }
        let mut lacking = [!connected, !queued].map(i64::from);
        comm.sum(&mut lacking)?;
        if lacking[0] > 0 && !gpus.is_empty() {
            fallback!(
                "k-means adds up the ranks' sums on the host, since not every rank clusters on a \
                 GPU that its communicator works on"
            );
        }
        Ok(match lacking {
            [0, 0] => Some(Self::Queued),
            [0, _] => Some(Self::AllToAll),
            _ => None,
        })
    }

    /// Collective, and not for [`Self::AllToAll`]. Has `work` queue kernels, and sums of `words`
    /// words in all, and then waits once. A failure among ranks breaks the communicator.
    pub(super) fn queue_and_wait<A>(
        self,
        comm: &dyn Communicator,
        group: &GpuGroup<A>,
        words: usize,
        work: &mut dyn FnMut(QueueSum) -> Result<()>,
    ) -> Result<()> {
        if self == Self::Queued {
            return comm.sum_on_gpu(words, group.lead().0.stream().raw(), work);
        }
        work(&|_, _| Ok(()))?;
        group.wait()
    }
}

/// Collective. Queues the sum over the ranks of `words` words at `values`, which are a multiple of
/// the ranks. `spare` has room for as many. Each rank is sent one slice of every array, adds those
/// up, and sends the result to all.
///
/// The outer error is the communicator's. The inner one is this rank's alone, and still has to be
/// agreed on.
pub(super) fn sum_by_all_to_all<A>(
    comm: &dyn Communicator,
    group: &GpuGroup<A>,
    values: u64,
    spare: u64,
    words: usize,
) -> Result<Result<()>> {
    let lead = &group.lead().0;
    let slice = words / comm.size();
    let counts = vec![8 * slice; comm.size()];
    let later_slices = || (1..comm.size()).map(|rank| spare + (8 * slice * rank) as u64);
    comm.all_to_all_on_gpu(values, &counts, spare, &counts, lead.stream().raw(), true)?;
    let add_and_repeat = || {
        later_slices().try_for_each(|from| group.add(spare, from, slice))?;
        later_slices().try_for_each(|to| lead.enter()?.copy(to, spare, 8 * slice, lead.stream()))
    };
    let added = add_and_repeat();
    comm.all_to_all_on_gpu(spare, &counts, values, &counts, lead.stream().raw(), true)?;
    Ok(added)
}
