//! Scans lists by computing the cost of every row in full, as for `Flat`, SQfp16 and SQ8 codes.
//!
//! Visits are sorted by list, so that a block of rows is decoded once for all the queries that
//! visit it.

use super::list_rows::ListRows;
use super::queries::Queries;
use super::shortlist;
use super::tasks::{self, ListVisit};
use super::top_k::TopK;
use crate::distance;
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{LANES, Line};

/// The most queries that share a pass over a list.
const QUERIES_PER_SCAN: usize = 64;
/// So that a block stays in the first-level cache.
const VALUES_PER_BLOCK: usize = 1 << 12;
/// A list with one visitor needs no block, and is scored this many rows at a time.
const ROWS_IN_PLACE: usize = 1024;
const MIN_VALUES_PER_TASK: usize = 1 << 15;
const MAX_VALUES_PER_TASK: usize = 1 << 19;

/// One thread's working memory.
struct FlatScratch {
    /// A decoded block, aligned for vector loads.
    lines: Vec<Line>,
    costs: Vec<f32>,
    /// For [`ListRows::rows`].
    buffer: Vec<f32>,
}

/// Each query's best `k` rows of a source with one list.
pub(super) fn search_all(source: &impl ListRows, queries: Queries, k: usize) -> Result<Vec<TopK>> {
    if shortlist::is_worthwhile(source.len(0), queries, k) {
        return shortlist::search_all(source, queries, k);
    }
    let visit = |query| ListVisit { query: query as u32, list: 0, cost: 0.0 };
    scan(source, queries, memory::collect((0..queries.len()).map(visit), "the queries")?, k)
}

/// Each query's best `k` rows of the lists that it visits.
pub(super) fn scan(
    source: &impl ListRows,
    queries: Queries,
    mut visits: Vec<ListVisit>,
    k: usize,
) -> Result<Vec<TopK>> {
    let Queries { set, metric, dim, .. } = queries;
    let best = TopK::many(queries.len(), k, source.total())?;
    visits.sort_unstable_by_key(|visit| u64::from(visit.list) << 32 | u64::from(visit.query));
    let lists = visits.chunk_by(|a, b| a.list == b.list);
    let scans = lists.flat_map(|visits| visits.chunks(QUERIES_PER_SCAN));
    let scans = memory::collect(scans, "the lists to visit")?;
    let block = (VALUES_PER_BLOCK / dim).max(1).next_multiple_of(4);
    let start = || {
        let lines: Vec<Line> = memory::zeroed((block * dim).div_ceil(LANES), "a block of rows")?;
        let most = block.max(ROWS_IN_PLACE);
        let buffer = memory::with_capacity(source.buffer_len(most), "a block of rows")?;
        Ok(FlatScratch { lines, costs: memory::zeroed(most, "a block of rows")?, buffer })
    };
    let len = |visits: &&[ListVisit]| source.len(visits[0].list as usize);
    let least = MIN_VALUES_PER_TASK.div_ceil(dim.max(64));
    let most = MAX_VALUES_PER_TASK.div_ceil(dim.max(64));
    tasks::run_scans(&scans, len, least..=most, start, |state, visits, rows| {
        let FlatScratch { lines, costs, buffer } = state;
        let list = visits[0].list as usize;
        let alone = visits.len() == 1;
        for part in parallel::ranges(rows.len(), if alone { ROWS_IN_PLACE } else { block }) {
            let first = rows.start + part.start;
            let costs = &mut costs[..part.len()];
            let stored = source.rows(list, first..first + part.len(), buffer)?;
            let offer = |query: u32, costs: &[f32]| {
                best[query as usize].offer(costs, |row| source.id(list, first + row));
            };
            if alone {
                distance::costs_of_stored(set, metric, queries.get(visits[0].query), stored, costs);
                offer(visits[0].query, costs);
                continue;
            }
            let values = &mut bytemuck::cast_slice_mut(lines)[..part.len() * dim];
            distance::decode_stored(set, stored, values);
            for visit in *visits {
                distance::costs_of_all(set, metric, queries.get(visit.query), values, costs);
                offer(visit.query, costs);
            }
        }
        Ok(())
    })?;
    Ok(best)
}
