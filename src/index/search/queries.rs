//! What every step of a search is given: a batch of queries as `f32`, and how many results and
//! lists the caller wants.

use crate::distance::CostMetric;
use crate::simd::InstructionSet;
use crate::table::Table;

/// The most results, lists visited, and width of a walk through the graph, for one query.
pub(crate) const MAX_K: usize = 1 << 20;
/// Bounds the working memory: a batch has about this many results, visits and lines of queries.
pub(super) const ENTRIES_PER_BATCH: usize = 1 << 20;

/// How hard [`Index::search`](crate::Index::search) looks.
///
/// ```
/// # use rowfeed::{Index, IndexBuilderOptions, Tensor};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("rows.index");
/// # let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// # Index::build(&rows, None, "Flat", &path, None, &IndexBuilderOptions::default())?;
/// # let index = Index::open(&path)?;
/// use rowfeed::{SearchOptions, Stream};
///
/// let mut options = SearchOptions::default();
/// options.rerank = Some(&rows);
/// let mut distance = [0.0f32];
/// index.search(&[3.0f32], 1, options, &mut distance, &mut [0i64], Stream::default())?;
/// assert_eq!(distance, [4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct SearchOptions<'a> {
    /// How many lists a query visits. By default it is the file's setting.
    pub nprobe: Option<i64>,
    /// How many centroids a walk through the graph keeps in play. By default it is the file's.
    pub ef_search: Option<i64>,
    /// The rows of the index by id. Exact distances to them then choose among the candidates.
    pub rerank: Option<&'a Table>,
    /// How many candidates a query has for `rerank`. By default it is 4 `k`, and at least 100.
    pub candidates: Option<i64>,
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
    pub(crate) metric: CostMetric,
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
