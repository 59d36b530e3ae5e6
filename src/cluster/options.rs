//! The options of k-means: their defaults, their checks, and the text by which ranks and
//! checkpoints tell whether they mean the same fit.

use std::fmt::Debug;
use std::path::Path;

use super::capped;
use super::input::{self, MAX_CENTROIDS};
use super::rows::RankRows;
use crate::array::Array;
use crate::distance::CostMetric;
use crate::error::{Result, ensure};

/// Where the first centroids of k-means come from.
///
/// ```
/// use rowfeed::{Array, Init, KMeans, KMeansOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let mut options = KMeansOptions::default();
/// options.init = Init::Centroids(Array::from(&[9.0f32, 2.0]).reshape(&[2, 1])?);
/// assert_eq!(KMeans::new(&rows, 2, &options)?.centroids(), [10.5, 0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub enum Init<'a> {
    /// Rows that are drawn at random.
    Random,
    /// k-means++, which draws rows that are far apart.
    PlusPlus,
    /// These, of which there are `k`.
    Centroids(Array<'a>),
}

/// The options of [`KMeans`](crate::KMeans).
///
/// ```
/// use rowfeed::{KMeans, KMeansOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let mut options = KMeansOptions::default();
/// options.max_cluster_rows = 1;
/// assert!(KMeans::new(&rows, 2, &options).is_err(), "four rows do not fit in two such clusters");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct KMeansOptions<'a> {
    /// The most iterations of a run. The default is 25.
    pub iterations: i64,
    /// Decides every random choice. The default is 1234.
    pub seed: u64,
    /// Where the first centroids come from. The default is random rows.
    pub init: Init<'a>,
    /// A weight for each of this rank's rows. By default each has 1.
    pub weights: Option<Array<'a>>,
    /// Whether centroids have length one, and rows go to the largest dot product.
    pub spherical: bool,
    /// The number of runs, of which the best is kept. The default is 1.
    pub restarts: i64,
    /// A run stops once an iteration improves the objective by less than this fraction. The default
    /// is 0.
    pub tolerance: f64,
    /// With more rows than this for each centroid, the fit uses a random sample. 0, the default,
    /// uses all.
    pub max_rows_per_centroid: i64,
    /// GPU ordinals, or -1 for the CPU. By default the work is done where the rows are.
    pub devices: &'a [i32],
    /// The most bytes of host memory that the fit takes beside the rows. 0, the default, is no
    /// limit.
    pub memory_budget: i64,
    /// A file in which each iteration is saved. The same fit resumes from it.
    pub checkpoint: Option<&'a Path>,
    /// Whether to cluster in two levels, which is much quicker for a large `k`.
    pub hierarchical: bool,
    /// The most rows in one cluster. 0, the default, is no limit.
    pub max_cluster_rows: i64,
}

impl Default for KMeansOptions<'_> {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl KMeansOptions<'_> {
    pub(crate) const DEFAULT: Self = Self {
        iterations: 25,
        seed: 1234,
        init: Init::Random,
        weights: None,
        spherical: false,
        restarts: 1,
        tolerance: 0.0,
        max_rows_per_centroid: 0,
        devices: &[],
        memory_budget: 0,
        checkpoint: None,
        hierarchical: false,
        max_cluster_rows: 0,
    };

    pub(super) fn metric(&self) -> CostMetric {
        if self.spherical { CostMetric::InnerProduct } else { CostMetric::L2 }
    }

    pub(super) fn check(&self, k: i64) -> Result<()> {
        ensure!(
            (1..=MAX_CENTROIDS as i64).contains(&k),
            InvalidArgument,
            "k is {k}, but must be from 1 to {MAX_CENTROIDS}"
        );
        for (name, value, least) in [
            ("iterations", self.iterations, self.hierarchical.into()),
            ("restarts", self.restarts, 1),
            ("max_rows_per_centroid", self.max_rows_per_centroid, 0),
            ("max_cluster_rows", self.max_cluster_rows, 0),
            ("memory_budget", self.memory_budget, 0),
        ] {
            ensure!(
                value >= least,
                InvalidArgument,
                "{name} is {value}, but must be at least {least}"
            );
        }
        let tolerance = self.tolerance;
        ensure!(
            tolerance >= 0.0 && tolerance.is_finite(),
            InvalidArgument,
            "tolerance is {tolerance}, but must be finite and at least 0"
        );
        ensure!(
            !(self.hierarchical && matches!(self.init, Init::Centroids(_))),
            InvalidArgument,
            "init is an array, but hierarchical k-means makes its own start; leave out either"
        );
        Ok(())
    }

    /// Fails unless `total` rows fit in `k` clusters under the cap.
    pub(super) fn check_cap(&self, total: usize, k: usize) -> Result<()> {
        let Some(cap) = self.cap() else { return Ok(()) };
        let least = total.div_ceil(k);
        ensure!(
            cap >= least,
            InvalidArgument,
            "max_cluster_rows is {cap}, but {total} rows do not fit in {k} such clusters; raise it \
             to at least {least}, or k to at least {}",
            total.div_ceil(cap)
        );
        ensure!(
            total <= capped::MAX_ROWS,
            InvalidArgument,
            "there are {total} rows, but max_cluster_rows works on at most {}; fit fewer at a time",
            capped::MAX_ROWS
        );
        Ok(())
    }

    pub(super) fn cap(&self) -> Option<usize> {
        (self.max_cluster_rows > 0).then_some(self.max_cluster_rows as usize)
    }

    /// The cap for `total` training rows in `k` clusters, unless none could pass it. A group of a
    /// hierarchical fit may have too few centroids for the caller's, and gets the least that fits.
    pub(super) fn binding_cap(&self, total: usize, k: usize) -> Option<usize> {
        self.cap().map(|cap| cap.max(total.div_ceil(k))).filter(|&cap| cap < total)
    }

    /// The options for training on `sample` of `total` rows, whose cap shrinks in proportion.
    pub(super) fn for_sample(&self, sample: usize, total: usize) -> Self {
        let cap = (self.max_cluster_rows as u128 * sample as u128).div_ceil(total as u128);
        Self { max_cluster_rows: cap as i64, ..self.clone() }
    }

    /// The given centroids, checked, or none.
    pub(super) fn given(&self, rows: &RankRows, k: usize) -> Result<Vec<f32>> {
        let Init::Centroids(array) = &self.init else { return Ok(Vec::new()) };
        let given = input::centroids(rows.set, array, rows.dim)?;
        let name = array.name;
        let count = given.len() / rows.dim;
        ensure!(count == k, InvalidArgument, "{name} has {count} rows, but k is {k}");
        Ok(given)
    }

    /// Calls `with` on the name and value of each option that decides the result. Checkpoints hold
    /// this text, so it must not change.
    pub(super) fn settings<T>(
        &self,
        k: usize,
        given: &[f32],
        with: impl FnOnce(&[(&str, &dyn Debug)]) -> T,
    ) -> T {
        let start = match self.init {
            Init::Random => "random",
            Init::PlusPlus => "kmeans++",
            Init::Centroids(_) => "given",
        };
        // A checkpoint that lacks a setting has it as "none".
        let cap = self.cap().map_or("none".into(), |cap| cap.to_string());
        with(&[
            ("k", &k),
            ("iterations", &self.iterations),
            ("seed", &self.seed),
            ("init", &start),
            ("the checksum of init", &crc32fast::hash(bytemuck::cast_slice(given))),
            ("spherical", &self.spherical),
            ("restarts", &self.restarts),
            ("tolerance", &self.tolerance),
            ("max_rows_per_centroid", &self.max_rows_per_centroid),
            ("hierarchical", &self.hierarchical),
            ("max_cluster_rows", &format_args!("{cap}")),
        ])
    }
}
