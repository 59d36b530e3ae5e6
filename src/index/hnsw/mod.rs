//! A hierarchical navigable small-world graph over centroids, in the layout that Faiss stores.
//!
//! Every choice is made on canonical costs, with ties to the lowest node, so the graph and the
//! results of a walk are the same on any number of threads and with any instruction set.

mod build;
mod graph;
mod search;
#[cfg(test)]
mod tests;

pub(crate) use graph::{Hnsw, OrderedCost, Points};
pub(crate) use search::HnswSearcher;
