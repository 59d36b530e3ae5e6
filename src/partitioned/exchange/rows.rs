//! The last all-to-all of an exchange, which carries the rows: between hosts, or between GPUs.
//!
//! Each rank reads the rows that the others ask for into its replies, as they are stored. A rank
//! that cannot do that on its GPU answers the same collective from the host.

use std::ffi::c_void;
use std::ops::Range;

use super::messages::{MAY_BE_ABSENT, OutgoingRequests, STATUS, WORD, any_failed, share_failure};
use super::requests::IncomingRequests;
use crate::comm::{self, Communicator};
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::partitioned::assemble::LookupTarget;
use crate::partitioned::catalog::Catalog;
use crate::table::{ABSENT, Form, GpuRun, GpuTarget, Store, gather_runs};

/// What another rank asks of one table.
struct AskedLookup<'a> {
    rank: usize,
    table: usize,
    ids: &'a [i64],
    may_be_absent: bool,
    /// Where its reply lies among all the replies.
    reply: Range<usize>,
}

fn parse<'a>(
    catalog: &Catalog,
    requests: &'a [u8],
    request_bytes: &[usize],
) -> Vec<AskedLookup<'a>> {
    let mut lookups = Vec::new();
    let mut at = 0;
    for (rank, request) in comm::parts(request_bytes).enumerate() {
        let mut words: &[i64] = bytemuck::cast_slice(&requests[request][WORD..]);
        at += STATUS;
        while let &[position, count, ref rest @ ..] = words {
            let table = (position % MAY_BE_ABSENT) as usize;
            let may_be_absent = position >= MAY_BE_ABSENT;
            let (ids, later) = rest.split_at(count as usize);
            let end = at + catalog.tables[table].reply_bytes(ids.len(), may_be_absent);
            lookups.push(AskedLookup { rank, table, ids, may_be_absent, reply: at..end });
            words = later;
            at = end.next_multiple_of(STATUS);
        }
    }
    lookups
}

/// Calls `read` with the store of each lookup, its rows, and the range of its reply.
fn serve(
    catalog: &Catalog,
    lookups: Vec<AskedLookup>,
    mut read: impl FnMut(&Store, &[i64], Range<usize>) -> Result<()>,
) -> Result<()> {
    for AskedLookup { rank, table, ids, may_be_absent, reply } in lookups {
        let table = &catalog.tables[table];
        table
            .rows_for_peer(ids, may_be_absent)
            .and_then(|rows| read(&table.store, &rows, reply))
            .map_err(|error| error.about(format_args!("asked by rank {rank}")))?;
        catalog.counters.served.add(ids.len());
    }
    Ok(())
}

/// Serves the requests, and leaves the other ranks' replies in `outgoing.replies`.
pub(super) fn swap_on_host(
    comm: &dyn Communicator,
    catalog: &Catalog,
    incoming: IncomingRequests,
    outgoing: &mut OutgoingRequests,
) -> Result<()> {
    let IncomingRequests { requests, request_bytes, replies, reply_bytes, outcome } = incoming;
    let outcome = outcome.and_then(|()| {
        serve(catalog, parse(catalog, requests, &request_bytes), |store, rows, range| {
            replies[range.end..range.end.next_multiple_of(STATUS)].fill(0);
            let (out, held) =
                replies[range].split_at_mut(rows.len() * store.row_bytes_as(Form::Stored));
            for (held, &row) in held.iter_mut().zip(rows) {
                *held = u8::from(row != ABSENT);
            }
            store.read_found(rows, out)
        })
    });
    for reply in comm::parts(&reply_bytes) {
        replies[reply][..STATUS].fill(outcome.is_err().into());
    }
    comm.all_to_all(replies, &reply_bytes, &mut outgoing.replies, &outgoing.reply_bytes)?;
    if any_failed(&outgoing.replies, &outgoing.reply_bytes) {
        return Err(share_failure(comm, outcome));
    }
    Ok(())
}

/// Serves, swaps and assembles on the engine's GPU, if all outputs are there, and says whether it
/// has. If not, the swap is still to be made on the host, which also reports `incoming.outcome`.
pub(super) fn finish_on_gpu(
    comm: &dyn Communicator,
    catalog: &Catalog,
    incoming: &mut IncomingRequests,
    outgoing: &OutgoingRequests,
    raw_stream: *mut c_void,
) -> Result<bool> {
    let Some((context, outs)) = outputs_on_engine(comm, outgoing) else { return Ok(false) };
    // It is the host that writes and reads which ids are held.
    let asked = parse(catalog, incoming.requests, &incoming.request_bytes);
    let asks_what_is_held = outgoing.lookups.iter().any(|lookup| lookup.plan.format.fills());
    if asks_what_is_held || asked.iter().any(|lookup| lookup.may_be_absent) {
        return Ok(false);
    }
    let stream = Stream::from_raw(raw_stream);
    let send_bytes = incoming.replies.len();
    let memory = match context.scratch(send_bytes + outgoing.replies.len(), stream) {
        Ok(memory) => memory,
        Err(error) => {
            fallback!("an exchange goes through the host, for want of room on the GPU: {error}");
            return Ok(false);
        }
    };
    let send = memory.address;
    let receive = send + send_bytes as u64;
    incoming.outcome = context.zero(send, send_bytes, stream).and_then(|()| {
        serve(catalog, asked, |store, rows, range| {
            let out = GpuTarget::bytes(send + range.start as u64, store.row_bytes_as(Form::Stored));
            store.read_to_gpu(&context, rows, &out, stream)
        })
    });
    if incoming.outcome.is_err() {
        return Ok(false);
    }

    let receive_bytes = &outgoing.reply_bytes;
    comm.all_to_all_on_gpu(send, &incoming.reply_bytes, receive, receive_bytes, raw_stream)?;
    if any_failed_on_gpu(&context, receive, receive_bytes, stream)? {
        return Err(share_failure(comm, Ok(())));
    }
    for (lookup, out) in outgoing.lookups.iter().zip(outs) {
        let replies = Vec::from_iter(lookup.replies.iter().map(|rows| receive + rows.start as u64));
        lookup.plan.assemble_on_gpu(
            catalog,
            &context,
            &lookup.plan.slots,
            &replies,
            &out,
            stream,
        )?;
    }
    Ok(true)
}

/// The context of the engine's GPU and each output, if all outputs are there.
fn outputs_on_engine(
    comm: &dyn Communicator,
    outgoing: &OutgoingRequests,
) -> Option<(Context, Vec<GpuTarget>)> {
    let mut engine_gpu = None;
    let mut outs = Vec::new();
    for lookup in &outgoing.lookups {
        match lookup.target {
            LookupTarget::Gpu(gpu, out) if Some(gpu.ordinal) == comm.gpu() => {
                engine_gpu = Some(gpu);
                outs.push(out);
            }
            _ => return None,
        }
    }
    Some((engine_gpu?.enter().ok()?, outs))
}

/// Reads the status of every reply with one launch, however many ranks there are.
fn any_failed_on_gpu(
    context: &Context,
    replies: u64,
    lengths: &[usize],
    stream: Stream,
) -> Result<bool> {
    let run = GpuRun { address: replies, rows: lengths.iter().sum::<usize>() / STATUS };
    let rows = Vec::from_iter(comm::parts(lengths).map(|reply| (reply.start / STATUS) as i64));
    let mut statuses = context.staging(lengths.len() * STATUS, stream)?;
    gather_runs(context, &[run], &rows, &GpuTarget::bytes(statuses.address, STATUS), stream)?;
    context.wait(stream)?;
    Ok(statuses.bytes_mut()[..lengths.len() * STATUS].iter().any(|&byte| byte != 0))
}
