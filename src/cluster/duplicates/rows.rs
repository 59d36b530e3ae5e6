//! One rank's rows in the form in which they are compared.
//!
//! For the cosine that is at length one, where the squared distance is `2 - 2 cosine`. So all other
//! files know only distances. Values are checked whenever they are read, which costs no pass.

use std::ops::Deref;

use crate::cluster::input;
use crate::cluster::rows::RankRows;
use crate::comm::Communicator;
use crate::distance;
use crate::distance::Metric;
use crate::error::Result;
use crate::table::Tensor;

/// Derefs to the rows as they are stored.
pub(super) struct ComparedRows {
    rows: RankRows,
    metric: Metric,
}

impl Deref for ComparedRows {
    type Target = RankRows;

    fn deref(&self) -> &RankRows {
        &self.rows
    }
}

impl ComparedRows {
    /// Collective.
    pub(super) fn new(table: Tensor, metric: Metric, comm: &dyn Communicator) -> Result<Self> {
        let mut rows = comm.agree(RankRows::new(table))?;
        comm.ensure_same(&[("the number of columns", &rows.dim)])?;
        rows.number_globally(comm)?;
        Ok(Self { rows, metric })
    }

    /// Fills `out` with the rows that have these local numbers.
    pub(super) fn read(&self, rows: &[usize], out: &mut [f32]) -> Result<()> {
        let dim = self.dim;
        self.table.read_f32(rows, out)?;
        if !distance::bit_range(self.set, out, 1.0).is_within(distance::value_limit(dim))
            && let Some(at) = input::first_refused(out, dim)
        {
            return Err(input::refusal("rows", rows[at / dim], at % dim, out[at], dim));
        }
        self.scale(out);
        Ok(())
    }

    /// Turns rows as they are stored into rows as they are compared.
    pub(super) fn scale(&self, values: &mut [f32]) {
        for row in values.chunks_mut(self.dim) {
            if self.metric == Metric::Cosine && self.is_comparable(row) {
                distance::normalise(self.set, row);
            }
        }
    }

    /// A row of zeros has no cosine with any row.
    pub(super) fn is_comparable(&self, row: &[f32]) -> bool {
        self.metric == Metric::L2 || row.iter().any(|&value| value != 0.0)
    }
}
