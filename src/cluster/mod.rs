//! The assigner and k-means. Their bytes depend on the rows, in global order, and the options:
//! never on threads, instruction sets, ranks or shards. `docs/assigner.md` states the rules.

mod assigner;
mod budget;
mod checkpoint;
mod checksum;
mod engine;
mod even;
mod gpu;
mod hierarchy;
pub(crate) mod input;
mod kmeans;
mod lloyd;
mod rows;
mod search;
mod seeding;
mod strategy;
mod sums;
#[cfg(test)]
mod tests;
mod weights;

pub(crate) use assigner::{Assigner, Outputs, label};
pub(crate) use gpu::{choose as choose_gpus, named_gpus};
pub(crate) use hierarchy::hierarchical_steps;
pub(crate) use kmeans::{KMeans, Options, Start};
pub(crate) use lloyd::{Ending, Iteration};
pub(crate) use seeding::fingerprint;
