//! The rows' side of the auction: which cluster a row bids for, and how much.
//!
//! A row's *total* for a cluster is its weight times its canonical cost, plus the cluster's price.
//! It bids for the cluster with the least total. Comparing a row with every centroid is slow, so
//! the row remembers its few best clusters. Prices only rise, so no other cluster's total can
//! later be under the least that the others had then.

use bytemuck::Zeroable;

use super::bid::Bid;
use crate::cluster::rows::RankRows;
use crate::distance::{self, CostMetric};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::random::mix;

/// The clusters that a row remembers.
const REMEMBERED: usize = 8;
/// The centroid values that stay in the first-level cache while a block of rows goes past them.
const TILE_VALUES: usize = 1 << 12;

/// A row's best clusters when it was last compared with all. Zeros before that.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Candidates {
    count: usize,
    labels: [u32; REMEMBERED],
    costs: [f32; REMEMBERED],
    /// No other cluster has a lower total.
    floor: f64,
}

/// Where a row wants to go.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Choice {
    pub(super) label: u32,
    pub(super) cost: f32,
    pub(super) bid: Bid,
}

/// A cluster as one row sees it. The least is best, by these fields in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Preference {
    total: f64,
    price: f64,
    /// It decides for a row of weight 0.
    cost: f32,
    /// Spreads equal rows over equal centroids.
    lot: u32,
    label: u32,
}

impl Preference {
    const WORST: Self = Self {
        total: f64::INFINITY,
        price: f64::INFINITY,
        cost: f32::INFINITY,
        lot: u32::MAX,
        label: u32::MAX,
    };
}

/// A row's best clusters so far, from the best on. The last gives the floor.
type Ranking = [Preference; REMEMBERED + 1];

/// One thread's working memory.
struct BidScratch {
    values: Vec<f32>,
    costs: Vec<f32>,
    rankings: Vec<Ranking>,
}

/// What rows choose by in one round.
pub(super) struct Bidding<'a> {
    pub(super) rows: &'a RankRows,
    pub(super) metric: CostMetric,
    pub(super) centroids: &'a [f32],
    /// Infinite for a cluster that takes no more rows. At least one is finite.
    pub(super) prices: &'a [f64],
    /// A row bids this many times the price at which it would leave.
    pub(super) overbid: f64,
}

impl Bidding<'_> {
    /// The choice of each of `bidders`, which are local numbers and ascend. `candidates` are those
    /// of all this rank's rows.
    pub(super) fn choose(
        &self,
        bidders: &[usize],
        mut candidates: &mut [Candidates],
    ) -> Result<Vec<Choice>> {
        let dim = self.rows.dim;
        let per_task = ((1 << 25) / self.centroids.len()).clamp(1, 256).min(self.rows.block_rows());
        let mut choices = memory::zeroed(bidders.len(), "the rows' bids")?;
        let mut next = 0;
        let tasks = bidders.chunks(per_task).map(|bidders| {
            let end = bidders[bidders.len() - 1] + 1;
            let first = std::mem::replace(&mut next, end);
            let own = candidates.split_off_mut(..end - first).unwrap_or_default();
            (bidders, &mut own[bidders[0] - first..])
        });
        let start = || {
            Ok(BidScratch {
                values: memory::zeroed(per_task * dim, "a block of rows")?,
                costs: memory::zeroed(self.tile_centroids(), "distances")?,
                rankings: Vec::with_capacity(per_task),
            })
        };
        let tasks = tasks.zip(choices.chunks_mut(per_task));
        parallel::fold(tasks, start, |scratch, ((bidders, candidates), choices)| {
            let mut stale = Vec::new();
            let mut unfilled = Vec::new();
            for (&i, slot) in bidders.iter().zip(choices) {
                match self.choose_among(i, &candidates[i - bidders[0]]) {
                    Some(choice) => *slot = choice,
                    None => {
                        stale.push(i);
                        unfilled.push(slot);
                    }
                }
            }
            self.rank_all_clusters(&stale, scratch)?;
            for ((i, slot), ranking) in stale.into_iter().zip(unfilled).zip(&scratch.rankings) {
                let candidates = &mut candidates[i - bidders[0]];
                *candidates = Candidates {
                    count: self.prices.len().min(REMEMBERED),
                    labels: std::array::from_fn(|place| ranking[place].label),
                    costs: std::array::from_fn(|place| ranking[place].cost),
                    floor: ranking[REMEMBERED].total,
                };
                *slot = self.choice(i, ranking[0], ranking[1].total);
            }
            Ok(())
        })?;
        Ok(choices)
    }

    /// None if a cluster that the row does not remember may be better than those that it does.
    fn choose_among(&self, i: usize, candidates: &Candidates) -> Option<Choice> {
        if candidates.count == 0 {
            return None;
        }
        let weight = self.rows.weight(i).into();
        let mut best = Preference::WORST;
        let mut second = candidates.floor;
        for (&label, &cost) in candidates.labels[..candidates.count].iter().zip(&candidates.costs) {
            let mut other = self.preference(i, weight, label as usize, cost);
            if other < best {
                std::mem::swap(&mut other, &mut best);
            }
            second = second.min(other.total);
        }
        (best.total <= candidates.floor).then(|| self.choice(i, best, second))
    }

    /// `second` is the total of the next best cluster, or less.
    fn choice(&self, i: usize, best: Preference, second: f64) -> Choice {
        let leaves_at = best.price + (second - best.total);
        let bid = Bid::new(leaves_at * self.overbid, best.price, self.rows.first + i);
        Choice { label: best.label, cost: best.cost, bid }
    }

    #[inline]
    fn preference(&self, i: usize, weight: f64, label: usize, cost: f32) -> Preference {
        let price = self.prices[label];
        let row = (self.rows.first + i) as u64;
        Preference {
            total: weight * f64::from(cost) + price,
            price,
            cost,
            lot: mix(row.rotate_left(32) ^ label as u64) as u32,
            label: label as u32,
        }
    }

    fn tile_centroids(&self) -> usize {
        (TILE_VALUES / self.rows.dim).max(1).next_multiple_of(4)
    }

    /// Leaves a ranking in `scratch` for each of these rows.
    fn rank_all_clusters(&self, stale: &[usize], scratch: &mut BidScratch) -> Result<()> {
        let RankRows { set, dim, .. } = *self.rows;
        let BidScratch { values, costs, rankings } = scratch;
        rankings.clear();
        if stale.is_empty() {
            return Ok(());
        }
        rankings.resize(stale.len(), [Preference::WORST; _]);
        let values = &mut values[..stale.len() * dim];
        self.rows.copy(stale.iter().copied(), values)?;
        for tile in parallel::ranges(self.prices.len(), self.tile_centroids()) {
            let centroids = &self.centroids[tile.start * dim..tile.end * dim];
            let prices = &self.prices[tile.clone()];
            let costs = &mut costs[..tile.len()];
            for ((&i, row), ranking) in stale.iter().zip(values.chunks(dim)).zip(&mut *rankings) {
                distance::costs_of_all(set, self.metric, row, centroids, costs);
                let weight = f64::from(self.rows.weight(i));
                for (label, (&cost, price)) in (tile.start..).zip(costs.iter().zip(prices)) {
                    if weight * f64::from(cost) + price <= ranking[REMEMBERED].total {
                        insert(ranking, self.preference(i, weight, label, cost));
                    }
                }
            }
        }
        Ok(())
    }
}

/// Puts `new` in its place, unless it is worse than all.
fn insert(ranking: &mut Ranking, new: Preference) {
    let mut place = ranking.len();
    while place > 0 && new < ranking[place - 1] {
        if place < ranking.len() {
            ranking[place] = ranking[place - 1];
        }
        place -= 1;
    }
    if let Some(slot) = ranking.get_mut(place) {
        *slot = new;
    }
}
