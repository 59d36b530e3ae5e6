//! Clustering on GPUs, with the bytes that the CPU gives.
//!
//! `distribution` gives each GPU a share of the rows, and walks through them in chunks. Three
//! passes launch kernels on each chunk: `engine` labels and sums, `check` checks the values, and
//! `min_distances` serves seeding. `arguments` has the kernels' parameters, and `workspace` a
//! pass's device memory.

mod arguments;
mod check;
mod distribution;
mod engine;
mod min_distances;
mod workspace;

pub(super) use check::check_values;
pub(super) use distribution::RowDistribution;
pub(super) use engine::GpuEngine;
pub(super) use min_distances::lower_min_distances;
