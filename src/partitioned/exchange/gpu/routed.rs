//! The lookups of an exchange when their ids are on the GPU, from their routes to their outputs.
//!
//! Each source's ids go into a list, which for a remote rank is part of the request to it. Each
//! source's rows then lie end to end: in its reply, or in scratch memory that a store has filled. One
//! gather from those runs puts them in order.

use super::books::{GpuBooks, peers_by_source};
use super::kernels::{Destination, NUMBER, PLACE, PlaceArguments};
use super::messages::GpuMessages;
use super::queue::{GpuQueue, GpuScratch, ScratchLayout};
use super::route::{RoutedLookup, Routes};
use crate::error::{ErrorKind, Result};
use crate::host::log::fallback;
use crate::partitioned::catalog::Catalog;
use crate::partitioned::exchange::messages::{
    ExchangeLookup, OutgoingMessages, PlacedRequest, TableRequest, WORD, table_word,
};
use crate::table::{GpuIds, GpuRun, GpuTarget, gather_runs_by_gpu_ids};

/// Where a lookup's lists and runs are. A lookup that only its local store answers has none.
struct Lists {
    place: PlaceArguments,
    row_bytes: usize,
    /// For each source, as are the runs.
    destinations: Vec<Destination>,
    runs: Vec<GpuRun>,
}

/// The offsets in scratch memory of what [`Lists`] needs outside the messages.
struct ListsLayout {
    destinations: u64,
    numbers: u64,
    /// For each store.
    ids: Vec<u64>,
    rows: Vec<u64>,
}

impl ListsLayout {
    fn new(catalog: &Catalog, lookup: &RoutedLookup, layout: &mut ScratchLayout) -> Option<Self> {
        if lookup.counts[1..].iter().all(|&count| count == 0) {
            return None;
        }
        let row_bytes = catalog.tables[lookup.table].stored_row_bytes();
        let in_stores = &lookup.counts[..lookup.stores.len()];
        Some(Self {
            destinations: layout.add(lookup.counts.len() * size_of::<Destination>()),
            numbers: layout.add(lookup.ids.len() * WORD),
            ids: in_stores.iter().map(|count| layout.add(count * WORD)).collect(),
            rows: in_stores.iter().map(|count| layout.add(count * row_bytes)).collect(),
        })
    }

    /// `placed` yields the request of each remote source that has ids.
    fn at(
        &self,
        start: u64,
        catalog: &Catalog,
        lookup: &RoutedLookup,
        messages: &GpuMessages,
        placed: &mut impl Iterator<Item = PlacedRequest>,
    ) -> Lists {
        let mut destinations = Vec::new();
        let mut runs = Vec::new();
        let mut first_row = 0;
        for (source, &rows) in lookup.counts.iter().enumerate() {
            let mut to = Destination { count: rows as u64, first_row, ..Destination::default() };
            let mut address = 0;
            if source < lookup.stores.len() {
                to.ids = start + self.ids[source];
                address = start + self.rows[source];
            } else if rows > 0 {
                let request = placed.next().expect("each remote source with ids has a request");
                to.descriptor = messages.requests + request.descriptor as u64;
                to.ids = messages.requests + request.ids.start as u64;
                to.held = request.held().map_or(0, |held| messages.replies + held as u64);
                address = messages.replies + request.reply.start as u64;
            }
            destinations.push(to);
            runs.push(GpuRun { address, rows });
            first_row += rows as u64;
        }
        let place = PlaceArguments {
            ids: lookup.ids,
            slots: lookup.slots,
            destinations: start + self.destinations,
            source_count: destinations.len() as u64,
            table_word: table_word(lookup.table, lookup.out.format.fills()),
            numbers: start + self.numbers,
        };
        let row_bytes = catalog.tables[lookup.table].stored_row_bytes();
        Lists { place, row_bytes, destinations, runs }
    }
}

/// All that a rank can do and allocate before it hears from the others.
pub(in crate::partitioned::exchange) struct RoutedExchange<'a> {
    queue: &'a GpuQueue,
    routes: Routes<'a>,
    /// For each lookup.
    lists: Vec<Option<Lists>>,
    _memory: GpuScratch<'a>,
    pub(in crate::partitioned::exchange) messages: OutgoingMessages,
    pub(in crate::partitioned::exchange) on_gpu: GpuMessages<'a>,
}

impl<'a> RoutedExchange<'a> {
    /// Writes the requests on the GPU. `None` if the host must plan the lookups instead.
    pub(in crate::partitioned::exchange) fn new(
        queue: &'a GpuQueue,
        books: &mut GpuBooks,
        catalog: &Catalog,
        ranks: usize,
        lookups: &[ExchangeLookup],
    ) -> Result<Option<Self>> {
        let listed = Routes::new(queue, books, catalog, lookups).and_then(|routes| {
            routes.map(|routes| Self::list(queue, catalog, ranks, routes)).transpose()
        });
        match listed {
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                fallback!("an exchange's ids go through the host, for want of memory: {error}");
                Ok(None)
            }
            other => other,
        }
    }

    fn list(
        queue: &'a GpuQueue,
        catalog: &Catalog,
        ranks: usize,
        routes: Routes<'a>,
    ) -> Result<Self> {
        let requests = remote_requests(catalog, &routes.lookups);
        let (mut messages, placed) = OutgoingMessages::new(catalog, ranks, &requests)?;
        messages.on_gpu = true;
        let on_gpu = GpuMessages::new(queue, &messages.sizes)?;
        let mut layout = ScratchLayout::default();
        let layouts = routes.lookups.iter().map(|one| ListsLayout::new(catalog, one, &mut layout));
        let layouts = Vec::from_iter(layouts);
        let memory = queue.allocate(&layout)?;

        let mut placed = placed.into_iter();
        let mut all_lists = Vec::new();
        for (lookup, layout) in routes.lookups.iter().zip(layouts) {
            let lists = layout
                .map(|layout| layout.at(memory.address, catalog, lookup, &on_gpu, &mut placed));
            if let Some(Lists { place, destinations, .. }) = &lists {
                queue.send(place.destinations, destinations)?;
                queue.launch(PLACE, lookup.ids.len(), place)?;
            }
            all_lists.push(lists);
        }
        for RoutedLookup { counts, stores, .. } in &routes.lookups {
            catalog.counters.local.add(counts[0]);
            catalog.counters.mapped.add(counts[1..stores.len()].iter().sum());
            catalog.counters.remote.add(counts[stores.len()..].iter().sum());
        }
        Ok(Self { queue, routes, lists: all_lists, _memory: memory, messages, on_gpu })
    }

    /// Queues the gathers into the outputs, once the replies are on the GPU.
    pub(in crate::partitioned::exchange) fn assemble(&self) -> Result<()> {
        let GpuQueue { context, stream, .. } = self.queue;
        for (lookup, lists) in self.routes.lookups.iter().zip(&self.lists) {
            let Some(Lists { place, row_bytes, destinations, runs }) = lists else {
                lookup.stores[0].gather(context, lookup.ids, &lookup.out, *stream)?;
                continue;
            };
            for ((store, list), run) in lookup.stores.iter().zip(destinations).zip(runs) {
                let ids = GpuIds::packed(list.ids, run.rows, WORD);
                store.gather(context, ids, &GpuTarget::bytes(run.address, *row_bytes), *stream)?;
            }
            self.queue.launch(NUMBER, lookup.ids.len(), place)?;
            let numbers = GpuIds::packed(place.numbers, lookup.ids.len(), WORD);
            gather_runs_by_gpu_ids(context, runs, numbers, &lookup.out, *stream)?;
        }
        Ok(())
    }
}

/// One for each remote source that has ids, in the order of the lookups and their sources.
fn remote_requests(catalog: &Catalog, lookups: &[RoutedLookup]) -> Vec<TableRequest> {
    let mut requests = Vec::new();
    for RoutedLookup { table, out, counts, .. } in lookups {
        for (peer, &count) in peers_by_source(catalog).zip(&counts[1..]) {
            if peer.mapped.is_none() && count > 0 {
                let may_be_absent = out.format.fills();
                requests.push(TableRequest {
                    rank: peer.info.rank,
                    table: *table,
                    may_be_absent,
                    count,
                });
            }
        }
    }
    requests
}
