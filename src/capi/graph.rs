//! Graphs.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::ipc::{self, rowfeed_import_options};
use super::serial::{self, rowfeed_read_callback, rowfeed_write_callback};
use super::sized::{self, Versioned};
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::cuda::array::HostCopy;
use crate::error::{Result, error};
use crate::graph::{EdgeArrays, Graph, GraphEdges, GraphNodes};

/// An immutable directed graph for sampling neighbourhoods, in shared memory or mapped from a file.
///
/// It has node types and edge types, which are numbered from 0. A graph without types has one of
/// each, whose names are NULL.
pub struct rowfeed_graph {
    pub(super) graph: Graph,
    /// What the info structs point to.
    node_names: Vec<Option<CString>>,
    relations: Vec<Option<CString>>,
}

impl rowfeed_graph {
    fn of(graph: Graph) -> Self {
        let text = |name: &Option<String>| CString::new(name.clone()?).ok();
        Self {
            node_names: graph.node_types().iter().map(|nodes| text(&nodes.name)).collect(),
            relations: graph.edge_types().iter().map(|edges| text(&edges.relation)).collect(),
            graph,
        }
    }
}

/// The edges of one type: either edge_index, or offsets and sources. Set the other fields to NULL.
/// The arrays may have any integer dtype and any strides.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_graph_edges {
    /// The node type that the edges leave. The three names are NULL in a graph without types.
    pub source_type: *const c_char,
    /// Tells apart the edge types between the same two node types.
    pub relation: *const c_char,
    /// The node type that the edges enter.
    pub target_type: *const c_char,
    /// Of shape [2, edges]: the sources and then the targets, in any order. An edge's id is its
    /// column.
    pub edge_index: *const rowfeed_array,
    /// Compressed sparse columns (CSC): the edges into node n are those from offsets[n] up to
    /// offsets[n + 1].
    pub offsets: *const rowfeed_array,
    /// With offsets, the source of each edge.
    pub sources: *const rowfeed_array,
    /// With offsets, the id of each edge, or NULL if that is its position.
    pub edge_ids: *const rowfeed_array,
}

/// How many nodes one type has.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_graph_nodes {
    /// NULL in a graph without types.
    pub name: *const c_char,
    /// The nodes are numbered from 0 up to this.
    pub num_nodes: i64,
}

/// The size of a graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_graph_info {
    /// Set this to sizeof(rowfeed_graph_info).
    pub struct_size: usize,
    /// How many node types it has.
    pub node_type_count: i64,
    /// How many edge types it has.
    pub edge_type_count: i64,
    /// The nodes of all types.
    pub num_nodes: i64,
    /// The edges of all types.
    pub num_edges: i64,
    /// Its size in memory, which is also that of its file.
    pub bytes: i64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_graph_info {}

/// One node type of a graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_node_type_info {
    /// Set this to sizeof(rowfeed_node_type_info).
    pub struct_size: usize,
    /// It lasts as long as the handle. NULL in a graph without types.
    pub name: *const c_char,
    /// How many nodes it has.
    pub num_nodes: i64,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_node_type_info {}

/// One edge type of a graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_edge_type_info {
    /// Set this to sizeof(rowfeed_edge_type_info).
    pub struct_size: usize,
    /// The number of the node type that its edges leave.
    pub source_type: i64,
    /// It lasts as long as the handle. NULL in a graph without types.
    pub relation: *const c_char,
    /// The number of the node type that its edges enter.
    pub target_type: i64,
    /// How many edges it has.
    pub num_edges: i64,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_edge_type_info {}

/// The edge_index, the offsets, the sources and the edge_ids, each on the host if it was given.
type HostArrays<'a> = [Option<HostCopy<'a>>; 4];

impl rowfeed_graph_edges {
    unsafe fn arrays<'a>(&self) -> Result<HostArrays<'a>> {
        Ok([
            array::optional_on_host(self.edge_index, "edge_index")?,
            array::optional_on_host(self.offsets, "offsets")?,
            array::optional_on_host(self.sources, "sources")?,
            array::optional_on_host(self.edge_ids, "edge_ids")?,
        ])
    }

    unsafe fn read<'a>(&self, arrays: &'a HostArrays) -> Result<GraphEdges<'a>> {
        let names = [
            ptr::optional_text(self.source_type, "source_type")?,
            ptr::optional_text(self.relation, "relation")?,
            ptr::optional_text(self.target_type, "target_type")?,
        ];
        let names = match names {
            [None, None, None] => None,
            [Some(source), Some(relation), Some(target)] => Some([source, relation, target]),
            _ => {
                return Err(error!(InvalidArgument, "an edge type needs all three names, or none"));
            }
        };
        let arrays = match arrays.each_ref().map(|copy| copy.as_ref().map(HostCopy::array).cloned())
        {
            [Some(edge_index), None, None, None] => EdgeArrays::List(edge_index),
            [None, Some(offsets), Some(sources), edge_ids] => {
                EdgeArrays::Csc { offsets, sources, edge_ids }
            }
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "an edge type needs either edge_index, or offsets and sources"
                ));
            }
        };
        Ok(GraphEdges { names, arrays })
    }
}

/// Builds a graph in shared memory, from the edges of each of `edge_type_count` types.
///
/// `nodes` gives the sizes of `node_type_count` node types, which may be 0. Any other node type has
/// as many nodes as its edges need. The node types are numbered in the order of `nodes`, and then of
/// their first use in `edges`. A node that is out of range fails with ROWFEED_ERROR_BAD_ID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_new(
    edges: *const rowfeed_graph_edges,
    edge_type_count: usize,
    nodes: *const rowfeed_graph_nodes,
    node_type_count: usize,
    graph: *mut *mut rowfeed_graph,
) -> rowfeed_status {
    handle::new(graph, "graph", || {
        let edges = ptr::list(edges, edge_type_count, "edges")?;
        let arrays = edges.iter().map(|edges| edges.arrays()).collect::<Result<Vec<_>>>()?;
        let edges = edges.iter().zip(&arrays).map(|(edges, arrays)| edges.read(arrays));
        let nodes = ptr::list(nodes, node_type_count, "nodes")?.iter().map(|nodes| {
            let name = ptr::optional_text(nodes.name, "a node type's name")?;
            Ok(GraphNodes { name, num_nodes: nodes.num_nodes })
        });
        let edges = edges.collect::<Result<Vec<_>>>()?;
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        Graph::new(&edges, &nodes).map(rowfeed_graph::of)
    })
}

/// Maps a file that rowfeed_graph_save wrote. Only its header is read now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_open(
    path: *const c_char,
    graph: *mut *mut rowfeed_graph,
) -> rowfeed_status {
    handle::new(graph, "graph", || Graph::open(ptr::path(path)?).map(rowfeed_graph::of))
}

/// Frees a graph. Its samples stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_free(graph: *mut rowfeed_graph) {
    handle::free(graph);
}

/// Writes the graph as a .safetensors file. That appears whole and durable, or the old one stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_save(
    graph: *const rowfeed_graph,
    path: *const c_char,
) -> rowfeed_status {
    guard(|| handle::get(graph, "graph")?.graph.save(ptr::path(path)?))
}

/// The graph's size, and how many types it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_get_info(
    graph: *const rowfeed_graph,
    info: *mut rowfeed_graph_info,
) -> rowfeed_status {
    guard(|| {
        let graph = &handle::get(graph, "graph")?.graph;
        let value = rowfeed_graph_info {
            struct_size: 0,
            node_type_count: graph.node_types().len() as i64,
            edge_type_count: graph.edge_types().len() as i64,
            num_nodes: graph.num_nodes() as i64,
            num_edges: graph.num_edges() as i64,
            bytes: graph.bytes() as i64,
        };
        sized::write(info, "info", value)
    })
}

/// The node type with that number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_get_node_type(
    graph: *const rowfeed_graph,
    node_type: i64,
    info: *mut rowfeed_node_type_info,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_graph { graph, node_names, .. } = handle::get(graph, "graph")?;
        let num_nodes = graph.node_type(node_type)?.num_nodes as i64;
        let name = node_names[node_type as usize].as_ref().map_or(null(), |name| name.as_ptr());
        sized::write(info, "info", rowfeed_node_type_info { struct_size: 0, name, num_nodes })
    })
}

/// The edge type with that number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_get_edge_type(
    graph: *const rowfeed_graph,
    edge_type: i64,
    info: *mut rowfeed_edge_type_info,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_graph { graph, relations, .. } = handle::get(graph, "graph")?;
        let edges = graph.edge_type(edge_type)?;
        let value = rowfeed_edge_type_info {
            struct_size: 0,
            source_type: edges.source as i64,
            relation: relations[edge_type as usize].as_ref().map_or(null(), |name| name.as_ptr()),
            target_type: edges.target as i64,
            num_edges: edges.num_edges as i64,
        };
        sized::write(info, "info", value)
    })
}

/// Counts the edges that leave each node, or unless `incoming` is 0 those that enter it. A sample
/// reaches a node through the first kind, so those counts serve as a store's hotness.
///
/// `degrees` is an int64 vector on the host, with the nodes of all types, one type after another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_degrees(
    graph: *const rowfeed_graph,
    incoming: i32,
    degrees: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let graph = &handle::get(graph, "graph")?.graph;
        graph.degrees(incoming != 0, array::output(degrees, "degrees")?)
    })
}

/// rowfeed_tensor_export for a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_export(
    graph: *const rowfeed_graph,
    handle: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let bytes = handle::get(graph, "graph")?.graph.export()?;
        ptr::put_list(&bytes, handle.cast(), capacity, (size, "size"))
    })
}

/// rowfeed_tensor_import for a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_import(
    handle: *const c_void,
    size: usize,
    options: *const rowfeed_import_options,
    graph: *mut *mut rowfeed_graph,
) -> rowfeed_status {
    handle::new(graph, "graph", || {
        ipc::import(handle, size, options, Graph::import_with).map(rowfeed_graph::of)
    })
}

/// rowfeed_tensor_serialize for a graph. One that is mapped from a file goes by its path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_serialize(
    graph: *const rowfeed_graph,
    write: rowfeed_write_callback,
    context: *mut c_void,
) -> rowfeed_status {
    guard(|| handle::get(graph, "graph")?.graph.serialize_with(&mut serial::sink(write, context)?))
}

/// rowfeed_tensor_deserialize for a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_deserialize(
    read: rowfeed_read_callback,
    context: *mut c_void,
    graph: *mut *mut rowfeed_graph,
) -> rowfeed_status {
    handle::new(graph, "graph", || {
        Graph::deserialize_with(&mut serial::source(read, context)?).map(rowfeed_graph::of)
    })
}
