//! Finds near-duplicate rows. `docs/topics/duplicates.md` states the rule:
//!
//! > Take the rows in order. A row is dropped if an earlier kept row that it is compared with is
//! > within the threshold, and the first such row stands for it.
//!
//! Each row has a *home* cluster, and *visits* a few others that are nearly as close. It is compared
//! with the earlier rows that are at home in any of those. Clusters are worked on apart and in any
//! order, so they cannot know which rows are kept. They list close pairs, and one last pass in row
//! order applies the rule. The result depends on the rows and the options alone.
//!
//! | File | Job |
//! |---|---|
//! | `options`, `thresholds` | The options and their checks; thresholds as limits on a cost |
//! | `rows` | Rows as they are compared: checked, and of length one for the cosine |
//! | `centroids` | k-means on a sample |
//! | `visits` | Each row's clusters |
//! | `waves` | Brings each cluster's rows to one rank and one thread, a bounded number at a time |
//! | `pairs` | Lists the close pairs of one cluster, and few of them even among a million copies |
//! | `resolve` | The pass in row order |
//! | `messages` | Lists that go from rank to rank |

mod centroids;
mod messages;
mod options;
mod pairs;
mod resolve;
mod rows;
#[cfg(test)]
mod tests;
mod thresholds;
mod visits;
mod waves;

pub use options::{DuplicatesOptions, DuplicatesProgress, DuplicatesStage};

use self::centroids::{Clusters, Sample};
use self::resolve::Resolution;
use self::rows::ComparedRows;
use self::thresholds::Thresholds;
use self::visits::Visits;
use crate::comm::{Alone, Comm, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::distance::Metric;
use crate::error::{Result, error};
use crate::host::memory;
use crate::table::Tensor;

/// What other ranks are told that this one is doing in [`find_into`].
pub(crate) const CALL: &str = "duplicates";

/// Hears how far the work is, and returns whether to go on.
pub(crate) type DuplicateCallback<'a> = &'a mut dyn FnMut(DuplicatesProgress) -> bool;

/// Which rows are near-duplicates of earlier ones.
///
/// The rows are taken in order. A row is dropped if an earlier kept row that it is compared with is
/// within the threshold, and the first such row stands for it.
///
/// ```
/// use rowfeed::{DuplicatesOptions, Duplicates, Tensor};
///
/// let rows = Tensor::from_owner(vec![1.0f32, 0.0, 0.0, 1.0, 1.0, 0.01], &[3, 2])?;
/// let found = Duplicates::find(&rows, 0.95, &DuplicatesOptions::default())?;
/// assert_eq!(found.keep, [0, 1, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Duplicates {
    /// For each of this rank's rows, the global number of the row that stands for it. That is its
    /// own number if it is kept.
    pub keep: Vec<i64>,
    /// How many rows of all ranks each of the options' `other_thresholds` would drop.
    pub other_dropped: Vec<i64>,
}

impl Duplicates {
    /// Finds the rows that have a cosine of at least `threshold` with an earlier one, or with
    /// [`Metric::L2`] a distance of at most that.
    pub fn find(rows: &Tensor, threshold: f64, options: &DuplicatesOptions) -> Result<Self> {
        Self::find_with(rows, threshold, options, &Comm::alone(), |_| true)
    }

    /// Collective. The same over every rank's `rows`, in rank order. `progress` returns whether to
    /// go on.
    pub fn find_with(
        rows: &Tensor,
        threshold: f64,
        options: &DuplicatesOptions,
        comm: &Comm,
        mut progress: impl FnMut(DuplicatesProgress) -> bool,
    ) -> Result<Self> {
        let mut keep = comm.arguments(memory::zeroed(rows.len(), "the kept rows"))?;
        let comm = comm.communicator();
        let out = Output::from(&mut keep);
        let other_dropped = find_into(
            rows.clone(),
            threshold,
            options,
            &*comm,
            &mut progress,
            out,
            Stream::default(),
        )?;
        Ok(Self { keep, other_dropped })
    }
}

/// Collective, over every rank's `table` in rank order. Fills `keep`, a vector of `i64`, with the
/// global number of the row that stands for each of this rank's rows.
///
/// Returns how many rows of all ranks each of `options.other_thresholds` would drop.
pub(crate) fn find_into(
    table: Tensor,
    threshold: f64,
    options: &DuplicatesOptions,
    comm: &dyn Communicator,
    progress: DuplicateCallback,
    keep: Output,
    stream: Stream,
) -> Result<Vec<i64>> {
    let (_turn, mut keep) = comm.begin(CALL, keep.staged(stream))?;
    let thresholds = comm.agree(options.check(threshold))?;
    options.ensure_same(threshold, comm)?;
    let rows = ComparedRows::new(table, options.metric, comm)?;
    let out = comm.agree(keep.array().into_slice(&[rows.len]))?;
    let report = &mut |stage, done, total| match progress(DuplicatesProgress { stage, done, total })
    {
        true => Ok(()),
        false => {
            Err(error!(Cancelled, "the progress callback cancelled the search for duplicates"))
        }
    };
    let mut clusters = None;
    let most_clusters = options.cluster_count(rows.total);
    if most_clusters > 1 {
        comm.agree(report(DuplicatesStage::Clustering, 0, 0))?;
        let sample = Sample::draw(&rows, most_clusters, options.seed, comm)?;
        let start = comm.agree(without_duplicates(&sample.start, rows.dim, &thresholds))?;
        clusters = sample.fit(start, options.seed, comm)?;
    }
    let mut dropped = compare(&rows, clusters.as_ref(), &thresholds, comm, report, out)?;
    comm.sum(&mut dropped)?;
    comm.agree(keep.deliver())?;
    Ok(dropped.split_off(1))
}

/// Collective. Fills `keep`, and returns how many of this rank's rows each threshold drops.
fn compare(
    rows: &ComparedRows,
    clusters: Option<&Clusters>,
    thresholds: &Thresholds,
    comm: &dyn Communicator,
    report: options::Report,
    keep: &mut [i64],
) -> Result<Vec<i64>> {
    let visits = comm.agree(Visits::find(rows, clusters, thresholds.radius(), report))?;
    let pairs = waves::close_pairs(rows, &visits, thresholds, comm, report)?;
    Resolution::run(rows, &visits, thresholds, pairs, comm, report, keep)
}

/// The rows of `start` that the rule keeps, when all pairs are compared.
///
/// k-means would otherwise spread many centroids over a large group of near-copies. Each row visits
/// only a few clusters, so many rows of that group would be kept.
fn without_duplicates(start: &[f32], dim: usize, thresholds: &Thresholds) -> Result<Vec<f32>> {
    let table = Tensor::from_vec(memory::collect(start.iter().copied(), "centroids")?, dim)?;
    // They have length one already if they need it.
    let rows = ComparedRows::new(table, Metric::L2, &Alone)?;
    let mut keep = memory::zeroed(rows.len, "centroids")?;
    compare(&rows, None, thresholds, &Alone, &mut |_, _, _| Ok(()), &mut keep)?;
    let kept = start.chunks(dim).enumerate().filter(|&(row, _)| keep[row] == row as i64);
    memory::collect(kept.flat_map(|(_, values)| values).copied(), "centroids")
}
