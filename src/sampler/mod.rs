//! Which samples each rank trains on next. `docs/sampler-orders.md` defines the orders.
//!
//! Every rank works out its own share from the same flags and seed; nothing is communicated.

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
