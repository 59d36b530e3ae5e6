//! Nearest-neighbour indexes in Faiss's file format: building them, and searching them.
//!
//! An IVF index clusters its rows into inverted lists, and stores each row as a code in the list of
//! its nearest centroid. A search scans only the lists that are nearest to the query.
//!
//! - `spec`: parses factory strings such as `IVF1024,PQ32`.
//! - `cosine`: the metrics, and the transform that turns an inner product into a cosine.
//! - `model`: a trained index without its rows.
//! - `faiss`: reads and writes the file format.
//! - `hnsw`: a graph over the centroids, which finds a row's nearest lists.
//! - `search`: searches a mapped file, and measures its recall.
//! - `build`: trains and fills an index, on many ranks, and resumes after a kill.
//! - `sort`: a sort that can be interrupted.

pub(crate) mod build;
mod cosine;
mod faiss;
mod hnsw;
mod model;
mod search;
mod sort;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use search::MAX_K;
pub use search::{Index, IndexInfo, SearchOptions};
pub(crate) use spec::Spec;
