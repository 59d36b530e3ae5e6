//! Samples the neighbourhood of some seed nodes, hop by hop along incoming edges.
//!
//! A hop starts from the nodes that the hop before it reached for the first time. For each edge type
//! it has three stages, each of which asks for its memory ahead of using it:
//!
//! 1. Read the nodes' offsets. They say how many edges each gets, and so where those go.
//! 2. Draw the edges, and read their sources and ids. Threads share this stage.
//! 3. Turn the sources into positions in the sample, in order.
//!
//! A node's draws depend only on the seed, the hop, the edge type and the node's number. So the
//! sample is the same on any number of threads.

use std::ops::Range;

use super::csc::{Csc, Widths};
use super::draw::Draw;
use super::layout::EdgeType;
use super::node_set::{MAX_SAMPLED, NodeSet};
use super::pooled_vec::PooledVec;
use super::stored::{Graph, numbered};
use crate::array::{Array, Position};
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::Access;
use crate::host::{arrays, interrupt, parallel};
use crate::random::{KeyedRng, Purpose};

const MAX_HOPS: usize = 1024;
/// The edges of a task are asked for as they are drawn, and must still be in the cache afterwards.
const TASK_EDGES: usize = 2048;
/// Nodes whose offsets are asked for ahead of their turn.
const AHEAD: usize = 32;
/// Nodes of which one edge is asked for ahead of their draws.
const NODES_AHEAD: usize = 8;
/// Nodes whose offsets are brought from the disk at a time.
const BROUGHT_NODES: usize = 1 << 16;

/// How a neighbourhood is sampled.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// let mut options = GraphSampleOptions::default();
/// options.replace = true;
/// // Only one edge enters node 1, and it is drawn three times.
/// assert_eq!(graph.sample(&[1], &[3], &options)?.edges_of(0)?.edge_ids(), [2, 2, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct GraphSampleOptions {
    /// Decides the random choices.
    pub seed: u64,
    /// The number of the seeds' node type.
    pub node_type: i64,
    /// Whether an edge may be drawn again. Each node that has any edge then gets the whole fanout.
    pub replace: bool,
    /// Whether a seed has a position, and edges, for each time that it is given. Edges that leave it
    /// leave its first position.
    pub keep_repeated_seeds: bool,
}

/// A sampled neighbourhood, in the layout of PyTorch Geometric.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// let sample = graph.sample(&[0], &[-1, -1], &GraphSampleOptions::default())?;
/// assert_eq!(sample.edges_of(0)?.edge_ids().len(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct GraphSample {
    /// For each node type.
    pub(super) nodes: Vec<SampledNodes>,
    /// For each edge type.
    pub(super) edges: Vec<SampledEdges>,
}

impl GraphSample {
    /// Its nodes of the type with that number.
    pub fn nodes_of(&self, node_type: i64) -> Result<&SampledNodes> {
        numbered(&self.nodes, node_type, "node")
    }

    /// Its edges of the type with that number.
    pub fn edges_of(&self, edge_type: i64) -> Result<&SampledEdges> {
        numbered(&self.edges, edge_type, "edge")
    }
}

/// A sample's nodes of one type.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// let sample = graph.sample(&[0], &[-1, -1], &GraphSampleOptions::default())?;
/// assert_eq!(sample.nodes_of(0)?.nodes_per_hop(), [1, 2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SampledNodes {
    nodes: PooledVec,
    per_hop: Vec<i64>,
}

impl SampledNodes {
    /// Their numbers in the graph: the seeds, and then the others as they were reached.
    pub fn nodes(&self) -> &[i64] {
        &self.nodes
    }

    /// How many are seeds, and then how many each hop has added.
    pub fn nodes_per_hop(&self) -> &[i64] {
        &self.per_hop
    }
}

/// A sample's edges of one type, hop after hop.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// let sample = graph.sample(&[0], &[-1, -1], &GraphSampleOptions::default())?;
/// assert_eq!(sample.edges_of(0)?.edges_per_hop(), [2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SampledEdges {
    /// It has only the sources until the last hop is done.
    edge_index: PooledVec,
    edge_ids: PooledVec,
    per_hop: Vec<i64>,
}

impl SampledEdges {
    /// All the sources and then all the targets, as positions among the sample's nodes of their type.
    pub fn edge_index(&self) -> &[i64] {
        &self.edge_index
    }

    /// Their ids in the graph.
    pub fn edge_ids(&self) -> &[i64] {
        &self.edge_ids
    }

    /// How many each hop has drawn.
    pub fn edges_per_hop(&self) -> &[i64] {
        &self.per_hop
    }
}

impl Graph {
    /// Samples the incoming edges of `seeds`, then those of the nodes that it has reached, and so on.
    ///
    /// `fanouts` has the most edges into each node for each hop, or -1 for all of them. It is a
    /// vector, or has a row for each edge type.
    pub fn sample<'a>(
        &self,
        seeds: impl Into<Array<'a>>,
        fanouts: impl Into<Array<'a>>,
        options: &GraphSampleOptions,
    ) -> Result<GraphSample> {
        let seeds = &seeds.into().named("seeds");
        let fanouts = &fanouts.into().named("fanouts");
        let sampler = NeighborSampler::new(self, fanouts, options)?;
        seeds.vector_len()?;
        sampler.sample(&arrays::ids(seeds)?, options.seed)
    }
}

/// A graph with checked fanouts and options, for any number of samples.
pub(crate) struct NeighborSampler {
    graph: Graph,
    /// One row for all edge types, or one for each.
    fanouts: Vec<i64>,
    hops: usize,
    options: GraphSampleOptions,
}

/// A sample that is being drawn.
struct Walk {
    sets: Vec<NodeSet>,
    edges: Vec<SampledEdges>,
    /// For each edge type, the positions of the targets.
    targets: Vec<PooledVec>,
    /// For each node that is being expanded, its first row and the one after its last.
    rows: PooledVec,
}

/// Some nodes of a hop, and the room for their edges.
struct Task<'a> {
    first_position: usize,
    nodes: &'a [i64],
    rows: &'a [[i64; 2]],
    sources: &'a mut [i64],
    targets: &'a mut [i64],
    edge_ids: &'a mut [i64],
}

/// Where one task ends and the next starts, among a hop's nodes and among their edges.
#[derive(Clone, Copy, Default)]
struct Cut {
    node: usize,
    edge: usize,
}

impl NeighborSampler {
    /// The arguments are those of [`Graph::sample`].
    pub(crate) fn new(
        graph: &Graph,
        fanouts: &Array,
        options: &GraphSampleOptions,
    ) -> Result<Self> {
        graph.node_type(options.node_type)?;
        let types = graph.edge_types().len();
        let shape = fanouts.shape();
        let hops = match *shape {
            [hops] => hops,
            [rows, hops] if rows == types => hops,
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "fanouts has shape {shape:?}, but needs a number for each hop, or a row of \
                     those for each of the {types} edge types"
                ));
            }
        };
        ensure!(
            hops <= MAX_HOPS,
            InvalidArgument,
            "there are {hops} hops; the limit is {MAX_HOPS}"
        );
        let fanouts = arrays::ids(fanouts)?.into_owned();
        if let Some(bad) = fanouts.iter().position(|&fanout| fanout < -1) {
            return Err(error!(
                InvalidArgument,
                "fanouts[{}] is {}, but must be a number of edges, or -1 for all",
                Position::new(bad, shape),
                fanouts[bad]
            ));
        }
        Ok(Self { graph: graph.clone(), fanouts, hops, options: *options })
    }

    /// The graph that it samples.
    pub(crate) fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The sample for a step of an epoch. Each has other random choices. So have the batches of
    /// different ranks in one step, since their seeds differ.
    pub(crate) fn sample_batch(&self, seeds: &[i64], epoch: u64, step: u64) -> Result<GraphSample> {
        let rng = KeyedRng::new(self.options.seed, Purpose::NeighborBatches);
        let rng = rng.branch(epoch as usize).branch(step as usize);
        let rng = seeds.iter().fold(rng, |rng, &seed| rng.branch(seed as usize));
        self.sample(seeds, rng.at(0))
    }

    /// Fails unless all the seeds are nodes. Messages call them `name`.
    pub(crate) fn check_seeds(&self, seeds: &[i64], name: &str) -> Result<()> {
        let node_type = self.graph.node_type(self.options.node_type)?;
        match seeds.iter().position(|&seed| seed as usize >= node_type.num_nodes) {
            None => Ok(()),
            Some(bad) => Err(error!(
                BadId,
                "{name}[{bad}] is {}, but the graph has {}",
                seeds[bad],
                node_type.describe_nodes()
            )),
        }
    }

    fn sample(&self, seeds: &[i64], seed: u64) -> Result<GraphSample> {
        let rng = KeyedRng::new(seed, Purpose::Neighbors);
        self.graph.words.while_unchanged(|| self.walk(seeds, rng))
    }

    fn start(&self, seeds: &[i64]) -> Result<Walk> {
        let mut walk = Walk {
            sets: Vec::new(),
            edges: Vec::new(),
            targets: Vec::new(),
            rows: PooledVec::new()?,
        };
        for node_type in self.graph.node_types() {
            walk.sets.push(NodeSet::new(node_type.num_nodes)?);
        }
        for _ in self.graph.edge_types() {
            let edge_index = PooledVec::new()?;
            let edge_ids = PooledVec::new()?;
            walk.edges.push(SampledEdges { edge_index, edge_ids, per_hop: Vec::new() });
            walk.targets.push(PooledVec::new()?);
        }
        // The caller's memory may change at any time; this copy cannot.
        let mut own_seeds = PooledVec::new()?;
        own_seeds.grow(seeds.len())?.copy_from_slice(seeds);
        self.check_seeds(&own_seeds, "seeds")?;
        let set = &mut walk.sets[self.options.node_type as usize];
        match self.options.keep_repeated_seeds {
            true => set.append(&own_seeds)?,
            false => set.relabel(&mut own_seeds)?,
        }
        Ok(walk)
    }

    fn walk(&self, seeds: &[i64], rng: KeyedRng) -> Result<GraphSample> {
        let mut walk = self.start(seeds)?;
        let mut frontiers = Vec::from_iter(walk.sets.iter().map(|set| 0..set.nodes.len()));
        let mut nodes_per_hop = Vec::from_iter(frontiers.iter().map(|new| vec![new.len() as i64]));
        for hop in 0..self.hops {
            for (number, edge_type) in self.graph.edge_types().iter().enumerate() {
                let fanout = self.fanouts[(number * self.hops + hop) % self.fanouts.len()];
                let draw = Draw {
                    fanout: usize::try_from(fanout).ok(),
                    replace: self.options.replace,
                    rng: rng.branch(hop).branch(number),
                };
                let frontier = frontiers[edge_type.target].clone();
                let drawn = self.expand(&mut walk, number, frontier, &draw)?;
                walk.edges[number].per_hop.push(drawn as i64);
            }
            for (number, frontier) in frontiers.iter_mut().enumerate() {
                *frontier = frontier.end..walk.sets[number].nodes.len();
                nodes_per_hop[number].push(frontier.len() as i64);
            }
        }
        for (edges, targets) in walk.edges.iter_mut().zip(&walk.targets) {
            edges.edge_index.grow(targets.len())?.copy_from_slice(targets);
        }
        let finished = |(set, per_hop): (NodeSet, _)| SampledNodes { nodes: set.nodes, per_hop };
        let nodes = walk.sets.into_iter().zip(nodes_per_hop).map(finished).collect();
        Ok(GraphSample { nodes, edges: walk.edges })
    }

    /// Draws edges of one type into the nodes at those positions. Returns how many.
    fn expand(
        &self,
        walk: &mut Walk,
        number: usize,
        frontier: Range<usize>,
        draw: &Draw,
    ) -> Result<usize> {
        if frontier.is_empty() || draw.fanout == Some(0) {
            return Ok(0);
        }
        let edge_type = &self.graph.edge_types()[number];
        let csc = self.graph.csc(edge_type, Access::Scattered)?;
        let nodes = &walk.sets[edge_type.target].nodes[frontier.clone()];
        walk.rows.truncate(0);
        let (rows, _) = walk.rows.grow(2 * nodes.len())?.as_chunks_mut();
        let cuts = self.read_offsets(edge_type, &csc, draw, nodes, rows)?;

        let edges = &mut walk.edges[number];
        let before = edges.edge_ids.len();
        let drawn = cuts[cuts.len() - 1].edge;
        ensure!(
            drawn <= MAX_SAMPLED - before,
            InvalidArgument,
            "the sample would have more than {MAX_SAMPLED} edges of one type, which is the limit; \
             use fewer seeds or smaller fanouts"
        );
        edges.edge_index.reserve(2 * (before + drawn))?;
        let mut sources = edges.edge_index.grow(drawn)?;
        let mut targets = walk.targets[number].grow(drawn)?;
        let mut edge_ids = edges.edge_ids.grow(drawn)?;
        let tasks = cuts.windows(2).map(|ends| {
            let own = ..ends[1].edge - ends[0].edge;
            Task {
                first_position: frontier.start + ends[0].node,
                nodes: &nodes[ends[0].node..ends[1].node],
                rows: &rows[ends[0].node..ends[1].node],
                sources: sources.split_off_mut(own).expect("the edges were counted"),
                targets: targets.split_off_mut(own).expect("the edges were counted"),
                edge_ids: edge_ids.split_off_mut(own).expect("the edges were counted"),
            }
        });
        parallel::for_each(tasks, |task| match csc.widths {
            Widths::USUAL => self.draw(edge_type, Csc { widths: Widths::USUAL, ..csc }, draw, task),
            _ => self.draw(edge_type, csc, draw, task),
        })?;
        walk.sets[edge_type.source].relabel(&mut edges.edge_index[before..])?;
        Ok(drawn)
    }

    /// Fills in the `rows` of the nodes, and cuts them into tasks.
    fn read_offsets(
        &self,
        edge_type: &EdgeType,
        csc: &Csc,
        draw: &Draw,
        nodes: &[i64],
        rows: &mut [[i64; 2]],
    ) -> Result<Vec<Cut>> {
        let mut cuts = vec![Cut::default()];
        let mut edge = 0usize;
        let mut next_cut = TASK_EDGES;
        for block in parallel::ranges(nodes.len(), BROUGHT_NODES) {
            interrupt::check()?;
            self.graph.bring(edge_type.offsets.start, csc.widths.offset, &nodes[block.clone()])?;
            for i in block {
                if let Some(&later) = nodes.get(i + AHEAD) {
                    csc.prefetch_offsets(later as usize);
                }
                let own = csc.rows_into(nodes[i] as usize)?;
                rows[i] = [own.start as i64, own.end as i64];
                edge = edge.saturating_add(draw.count(own.len()));
                if edge >= next_cut || i + 1 == nodes.len() {
                    cuts.push(Cut { node: i + 1, edge });
                    next_cut = edge.saturating_add(TASK_EDGES);
                }
            }
        }
        Ok(cuts)
    }

    /// Draws a task's edges. Its `edge_ids` hold their rows at first.
    #[inline(always)]
    fn draw(&self, edge_type: &EdgeType, csc: Csc, draw: &Draw, task: Task) -> Result<()> {
        let Task { first_position, nodes, rows, sources, targets, edge_ids } = task;
        let mut next = 0;
        for (i, (&node, &[start, end])) in nodes.iter().zip(rows).enumerate() {
            // This starts the walk of the page tables, which takes longer than the reads.
            if let Some(&[later_start, later_end]) = rows.get(i + NODES_AHEAD) {
                csc.prefetch_edge(later_start.midpoint(later_end) as usize);
            }
            let rows = start as usize..end as usize;
            let own = next..next + draw.count(rows.len());
            next = own.end;
            let chosen = &mut edge_ids[own.clone()];
            draw.choose(node as usize, rows, chosen)?;
            for (&row, target) in chosen.iter().zip(&mut targets[own]) {
                csc.prefetch_edge(row as usize);
                *target = (first_position + i) as i64;
            }
        }
        let step = 2 * TASK_EDGES;
        for (edge_ids, sources) in edge_ids.chunks_mut(step).zip(sources.chunks_mut(step)) {
            interrupt::check()?;
            self.graph.bring(edge_type.rows.start, csc.widths.row(), edge_ids)?;
            for (edge_id, source) in edge_ids.iter_mut().zip(sources) {
                let (node, id) = csc.edge(*edge_id as usize)?;
                *source = node as i64;
                *edge_id = id as i64;
            }
        }
        Ok(())
    }
}
