//! The last step of a lookup: one gather that puts its rows in order and decodes them.
//!
//! On the host it reads each row straight from its store or its reply. A GPU's gather reads runs of
//! rows that lie end to end, so there each store first copies its rows into such a run.

use std::borrow::Cow;

use super::catalog::Catalog;
use super::plan::{LookupPlan, RowSource};
use super::table::PartitionedTable;
use crate::array::RowsMut;
use crate::comm;
use crate::cuda::array::{DeviceArray, Output, refuse_capture};
use crate::cuda::{Context, Gpu, Stream};
use crate::error::Result;
use crate::host::memory;
use crate::table::{
    ABSENT, GpuRun, GpuTarget, MergeSource, RowFormat, Store, gather_runs, split_slot,
};

/// An output that fits its lookup.
pub(super) enum LookupTarget<'a> {
    Host(RowsMut<'a>),
    Gpu(&'static Gpu, GpuTarget),
}

/// Checks that `out` can take a result of that shape from the table.
pub(super) fn gpu_target(
    catalog: &Catalog,
    table: &PartitionedTable,
    shape: &[usize],
    format: &RowFormat,
    out: &DeviceArray,
    stream: Stream,
) -> Result<GpuTarget> {
    catalog.borrowed.ensure_apart(out.span(), &catalog.tables)?;
    refuse_capture(&out.gpu.enter()?, stream, "a partitioned lookup")?;
    table.store.gpu_target(shape, format, out).map_err(|error| table.about(error))
}

impl LookupPlan {
    /// Checks that `out` can take the result.
    pub(super) fn target<'a>(
        &self,
        catalog: &Catalog,
        out: Output<'a>,
        stream: Stream,
    ) -> Result<LookupTarget<'a>> {
        let table = &catalog.tables[self.table];
        match out {
            Output::Host(out) => {
                let span = out.span().start as u64..out.span().end as u64;
                catalog.borrowed.ensure_apart(span, &catalog.tables)?;
                let target = table.store.host_target(&self.shape, &self.format, out);
                target.map(LookupTarget::Host).map_err(|error| table.about(error))
            }
            Output::Device(out) => {
                let target = gpu_target(catalog, table, &self.shape, &self.format, &out, stream)?;
                Ok(LookupTarget::Gpu(out.gpu, target))
            }
        }
    }

    /// For each source its store, or `None` for the reply to the next request.
    fn stores<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = Option<&'a Store>> {
        self.sources.iter().map(|source| match *source {
            RowSource::Local => Some(&catalog.tables[self.table].store),
            RowSource::Mapped { peer } => {
                let stores = catalog.peers[peer].mapped.as_ref().expect("the plan found it mapped");
                Some(&stores[self.table])
            }
            RowSource::Remote => None,
        })
    }

    /// Fills the target, given the reply to each request.
    pub(super) fn assemble(
        &self,
        catalog: &Catalog,
        replies: &[&[u8]],
        target: LookupTarget,
        stream: Stream,
    ) -> Result<()> {
        let slots = self.slots_after(replies)?;
        let row_bytes = catalog.tables[self.table].stored_row_bytes();
        let requests = replies.iter().zip(&self.requests);
        let replies = Vec::from_iter(
            requests.map(|(reply, request)| &reply[..request.ids.len() * row_bytes]),
        );
        let (gpu, out) = match target {
            LookupTarget::Host(out) => {
                return self.assemble_on_host(catalog, &slots, &replies, out);
            }
            LookupTarget::Gpu(gpu, out) => (gpu, out),
        };
        let context = gpu.enter()?;
        let mut pinned = context.staging(replies.iter().map(|rows| rows.len()).sum(), stream)?;
        let mut addresses = Vec::new();
        let mut at = 0;
        for rows in replies {
            pinned.bytes_mut()[at..][..rows.len()].copy_from_slice(rows);
            addresses.push(pinned.address + at as u64);
            at += rows.len();
        }
        self.assemble_on_gpu(catalog, &context, &slots, &addresses, &out, stream)
    }

    /// The slots, less those of the ids that the replies say are absent.
    fn slots_after(&self, replies: &[&[u8]]) -> Result<Cow<'_, [i64]>> {
        if !self.format.fills() || replies.is_empty() {
            return Ok(Cow::from(&self.slots));
        }
        let mut requests = replies.iter().zip(&self.requests);
        let held = Vec::from_iter(self.sources.iter().map(|source| {
            let RowSource::Remote = source else { return None };
            requests.next().map(|(reply, request)| &reply[reply.len() - request.ids.len()..])
        }));
        let after = |&slot: &i64| {
            let (source, row) = split_slot(slot as usize);
            match held.get(source) {
                Some(Some(held)) if held[row] == 0 => ABSENT,
                _ => slot,
            }
        };
        memory::collect(self.slots.iter().map(after), "row numbers").map(Cow::from)
    }

    fn assemble_on_host(
        &self,
        catalog: &Catalog,
        slots: &[i64],
        replies: &[&[u8]],
        out: RowsMut,
    ) -> Result<()> {
        let mut replies = replies.iter();
        let sources = Vec::from_iter(self.stores(catalog).map(|store| match store {
            Some(store) => MergeSource::Table(store),
            None => MergeSource::Packed(replies.next().expect("each request has a reply")),
        }));
        catalog.tables[self.table].store.merge(&sources, slots, &self.format, out)
    }

    /// Queues the gather to `out`, given where this GPU can read the reply to each request.
    pub(super) fn assemble_on_gpu(
        &self,
        catalog: &Catalog,
        context: &Context,
        slots: &[i64],
        replies: &[u64],
        out: &GpuTarget,
        stream: Stream,
    ) -> Result<()> {
        let table = &catalog.tables[self.table];
        let row_bytes = table.stored_row_bytes();
        if row_bytes == 0 {
            return Ok(());
        }
        let stores = Vec::from_iter(self.stores(catalog));
        if let [Some(local)] = stores[..] {
            return local.read_to_gpu(context, slots, out, stream);
        }

        // Each source is one run: a reply where it lies, and a store's rows in scratch memory.
        let mut counts = vec![0; stores.len()];
        for &slot in slots.iter().filter(|&&slot| slot != ABSENT) {
            let (source, _) = split_slot(slot as usize);
            counts[source] += 1;
        }
        let in_stores =
            stores.iter().zip(&counts).filter_map(|(store, count)| store.and(Some(count)));
        let scratch = context.scratch(in_stores.sum::<usize>() * row_bytes, stream)?;
        let mut free = scratch.address;
        let mut replies = replies.iter().zip(&self.requests);
        let mut runs = Vec::new();
        for (store, rows) in stores.iter().zip(counts) {
            if store.is_some() {
                runs.push(GpuRun { address: free, rows });
                free += (rows * row_bytes) as u64;
            } else {
                let (&address, request) = replies.next().expect("each request has a reply");
                runs.push(GpuRun { address, rows: request.ids.len() });
            }
        }

        // Number the rows through the runs. `store_rows` lists a store's rows under those numbers.
        let lengths = Vec::from_iter(runs.iter().map(|run| run.rows));
        let firsts = Vec::from_iter(comm::parts(&lengths).map(|run| run.start));
        let mut next = firsts.clone();
        let mut store_rows = memory::zeroed(lengths.iter().sum(), "row numbers")?;
        let mut numbers = memory::filled(ABSENT, slots.len(), "row numbers")?;
        for (number, &slot) in numbers.iter_mut().zip(slots).filter(|&(_, &slot)| slot != ABSENT) {
            let (source, row) = split_slot(slot as usize);
            if stores[source].is_some() {
                *number = next[source] as i64;
                store_rows[next[source]] = row as i64;
                next[source] += 1;
            } else {
                *number = (firsts[source] + row) as i64;
            }
        }

        for ((store, run), first) in stores.iter().zip(&runs).zip(firsts) {
            if let Some(store) = store {
                let rows = &store_rows[first..][..run.rows];
                store.read_to_gpu(
                    context,
                    rows,
                    &GpuTarget::bytes(run.address, row_bytes),
                    stream,
                )?;
            }
        }
        gather_runs(context, &runs, &numbers, out, stream)
    }
}
