//! Moves rows out of clusters that are over the cap, at close to the least cost.
//!
//! This is Bertsekas's auction for the transportation problem. Every cluster has a price, which
//! starts at 0. In a round, each cluster that is too full keeps its highest bids, and takes the
//! lowest of those as its price. The rows that it evicts then bid again, all at once. So the rows
//! that leave a cluster are those that lose least by going elsewhere.
//!
//! An auction can take very long to place its last rows, or many equal ones. So it is *closed*
//! after a fixed amount of work. From then on a row keeps the place that it has, and the others bid
//! for the places that are left. They come a few at a time, since a million equal rows would
//! otherwise all try each cluster in turn.
//!
//! Every decision is made from counts over all ranks, and from bids, which have one order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::bid::{self, Bid, Overflow};
use super::bidding::{Bidding, Candidates, Choice};
use crate::cluster::labelling::Labelling;
use crate::cluster::rows::RankRows;
use crate::comm::{self, Communicator};
use crate::distance::CostMetric;
use crate::error::{Result, error};
use crate::host::{interrupt, memory};
use crate::random::mix;

/// The auction closes after this many rounds, or this many evictions for each row.
const MOST_ROUNDS: usize = 256;
const MOST_EVICTIONS_PER_ROW: usize = 32;
/// Rows bid this many times the price at which they would leave, so the prices that they fight over
/// rise geometrically, at any scale of the data. It grows by 1 over the rounds: a low factor gives
/// better labels, and a high one ends a long fight.
const FIRST_OVERBID: f64 = 1.25;
/// After it has closed, about this many rows bid in a round at the least.
const LEAST_BIDDERS: usize = 256;

/// The most memory that a cap adds. A row has a label, a distance, its candidates and a choice, and
/// a place in five lists, two of which may be twice as long as they need be.
pub(in crate::cluster) const BYTES_PER_ROW: usize =
    8 + size_of::<Candidates>() + size_of::<Choice>() + 7 * 8;
pub(in crate::cluster) const BYTES_PER_CENTROID: usize = 512;

/// This rank's rows in one cluster.
#[derive(Clone, Default)]
struct Members {
    /// Of those that can still be evicted, with the lowest on top.
    bids: BinaryHeap<Reverse<Bid>>,
    /// The number of the others.
    settled: usize,
    /// Whether it has been too full. Until then, the rows that are nearest to it need no bids.
    contested: bool,
}

impl Members {
    fn add(&mut self, bid: Bid) -> Result<()> {
        let reserved = self.bids.try_reserve(1);
        reserved
            .map_err(|_| error!(OutOfMemory, "cannot allocate the bids of a cluster's rows"))?;
        self.bids.push(Reverse(bid));
        Ok(())
    }

    /// Takes out the rows that have made no bid, and passes each one's global number to `take`.
    fn remove_non_bidders(&mut self, mut take: impl FnMut(usize)) {
        self.bids.retain(|&Reverse(bid)| {
            if bid.is_none() {
                take(bid.row());
            }
            !bid.is_none()
        });
        self.shrink();
    }

    /// Many equal rows pass through one cluster after another, and must not leave room in each.
    fn shrink(&mut self) {
        if self.bids.capacity() > 2 * self.bids.len() + 8 {
            self.bids.shrink_to(self.bids.len() * 3 / 2);
        }
    }
}

/// What an auction is about.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub(super) rows: &'a RankRows,
    pub(super) comm: &'a dyn Communicator,
    pub(super) metric: CostMetric,
    /// At least the rows of all ranks, divided by the number of centroids.
    pub(super) cap: usize,
}

impl Problem<'_> {
    /// Collective. `labelling` has each row's nearest centroid, and is changed to keep the cap.
    pub(super) fn solve(self, centroids: &[f32], labelling: &mut Labelling) -> Result<()> {
        let mut auction = self.comm.agree(Auction::new(self, centroids, labelling))?;
        let most_evictions = MOST_EVICTIONS_PER_ROW * self.rows.total;
        let mut evictions = 0;
        for round in 0..MOST_ROUNDS {
            if !auction.count_rows()? {
                return Ok(());
            }
            evictions += auction.evict(Phase::Open)?;
            let overbid = FIRST_OVERBID + round as f64 / MOST_ROUNDS as f64;
            self.comm.agree(auction.take_bids(overbid))?;
            if evictions > most_evictions {
                break;
            }
        }
        auction.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    Closed,
}

struct Auction<'a> {
    problem: Problem<'a>,
    centroids: &'a [f32],
    labelling: &'a mut Labelling,
    members: Vec<Members>,
    prices: Vec<f64>,
    /// Each cluster's rows on all ranks, at the start of the round.
    sizes: Vec<i64>,
    candidates: Vec<Candidates>,
    /// The local numbers of the rows that bid next. It has room for all rows.
    bidders: Vec<usize>,
}

impl<'a> Auction<'a> {
    fn new(
        problem: Problem<'a>,
        centroids: &'a [f32],
        labelling: &'a mut Labelling,
    ) -> Result<Self> {
        let rows = problem.rows;
        let k = centroids.len() / rows.dim;
        let mut members = memory::filled(Members::default(), k, "the clusters")?;
        for (i, &label) in labelling.labels.iter().enumerate() {
            interrupt::check_at(i)?;
            members[label as usize].add(Bid::none(rows.first + i))?;
        }
        Ok(Self {
            problem,
            centroids,
            labelling,
            members,
            prices: memory::zeroed(k, "the clusters")?,
            sizes: memory::zeroed(k, "the clusters")?,
            candidates: memory::zeroed(rows.len, "the rows' bids")?,
            bidders: memory::with_capacity(rows.len, "the rows' bids")?,
        })
    }

    /// Collective. Starts a round, and returns whether any cluster is too full.
    fn count_rows(&mut self) -> Result<bool> {
        for (size, members) in self.sizes.iter_mut().zip(&self.members) {
            *size = (members.settled + members.bids.len()) as i64;
        }
        for sizes in self.sizes.chunks_mut(comm::BLOCK) {
            self.problem.comm.sum(sizes)?;
        }
        Ok(self.sizes.iter().any(|&size| size as usize > self.problem.cap))
    }

    /// Collective. Makes bidders of the rows that must leave, and returns their number on all
    /// ranks.
    fn evict(&mut self, phase: Phase) -> Result<usize> {
        let Problem { rows, comm, .. } = self.problem;
        let mut overflows = comm.agree(self.take_lowest_bids(phase))?;
        bid::find_thresholds(comm, &mut overflows)?;
        for overflow in &overflows {
            let (evicted, kept) =
                overflow.lowest.split_at(overflow.count_under(overflow.threshold));
            self.bidders.extend(evicted.iter().map(|bid| bid.row() - rows.first));
            let members = &mut self.members[overflow.label];
            members.bids.extend(kept.iter().copied().map(Reverse));
            members.shrink();
            self.prices[overflow.label] = overflow.threshold.amount();
        }
        Ok(overflows.iter().map(|overflow| overflow.excess).sum())
    }

    /// Takes from each cluster that is too full the bids that it may have to evict.
    fn take_lowest_bids(&mut self, phase: Phase) -> Result<Vec<Overflow>> {
        let Problem { rows, cap, .. } = self.problem;
        let mut overflows = Vec::new();
        for (label, (members, &size)) in self.members.iter_mut().zip(&self.sizes).enumerate() {
            let excess = (size as usize).saturating_sub(cap);
            if excess == 0 {
                continue;
            }
            if !std::mem::replace(&mut members.contested, true) {
                if phase == Phase::Open {
                    // Its rows bid first. It evicts in the next round, if it is still too full.
                    members.remove_non_bidders(|row| self.bidders.push(row - rows.first));
                    continue;
                }
                // They fitted in the first round, so the newcomers are at least the excess.
                let mut stayers = 0;
                members.remove_non_bidders(|_| stayers += 1);
                members.settled += stayers;
            }
            let count = members.bids.len().min(excess + 1);
            let mut lowest = memory::with_capacity(count, "the rows' bids")?;
            for step in 0..count {
                interrupt::check_at(step + 1)?;
                lowest.extend(members.bids.pop().map(|Reverse(bid)| bid));
            }
            memory::reserve(&mut overflows, 1, "the clusters")?;
            overflows.push(Overflow { label, excess, lowest, threshold: Bid::none(0) });
        }
        Ok(overflows)
    }

    /// Puts each bidder into the cluster that it chooses.
    fn take_bids(&mut self, overbid: f64) -> Result<()> {
        let Problem { rows, metric, .. } = self.problem;
        self.bidders.sort_unstable();
        let bidding =
            Bidding { rows, metric, centroids: self.centroids, prices: &self.prices, overbid };
        let choices = bidding.choose(&self.bidders, &mut self.candidates)?;
        for (step, (i, choice)) in self.bidders.drain(..).zip(choices).enumerate() {
            interrupt::check_at(step)?;
            self.members[choice.label as usize].add(choice.bid)?;
            self.labelling.labels[i] = choice.label;
            self.labelling.distances[i] = metric.orient(choice.cost);
        }
        Ok(())
    }

    /// Collective. Ends a round of the closed auction, and returns how many rows it has evicted.
    fn settle(&mut self) -> Result<usize> {
        self.count_rows()?;
        let evicted = self.evict(Phase::Closed)?;
        for (label, members) in self.members.iter_mut().enumerate() {
            members.settled += std::mem::take(&mut members.bids).len();
            if self.sizes[label] as usize >= self.problem.cap {
                self.prices[label] = f64::INFINITY;
            }
        }
        Ok(evicted)
    }

    /// Collective. Closes the auction, and places the rows that are left.
    ///
    /// They wait in a queue, in a random order. Twice as many bid in a round as the last round has
    /// placed, so the work stays in proportion to the rows.
    fn finish(mut self) -> Result<()> {
        let Problem { rows, comm, cap, .. } = self.problem;
        let queued = self.settle()?;
        let ticket = |i: usize| u128::from(mix((rows.first + i) as u64));
        let mut queue = comm.agree(memory::collect(self.bidders.drain(..), "the rows' bids"))?;
        queue.sort_unstable_by_key(|&i| Reverse(ticket(i)));
        // Rows with a ticket under this have left the queue.
        let mut called = 0;
        let mut unplaced = queued;
        let mut evicted = 0;
        let mut wanted_bidders = cap;
        while unplaced > 0 {
            let newcomers = wanted_bidders.max(LEAST_BIDDERS).saturating_sub(evicted);
            called += ((newcomers as u128) << u64::BITS) / queued as u128;
            while let Some(i) = queue.pop_if(|i| ticket(*i) < called) {
                self.bidders.push(i);
            }
            comm.agree(self.take_bids(1.0))?;
            evicted = self.settle()?;
            let placed: usize = self.sizes.iter().map(|&size| cap.min(size as usize)).sum();
            wanted_bidders = 2 * (unplaced - (rows.total - placed));
            unplaced = rows.total - placed;
        }
        Ok(())
    }
}
