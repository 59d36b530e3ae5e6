//! Collectives between the ranks of a job. One process is a communicator of one.
//!
//! The traffic is carried by an engine: NCCL, or the caller's functions over MPI or
//! `torch.distributed`. No rank may leave a collective algorithm alone, or the others would hang.
//! So whatever can fail on one rank and not on the others goes through `agree` or `share` before
//! the next collective, and all ranks return together.
//!
//! The files, in reading order:
//!
//! - `communicator`: the trait of an engine, and `agree`, `share` and `ensure_same`.
//! - `monitor`, `monitored`: the rules that hold for every engine, and the wrapper that applies
//!   them.
//! - `begin`: the first collective of every call.
//! - `root`: a broadcast from rank 0, and a gather to it.
//! - `check`: a test of an engine on known bytes.
//! - `nccl`: the NCCL engine.
//! - `collectives`: the engine that a Rust caller supplies.
//! - `handle`: [`Comm`], the type behind `rowfeed_comm`.
//! - `threads`: an engine for tests, whose ranks are threads.

mod begin;
mod check;
mod collectives;
mod communicator;
mod handle;
mod monitor;
mod monitored;
pub(crate) mod nccl;
mod root;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub(crate) mod threads;

pub(crate) use self::begin::{MIN_PAYLOAD_BYTES, OpeningMessages};
pub use self::collectives::Collectives;
pub(crate) use self::communicator::{Alone, BLOCK, Communicator, QueueSum, check_rank, parts};
pub use self::handle::{Comm, CommStats};
