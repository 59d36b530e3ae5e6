//! Samples of a graph's neighbourhoods.

use super::array::{self, rowfeed_array};
use super::graph::rowfeed_graph;
use super::guard::guard;
use super::handle;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use crate::error::Result;
use crate::graph::{GraphSample, GraphSampleOptions};

/// A sampled neighbourhood, in the layout of PyTorch Geometric. It stays valid until it is freed,
/// whatever becomes of its graph.
pub struct rowfeed_graph_sample(pub(super) GraphSample);

/// How a neighbourhood is sampled.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_graph_sample_options {
    /// Set by rowfeed_graph_sample_options_init.
    pub struct_size: usize,
    /// Decides the random choices. Default 0.
    pub seed: u64,
    /// The number of the seeds' node type. Default 0.
    pub node_type: i64,
    /// Unless it is 0, the default, an edge may be drawn again. Each node that has any edge then gets
    /// the whole fanout.
    pub replace: i32,
    /// Unless it is 0, the default, a seed has a position, and edges, for each time that it is given.
    /// Edges that leave it leave its first position.
    pub keep_repeated_seeds: i32,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_graph_sample_options {}

impl Options for rowfeed_graph_sample_options {
    const DEFAULT: Self =
        Self { struct_size: 0, seed: 0, node_type: 0, replace: 0, keep_repeated_seeds: 0 };
}

/// A sample's nodes of one type. The arrays are on the host, and last as long as the handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_sampled_nodes {
    /// Set this to sizeof(rowfeed_sampled_nodes).
    pub struct_size: usize,
    /// How many there are.
    pub count: i64,
    /// Their numbers in the graph: the seeds, and then the others as they were reached.
    pub nodes: *const i64,
    /// The number of hops.
    pub hops: i64,
    /// hops + 1 numbers: how many are seeds, and then how many each hop has added.
    pub nodes_per_hop: *const i64,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_sampled_nodes {}

/// A sample's edges of one type, hop after hop. The arrays are on the host, and last as long as the
/// handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_sampled_edges {
    /// Set this to sizeof(rowfeed_sampled_edges).
    pub struct_size: usize,
    /// How many there are.
    pub count: i64,
    /// Of shape [2, count]: the sources and then the targets, as positions among the sample's nodes
    /// of their type.
    pub edge_index: *const i64,
    /// Their ids in the graph.
    pub edge_ids: *const i64,
    /// The number of hops.
    pub hops: i64,
    /// How many each hop has drawn.
    pub edges_per_hop: *const i64,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_sampled_edges {}

pub(super) unsafe fn read_options(
    options: *const rowfeed_graph_sample_options,
) -> Result<GraphSampleOptions> {
    let options = sized::read(options)?;
    Ok(GraphSampleOptions {
        seed: options.seed,
        node_type: options.node_type,
        replace: options.replace != 0,
        keep_repeated_seeds: options.keep_repeated_seeds != 0,
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_options_init(
    options: *mut rowfeed_graph_sample_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Draws incoming edges of `seeds` uniformly, then those of the nodes that it has reached, and so
/// on. The sample depends only on the arguments, and not on the number of threads.
///
/// `seeds` is a vector of nodes. `fanouts` has the most edges into each node for each hop, or -1 for
/// all of them. It is a vector, or has a row for each edge type. Both may have any integer dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_new(
    graph: *const rowfeed_graph,
    seeds: *const rowfeed_array,
    fanouts: *const rowfeed_array,
    options: *const rowfeed_graph_sample_options,
    sample: *mut *mut rowfeed_graph_sample,
) -> rowfeed_status {
    handle::new(sample, "sample", || {
        let graph = &handle::get(graph, "graph")?.graph;
        let seeds = array::any_input(seeds, "seeds")?.settled_on_host()?;
        let fanouts = array::input(fanouts, "fanouts")?;
        graph.sample(seeds.array(), &fanouts, &read_options(options)?).map(rowfeed_graph_sample)
    })
}

/// Frees a sample.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_free(sample: *mut rowfeed_graph_sample) {
    handle::free(sample);
}

/// The sample's nodes of the type with that number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_get_nodes(
    sample: *const rowfeed_graph_sample,
    node_type: i64,
    nodes: *mut rowfeed_sampled_nodes,
) -> rowfeed_status {
    guard(|| {
        let sampled = handle::get(sample, "sample")?.0.nodes_of(node_type)?;
        let value = rowfeed_sampled_nodes {
            struct_size: 0,
            count: sampled.nodes().len() as i64,
            nodes: sampled.nodes().as_ptr(),
            hops: sampled.nodes_per_hop().len() as i64 - 1,
            nodes_per_hop: sampled.nodes_per_hop().as_ptr(),
        };
        sized::write(nodes, "nodes", value)
    })
}

/// The sample's edges of the type with that number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_get_edges(
    sample: *const rowfeed_graph_sample,
    edge_type: i64,
    edges: *mut rowfeed_sampled_edges,
) -> rowfeed_status {
    guard(|| {
        let sampled = handle::get(sample, "sample")?.0.edges_of(edge_type)?;
        let value = rowfeed_sampled_edges {
            struct_size: 0,
            count: sampled.edge_ids().len() as i64,
            edge_index: sampled.edge_index().as_ptr(),
            edge_ids: sampled.edge_ids().as_ptr(),
            hops: sampled.edges_per_hop().len() as i64,
            edges_per_hop: sampled.edges_per_hop().as_ptr(),
        };
        sized::write(edges, "edges", value)
    })
}

/// Samples one shuffled epoch over `seeds` in batches of `batch_size`, and counts the batches that
/// have each node. The counts serve as a store's hotness.
///
/// `fanouts` and `options` are as for rowfeed_graph_sample_new, and `counts` is as the output of
/// rowfeed_graph_degrees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_presample(
    graph: *const rowfeed_graph,
    seeds: *const rowfeed_array,
    fanouts: *const rowfeed_array,
    batch_size: i64,
    options: *const rowfeed_graph_sample_options,
    counts: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let graph = &handle::get(graph, "graph")?.graph;
        array::ensure_apart(&[(counts, "counts")], &[(seeds, "seeds"), (fanouts, "fanouts")])?;
        let seeds = array::any_input(seeds, "seeds")?.settled_on_host()?;
        let fanouts = array::input(fanouts, "fanouts")?;
        let counts = array::output(counts, "counts")?;
        graph.presample(seeds.array(), &fanouts, batch_size, &read_options(options)?, counts)
    })
}
