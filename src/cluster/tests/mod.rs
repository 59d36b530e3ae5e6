//! Tests of clustering as a whole. `common` has their references, data and short calls.

mod assigner;
mod capped;
mod checkpoints;
mod common;
mod hierarchy;
mod kmeans;
mod labels;
mod passes;
mod plus_plus;
mod ranks;
mod saved;
mod weights;
