//! Which samples each rank trains on next. `docs/sampler-orders.md` defines the orders.
//!
//! Every rank works out its own share from the same flags and seed; nothing is communicated.

mod generator;
mod group;
mod groups;
mod interruptible;
mod sequence;
mod share;
pub(crate) mod state;
#[cfg(test)]
mod tests;
mod twister;

pub(crate) use group::GroupSampler;
pub(crate) use sequence::{Cuts, SequenceSampler};
pub(crate) use share::{Deal, Order, Share};
