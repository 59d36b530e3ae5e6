//! The first two all-to-alls of an exchange, which carry the headers and the ids.
//!
//! A rank that is short of memory must still send and receive what the others expect. So it learns
//! how much they ask of it, allocates, and says how that went, before anything large moves. What
//! moves before then fits in the reserved buffer, which it has had since it connected.

use super::messages::{MessageSizes, OutgoingMessages, STATUS, WORD, any_failed, share_failure};
use crate::comm::{self, Communicator, MIN_PAYLOAD_BYTES, OpeningMessages};
use crate::error::{Error, Result, error};
use crate::host::scratch::Scratch;

/// Address space, of which only what exchanges use becomes memory.
pub(super) const RESERVED_BYTES: usize = 8 << 20;
/// Added to a header's `descriptors` if its sender's requests are on a GPU, and so never inline.
const ON_GPU: u32 = 1 << 31;

/// The start of the first message, from each rank to each. The request follows inline if it fits.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct ExchangeHeader {
    job: u32,
    /// Of the request to the receiver, as are the last two fields.
    descriptors: u32,
    /// The bytes of the sender's longest request to any rank, as far as they fit.
    longest_request: u32,
    /// The same for the replies that it expects.
    longest_reply: u32,
    request_bytes: u64,
    reply_bytes: u64,
}

const HEADER_BYTES: usize = size_of::<ExchangeHeader>();
const _: () = assert!(HEADER_BYTES == MIN_PAYLOAD_BYTES);

/// Room for what the other ranks ask of this one, and for the answers.
pub(super) struct IncomingRequests<'a> {
    pub(super) sizes: MessageSizes,
    pub(super) requests: &'a mut [u8],
    /// Empty if there was no memory for them, which `outcome` then says.
    pub(super) replies: &'a mut [u8],
    /// Whether the requests came with the headers, as they then did on all ranks.
    came_inline: bool,
    pub(super) ids_vote: GpuVote,
    pub(super) rows_vote: GpuVote,
    /// A failure that the other ranks have yet to hear of.
    pub(super) outcome: Result<()>,
}

/// Comes before an all-to-all, so that the engine need not cut it into rounds if all ranks make it on
/// their GPUs. It is one short sum, and is held only if there would be several rounds.
#[derive(Clone, Copy)]
pub(super) struct GpuVote {
    is_held: bool,
}

impl GpuVote {
    /// Collective. Whether all ranks are known to use their GPUs.
    pub(super) fn cast(self, comm: &dyn Communicator, uses_gpu: bool) -> Result<bool> {
        let mut on_host = [i64::from(!uses_gpu)];
        if self.is_held {
            comm.sum(&mut on_host)?;
        }
        Ok(self.is_held && on_host == [0])
    }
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
    pub(super) fn swap(
        comm: &dyn Communicator,
        job: u32,
        outgoing: std::result::Result<&OutgoingMessages, &Error>,
    ) -> Result<Self> {
        let mut header = ExchangeHeader { job, ..bytemuck::Zeroable::zeroed() };
        if let Ok(outgoing) = outgoing {
            header.longest_request = longest(&outgoing.sizes.request_bytes);
            header.longest_reply = longest(&outgoing.sizes.reply_bytes);
        }
        let mut at = 0;
        let write = |outgoing: &&OutgoingMessages, rank: usize, payload: &mut [u8]| {
            let OutgoingMessages { sizes, requests, on_gpu, .. } = outgoing;
            let request = &requests[at..][..sizes.request_bytes[rank]];
            at += request.len();
            header.descriptors = sizes.descriptors[rank] as u32 + if *on_gpu { ON_GPU } else { 0 };
            header.request_bytes = request.len() as u64;
            header.reply_bytes = sizes.reply_bytes[rank] as u64;
            payload[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&header));
            if !on_gpu && let Some(inline) = payload[HEADER_BYTES..].get_mut(..request.len()) {
                inline.copy_from_slice(request);
            }
        };
        let outgoing = outgoing.map_err(Error::clone);
        let (_, openings) = comm.begin_with_payloads("exchange", outgoing, write)?;
        let read = |payload: &[u8]| bytemuck::pod_read_unaligned(&payload[..HEADER_BYTES]);
        let headers: Vec<ExchangeHeader> = openings.iter().map(read).collect();
        match headers.iter().position(|theirs| theirs.job != headers[0].job) {
            None => Ok(Self { headers, openings }),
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

    /// Whether any rank's requests are on a GPU.
    pub(super) fn any_on_gpu(&self) -> bool {
        self.headers.iter().any(|header| header.descriptors >= ON_GPU)
    }

    /// From each rank, the bytes behind its header, which start with its request if that fits.
    fn inline_requests(&self) -> impl Iterator<Item = &[u8]> {
        self.openings.iter().map(|payload| &payload[HEADER_BYTES..])
    }

    /// Collective. Makes room on the host for what the headers announce.
    pub(super) fn make_room<'a>(
        &self,
        comm: &dyn Communicator,
        buffers: &'a mut IncomingBuffers,
    ) -> Result<IncomingRequests<'a>> {
        let headers = || self.headers.iter();
        let sizes = MessageSizes {
            descriptors: headers().map(|header| (header.descriptors % ON_GPU) as usize).collect(),
            request_bytes: headers().map(|header| header.request_bytes as usize).collect(),
            reply_bytes: headers().map(|header| header.reply_bytes as usize).collect(),
        };
        let request_total: usize = sizes.request_bytes.iter().sum();
        let reply_total: usize = sizes.reply_bytes.iter().sum();
        // No rank's totals pass these. All ranks find the same, and so take the same way.
        let request_bound: usize = headers().map(|header| header.longest_request as usize).sum();
        let reply_bound: usize = headers().map(|header| header.longest_reply as usize).sum();
        let all_fit = headers()
            .zip(self.inline_requests())
            .all(|(header, inline)| header.longest_request as usize <= inline.len());
        let came_inline =
            all_fit && !self.any_on_gpu() && request_bound + STATUS + reply_bound <= RESERVED_BYTES;

        let requests;
        let mut replies = &mut [][..];
        let mut outcome = Ok(());
        if came_inline {
            let rest;
            (requests, rest) =
                buffers.reserved.split_at_mut(request_total.next_multiple_of(STATUS));
            for (inline, range) in self.inline_requests().zip(comm::parts(&sizes.request_bytes)) {
                requests[range.clone()].copy_from_slice(&inline[..range.len()]);
            }
            replies = &mut rest[..reply_total];
        } else {
            requests = match request_bound <= RESERVED_BYTES {
                true => buffers.reserved,
                false => buffers.requests.insert(comm.agree(Scratch::new(request_total))?),
            };
            match Scratch::new(reply_total) {
                Ok(allocated) => replies = buffers.replies.insert(allocated),
                Err(error) => outcome = Err(error.about("the rows that the other ranks ask for")),
            }
        }
        let requests = &mut requests[..request_total];
        let vote = |longest: fn(&ExchangeHeader) -> u32| {
            let is_cut = headers().any(|header| longest(header) as usize > comm.chunk_bytes());
            GpuVote { is_held: is_cut && self.any_on_gpu() }
        };
        let ids_vote = vote(|header| header.longest_request);
        let rows_vote = vote(|header| header.longest_reply);
        Ok(IncomingRequests { sizes, requests, replies, came_inline, ids_vote, rows_vote, outcome })
    }
}

impl IncomingRequests<'_> {
    /// Gets the other ranks' requests, with a second all-to-all unless the exchange is small.
    pub(super) fn swap_on_host(
        &mut self,
        comm: &dyn Communicator,
        outgoing: &mut OutgoingMessages,
    ) -> Result<()> {
        if self.came_inline {
            return Ok(());
        }
        let sent = &outgoing.sizes.request_bytes;
        for request in comm::parts(sent) {
            outgoing.requests[request.start] = self.outcome.is_err().into();
        }
        self.ids_vote.cast(comm, false)?;
        comm.all_to_all(&outgoing.requests, sent, self.requests, &self.sizes.request_bytes)?;
        self.fail_with_senders(comm)
    }

    /// Collective if the status of any request says that its sender has failed.
    pub(super) fn fail_with_senders(&self, comm: &dyn Communicator) -> Result<()> {
        match any_failed(self.requests, &self.sizes.request_bytes) {
            true => Err(share_failure(comm, self.outcome.clone())),
            false => Ok(()),
        }
    }
}
