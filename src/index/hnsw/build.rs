//! Builds the graph in batches whose sizes depend on nothing but the nodes before them.
//!
//! The nodes of a batch search the graph as it stood before the batch, all at once. Then each node
//! that they chose takes in its new neighbours. No step reads what another of its kind writes.

use std::collections::HashSet;

use super::graph::{Hnsw, NO_LINK, NodeCost, Points};
use super::search::HnswSearcher;
use crate::cluster;
use crate::error::{Result, error};
use crate::host::{interrupt, memory, parallel};
use crate::index::sort;
use crate::random::mix;

/// Faiss's defaults.
const EF_CONSTRUCTION: usize = 40;
const EF_SEARCH: usize = 16;
/// A batch's nodes cannot find each other, so it is at most this fraction of the graph so far.
const BATCH_DIVISOR: usize = 64;
const MAX_BATCH: usize = 1 << 14;
/// Nodes or rows of links in a task.
const TASK: usize = 16;

/// `from` should link to `to` on `level`. Sorting brings each row of links together, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    from: u32,
    level: u32,
    to: NodeCost,
}

impl Hnsw {
    /// A graph over at least one point, with `2 * links` slots on level 0 and `links` above.
    ///
    /// A point that repeats an earlier one is left without links. No row goes to its list, and a
    /// walk would find such points in place of the first, or be caught among them.
    pub(crate) fn build(points: Points, links: usize) -> Result<Self> {
        let nodes = distinct(points)?;
        // Levels fall as the hash rises. This also scatters centroids that come sorted by region.
        let order = sort::by_random_key(&nodes, u64::MAX, hash)?;
        let mut graph = Self::unlinked(points.len(), links, &order)?;
        let mut done = 1;
        while done < order.len() {
            let end = order.len().min(done + (done / BATCH_DIVISOR).clamp(1, MAX_BATCH));
            let mut edges = graph.choose_neighbours(points, &order[done..end])?;
            graph.add(points, &edges)?;
            for Edge { from, to, .. } in &mut edges {
                (*from, *to) = (to.node(), NodeCost::new(to.cost(), *from));
            }
            edges.sort_unstable();
            graph.add(points, &edges)?;
            done = end;
        }
        graph.connect(points, &nodes)?;
        Ok(graph)
    }

    /// Nodes that are not in `order` stay on level 0. Its first is the entry.
    fn unlinked(nodes: usize, links: usize, order: &[u32]) -> Result<Self> {
        let m = links as f64;
        let chances = std::iter::successors(Some(1.0 - 1.0 / m), |chance| Some(chance / m));
        let probabilities: Vec<_> =
            chances.map(|chance| f64::from(chance as f32)).take_while(|&p| p >= 1e-9).collect();
        let above = (2..probabilities.len() + 2).map(|levels| (levels * links) as u32);
        let slots_below: Vec<_> = std::iter::once(0).chain(above).collect();
        let mut levels = memory::filled(1, nodes, "the graph's nodes")?;
        for &node in order {
            // One node in `links` of each level is also on the next.
            let count = (u64::MAX / hash(node).max(1)).ilog(links as u64) + 1;
            levels[node as usize] = count.min(probabilities.len() as u32);
        }
        let mut offsets = memory::zeroed(nodes + 1, "the graph's nodes")?;
        for node in 0..nodes {
            offsets[node + 1] = offsets[node] + slots_below[levels[node] as usize] as usize;
        }
        let links = memory::filled(NO_LINK, offsets[nodes], "the graph's links")?;
        let ef_construction = EF_CONSTRUCTION as u32;
        let ef_search = EF_SEARCH as u32;
        Ok(Self {
            probabilities,
            slots_below,
            levels,
            offsets,
            links,
            entry: order[0],
            ef_construction,
            ef_search,
        })
    }

    /// The edges from each new node, row by row. The rows are in no fixed order.
    fn choose_neighbours(&self, points: Points, batch: &[u32]) -> Result<Vec<Edge>> {
        let start = || Ok((HnswSearcher::new(points.len())?, Vec::new(), Vec::new()));
        let states =
            parallel::fold(batch.chunks(TASK), start, |(searcher, kept, edges), nodes| {
                for &from in nodes {
                    let point = points.get(from);
                    let levels = self.levels[from as usize];
                    let mut start = searcher.descend(self, points, point, levels as usize - 1)?;
                    for level in (0..levels as usize).rev() {
                        let found =
                            searcher.explore(self, points, point, start, level, EF_CONSTRUCTION)?;
                        start = found[0];
                        select(points, found, self.slots(from, level).len(), kept);
                        let chosen =
                            found.iter().filter(|candidate| kept.contains(&candidate.node()));
                        memory::reserve(edges, kept.len(), "the graph's links")?;
                        edges.extend(chosen.map(|&to| Edge { from, level: level as u32, to }));
                    }
                }
                Ok(())
            })?;
        memory::collect(states.into_iter().flat_map(|state| state.2), "the graph's links")
    }

    /// Adds edges, of which each row's are together, and thins out the rows that overflow.
    fn add(&mut self, points: Points, edges: &[Edge]) -> Result<()> {
        let mut crowded = Vec::new();
        for row in edges.chunk_by(|a, b| (a.from, a.level) == (b.from, b.level)) {
            let slots = self.slots(row[0].from, row[0].level as usize);
            let slots = &mut self.links[slots];
            let used = slots.partition_point(|&link| link != NO_LINK);
            match slots.get_mut(used..used + row.len()) {
                Some(free) => free.iter_mut().zip(row).for_each(|(slot, e)| *slot = e.to.node()),
                None => {
                    memory::reserve(&mut crowded, 1, "the graph's links")?;
                    crowded.push(row);
                }
            }
        }
        let start = || Ok((Vec::new(), Vec::new(), Vec::new()));
        let thinned =
            parallel::fold(crowded.chunks(TASK), start, |(costs, candidates, rows), task| {
                for edges in task {
                    let from = edges[0].from;
                    let level = edges[0].level as usize;
                    let slots = self.slots(from, level);
                    let mut row = memory::with_capacity(slots.len(), "the graph's links")?;
                    row.extend(self.neighbours(from, level));
                    costs.resize(row.len(), 0.0);
                    points.costs(points.get(from), &row, costs);
                    candidates.clear();
                    candidates.extend(
                        costs.iter().zip(&row).map(|(&cost, &node)| NodeCost::new(cost, node)),
                    );
                    candidates.extend(edges.iter().map(|edge| edge.to));
                    candidates.sort_unstable();
                    select(points, candidates, slots.len(), &mut row);
                    row.resize(slots.len(), NO_LINK);
                    memory::reserve(rows, 1, "the graph's links")?;
                    rows.push((slots, row));
                }
                Ok(())
            })?;
        for (slots, row) in thinned.into_iter().flat_map(|state| state.2) {
            self.links[slots].copy_from_slice(&row);
        }
        Ok(())
    }

    /// Thinning can leave a node with no way to it, and its list would never be searched. Gives
    /// each such node a link from a near one that can be reached.
    fn connect(&mut self, points: Points, nodes: &[u32]) -> Result<()> {
        let mut reached: Vec<bool> = memory::zeroed(points.len(), "the graph's nodes")?;
        let mut searcher = HnswSearcher::new(points.len())?;
        self.mark_from(self.entry, &mut reached)?;
        for &node in nodes {
            if reached[node as usize] {
                continue;
            }
            interrupt::check()?;
            let found = searcher.search(self, points, points.get(node), EF_CONSTRUCTION)?.iter();
            let near =
                found.map(|candidate| candidate.node()).filter(|&near| reached[near as usize]);
            let is_full = |&near: &u32| self.links[self.slots(near, 0).end - 1] != NO_LINK;
            let from = near.min_by_key(is_full).unwrap_or(self.entry);
            // A displaced link is kept as a way through the node. If that displaces one of the
            // node's own, nothing that is reached has relied on it.
            let displaced = self.force_link(from, node);
            if displaced != NO_LINK && self.neighbours(node, 0).all(|to| to != displaced) {
                self.force_link(node, displaced);
            }
            self.mark_from(node, &mut reached)?;
        }
        Ok(())
    }

    /// Puts a link in the first free slot on level 0, or else the last. Returns what was there.
    fn force_link(&mut self, from: u32, to: u32) -> u32 {
        let slots = self.slots(from, 0);
        let slot = (slots.start + self.neighbours(from, 0).count()).min(slots.end - 1);
        std::mem::replace(&mut self.links[slot], to)
    }

    fn mark_from(&self, node: u32, reached: &mut [bool]) -> Result<()> {
        let mut stack = vec![node];
        reached[node as usize] = true;
        while let Some(from) = stack.pop() {
            interrupt::check_at(from as usize)?;
            memory::reserve(&mut stack, self.slots(from, 0).len(), "the graph's nodes")?;
            let is_new = |to: &u32| !std::mem::replace(&mut reached[*to as usize], true);
            stack.extend(self.neighbours(from, 0).filter(is_new));
        }
        Ok(())
    }
}

/// The nodes, ascending, whose points equal that of no lower node.
fn distinct(points: Points) -> Result<Vec<u32>> {
    let mut nodes = memory::with_capacity(points.len(), "the graph's nodes")?;
    let mut seen = HashSet::new();
    seen.try_reserve(points.len())
        .map_err(|_| error!(OutOfMemory, "cannot allocate the fingerprints of the centroids"))?;
    for node in 0..points.len() {
        interrupt::check_at(node * points.dim.next_power_of_two())?;
        if seen.insert(cluster::fingerprint(points.get(node as u32))) {
            nodes.push(node as u32);
        }
    }
    Ok(nodes)
}

/// A bijection, so that it orders the nodes.
fn hash(node: u32) -> u64 {
    mix((u64::from(node) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Keeps all `candidates` if they fit in `slots`. Otherwise it goes through them, best first, and
/// drops each that a kept one is nearer to than their owner: a walk gets there by that.
fn select(points: Points, candidates: &[NodeCost], slots: usize, kept: &mut Vec<u32>) {
    kept.clear();
    for candidate in candidates {
        let point = points.get(candidate.node());
        let covers = |some: &[u32]| {
            let costs = &mut [0.0; 4][..some.len()];
            points.costs(point, some, costs);
            costs.iter().any(|&cost| cost < candidate.cost())
        };
        if candidates.len() <= slots || kept.len() < slots && !kept.chunks(4).any(covers) {
            kept.push(candidate.node());
        }
    }
}
