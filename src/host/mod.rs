//! The host: its memory, files, threads and processes.

pub(crate) mod access;
pub(crate) mod atomic_file;
pub(crate) mod buffer;
pub(crate) mod descriptor;
pub(crate) mod float_mode;
pub(crate) mod fork;
pub(crate) mod interrupt;
pub(crate) mod lease;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod mapped_file;
mod mapping;
pub(crate) mod memory;
pub(crate) mod parallel;
pub(crate) mod scratch;
pub(crate) mod shared;
#[cfg(feature = "grpc")]
pub(crate) mod sockets;
pub(crate) mod sort;
pub(crate) mod thread;

use crate::error::{Result, error};

/// Runs a call in which another library may open descriptors and start threads for us.
pub(crate) fn start_library<T>(start: impl FnOnce() -> T) -> T {
    descriptor::open(|| thread::with_signals_blocked(start))
}

/// A whole number from the environment. An empty variable counts as unset.
pub(crate) fn setting(name: &str) -> Result<Option<usize>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let number = value.to_str().and_then(|text| text.trim().parse().ok());
    number.map(Some).ok_or_else(|| {
        error!(InvalidArgument, "{name} is {value:?}, but must be a whole number, or unset")
    })
}
