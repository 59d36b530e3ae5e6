//! One pass over one rank's rows. It is the only part of an iteration that knows the device:
//! `cpu` and `gpu` implement it, and give the same bytes.

use super::sums::CentroidSums;
use crate::error::Result;

/// Serves one set of rows and one number of centroids, and may keep state between calls.
pub(super) trait Engine {
    /// Labels the rows canonically, writes their distances if asked, and returns their sums.
    /// Not collective. After a failure the engine is of no further use.
    fn assign(&mut self, centroids: &[f32], distances: Option<&mut [f32]>)
    -> Result<&CentroidSums>;

    /// The labels that the last `assign` gave.
    fn labels(&self) -> &[u32];
}
