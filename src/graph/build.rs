//! Makes a graph from a caller's edges.
//!
//! A first pass checks every value, and finds the number of nodes and whether the edges are in the
//! order of their targets. That settles the layout. The graph's memory is then taken in one piece,
//! and each edge type is copied or sorted into its place there.

use std::collections::HashMap;
use std::ops::Range;

use super::csc::{CscMut, Widths, write_number};
use super::id_vector::{IdVector, Survey, TASK};
use super::layout::{EdgeType, Layout, MAX_COUNT, NodeType, WORD_BYTES, ensure_type_count};
use super::sort::EdgeSort;
use super::stored::Graph;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::parallel;
use crate::host::shared::SharedMemory;
use crate::table::Tensor;

/// The edges of one type.
///
/// ```
/// use rowfeed::{Array, EdgeArrays, Graph, GraphEdges};
///
/// let mut wrote = GraphEdges::new(EdgeArrays::List(Array::from(&[0, 4]).reshape(&[2, 1])?));
/// wrote.names = Some(["author", "wrote", "paper"]);
/// assert_eq!(Graph::new(&[wrote], &[])?.node_types().len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct GraphEdges<'a> {
    /// The source's node type, the relation and the target's node type. `None` in a graph without
    /// types.
    pub names: Option<[&'a str; 3]>,
    /// The edges themselves.
    pub arrays: EdgeArrays<'a>,
}

impl<'a> GraphEdges<'a> {
    /// The edges of a graph without types.
    pub fn new(arrays: EdgeArrays<'a>) -> Self {
        Self { names: None, arrays }
    }
}

/// Edges in one of two forms. The arrays may have any integer dtype and any strides.
///
/// ```
/// use rowfeed::{EdgeArrays, Graph, GraphEdges};
///
/// // Two edges enter node 0, from nodes 1 and 2.
/// let offsets = (&[0, 2, 2, 2]).into();
/// let csc = EdgeArrays::Csc { offsets, sources: (&[1, 2]).into(), edge_ids: None };
/// assert_eq!(Graph::new(&[GraphEdges::new(csc)], &[])?.num_nodes(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub enum EdgeArrays<'a> {
    /// An array of shape `[2, E]` with the sources and then the targets, in any order. An edge's id
    /// is its column.
    List(Array<'a>),
    /// Compressed sparse columns.
    Csc {
        /// The edges into node `n` are those from `offsets[n]` up to `offsets[n + 1]`.
        offsets: Array<'a>,
        /// The source of each edge.
        sources: Array<'a>,
        /// The id of each edge. By default that is its position.
        edge_ids: Option<Array<'a>>,
    },
}

/// How many nodes one type has.
///
/// ```
/// use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphNodes};
///
/// let edges = GraphEdges::new(EdgeArrays::List(Array::from(&[0, 1]).reshape(&[2, 1])?));
/// let graph = Graph::new(&[edges], &[GraphNodes { name: None, num_nodes: 10 }])?;
/// assert_eq!(graph.num_nodes(), 10);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct GraphNodes<'a> {
    /// `None` in a graph without types.
    pub name: Option<&'a str>,
    /// The nodes are numbered from 0 up to this.
    pub num_nodes: i64,
}

/// The edges of one type, once all their values are checked.
struct CheckedEdges<'a> {
    source_type: usize,
    target_type: usize,
    sources: IdVector<'a>,
    targets: Targets<'a>,
}

enum Targets<'a> {
    Unsorted(IdVector<'a>),
    Sorted(IdVector<'a>),
    Offsets { offsets: IdVector<'a>, edge_ids: Option<IdVector<'a>> },
}

/// The node types so far. Those whose size was not given, by a count or by offsets, grow to fit.
struct NodeTypes<'a> {
    list: Vec<NodeType>,
    numbers: HashMap<Option<&'a str>, usize>,
    /// For each, whether its size is settled.
    fixed: Vec<bool>,
}

impl<'a> NodeTypes<'a> {
    fn new(given: &[GraphNodes<'a>]) -> Result<Self> {
        let mut types =
            Self { list: Vec::new(), numbers: HashMap::new(), fixed: vec![true; given.len()] };
        for &GraphNodes { name, num_nodes } in given {
            let of_type = name.map(|name| format!(" of type '{name}'")).unwrap_or_default();
            ensure!(
                (0..=MAX_COUNT as i64).contains(&num_nodes),
                InvalidArgument,
                "num_nodes{of_type} is {num_nodes}, but must be from 0 to {MAX_COUNT}"
            );
            types.numbers.insert(name, types.list.len());
            types
                .list
                .push(NodeType { name: name.map(String::from), num_nodes: num_nodes as usize });
        }
        Ok(types)
    }

    fn number_of(&mut self, name: Option<&'a str>) -> usize {
        *self.numbers.entry(name).or_insert_with(|| {
            self.list.push(NodeType { name: name.map(String::from), num_nodes: 0 });
            self.fixed.push(false);
            self.list.len() - 1
        })
    }

    /// Checks that `nodes` are of that type, which grows if it may.
    fn admit(&mut self, number: usize, nodes: &IdVector) -> Result<Survey> {
        let node_type = &mut self.list[number];
        if self.fixed[number] {
            let reason = format!("the graph has {}", node_type.describe_nodes());
            return nodes.survey(node_type.num_nodes, &reason);
        }
        let reason = format!("nodes are numbered from 0, and there may be {MAX_COUNT} of them");
        let survey = nodes.survey(MAX_COUNT, &reason)?;
        node_type.num_nodes = node_type.num_nodes.max(survey.end);
        Ok(survey)
    }

    /// Numbers the node types of some edges. If those have offsets, they settle the targets' size.
    fn admit_offsets(&mut self, edges: &GraphEdges<'a>) -> Result<()> {
        self.number_of(edges.names.map(|[source, ..]| source));
        let number = self.number_of(edges.names.map(|[.., target]| target));
        let EdgeArrays::Csc { offsets, .. } = &edges.arrays else { return Ok(()) };
        let len = offsets.vector_len()?;
        ensure!(
            (1..=MAX_COUNT + 1).contains(&len),
            InvalidArgument,
            "offsets has {len} values, but needs one for each of up to {MAX_COUNT} nodes, and one more"
        );
        let node_type = &mut self.list[number];
        if !std::mem::replace(&mut self.fixed[number], true) {
            node_type.num_nodes = len - 1;
        }
        ensure!(
            len == node_type.num_nodes + 1,
            InvalidArgument,
            "offsets has {len} values, but needs one more than the graph's {}",
            node_type.describe_nodes()
        );
        Ok(())
    }
}

impl Graph {
    /// Builds a graph in shared memory, from the edges of each type.
    ///
    /// A node type that is not among `nodes` has as many nodes as its edges need. The node types are
    /// numbered in the order of `nodes`, and then of their first use in `edges`.
    pub fn new(edges: &[GraphEdges], nodes: &[GraphNodes]) -> Result<Self> {
        Self::with_word_limit(edges, nodes, u32::MAX as usize)
    }

    /// [`Self::new`], where numbers over `word_limit` need two words.
    pub(super) fn with_word_limit(
        edges: &[GraphEdges],
        nodes: &[GraphNodes],
        word_limit: usize,
    ) -> Result<Self> {
        ensure_type_count(edges.len(), "edge")?;
        ensure_type_count(nodes.len(), "node")?;
        let mut types = NodeTypes::new(nodes)?;
        for given in edges {
            types.admit_offsets(given).map_err(|error| blame(given, error))?;
        }
        let check = |given| CheckedEdges::new(given, &mut types).map_err(|e| blame(given, e));
        let checked = edges.iter().map(check).collect::<Result<Vec<_>>>()?;
        let mut layout = Layout { node_types: types.list, edge_types: Vec::new() };
        for (given, checked) in edges.iter().zip(&checked) {
            let relation = given.names.map(|[_, relation, _]| relation);
            layout.edge_types.push(checked.placed_after(&layout, relation, word_limit));
        }
        layout.check_types()?;

        let header = layout.header()?;
        let bytes = header.len() + layout.array_words() * WORD_BYTES;
        let mut memory = SharedMemory::new(bytes).map_err(|error| {
            let nodes: usize = layout.node_types.iter().map(|nodes| nodes.num_nodes).sum();
            error.about(format_args!("a graph of {nodes} nodes"))
        })?;
        let (start, arrays) = memory.bytes_mut().split_at_mut(header.len());
        start.copy_from_slice(&header);
        let arrays: &mut [u32] = bytemuck::cast_slice_mut(arrays);
        for (edge_type, checked) in layout.edge_types.iter().zip(&checked) {
            let own = &mut arrays[edge_type.rows.start..edge_type.offsets.end];
            let (rows, offsets) = own.split_at_mut(edge_type.rows.len());
            checked.fill(CscMut { widths: edge_type.widths, offsets, rows })?;
        }
        Self::over(Tensor::from_shared(memory, DType::U32, &[bytes / WORD_BYTES])?)
    }
}

/// Says which edge type an error is about.
fn blame(edges: &GraphEdges, error: Error) -> Error {
    let Some([source, relation, target]) = edges.names else { return error };
    error.about(format_args!("edge type ('{source}', '{relation}', '{target}')"))
}

impl<'a> CheckedEdges<'a> {
    fn new(edges: &GraphEdges<'a>, types: &mut NodeTypes<'a>) -> Result<Self> {
        let source_type = types.number_of(edges.names.map(|[source, ..]| source));
        let target_type = types.number_of(edges.names.map(|[.., target]| target));
        let sources = match &edges.arrays {
            EdgeArrays::List(edge_index) => IdVector::row_of(two_rows(edge_index)?, 0)?,
            EdgeArrays::Csc { sources, .. } => IdVector::new(sources)?,
        };
        let count = sources.len();
        ensure!(
            count <= MAX_COUNT,
            InvalidArgument,
            "there are {count} edges; the limit is {MAX_COUNT}"
        );
        types.admit(source_type, &sources)?;
        let targets = match &edges.arrays {
            EdgeArrays::List(edge_index) => {
                let targets = IdVector::row_of(edge_index, 1)?;
                match types.admit(target_type, &targets)?.first_descent {
                    Some(_) => Targets::Unsorted(targets),
                    None => Targets::Sorted(targets),
                }
            }
            EdgeArrays::Csc { offsets, edge_ids, .. } => {
                let offsets = IdVector::new(offsets)?;
                check_offsets(&offsets, count)?;
                let edge_ids = edge_ids.as_ref().map(|ids| checked_edge_ids(ids, count));
                Targets::Offsets { offsets, edge_ids: edge_ids.transpose()? }
            }
        };
        Ok(Self { source_type, target_type, sources, targets })
    }

    /// Its edge type, whose arrays follow those that the layout has.
    fn placed_after(&self, layout: &Layout, relation: Option<&str>, word_limit: usize) -> EdgeType {
        let target_nodes = &layout.node_types[self.target_type];
        let num_edges = self.sources.len();
        let words_for = |largest: usize| if largest > word_limit { 2 } else { 1 };
        let has_ids = matches!(
            self.targets,
            Targets::Unsorted(_) | Targets::Offsets { edge_ids: Some(_), .. }
        );
        let widths = Widths {
            offset: words_for(num_edges),
            source: words_for(layout.node_types[self.source_type].num_nodes.saturating_sub(1)),
            edge_id: if has_ids { words_for(num_edges) } else { 0 },
        };
        let rows = layout.array_words()..layout.array_words() + num_edges * widths.row();
        let offsets = rows.end..rows.end + (target_nodes.num_nodes + 1) * widths.offset;
        EdgeType {
            source: self.source_type,
            relation: relation.map(String::from),
            target: self.target_type,
            num_edges,
            widths,
            rows,
            offsets,
        }
    }

    fn fill(&self, out: CscMut) -> Result<()> {
        let widths = out.widths;
        match &self.targets {
            Targets::Unsorted(targets) => return EdgeSort::run(&self.sources, targets, out),
            Targets::Sorted(targets) => fill_offsets(targets, out.offsets, widths.offset)?,
            Targets::Offsets { offsets, edge_ids } => {
                copy_column(offsets, out.offsets, widths.offset, 0..widths.offset)?;
                if let Some(edge_ids) = edge_ids {
                    copy_column(edge_ids, out.rows, widths.row(), widths.source..widths.row())?;
                }
            }
        }
        copy_column(&self.sources, out.rows, widths.row(), 0..widths.source)
    }
}

fn two_rows<'a, 'b>(edge_index: &'a Array<'b>) -> Result<&'a Array<'b>> {
    let way_out = match edge_index.shape() {
        [2, _] => return Ok(edge_index),
        [_, 2] => "pass its transpose",
        _ => "it has the sources and then the targets",
    };
    let shape = edge_index.shape();
    Err(error!(
        InvalidArgument,
        "edge_index has shape {shape:?}, but must be [2, edges]; {way_out}"
    ))
}

/// Fails unless the offsets ascend from 0 to the number of edges.
fn check_offsets(offsets: &IdVector, edges: usize) -> Result<()> {
    let count = format!("sources has {edges} edges");
    if let Some(position) = offsets.survey(edges + 1, &count)?.first_descent {
        let later = offsets.describe(position);
        let earlier = offsets.describe(position - 1);
        return Err(error!(InvalidArgument, "{later}, but {earlier}, and offsets must ascend"));
    }
    ensure!(offsets.at(0) == 0, InvalidArgument, "{}, but must be 0", offsets.describe(0));
    let last = offsets.len() - 1;
    ensure!(
        offsets.at(last) == edges as u64,
        InvalidArgument,
        "{}, but {count}, and the last offset must be their number",
        offsets.describe(last)
    );
    Ok(())
}

fn checked_edge_ids<'a>(edge_ids: &Array<'a>, edges: usize) -> Result<IdVector<'a>> {
    let edge_ids = IdVector::new(edge_ids)?;
    let len = edge_ids.len();
    ensure!(len == edges, InvalidArgument, "edge_ids has {len} values, but sources has {edges}");
    edge_ids.survey(edges, &format!("there are {edges} edges"))?;
    Ok(edge_ids)
}

/// Writes each value to those `words` of its row, which has `width` words.
fn copy_column(
    values: &IdVector,
    rows: &mut [u32],
    width: usize,
    words: Range<usize>,
) -> Result<()> {
    let tasks = parallel::ranges(values.len(), TASK).zip(rows.chunks_mut(TASK * width));
    parallel::for_each(tasks, |(task, rows)| {
        let mut rows = rows.chunks_exact_mut(width);
        values.scan(task, &mut |_, values| {
            for (&value, row) in values.iter().zip(&mut rows) {
                write_number(&mut row[words.clone()], value as usize);
            }
            Ok(())
        })
    })
}

/// Writes the offsets of edges whose targets ascend. Each task finds its first edge by bisection.
fn fill_offsets(targets: &IdVector, offsets: &mut [u32], width: usize) -> Result<()> {
    let first_edge_into = |node: usize| {
        let mut range = 0..targets.len();
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            let is_before = targets.at(middle) < node as u64;
            range = if is_before { middle + 1..range.end } else { range.start..middle };
        }
        range.start
    };
    const NODES_PER_TASK: usize = 1 << 14;
    parallel::for_each(offsets.chunks_mut(NODES_PER_TASK * width).enumerate(), |(task, offsets)| {
        let first_node = task * NODES_PER_TASK;
        let edges = first_edge_into(first_node)..first_edge_into(first_node + NODES_PER_TASK);
        let mut degrees = vec![0; offsets.len() / width];
        targets.scan(edges.clone(), &mut |_, targets| {
            targets.iter().for_each(|&target| degrees[target as usize - first_node] += 1);
            Ok(())
        })?;
        let mut next = edges.start;
        for (offset, degree) in offsets.chunks_exact_mut(width).zip(degrees) {
            write_number(offset, next);
            next += degree;
        }
        Ok(())
    })
}
