//! The simulated driver, tested through its exports.

mod costs;
mod faults;
mod kernels;
mod memory;
mod processes;
mod streams;
mod support;
