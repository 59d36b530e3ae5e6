//! The one gather that puts a lookup's rows in order and decodes them, on the host or on a GPU.

use super::Partitioned;
use super::plan::{Plan, Source};
use crate::cuda::array::{Output, refuse_capture};
use crate::cuda::{Context, Gpu, Stream};
use crate::error::Result;
use crate::host::memory;
use crate::table::{Form, GpuRun, MergeSource, Store, gather_runs, split_slot};

/// An output that fits its lookup.
pub(super) enum Target<'a> {
    Host(&'a mut [u8]),
    Gpu(&'static Gpu, u64),
}

impl Plan {
    pub(super) fn target<'a>(
        &self,
        parts: &Partitioned,
        out: Output<'a>,
        stream: Stream,
    ) -> Result<Target<'a>> {
        let table = &parts.tables[self.table];
        let span = match &out {
            Output::Host(out) => out.span().start as u64..out.span().end as u64,
            Output::Device(out) => out.span(),
        };
        parts.borrowed.ensure_apart(span, &parts.tables)?;
        let checked = match out {
            Output::Host(out) => table.store.host_target(&self.shape, out).map(Target::Host),
            Output::Device(out) => {
                refuse_capture(&out.gpu.enter()?, stream, "a partitioned lookup")?;
                table
                    .store
                    .gpu_target(&self.shape, &out)
                    .map(|address| Target::Gpu(out.gpu, address))
            }
        };
        checked.map_err(|error| error.about(format_args!("table '{}'", table.name)))
    }

    /// For each source its store, or `None` for the reply to the next request.
    fn stores<'a>(&self, parts: &'a Partitioned) -> impl Iterator<Item = Option<&'a Store>> {
        self.sources.iter().map(|source| match *source {
            Source::Local => Some(&parts.tables[self.table].store),
            Source::Mapped { peer } => {
                let stores = parts.peers[peer].mapped.as_ref().expect("the plan found it mapped");
                Some(&stores[self.table])
            }
            Source::Remote => None,
        })
    }

    /// Fills the target, given the reply to each request.
    pub(super) fn assemble(
        &self,
        parts: &Partitioned,
        replies: &[&[u8]],
        target: &mut Target,
        stream: Stream,
    ) -> Result<()> {
        let (gpu, out) = match target {
            Target::Host(out) => return self.assemble_on_host(parts, replies, out),
            Target::Gpu(gpu, out) => (gpu, *out),
        };
        let context = gpu.enter()?;
        let mut pinned = context.staging(replies.iter().map(|rows| rows.len()).sum(), stream)?;
        let (mut addresses, mut at) = (Vec::new(), 0);
        for rows in replies {
            pinned.bytes_mut()[at..][..rows.len()].copy_from_slice(rows);
            addresses.push(pinned.address + at as u64);
            at += rows.len();
        }
        self.assemble_on_gpu(parts, &context, &addresses, out, stream)
    }

    fn assemble_on_host(
        &self,
        parts: &Partitioned,
        replies: &[&[u8]],
        out: &mut [u8],
    ) -> Result<()> {
        let mut replies = replies.iter();
        let sources = Vec::from_iter(self.stores(parts).map(|store| match store {
            Some(store) => MergeSource::Table(store),
            None => MergeSource::Packed(replies.next().expect("each request has a reply")),
        }));
        parts.tables[self.table].store.merge(&sources, &self.slots, out)
    }

    /// Queues the gather to `out`, given where this GPU can read the reply to each request.
    ///
    /// Each store first gathers its share into scratch memory, from whichever tiers it has.
    pub(super) fn assemble_on_gpu(
        &self,
        parts: &Partitioned,
        context: &Context,
        replies: &[u64],
        out: u64,
        stream: Stream,
    ) -> Result<()> {
        let table = &parts.tables[self.table];
        let (stores, bytes) = (Vec::from_iter(self.stores(parts)), table.row_bytes());
        let gather = |store: &Store, rows: &[i64], to| {
            store.read_to_gpu(context, rows, Form::Stored, to, stream)
        };
        match stores.as_slice() {
            _ if bytes == 0 => return Ok(()),
            [Some(local)] => {
                return local.read_to_gpu(context, &self.slots, Form::Decoded, out, stream);
            }
            _ => {}
        }
        let mut counts = vec![0; stores.len()];
        self.slots.iter().for_each(|&slot| counts[split_slot(slot as usize).0] += 1);
        let held = stores.iter().zip(&counts).filter_map(|(store, count)| store.and(Some(count)));
        let scratch = context.scratch(held.sum::<usize>() * bytes, stream)?;

        let (mut replies, mut free) = (replies.iter().zip(&self.requests), scratch.address);
        let runs = Vec::from_iter(stores.iter().zip(counts).map(|(store, rows)| match store {
            Some(_) => {
                free += (rows * bytes) as u64;
                GpuRun { address: free - (rows * bytes) as u64, rows }
            }
            None => {
                let (&address, request) = replies.next().expect("each request has a reply");
                GpuRun { address, rows: request.ids.len() }
            }
        }));
        // Number the rows through the runs. A store's share is listed under those numbers.
        let firsts = super::starts(runs.iter().map(|run| run.rows));
        let mut shares = memory::zeroed(runs.iter().map(|run| run.rows).sum(), "row numbers")?;
        let (mut numbers, mut next) =
            (memory::zeroed(self.slots.len(), "row numbers")?, firsts.clone());
        for (number, &slot) in numbers.iter_mut().zip(&self.slots) {
            let (source, row) = split_slot(slot as usize);
            if stores[source].is_some() {
                (*number, shares[next[source]]) = (next[source] as i64, row as i64);
                next[source] += 1;
            } else {
                *number = (firsts[source] + row) as i64;
            }
        }
        for ((store, run), first) in stores.iter().zip(&runs).zip(firsts) {
            store
                .map_or(Ok(()), |store| gather(store, &shares[first..][..run.rows], run.address))?;
        }
        gather_runs(context, &runs, bytes, table.store.codec(), &numbers, out, stream)
    }
}
