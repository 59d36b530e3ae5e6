//! The options of k-means: their defaults, their checks, and the text by which ranks and
//! checkpoints tell whether they mean the same fit.

use std::fmt::Debug;
use std::path::Path;

use super::capped;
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
    /// The most rows in one cluster; 0 for no limit.
    pub(crate) max_cluster_rows: i64,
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
