//! The CUDA driver, as a guest in another program's process: loaded when first needed, used through
//! primary contexts, and with the thread's context put back after each call.
//!
//! A device address is a `u64`. Rust's guarantees end there: a wrong one faults the GPU.

pub(crate) mod array;
pub(crate) mod block;
mod driver;
pub(crate) mod facts;
mod gpu;
mod kernel;
mod memory;
pub(crate) mod pins;
mod pool;
mod stream;

pub(crate) use gpu::{Context, Gpu, peer_groups};
pub(crate) use kernel::Kernel;
pub(crate) use memory::{DeviceMemory, PinnedMemory};
pub(crate) use stream::{Event, Marker, OwnStream, Stream};
