//! A hierarchical navigable small-world graph (HNSW; Malkov and Yashunin) over centroids, in the
//! layout that Faiss stores.
//!
//! Every choice is made on canonical costs, with ties to the lowest node. So the graph and the
//! results of a search are the same on any number of threads and with any instruction set.
//!
//! - `graph`: the layout, and the checks of a graph from a file.
//! - `search`: finds the nodes nearest to a query.
//! - `build`: inserts the nodes, by searching the graph so far.

mod build;
mod graph;
mod search;
#[cfg(test)]
mod tests;

pub(crate) use graph::{Hnsw, OrderedCost, Points};
pub(crate) use search::HnswSearcher;
