//! Decides which samples each rank trains on next. `docs/internals/sampler-orders.md` defines the orders.
//!
//! Every rank works out its own batches from the same input and seed, so nothing is communicated.
//! Four kinds of sampler have epochs, and are one type, [`Sampler`]. The sequence sampler is
//! endless. It and the group sampler have two orders. The reference order reproduces another tool's,
//! index for index. The elastic order has the same global batches on any number of ranks.
//!
//! | File | What it does |
//! |---|---|
//! | `options` | The batch size, the ranks, the order and the seed |
//! | `groups`, `sorted`, `weights` | Read and check the input |
//! | `state` | Saves and checks a sampler's place, as JSON |
//! | `place`, `stream` | A place in an epoch; how a global stream is dealt to the ranks |
//! | `epoch_order`, `epochs` | What each kind implements; [`Sampler`], which adds all the rest |
//! | `group`, `weighted`, `mixture`, `token` | The four kinds |
//! | `sequence` | The sequence sampler, which plays scenes frame by frame |
//! | `shuffle` | Shuffles that take no memory |
//! | `randperm`, `mersenne_twister` | PyTorch's permutations, for the reference orders |
//! | `interruptible`, `latest` | Long loops that Ctrl-C can stop; a cache of one value |

mod epoch_order;
mod epochs;
mod group;
mod groups;
mod interruptible;
mod latest;
mod mersenne_twister;
mod mixture;
mod options;
mod place;
mod randperm;
mod sequence;
mod shuffle;
mod sorted;
pub(crate) mod state;
mod stream;
#[cfg(test)]
mod tests;
mod token;
mod weighted;
mod weights;

pub(crate) use epoch_order::SamplerKind;
pub use epoch_order::{GroupOptions, TokenOptions};
pub(crate) use epochs::BatchBlock;
pub use epochs::{SampledBatch, Sampler};
pub(crate) use latest::Latest;
pub use mixture::MixtureOptions;
#[cfg(test)]
pub(crate) use options::BatchLayout;
pub use options::{Order, SamplerOptions};
pub use place::Place;
#[cfg(test)]
pub(crate) use sequence::Cuts;
pub use sequence::{SequenceOptions, SequenceSampler};
pub use weighted::WeightedOptions;
