//! The collective lookup, in at most three all-to-alls: sizes, ids and rows.
//!
//! No rank leaves between them. One that fails says so in its next message, to every rank, and
//! then all share the error. Short requests travel with the sizes, and if no rank needs the
//! network, the sizes are all that is sent.

mod requests;
mod rows;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex, TryLockError};

use self::requests::{Buffers, Heard, STANDING_BYTES};
use super::assemble::Target;
use super::plan::Plan;
use super::{Partitioned, starts};
use crate::comm::Communicator;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Error, Result, error};
use crate::host::scratch::Scratch;

/// A reply opens with this many bytes, the first of which is 0 unless the rank failed. Each
/// table's rows follow, padded to a multiple of it.
const STATUS: usize = 16;
/// A request opens with one word, which says the same.
const WORD: usize = size_of::<i64>();

/// One table's share of an exchange. Its output overlaps no other array of the exchange.
pub(crate) struct Lookup<'a> {
    pub(crate) name: &'a str,
    pub(crate) ids: Input<'a>,
    pub(crate) out: Output<'a>,
}

/// The ranks that connected.
pub(super) struct Group {
    comm: Arc<dyn Communicator>,
    /// Tells this store's exchanges from those of another on the same communicator.
    job: u64,
    standing: Mutex<Scratch>,
}

impl Group {
    pub(super) fn new(comm: Arc<dyn Communicator>, job: u64) -> Result<Self> {
        let bytes = if comm.size() == 1 { 0 } else { STANDING_BYTES };
        let standing = Scratch::untouched(bytes)
            .ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes for exchanges"))?;
        Ok(Self { comm, job, standing: standing.into() })
    }

    /// The error of the lowest rank that has one, once all know that some rank has.
    fn failure<T>(&self, mine: Result<T>) -> Error {
        let shared = self.comm.share(mine.map(drop));
        shared.err().unwrap_or_else(|| error!(Internal, "a rank failed, but gave no cause"))
    }
}

/// All that a rank can do and allocate before it hears from the others.
struct Outgoing<'a> {
    lookups: Vec<(Plan, Target<'a>)>,
    /// To each rank in turn: a status, then for each lookup the table, the number of ids, and the ids.
    requests: Scratch,
    request_bytes: Vec<usize>,
    replies: Scratch,
    reply_bytes: Vec<usize>,
    /// For each request of each lookup, where in `replies` its rows will be.
    places: Vec<Vec<Range<usize>>>,
}

impl Partitioned {
    /// Collective. A rank whose arguments could not be read joins with that error.
    pub(crate) fn exchange(
        &self,
        lookups: Result<Vec<Lookup>>,
        raw_stream: *mut c_void,
    ) -> Result<()> {
        let group = self.group.as_ref().ok_or_else(|| {
            error!(InvalidArgument, "a store made from a handle cannot exchange; use fetch here")
        })?;
        let _turn = group.comm.claim()?;
        let mut standing = match group.standing.try_lock() {
            Ok(standing) => standing,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(error!(
                    InvalidArgument,
                    "a callback cannot exchange inside an exchange"
                ));
            }
        };
        let stream = Stream::from_raw(raw_stream);
        let outgoing = lookups.and_then(|lookups| self.prepare(group.comm.size(), lookups, stream));
        let (mut outgoing, heard) = Heard::swap(group, outgoing)?;
        if heard.needs_network() {
            let mut buffers = Buffers::new(&mut standing);
            let mut incoming = heard.swap_ids(group, &mut outgoing, &mut buffers)?;
            if let Some(outcome) = self.finish_on_gpu(group, &mut incoming, &outgoing, raw_stream) {
                return outcome;
            }
            self.swap_on_host(group, incoming, &mut outgoing)?;
        }
        for ((plan, mut target), places) in outgoing.lookups.into_iter().zip(outgoing.places) {
            let replies = Vec::from_iter(places.into_iter().map(|rows| &outgoing.replies[rows]));
            plan.assemble(self, &replies, &mut target, stream)?;
        }
        Ok(())
    }

    fn prepare<'a>(
        &self,
        ranks: usize,
        lookups: Vec<Lookup<'a>>,
        stream: Stream,
    ) -> Result<Outgoing<'a>> {
        self.ensure_open()?;
        let plan = |Lookup { name, ids, out }| {
            let plan = self.plan(self.position(name)?, ids.to_host(stream)?.array())?;
            let target = plan.target(self, out, stream)?;
            Ok((plan, target))
        };
        let planned: Vec<(Plan, Target)> = lookups.into_iter().map(plan).collect::<Result<_>>()?;

        let mut request_bytes = vec![WORD; ranks];
        let mut reply_bytes = vec![STATUS; ranks];
        for (plan, _) in &planned {
            for request in &plan.requests {
                let (rank, ids) = (self.peers[request.peer].member.rank, request.ids.len());
                request_bytes[rank] += (2 + ids) * WORD;
                reply_bytes[rank] += self.padded_bytes(plan.table, ids);
            }
        }
        let mut requests = Scratch::new(request_bytes.iter().sum())?;
        let words: &mut [i64] = bytemuck::cast_slice_mut(&mut requests);
        let (mut request_at, mut reply_at) =
            (starts(request_bytes.iter().copied()), starts(reply_bytes.iter().copied()));
        for at in &mut request_at {
            words[*at / WORD] = 0;
            *at += WORD;
        }
        let mut places = Vec::new();
        for (plan, _) in &planned {
            places.push(Vec::from_iter(plan.requests.iter().map(|request| {
                let rank = self.peers[request.peer].member.rank;
                let ids = &plan.wanted[request.ids.clone()];
                let words = &mut words[request_at[rank] / WORD..][..2 + ids.len()];
                words[..2].copy_from_slice(&[plan.table as i64, ids.len() as i64]);
                words[2..].copy_from_slice(ids);
                request_at[rank] += words.len() * WORD;
                let start = reply_at[rank] + STATUS;
                reply_at[rank] += self.padded_bytes(plan.table, ids.len());
                start..start + ids.len() * self.tables[plan.table].row_bytes()
            })));
        }
        let replies = Scratch::new(reply_bytes.iter().sum())?;
        Ok(Outgoing { lookups: planned, requests, request_bytes, replies, reply_bytes, places })
    }

    fn padded_bytes(&self, table: usize, rows: usize) -> usize {
        (rows * self.tables[table].row_bytes()).next_multiple_of(STATUS)
    }
}
