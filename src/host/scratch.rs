//! Bytes that a call fills and then reads, such as a message. A few come from the heap, and many
//! from the pool of recycled buffers.

use std::ops::{Deref, DerefMut};
use std::slice;

use super::buffer::Buffer;
use super::memory;
use crate::error::Result;

/// From this size on, the allocator may map fresh pages each time, and the pool is faster.
const POOLED_BYTES: usize = 128 << 10;

/// Memory with unspecified contents, aligned for any element type.
pub(crate) struct Scratch {
    memory: ScratchMemory,
    len: usize,
}

enum ScratchMemory {
    Heap(Vec<u128>),
    Pooled(Buffer),
}

impl Scratch {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let memory = match len {
            ..POOLED_BYTES => ScratchMemory::Heap(memory::zeroed(len.div_ceil(16), "a message")?),
            _ => ScratchMemory::Pooled(Buffer::new(len)?),
        };
        Ok(Self { memory, len })
    }

    /// Zeros that cost address space only, for as long as they are not written.
    pub(crate) fn untouched(len: usize) -> Option<Self> {
        let zeros = bytemuck::try_zeroed_vec(len.div_ceil(16)).ok()?;
        Some(Self { memory: ScratchMemory::Heap(zeros), len })
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            ScratchMemory::Heap(words) => &bytemuck::cast_slice(words)[..self.len],
            // SAFETY: the buffer is ours alone, and mapped pages are never uninitialised.
            ScratchMemory::Pooled(buffer) => unsafe {
                slice::from_raw_parts(buffer.data(), self.len)
            },
        }
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            ScratchMemory::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            // SAFETY: as above, and `&mut self` excludes every other reference.
            ScratchMemory::Pooled(buffer) => unsafe {
                slice::from_raw_parts_mut(buffer.data(), self.len)
            },
        }
    }
}
