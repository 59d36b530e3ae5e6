//! Nearest-neighbour indexes in Faiss's file format.

pub(crate) mod build;
mod faiss;
mod hnsw;
mod model;
mod search;
mod sort;
mod spec;

pub(crate) use search::{Index, MAX_K, SearchParameters};
pub(crate) use spec::Spec;
