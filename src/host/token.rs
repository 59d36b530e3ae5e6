//! Random tokens from the kernel, for secrets and for the names of things that processes share.
//!
//! Unlike the library's other random choices, these depend on no seed.

use std::io;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

/// A number that nobody can guess, and that no other process draws.
pub(crate) fn random_token() -> io::Result<u128> {
    let mut token = [0; size_of::<u128>()];
    // Requests this small are never cut short.
    retry_on_intr(|| getrandom(&mut token, GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(token))
}
