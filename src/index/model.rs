//! A trained index without its rows, as plain data: the transforms, the centroids, their graph and
//! the quantiser.
//!
//! A build trains a [`Model`], `faiss` writes and reads it, and a search uses it.

use half::f16;

use super::Spec;
use super::cosine::Normalisation;
use super::hnsw::{Hnsw, Points};
use super::spec::{Encoding, IndexKind, IvfSpec, Opq};
use crate::distance::CostMetric;
use crate::simd::InstructionSet;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Model {
    /// Compares rows after their transforms.
    pub(crate) metric: CostMetric,
    /// The columns of a row or a query.
    pub(crate) dim: usize,
    pub(crate) normalisation: Normalisation,
    /// `None` for `Flat` and `SQfp16`, which have all their rows in one list.
    pub(crate) ivf: Option<Ivf>,
    /// Whether that one list holds `f16` values.
    pub(crate) is_flat_fp16: bool,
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
    pub(crate) coarse_metric: CostMetric,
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
    /// The nearest `f16` to each value.
    Fp16,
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
    /// That of a `Flat` index.
    pub(crate) fn flat(metric: CostMetric, dim: usize) -> Self {
        Self { metric, dim, normalisation: Normalisation::None, ivf: None, is_flat_fp16: false }
    }

    /// Whether rows and queries are compared at length one.
    pub(crate) fn normalises(&self) -> bool {
        self.normalisation != Normalisation::None
    }

    /// The bytes that a row takes, without its id.
    pub(crate) fn code_size(&self) -> usize {
        match &self.ivf {
            Some(ivf) => ivf.code_size(),
            None if self.is_flat_fp16 => self.dim * size_of::<f16>(),
            None => self.dim * size_of::<f32>(),
        }
    }

    /// A file does not say how many parts its rotation was trained for. They are taken to be those
    /// of the product quantiser, or 1.
    pub(crate) fn spec(&self) -> Spec {
        let normalisation = self.normalisation;
        let Some(ivf) = &self.ivf else {
            let kind = if self.is_flat_fp16 { IndexKind::Fp16 } else { IndexKind::Flat };
            return Spec { normalisation, kind };
        };
        let (encoding, parts) = match ivf.fine_quantizer {
            FineQuantizer::Flat => (Encoding::Flat, 1),
            FineQuantizer::Fp16 => (Encoding::Fp16, 1),
            FineQuantizer::Sq8 { .. } => (Encoding::Sq8, 1),
            FineQuantizer::Pq(ProductQuantizer { parts, bits, .. }) => {
                (Encoding::Pq { parts, bits }, parts)
            }
        };
        let dim = Some(ivf.inner_dim).filter(|&inner| inner != self.dim);
        let kind = IndexKind::Ivf(IvfSpec {
            opq: ivf.rotation.as_ref().map(|_| Opq { parts, dim }),
            lists: ivf.lists(),
            links: ivf.graph.as_ref().map(Hnsw::links_per_level),
            encoding,
        });
        Spec { normalisation, kind }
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
            FineQuantizer::Fp16 => self.inner_dim * size_of::<f16>(),
            FineQuantizer::Sq8 { .. } => self.inner_dim,
            FineQuantizer::Pq(pq) => (pq.parts * pq.bits).div_ceil(8),
        }
    }
}
