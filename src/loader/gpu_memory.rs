//! The GPU memory of a loader's batches, and the streams that fill it.
//!
//! Allocating and freeing can wait for the whole GPU, so the memory of a freed batch is kept for a
//! later one. The training step may still be reading it then. So freeing records an event on the
//! step's stream, and the stream that refills the memory waits for that. The host never waits.

use std::sync::{Arc, Mutex, Weak};

use crate::cuda::{DeviceMemory, Gpu, OwnStream, RecordedEvent, Stream};
use crate::error::Result;
use crate::host::fork::lock;

/// Memory of up to this size may hold any smaller batch.
const SMALL_BYTES: usize = 64 << 10;

struct IdleMemory {
    memory: DeviceMemory,
    /// Reached once the last user's work is done. Without one, the memory is never used again.
    released: Option<RecordedEvent>,
}

pub(super) struct BatchMemoryPool {
    pub(super) gpu: &'static Gpu,
    /// Batches take turns on these, so that none waits behind a later one.
    streams: Vec<OwnStream>,
    /// Oldest first.
    idle: Mutex<Vec<IdleMemory>>,
}

impl BatchMemoryPool {
    pub(super) fn new(ordinal: i32, streams: usize) -> Result<Arc<Self>> {
        let gpu = Gpu::get(ordinal)?;
        let context = gpu.enter()?;
        let streams = (0..streams).map(|_| context.new_stream()).collect::<Result<_>>()?;
        Ok(Arc::new(Self { gpu, streams, idle: Mutex::default() }))
    }

    pub(super) fn stream_of(&self, step: u64) -> Stream {
        self.streams[(step % self.streams.len() as u64) as usize].get()
    }

    /// At least that many bytes, for the later work on `stream`, which is one of the pool's. Idle
    /// memory that does not fit is freed once there is more than that many `tables` can use.
    pub(super) fn take(
        self: &Arc<Self>,
        bytes: usize,
        tables: usize,
        stream: Stream,
    ) -> Result<GpuRows> {
        // This comes before the lock, which a forked child must not take.
        let context = self.gpu.enter()?;
        let sizes = bytes..=bytes.saturating_mul(2).max(SMALL_BYTES);
        let fits = |idle: &IdleMemory| idle.released.is_some() && sizes.contains(&idle.memory.len);
        let mut idle = lock(&self.idle);
        let reused = idle.iter().position(fits).map(|position| idle.remove(position));
        let surplus = idle.len().saturating_sub(tables * (self.streams.len() + 1));
        let surplus = Vec::from_iter(idle.drain(..surplus));
        drop(idle);
        drop(surplus);
        let memory = match reused {
            Some(IdleMemory { memory, released: Some(released) }) => {
                released.order_before(stream)?;
                memory
            }
            // Batches vary a little in size.
            _ => context.allocate(bytes.saturating_add(bytes / 8), "a batch")?,
        };
        Ok(GpuRows { memory: Some(memory), pool: Arc::downgrade(self), gpu: self.gpu, stream })
    }
}

/// The memory of one batch. It goes back to the pool when it is dropped.
pub(crate) struct GpuRows {
    /// `None` only during the drop.
    memory: Option<DeviceMemory>,
    pool: Weak<BatchMemoryPool>,
    pub(crate) gpu: &'static Gpu,
    /// The stream of the latest work on the memory.
    pub(super) stream: Stream,
}

impl GpuRows {
    pub(crate) fn memory(&self) -> &DeviceMemory {
        self.memory.as_ref().expect("held until the drop")
    }
}

impl Drop for GpuRows {
    fn drop(&mut self) {
        let memory = self.memory.take().expect("held until the drop");
        let Some(pool) = self.pool.upgrade() else { return };
        // It fails in a forked child. In a capture there is no event, and a free would ruin that.
        if let Ok(released) = RecordedEvent::record(self.gpu.ordinal, self.stream) {
            lock(&pool.idle).push(IdleMemory { memory, released });
        }
    }
}
