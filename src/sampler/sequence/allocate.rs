//! Allocations for the players. Their sizes come from the caller's batch size and flags, so running
//! out of memory is an error and not an abort.

use std::collections::TryReserveError;

use crate::error::{Error, Result, error};
use crate::host::memory;

pub(super) const PURPOSE: &str = "the sequence sampler's queues";

pub(super) fn defaults<T: Default>(len: usize) -> Result<Vec<T>> {
    let mut items = memory::with_capacity(len, PURPOSE)?;
    items.resize_with(len, T::default);
    Ok(items)
}

pub(super) fn no_memory(_: TryReserveError) -> Error {
    error!(OutOfMemory, "cannot allocate memory for {PURPOSE}")
}
