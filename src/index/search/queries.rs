//! What every step of a search is given: a batch of queries as `f32`, and how many results and
//! lists the caller wants.

use crate::distance::Metric;
use crate::simd::InstructionSet;

/// The most results, lists visited, and width of a walk through the graph, for one query.
pub(crate) const MAX_K: usize = 1 << 20;
/// Bounds the working memory: a batch has about this many results, visits and lines of queries.
pub(super) const ENTRIES_PER_BATCH: usize = 1 << 20;

/// How hard to look. `None` stands for the file's own setting.
#[derive(Clone, Copy)]
pub(crate) struct SearchParameters {
    pub(crate) nprobe: Option<i64>,
    pub(crate) ef_search: Option<i64>,
}

/// The checked numbers of one call.
#[derive(Clone, Copy)]
pub(super) struct CheckedParameters {
    pub(super) k: usize,
    pub(super) nprobe: usize,
    /// At least `nprobe`.
    pub(super) ef: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Queries<'a> {
    pub(crate) set: InstructionSet,
    pub(crate) metric: Metric,
    pub(crate) dim: usize,
    pub(crate) values: &'a [f32],
}

impl<'a> Queries<'a> {
    pub(super) fn len(self) -> usize {
        self.values.len() / self.dim
    }

    pub(super) fn get(self, query: u32) -> &'a [f32] {
        &self.values[query as usize * self.dim..][..self.dim]
    }
}
