//! Measures an index against an exact search of the rows that it was built from.

use std::ops::Range;

use super::flat;
use super::list_rows::ListRows;
use super::{Index, SearchOptions};
use crate::array::Array;
use crate::cluster::input;
use crate::distance::StoredRows;
use crate::error::{Result, ensure, error};
use crate::host::{arrays, interrupt, memory};
use crate::index::cosine::normalise_rows;
use crate::simd::InstructionSet;
use crate::table::Tensor;

struct OriginalRows<'a> {
    rows: &'a Tensor,
    ids: Option<&'a [i64]>,
    /// Whether the index compares rows at length one.
    normalises: bool,
}

impl ListRows for OriginalRows<'_> {
    fn len(&self, _: usize) -> usize {
        self.rows.len()
    }

    fn buffer_len(&self, count: usize) -> usize {
        count.min(self.rows.len()) * self.rows.shape()[1]
    }

    fn rows<'a>(
        &'a self,
        _: usize,
        rows: Range<usize>,
        buffer: &'a mut Vec<f32>,
    ) -> Result<StoredRows<'a>> {
        let dim = self.rows.shape()[1];
        buffer.resize(rows.len() * dim, 0.0);
        if !self.normalises {
            return Ok(StoredRows::Floats(bytemuck::cast_slice(
                self.rows.block_f32(rows, buffer)?,
            )));
        }
        self.rows.read_f32(&memory::collect(rows, "a block of rows")?, buffer)?;
        normalise_rows(InstructionSet::chosen()?, buffer, dim);
        Ok(StoredRows::Floats(bytemuck::cast_slice(buffer)))
    }

    fn id(&self, _: usize, row: usize) -> i64 {
        self.ids.map_or(row as i64, |ids| ids[row])
    }
}

impl Index {
    /// The share of the queries' `k` exact neighbours among `rows` that a search finds.
    ///
    /// `rows` and `ids` are what the index was built from.
    pub fn recall(
        &self,
        rows: &Tensor,
        ids: Option<&Array>,
        queries: &Array,
        k: i64,
        parameters: SearchOptions,
    ) -> Result<f64> {
        let plan = self.plan(k, parameters)?;
        let values = self.read_queries(queries)?;
        let shape = [self.lists.rows(), self.model.dim];
        let count = self.lists.rows();
        input::columns(rows.dtype(), rows.shape())?;
        ensure!(
            rows.shape() == shape,
            InvalidArgument,
            "rows has shape {:?}, but the index was built from rows of shape {shape:?}",
            rows.shape()
        );
        if let Some(ids) = ids {
            let len = ids.vector_len()?;
            ensure!(
                len == count,
                InvalidArgument,
                "ids has {len} values, but there are {count} rows"
            );
        }
        let ids = ids.map(arrays::ids).transpose()?;
        let originals =
            OriginalRows { rows, ids: ids.as_deref(), normalises: self.model.normalises() };
        let mut hits = 0usize;
        let mut wanted = 0usize;
        for queries in self.batches(&values, plan.scan)? {
            let exact = rows.while_unchanged(|| flat::search_all(&originals, queries, plan.k))?;
            for (exact, found) in exact.iter().zip(self.find(queries, plan)?) {
                interrupt::check()?;
                let mut found = memory::collect(found.take_ids(), "the results")?;
                found.sort_unstable();
                let stray = found.iter().find(|id| !(0..count as i64).contains(id));
                if let (None, Some(id)) = (&ids, stray) {
                    return Err(error!(
                        InvalidArgument,
                        "the index holds the id {id}, which is no row's number; pass the rows' ids"
                    ));
                }
                for id in exact.take_ids() {
                    hits += usize::from(found.binary_search(&id).is_ok());
                    wanted += 1;
                }
            }
        }
        ensure!(wanted > 0, InvalidArgument, "recall needs at least one query and one finite row");
        Ok(hits as f64 / wanted as f64)
    }
}
