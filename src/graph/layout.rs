//! A graph's node and edge types, and the header that says where their arrays are.
//!
//! A graph's bytes are a .safetensors file, in memory too. Its metadata has `"rowfeed.graph": "1"`,
//! the format's version, and `"rowfeed.types"`, a [`TypesRecord`] as JSON. Edge type `i` has the
//! tensors `edges.i` and `offsets.i`, which are matrices of uint32. `csc` says what they hold.

use std::collections::HashSet;
use std::ops::Range;

use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, Metadata};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::csc::Widths;
use crate::error::{Error, ErrorKind, Result, ensure, error};

const VERSION_KEY: &str = "rowfeed.graph";
const VERSION: &str = "1";
const TYPES_KEY: &str = "rowfeed.types";
const MAX_HEADER_BYTES: usize = 16 << 20;
/// The arrays start on a cache line.
const HEADER_ALIGNMENT: usize = 64;
pub(super) const WORD_BYTES: usize = size_of::<u32>();

/// The most nodes of one type, and the most edges of one.
pub(super) const MAX_COUNT: usize = 1 << 40;
/// The most node types, and the most edge types.
const MAX_TYPES: usize = 1 << 14;
const MAX_NAME_BYTES: usize = 256;

/// One kind of node. Its nodes are numbered from 0.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// assert_eq!(graph.node_type(0)?.num_nodes, 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeType {
    /// `None` in a graph without types.
    pub name: Option<String>,
    /// How many nodes it has.
    pub num_nodes: usize,
}

impl NodeType {
    /// Completes "but the graph has".
    pub(super) fn describe_nodes(&self) -> String {
        match &self.name {
            Some(name) => format!("{} nodes of type '{name}'", self.num_nodes),
            None => format!("{} nodes", self.num_nodes),
        }
    }
}

/// One kind of edge. Its edges are numbered from 0.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// assert_eq!(graph.edge_type(0)?.num_edges, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct EdgeType {
    /// The number of the node type that its edges leave.
    pub source: usize,
    /// `None` in a graph without types.
    pub relation: Option<String>,
    /// The number of the node type that its edges enter.
    pub target: usize,
    /// How many edges it has.
    pub num_edges: usize,
    pub(super) widths: Widths,
    /// Where its arrays are among the words that follow the header.
    pub(super) rows: Range<usize>,
    pub(super) offsets: Range<usize>,
}

#[derive(Serialize, Deserialize)]
struct TypesRecord {
    node_types: Vec<NodeType>,
    edge_types: Vec<EdgeTypeRecord>,
}

#[derive(Serialize, Deserialize)]
struct EdgeTypeRecord {
    source: usize,
    relation: Option<String>,
    target: usize,
    /// The columns of `edges.i` that hold the source. Any others hold the edge's id.
    source_words: usize,
}

/// All that a graph's header says.
pub(super) struct Layout {
    pub(super) node_types: Vec<NodeType>,
    pub(super) edge_types: Vec<EdgeType>,
}

pub(super) fn ensure_type_count(count: usize, kind: &str) -> Result<()> {
    ensure!(
        count <= MAX_TYPES,
        InvalidArgument,
        "there are {count} {kind} types, but the limit is {MAX_TYPES}; join some of them"
    );
    Ok(())
}

impl Layout {
    /// The words that follow the header.
    pub(super) fn array_words(&self) -> usize {
        self.edge_types.last().map_or(0, |last| last.offsets.end)
    }

    /// Fails unless the types are all named, each in its own way, or are one of each with no name.
    pub(super) fn check_types(&self) -> Result<()> {
        let Self { node_types, edge_types } = self;
        ensure_type_count(node_types.len(), "node")?;
        ensure_type_count(edge_types.len(), "edge")?;
        ensure!(!edge_types.is_empty(), InvalidArgument, "there are no edge types; pass one");
        let node_names = node_types.iter().map(|nodes| nodes.name.as_deref());
        let relations = edge_types.iter().map(|edges| edges.relation.as_deref());
        let names = Vec::from_iter(node_names.clone().chain(relations));
        ensure!(
            names == [None, None] || !names.contains(&None),
            InvalidArgument,
            "some types have no name; name them all, or pass one list of edges without any"
        );
        for name in names.into_iter().flatten() {
            ensure!(
                name.len() <= MAX_NAME_BYTES,
                InvalidArgument,
                "a type's name has {} bytes, but the limit is {MAX_NAME_BYTES}",
                name.len()
            );
            ensure!(!name.contains('\0'), InvalidArgument, "the name {name:?} has a NUL in it");
        }
        let mut seen = HashSet::new();
        for name in node_names.flatten() {
            ensure!(seen.insert(name), InvalidArgument, "node type '{name}' is there twice");
        }
        let mut seen = HashSet::new();
        for edges in edge_types {
            ensure!(
                seen.insert((edges.source, &edges.relation, edges.target)),
                InvalidArgument,
                "an edge type with the relation '{}' is there twice; join its edges",
                edges.relation.as_deref().unwrap_or_default()
            );
        }
        Ok(())
    }

    /// The bytes that come before the arrays.
    pub(super) fn header(&self) -> Result<Vec<u8>> {
        let record = |edges: &EdgeType| EdgeTypeRecord {
            source: edges.source,
            relation: edges.relation.clone(),
            target: edges.target,
            source_words: edges.widths.source,
        };
        let types = TypesRecord {
            node_types: self.node_types.clone(),
            edge_types: self.edge_types.iter().map(record).collect(),
        };
        let types = json!(types).to_string();
        let mut header = json!({ "__metadata__": { VERSION_KEY: VERSION, TYPES_KEY: types } });
        let tensor = |words: &Range<usize>, columns: usize| {
            let shape = [words.len() / columns, columns];
            let bytes = [words.start * WORD_BYTES, words.end * WORD_BYTES];
            json!({ "dtype": Dtype::U32, "shape": shape, "data_offsets": bytes })
        };
        for (i, edges) in self.edge_types.iter().enumerate() {
            header[format!("edges.{i}")] = tensor(&edges.rows, edges.widths.row());
            header[format!("offsets.{i}")] = tensor(&edges.offsets, edges.widths.offset);
        }
        let mut header = header.to_string().into_bytes();
        let prefix = size_of::<u64>();
        let size = (prefix + header.len()).next_multiple_of(HEADER_ALIGNMENT) - prefix;
        ensure!(
            size <= MAX_HEADER_BYTES,
            InvalidArgument,
            "the types take {size} bytes, but the limit is {MAX_HEADER_BYTES}; use shorter names"
        );
        header.resize(size, b' ');
        Ok([&(size as u64).to_le_bytes(), &header[..]].concat())
    }

    /// The layout of a graph's bytes, and the number of words in its header.
    pub(super) fn parse(bytes: &[u8]) -> Result<(Self, usize)> {
        let size = bytes.first_chunk().map_or(u64::MAX, |&size| u64::from_le_bytes(size));
        let not_a_graph = || error!(BadFormat, "it is not a graph that rowfeed has saved");
        if size > MAX_HEADER_BYTES as u64 || bytes.get(size_of::<u64>()) != Some(&b'{') {
            return Err(not_a_graph());
        }
        let (size, metadata) = SafeTensors::read_metadata(bytes)
            .map_err(|cause| error!(BadFormat, "it is truncated or damaged: {cause}"))?;
        let entry = |key| metadata.metadata().as_ref().and_then(|entries| entries.get(key));
        let version = entry(VERSION_KEY).ok_or_else(not_a_graph)?;
        ensure!(
            version == VERSION,
            BadFormat,
            "it is a graph of version {version:?}, but this rowfeed reads up to {VERSION}; upgrade it"
        );
        let layout =
            Self::from_metadata(&metadata, entry(TYPES_KEY).map_or("", |text| text)).map_err(
                |error| Error { kind: ErrorKind::BadFormat, ..error.about("it is damaged") },
            )?;
        let is_aligned = size.is_multiple_of(WORD_BYTES) && bytes.len().is_multiple_of(WORD_BYTES);
        ensure!(is_aligned, BadFormat, "it is damaged: its arrays are not aligned");
        Ok((layout, (size_of::<u64>() + size) / WORD_BYTES))
    }

    fn from_metadata(metadata: &Metadata, types: &str) -> Result<Self> {
        let TypesRecord { node_types, edge_types } = serde_json::from_str(types)
            .map_err(|cause| error!(BadFormat, "its types cannot be read ({cause})"))?;
        let too_many = node_types.iter().any(|nodes| nodes.num_nodes > MAX_COUNT);
        ensure!(!too_many, BadFormat, "a node type has more than {MAX_COUNT} nodes");
        let mut layout = Self { node_types, edge_types: Vec::new() };
        for (i, record) in edge_types.into_iter().enumerate() {
            let EdgeTypeRecord { source, relation, target, source_words } = record;
            let (rows, row_words) = matrix(metadata, &format!("edges.{i}"))?;
            let (offsets, offset_words) = matrix(metadata, &format!("offsets.{i}"))?;
            let widths = Widths {
                offset: offset_words,
                source: source_words,
                edge_id: row_words.wrapping_sub(source_words),
            };
            let fits = matches!(widths, Widths { offset: 1..=2, source: 1..=2, edge_id: 0..=2 })
                && source.max(target) < layout.node_types.len()
                && offsets.len() == (layout.node_types[target].num_nodes + 1) * offset_words;
            ensure!(fits, BadFormat, "the arrays of edge type {i} do not fit its nodes");
            let num_edges = rows.len() / row_words;
            let edges = EdgeType { source, relation, target, num_edges, widths, rows, offsets };
            layout.edge_types.push(edges);
        }
        layout.check_types()?;
        Ok(layout)
    }
}

/// Where the words of the named tensor are, and how many columns it has.
fn matrix(metadata: &Metadata, name: &str) -> Result<(Range<usize>, usize)> {
    let tensor = metadata.info(name).filter(|tensor| {
        tensor.dtype == Dtype::U32
            && tensor.shape.len() == 2
            && tensor.data_offsets.0.is_multiple_of(WORD_BYTES)
    });
    let tensor = tensor.ok_or_else(|| error!(BadFormat, "it lacks the uint32 matrix {name}"))?;
    let (start, end) = tensor.data_offsets;
    Ok((start / WORD_BYTES..end / WORD_BYTES, tensor.shape[1]))
}
