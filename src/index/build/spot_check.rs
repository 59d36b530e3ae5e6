//! Notices that a callback no longer gives the rows that its finished blocks were made from.
//!
//! The first rows of each block are saved beside it. A rerun asks for some of them again. A model
//! need not give the same bits twice, so rows that differ only by rounding pass.

use super::record::{RecordFile, RecordKey, RecordWriter};
use super::work_folder::WorkFolder;
use crate::error::{Result, ensure};
use crate::host::memory;

/// The rows that are saved for each block, and the blocks that a rerun looks at.
pub(super) const ROWS: usize = 8;
pub(super) const BLOCKS: usize = 8;
/// Rounding may move a row by this much of its length. A model in bfloat16 moves it by about 1%.
const SHARE_OF_LENGTH: f64 = 0.05;
/// Rows far from the origin are all alike by that measure, so it must also be within this much of
/// the distance between two rows of the block.
const SHARE_OF_DISTANCE: f64 = 0.2;
/// The rows of a block from which both are estimated.
const MEASURED_ROWS: usize = 256;
const PREFIX: &str = "spot-check";

/// The first rows of a block.
pub(super) struct SpotCheck {
    /// How far rounding may move a row.
    tolerance: f64,
    values: Vec<f32>,
    /// Empty unless the callback gave them.
    ids: Vec<i64>,
}

pub(super) fn name(add: usize, block: usize) -> String {
    format!("{PREFIX}-{add}-{block:06}")
}

fn distance(one: &[f32], other: impl Iterator<Item = f32>) -> f64 {
    let squares = one.iter().zip(other).map(|(&a, b)| (f64::from(a) - f64::from(b)).powi(2));
    squares.sum::<f64>().sqrt()
}

fn tolerance(block: &[f32], dim: usize) -> f64 {
    let rows = || block.chunks(dim).step_by((block.len() / dim).div_ceil(MEASURED_ROWS));
    let longest = rows().map(|row| distance(row, std::iter::repeat(0.0))).fold(0.0, f64::max);
    let farthest = rows().map(|row| distance(row, block.iter().copied())).fold(0.0, f64::max);
    let by_length = SHARE_OF_LENGTH * longest;
    if farthest > 0.0 { by_length.min(SHARE_OF_DISTANCE * farthest) } else { by_length }
}

impl SpotCheck {
    pub(super) fn save(
        file: &RecordFile,
        block: &[f32],
        ids: Option<&[i64]>,
        dim: usize,
    ) -> Result<()> {
        let count = ROWS.min(block.len() / dim);
        let tolerance = tolerance(block, dim).to_le_bytes();
        let values = bytemuck::cast_slice(&block[..count * dim]);
        let ids = bytemuck::cast_slice(ids.map_or(&[][..], |ids| &ids[..count]));
        let parts: [&[u8]; 3] = [&tolerance, values, ids];
        let length = parts.iter().map(|part| part.len()).sum();
        let mut writer = RecordWriter::create(file, length)?;
        parts.into_iter().try_for_each(|part| writer.write(part))?;
        writer.commit()
    }

    /// That of `count` rows, unless it is absent or damaged.
    pub(super) fn load(
        folder: &WorkFolder,
        name: &str,
        key: RecordKey,
        count: usize,
        dim: usize,
    ) -> Result<Option<Self>> {
        let mut values: Vec<f32> = memory::zeroed(count * dim, "some rows")?;
        folder.load(name, key, |contents| {
            let (tolerance, rest) = contents.split_first_chunk()?;
            let (saved, ids) = rest.split_at_checked(size_of_val(&values[..]))?;
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(saved);
            let ids = ids.as_chunks().0.iter().map(|id| i64::from_le_bytes(*id));
            Some(Self { tolerance: f64::from_le_bytes(*tolerance), values, ids: ids.collect() })
        })
    }

    /// Compares it with the rows from number `first` on that the callback gives now.
    pub(super) fn compare(
        &self,
        folder: &WorkFolder,
        first: usize,
        values: &[f32],
        ids: Option<&[i64]>,
        dim: usize,
    ) -> Result<()> {
        for (i, (then, now)) in self.values.chunks(dim).zip(values.chunks(dim)).enumerate() {
            let moved = distance(then, now.iter().copied());
            ensure!(
                moved <= self.tolerance,
                InvalidArgument,
                "the work folder {} is of another build: read_block now gives other rows. Row {} \
                 has moved by {moved:.2e}, and rounding explains {:.2e}; use another folder, or \
                 delete it. If the rows are meant to be random, delete only its files {PREFIX}-*",
                folder.display_name(),
                first + i,
                self.tolerance
            );
            let text = |id: Option<&i64>| id.map_or("none".into(), i64::to_string);
            let old_id = text(self.ids.get(i));
            let new_id = text(ids.map(|ids| &ids[i]));
            ensure!(
                old_id == new_id,
                InvalidArgument,
                "the work folder {} is of another build: the id that read_block gives for row {} \
                 was {old_id} and is now {new_id}; use another folder, or delete it",
                folder.display_name(),
                first + i
            );
        }
        Ok(())
    }
}
