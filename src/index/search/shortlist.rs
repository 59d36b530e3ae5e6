//! Compares many queries with every row of one long list.
//!
//! An 8-bit shortlist rules out nearly all pairs of a row and a query. The rest get their canonical
//! costs, so the results are exactly those of the flat scan.

use super::list_rows::ListRows;
use super::queries::Queries;
use super::tasks;
use super::top_k::TopK;
use crate::distance::{self, MAX_COLUMNS, PairScratch, PairShortlist, TILE_ROWS};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::LANES;

/// They share the work of preparing a block.
const QUERIES_PER_SCAN: usize = 512;
const MIN_QUERIES: usize = 2 * LANES;
/// With fewer rows for each result, too many pairs get onto the shortlist.
const MIN_ROWS_PER_RESULT: usize = 256;
/// So that a block stays in the second-level cache.
const VALUES_PER_BLOCK: usize = 1 << 15;
const MAX_TILES_PER_BLOCK: usize = 16;
const BLOCKS_PER_TASK: usize = 16;

pub(super) fn is_worthwhile(rows: usize, queries: Queries, k: usize) -> bool {
    queries.len() >= MIN_QUERIES && rows / k >= MIN_ROWS_PER_RESULT && queries.dim <= MAX_COLUMNS
}

/// Each query's best `k` rows of a source with one list.
pub(super) fn search_all(source: &impl ListRows, queries: Queries, k: usize) -> Result<Vec<TopK>> {
    let Queries { set, metric, dim, values } = queries;
    let best = TopK::many(queries.len(), k, source.total())?;
    let scans = (values.chunks(QUERIES_PER_SCAN * dim).zip(best.chunks(QUERIES_PER_SCAN)))
        .map(|(values, best)| {
            Ok((Queries { values, ..queries }, PairShortlist::new(set, metric, values, dim)?, best))
        })
        .collect::<Result<Vec<_>>>()?;
    let block = (VALUES_PER_BLOCK / dim / TILE_ROWS).clamp(1, MAX_TILES_PER_BLOCK) * TILE_ROWS;
    let start = || {
        let decoded: Vec<f32> = memory::zeroed(block * dim, "a block of rows")?;
        let buffer = memory::with_capacity(source.buffer_len(block), "a block of rows")?;
        let pairs = memory::with_capacity(block * QUERIES_PER_SCAN, "a block's candidates")?;
        Ok((decoded, PairScratch::new(block, dim)?, buffer, Vec::new(), pairs))
    };
    let len = |_: &_| source.len(0);
    let sizes = block..=block * BLOCKS_PER_TASK;
    tasks::run_scans(&scans, len, sizes, start, |state, scan, rows| {
        let (decoded, codes, buffer, limits, pairs) = state;
        let (queries, shortlist, best) = scan;
        for part in parallel::ranges(rows.len(), block) {
            let first = rows.start + part.start;
            let decoded = &mut decoded[..part.len() * dim];
            let stored = source.rows(0, first..first + part.len(), buffer)?;
            distance::decode_stored(set, stored, decoded);
            limits.clear();
            limits.extend(best.iter().map(TopK::limit));
            shortlist.shortlist(decoded, limits, codes, pairs);
            for &[row, query] in &*pairs {
                let values = &decoded[row as usize * dim..][..dim];
                let cost = distance::cost_of(set, metric, queries.get(query), values);
                best[query as usize].offer(&[cost], |_| source.id(0, first + row as usize));
            }
        }
        Ok(())
    })?;
    Ok(best)
}
