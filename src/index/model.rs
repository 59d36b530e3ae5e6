//! A trained index without its rows, as plain data: the rotation, the centroids, their graph and
//! the quantiser.
//!
//! A build trains a [`Model`], `faiss` writes and reads it, and a search uses it.

use super::Spec;
use super::hnsw::{Hnsw, Points};
use super::spec::{Encoding, IvfSpec, Opq};
use crate::distance::Metric;
use crate::simd::InstructionSet;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Model {
    pub(crate) metric: Metric,
    /// The columns of a row or a query.
    pub(crate) dim: usize,
    /// `None` for `Flat`.
    pub(crate) ivf: Option<Ivf>,
}

/// Inverted lists: a row is rotated, goes to its nearest centroid's list, and is encoded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ivf {
    /// `[inner_dim][Model::dim]`, applied as `A x`.
    pub(crate) rotation: Option<Vec<f32>>,
    /// The columns after the rotation.
    pub(crate) inner_dim: usize,
    /// `[lists][inner_dim]`.
    pub(crate) centroids: Vec<f32>,
    /// Finds the lists. Only a file of Faiss's has another than the index's own.
    pub(crate) coarse_metric: Metric,
    /// Over the centroids.
    pub(crate) graph: Option<Hnsw>,
    pub(crate) fine_quantizer: FineQuantizer,
    /// Whether a code stands for the row less its centroid. Never so for [`FineQuantizer::Flat`].
    pub(crate) residual: bool,
    /// The lists that a search visits unless told otherwise.
    pub(crate) nprobe: usize,
}

/// How a row in a list is encoded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FineQuantizer {
    /// The values themselves.
    Flat,
    /// A byte for each column, which decodes as `low + span * (code + 0.5) / 255`.
    Sq8 {
        low: Vec<f32>,
        span: Vec<f32>,
    },
    Pq(ProductQuantizer),
}

/// A product quantiser. Part `m` of a code is its `bits` bits from bit `m * bits`, low bits first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ProductQuantizer {
    pub(crate) parts: usize,
    pub(crate) bits: usize,
    /// `[parts][2^bits][inner_dim / parts]`.
    pub(crate) codebooks: Vec<f32>,
}

impl Model {
    /// The bytes that a row takes, without its id.
    pub(crate) fn code_size(&self) -> usize {
        self.ivf.as_ref().map_or(self.dim * size_of::<f32>(), Ivf::code_size)
    }

    /// A file does not say how many parts its rotation was trained for. They are taken to be those
    /// of the product quantiser, or 1.
    pub(crate) fn spec(&self) -> Spec {
        let Some(ivf) = &self.ivf else { return Spec::Flat };
        let (encoding, parts) = match ivf.fine_quantizer {
            FineQuantizer::Flat => (Encoding::Flat, 1),
            FineQuantizer::Sq8 { .. } => (Encoding::Sq8, 1),
            FineQuantizer::Pq(ProductQuantizer { parts, bits, .. }) => {
                (Encoding::Pq { parts, bits }, parts)
            }
        };
        let dim = Some(ivf.inner_dim).filter(|&inner| inner != self.dim);
        Spec::Ivf(IvfSpec {
            opq: ivf.rotation.as_ref().map(|_| Opq { parts, dim }),
            lists: ivf.lists(),
            links: ivf.graph.as_ref().map(Hnsw::links_per_level),
            encoding,
        })
    }
}

impl Ivf {
    /// Faiss ends a walk through the graph at `ef_search`, even if it is asked for more lists.
    pub(crate) fn set_nprobe(&mut self, nprobe: usize) {
        self.nprobe = nprobe;
        if let Some(graph) = &mut self.graph {
            graph.ef_search = graph.ef_search.max(nprobe as u32);
        }
    }

    pub(crate) fn lists(&self) -> usize {
        self.centroids.len() / self.inner_dim
    }

    pub(crate) fn centroid(&self, list: usize) -> &[f32] {
        &self.centroids[list * self.inner_dim..][..self.inner_dim]
    }

    /// The centroids, as the graph takes them.
    pub(crate) fn points(&self, set: InstructionSet) -> Points<'_> {
        Points { set, metric: self.coarse_metric, dim: self.inner_dim, values: &self.centroids }
    }

    pub(crate) fn code_size(&self) -> usize {
        match &self.fine_quantizer {
            FineQuantizer::Flat => self.inner_dim * size_of::<f32>(),
            FineQuantizer::Sq8 { .. } => self.inner_dim,
            FineQuantizer::Pq(pq) => (pq.parts * pq.bits).div_ceil(8),
        }
    }
}
