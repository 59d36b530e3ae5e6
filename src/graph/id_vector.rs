//! Reads a caller's vector of integers a block at a time, whatever its dtype and stride.
//!
//! An edge list is larger than the graph that is made of it, so it is never copied whole.

use std::ops::Range;

use bytemuck::Pod;

use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::host::arrays::ensure_id_dtype;
use crate::host::{interrupt, parallel};

/// Values that are read at a time. Two blocks stay in the cache.
pub(super) const BLOCK: usize = 4096;
/// Values in a task of a plain pass.
pub(super) const TASK: usize = 64 * BLOCK;

/// A vector of any integer dtype.
pub(super) struct IdVector<'a> {
    array: Array<'a>,
    /// Which row it is of the array that messages name, if that has two axes.
    row: Option<usize>,
}

/// Room for a block that cannot be lent in place.
#[derive(Default)]
pub(super) struct BlockBuffer {
    stored: Vec<u64>,
    values: Vec<u64>,
}

/// What [`IdVector::survey`] found.
pub(super) struct Survey {
    /// One more than the largest value, or 0 if there is none.
    pub(super) end: usize,
    /// The first position whose value is less than the one before it.
    pub(super) first_descent: Option<usize>,
}

impl<'a> IdVector<'a> {
    pub(super) fn new(array: &Array<'a>) -> Result<Self> {
        // An array made from an empty list has whatever dtype is its library's default.
        if array.vector_len()? > 0 {
            ensure_id_dtype(array.name, array.dtype())?;
        }
        Ok(Self { array: array.clone(), row: None })
    }

    pub(super) fn row_of(matrix: &Array<'a>, row: usize) -> Result<Self> {
        Ok(Self { row: Some(row), ..Self::new(&matrix.row(row))? })
    }

    pub(super) fn len(&self) -> usize {
        self.array.shape()[0]
    }

    /// Reads like "edge_index[1, 17] is -3".
    pub(super) fn describe(&self, position: usize) -> String {
        let value = self.at(position);
        let unsigned = self.array.dtype().is_unsigned();
        let value = if unsigned { i128::from(value) } else { i128::from(value as i64) };
        let row = self.row.map(|row| format!("{row}, ")).unwrap_or_default();
        format!("{}[{row}{position}] is {value}", self.array.name)
    }

    /// One value. A negative one comes as a number past any limit.
    pub(super) fn at(&self, position: usize) -> u64 {
        self.block(position..position + 1, &mut BlockBuffer::default())[0]
    }

    /// The values at those positions, as [`Self::at`] gives them.
    pub(super) fn block<'b>(
        &'b self,
        positions: Range<usize>,
        buffer: &'b mut BlockBuffer,
    ) -> &'b [u64] {
        if let Some(values) = self.array.as_slice::<i64>() {
            return bytemuck::cast_slice(&values[positions]);
        }
        let dtype = self.array.dtype();
        let BlockBuffer { stored, values } = buffer;
        stored.resize(positions.len(), 0);
        let bytes = &mut bytemuck::cast_slice_mut(stored)[..positions.len() * dtype.size()];
        self.array.copy_rows(positions, bytes);
        match dtype {
            DType::I8 => widen::<i8>(bytes, values),
            DType::I16 => widen::<i16>(bytes, values),
            DType::I32 => widen::<i32>(bytes, values),
            DType::U8 => widen::<u8>(bytes, values),
            DType::U16 => widen::<u16>(bytes, values),
            DType::U32 => widen::<u32>(bytes, values),
            _ => stored,
        }
    }

    /// Gives `take` each block of those positions in order, with its first position.
    pub(super) fn scan(
        &self,
        positions: Range<usize>,
        take: &mut dyn FnMut(usize, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = BlockBuffer::default();
        for first in positions.clone().step_by(BLOCK) {
            interrupt::check_at(first - positions.start)?;
            take(first, self.block(first..positions.end.min(first + BLOCK), &mut buffer))?;
        }
        Ok(())
    }

    /// Reads all the values. It fails at the first that is not under `limit`, and says that "but"
    /// `reason`.
    pub(super) fn survey(&self, limit: usize, reason: &str) -> Result<Survey> {
        let empty = || Survey { end: 0, first_descent: None };
        let look = |survey: &mut Survey, task: Range<usize>| {
            let mut previous = self.at(task.start.saturating_sub(1));
            self.scan(task, &mut |first, values| {
                let largest = values.iter().fold(0, |largest, &value| value.max(largest));
                if largest >= limit as u64 {
                    let good = values.iter().take_while(|&&value| value < limit as u64).count();
                    return Err(error!(BadId, "{}, but {reason}", self.describe(first + good)));
                }
                survey.end = survey.end.max(largest as usize + 1);
                // A thread takes its tasks in order, so the first descent that it sees stays.
                if survey.first_descent.is_none() {
                    let descends = |&value| value < std::mem::replace(&mut previous, value);
                    survey.first_descent = values.iter().position(descends).map(|i| first + i);
                }
                Ok(())
            })
        };
        let parts = parallel::fold(parallel::ranges(self.len(), TASK), || Ok(empty()), look)?;
        Ok(Survey {
            end: parts.iter().map(|part| part.end).max().unwrap_or(0),
            first_descent: parts.iter().filter_map(|part| part.first_descent).min(),
        })
    }
}

fn widen<'a, T: Pod + Into<i64>>(bytes: &[u8], values: &'a mut Vec<u64>) -> &'a [u64] {
    values.clear();
    values.extend(bytemuck::cast_slice::<u8, T>(bytes).iter().map(|&value| value.into() as u64));
    values
}
