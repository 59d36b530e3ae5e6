//! Checks, samples and converts the rows and ids that callers give.
//!
//! A table is read a block at a time, as `f32`. Its checks and its fingerprint see only those
//! values, so they do not depend on how the table is stored.

use std::borrow::Cow;
use std::ops::Range;

use super::context::BuildContext;
use super::fingerprint::{Fingerprint, PIECE};
use super::transform::RowTransform;
use crate::array::Array;
use crate::cluster::input::{columns, floats};
use crate::distance;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::{arrays, memory, parallel};
use crate::index::sort;
use crate::random::{KeyedRng, Permutation};
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// Within this, no rotated row or residual of any dimension passes `distance::value_limit`.
const MAX_VALUE: f32 = (1u64 << 44) as f32;
/// The rows, from the first to the last, by which ranks spot-check that they have the same table.
const COMPARED_ROWS: usize = 64;

pub(super) fn ensure_shape(dtype: DType, shape: &[usize], dim: usize) -> Result<()> {
    let columns = columns(dtype, shape)?;
    ensure!(columns == dim, InvalidArgument, "rows has {columns} columns, but the index has {dim}");
    Ok(())
}

/// Checks the `values` of rows from `first` on.
fn check(set: InstructionSet, values: &[f32], first: usize, dim: usize) -> Result<()> {
    if distance::bit_range(set, values, 1.0).is_within(MAX_VALUE) {
        return Ok(());
    }
    let refused = |(_, value): &(usize, &f32)| !(-MAX_VALUE..=MAX_VALUE).contains(*value);
    let Some((at, value)) = values.iter().enumerate().find(refused) else { return Ok(()) };
    Err(error!(
        InvalidArgument,
        "rows[{}, {}] is {value:e} as a float32, but must be finite and within ±{MAX_VALUE:e}",
        first + at / dim,
        at % dim
    ))
}

/// Collective. Checks every value of a table that all ranks have, and returns its fingerprint.
pub(super) fn check_table(
    context: &BuildContext,
    rows: &Tensor,
    dim: usize,
) -> Result<Fingerprint> {
    let set = context.set;
    let len = rows.len();
    let step = PIECE.div_ceil(dim);
    let checksum = || {
        rows.ensure_unchanged()?;
        let count = len.min(COMPARED_ROWS);
        let mut values = memory::zeroed(count * dim, "some rows")?;
        let spread = (0..count).map(|i| i * (len - 1) / (count - 1).max(1));
        read(rows, spread, &mut values)?;
        Ok(context.comm.checksum(bytemuck::cast_slice(&values)))
    };
    let checksum = context
        .comm
        .agree(ensure_shape(rows.dtype(), rows.shape(), dim).and_then(|()| checksum()))?;
    context
        .comm
        .ensure_same(&[("the number of rows", &len), ("the checksum of a few", &checksum)])
        .map_err(|error| error.about("every rank passes all the rows"))?;
    let scratch = || memory::zeroed::<f32>(step * dim, "a block of rows");
    Fingerprint::of(context, len.div_ceil(step), scratch, |scratch, piece| {
        let range = piece * step..len.min((piece + 1) * step);
        let values = rows.block_f32(range.clone(), scratch)?;
        check(set, values, range.start, dim)?;
        Ok(crc32fast::hash(bytemuck::cast_slice(values)))
    })
}

/// A checked copy of a callback's rows, of which the first has the number `first`.
pub(super) fn block(
    set: InstructionSet,
    rows: &Array,
    first: usize,
    dim: usize,
) -> Result<FloatRows> {
    ensure_shape(rows.dtype(), rows.shape(), dim)?;
    let values = floats(set, rows)?;
    check(set, &values, first, dim)?;
    FloatRows::new(values, dim)
}

/// The ids of `count` rows, of which the first has the number `first`.
pub(super) fn ids<'a>(ids: &Array<'a>, first: usize, count: usize) -> Result<Cow<'a, [i64]>> {
    let len = ids.vector_len()?;
    ensure!(len == count, InvalidArgument, "ids has {len} values, but there are {count} rows");
    let values = arrays::ids(ids)?;
    match values.iter().position(|&id| id == -1) {
        Some(at) => Err(error!(
            BadId,
            "ids[{}] is -1, which is what a search gives for no result; use any other",
            first + at
        )),
        None => Ok(values),
    }
}

/// The numbers, ascending, of `most` of `len` rows, each as likely as any other, or of all.
pub(super) fn sample(rng: KeyedRng, len: usize, most: usize) -> Result<Vec<usize>> {
    let mut picks = memory::zeroed(most.min(len), "the sample")?;
    let shuffle = Permutation::new(rng, len);
    parallel::for_each(picks.chunks_mut(PIECE).enumerate(), |(piece, picks)| {
        for (pick, position) in picks.iter_mut().zip(piece * PIECE..) {
            *pick = if most < len { shuffle.at(position) } else { position };
        }
        Ok(())
    })?;
    if most < len { sort::by_random_key(&picks, len as u64, |row| row as u64) } else { Ok(picks) }
}

pub(super) fn slice(rows: &Tensor, range: Range<usize>) -> Result<Tensor> {
    rows.slice(range.start as i64..range.end as i64)
}

/// Fills `out` with the numbered rows. Rows on a GPU cost one round trip for all.
fn read(rows: &Tensor, numbers: impl Iterator<Item = usize>, out: &mut [f32]) -> Result<()> {
    rows.read_f32(&memory::collect(numbers, "a block of rows")?, out)
}

/// Fills each row `i` of `out` with row `pick(i)`, after the `transform` if there is one.
pub(super) fn gather(
    rows: &Tensor,
    pick: impl Fn(usize) -> usize + Sync,
    transform: Option<&RowTransform>,
    out: &mut [f32],
) -> Result<()> {
    let dim = rows.shape()[1];
    let (step, width) = match transform {
        Some(transform) => (transform.task_rows(), transform.outputs()),
        None => (PIECE.div_ceil(dim), dim),
    };
    let scratch = || memory::zeroed(transform.map_or(0, |_| step * dim), "a block of rows");
    let tasks = parallel::ranges(out.len() / width, step).zip(out.chunks_mut(step * width));
    let fill = |scratch: &mut Vec<f32>, (range, out): (Range<usize>, &mut [f32])| {
        let Some(transform) = transform else { return read(rows, range.map(&pick), out) };
        let scratch = &mut scratch[..range.len() * dim];
        read(rows, range.map(&pick), scratch)?;
        transform.apply_here(scratch, out);
        Ok(())
    };
    rows.while_unchanged(|| parallel::fold(tasks, scratch, fill)).map(drop)
}

/// A table of `f32` that lies in one aligned piece of host memory.
pub(super) struct FloatRows(Tensor);

impl FloatRows {
    pub(super) fn new(values: Vec<f32>, dim: usize) -> Result<Self> {
        Ok(Self(Tensor::from_vec(values, dim)?))
    }

    /// All of `rows`, after the `transform`. They are copied only if they must be.
    pub(super) fn of(rows: Tensor, transform: Option<&RowTransform>) -> Result<Self> {
        let aligned = |bytes| bytemuck::try_cast_slice::<u8, f32>(bytes).is_ok();
        if transform.is_none()
            && rows.dtype() == DType::F32
            && rows.in_place(0..rows.len()).is_some_and(aligned)
        {
            return Ok(Self(rows));
        }
        Self::picked(&rows, rows.len(), |row| row, transform)
    }

    /// `count` rows, as [`gather`] gives them.
    pub(super) fn picked(
        rows: &Tensor,
        count: usize,
        pick: impl Fn(usize) -> usize + Sync,
        transform: Option<&RowTransform>,
    ) -> Result<Self> {
        let dim = transform.map_or(rows.shape()[1], RowTransform::outputs);
        let mut values = memory::zeroed(count.saturating_mul(dim), "rows as float32")?;
        gather(rows, pick, transform, &mut values)?;
        Self::new(values, dim)
    }

    pub(super) fn tensor(&self) -> Tensor {
        self.0.clone()
    }

    pub(super) fn values(&self) -> &[f32] {
        // No bytes have no alignment.
        self.0
            .in_place(0..self.0.len())
            .and_then(|bytes| bytemuck::try_cast_slice(bytes).ok())
            .unwrap_or_default()
    }
}
