//! What every step of a search is given: a batch of queries as `f32`, and how many results and
//! lists the caller wants.

use crate::distance::Metric;
use crate::simd::InstructionSet;
use crate::table::Table;

/// The most results, lists visited, and width of a walk through the graph, for one query.
pub(crate) const MAX_K: usize = 1 << 20;
/// Bounds the working memory: a batch has about this many results, visits and lines of queries.
pub(super) const ENTRIES_PER_BATCH: usize = 1 << 20;

/// How hard a search looks.
#[derive(Clone, Copy, Default)]
pub(crate) struct SearchParameters<'a> {
    /// How many lists a query visits. By default it is the file's setting.
    pub(crate) nprobe: Option<i64>,
    /// How many centroids a walk through the graph keeps in play. By default it is the file's.
    pub(crate) ef_search: Option<i64>,
    /// The rows of the index by id. Exact distances to them then choose among the candidates.
    pub(crate) rerank: Option<&'a Table>,
    /// How many candidates a query has for `rerank`. By default it is 4 `k`, and at least 100.
    pub(crate) candidates: Option<i64>,
}

/// The checked numbers of one scan of the index.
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
