//! A pool of working memory that queued work goes on using after the call has returned.
//!
//! A call takes a buffer, queues work on it, and drops it. That records an event, and the buffer is
//! idle once the event is reached. Allocating and freeing wait for the GPU, so idle buffers are
//! kept, up to a limit.

use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;

use super::context::ContextGuard;
use super::stream::{Event, Stream};
use crate::error::Result;
use crate::host;
use crate::host::log::fallback;

/// With this many buffers in flight, the next user waits for the oldest.
const MAX_BUFFERS: usize = 16;
const MIN_BYTES: usize = 64 << 10;
const DEFAULT_IDLE_BYTES: usize = 512 << 20;

/// The most bytes that a pool keeps while no work uses them.
pub(super) fn idle_limit() -> Result<usize> {
    Ok(host::setting("ROWFEED_SCRATCH_BYTES")?.unwrap_or(DEFAULT_IDLE_BYTES))
}

struct PoolBuffer<T> {
    memory: T,
    len: usize,
    /// Reached once the last user's work, on `stream`, is done.
    event: Event,
    stream: Stream,
}

pub(super) struct StreamOrderedPool<T> {
    /// Oldest first. None is dropped under the lock, since freeing waits for the GPU.
    buffers: Mutex<Vec<PoolBuffer<T>>>,
    idle_limit: usize,
}

impl<T> StreamOrderedPool<T> {
    pub(super) fn new(idle_limit: usize) -> Self {
        Self { buffers: Mutex::default(), idle_limit }
    }

    /// A buffer of at least `len` bytes that no queued work uses, for work on `stream`.
    pub(super) fn take_for_host<'a>(
        &'a self,
        context: &'a ContextGuard,
        len: usize,
        stream: Stream,
        allocate: impl FnOnce(usize) -> Result<T>,
    ) -> Result<PooledMemory<'a, T>> {
        let buffer = self.take(context, len, None, allocate)?;
        Ok(PooledMemory { context, pool: self, buffer: Some(buffer), stream })
    }

    /// A buffer of at least `len` bytes that earlier work on `stream` may still be using.
    pub(super) fn take_for_stream<'a>(
        &'a self,
        context: &'a ContextGuard,
        len: usize,
        stream: Stream,
        allocate: impl FnOnce(usize) -> Result<T>,
    ) -> Result<PooledMemory<'a, T>> {
        let buffer = self.take(context, len, Some(stream), allocate)?;
        // The last user's stream may have been another one with the same handle.
        let ordered = context.order_after(&buffer.event, stream);
        let memory = PooledMemory { context, pool: self, buffer: Some(buffer), stream };
        ordered.map(|()| memory)
    }

    /// Takes an idle buffer of at least `len` bytes out of the pool for good, if there is one.
    pub(super) fn remove_idle(&self, context: &ContextGuard, len: usize) -> Result<Option<T>> {
        Ok(self.take_ready(context, len, None)?.map(|buffer| buffer.memory))
    }

    /// Frees idle buffers, but for the newest that fit the limit.
    pub(super) fn trim(&self, context: &ContextGuard) {
        let mut buffers = self.buffers.lock();
        if buffers.iter().map(|buffer| buffer.len).sum::<usize>() <= self.idle_limit {
            return;
        }
        let mut room = self.idle_limit;
        let mut surplus = Vec::new();
        for i in (0..buffers.len()).rev() {
            if context.is_reached(&buffers[i].event).unwrap_or(false) {
                match room.checked_sub(buffers[i].len) {
                    Some(left) => room = left,
                    None => surplus.push(buffers.remove(i)),
                }
            }
        }
        drop(buffers);
        if !surplus.is_empty() {
            fallback!(
                "idle working memory for GPU {} is over ROWFEED_SCRATCH_BYTES, {}, so it is freed, \
                 which waits for the GPU; raise that if such large calls come often",
                context.ordinal,
                self.idle_limit
            );
        }
    }

    /// Frees every buffer that is in the pool, after a wait for its work.
    pub(super) fn release(&self, context: &ContextGuard) -> Result<()> {
        let buffers = std::mem::take(&mut *self.buffers.lock());
        let waited = buffers.iter().try_for_each(|buffer| context.wait_for(&buffer.event));
        if waited.is_err() {
            self.buffers.lock().extend(buffers);
        }
        waited
    }

    /// The oldest buffer of at least `len` bytes that is idle, or is in use only on `ordered`.
    fn take_ready(
        &self,
        context: &ContextGuard,
        len: usize,
        ordered: Option<Stream>,
    ) -> Result<Option<PoolBuffer<T>>> {
        let mut buffers = self.buffers.lock();
        for i in 0..buffers.len() {
            let buffer = &buffers[i];
            if buffer.len >= len
                && (Some(buffer.stream) == ordered || context.is_reached(&buffer.event)?)
            {
                return Ok(Some(buffers.remove(i)));
            }
        }
        Ok(None)
    }

    fn take(
        &self,
        context: &ContextGuard,
        len: usize,
        ordered: Option<Stream>,
        allocate: impl FnOnce(usize) -> Result<T>,
    ) -> Result<PoolBuffer<T>> {
        if let Some(buffer) = self.take_ready(context, len, ordered)? {
            return Ok(buffer);
        }
        let mut buffers = self.buffers.lock();
        let oldest = (buffers.len() >= MAX_BUFFERS).then(|| buffers.remove(0));
        drop(buffers);
        if let Some(oldest) = oldest {
            context.wait_for(&oldest.event)?;
            if oldest.len >= len {
                return Ok(oldest);
            }
        }
        let len = len.max(MIN_BYTES).next_power_of_two();
        let memory = allocate(len)?;
        let event = context.new_event()?;
        Ok(PoolBuffer { memory, len, event, stream: Stream::LEGACY })
    }
}

/// A pool's buffer, for work on one stream. Once dropped, it is idle when that work is done.
pub(crate) struct PooledMemory<'a, T> {
    context: &'a ContextGuard,
    pool: &'a StreamOrderedPool<T>,
    buffer: Option<PoolBuffer<T>>,
    stream: Stream,
}

impl<T> Deref for PooledMemory<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.buffer.as_ref().expect("held until the drop").memory
    }
}

impl<T> DerefMut for PooledMemory<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.buffer.as_mut().expect("held until the drop").memory
    }
}

impl<T> Drop for PooledMemory<'_, T> {
    fn drop(&mut self) {
        let buffer = self.buffer.take().expect("held until the drop");
        if self.context.record(&buffer.event, self.stream).is_ok()
            || self.context.synchronize().is_ok()
        {
            self.pool.buffers.lock().push(PoolBuffer { stream: self.stream, ..buffer });
        }
    }
}
