//! The options of a search for duplicates: their defaults and their checks, and its progress.

use super::thresholds::Thresholds;
use crate::cluster::input::MAX_CENTROIDS;
use crate::comm::Communicator;
use crate::distance::Metric;
use crate::error::{Result, ensure};

/// Up to this many rows, all pairs are compared by default.
const ALL_PAIRS_ROWS: usize = 20_000;

/// The stages of a search for duplicates, in their order.
///
/// ```
/// # use rowfeed::{Comm, DuplicatesOptions, DuplicatesStage, Duplicates, Tensor};
/// # let rows = Tensor::from_owner(vec![1.0f32; 8], &[4, 2])?;
/// # let mut heard = Vec::new();
/// # Duplicates::find_with(&rows, 0.95, &DuplicatesOptions::default(), &Comm::alone(), |progress| {
/// #     heard.push(progress);
/// #     true
/// # })?;
/// assert!(heard.iter().any(|progress| progress.stage == DuplicatesStage::Comparing));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DuplicatesStage {
    /// k-means runs on a sample.
    Clustering,
    /// Each row finds its clusters.
    Assigning,
    /// The rows of each cluster are compared.
    Comparing,
    /// The rule is applied in row order.
    Resolving,
}

/// How far this rank is in a search for duplicates.
///
/// ```
/// use rowfeed::{Comm, DuplicatesOptions, Duplicates, Tensor};
///
/// let rows = Tensor::from_owner(vec![1.0f32; 8], &[4, 2])?;
/// let mut heard = Vec::new();
/// Duplicates::find_with(&rows, 0.95, &DuplicatesOptions::default(), &Comm::alone(), |progress| {
///     heard.push(progress);
///     true
/// })?;
/// assert!(heard.iter().all(|progress| progress.done <= progress.total));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DuplicatesProgress {
    /// The stage that it is in.
    pub stage: DuplicatesStage,
    /// Rows so far in this stage. While comparing, a row counts once for each of its clusters.
    pub done: usize,
    /// What `done` comes to at the end of the stage; 0 while clustering.
    pub total: usize,
}

/// Takes the fields of a [`DuplicatesProgress`], and fails if the caller cancels.
pub(super) type Report<'a> = &'a mut dyn FnMut(DuplicatesStage, usize, usize) -> Result<()>;

/// The options of [`Duplicates::find`](crate::Duplicates::find).
///
/// ```
/// use rowfeed::{DuplicatesOptions, Duplicates, Tensor};
///
/// let rows = Tensor::from_owner(vec![1.0f32, 0.0, 1.0, 1.0], &[2, 2])?;
/// let mut options = DuplicatesOptions::default();
/// options.other_thresholds = &[0.7, 0.8];
/// assert_eq!(Duplicates::find(&rows, 0.95, &options)?.other_dropped, [1, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct DuplicatesOptions<'a> {
    /// What the threshold is: a cosine, which is the default, or a Euclidean distance.
    pub metric: Metric,
    /// The most clusters, or 0 to choose by the number of rows. With 1, all pairs are compared.
    pub clusters: i64,
    /// Decides the sample that the clusters are fitted to.
    pub seed: u64,
    /// Thresholds for which the dropped rows are only counted. They do not change the result.
    pub other_thresholds: &'a [f64],
}

impl Default for DuplicatesOptions<'_> {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl DuplicatesOptions<'_> {
    pub(crate) const DEFAULT: Self =
        Self { metric: Metric::Cosine, clusters: 0, seed: 1234, other_thresholds: &[] };

    pub(super) fn check(&self, threshold: f64) -> Result<Thresholds> {
        ensure!(
            self.metric != Metric::InnerProduct,
            InvalidArgument,
            "metric is the inner product, but duplicates are found by cosine or by L2 distance"
        );
        let clusters = self.clusters;
        ensure!(
            (0..=MAX_CENTROIDS as i64).contains(&clusters),
            InvalidArgument,
            "clusters is {clusters}, but must be from 1 to {MAX_CENTROIDS}, or left at its default"
        );
        let others = self.other_thresholds.len();
        let most = Thresholds::MAX_COUNT - 1;
        ensure!(
            others <= most,
            InvalidArgument,
            "other_thresholds has {others} values, but the limit is {most}"
        );
        let mut limits = vec![self.limit(threshold, "threshold")?];
        for (i, &other) in self.other_thresholds.iter().enumerate() {
            limits.push(self.limit(other, &format!("other_thresholds[{i}]"))?);
        }
        Ok(Thresholds::new(limits))
    }

    /// The largest squared distance between duplicates, as they are compared.
    fn limit(&self, threshold: f64, name: &str) -> Result<f32> {
        if self.metric == Metric::L2 {
            ensure!(
                threshold >= 0.0 && threshold.is_finite(),
                InvalidArgument,
                "{name} is {threshold}, but a distance must be finite and at least 0"
            );
            let radius = threshold as f32;
            return Ok((radius * radius).min(f32::MAX));
        }
        ensure!(
            (-1.0..=1.0).contains(&threshold),
            InvalidArgument,
            "{name} is {threshold}, but a cosine must be from -1 to 1, such as 0.95"
        );
        // More than two rows move when they are scaled to length one and rounded. So a cosine that
        // is exactly the threshold counts, and 1 finds the rows that point the same way.
        let rounding = 4.0 * f64::from(f32::EPSILON);
        let radius = (2.0 - 2.0 * threshold).sqrt() + rounding;
        Ok((radius * radius) as f32)
    }

    /// Collective.
    pub(super) fn ensure_same(&self, threshold: f64, comm: &dyn Communicator) -> Result<()> {
        comm.ensure_same(&[
            ("threshold", &threshold),
            ("metric", &self.metric),
            ("clusters", &self.clusters),
            ("seed", &self.seed),
            ("other_thresholds", &self.other_thresholds),
        ])
    }

    /// The most clusters for that many rows.
    pub(super) fn cluster_count(&self, rows: usize) -> usize {
        match self.clusters {
            0 if rows <= ALL_PAIRS_ROWS => 1,
            // Assigning then takes about as long as comparing.
            0 => rows.isqrt() / 2,
            clusters => rows.min(clusters as usize),
        }
    }
}
