//! The one-sided lookup: one call to each peer that has remote rows, answered in the background.
//!
//! Replies land in buffers of the [`Fetch`]'s own, and the caller's thread gathers the result from
//! them.

use std::sync::Arc;
use std::time::Duration;

use super::call::FetchCall;
use super::grpc::CallHandle;
use super::plan::LookupPlan;
use super::store::Partitioned;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Result, error};
use crate::fetch::{Fetch, PendingLookup, Replies, ReplySender};
use crate::host::scratch::Scratch;
use crate::table::GatherOptions;

impl Partitioned {
    /// Starts a lookup for which the other ranks need make no call. It fails if they have not all
    /// answered within `timeout`. Ids on a GPU are first copied to the host, in the order of
    /// `stream`.
    pub fn fetch<'a>(
        self: &Arc<Self>,
        table: &str,
        ids: impl Into<Input<'a>>,
        options: &GatherOptions,
        timeout: Duration,
        stream: Stream,
    ) -> Result<Fetch> {
        let ids = ids.into().named("ids").to_host(stream)?;
        self.ensure_open()?;
        let plan = LookupPlan::new(&self.catalog, table, ids.array(), options)?;
        let replies = Replies::new(plan.requests.len());
        let mut lookup = RemoteLookup { plan, calls: Vec::new(), parts: self.clone() };
        for request in 0..lookup.plan.requests.len() {
            let started = lookup.start_call(request, timeout, replies.sender(request));
            let call = started.inspect_err(|_| lookup.abort())?;
            lookup.calls.push(call);
        }
        Ok(Fetch::new(Box::new(lookup), replies))
    }
}

struct RemoteLookup {
    plan: LookupPlan,
    calls: Vec<CallHandle>,
    parts: Arc<Partitioned>,
}

impl RemoteLookup {
    /// Sends the plan's request with that number.
    fn start_call(
        &self,
        request: usize,
        timeout: Duration,
        sender: ReplySender,
    ) -> Result<CallHandle> {
        let catalog = &self.parts.catalog;
        let table = &catalog.tables[self.plan.table];
        let peer = &catalog.peers[self.plan.requests[request].peer].info;
        let ids = self.plan.ids_of(&self.plan.requests[request]);
        let address = peer.address.as_deref().ok_or_else(|| {
            error!(
                InvalidArgument,
                "table '{}': id {} is on rank {}, which is not mapped and listens on no address \
                 that this host can reach; give it one with listen, or use exchange",
                table.name,
                ids[0],
                peer.rank
            )
        })?;
        let call = FetchCall {
            rank: peer.rank,
            address,
            credentials: &self.parts.credentials,
            table: self.plan.table,
            row_bytes: table.stored_row_bytes(),
            ids,
            may_be_absent: self.plan.format.fills(),
            timeout,
        };
        self.parts.network.call(&call, move |rows| sender.send(rows))
    }
}

impl PendingLookup for RemoteLookup {
    fn check_output(&self, out: Output, stream: Stream) -> Result<()> {
        self.plan.target(&self.parts.catalog, out, stream).map(drop)
    }

    fn read(
        &self,
        wait: &dyn Fn() -> Result<Vec<Arc<Scratch>>>,
        out: Output,
        stream: Stream,
    ) -> Result<()> {
        let target = self.plan.target(&self.parts.catalog, out, stream)?;
        let replies = wait()?;
        let replies = Vec::from_iter(replies.iter().map(|rows| &rows[..]));
        self.plan.assemble(&self.parts.catalog, &replies, target, stream)
    }

    fn ensure_running(&self) -> Result<()> {
        // All calls run on one runtime, so the first speaks for them all.
        match self.calls.first() {
            Some(call) => call.ensure_running(),
            None => Ok(()),
        }
    }

    fn abort(&self) {
        self.calls.iter().for_each(CallHandle::abort);
    }

    fn abandon(&mut self) {
        std::mem::forget(std::mem::take(&mut self.calls));
    }
}
