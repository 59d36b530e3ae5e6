//! The messages of an exchange, and the requests that this rank sends.
//!
//! A request to one rank is made of 64-bit words: a status, and then for each lookup the table's
//! position, the number of ids, and the ids. The reply is a status, and then each lookup's rows as
//! they are stored, with padding. The position has [`MAY_BE_ABSENT`] added if the reply is to say
//! which ids are held. The first byte of either status is 0 unless its sender has failed.

use std::ops::Range;

use crate::comm::{self, Communicator};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Error, Result, error};
use crate::host::scratch::Scratch;
use crate::partitioned::assemble::LookupTarget;
use crate::partitioned::catalog::Catalog;
use crate::partitioned::plan::LookupPlan;
use crate::table::GatherOptions;

/// The bytes of a reply's status. Each lookup's rows are padded to a multiple of this.
pub(super) const STATUS: usize = 16;
/// The bytes of each word of a request.
pub(super) const WORD: usize = size_of::<i64>();
pub(super) const MAY_BE_ABSENT: i64 = 1 << 32;

/// One table's share of an exchange. Its output overlaps no other array of the exchange.
pub(crate) struct ExchangeLookup<'a> {
    pub(crate) name: &'a str,
    pub(crate) ids: Input<'a>,
    pub(crate) options: GatherOptions,
    pub(crate) out: Output<'a>,
}

pub(super) struct PlannedLookup<'a> {
    pub(super) plan: LookupPlan,
    pub(super) target: LookupTarget<'a>,
    /// For each of the plan's requests, where its rows will be in [`OutgoingRequests::replies`].
    pub(super) replies: Vec<Range<usize>>,
}

/// All that a rank can do and allocate before it hears from the others.
pub(super) struct OutgoingRequests<'a> {
    pub(super) lookups: Vec<PlannedLookup<'a>>,
    /// The request to each rank, end to end, and the length of each.
    pub(super) requests: Scratch,
    pub(super) request_bytes: Vec<usize>,
    /// Room for the reply from each rank, and the length of each.
    pub(super) replies: Scratch,
    pub(super) reply_bytes: Vec<usize>,
}

impl<'a> OutgoingRequests<'a> {
    pub(super) fn new(
        catalog: &Catalog,
        ranks: usize,
        lookups: Vec<ExchangeLookup<'a>>,
        stream: Stream,
    ) -> Result<Self> {
        let mut planned = Vec::new();
        let mut request_bytes = vec![WORD; ranks];
        let mut reply_bytes = vec![STATUS; ranks];
        for ExchangeLookup { name, ids, options, out } in lookups {
            let plan = LookupPlan::new(catalog, name, ids.to_host(stream)?.array(), &options)?;
            let target = plan.target(catalog, out, stream)?;
            for request in &plan.requests {
                let rank = catalog.peers[request.peer].info.rank;
                request_bytes[rank] += (2 + request.ids.len()) * WORD;
                reply_bytes[rank] += plan.reply_bytes(catalog, request).next_multiple_of(STATUS);
            }
            planned.push(PlannedLookup { plan, target, replies: Vec::new() });
        }

        let mut requests = Scratch::new(request_bytes.iter().sum())?;
        let words: &mut [i64] = bytemuck::cast_slice_mut(&mut requests);
        // For each rank, the next word of its request and the next byte of its reply.
        let mut next_word = Vec::new();
        for request in comm::parts(&request_bytes) {
            words[request.start / WORD] = 0;
            next_word.push(request.start / WORD + 1);
        }
        let mut next_byte = Vec::from_iter(comm::parts(&reply_bytes).map(|at| at.start + STATUS));
        for PlannedLookup { plan, replies, .. } in &mut planned {
            for request in &plan.requests {
                let rank = catalog.peers[request.peer].info.rank;
                let ids = plan.ids_of(request);
                let words = &mut words[next_word[rank]..][..2 + ids.len()];
                words[0] = plan.table as i64 + if plan.format.fills() { MAY_BE_ABSENT } else { 0 };
                words[1] = ids.len() as i64;
                words[2..].copy_from_slice(ids);
                next_word[rank] += words.len();
                let end = next_byte[rank] + plan.reply_bytes(catalog, request);
                replies.push(next_byte[rank]..end);
                next_byte[rank] = end.next_multiple_of(STATUS);
            }
        }
        let replies = Scratch::new(reply_bytes.iter().sum())?;
        Ok(Self { lookups: planned, requests, request_bytes, replies, reply_bytes })
    }
}

/// Whether any of these messages, which lie end to end, says that its sender has failed.
pub(super) fn any_failed(messages: &[u8], lengths: &[usize]) -> bool {
    comm::parts(lengths).any(|message| messages[message.start] != 0)
}

/// Collective. The error of the lowest rank that has one, once all know that some rank has.
pub(super) fn share_failure<T>(comm: &dyn Communicator, mine: Result<T>) -> Error {
    let shared = comm.share(mine.map(drop));
    shared.err().unwrap_or_else(|| error!(Internal, "a rank failed, but gave no cause"))
}
