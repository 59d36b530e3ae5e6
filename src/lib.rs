//! The data plane of a training job, behind a C ABI.
//!
//! [`capi`] is the whole public interface; `include/rowfeed.h` is generated from it. The layers
//! of the other modules are in `docs/internals/architecture.md`.

#[allow(unsafe_code)]
pub mod capi;

#[cfg(test)]
#[cfg_attr(fuzzing, allow(unsafe_code))]
mod fuzz;

mod loader;

mod cluster;
mod diagnosis;
mod index;
mod partitioned;
mod sampler;

#[allow(unsafe_code)]
mod distance;

mod fetch;
mod formats;
mod table;

#[allow(unsafe_code)]
mod comm;

#[allow(unsafe_code)]
mod cuda;

#[allow(unsafe_code)]
mod simd;

#[allow(unsafe_code)]
mod host;

#[allow(unsafe_code)]
mod array;

mod dtype;

mod error;

mod random;
