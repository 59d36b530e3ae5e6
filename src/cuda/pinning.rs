//! Pinning memory that is already mapped, so that kernels read it in place.
//!
//! It goes chunk by chunk, since drivers refuse very large single calls, and chunks are counted,
//! since none can be pinned twice.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
};
use once_cell::race::OnceBox;
use parking_lot::Mutex;

use super::context::{ContextGuard, PrimaryContext};
use super::driver::cuda;
use super::gpu::Context;
use crate::error::{Result, ensure};
use crate::host::{self, limits};

const DEFAULT_CHUNK: usize = 1 << 30;
const PAGE: usize = 4096;

/// How many [`PinnedChunks`] have the chunk at each address. Lock it only with a context current.
static REFERENCE_COUNTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The size of a chunk. It is read once, so that all users of a mapping agree on the edges.
fn chunk_size() -> Result<usize> {
    static SIZE: OnceBox<usize> = OnceBox::new();
    let read = || {
        let size = host::setting("ROWFEED_PIN_CHUNK_BYTES")?.unwrap_or(DEFAULT_CHUNK);
        ensure!(
            size > 0 && size.is_multiple_of(PAGE),
            InvalidArgument,
            "ROWFEED_PIN_CHUNK_BYTES is {size}, but must be a positive multiple of {PAGE}"
        );
        Ok(Box::new(size))
    };
    SIZE.get_or_try_init(read).copied()
}

/// Pinned chunks of one mapping. Wait for the kernels that read them before dropping this.
pub(crate) struct PinnedChunks {
    primary: &'static PrimaryContext,
    /// Host addresses, ascending and adjacent, each with its address on this GPU.
    chunks: Vec<(Range<usize>, u64)>,
    mapping: Arc<dyn Send + Sync>,
}

impl PinnedChunks {
    /// Pins the chunks of `whole`, which `owner` keeps mapped, that cover the `wanted` offsets.
    /// Gives `None`, with nothing left pinned, if the driver or the machine refuses.
    pub(crate) fn new(
        context: &Context,
        owner: Arc<dyn Send + Sync>,
        whole: &[u8],
        wanted: Range<usize>,
        writable: bool,
    ) -> Result<Option<Self>> {
        let size = chunk_size()?;
        // Pinning a file reads all of it, for good. Writable memory is resident already.
        if !writable && limits::ensure_memory(wanted.len(), "pinning").is_err() {
            return Ok(None);
        }
        // Every GPU's kernels can reach it.
        let mut flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        if !writable {
            flags |= CU_MEMHOSTREGISTER_READ_ONLY;
        }
        let mut pins = Self { primary: context.primary, chunks: Vec::new(), mapping: owner };
        for offset in (wanted.start / size * size..wanted.end).step_by(size) {
            let start = whole[offset..].as_ptr();
            // A mapping covers whole pages.
            let len = size.min(whole.len() - offset).next_multiple_of(PAGE);
            let chunk = start as usize..start as usize + len;
            if !register(context, &chunk, flags) {
                return Ok(None);
            }
            // It is listed first, so that a failure below unregisters it.
            pins.chunks.push((chunk, 0));
            let last = pins.chunks.len() - 1;
            pins.chunks[last].1 = device_address(context, start)?;
        }
        Ok(Some(pins))
    }

    /// A pinned byte's address on the GPU, and how many bytes follow it there, itself included.
    pub(crate) fn locate(&self, byte: *const u8) -> (u64, usize) {
        let byte = byte as usize;
        let (range, address) =
            &self.chunks[self.chunks.partition_point(|chunk| chunk.0.end <= byte)];
        (address + (byte - range.start) as u64, range.end - byte)
    }
}

impl Drop for PinnedChunks {
    fn drop(&mut self) {
        let Ok(context) = self.primary.push() else {
            // Memory that is still registered must never be mapped again as something else.
            return std::mem::forget(self.mapping.clone());
        };
        for (chunk, _) in &self.chunks {
            unregister(&context, chunk);
        }
    }
}

/// Counts one more user of a chunk, and pins it for the first. False if the driver refuses.
fn register(context: &ContextGuard, chunk: &Range<usize>, flags: u32) -> bool {
    let mut counts = REFERENCE_COUNTS.lock();
    if !counts.contains_key(&chunk.start) {
        let start = chunk.start as *mut c_void;
        // SAFETY: the range stays mapped until its last user has unregistered it.
        let registered =
            unsafe { cuda!(context.driver, cuMemHostRegister_v2(start, chunk.len(), flags)) };
        if registered.is_err() {
            return false;
        }
    }
    *counts.entry(chunk.start).or_default() += 1;
    true
}

/// Undoes one [`register`].
fn unregister(context: &ContextGuard, chunk: &Range<usize>) {
    let mut counts = REFERENCE_COUNTS.lock();
    let count = counts.remove(&chunk.start).unwrap_or(1);
    if count > 1 {
        counts.insert(chunk.start, count - 1);
    } else {
        // SAFETY: we registered it, and it is still mapped.
        unsafe { (context.driver.cuMemHostUnregister)(chunk.start as *mut c_void) };
    }
}

fn device_address(context: &ContextGuard, byte: *const u8) -> Result<u64> {
    let byte = byte.cast_mut().cast();
    let mut address = 0;
    // SAFETY: the output is a live local, and the byte is only looked up.
    unsafe { cuda!(context.driver, cuMemHostGetDevicePointer_v2(&mut address, byte, 0))? };
    Ok(address)
}

/// Where this GPU sees the start of `span`, if the caller has pinned all of it in one piece.
pub(crate) fn pinned_by_caller(
    context: &ContextGuard,
    span: Range<*const u8>,
) -> Result<Option<u64>> {
    let range_start = |byte: *const u8| {
        context.pointer_attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, byte as u64)
    };
    let first = range_start(span.start)?;
    if first.is_none() || first != range_start(span.end.wrapping_sub(1))? {
        return Ok(None);
    }
    Ok(device_address(context, span.start).ok())
}
