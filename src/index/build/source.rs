//! Where the rows of an add come from: a table, or a callback that makes a block at a time.
//!
//! Either way, [`read`] gives a block as a table of checked rows.

use std::ops::Range;

use super::fingerprint::Fingerprint;
use super::input::{self, FloatRows};
use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::memory;
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// Asks a callback for a range of rows, and keeps its answer.
pub(crate) struct BlockRequest {
    set: InstructionSet,
    dim: usize,
    pub(crate) range: Range<usize>,
    /// The rows of the whole block. A callback may give them all when it is asked for the first
    /// few.
    whole: usize,
    /// What the latest [`Self::set`] came to.
    answer: Option<Result<(FloatRows, Option<Vec<i64>>)>>,
}

impl BlockRequest {
    /// A view of `values` as the rows that are asked for.
    pub(super) fn as_rows<'a>(&self, values: &'a [f32]) -> Result<Array<'a>> {
        Array::from(values).named("the block").reshape(&[self.range.len(), self.dim])
    }

    /// Takes checked copies of the rows and their ids. An error is kept too, and the add fails with
    /// it.
    pub(crate) fn set(&mut self, given: Result<(&Array, Option<&Array>)>) -> Result<()> {
        let first = self.range.start;
        let count = self.range.len();
        let answer = given.and_then(|(rows, ids)| {
            let values = input::block(self.set, rows, first, self.dim)?;
            let len = rows.shape()[0];
            ensure!(
                len == count || len == self.whole,
                InvalidArgument,
                "it gave {len} rows, but must give {count}"
            );
            let ids = match ids {
                Some(ids) => {
                    Some(memory::collect(input::ids(ids, first, len)?.iter().copied(), "ids")?)
                }
                None => None,
            };
            Ok((values, ids))
        });
        self.answer.insert(answer).as_ref().map(drop).map_err(Clone::clone)
    }
}

/// Calls [`BlockRequest::set`], and returns the request with whether the callback has succeeded.
pub(crate) type ReadBlock<'a> = &'a dyn Fn(BlockRequest) -> (BlockRequest, bool);

pub(super) enum AddSource<'a> {
    Table {
        rows: Tensor,
        /// The fingerprint of the rows, if this call has checked them already.
        checked: Option<Fingerprint>,
    },
    Callback {
        count: usize,
        read: ReadBlock<'a>,
        /// The user's word for what the rows are made from, since we look at only a few.
        fingerprint: Option<&'a str>,
    },
}

impl AddSource<'_> {
    pub(super) fn count(&self) -> usize {
        match self {
            Self::Table { rows, .. } => rows.len(),
            Self::Callback { count, .. } => *count,
        }
    }
}

/// Checked rows, and the ids that a callback gave with them. `whole` is as in [`BlockRequest`].
pub(super) fn read(
    set: InstructionSet,
    source: &AddSource,
    range: Range<usize>,
    whole: usize,
    dim: usize,
) -> Result<(Tensor, Option<Vec<i64>>)> {
    let read = match source {
        AddSource::Table { rows, .. } => return Ok((input::slice(rows, range)?, None)),
        AddSource::Callback { read, .. } => read,
    };
    let about = format!("read_block({}, {})", range.start, range.end);
    let (block, succeeded) = read(BlockRequest { set, dim, range, whole, answer: None });
    let answer = match block.answer {
        Some(answer) if succeeded || answer.is_err() => answer,
        _ => Err(error!(Cancelled, "it {}", if succeeded { "gave no rows" } else { "failed" })),
    };
    answer.map(|(rows, ids)| (rows.tensor(), ids)).map_err(|error| error.about(about))
}
