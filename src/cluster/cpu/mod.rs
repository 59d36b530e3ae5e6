//! Clustering on the CPU.
//!
//! `engine` runs a pass: threads take blocks of rows, label them and update the sums. `strategy`
//! chooses the search for each pass and keeps the bounds between passes. `search` puts the searches
//! of `distance` behind one type. `min_distances` is the pass that seeding needs.

mod engine;
mod min_distances;
mod search;
mod strategy;

pub(super) use engine::CpuEngine;
pub(super) use min_distances::lower_min_distances;
#[cfg(test)]
pub(super) use strategy::SearchMethods;
