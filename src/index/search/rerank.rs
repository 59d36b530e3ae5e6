//! Orders the candidates of a search by their exact distances to the rows of a table.
//!
//! The candidates of all queries of a batch are put end to end, and looked up in the table by id.
//! Each task then reads some of their rows as a gather would, and scores them while they are in
//! its cache. So a table on disk gets all the reads of a task at once, and a compressed one is
//! decoded. Each row gets the canonical cost that a `Flat` index would give it.

use super::queries::Queries;
use super::top_k::TopK;
use crate::cluster::input;
use crate::distance;
use crate::error::{Result, ensure, error};
use crate::host::{memory, parallel};
use crate::index::cosine::normalise_rows;
use crate::index::model::Model;
use crate::simd;
use crate::table::{ABSENT, Form, Table};

/// The rows of a task stay in the second-level cache, unless they would be too few to keep a disk
/// busy.
const BYTES_PER_TASK: usize = 256 << 10;
const MIN_ROWS_PER_TASK: usize = 64;
/// The queries whose candidates one task sorts.
const QUERIES_PER_TASK: usize = 16;

/// The table of one search, which fits the index.
#[derive(Clone, Copy)]
pub(super) struct Reranker<'a> {
    table: &'a Table,
    /// Whether the index compares rows at length one.
    normalises: bool,
}

/// Every query's candidates, end to end.
struct Candidates {
    ids: Vec<i64>,
    /// The query of each.
    queries: Vec<u32>,
}

impl Candidates {
    /// An id that the index holds twice has one row in the table, and so is one candidate.
    fn of(found: Vec<TopK>) -> Result<Self> {
        let mut each: Vec<Vec<i64>> = memory::filled(Vec::new(), found.len(), "the candidates")?;
        let tasks = found.chunks(QUERIES_PER_TASK).zip(each.chunks_mut(QUERIES_PER_TASK));
        parallel::for_each(tasks, |(found, each)| {
            for (best, ids) in found.iter().zip(each) {
                *ids = memory::collect(best.take_ids().filter(|&id| id != -1), "the candidates")?;
                ids.sort_unstable();
                ids.dedup();
            }
            Ok(())
        })?;
        let total = each.iter().map(Vec::len).sum();
        let mut all = Self {
            ids: memory::with_capacity(total, "the candidates")?,
            queries: memory::with_capacity(total, "the candidates")?,
        };
        for (ids, query) in each.into_iter().zip(0..) {
            all.ids.extend(ids);
            all.queries.resize(all.ids.len(), query);
        }
        Ok(all)
    }
}

impl<'a> Reranker<'a> {
    pub(super) fn new(table: &'a Table, model: &Model) -> Result<Self> {
        let dim = model.dim;
        ensure!(
            table.row_shape() == [dim],
            InvalidArgument,
            "rerank has shape {:?}, but this index needs a table of shape [rows, {dim}]",
            table.shape()
        );
        input::columns(table.dtype(), table.shape()).map_err(|error| error.about("rerank"))?;
        Ok(Self { table, normalises: model.normalises() })
    }

    /// Each query's best `k` of the rows that were `found` for it.
    pub(super) fn rerank(&self, queries: Queries, found: Vec<TopK>, k: usize) -> Result<Vec<TopK>> {
        let candidates = Candidates::of(found)?;
        let rows = self.rows_of(&candidates.ids)?;
        let costs = self.costs(queries, &candidates.queries, &rows)?;
        if let Some(at) = costs.iter().position(|cost| !cost.is_finite()) {
            return Err(error!(
                InvalidArgument,
                "in rerank, the row of id {} has a value that is not finite, or is so large that a \
                 distance overflows; pass the rows that the index was built from",
                candidates.ids[at]
            ));
        }
        let best = TopK::many(queries.len(), k, rows.len())?;
        let mut first = 0;
        for own in candidates.queries.chunk_by(|one, next| one == next) {
            best[own[0] as usize]
                .offer(&costs[first..][..own.len()], |i| candidates.ids[first + i]);
            first += own.len();
        }
        Ok(best)
    }

    fn rows_of(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let rows = self.table.find_rows(ids)?;
        match rows.iter().position(|&row| row == ABSENT) {
            None => Ok(rows),
            Some(at) => Err(error!(
                BadId,
                "the search found the id {}, but that is none of the {} rows of rerank; pass all \
                 the rows of the index, as a store with their ids if it was given any",
                ids[at],
                self.table.len()
            )),
        }
    }

    /// The cost of each of the table's `rows` for the query that `owners` names.
    fn costs(&self, queries: Queries, owners: &[u32], rows: &[i64]) -> Result<Vec<f32>> {
        let Queries { set, metric, dim, .. } = queries;
        let dtype = self.table.dtype();
        let row_bytes = self.table.row_bytes();
        let step = (BYTES_PER_TASK / row_bytes).max(MIN_ROWS_PER_TASK);
        let mut costs = memory::zeroed(rows.len(), "the candidates")?;
        let tasks = rows.chunks(step).zip(owners.chunks(step)).zip(costs.chunks_mut(step));
        let start = || {
            let buffer = memory::zeroed(step.min(rows.len()) * row_bytes, "the candidates' rows")?;
            Ok((buffer, memory::zeroed::<f32>(dim, "a row")?))
        };
        parallel::fold(tasks, start, |(buffer, row), ((rows, owners), costs)| {
            let bytes = &mut buffer[..rows.len() * row_bytes];
            self.table.read(rows, Form::Decoded, bytes)?;
            for ((bytes, &query), cost) in bytes.chunks(row_bytes).zip(owners).zip(costs) {
                simd::to_f32(set, dtype, bytes, row);
                if self.normalises {
                    normalise_rows(set, row, dim);
                }
                *cost = distance::cost_of(set, metric, queries.get(query), row);
            }
            Ok(())
        })?;
        Ok(costs)
    }
}
