//! The graph itself: one table of words, and the ways in which that reaches a file or a process.

use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;

use super::csc::Csc;
use super::layout::{EdgeType, Layout, NodeType, WORD_BYTES};
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::formats::ensure_no_rows_at;
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::{Access, MappedFile};
use crate::host::{interrupt, memory, parallel};
use crate::table::ipc::{Exporter, Importer};
use crate::table::{Extent, Form, HandleKind, Place, Tensor};

/// Words that a scan reads from the disk between two looks for an interrupt.
const SCANNED_WORDS: usize = 1 << 20;

/// An immutable directed graph, with one type of node and edge or with many. A clone shares it.
///
/// ```
/// use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
///
/// // The edges 1 -> 0, 2 -> 0 and 3 -> 1: first their sources, and then their targets.
/// let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// let sample = graph.sample(&[0], &[-1, -1], &GraphSampleOptions::default())?;
/// assert_eq!(sample.nodes_of(0)?.nodes(), [0, 1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Graph {
    /// The bytes of its file, as a vector of uint32.
    pub(super) words: Tensor,
    layout: Arc<Layout>,
    header_words: usize,
}

impl Graph {
    /// The graph whose header and arrays are in the table.
    pub(super) fn over(words: Tensor) -> Result<Self> {
        let (layout, header_words) =
            Layout::parse(bytemuck::cast_slice(lend(&words, Access::Scattered)?))?;
        Ok(Self { words, layout: Arc::new(layout), header_words })
    }

    /// Maps a file that [`Self::save`] wrote. Only its header is read now.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = Arc::new(MappedFile::open(path)?);
        let (layout, header_words) =
            Layout::parse(file.scattered_bytes()).map_err(|error| error.about(path.display()))?;
        let extent = Extent::row_major(DType::U32, vec![file.bytes().len() / WORD_BYTES], 0);
        let words = Tensor::from_extents(&Place::File(file), &[extent])?;
        Ok(Self { words, layout: Arc::new(layout), header_words })
    }

    /// Writes the graph. The file appears whole and durable, or the old one stays.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if Self::open(path).is_err() {
            ensure_no_rows_at(path, "graph", |_| false)?;
        }
        let mut file = AtomicFile::create(path, self.bytes() as u64)?;
        self.words.scan(Form::Stored, &mut |block| file.write(block))?;
        file.commit()
    }

    /// An IPC handle, from which any process of this user on this machine can import the graph for
    /// as long as this process holds it.
    pub fn export(&self) -> Result<Vec<u8>> {
        let mut exporter = Exporter::new(HandleKind::Graph);
        exporter.add_rows(&self.words)?;
        exporter.finish()
    }

    /// Maps an exported graph, without a copy.
    pub fn import(handle: &[u8]) -> Result<Self> {
        Self::import_with(handle, &[])
    }

    /// `descriptors` are this process's copies of the handle's, if it needs them.
    pub(crate) fn import_with(handle: &[u8], descriptors: &[RawFd]) -> Result<Self> {
        let words = Importer::new(handle, HandleKind::Graph, descriptors)?.rows()?;
        Self::over(words).map_err(|error| error.about("what the handle names"))
    }

    /// Writes bytes from which any later process makes the same graph. A graph that is mapped from
    /// a file goes by its path.
    pub fn serialize(&self, writer: impl Write) -> Result<()> {
        self.words.serialize(writer)
    }

    pub(crate) fn serialize_with(&self, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.words.serialize_with(write)
    }

    /// Reads exactly what [`Self::serialize`] wrote.
    pub fn deserialize(reader: impl Read) -> Result<Self> {
        Self::over_serialized(Tensor::deserialize(reader)?)
    }

    pub(crate) fn deserialize_with(read: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<Self> {
        Self::over_serialized(Tensor::deserialize_with(read)?)
    }

    fn over_serialized(words: Tensor) -> Result<Self> {
        Self::over(words).map_err(|error| error.about("what was serialized"))
    }

    /// The node types, in the order of their numbers. A graph without types has one.
    pub fn node_types(&self) -> &[NodeType] {
        &self.layout.node_types
    }

    /// The edge types, in the order of their numbers. A graph without types has one.
    pub fn edge_types(&self) -> &[EdgeType] {
        &self.layout.edge_types
    }

    /// The node type with that number.
    pub fn node_type(&self, number: i64) -> Result<&NodeType> {
        numbered(self.node_types(), number, "node")
    }

    /// The edge type with that number.
    pub fn edge_type(&self, number: i64) -> Result<&EdgeType> {
        numbered(self.edge_types(), number, "edge")
    }

    /// The nodes of all types.
    pub fn num_nodes(&self) -> usize {
        self.node_types().iter().map(|nodes| nodes.num_nodes).sum()
    }

    /// The edges of all types.
    pub fn num_edges(&self) -> usize {
        self.edge_types().iter().map(|edges| edges.num_edges).sum()
    }

    /// Its size in memory, which is also that of its file.
    pub fn bytes(&self) -> usize {
        self.words.len() * WORD_BYTES
    }

    /// The arrays of an edge type, for that kind of access.
    pub(super) fn csc(&self, edges: &EdgeType, access: Access) -> Result<Csc<'_>> {
        let arrays = &lend(&self.words, access)?[self.header_words..];
        Ok(Csc {
            widths: edges.widths,
            offsets: &arrays[edges.offsets.clone()],
            rows: &arrays[edges.rows.clone()],
            num_sources: self.node_types()[edges.source].num_nodes,
            num_edges: edges.num_edges,
        })
    }

    /// Fails if a scan of an array cannot read it from the disk.
    pub(super) fn ensure_readable(&self, array: &Range<usize>) -> Result<()> {
        let first = self.header_words + array.start;
        parallel::ranges(array.len(), SCANNED_WORDS).try_for_each(|part| {
            interrupt::check()?;
            self.words.ensure_readable(first + part.start..first + part.end)
        })
    }

    /// Brings some entries, each of `width` words, of the array that starts at word `first`, from
    /// the disk. All their reads are in flight at once.
    pub(super) fn bring(&self, first: usize, width: usize, entries: &[i64]) -> Result<()> {
        if !self.words.has_files() {
            return Ok(());
        }
        let first = (self.header_words + first) as i64;
        let words = entries.iter().map(|entry| first + entry * width as i64);
        self.words.bring_now(&memory::collect(words, "a sample's reads")?)
    }
}

/// All the words of a graph's table.
fn lend(words: &Tensor, access: Access) -> Result<&[u32]> {
    let bytes = words.packed(access).filter(|_| words.row_bytes() == WORD_BYTES);
    let lent = bytes.and_then(|bytes| bytemuck::try_cast_slice(bytes).ok());
    lent.ok_or_else(|| error!(BadFormat, "it is not a graph"))
}

/// The entry for the node or edge type with that number.
pub(super) fn numbered<'a, T>(types: &'a [T], number: i64, kind: &str) -> Result<&'a T> {
    types.get(number as usize).ok_or_else(|| {
        let count = types.len();
        error!(InvalidArgument, "{kind}_type is {number}, but the graph has {count} {kind} types")
    })
}
