//! The step that a loader of a graph takes before its lookups: it samples the neighbourhood of the
//! source's ids. A table is then looked up by the sample's nodes or edges, or still by those ids.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::source::{BatchIds, BatchPlace};
use crate::array::Array;
use crate::error::{Result, error};
use crate::graph::{GraphSample, NeighborSampler};
use crate::host::{arrays, memory};

/// Which ids a table of a loader is looked up by.
///
/// ```
/// # use rowfeed::{Array, EdgeArrays, Graph, GraphEdges, GraphSampleOptions};
/// # let edge_index = Array::from(&[1, 2, 3, 0, 0, 1]).reshape(&[2, 3])?;
/// # let graph = Graph::new(&[GraphEdges::new(EdgeArrays::List(edge_index))], &[])?;
/// use rowfeed::{Loader, LoaderOptions, LookUpBy, Stream, Tensor};
///
/// let mut loader = Loader::new(|_, _| Ok(Some(vec![1])), LoaderOptions::default())?;
/// loader.set_graph(&graph, None, &[-1], &GraphSampleOptions::default())?;
/// loader.add(&Tensor::new(&[10, 11, 12, 13])?)?;
/// loader.look_up_by(LookUpBy::Nodes(0))?;
/// let batches = loader.next(Stream::default())?.unwrap();
/// assert_eq!(batches[0].values::<i32>()?, [11, 13]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LookUpBy {
    /// Those that the source gives.
    Source,
    /// The sampled nodes of the node type with this number.
    Nodes(i64),
    /// The ids of the sampled edges of the edge type with this number.
    Edges(i64),
}

pub(super) struct NeighborStep {
    sampler: NeighborSampler,
    /// With them, the source's ids are positions in this list. Without, they are nodes.
    input_nodes: Option<Vec<i64>>,
}

impl NeighborStep {
    pub(super) fn new(sampler: NeighborSampler, input_nodes: Option<&Array>) -> Result<Self> {
        let Some(given) = input_nodes else { return Ok(Self { sampler, input_nodes: None }) };
        given.vector_len()?;
        let nodes = memory::collect(arrays::ids(given)?.iter().copied(), given.name)?;
        sampler.check_seeds(&nodes, given.name)?;
        Ok(Self { sampler, input_nodes: Some(nodes) })
    }

    /// Fails unless the graph has that type.
    pub(super) fn check(&self, by: LookUpBy) -> Result<()> {
        match by {
            LookUpBy::Source => Ok(()),
            LookUpBy::Nodes(number) => self.sampler.graph().node_type(number).map(drop),
            LookUpBy::Edges(number) => self.sampler.graph().edge_type(number).map(drop),
        }
    }

    pub(super) fn sample(&self, place: BatchPlace, ids: &BatchIds) -> Result<GraphSample> {
        ids.array().vector_len()?;
        let Some(nodes) = &self.input_nodes else {
            return self.sampler.sample_batch(&ids.values, place.epoch, place.step);
        };
        let mut seeds = memory::with_capacity(ids.values.len(), "a batch of seeds")?;
        for (i, &id) in ids.values.iter().enumerate() {
            seeds.push(*nodes.get(id as usize).ok_or_else(|| {
                error!(BadId, "ids[{i}] is {id}, but there are {} input nodes", nodes.len())
            })?);
        }
        self.sampler.sample_batch(&seeds, place.epoch, place.step)
    }
}

/// Replaces the source's `ids` for each table that is looked up `by` a part of the sample.
pub(super) fn follow_sample(
    sample: &GraphSample,
    by: impl Iterator<Item = LookUpBy>,
    ids: &mut [Arc<BatchIds>],
) -> Result<()> {
    let mut copies = HashMap::new();
    for (by, ids) in by.zip(ids) {
        let values = match by {
            LookUpBy::Source => continue,
            LookUpBy::Nodes(number) => sample.nodes_of(number)?.nodes(),
            LookUpBy::Edges(number) => sample.edges_of(number)?.edge_ids(),
        };
        let copy = match copies.entry(by) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let array = Array::from_slice("ids", values, &[values.len()]);
                new.insert(Arc::new(BatchIds::copy_of(&array)?))
            }
        };
        *ids = Arc::clone(copy);
    }
    Ok(())
}
