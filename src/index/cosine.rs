//! Cosine similarity, as Faiss has it: the inner product of rows that are scaled to length one.
//!
//! A file has no such metric. It has the inner product and an `L2norm` transform, through which
//! every row and every query goes. So Faiss needs no help to search it, or to add to it.

use crate::distance::{self, CostMetric, Metric};
use crate::simd::InstructionSet;

/// Where an index scales its rows and queries to length one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Normalisation {
    #[default]
    None,
    /// Before the rotation, if there is one: `L2norm,OPQ16,...`.
    First,
    /// `OPQ16_64,L2norm,...`.
    AfterRotation,
}

impl Metric {
    /// That of an index with this stored metric and this transform.
    pub(super) fn of(stored: CostMetric, normalisation: Normalisation) -> Self {
        let is_cosine = stored == CostMetric::InnerProduct && normalisation != Normalisation::None;
        if is_cosine { Self::Cosine } else { stored.into() }
    }
}

/// Scales each row to length one. A row of zeros has no direction and stays as it is, as in Faiss,
/// so its cosine with any other is 0.
pub(super) fn normalise_rows(set: InstructionSet, rows: &mut [f32], dim: usize) {
    for row in rows.chunks_mut(dim).filter(|row| !is_zero(row)) {
        distance::normalise(set, row);
    }
}

pub(super) fn is_zero(row: &[f32]) -> bool {
    row.iter().all(|&value| value == 0.0)
}
