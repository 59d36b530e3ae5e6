//! Tables made of other tables' rows, without a copy.

use std::ops::Range;

use super::{Tensor, ensure_shard_count};
use crate::error::{Result, ensure, error};

impl Tensor {
    /// The rows of `parts`, one after another, without a copy.
    pub(crate) fn concat(parts: &[&Self]) -> Result<Self> {
        Self::concat_named(parts, |i| format!("shards[{i}]"))
    }

    pub(super) fn concat_named(parts: &[&Self], name: impl Fn(usize) -> String) -> Result<Self> {
        // An empty shard has whatever dtype and shape its writer had to hand, as in `np.array([])`.
        let model = (parts.iter().position(|part| part.len() > 0))
            .or_else(|| parts.iter().position(|part| !matches!(part.shape[..], [0] | [0, 0])))
            .unwrap_or(0);
        let first = parts.get(model).ok_or_else(|| {
            error!(InvalidArgument, "there are no shards; an empty table needs one with no rows")
        })?;
        for (i, part) in parts.iter().enumerate().filter(|(_, part)| part.len() > 0) {
            let (dtype, expected) = (part.dtype, first.dtype);
            ensure!(
                dtype == expected,
                BadDtype,
                "{} has dtype {dtype}, but {} has {expected}",
                name(i),
                name(model)
            );
            let (shape, expected) = (part.row_shape(), first.row_shape());
            ensure!(
                shape == expected,
                InvalidArgument,
                "{} has rows of shape {shape:?}, but {} has {expected:?}",
                name(i),
                name(model)
            );
        }
        ensure_shard_count(parts.iter().map(|part| part.shards.len()).sum())?;
        let shards = parts.iter().flat_map(|part| part.current().shards.iter().cloned()).collect();
        Self::from_shards(first.dtype, first.row_shape(), shards)
    }

    /// Consecutive rows.
    pub(crate) fn slice(&self, Range { start, end }: Range<i64>) -> Result<Self> {
        let len = self.len();
        ensure!(
            0 <= start && start <= end && end as usize <= len,
            BadId,
            "start is {start} and stop is {end}, but they must be in order, from 0 to {len}"
        );
        let shards = self.current().shards.iter().zip(&self.starts).map(|(shard, &first)| {
            let local = |row: i64| (row as usize).saturating_sub(first).min(shard.rows());
            shard.slice(local(start)..local(end))
        });
        Self::from_shards(self.dtype, self.row_shape(), shards.collect())
    }
}
