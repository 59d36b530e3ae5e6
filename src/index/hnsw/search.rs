//! Searches the graph: greedily down the upper levels, then best first along one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::graph::{Hnsw, NodeCost, Points};
use crate::error::{Result, error};
use crate::host::{interrupt, memory, parallel};
use crate::simd::copy::prefetch;

const PURPOSE: &str = "a search of the graph";
/// The nodes whose links are followed between looks for an interrupt.
const STEPS_PER_CHECK: usize = 1 << 10;

/// One thread's working memory.
pub(crate) struct HnswSearcher {
    /// A bit for each node, set for those in `seen`.
    visited: Vec<u64>,
    seen: Vec<u32>,
    costs: Vec<f32>,
    /// Found, but their links not yet followed.
    open: BinaryHeap<Reverse<NodeCost>>,
    best: Vec<NodeCost>,
}

impl HnswSearcher {
    /// For graphs of up to `nodes` nodes.
    pub(crate) fn new(nodes: usize) -> Result<Self> {
        let visited = memory::zeroed(nodes.div_ceil(64), PURPOSE)?;
        Ok(Self {
            visited,
            seen: Vec::new(),
            costs: Vec::new(),
            open: BinaryHeap::new(),
            best: Vec::new(),
        })
    }

    /// The best nodes that it finds, best first: at least one, and at most `ef`.
    pub(crate) fn search(
        &mut self,
        graph: &Hnsw,
        points: Points,
        query: &[f32],
        ef: usize,
    ) -> Result<&[NodeCost]> {
        let start = self.descend(graph, points, query, 0)?;
        self.explore(graph, points, query, start, 0, ef)
    }

    /// Where to start on `level`.
    pub(super) fn descend(
        &mut self,
        graph: &Hnsw,
        points: Points,
        query: &[f32],
        level: usize,
    ) -> Result<NodeCost> {
        let mut cost = [0.0];
        points.costs(query, &[graph.entry], &mut cost);
        let mut best = NodeCost::new(cost[0], graph.entry);
        // A node that has lost once cannot win on a lower level, so the marks stay.
        self.restart(best);
        for level in (level + 1..=graph.top_level()).rev() {
            while let Some(better) = self
                .step(graph, points, query, best, level)?
                .min()
                .filter(|candidate| *candidate < best)
            {
                best = better;
            }
        }
        Ok(best)
    }

    /// The best `ef` nodes that can be found on `level` from `start`, best first.
    pub(super) fn explore(
        &mut self,
        graph: &Hnsw,
        points: Points,
        query: &[f32],
        start: NodeCost,
        level: usize,
        ef: usize,
    ) -> Result<&[NodeCost]> {
        self.restart(start);
        self.best.clear();
        memory::reserve(&mut self.best, ef.min(points.len()), PURPOSE)?;
        let mut best = BinaryHeap::from(std::mem::take(&mut self.best));
        let mut open = std::mem::take(&mut self.open);
        best.push(start);
        open.push(Reverse(start));
        let mut steps = 0;
        while let Some(Reverse(from)) = open.pop().filter(|from| Some(&from.0) <= best.peek()) {
            if let Some(Reverse(next)) = open.peek() {
                prefetch(graph.links[graph.slots(next.node(), level)].as_ptr().cast());
            }
            steps += 1;
            if steps % STEPS_PER_CHECK == 0 {
                interrupt::check()?;
            }
            open.try_reserve(graph.slots(from.node(), level).len())
                .map_err(|_| error!(OutOfMemory, "cannot allocate the nodes of {PURPOSE}"))?;
            for candidate in self.step(graph, points, query, from, level)? {
                if best.len() < ef {
                    best.push(candidate);
                } else if let Some(mut worst) = best.peek_mut().filter(|worst| candidate < **worst)
                {
                    *worst = candidate;
                } else {
                    continue;
                }
                prefetch((&raw const graph.offsets[candidate.node() as usize]).cast());
                open.push(Reverse(candidate));
            }
        }
        open.clear();
        self.open = open;
        self.best = best.into_vec();
        self.best.sort_unstable();
        Ok(&self.best)
    }

    fn restart(&mut self, start: NodeCost) {
        self.seen.drain(..).for_each(|node| self.visited[node as usize / 64] = 0);
        self.seen.push(start.node());
        self.visited[start.node() as usize / 64] = 1 << (start.node() % 64);
    }

    /// Those neighbours of `from` that have not been seen.
    fn step(
        &mut self,
        graph: &Hnsw,
        points: Points,
        query: &[f32],
        from: NodeCost,
        level: usize,
    ) -> Result<impl Iterator<Item = NodeCost>> {
        let first = self.seen.len();
        let slots = graph.slots(from.node(), level).len();
        memory::reserve(&mut self.seen, slots, PURPOSE)?;
        self.seen.resize(first + slots, 0);
        let mut end = first;
        // Without a branch, which would be mispredicted half of the time.
        for node in graph.neighbours(from.node(), level) {
            let word = &mut self.visited[node as usize / 64];
            let bit = 1 << (node % 64);
            self.seen[end] = node;
            end += usize::from(*word & bit == 0);
            *word |= bit;
        }
        self.seen.truncate(end);
        self.costs.resize(end - first, 0.0);
        points.costs(query, &self.seen[first..], &mut self.costs);
        Ok(self
            .costs
            .iter()
            .zip(&self.seen[first..])
            .map(|(&cost, &node)| NodeCost::new(cost, node)))
    }
}

impl Hnsw {
    /// Labels each of `rows` with the best node that a search of width `ef` finds. Parallel.
    pub(crate) fn assign(
        &self,
        points: Points,
        rows: &[f32],
        ef: usize,
        labels: &mut [u32],
    ) -> Result<()> {
        const ROWS_PER_TASK: usize = 64;
        let tasks = rows.chunks(ROWS_PER_TASK * points.dim).zip(labels.chunks_mut(ROWS_PER_TASK));
        let label = |searcher: &mut HnswSearcher, (rows, labels): (&[f32], &mut [u32])| {
            for (row, label) in rows.chunks(points.dim).zip(labels) {
                *label = searcher.search(self, points, row, ef)?[0].node();
            }
            Ok(())
        };
        parallel::fold(tasks, || HnswSearcher::new(points.len()), label).map(drop)
    }
}
