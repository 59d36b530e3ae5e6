//! The assigner and k-means. Their bytes depend on the rows, in global order, and the options:
//! never on threads, instruction sets, ranks or shards. `docs/topics/assigner.md` states the rules.
//!
//! An *engine* labels one rank's rows and adds them up exactly, on the CPU or on GPUs. All else is
//! written once, for any engine and any number of ranks. A function that is marked *collective*
//! must be called by every rank, and fails on all if it fails on one.
//!
//! | Files | Job |
//! |---|---|
//! | `assigner`, `kmeans`, `options` | The two handles, and the stages of a fit |
//! | `lloyd`, `hierarchy` | Lloyd's iterations, and k-means in two levels |
//! | `duplicates/` | Near-duplicates |
//! | `capped/` | Labels that keep to `max_cluster_rows` |
//! | `seeding`, `balance` | The first centroids, and new ones for empty or light clusters |
//! | `odds` | What those two draw rows by |
//! | `dataset`, `devices` | Checked rows with the devices that work on them; the choice of engine |
//! | `engine`, `cpu/`, `gpu/` | One pass: labels, and sums for each centroid |
//! | `sums` | Those sums, and their totals over all ranks |
//! | `updater` | From a pass to the next centroids, on the host or on GPUs |
//! | `rows`, `weights`, `input` | One rank's rows as blocks of `f32`; checks of callers' numbers |
//! | `budget`, `checksum` | `memory_budget`, and a test for changed rows |
//! | `labelling` | The labels, distances and ids that a result can hold |
//! | `checkpoint`, `saved`, `frame` | The files of a fit and of its result, and what they share |

mod assigner;
mod balance;
mod budget;
mod capped;
mod checkpoint;
mod checksum;
mod cpu;
mod dataset;
mod devices;
pub(crate) mod duplicates;
mod engine;
mod frame;
mod gpu;
mod hierarchy;
pub(crate) mod input;
mod kmeans;
mod labelling;
mod lloyd;
mod odds;
mod options;
mod rows;
mod saved;
mod seeding;
mod sums;
#[cfg(test)]
mod tests;
mod updater;
mod weights;

pub(crate) use assigner::label;
pub use assigner::{AssignOutputs, Assigner, AssignerOptions};
pub(crate) use devices::{choose_gpus, named_gpus};
pub(crate) use hierarchy::hierarchical_steps;
pub use kmeans::KMeans;
pub use lloyd::{Ending, KMeansStats};
pub use options::{Init, KMeansOptions};
pub use saved::KMeansSaveOptions;
pub(crate) use seeding::fingerprint;
