//! The host: its memory, files, threads and processes, used as a guest in another program.
//!
//! That program may fork, close descriptors, handle signals or change the floating-point mode, and
//! none of it may break us or be changed by us. System calls go through `rustix`, and through
//! `libc` where that lacks one. The files, in reading order:
//!
//! - The process: `fork` (state that a child makes anew), `environment`, `float_mode`, `log`,
//!   `interrupt`, `descriptor` (numbers that are safe to use) and `sockets`.
//! - Threads: `thread` starts one, `thread_pool` lends some to a caller, and `parallel` spreads
//!   tasks over them. `sort` is a sort that can be interrupted, and `waitable` such a wait.
//! - Memory: `limits` says how much is free, `memory` allocates within that, and `arrays` copies
//!   callers' arrays. `mapping` maps pages, for `buffer` (recycled outputs), `scratch` (messages)
//!   and `shared` (a `memfd`, named by a `token`). `lease` tells who still uses an export.
//! - Files: `mapped_file` reads one, and `paging` brings scattered pieces of it from the disk.
//!   `atomic_file` writes one, and `access` keeps its permissions.

pub(crate) mod access;
pub(crate) mod arrays;
pub(crate) mod atomic_file;
pub(crate) mod buffer;
pub(crate) mod descriptor;
mod environment;
pub(crate) mod float_mode;
pub(crate) mod fork;
pub(crate) mod interrupt;
pub(crate) mod lease;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod mapped_file;
mod mapping;
pub(crate) mod memory;
pub(crate) mod paging;
pub(crate) mod parallel;
pub(crate) mod scratch;
pub(crate) mod shared;
#[cfg(feature = "grpc")]
pub(crate) mod sockets;
pub(crate) mod sort;
pub(crate) mod thread;
mod thread_pool;
pub(crate) mod token;
pub(crate) mod waitable;

pub(crate) use environment::setting;
pub(crate) use thread::start_library;
