//! The all-to-alls of ids and of rows between GPUs, and serving the other ranks between the two.
//!
//! A rank that lacks the room, has failed, or cannot serve from its GPU answers the same all-to-all
//! from the host. It is there that a failure is worded and its status written.

use super::kernels::{Asked, CHECK, CheckArguments};
use super::queue::{GpuQueue, GpuScratch, ScratchLayout};
use crate::comm::{self, Communicator};
use crate::error::{ErrorKind, Result};
use crate::partitioned::catalog::Catalog;
use crate::partitioned::exchange::messages::{
    MessageSizes, OutgoingMessages, PlacedRequest, WORD, any_failed, bytes_before_ids,
    share_failure,
};
use crate::partitioned::exchange::requests::IncomingRequests;
use crate::partitioned::exchange::rows;
use crate::table::{GpuIds, GpuRun, GpuTable, GpuTarget, gather_runs};

/// Room on the GPU for the requests of one direction, which start as zeros, and for their replies.
pub(in crate::partitioned::exchange) struct GpuMessages<'a> {
    queue: &'a GpuQueue,
    pub(super) requests: u64,
    pub(in crate::partitioned::exchange) replies: u64,
    _memory: GpuScratch<'a>,
}

impl<'a> GpuMessages<'a> {
    pub(in crate::partitioned::exchange) fn new(
        queue: &'a GpuQueue,
        sizes: &MessageSizes,
    ) -> Result<Self> {
        let request_bytes = sizes.request_bytes.iter().sum();
        let mut layout = ScratchLayout::default();
        let requests = layout.add(request_bytes);
        let replies = layout.add(sizes.reply_bytes.iter().sum());
        let memory = queue.allocate(&layout)?;
        let start = memory.address;
        queue.zero(start + requests, request_bytes)?;
        Ok(Self { queue, requests: start + requests, replies: start + replies, _memory: memory })
    }

    /// Collective. Sends this rank's requests, serves the others', and leaves their replies here.
    pub(in crate::partitioned::exchange) fn swap(
        &self,
        comm: &dyn Communicator,
        catalog: &Catalog,
        mut incoming: IncomingRequests,
        outgoing: &mut OutgoingMessages,
    ) -> Result<()> {
        let GpuQueue { context, stream, .. } = self.queue;
        let theirs = incoming.outcome.clone().and_then(|()| Self::new(self.queue, &incoming.sizes));
        if let Ok(theirs) = &theirs {
            self.swap_ids(comm, theirs, &mut incoming, outgoing)?;
            match incoming.outcome.clone().and_then(|()| theirs.serve(catalog, &incoming)) {
                Ok(true) => return self.swap_rows(comm, theirs, &incoming, outgoing),
                Err(error) if error.kind != ErrorKind::OutOfMemory => incoming.outcome = Err(error),
                _ if outgoing.on_gpu => {
                    incoming.outcome = self.queue.read(theirs.requests, incoming.requests);
                }
                _ => {}
            }
        } else {
            if outgoing.on_gpu && incoming.outcome.is_ok() {
                incoming.outcome = self.queue.read(self.requests, &mut outgoing.requests);
            }
            incoming.swap_on_host(comm, outgoing)?;
        }
        rows::swap_on_host(comm, catalog, incoming, outgoing)?;
        context.write(self.replies, &outgoing.replies, *stream)
    }

    /// Brings the other ranks' requests into `theirs`, and at least their descriptors to the host.
    fn swap_ids(
        &self,
        comm: &dyn Communicator,
        theirs: &Self,
        incoming: &mut IncomingRequests,
        outgoing: &mut OutgoingMessages,
    ) -> Result<()> {
        let GpuQueue { context, stream, raw_stream } = self.queue;
        if !outgoing.on_gpu {
            incoming.swap_on_host(comm, outgoing)?;
            incoming.outcome = context.write(theirs.requests, incoming.requests, *stream);
            return Ok(());
        }
        let sent = &outgoing.sizes.request_bytes;
        let MessageSizes { descriptors, request_bytes, .. } = &incoming.sizes;
        let all = incoming.ids_vote.cast(comm, true)?;
        comm.all_to_all_on_gpu(
            self.requests,
            sent,
            theirs.requests,
            request_bytes,
            *raw_stream,
            all,
        )?;
        let wanted = |rank: usize| bytes_before_ids(descriptors[rank]);
        self.read_starts(theirs.requests, request_bytes, &wanted, incoming.requests)?;
        incoming.fail_with_senders(comm)
    }

    fn swap_rows(
        &self,
        comm: &dyn Communicator,
        theirs: &Self,
        incoming: &IncomingRequests,
        outgoing: &mut OutgoingMessages,
    ) -> Result<()> {
        let sent = &incoming.sizes.reply_bytes;
        let expected = &outgoing.sizes.reply_bytes;
        let raw_stream = self.queue.raw_stream;
        let all = incoming.rows_vote.cast(comm, true)?;
        comm.all_to_all_on_gpu(theirs.replies, sent, self.replies, expected, raw_stream, all)?;
        self.read_starts(self.replies, expected, &|_| WORD, &mut outgoing.replies)?;
        match any_failed(&outgoing.replies, expected) {
            true => Err(share_failure(comm, Ok(()))),
            false => Ok(()),
        }
    }

    /// Queues the replies to these requests. False if the host must serve them instead: some rows are
    /// out of the GPU's reach, or an id is not held.
    fn serve(&self, catalog: &Catalog, incoming: &IncomingRequests) -> Result<bool> {
        let GpuQueue { context, stream, .. } = self.queue;
        let requests = incoming.sizes.parse(catalog, incoming.requests);
        let store_of = |placed: &PlacedRequest| &catalog.tables[placed.request.table].store;
        let stores = requests.iter().map(|placed| store_of(placed).on_gpu(context));
        let stores = stores.collect::<Result<Vec<_>>>()?;
        self.queue.zero(self.replies, incoming.replies.len())?;
        if stores.iter().any(GpuTable::needs_host) || !self.check(&requests, &stores)? {
            return Ok(false);
        }
        for (placed, store) in requests.iter().zip(&stores) {
            let row_bytes = catalog.tables[placed.request.table].stored_row_bytes();
            let out = GpuTarget::bytes(self.replies + placed.reply.start as u64, row_bytes);
            store.gather(context, self.ids_of(placed), &out, *stream)?;
        }
        catalog.counters.served.add(requests.iter().map(|placed| placed.request.count).sum());
        Ok(true)
    }

    fn ids_of(&self, placed: &PlacedRequest) -> GpuIds {
        GpuIds::packed(self.requests + placed.ids.start as u64, placed.request.count, WORD)
    }

    /// Whether the stores hold every id that may not be absent. Of the others, the replies say so.
    fn check(&self, requests: &[PlacedRequest], stores: &[GpuTable]) -> Result<bool> {
        let Some(longest) = requests.iter().map(|placed| placed.request.count).max() else {
            return Ok(true);
        };
        let asked = Vec::from_iter(requests.iter().zip(stores).map(|(placed, store)| Asked {
            store: store.arguments(),
            ids: self.ids_of(placed),
            held: placed.held().map_or(0, |held| self.replies + held as u64),
        }));
        let mut any_lacking = [0u32];
        let mut layout = ScratchLayout::default();
        let flag_at = layout.add(size_of_val(&any_lacking));
        let asked_at = layout.add(size_of_val(&asked[..]));
        let memory = self.queue.allocate(&layout)?;
        let arguments = CheckArguments {
            asked: memory.address + asked_at,
            count: asked.len() as u64,
            any_lacking: memory.address + flag_at,
        };
        self.queue.zero(arguments.any_lacking, size_of_val(&any_lacking))?;
        self.queue.send(arguments.asked, &asked)?;
        self.queue.launch(CHECK, longest, &arguments)?;
        self.queue.read(arguments.any_lacking, &mut any_lacking)?;
        Ok(any_lacking == [0])
    }

    /// Copies the first `wanted(rank)` bytes of each rank's message to the same place in `host`, with
    /// one launch however many ranks there are.
    ///
    /// The statuses say which collective comes next, so a failure here would strand the other ranks.
    /// It therefore falls back on a copy of all the messages, which takes no memory and no launch.
    fn read_starts(
        &self,
        address: u64,
        lengths: &[usize],
        wanted: &dyn Fn(usize) -> usize,
        host: &mut [u8],
    ) -> Result<()> {
        let GpuQueue { context, stream, .. } = self.queue;
        let mut words = Vec::new();
        for (rank, message) in comm::parts(lengths).enumerate() {
            let first = message.start / WORD;
            words.extend((first..first + wanted(rank) / WORD).map(|word| word as i64));
        }
        let run = GpuRun { address, rows: host.len() / WORD };
        let gathered = context.staging(words.len() * WORD, *stream).and_then(|mut pinned| {
            gather_runs(context, &[run], &words, &GpuTarget::bytes(pinned.address, WORD), *stream)?;
            context.wait(*stream)?;
            for (&word, bytes) in words.iter().zip(pinned.bytes_mut().chunks(WORD)) {
                host[word as usize * WORD..][..WORD].copy_from_slice(bytes);
            }
            Ok(())
        });
        gathered.or_else(|_| self.queue.read(address, host))
    }
}
