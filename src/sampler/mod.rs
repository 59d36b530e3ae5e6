//! Decides which samples each rank trains on next. `docs/sampler-orders.md` defines the orders.
//!
//! Every rank works out its own batches from the same flags and seed, so nothing is communicated.
//! There are two samplers, and each has two orders. The reference order reproduces another tool's,
//! index for index. The elastic order has the same global batches on any number of ranks.
//!
//! - `options`: the batch size, the ranks, the order and the seed.
//! - `groups`: sorts the samples into groups by their flags.
//! - `state`: saves and checks a sampler's position, as JSON.
//! - `group`: the group sampler, which gives shuffled epochs.
//! - `sequence`: the sequence sampler, which plays scenes frame by frame.
//! - `randperm` and `mersenne_twister`: PyTorch's permutations, for the reference orders.
//! - `interruptible`: long loops that Ctrl-C can stop.

mod group;
mod groups;
mod interruptible;
mod mersenne_twister;
mod options;
mod randperm;
mod sequence;
pub(crate) mod state;
#[cfg(test)]
mod tests;

pub(crate) use group::GroupSampler;
pub(crate) use options::{BatchLayout, Order, SamplerOptions};
pub(crate) use sequence::{Cuts, SequenceSampler};
