//! The layout of the graph, the points that its nodes stand for, and the order of their costs.
//!
//! All links are in one array. Each node has a fixed number of slots there for each level that it
//! is on. Its links fill the first slots of a level, and [`NO_LINK`] the rest.

use std::ops::Range;

use crate::distance::{self, CostMetric};
use crate::error::{Result, ensure};
use crate::host::interrupt;
use crate::simd::InstructionSet;

/// Fills the slots after a node's last link. Faiss reads it as -1.
pub(super) const NO_LINK: u32 = u32::MAX;

/// What the nodes stand for: `values` is `[nodes][dim]`.
#[derive(Clone, Copy)]
pub(crate) struct Points<'a> {
    pub(crate) set: InstructionSet,
    pub(crate) metric: CostMetric,
    pub(crate) dim: usize,
    pub(crate) values: &'a [f32],
}

impl<'a> Points<'a> {
    pub(super) fn len(self) -> usize {
        self.values.len() / self.dim
    }

    pub(super) fn get(self, node: u32) -> &'a [f32] {
        &self.values[node as usize * self.dim..][..self.dim]
    }

    pub(super) fn costs(self, query: &[f32], nodes: &[u32], costs: &mut [f32]) {
        distance::costs_of_some(self.set, self.metric, query, self.values, nodes, costs);
    }
}

/// A cost as an integer with the same order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OrderedCost(u32);

impl OrderedCost {
    pub(crate) fn new(cost: f32) -> Self {
        let bits = cost.to_bits();
        Self(bits ^ ((bits as i32 >> 31) as u32 | 1 << 31))
    }

    pub(crate) fn get(self) -> f32 {
        f32::from_bits(self.0 ^ ((!self.0 as i32 >> 31) as u32 | 1 << 31))
    }
}

/// A node and its cost, which order as the pair (cost, node).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeCost(u64);

impl NodeCost {
    pub(super) fn new(cost: f32, node: u32) -> Self {
        Self(u64::from(OrderedCost::new(cost).0) << 32 | u64::from(node))
    }

    pub(crate) fn node(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn cost(self) -> f32 {
        OrderedCost((self.0 >> 32) as u32).get()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hnsw {
    /// That a new node's top level is each level. Only Faiss uses them, to add nodes.
    pub(crate) probabilities: Vec<f64>,
    /// How many of a node's slots come before each level's: `0, 2m, 3m, 4m...`.
    pub(crate) slots_below: Vec<u32>,
    /// How many levels each node is on.
    pub(crate) levels: Vec<u32>,
    /// Where each node's slots start in `links`, and then their end.
    pub(crate) offsets: Vec<usize>,
    pub(crate) links: Vec<u32>,
    /// A node on the top level.
    pub(crate) entry: u32,
    pub(crate) ef_construction: u32,
    /// The width of a search unless it is told otherwise.
    pub(crate) ef_search: u32,
}

impl Hnsw {
    /// The `m` of `HNSWm`.
    pub(crate) fn links_per_level(&self) -> usize {
        self.slots_below[1] as usize / 2
    }

    pub(crate) fn top_level(&self) -> usize {
        self.levels[self.entry as usize] as usize - 1
    }

    pub(super) fn slots(&self, node: u32, level: usize) -> Range<usize> {
        let first = self.offsets[node as usize];
        first + self.slots_below[level] as usize..first + self.slots_below[level + 1] as usize
    }

    pub(super) fn neighbours(&self, node: u32, level: usize) -> impl Iterator<Item = u32> {
        self.links[self.slots(node, level)].iter().copied().take_while(|&link| link != NO_LINK)
    }

    /// Checks a graph from a file, so that no walk can leave it.
    pub(crate) fn check(&self) -> Result<()> {
        let nodes = self.levels.len();
        let below = &self.slots_below;
        ensure!(
            below.len() >= 2 && below[0] == 0 && below.is_sorted_by(|a, b| a < b),
            BadFormat,
            "its graph's slots per level do not rise from 0"
        );
        ensure!(
            self.offsets.len() == nodes + 1
                && (self.offsets[0], self.offsets[nodes]) == (0, self.links.len()),
            BadFormat,
            "its graph's offsets do not span {nodes} nodes and {} links",
            self.links.len()
        );
        for (node, (&levels, ends)) in self.levels.iter().zip(self.offsets.windows(2)).enumerate() {
            let slots = below.get(levels as usize).filter(|_| levels > 0);
            ensure!(
                slots.is_some_and(|&slots| ends[1].checked_sub(ends[0]) == Some(slots as usize)),
                BadFormat,
                "node {node} of its graph is on {levels} levels, which does not fit its slots"
            );
        }
        ensure!(
            (self.entry as usize) < nodes,
            BadFormat,
            "its graph is entered at node {}, but has {nodes} nodes",
            self.entry as i32
        );
        for (node, &levels) in (0..).zip(&self.levels) {
            interrupt::check_at(node as usize)?;
            for level in 0..levels {
                // Every node is on level 0, which saves a cache miss for most links.
                let is_there =
                    |link: usize| link < nodes && (level == 0 || self.levels[link] > level);
                let mut links = self.links[self.slots(node, level as usize)].iter().copied();
                let stray = links.find(|&to| to != NO_LINK && !is_there(to as usize));
                ensure!(
                    stray.is_none(),
                    BadFormat,
                    "node {node} of its graph links to node {}, which is not on level {level}",
                    stray.unwrap_or_default() as i32
                );
            }
        }
        Ok(())
    }
}
