//! Graphs, and samples of their neighbourhoods.
//!
//! A [`Graph`] keeps the incoming edges of each node side by side, in compressed sparse columns
//! (CSC). All its arrays lie in one table of 32-bit words, whose bytes are those of its file. So it
//! is saved, mapped and shared as any table is.
//!
//! | File | What it does |
//! |---|---|
//! | `csc` | The arrays of one edge type, with numbers of one word or two |
//! | `layout` | The node and edge types, and the header that says where their arrays are |
//! | `stored` | [`Graph`] itself: its table, its file and its IPC handle |
//! | `id_vector`, `sort`, `build` | From a caller's edges to a graph |
//! | `draw` | Which of one node's edges are taken |
//! | `pooled_vec`, `node_set` | A sample's memory, and the positions of its nodes |
//! | `sample` | The walk from the seeds, hop by hop |
//! | `hotness` | How often each node will be sampled |

mod build;
mod csc;
mod draw;
mod hotness;
mod id_vector;
mod layout;
mod node_set;
mod pooled_vec;
mod sample;
mod sort;
mod stored;

pub use self::build::{EdgeArrays, GraphEdges, GraphNodes};
pub use self::layout::{EdgeType, NodeType};
pub(crate) use self::sample::NeighborSampler;
pub use self::sample::{GraphSample, GraphSampleOptions, SampledEdges, SampledNodes};
pub use self::stored::Graph;

#[cfg(test)]
mod tests;
