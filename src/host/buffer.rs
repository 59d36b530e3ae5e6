//! Recycled private memory for outputs. Faulting in fresh pages costs more than the gather that
//! fills them.
//!
//! A dropped [`Buffer`] leaves its mapping in a pool. A new one takes the tightest fit from there
//! that is at most twice its size, and the oldest mappings go when the pool is over its cap.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::environment::setting;
use super::fork::ProcessLocal;
use super::limits;
use super::mapping::{Advice, Mapping};
use crate::error::{Error, Result};

const MAX_IDLE_BUFFERS: usize = 64;

#[derive(Default)]
struct BufferPool {
    /// Oldest first.
    idle: VecDeque<Mapping>,
    cap: Option<usize>,
}

static POOL: ProcessLocal<Mutex<BufferPool>> = ProcessLocal::new();

/// The most bytes that idle buffers may hold.
fn cap() -> Result<usize> {
    let eighth = || limits::total_memory().map_or(usize::MAX, |total| total as usize / 8);
    Ok(setting("ROWFEED_POOL_BYTES")?.unwrap_or_else(|| eighth().min(2 << 30)))
}

/// Memory with unspecified contents that goes back to the pool when dropped.
pub(crate) struct Buffer(Option<Mapping>);

impl Buffer {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let mut pool = POOL.lock();
        if pool.cap.is_none() {
            pool.cap = Some(cap()?);
        }
        // Of the tightest fits, the latest is the likeliest to be in cache.
        let fits = bytes..=bytes.saturating_mul(2).max(64 << 10);
        let idle =
            pool.idle.iter().enumerate().rev().filter(|(_, idle)| fits.contains(&idle.len()));
        let best = idle.min_by_key(|(_, idle)| idle.len()).map(|(position, _)| position);
        let reused = best.and_then(|position| pool.idle.remove(position));
        drop(pool);
        if let Some(mapping) =
            reused.filter(|idle| idle.advise(0..idle.len(), Advice::ShowToChildren))
        {
            return Ok(Self(Some(mapping)));
        }
        let mapping = fresh(bytes).or_else(|_| {
            POOL.lock().idle.clear();
            fresh(bytes)
        })?;
        Ok(Self(Some(mapping)))
    }

    pub(crate) fn data(&self) -> *mut u8 {
        self.0.as_ref().expect("a buffer has its mapping until it is dropped").start()
    }
}

fn fresh(bytes: usize) -> Result<Mapping> {
    limits::ensure_memory(bytes, "an output")?;
    // Batches vary a little in size, and pages that are never touched cost nothing.
    let step = 1 << bytes.max(8).ilog2() >> 3;
    Mapping::new(bytes.checked_next_multiple_of(step).unwrap_or(bytes), None)
        .map_err(|cause| Error::io(format_args!("cannot map {bytes} bytes for an output"), cause))
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        let cap = pool.cap.unwrap_or(0);
        let Some(mapping) = self.0.take().filter(|mapping| mapping.len() <= cap) else { return };
        // A child could never use an idle buffer, but would keep its pages once we rewrote them.
        mapping.advise(0..mapping.len(), Advice::HideFromChildren);
        pool.idle.push_back(mapping);
        while pool.idle.len() > MAX_IDLE_BUFFERS
            || pool.idle.iter().map(Mapping::len).sum::<usize>() > cap
        {
            pool.idle.pop_front();
        }
    }
}
