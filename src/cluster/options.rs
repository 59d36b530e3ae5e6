//! The options of k-means: their defaults, their checks, and the text by which ranks and
//! checkpoints tell whether they mean the same fit.

use std::fmt::Debug;
use std::path::Path;

use super::input::{self, MAX_CENTROIDS};
use super::rows::RankRows;
use crate::array::Array;
use crate::distance::Metric;
use crate::error::{Result, ensure};

/// Where the first centroids come from.
#[derive(Clone)]
pub(crate) enum Init<'a> {
    Random,
    PlusPlus,
    Centroids(Array<'a>),
}

/// Numbers are as the caller gave them; a fit checks them.
#[derive(Clone)]
pub(crate) struct KMeansOptions<'a> {
    pub(crate) iterations: i64,
    pub(crate) seed: u64,
    pub(crate) init: Init<'a>,
    pub(crate) weights: Option<Array<'a>>,
    pub(crate) spherical: bool,
    pub(crate) restarts: i64,
    pub(crate) tolerance: f64,
    /// 0 for no limit.
    pub(crate) max_rows_per_centroid: i64,
    /// GPU ordinals, or -1 for the CPU, or none for where the rows are.
    pub(crate) devices: &'a [i32],
    /// In bytes; 0 for no limit.
    pub(crate) memory_budget: i64,
    pub(crate) checkpoint: Option<&'a Path>,
    pub(crate) hierarchical: bool,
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
    };

    pub(super) fn metric(&self) -> Metric {
        if self.spherical { Metric::InnerProduct } else { Metric::L2 }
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
        ])
    }
}
