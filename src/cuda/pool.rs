//! Working memory that queued work goes on using after the call has returned.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use super::gpu::Context;
use super::memory::{DeviceMemory, PinnedMemory};
use super::stream::{Event, Stream};
use crate::error::Result;
use crate::host;
use crate::host::fork::lock;
use crate::host::log::fallback;

/// With this many pieces in flight, the next user waits for the oldest.
const MAX_PIECES: usize = 16;
const MIN_BYTES: usize = 64 << 10;
const DEFAULT_IDLE_BYTES: usize = 512 << 20;

/// The most bytes that a pool keeps while no work uses them.
pub(super) fn idle_limit() -> Result<usize> {
    Ok(host::setting("ROWFEED_SCRATCH_BYTES")?.unwrap_or(DEFAULT_IDLE_BYTES))
}

struct Piece<T> {
    memory: T,
    len: usize,
    /// Reached once the last user's work, on `stream`, is done.
    event: Event,
    stream: Stream,
}

pub(super) struct Pool<T> {
    /// Oldest first. None is dropped under the lock, since that ends in [`Self::trim`].
    pieces: Mutex<Vec<Piece<T>>>,
    idle_limit: usize,
}

impl<T> Pool<T> {
    pub(super) fn new(idle_limit: usize) -> Self {
        Self { pieces: Mutex::default(), idle_limit }
    }

    /// Frees idle pieces, but for the newest that fit the limit.
    fn trim(&self, context: &Context) {
        let mut pieces = lock(&self.pieces);
        if pieces.iter().map(|piece| piece.len).sum::<usize>() <= self.idle_limit {
            return;
        }
        let mut room = self.idle_limit;
        let mut surplus = Vec::new();
        for i in (0..pieces.len()).rev() {
            if context.is_reached(&pieces[i].event).unwrap_or(false) {
                match room.checked_sub(pieces[i].len) {
                    Some(left) => room = left,
                    None => surplus.push(pieces.remove(i)),
                }
            }
        }
        drop(pieces);
        if !surplus.is_empty() {
            fallback!(
                "idle working memory for GPU {} is over ROWFEED_SCRATCH_BYTES, {}, so it is freed, \
                 which waits for the GPU; raise that if such large calls come often",
                context.ordinal,
                self.idle_limit
            );
        }
    }

    fn release(&self, context: &Context) -> Result<()> {
        let pieces = std::mem::take(&mut *lock(&self.pieces));
        let waited = pieces.iter().try_for_each(|piece| context.wait_for(&piece.event));
        if waited.is_err() {
            lock(&self.pieces).extend(pieces);
        }
        waited
    }

    /// The oldest piece of at least `len` bytes that is idle, or is in use only on `ordered`.
    fn take_ready(
        &self,
        context: &Context,
        len: usize,
        ordered: Option<Stream>,
    ) -> Result<Option<Piece<T>>> {
        let mut pieces = lock(&self.pieces);
        for i in 0..pieces.len() {
            let piece = &pieces[i];
            if piece.len >= len
                && (Some(piece.stream) == ordered || context.is_reached(&piece.event)?)
            {
                return Ok(Some(pieces.remove(i)));
            }
        }
        Ok(None)
    }

    fn take(
        &self,
        context: &Context,
        len: usize,
        ordered: Option<Stream>,
        allocate: impl FnOnce(usize) -> Result<T>,
    ) -> Result<Piece<T>> {
        if let Some(piece) = self.take_ready(context, len, ordered)? {
            return Ok(piece);
        }
        let mut pieces = lock(&self.pieces);
        let oldest = (pieces.len() >= MAX_PIECES).then(|| pieces.remove(0));
        drop(pieces);
        if let Some(piece) = oldest {
            context.wait_for(&piece.event)?;
            if piece.len >= len {
                return Ok(piece);
            }
        }
        let len = len.max(MIN_BYTES).next_power_of_two();
        Ok(Piece {
            memory: allocate(len)?,
            len,
            event: context.new_event()?,
            stream: Stream::LEGACY,
        })
    }
}

/// A piece for work on one stream. Once dropped, it is free again when that work is done.
pub(crate) struct Loan<'a, T> {
    context: &'a Context,
    pool: &'a Pool<T>,
    piece: Option<Piece<T>>,
    stream: Stream,
}

impl<T> Deref for Loan<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.piece.as_ref().expect("held until the drop").memory
    }
}

impl<T> DerefMut for Loan<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.piece.as_mut().expect("held until the drop").memory
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        let piece = self.piece.take().expect("held until the drop");
        if self.context.record(&piece.event, self.stream).is_ok()
            || self.context.synchronize().is_ok()
        {
            lock(&self.pool.pieces).push(Piece { stream: self.stream, ..piece });
        }
    }
}

impl Context {
    /// At least `len` bytes of pinned memory that the host may fill now. Not for a capture.
    pub(crate) fn staging(&self, len: usize, stream: Stream) -> Result<Loan<'_, PinnedMemory>> {
        let piece =
            self.staging.take(self, len, None, |len| self.allocate_pinned(len, "staging"))?;
        Ok(Loan { context: self, pool: &self.staging, piece: Some(piece), stream })
    }

    /// At least `len` bytes of device memory for the stream's next work. Not for a capture.
    pub(crate) fn scratch(&self, len: usize, stream: Stream) -> Result<Loan<'_, DeviceMemory>> {
        let piece =
            self.scratch.take(self, len, Some(stream), |len| self.allocate(len, "scratch"))?;
        // The last user's stream may have been another one with the same handle.
        let ordered = self.order_after(&piece.event, stream);
        let loan = Loan { context: self, pool: &self.scratch, piece: Some(piece), stream };
        ordered.map(|()| loan)
    }

    /// Frees the idle scratch and staging memory that is over the limit.
    pub(super) fn trim_scratch(&self) {
        self.scratch.trim(self);
        self.staging.trim(self);
    }

    /// Frees all the scratch and staging memory that is not on loan, after a wait for its work.
    pub(crate) fn release_scratch(&self) -> Result<()> {
        self.scratch.release(self)?;
        self.staging.release(self)
    }

    /// Idle scratch memory for a graph to keep, if there is any: nothing is allocated.
    pub(crate) fn spare_scratch(&self, len: usize) -> Result<Option<DeviceMemory>> {
        Ok(self.scratch.take_ready(self, len, None)?.map(|piece| piece.memory))
    }
}
