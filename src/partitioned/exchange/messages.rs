//! The messages of an exchange, which are laid out alike on the host and on a GPU.
//!
//! A request to one rank is made of 64-bit words: a status, a descriptor for each lookup, and then
//! each lookup's ids. A descriptor is the table's position and the number of ids. The position has
//! [`MAY_BE_ABSENT`] added if the reply is to say which ids are held. Descriptors come first so that
//! the host can read them from a GPU without the ids.
//!
//! The reply is a status, and then each lookup's rows as they are stored, with padding. The first
//! byte of either status is 0 unless its sender has failed.

use std::ops::Range;

use crate::comm::{self, Communicator};
use crate::cuda::array::{Input, Output};
use crate::error::{Error, Result, error};
use crate::host::scratch::Scratch;
use crate::partitioned::catalog::Catalog;
use crate::table::GatherOptions;

/// The bytes of a reply's status. Each lookup's rows are padded to a multiple of this.
pub(super) const STATUS: usize = 16;
/// The bytes of each word of a request.
pub(super) const WORD: usize = size_of::<i64>();
const DESCRIPTOR: usize = 2 * WORD;
const MAY_BE_ABSENT: i64 = 1 << 32;

/// One table's part of a [`Partitioned::exchange`](crate::Partitioned::exchange).
///
/// ```
/// # use rowfeed::{Book, Comm, Partitioned, PartitionedOptions, PartitionedTable};
/// # use rowfeed::{Store, StoreOptions, Tensor};
/// # let rows = Store::new(&Tensor::new(&[10, 11, 12])?, &StoreOptions::default())?;
/// # let table = PartitionedTable::new("x", rows, Book::new_ranges(&[0, 3])?);
/// # let parts = Partitioned::new(vec![table], &Comm::alone(), PartitionedOptions::default())?;
/// use rowfeed::{ExchangeLookup, Stream};
///
/// let mut out = [0; 2];
/// parts.exchange(vec![ExchangeLookup::new("x", &[2, 0], &mut out)], Stream::default())?;
/// assert_eq!(out, [12, 10]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct ExchangeLookup<'a> {
    /// The table's name.
    pub name: &'a str,
    /// The ids whose rows this rank wants.
    pub ids: Input<'a>,
    /// The dtype of the rows, and what an absent id gives.
    pub options: GatherOptions,
    /// Gets the rows. It overlaps no other array of the exchange.
    pub out: Output<'a>,
}

impl<'a> ExchangeLookup<'a> {
    /// A lookup with the default options.
    pub fn new(name: &'a str, ids: impl Into<Input<'a>>, out: impl Into<Output<'a>>) -> Self {
        let ids = ids.into().named("ids");
        let out = out.into().named("out");
        Self { name, ids, options: GatherOptions::default(), out }
    }
}

/// What one rank asks another for, in one table.
#[derive(Clone, Copy)]
pub(super) struct TableRequest {
    /// The other rank.
    pub(super) rank: usize,
    /// The table's position in the catalog.
    pub(super) table: usize,
    pub(super) may_be_absent: bool,
    /// Of ids.
    pub(super) count: usize,
}

/// The first word of a descriptor.
pub(super) fn table_word(table: usize, may_be_absent: bool) -> i64 {
    table as i64 + if may_be_absent { MAY_BE_ABSENT } else { 0 }
}

/// The bytes of a request that come before its ids, if it has that many descriptors.
pub(super) fn bytes_before_ids(descriptors: usize) -> usize {
    WORD + descriptors * DESCRIPTOR
}

/// A [`TableRequest`], and its bytes among all the requests and among all the replies.
pub(super) struct PlacedRequest {
    pub(super) request: TableRequest,
    pub(super) descriptor: usize,
    pub(super) ids: Range<usize>,
    pub(super) reply: Range<usize>,
}

impl PlacedRequest {
    /// Where the reply's byte for each id starts, if it has those.
    pub(super) fn held(&self) -> Option<usize> {
        self.request.may_be_absent.then(|| self.reply.end - self.request.count)
    }
}

/// The messages between this rank and each rank in one direction. They lie end to end.
pub(super) struct MessageSizes {
    pub(super) descriptors: Vec<usize>,
    pub(super) request_bytes: Vec<usize>,
    pub(super) reply_bytes: Vec<usize>,
}

impl MessageSizes {
    fn of(catalog: &Catalog, ranks: usize, requests: &[TableRequest]) -> Self {
        let mut sizes = Self {
            descriptors: vec![0; ranks],
            request_bytes: vec![WORD; ranks],
            reply_bytes: vec![STATUS; ranks],
        };
        for &TableRequest { rank, table, may_be_absent, count } in requests {
            let reply = catalog.tables[table].reply_bytes(count, may_be_absent);
            sizes.descriptors[rank] += 1;
            sizes.request_bytes[rank] += DESCRIPTOR + count * WORD;
            sizes.reply_bytes[rank] += reply.next_multiple_of(STATUS);
        }
        sizes
    }

    /// Where each of the `requests` that make up these messages lies.
    fn place(&self, catalog: &Catalog, requests: &[TableRequest]) -> Vec<PlacedRequest> {
        let mut next_descriptor = Vec::new();
        let mut next_id = Vec::new();
        for (message, &descriptors) in comm::parts(&self.request_bytes).zip(&self.descriptors) {
            next_descriptor.push(message.start + WORD);
            next_id.push(message.start + bytes_before_ids(descriptors));
        }
        let replies = comm::parts(&self.reply_bytes);
        let mut next_reply = Vec::from_iter(replies.map(|message| message.start + STATUS));
        let place = |&request: &TableRequest| {
            let TableRequest { rank, table, may_be_absent, count } = request;
            let reply_bytes = catalog.tables[table].reply_bytes(count, may_be_absent);
            let placed = PlacedRequest {
                request,
                descriptor: next_descriptor[rank],
                ids: next_id[rank]..next_id[rank] + count * WORD,
                reply: next_reply[rank]..next_reply[rank] + reply_bytes,
            };
            next_descriptor[rank] += DESCRIPTOR;
            next_id[rank] = placed.ids.end;
            next_reply[rank] = placed.reply.end.next_multiple_of(STATUS);
            placed
        };
        requests.iter().map(place).collect()
    }

    /// What the other ranks ask for. It reads no ids of their `requests`.
    pub(super) fn parse(&self, catalog: &Catalog, requests: &[u8]) -> Vec<PlacedRequest> {
        let mut found = Vec::new();
        for (rank, message) in comm::parts(&self.request_bytes).enumerate() {
            let bytes = &requests[message][WORD..bytes_before_ids(self.descriptors[rank])];
            for &[word, count] in bytemuck::cast_slice::<u8, [i64; 2]>(bytes) {
                let table = (word % MAY_BE_ABSENT) as usize;
                let may_be_absent = word >= MAY_BE_ABSENT;
                found.push(TableRequest { rank, table, may_be_absent, count: count as usize });
            }
        }
        self.place(catalog, &found)
    }
}

/// The requests that this rank sends, and room for their replies.
///
/// An exchange between GPUs has this host memory too, and touches only the starts of the messages. So
/// a rank that cannot go on with its GPU can still answer each all-to-all.
pub(super) struct OutgoingMessages {
    pub(super) sizes: MessageSizes,
    pub(super) requests: Scratch,
    pub(super) replies: Scratch,
    /// Whether the requests are written on the GPU, and not here.
    pub(super) on_gpu: bool,
}

impl OutgoingMessages {
    /// The caller is left to write the ids, where the second result says.
    pub(super) fn new(
        catalog: &Catalog,
        ranks: usize,
        table_requests: &[TableRequest],
    ) -> Result<(Self, Vec<PlacedRequest>)> {
        let sizes = MessageSizes::of(catalog, ranks, table_requests);
        let placed = sizes.place(catalog, table_requests);
        let mut requests = Scratch::new(sizes.request_bytes.iter().sum())?;
        let replies = Scratch::new(sizes.reply_bytes.iter().sum())?;
        for message in comm::parts(&sizes.request_bytes) {
            requests[message][..WORD].fill(0);
        }
        for PlacedRequest { request, descriptor, .. } in &placed {
            let words = [table_word(request.table, request.may_be_absent), request.count as i64];
            requests[*descriptor..][..DESCRIPTOR].copy_from_slice(bytemuck::bytes_of(&words));
        }
        Ok((Self { sizes, requests, replies, on_gpu: false }, placed))
    }
}

/// Whether any of these messages, which lie end to end, says that its sender has failed.
pub(super) fn any_failed(messages: &[u8], lengths: &[usize]) -> bool {
    comm::parts(lengths).any(|message| messages[message.start] != 0)
}

/// Collective. The error of the lowest rank that has one, once all know that some rank has.
pub(super) fn share_failure(comm: &dyn Communicator, mine: Result<()>) -> Error {
    let shared = comm.share(mine);
    shared.err().unwrap_or_else(|| error!(Internal, "a rank failed, but gave no cause"))
}
