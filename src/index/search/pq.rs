//! Scans product-quantised rows, query by query: a query's one table serves all of its lists.
//!
//! For a row `c + r` in the list of centroid `c`, the table holds the parts of the last term of
//!
//! ```text
//! |q - c - r|² = |q - c|² + (|c + r|² - |c|²) - 2 q·r
//! ```
//!
//! The first term was found with the list. The second does not depend on the query: it is worked
//! out on a row's first visit and kept, which takes less memory and time than a table per list.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::list_rows::IvfLists;
use super::queries::Queries;
use super::tasks::{self, ListVisit};
use super::top_k::TopK;
use crate::distance::{self, CostMetric, PqTerm};
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::{interrupt, memory};
use crate::index::faiss::InvertedLists;
use crate::index::model::ProductQuantizer;
use crate::simd::InstructionSet;

const ROWS_PER_BLOCK: usize = 1 << 12;
/// Past this, second terms are worked out on every visit, to the same result.
const MAX_CACHED_BYTES: usize = 1 << 30;
const LOOKUPS_PER_TASK: [usize; 2] = [1 << 16, 1 << 20];

pub(super) struct PqScanner {
    parts: usize,
    bits: usize,
    /// The codebooks as `[column][codeword]`.
    columns: Vec<f32>,
    /// The second terms of each block of each list.
    cached_terms: Vec<OnceBox<Vec<f32>>>,
    cached_bytes: AtomicUsize,
}

/// One thread's working memory.
struct PqScratch {
    /// Whose `table` is.
    query: Option<u32>,
    table: Vec<f32>,
    costs: Vec<f32>,
}

impl PqScanner {
    pub(super) fn new(pq: &ProductQuantizer, lists: &InvertedLists) -> Result<Self> {
        let ProductQuantizer { parts, bits, ref codebooks } = *pq;
        let words = 1 << bits;
        let width = (codebooks.len() >> bits) / parts;
        let mut columns = memory::zeroed(codebooks.len(), "the codebooks")?;
        for (at, &value) in codebooks.iter().enumerate() {
            interrupt::check_at(at)?;
            let part = at / width / words;
            let word = at / width % words;
            let column = at % width;
            columns[(part * width + column) * words + word] = value;
        }
        let blocks = lists.len() + lists.rows() / ROWS_PER_BLOCK;
        let cached_terms = memory::collect((0..blocks).map(|_| OnceBox::new()), "the lists")?;
        Ok(Self { parts, bits, columns, cached_terms, cached_bytes: 0.into() })
    }

    /// Each query's best `k` rows of the lists that it visits. A query's visits are together.
    pub(super) fn scan(
        &self,
        index: IvfLists,
        queries: Queries,
        visits: &[ListVisit],
        k: usize,
    ) -> Result<Vec<TopK>> {
        let set = queries.set;
        let best = TopK::many(queries.len(), k, index.lists.rows())?;
        let (term, has_second) = match queries.metric {
            CostMetric::L2 if index.ivf.residual => (PqTerm::Product(-2.0), true),
            CostMetric::L2 => (PqTerm::SquaredDifference, false),
            CostMetric::InnerProduct => (PqTerm::Product(-1.0), false),
        };
        let start = || {
            let costs = memory::with_capacity(ROWS_PER_BLOCK, "a block of rows")?;
            Ok(PqScratch { query: None, table: self.table()?, costs })
        };
        // Making a table takes as long as scanning this many rows. Visits count as longer by their
        // share of that, so that tasks are even however short the lists.
        let table_rows = self.columns.len() / (8 * self.parts);
        let padding = table_rows * queries.len() / visits.len().max(1);
        let len = |visit: &ListVisit| index.list(visit.list as usize).len + padding;
        let [least, most] = LOOKUPS_PER_TASK.map(|n| n.div_ceil(self.parts).max(4 * table_rows));
        tasks::run_scans(visits, len, least..=most, start, |scratch, visit, rows| {
            let PqScratch { query, table, costs } = scratch;
            let number = visit.list as usize;
            let list = index.list(visit.list as usize);
            let mut rows = rows.start..rows.end.min(list.len);
            if !rows.is_empty() && query.replace(visit.query) != Some(visit.query) {
                distance::fill_pq_table(set, term, queries.get(visit.query), &self.columns, table);
            }
            let first = if index.ivf.residual { visit.cost } else { 0.0 };
            while !rows.is_empty() {
                let block = rows.start / ROWS_PER_BLOCK;
                let count = rows.end.min((block + 1) * ROWS_PER_BLOCK) - rows.start;
                costs.clear();
                if has_second {
                    let second = self.second_terms(set, index, number, block)?;
                    let second = &second[rows.start % ROWS_PER_BLOCK..][..count];
                    costs.extend(second.iter().map(|second| first + second));
                }
                costs.resize(count, first);
                distance::add_pq_entries(set, table, self.bits, list.codes_from(rows.start), costs);
                best[visit.query as usize].offer(costs, |row| list.id(rows.start + row));
                rows.start += count;
            }
            Ok(())
        })?;
        Ok(best)
    }

    fn table(&self) -> Result<Vec<f32>> {
        memory::zeroed(self.parts << self.bits, "a table of distances")
    }

    fn second_terms(
        &self,
        set: InstructionSet,
        index: IvfLists,
        list: usize,
        block: usize,
    ) -> Result<Cow<'_, [f32]>> {
        // A list has at most one block more than the rows before the next one account for.
        let slot =
            &self.cached_terms[list + index.lists.rows_before(list) / ROWS_PER_BLOCK + block];
        if let Some(terms) = slot.get() {
            return Ok(Cow::Borrowed(terms));
        }
        let mut table = self.table()?;
        let rows = index.list(list);
        let first = block * ROWS_PER_BLOCK;
        distance::fill_pq_table(
            set,
            PqTerm::Growth,
            index.ivf.centroid(list),
            &self.columns,
            &mut table,
        );
        let mut terms = memory::zeroed(ROWS_PER_BLOCK.min(rows.len - first), "the rows' terms")?;
        distance::add_pq_entries(set, &table, self.bits, rows.codes_from(first), &mut terms);
        Ok(match self.cached_bytes.fetch_add(size_of_val(&terms[..]), Relaxed) {
            ..MAX_CACHED_BYTES => Cow::Borrowed(slot.get_or_init(|| Box::new(terms))),
            _ => {
                fallback!(
                    "a search has kept {MAX_CACHED_BYTES} bytes of terms for PQ codes, which is the \
                     limit; the other rows' terms are worked out on every visit"
                );
                Cow::Owned(terms)
            }
        })
    }
}
