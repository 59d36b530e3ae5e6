//! The odds of one rank's rows in a random draw. `cpu` and `gpu` implement them, and draw alike.
//!
//! A row's *mass* is its weight times a factor, which is usually its squared distance from the
//! nearest centroid. Its *odds* are that mass cut to an integer, at the scale that gives the
//! largest mass of all ranks 53 bits. Odds are laid end to end in global row order, so where a
//! random point falls among them cannot depend on threads, devices or shards.

use crate::error::Result;

/// A draw calls `largest`, `total` and `locate`, in that order. Nothing here is collective.
pub(super) trait Odds {
    /// Says that so many `centroids` will come, one at a time. It may spend `spare` bytes on speed.
    fn prepare(&mut self, _centroids: usize, _spare: usize) -> Result<()> {
        Ok(())
    }

    /// Lowers each row's factor to its squared distance from the nearest of `centroids`.
    fn lower(&mut self, centroids: &[f32]) -> Result<()>;

    /// The bits of the largest mass. Numbers that are not negative sort as their bits do.
    fn largest(&mut self) -> Result<u64>;

    /// The sum of the odds, given the `largest` of all ranks, which is not 0.
    fn total(&mut self, largest: u64) -> Result<u128>;

    /// Writes the global number of the row in which each point falls. The points ascend, and are
    /// under the total.
    fn locate(&mut self, points: &[u128], drawn: &mut [i64]) -> Result<()>;
}
