//! A growing vector of int64 in recycled memory. Faulting in fresh pages for each sample would cost
//! more than drawing it.

use std::ops::{Deref, DerefMut};

use crate::error::Result;
use crate::host::scratch::Scratch;

pub(super) struct PooledVec {
    memory: Scratch,
    len: usize,
}

impl PooledVec {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { memory: Scratch::new(0)?, len: 0 })
    }

    /// Makes sure of room for `len` values in all.
    pub(super) fn reserve(&mut self, len: usize) -> Result<()> {
        let bytes = len * size_of::<i64>();
        if bytes > self.memory.len() {
            let mut larger = Scratch::new(bytes.max(2 * self.memory.len()))?;
            let used = self.len * size_of::<i64>();
            larger[..used].copy_from_slice(&self.memory[..used]);
            self.memory = larger;
        }
        Ok(())
    }

    /// Adds that many unspecified values, and gives them to be filled.
    pub(super) fn grow(&mut self, more: usize) -> Result<&mut [i64]> {
        let start = self.len;
        self.reserve(start + more)?;
        self.len += more;
        Ok(&mut self[start..])
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for PooledVec {
    type Target = [i64];

    fn deref(&self) -> &[i64] {
        &bytemuck::cast_slice(&self.memory)[..self.len]
    }
}

impl DerefMut for PooledVec {
    fn deref_mut(&mut self) -> &mut [i64] {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[..self.len]
    }
}
