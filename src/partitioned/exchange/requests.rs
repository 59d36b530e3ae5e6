//! The first two all-to-alls of an exchange, which carry the sizes and the ids.
//!
//! A rank that is short of memory must still send and receive what the others expect. So it learns
//! how much they ask of it, allocates, and says how that went, before anything large moves. What
//! moves before then fits in the standing buffer, which it has had since it connected.

use super::{Group, Outgoing, STATUS, WORD};
use crate::comm::{Notes, SHORTEST_NOTE, parts};
use crate::error::{Result, error};
use crate::host::scratch::Scratch;

/// Address space, of which only what exchanges use becomes memory.
pub(super) const STANDING_BYTES: usize = 8 << 20;

/// The start of the first message, from each rank to each. The request follows if it fits.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Sizes {
    job: u64,
    /// The bytes of the sender's longest request to any rank, as far as they fit.
    longest_request: u32,
    /// The same for the replies that it expects.
    longest_reply: u32,
    request_bytes: u64,
    reply_bytes: u64,
}

const _: () = assert!(size_of::<Sizes>() == SHORTEST_NOTE);

/// What the other ranks ask of this one, and room for the answers.
pub(super) struct Incoming<'a> {
    pub(super) requests: &'a [u8],
    pub(super) request_bytes: Vec<usize>,
    pub(super) replies: &'a mut [u8],
    pub(super) reply_bytes: Vec<usize>,
    /// A failure that the other ranks have yet to hear of.
    pub(super) outcome: Result<()>,
}

/// The memory behind an [`Incoming`].
pub(super) struct Buffers<'a> {
    standing: &'a mut [u8],
    requests: Option<Scratch>,
    replies: Option<Scratch>,
}

impl<'a> Buffers<'a> {
    pub(super) fn new(standing: &'a mut [u8]) -> Self {
        Self { standing, requests: None, replies: None }
    }
}

/// What the first all-to-all brings.
pub(super) struct Heard {
    sizes: Vec<Sizes>,
    notes: Notes,
}

fn longest(lengths: &[usize]) -> u32 {
    lengths.iter().max().map_or(0, |&most| most.try_into().unwrap_or(u32::MAX))
}

impl Heard {
    /// Tells each rank what this one will ask of it, or that it has failed, and hears the same.
    pub(super) fn swap<'a>(
        group: &Group,
        outgoing: Result<Outgoing<'a>>,
    ) -> Result<(Outgoing<'a>, Self)> {
        let mut sizes = Sizes { job: group.job, ..bytemuck::Zeroable::zeroed() };
        if let Ok(outgoing) = &outgoing {
            sizes.longest_request = longest(&outgoing.request_bytes);
            sizes.longest_reply = longest(&outgoing.reply_bytes);
        }
        let mut at = 0;
        let write = |outgoing: &Outgoing, rank: usize, note: &mut [u8]| {
            let request = &outgoing.requests[at..][..outgoing.request_bytes[rank]];
            at += request.len();
            sizes.request_bytes = request.len() as u64;
            sizes.reply_bytes = outgoing.reply_bytes[rank] as u64;
            let (head, room) = note.split_at_mut(size_of::<Sizes>());
            head.copy_from_slice(bytemuck::bytes_of(&sizes));
            if let Some(room) = room.get_mut(..request.len()) {
                room.copy_from_slice(request);
            }
        };
        let (outgoing, notes) = group.comm.begin_with_notes("exchange", outgoing, write)?;
        let read = |note: &[u8]| bytemuck::pod_read_unaligned(&note[..size_of::<Sizes>()]);
        let sizes: Vec<Sizes> = notes.iter().map(read).collect();
        match sizes.iter().position(|theirs| theirs.job != sizes[0].job) {
            None => Ok((outgoing, Self { sizes, notes })),
            Some(rank) => Err(error!(
                InvalidArgument,
                "ranks 0 and {rank} are exchanging on different partitioned stores; all ranks must \
                 make their collective calls in the same order"
            )),
        }
    }

    /// Whether any rank asks another for a row.
    pub(super) fn needs_network(&self) -> bool {
        self.sizes.iter().any(|sizes| sizes.longest_request as usize > WORD)
    }

    /// Each rank's sizes, and the room behind them.
    fn with_rooms(&self) -> impl Iterator<Item = (&Sizes, &[u8])> {
        self.sizes.iter().zip(self.notes.iter().map(|note| &note[size_of::<Sizes>()..]))
    }

    /// Gets the other ranks' requests, with a second all-to-all unless the exchange is small.
    pub(super) fn swap_ids<'a>(
        &self,
        group: &Group,
        outgoing: &mut Outgoing,
        buffers: &'a mut Buffers,
    ) -> Result<Incoming<'a>> {
        let each = |field: fn(&Sizes) -> u64| self.sizes.iter().map(move |s| field(s) as usize);
        let request_bytes = Vec::from_iter(each(|sizes| sizes.request_bytes));
        let reply_bytes = Vec::from_iter(each(|sizes| sizes.reply_bytes));
        let request_total: usize = request_bytes.iter().sum();
        let reply_total: usize = reply_bytes.iter().sum();
        // No rank's totals pass these. All ranks find the same, and so take the same way.
        let request_bound: usize = each(|sizes| sizes.longest_request.into()).sum();
        let reply_bound: usize = each(|sizes| sizes.longest_reply.into()).sum();
        let all_came = self.with_rooms().all(|(s, room)| s.longest_request as usize <= room.len());

        if all_came && request_bound + STATUS + reply_bound <= STANDING_BYTES {
            let (requests, rest) =
                buffers.standing.split_at_mut(request_total.next_multiple_of(STATUS));
            for ((_, room), place) in self.with_rooms().zip(parts(&request_bytes)) {
                requests[place.clone()].copy_from_slice(&room[..place.len()]);
            }
            let replies = &mut rest[..reply_total];
            return Ok(Incoming { requests, request_bytes, replies, reply_bytes, outcome: Ok(()) });
        }

        let requests = match request_bound <= STANDING_BYTES {
            true => &mut buffers.standing[..request_total],
            false => buffers.requests.insert(group.comm.agree(Scratch::new(request_total))?),
        };
        let replies = Scratch::new(reply_total)
            .map_err(|error| error.about("the rows that the other ranks ask for"));
        for request in parts(&outgoing.request_bytes) {
            outgoing.requests[request.start] = replies.is_err().into();
        }
        let Outgoing { requests: mine, request_bytes: counts, .. } = outgoing;
        group.comm.all_to_all(mine, counts, requests, &request_bytes)?;
        if parts(&request_bytes).any(|request| requests[request.start] != 0) {
            return Err(group.failure(replies));
        }
        let replies = buffers.replies.insert(replies?);
        Ok(Incoming { requests, request_bytes, replies, reply_bytes, outcome: Ok(()) })
    }
}
