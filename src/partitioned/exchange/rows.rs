//! The last all-to-all of an exchange, which carries the rows: between hosts, or between GPUs.

use std::ffi::c_void;
use std::ops::Range;

use super::requests::Incoming;
use super::{Group, Outgoing, STATUS, WORD};
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::host::log::fallback;
use crate::partitioned::assemble::Target;
use crate::partitioned::{Partitioned, Table, count, starts};
use crate::table::{Form, GpuRun, gather_runs};

impl Partitioned {
    /// Calls `copy` with each table that is asked for, the local rows, and their place in the replies.
    fn serve(
        &self,
        (requests, request_bytes): (&[u8], &[usize]),
        mut copy: impl FnMut(&Table, &[i64], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (mut requests, mut at) = (requests, 0);
        for (rank, &bytes) in request_bytes.iter().enumerate() {
            let request = requests.split_off(..bytes).expect("the sizes add up");
            let mut words: &[i64] = bytemuck::cast_slice(&request[WORD..]);
            at += STATUS;
            while let &[position, ids, ref rest @ ..] = words {
                let (table, (ids, rest)) =
                    (&self.tables[position as usize], rest.split_at(ids as usize));
                let served = table.rows_for_peer(ids);
                let place = at..at + ids.len() * table.row_bytes();
                (words, at) = (rest, place.end.next_multiple_of(STATUS));
                (served.and_then(|rows| copy(table, &rows, place)))
                    .map_err(|error| error.about(format_args!("asked by rank {rank}")))?;
                count(&self.counters.served_rows, ids.len());
            }
        }
        Ok(())
    }

    /// Serves the requests, and leaves the other ranks' replies in `outgoing.replies`.
    pub(super) fn swap_on_host(
        &self,
        group: &Group,
        incoming: Incoming,
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let Incoming { requests, request_bytes, replies, reply_bytes, outcome } = incoming;
        let outcome = outcome.and_then(|()| {
            self.serve((requests, &request_bytes), |table, rows, place| {
                replies[place.end..place.end.next_multiple_of(STATUS)].fill(0);
                table.store.read(rows, Form::Stored, &mut replies[place])
            })
        });
        for at in starts(reply_bytes.iter().copied()) {
            replies[at..][..STATUS].fill(outcome.is_err().into());
        }
        group.comm.all_to_all(
            replies,
            &reply_bytes,
            &mut outgoing.replies,
            &outgoing.reply_bytes,
        )?;
        if starts(outgoing.reply_bytes.iter().copied())
            .into_iter()
            .any(|at| outgoing.replies[at] != 0)
        {
            return Err(group.failure(outcome));
        }
        Ok(())
    }

    /// Serves, swaps and assembles on the engine's GPU, if all outputs are there.
    ///
    /// `None` means that the swap is still to be made on the host, which also reports any failure.
    pub(super) fn finish_on_gpu(
        &self,
        group: &Group,
        incoming: &mut Incoming,
        outgoing: &Outgoing,
        raw_stream: *mut c_void,
    ) -> Option<Result<()>> {
        let on_engine = |lookup: &(_, Target)| match lookup.1 {
            Target::Gpu(gpu, out) if Some(gpu.ordinal) == group.comm.gpu() => Some((gpu, out)),
            _ => None,
        };
        let outs = outgoing.lookups.iter().map(on_engine).collect::<Option<Vec<_>>>()?;
        let context = outs.first()?.0.enter().ok()?;
        let (stream, sent) = (Stream::from_raw(raw_stream), incoming.replies.len());
        let memory = context.scratch(sent + outgoing.replies.len(), stream).inspect_err(|error| {
            fallback!("an exchange goes through the host, for want of room on the GPU: {error}");
        });
        let memory = memory.ok()?;
        let (send, receive) = (memory.address, memory.address + sent as u64);
        incoming.outcome = context.zero(send, sent, stream).and_then(|()| {
            self.serve((incoming.requests, &incoming.request_bytes), |table, rows, place| {
                let to = send + place.start as u64;
                table.store.read_to_gpu(&context, rows, Form::Stored, to, stream)
            })
        });
        incoming.outcome.as_ref().ok()?;

        let finish = || {
            let (mine, theirs) = (&incoming.reply_bytes, &outgoing.reply_bytes);
            group.comm.all_to_all_on_gpu(send, mine, receive, theirs, raw_stream)?;
            if any_failed(&context, receive, theirs, stream)? {
                return Err(group.failure(Ok(())));
            }
            for (((plan, _), places), (_, out)) in
                outgoing.lookups.iter().zip(&outgoing.places).zip(outs)
            {
                let replies = Vec::from_iter(places.iter().map(|rows| receive + rows.start as u64));
                plan.assemble_on_gpu(self, &context, &replies, out, stream)?;
            }
            Ok(())
        };
        Some(finish())
    }
}

/// Reads the status of every reply with one launch, however many ranks there are.
fn any_failed(context: &Context, replies: u64, sizes: &[usize], stream: Stream) -> Result<bool> {
    let run = GpuRun { address: replies, rows: sizes.iter().sum::<usize>() / STATUS };
    let rows = starts(sizes.iter().copied()).into_iter().map(|at| (at / STATUS) as i64);
    let mut statuses = context.staging(sizes.len() * STATUS, stream)?;
    gather_runs(context, &[run], STATUS, None, &Vec::from_iter(rows), statuses.address, stream)?;
    context.wait(stream)?;
    Ok(statuses.bytes_mut()[..sizes.len() * STATUS].iter().any(|&byte| byte != 0))
}
