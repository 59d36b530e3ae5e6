//! The first two all-to-alls of an exchange, which carry the headers and the ids.
//!
//! A rank that is short of memory must still send and receive what the others expect. So it learns
//! how much they ask of it, allocates, and says how that went, before anything large moves. What
//! moves before then fits in the reserved buffer, which it has had since it connected.

use super::messages::{OutgoingRequests, STATUS, WORD, any_failed, share_failure};
use crate::comm::{self, Communicator, MIN_PAYLOAD_BYTES, OpeningMessages};
use crate::error::{Result, error};
use crate::host::scratch::Scratch;

/// Address space, of which only what exchanges use becomes memory.
pub(super) const RESERVED_BYTES: usize = 8 << 20;

/// The start of the first message, from each rank to each. The request follows inline if it fits.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct ExchangeHeader {
    job: u64,
    /// The bytes of the sender's longest request to any rank, as far as they fit.
    longest_request: u32,
    /// The same for the replies that it expects.
    longest_reply: u32,
    request_bytes: u64,
    reply_bytes: u64,
}

const HEADER_BYTES: usize = size_of::<ExchangeHeader>();
const _: () = assert!(HEADER_BYTES == MIN_PAYLOAD_BYTES);

/// What the other ranks ask of this one, and room for the answers.
pub(super) struct IncomingRequests<'a> {
    pub(super) requests: &'a [u8],
    pub(super) request_bytes: Vec<usize>,
    pub(super) replies: &'a mut [u8],
    pub(super) reply_bytes: Vec<usize>,
    /// A failure that the other ranks have yet to hear of.
    pub(super) outcome: Result<()>,
}

/// The memory behind [`IncomingRequests`]: the reserved buffer, and more where that is too small.
pub(super) struct IncomingBuffers<'a> {
    reserved: &'a mut [u8],
    requests: Option<Scratch>,
    replies: Option<Scratch>,
}

impl<'a> IncomingBuffers<'a> {
    pub(super) fn new(reserved: &'a mut [u8]) -> Self {
        Self { reserved, requests: None, replies: None }
    }
}

/// What the first all-to-all brings from each rank.
pub(super) struct ExchangeHeaders {
    headers: Vec<ExchangeHeader>,
    openings: OpeningMessages,
}

fn longest(lengths: &[usize]) -> u32 {
    let longest = lengths.iter().copied().max().unwrap_or(0);
    longest.try_into().unwrap_or(u32::MAX)
}

impl ExchangeHeaders {
    /// Tells each rank what this one will ask of it, or that it has failed, and hears the same.
    pub(super) fn swap<'a>(
        comm: &dyn Communicator,
        job: u64,
        outgoing: Result<OutgoingRequests<'a>>,
    ) -> Result<(OutgoingRequests<'a>, Self)> {
        let mut header = ExchangeHeader { job, ..bytemuck::Zeroable::zeroed() };
        if let Ok(outgoing) = &outgoing {
            header.longest_request = longest(&outgoing.request_bytes);
            header.longest_reply = longest(&outgoing.reply_bytes);
        }
        let mut at = 0;
        let write = |outgoing: &OutgoingRequests, rank: usize, payload: &mut [u8]| {
            let request = &outgoing.requests[at..][..outgoing.request_bytes[rank]];
            at += request.len();
            header.request_bytes = request.len() as u64;
            header.reply_bytes = outgoing.reply_bytes[rank] as u64;
            payload[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&header));
            if let Some(inline) = payload[HEADER_BYTES..].get_mut(..request.len()) {
                inline.copy_from_slice(request);
            }
        };
        let (outgoing, openings) = comm.begin_with_payloads("exchange", outgoing, write)?;
        let read = |payload: &[u8]| bytemuck::pod_read_unaligned(&payload[..HEADER_BYTES]);
        let headers: Vec<ExchangeHeader> = openings.iter().map(read).collect();
        match headers.iter().position(|theirs| theirs.job != headers[0].job) {
            None => Ok((outgoing, Self { headers, openings })),
            Some(rank) => Err(error!(
                InvalidArgument,
                "ranks 0 and {rank} are exchanging on different partitioned stores; all ranks must \
                 make their collective calls in the same order"
            )),
        }
    }

    /// Whether any rank asks another for a row.
    pub(super) fn needs_network(&self) -> bool {
        self.headers.iter().any(|header| header.longest_request as usize > WORD)
    }

    /// From each rank, the bytes behind its header, which start with its request if that fits.
    fn inline_requests(&self) -> impl Iterator<Item = &[u8]> {
        self.openings.iter().map(|payload| &payload[HEADER_BYTES..])
    }

    /// Gets the other ranks' requests, with a second all-to-all unless the exchange is small.
    pub(super) fn swap_ids<'a>(
        &self,
        comm: &dyn Communicator,
        outgoing: &mut OutgoingRequests,
        buffers: &'a mut IncomingBuffers,
    ) -> Result<IncomingRequests<'a>> {
        let headers = || self.headers.iter();
        let request_bytes = Vec::from_iter(headers().map(|header| header.request_bytes as usize));
        let reply_bytes = Vec::from_iter(headers().map(|header| header.reply_bytes as usize));
        let request_total: usize = request_bytes.iter().sum();
        let reply_total: usize = reply_bytes.iter().sum();
        // No rank's totals pass these. All ranks find the same, and so take the same way.
        let request_bound: usize = headers().map(|header| header.longest_request as usize).sum();
        let reply_bound: usize = headers().map(|header| header.longest_reply as usize).sum();
        let all_inline = headers()
            .zip(self.inline_requests())
            .all(|(header, inline)| header.longest_request as usize <= inline.len());

        let requests;
        let replies;
        if all_inline && request_bound + STATUS + reply_bound <= RESERVED_BYTES {
            let rest;
            (requests, rest) =
                buffers.reserved.split_at_mut(request_total.next_multiple_of(STATUS));
            for (inline, range) in self.inline_requests().zip(comm::parts(&request_bytes)) {
                requests[range.clone()].copy_from_slice(&inline[..range.len()]);
            }
            replies = &mut rest[..reply_total];
        } else {
            requests = match request_bound <= RESERVED_BYTES {
                true => &mut buffers.reserved[..request_total],
                false => buffers.requests.insert(comm.agree(Scratch::new(request_total))?),
            };
            let allocated = Scratch::new(reply_total)
                .map_err(|error| error.about("the rows that the other ranks ask for"));
            for request in comm::parts(&outgoing.request_bytes) {
                outgoing.requests[request.start] = allocated.is_err().into();
            }
            comm.all_to_all(&outgoing.requests, &outgoing.request_bytes, requests, &request_bytes)?;
            if any_failed(requests, &request_bytes) {
                return Err(share_failure(comm, allocated));
            }
            replies = buffers.replies.insert(allocated?);
        }
        Ok(IncomingRequests { requests, request_bytes, replies, reply_bytes, outcome: Ok(()) })
    }
}
