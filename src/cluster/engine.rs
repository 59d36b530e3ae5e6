//! One pass over one rank's rows, and what can be drawn from the labels that it leaves. `cpu` and
//! `gpu` implement it, and give the same bytes.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::odds::Odds;
use super::sums::CentroidSums;
use crate::error::Result;
use crate::random::KeyedRng;

/// Serves one set of rows and one number of centroids, and may keep state between calls. Nothing
/// here is collective. After a failure the engine is of no further use.
pub(super) trait Engine {
    /// Labels the rows canonically, writes their distances if asked, and returns their sums.
    fn assign(&mut self, centroids: &[f32], distances: Option<&mut [f32]>)
    -> Result<&CentroidSums>;

    /// The labels of the last pass. Each call may have to fetch them from a device.
    fn labels(&mut self) -> Result<&[u32]>;

    /// Odds by each row's squared distance from the one of `centroids` that its label names.
    fn odds(&self, spherical: bool, centroids: &[f32]) -> Result<Box<dyn Odds + '_>>;

    /// For each of `clusters`, the row with weight that draws the highest key. Zeros if it has
    /// none.
    fn draw_members(&self, rng: KeyedRng, clusters: &[usize]) -> Result<Vec<Member>>;
}

/// A row of a cluster. `kernels/seed.cu` has this struct too.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize)]
pub(super) struct Member {
    /// The random number whose counter is `row`.
    pub(super) key: u64,
    /// Its global number.
    pub(super) row: u64,
}
