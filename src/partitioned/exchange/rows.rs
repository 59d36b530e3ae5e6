//! The last all-to-all of an exchange, on the host. It carries the rows.
//!
//! Each rank reads the rows that the others ask for into its replies, as they are stored.

use super::messages::{OutgoingMessages, PlacedRequest, STATUS, any_failed, share_failure};
use super::requests::IncomingRequests;
use crate::comm::{self, Communicator};
use crate::error::Result;
use crate::partitioned::catalog::Catalog;
use crate::table::ABSENT;

/// Writes the reply to one request.
fn serve(
    catalog: &Catalog,
    placed: &PlacedRequest,
    requests: &[u8],
    replies: &mut [u8],
) -> Result<()> {
    let PlacedRequest { request, ids, reply, .. } = placed;
    let table = &catalog.tables[request.table];
    let ids = bytemuck::cast_slice(&requests[ids.clone()]);
    let rows = table.rows_for_peer(ids, request.may_be_absent)?;
    replies[reply.end..reply.end.next_multiple_of(STATUS)].fill(0);
    let (out, held) = replies[reply.clone()].split_at_mut(rows.len() * table.stored_row_bytes());
    for (held, &row) in held.iter_mut().zip(&rows) {
        *held = u8::from(row != ABSENT);
    }
    table.store.read_found(&rows, out)?;
    catalog.counters.served.add(rows.len());
    Ok(())
}

/// Serves the requests, and leaves the other ranks' replies in `outgoing.replies`.
pub(super) fn swap_on_host(
    comm: &dyn Communicator,
    catalog: &Catalog,
    incoming: IncomingRequests,
    outgoing: &mut OutgoingMessages,
) -> Result<()> {
    let IncomingRequests { sizes, requests, replies, rows_vote, outcome, .. } = incoming;
    let outcome = outcome.and_then(|()| {
        sizes.parse(catalog, requests).iter().try_for_each(|placed| {
            serve(catalog, placed, requests, replies)
                .map_err(|error| error.about(format_args!("asked by rank {}", placed.request.rank)))
        })
    });
    for reply in comm::parts(&sizes.reply_bytes) {
        replies[reply][..STATUS].fill(outcome.is_err().into());
    }
    let expected = &outgoing.sizes.reply_bytes;
    rows_vote.cast(comm, false)?;
    comm.all_to_all(replies, &sizes.reply_bytes, &mut outgoing.replies, expected)?;
    if any_failed(&outgoing.replies, expected) {
        return Err(share_failure(comm, outcome));
    }
    Ok(())
}
