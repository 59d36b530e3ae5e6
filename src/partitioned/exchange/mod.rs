//! The collective lookup, in at most three all-to-alls: headers with sizes, then ids, then rows.
//!
//! No rank leaves between them. One that fails says so in its next message, to every rank, and
//! then all share the error. Short requests travel with the headers, and if no rank needs the
//! network, the headers are all that is sent.
//!
//! `messages` lays out the requests and replies. `requests` makes the first two all-to-alls, and
//! `rows` serves the other ranks and makes the last. This file runs them in order.

mod messages;
mod requests;
mod rows;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

pub(crate) use self::messages::ExchangeLookup;
use self::messages::OutgoingRequests;
use self::requests::{ExchangeHeaders, IncomingBuffers, RESERVED_BYTES};
use super::catalog::Catalog;
use crate::comm::Communicator;
use crate::cuda::Stream;
use crate::error::{Result, error};
use crate::host::scratch::Scratch;

/// What a store keeps from one exchange to the next.
pub(super) struct Exchanger {
    comm: Arc<dyn Communicator>,
    /// Tells this store's exchanges from those of another on the same communicator.
    job: u64,
    /// Takes what other ranks send before this one can say that it is out of memory.
    reserved: Mutex<Scratch>,
}

impl Exchanger {
    pub(super) fn new(comm: Arc<dyn Communicator>, job: u64) -> Result<Self> {
        let bytes = if comm.size() == 1 { 0 } else { RESERVED_BYTES };
        let reserved = Scratch::untouched(bytes)
            .ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes for exchanges"))?;
        Ok(Self { comm, job, reserved: Mutex::new(reserved) })
    }

    /// Collective. A rank that cannot make its lookups joins with that error.
    pub(super) fn exchange(
        &self,
        catalog: &Catalog,
        lookups: Result<Vec<ExchangeLookup>>,
        raw_stream: *mut c_void,
    ) -> Result<()> {
        let comm = &*self.comm;
        let _turn = comm.claim()?;
        let mut reserved = self.lock_reserved()?;
        let stream = Stream::from_raw(raw_stream);
        let outgoing = lookups
            .and_then(|lookups| OutgoingRequests::new(catalog, comm.size(), lookups, stream));
        let (mut outgoing, headers) = ExchangeHeaders::swap(comm, self.job, outgoing)?;
        if headers.needs_network() {
            let mut buffers = IncomingBuffers::new(&mut reserved);
            let mut incoming = headers.swap_ids(comm, &mut outgoing, &mut buffers)?;
            if rows::finish_on_gpu(comm, catalog, &mut incoming, &outgoing, raw_stream)? {
                return Ok(());
            }
            rows::swap_on_host(comm, catalog, incoming, &mut outgoing)?;
        }
        for lookup in outgoing.lookups {
            let replies = lookup.replies.into_iter().map(|rows| &outgoing.replies[rows]);
            lookup.plan.assemble(catalog, &Vec::from_iter(replies), lookup.target, stream)?;
        }
        Ok(())
    }

    /// The caller has claimed the communicator, so only its own thread can hold this lock.
    fn lock_reserved(&self) -> Result<MutexGuard<'_, Scratch>> {
        match self.reserved.try_lock() {
            Ok(reserved) => Ok(reserved),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(error!(InvalidArgument, "a callback cannot exchange inside an exchange"))
            }
        }
    }
}
