//! Clustering on the CPU.
//!
//! `engine` runs a pass: threads take blocks of rows, label them and update the sums. `strategy`
//! chooses the search for each pass and keeps the bounds between passes. `search` puts the searches
//! of `distance` behind one type. `odds` has the passes that seeding needs.

mod engine;
mod odds;
mod search;
mod strategy;

pub(super) use engine::CpuEngine;
pub(super) use odds::CpuOdds;
#[cfg(test)]
pub(super) use strategy::SearchMethods;
