//! The CUDA driver, used as a guest in another program's process.
//!
//! The driver is loaded when a GPU is first asked for. Work goes through primary contexts, as
//! PyTorch's does, and each call puts the thread's own context back. To use a GPU, call
//! [`Gpu::get`] and then [`Gpu::enter`]: the [`Context`] has the methods.
//!
//! A device address is a `u64`. Rust's guarantees end there: a wrong one faults the GPU.
//!
//! The files, each using only those before it:
//!
//! - `entry_points`: opens one of NVIDIA's libraries and finds its functions.
//! - `nvtx`: named ranges for a profiler. It needs no driver.
//! - `driver`: the driver's functions, and the `cuda!` macro that calls them.
//! - `device`: what can be asked about the GPUs without making a context.
//! - `context`: a GPU's primary context, and the guard that makes it current.
//! - `stream`, `memory`, `kernel`: streams and events; allocations and copies; launches.
//! - `pool`: working memory that is used again once its queued work is done.
//! - `gpu`: a primary context with its kernels and pools. This is what other modules hold.
//! - `recorded_event`: events that callers poll.
//! - `pinning`: page-locks host memory, so that kernels read it in place.
//! - `ipc`: GPU memory that holds rows and can pass to another process.
//! - `array`: callers' arrays that may be on a GPU.
//!
//! Locks are `parking_lot`'s where they are reached only once this process has started the driver.
//! `parking_lot` keeps a global table of waiters, which a fork can catch mid-change, but a child
//! forked that late is refused the driver. What such a child does use has `std`'s locks.

pub(crate) mod array;
mod context;
pub(crate) mod device;
mod driver;
pub(crate) mod entry_points;
mod gpu;
pub(crate) mod ipc;
mod kernel;
mod memory;
mod nvtx;
pub(crate) mod pinning;
mod pool;
mod recorded_event;
mod stream;

pub(crate) use device::peer_groups;
pub(crate) use gpu::{Context, Gpu};
pub(crate) use kernel::Kernel;
pub(crate) use memory::{DeviceMemory, PinnedMemory};
pub(crate) use nvtx::NvtxRange;
pub(crate) use pool::PooledMemory;
pub(crate) use recorded_event::RecordedEvent;
pub use stream::Stream;
pub(crate) use stream::{Event, OwnStream};
