//! The last all-to-all of an exchange, which carries the rows: between hosts, or between GPUs.
//!
//! Each rank reads the rows that the others ask for into its replies, as they are stored. A rank
//! that cannot do that on its GPU answers the same collective from the host.

use std::ffi::c_void;
use std::ops::Range;

use super::messages::{OutgoingRequests, STATUS, WORD, any_failed, share_failure};
use super::requests::IncomingRequests;
use crate::comm::{self, Communicator};
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::partitioned::assemble::LookupTarget;
use crate::partitioned::catalog::Catalog;
use crate::table::{Form, GpuRun, Store, gather_runs};

/// Calls `read` with each store that is asked for, its rows, and their range in the replies.
fn serve(
    catalog: &Catalog,
    requests: &[u8],
    request_bytes: &[usize],
    mut read: impl FnMut(&Store, &[i64], Range<usize>) -> Result<()>,
) -> Result<()> {
    let mut at = 0;
    for (rank, request) in comm::parts(request_bytes).enumerate() {
        let mut words: &[i64] = bytemuck::cast_slice(&requests[request][WORD..]);
        at += STATUS;
        while let &[position, count, ref rest @ ..] = words {
            let table = &catalog.tables[position as usize];
            let (ids, later) = rest.split_at(count as usize);
            let end = at + ids.len() * table.stored_row_bytes();
            table
                .rows_for_peer(ids)
                .and_then(|rows| read(&table.store, &rows, at..end))
                .map_err(|error| error.about(format_args!("asked by rank {rank}")))?;
            catalog.counters.served.add(ids.len());
            words = later;
            at = end.next_multiple_of(STATUS);
        }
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
        serve(catalog, requests, &request_bytes, |store, rows, range| {
            replies[range.end..range.end.next_multiple_of(STATUS)].fill(0);
            store.read(rows, Form::Stored, &mut replies[range])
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
        serve(catalog, incoming.requests, &incoming.request_bytes, |store, rows, range| {
            store.read_to_gpu(&context, rows, Form::Stored, send + range.start as u64, stream)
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
        lookup.plan.assemble_on_gpu(catalog, &context, &replies, out, stream)?;
    }
    Ok(true)
}

/// The context of the engine's GPU and the address of each output, if all outputs are there.
fn outputs_on_engine(
    comm: &dyn Communicator,
    outgoing: &OutgoingRequests,
) -> Option<(Context, Vec<u64>)> {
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
    gather_runs(context, &[run], STATUS, None, &rows, statuses.address, stream)?;
    context.wait(stream)?;
    Ok(statuses.bytes_mut()[..lengths.len() * STATUS].iter().any(|&byte| byte != 0))
}
