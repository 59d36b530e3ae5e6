//! The collective lookup, in at most three all-to-alls: headers with sizes, then ids, then rows.
//!
//! No rank leaves between them. One that fails says so in its next message, to every rank, and
//! then all share the error. Short requests travel with the headers, and if no rank needs the
//! network, the headers are all that is sent.
//!
//! Each rank chooses for itself whether its messages are on the host or on its GPU, since they are
//! the same bytes. `messages` lays them out. `planned` has the lookups that the host plans.
//! `requests` makes the first two all-to-alls, and `rows` serves the other ranks and makes the last.
//! `gpu` does the same on a GPU. This file runs them in order.

mod gpu;
mod messages;
mod planned;
mod requests;
mod rows;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use self::gpu::{GpuBooks, GpuMessages, GpuQueue, RoutedExchange};
pub use self::messages::ExchangeLookup;
use self::planned::PlannedExchange;
use self::requests::{ExchangeHeaders, IncomingBuffers, RESERVED_BYTES};
use super::catalog::Catalog;
use crate::comm::Communicator;
use crate::cuda::{NvtxRange, Stream};
use crate::error::{Result, error};
use crate::host::scratch::Scratch;

/// What a store keeps from one exchange to the next.
pub(super) struct Exchanger {
    comm: Arc<dyn Communicator>,
    /// Tells this store's exchanges from those of another on the same communicator.
    job: u32,
    memory: Mutex<ExchangeMemory>,
}

struct ExchangeMemory {
    /// Takes what other ranks send before this one can say that it is out of memory.
    reserved: Scratch,
    books: GpuBooks,
}

impl Exchanger {
    pub(super) fn new(comm: Arc<dyn Communicator>, job: u32) -> Result<Self> {
        let bytes = if comm.size() == 1 { 0 } else { RESERVED_BYTES };
        let reserved = Scratch::untouched(bytes)
            .ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes for exchanges"))?;
        let memory = Mutex::new(ExchangeMemory { reserved, books: GpuBooks::default() });
        Ok(Self { comm, job, memory })
    }

    /// Collective. A rank that cannot make its lookups joins with that error.
    pub(super) fn exchange(
        &self,
        catalog: &Catalog,
        lookups: Result<Vec<ExchangeLookup>>,
        raw_stream: *mut c_void,
    ) -> Result<()> {
        let _range = NvtxRange::push(c"rowfeed exchange");
        let comm = &*self.comm;
        let _turn = comm.claim()?;
        let ExchangeMemory { reserved, books } = &mut *self.lock_memory()?;
        let buffers = IncomingBuffers::new(reserved);
        if let Ok(lookups) = &lookups
            && let Some(queue) = GpuQueue::for_lookups(comm, lookups, raw_stream)
            && let Some(routed) =
                RoutedExchange::new(&queue, books, catalog, comm.size(), lookups).transpose()
        {
            return self.finish_routed(catalog, routed, buffers);
        }
        let stream = Stream::from_raw(raw_stream);
        let planned =
            lookups.and_then(|lookups| PlannedExchange::new(catalog, comm.size(), lookups, stream));
        self.finish_planned(catalog, planned, buffers, raw_stream)
    }

    /// The all-to-alls and the last gathers, for ids that are on the engine's GPU.
    fn finish_routed(
        &self,
        catalog: &Catalog,
        routed: Result<RoutedExchange>,
        mut buffers: IncomingBuffers,
    ) -> Result<()> {
        let comm = &*self.comm;
        let messages = routed.as_ref().map(|routed| &routed.messages);
        let headers = ExchangeHeaders::swap(comm, self.job, messages)?;
        let mut routed = routed?;
        if headers.needs_network() {
            let incoming = headers.make_room(comm, &mut buffers)?;
            routed.on_gpu.swap(comm, catalog, incoming, &mut routed.messages)?;
        }
        routed.assemble()
    }

    /// The same for lookups that the host has planned. Their rows may still go from GPU to GPU.
    fn finish_planned(
        &self,
        catalog: &Catalog,
        planned: Result<PlannedExchange>,
        mut buffers: IncomingBuffers,
        raw_stream: *mut c_void,
    ) -> Result<()> {
        let comm = &*self.comm;
        let stream = Stream::from_raw(raw_stream);
        let messages = planned.as_ref().map(|planned| &planned.messages);
        let headers = ExchangeHeaders::swap(comm, self.job, messages)?;
        let mut planned = planned?;
        if headers.needs_network() {
            let mut incoming = headers.make_room(comm, &mut buffers)?;
            // A rank that asks for nothing serves from its GPU if the others' ids are on theirs.
            let is_idle = planned.is_empty();
            if (!is_idle || headers.any_on_gpu())
                && comm.gpu().is_some_and(|gpu| planned.can_assemble_on(gpu))
                && let Some(queue) = GpuQueue::of_engine(comm, raw_stream)
                && let Ok(on_gpu) = GpuMessages::new(&queue, &planned.messages.sizes)
            {
                planned.messages.on_gpu = is_idle;
                on_gpu.swap(comm, catalog, incoming, &mut planned.messages)?;
                return planned.assemble_on_gpu(catalog, &queue.context, on_gpu.replies, stream);
            }
            incoming.swap_on_host(comm, &mut planned.messages)?;
            rows::swap_on_host(comm, catalog, incoming, &mut planned.messages)?;
        }
        planned.assemble(catalog, stream)
    }

    /// The caller has claimed the communicator, so only its own thread can hold this lock.
    fn lock_memory(&self) -> Result<MutexGuard<'_, ExchangeMemory>> {
        match self.memory.try_lock() {
            Ok(memory) => Ok(memory),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(error!(InvalidArgument, "a callback cannot exchange inside an exchange"))
            }
        }
    }
}
