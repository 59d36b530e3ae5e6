//! k-means++ with no round trip to the host for a centroid.
//!
//! The random numbers depend on the seed alone, so the GPUs get them all at the start. For each
//! centroid the host then only queues work: the steps of a draw, each followed by a small sum over
//! all GPUs. The run that holds the drawn row writes it, and the others add zeros to it.

use std::ops::Range;

use super::arguments::ClusterKernel;
use super::distribution::RowDistribution;
use super::odds::{GpuOdds, Located, OddsArrays};
use super::rank_sum::RankSum;
use crate::cluster::rows::RankRows;
use crate::comm::{Communicator, QueueSum};
use crate::error::Result;
use crate::host::{memory, parallel};

/// Ranks queue the draws of this many centroids for one run of rows, and then wait. A stream's
/// queue holds about a thousand entries. If it filled up behind a sum that a dead rank never joins,
/// the next launch would block in the driver, beyond the communicator's timeout.
const RANK_BATCH: usize = 64;
/// They also wait after a rank has read about this many values, which takes under a second, so that
/// an interrupt is seen.
const RANK_BATCH_VALUES: usize = 1 << 36;

/// Collective. Fills `centroids`, and returns true. It does nothing if some rank has rows that
/// stream, since each pass over those needs the host. `point` gives a centroid's random number.
pub(in crate::cluster) fn try_plus_plus(
    rows: &RankRows,
    distribution: &RowDistribution,
    comm: &dyn Communicator,
    rank_sum: RankSum,
    spherical: bool,
    point: &dyn Fn(usize) -> u128,
    centroids: &mut [f32],
) -> Result<bool> {
    let own_runs = (!distribution.streams_rows()).then(|| distribution.run_count());
    let Some(runs) = comm.share(Ok(own_runs))?.into_iter().collect::<Option<Vec<_>>>() else {
        return Ok(false);
    };
    let first_slot = runs[..comm.rank()].iter().sum();
    let slots = runs.iter().sum();
    let k = centroids.len() / rows.dim;
    let start = || {
        let odds = GpuOdds::with_slots(rows, distribution, spherical, k, first_slot, slots)?;
        let draws = PlusPlus { odds, words: rows.dim.div_ceil(2), k };
        draws.prepare(point)?;
        Ok(draws)
    };
    let draws = comm.agree(start())?;
    let group = &draws.odds.group;
    let most_runs = runs.iter().copied().fold(1, usize::max);
    let values = (rows.total * rows.dim).div_ceil(comm.size());
    let batch = match rank_sum {
        RankSum::Queued => (RANK_BATCH / most_runs).min(RANK_BATCH_VALUES / values).max(1),
        _ => k,
    };
    for numbers in parallel::ranges(k, batch) {
        comm.agree(rows.table.ensure_alive().and_then(|()| group.check_interrupt()))?;
        let words = numbers.len() * (3 * draws.odds.slots + draws.words);
        rank_sum.queue_and_wait(comm, group, words, &mut |queue_sum| {
            draws.queue(numbers.clone(), rank_sum, queue_sum)
        })?;
    }
    let downloaded = draws.download(rows.dim, centroids);
    comm.agree(downloaded.and_then(|()| rows.table.ensure_unchanged()))?;
    Ok(true)
}

struct PlusPlus<'a> {
    odds: GpuOdds<'a>,
    /// Of a centroid on a GPU. Two values travel as one word, since adding zeros keeps every bit.
    words: usize,
    k: usize,
}

impl PlusPlus<'_> {
    /// Gives each GPU the random numbers and the kernels. Loading one later would wait for a sum
    /// over the ranks, with no deadline.
    fn prepare(&self, point: &dyn Fn(usize) -> u128) -> Result<()> {
        use ClusterKernel::{Add, Largest, Locate, Lower, Odds};
        let points = memory::collect((0..self.k).map(point), "random draws")?;
        for (workspace, arrays) in &self.odds.group.members {
            workspace.write(arrays.points, &points)?;
            let context = workspace.enter()?;
            for kernel in [Add, Largest, Locate, Lower, Odds] {
                context.load(kernel.kernel())?;
            }
        }
        Ok(())
    }

    /// Queues the draws of the centroids with these numbers.
    fn queue(&self, numbers: Range<usize>, rank_sum: RankSum, queue_sum: QueueSum) -> Result<()> {
        let odds = &self.odds;
        let group = &odds.group;
        let sum_everywhere = |array: &dyn Fn(&OddsArrays) -> u64, words: usize| {
            let totals = array(&group.lead().1);
            group.add_up(array, words, totals)?;
            queue_sum(totals, words)?;
            group.broadcast(array, 8 * words)
        };
        for number in numbers {
            // Among ranks, leaving now would break the communicator.
            if rank_sum == RankSum::Alone {
                group.check_interrupt()?;
            }
            let centroid =
                |arrays: &OddsArrays| arrays.centroids + (8 * self.words * number) as u64;
            odds.queue_largest()?;
            sum_everywhere(&|arrays| arrays.largest, odds.slots)?;
            odds.queue_totals()?;
            sum_everywhere(&|arrays| arrays.totals, 2 * odds.slots)?;
            odds.queue_locate(number, 1, |arrays| Located::Row(centroid(arrays)))?;
            sum_everywhere(&centroid, self.words)?;
            if number + 1 < self.k {
                for (run, _) in &odds.runs {
                    let (workspace, arrays) = &group.members[run.share];
                    odds.queue_lower(&workspace.enter()?, run, centroid(arrays), 1, 0)?;
                }
            }
        }
        Ok(())
    }

    fn download(&self, dim: usize, centroids: &mut [f32]) -> Result<()> {
        let (lead, arrays) = self.odds.group.lead();
        let mut padded: Vec<f32> = memory::zeroed(2 * self.words * self.k, "the centroids")?;
        lead.read(arrays.centroids, &mut padded)?;
        for (centroid, padded) in centroids.chunks_mut(dim).zip(padded.chunks(2 * self.words)) {
            centroid.copy_from_slice(&padded[..dim]);
        }
        Ok(())
    }
}
