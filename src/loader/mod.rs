//! The loader: a source's batches of ids, looked up ahead of the training step.
//!
//! The caller's thread asks the source for ids, so a callback needs no lock. Worker threads do the
//! rest of each lookup: they plan it, wait for the disk and the network, and copy the rows into
//! memory of the batch's own. Batches are handed out in the source's order, each with its own error.
//!
//! | File | What it does |
//! |---|---|
//! | `source` | What a source of ids is, and a place in one |
//! | `samplers`, `callback` | The sources |
//! | `gpu_memory` | The GPU memory of batches, and when it may be used again |
//! | `batch` | What is handed out |
//! | `neighbors` | With a graph, the sample that gives the tables their ids |
//! | `tables` | The tables, and which array of a batch each fills |
//! | `lookup` | From the ids of a batch to its rows in each table |
//! | `workers` | The threads that run those lookups |
//! | `pipeline` | [`Loader`], which keeps the batches in order and counts them |
//! | `constructors` | Makes a loader over each kind of source |

mod batch;
mod callback;
mod constructors;
mod gpu_memory;
mod lookup;
mod neighbors;
mod pipeline;
mod samplers;
mod source;
mod tables;
mod workers;

pub use self::batch::Batch;
pub(crate) use self::batch::BatchRows;
pub(crate) use self::callback::CallbackSource;
pub use self::neighbors::LookUpBy;
pub use self::pipeline::{Loader, LoaderOptions};
pub(crate) use self::source::BatchIds;
pub use self::tables::LoaderTable;

#[cfg(test)]
mod tests;
