//! The first step of lookups whose ids are on the GPU, as `plan` is on the host.
//!
//! One launch for each lookup finds the source of each id, and its place in that source's list. A
//! remote id is listed once, however often it comes. The host then waits, once for all lookups, and
//! reads how long the lists are.

use super::books::{GpuBook, GpuBooks, peers_by_source};
use super::kernels::{ROUTE, RouteArguments, SLOT_BYTES};
use super::queue::{GpuQueue, GpuScratch, ScratchLayout};
use crate::cuda::array::{Input, Output};
use crate::error::Result;
use crate::partitioned::assemble;
use crate::partitioned::catalog::Catalog;
use crate::partitioned::exchange::messages::ExchangeLookup;
use crate::table::{GpuIds, GpuTable, GpuTarget};

/// The kernel has 32 bits for a position, and for a place in a hash table of twice as many.
const MAX_IDS: usize = 1 << 31;

pub(super) struct RoutedLookup {
    /// The table's position in the catalog.
    pub(super) table: usize,
    pub(super) ids: GpuIds,
    pub(super) out: GpuTarget,
    /// The first sources: the local store, and those of mapped ranks.
    pub(super) stores: Vec<GpuTable>,
    book: GpuBook,
    /// The address of each id's slot.
    pub(super) slots: u64,
    /// Of the ids in the list of each source.
    pub(super) counts: Vec<usize>,
}

impl RoutedLookup {
    /// `None` if the host is needed: to read the ids or some rows, or to say what is wrong.
    fn new(
        queue: &GpuQueue,
        books: &mut GpuBooks,
        catalog: &Catalog,
        lookup: &ExchangeLookup,
    ) -> Result<Option<Self>> {
        let Some((table, ids, out)) = checked(queue, catalog, lookup) else { return Ok(None) };
        let mapped =
            peers_by_source(catalog).filter_map(|peer| Some(&peer.mapped.as_ref()?[table]));
        let stores = [&catalog.tables[table].store].into_iter().chain(mapped);
        let stores =
            stores.map(|store| store.on_gpu(&queue.context)).collect::<Result<Vec<_>>>()?;
        if stores.iter().any(GpuTable::needs_host) {
            return Ok(None);
        }
        let book = books.book(&queue.context, &catalog.tables[table].book)?;
        Ok(Some(Self { table, ids, out, stores, book, slots: 0, counts: Vec::new() }))
    }

    /// The entries of the hash table that finds repeated ids. Only remote ones are looked for.
    fn seen_len(&self, sources: usize) -> usize {
        if sources > self.stores.len() { (2 * self.ids.len()).next_power_of_two() } else { 1 }
    }
}

/// The table's position, the ids and the output, if a kernel can take them all.
fn checked(
    queue: &GpuQueue,
    catalog: &Catalog,
    lookup: &ExchangeLookup,
) -> Option<(usize, GpuIds, GpuTarget)> {
    let (Input::Device(ids), Output::Device(out)) = (&lookup.ids, &lookup.out) else { return None };
    let position = catalog.position(lookup.name).ok()?;
    let table = &catalog.tables[position];
    let format = table.store.format(&lookup.options).ok()?;
    let shape = [ids.shape(), &table.shape[1..]].concat();
    let out = assemble::gpu_target(catalog, table, &shape, &format, out, queue.stream).ok()?;
    Some((position, GpuIds::of(ids).filter(|ids| ids.len() <= MAX_IDS)?, out))
}

/// The lookups of one exchange, with all their ids known to be good.
pub(super) struct Routes<'a> {
    pub(super) lookups: Vec<RoutedLookup>,
    /// Has the slots.
    _memory: GpuScratch<'a>,
}

impl<'a> Routes<'a> {
    /// `None` if the host is needed for any of the lookups.
    pub(super) fn new(
        queue: &'a GpuQueue,
        books: &mut GpuBooks,
        catalog: &Catalog,
        given: &[ExchangeLookup],
    ) -> Result<Option<Self>> {
        let mut lookups = Vec::new();
        for lookup in given {
            let Some(lookup) = RoutedLookup::new(queue, books, catalog, lookup)? else {
                return Ok(None);
            };
            lookups.push(lookup);
        }
        let partitions = books.sources(&queue.context, catalog)?;
        let sources = 1 + catalog.peers.len();
        let stores = lookups.iter().flat_map(|lookup| &lookup.stores);
        let stores = Vec::from_iter(stores.map(GpuTable::arguments));

        // What the host reads back: whether any id is bad, and then each lookup's counts.
        let mut report = vec![0u32; 1 + lookups.len() * sources];
        let mut layout = ScratchLayout::default();
        let report_at = layout.add(size_of_val(&report[..]));
        let seen_bytes = |lookup: &RoutedLookup| lookup.seen_len(sources) * size_of::<u32>();
        let seen_at = Vec::from_iter(lookups.iter().map(|lookup| layout.add(seen_bytes(lookup))));
        let zeroed_bytes = layout.len;
        let slots_at =
            Vec::from_iter(lookups.iter().map(|lookup| layout.add(lookup.ids.len() * SLOT_BYTES)));
        let stores_at = layout.add(size_of_val(&stores[..]));
        let memory = queue.allocate(&layout)?;
        let start = memory.address;
        queue.zero(start, zeroed_bytes)?;
        queue.send(start + stores_at, &stores)?;

        for (i, lookup) in lookups.iter_mut().enumerate() {
            lookup.slots = start + slots_at[i];
            let store_count = lookup.stores.len();
            let arguments = RouteArguments {
                ids: lookup.ids,
                book: lookup.book.arguments,
                stores: start + stores_at + size_of_val(&stores[..i * store_count]) as u64,
                store_count: store_count as u64,
                source_of_partition: partitions.address,
                partition_count: (partitions.len / size_of::<u32>()) as u64,
                may_be_absent: lookup.out.format.fills().into(),
                seen: start + seen_at[i],
                seen_mask: lookup.seen_len(sources) as u64 - 1,
                counts: start + report_at + size_of_val(&report[..1 + i * sources]) as u64,
                any_bad: start + report_at,
                slots: lookup.slots,
            };
            queue.launch(ROUTE, lookup.ids.len(), &arguments)?;
        }
        queue.read(start + report_at, &mut report)?;
        if report[0] != 0 {
            return Ok(None);
        }
        for (lookup, counts) in lookups.iter_mut().zip(report[1..].chunks(sources)) {
            lookup.counts = counts.iter().map(|&count| count as usize).collect();
        }
        Ok(Some(Self { lookups, _memory: memory }))
    }
}
