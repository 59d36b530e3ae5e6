//! The lookups of an exchange when the host plans them, from their ids to their outputs.

use std::ops::Range;

use super::messages::{ExchangeLookup, OutgoingMessages, TableRequest};
use crate::cuda::{Context, Stream};
use crate::error::Result;
use crate::partitioned::assemble::LookupTarget;
use crate::partitioned::catalog::Catalog;
use crate::partitioned::plan::LookupPlan;

struct PlannedLookup<'a> {
    plan: LookupPlan,
    target: LookupTarget<'a>,
    /// For each of the plan's requests, where its rows will be among the replies.
    replies: Vec<Range<usize>>,
}

/// All that a rank can do and allocate before it hears from the others.
pub(super) struct PlannedExchange<'a> {
    lookups: Vec<PlannedLookup<'a>>,
    pub(super) messages: OutgoingMessages,
}

impl<'a> PlannedExchange<'a> {
    pub(super) fn new(
        catalog: &Catalog,
        ranks: usize,
        given: Vec<ExchangeLookup<'a>>,
        stream: Stream,
    ) -> Result<Self> {
        let mut lookups = Vec::new();
        let mut requests = Vec::new();
        for ExchangeLookup { name, ids, options, out } in given {
            let plan = LookupPlan::new(catalog, name, ids.to_host(stream)?.array(), &options)?;
            let target = plan.target(catalog, out, stream)?;
            requests.extend(plan.requests.iter().map(|request| TableRequest {
                rank: catalog.peers[request.peer].info.rank,
                table: plan.table,
                may_be_absent: plan.format.fills(),
                count: request.ids.len(),
            }));
            lookups.push(PlannedLookup { plan, target, replies: Vec::new() });
        }
        let (mut messages, placed) = OutgoingMessages::new(catalog, ranks, &requests)?;
        let mut placed = placed.into_iter();
        for PlannedLookup { plan, replies, .. } in &mut lookups {
            for (request, place) in plan.requests.iter().zip(&mut placed) {
                let ids = bytemuck::cast_slice(plan.ids_of(request));
                messages.requests[place.ids].copy_from_slice(ids);
                replies.push(place.reply);
            }
        }
        Ok(Self { lookups, messages })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lookups.is_empty()
    }

    /// Whether all outputs are on that GPU, and the host need not read which ids the replies hold.
    pub(super) fn can_assemble_on(&self, ordinal: i32) -> bool {
        self.lookups.iter().all(|PlannedLookup { plan, target, .. }| {
            let is_there = matches!(target, LookupTarget::Gpu(gpu, _) if gpu.ordinal == ordinal);
            is_there && !plan.format.fills()
        })
    }

    /// Fills the outputs from the replies on the host.
    pub(super) fn assemble(self, catalog: &Catalog, stream: Stream) -> Result<()> {
        for lookup in self.lookups {
            let replies = lookup.replies.into_iter().map(|rows| &self.messages.replies[rows]);
            lookup.plan.assemble(catalog, &Vec::from_iter(replies), lookup.target, stream)?;
        }
        Ok(())
    }

    /// The same from replies at an address on a GPU that it [can assemble on](Self::can_assemble_on).
    pub(super) fn assemble_on_gpu(
        &self,
        catalog: &Catalog,
        context: &Context,
        address: u64,
        stream: Stream,
    ) -> Result<()> {
        for PlannedLookup { plan, target, replies } in &self.lookups {
            let LookupTarget::Gpu(_, out) = target else { unreachable!("the caller has checked") };
            let replies = Vec::from_iter(replies.iter().map(|rows| address + rows.start as u64));
            plan.assemble_on_gpu(catalog, context, &plan.slots, &replies, out, stream)?;
        }
        Ok(())
    }
}
