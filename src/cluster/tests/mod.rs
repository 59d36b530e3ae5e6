//! Tests of clustering as a whole. `common` has their references, data and short calls.

mod assigner;
mod checkpoints;
mod common;
mod hierarchy;
mod kmeans;
mod labels;
mod passes;
mod ranks;
mod weights;
