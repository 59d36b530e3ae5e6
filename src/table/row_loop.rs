//! The gather loop: copies or decodes rows, given by number, to consecutive places on the host.
//!
//! The numbers are cut into tasks for the pool. Each task asks for rows some way ahead of the one
//! that it copies, since a gather spends its time waiting for memory. A large output is written
//! in the way that `write_mode` has found faster.

use std::ops::Range;

use super::codec::Codec;
use super::write_mode::{self, WriteMode};
use crate::array::Array;
use crate::error::Result;
use crate::host::parallel;
use crate::simd::copy::{
    CACHE_LINE, LINES_AHEAD, STREAM_BYTES, STREAM_UNIT, copy_prefetched, finish_streaming,
    prefetch_row, stream,
};
use crate::simd::{self, InstructionSet};

/// Bytes that one task of a gather moves: about the time that it takes to wake another thread.
const TASK_BYTES: usize = 256 << 10;
/// Bytes that one task of a bulk copy moves.
pub(super) const BULK_TASK_BYTES: usize = 4 << 20;

/// The rows that one task of a gather moves.
pub(super) fn task_rows(row_bytes: usize) -> usize {
    TASK_BYTES.div_ceil(row_bytes.max(CACHE_LINE))
}

/// Has `fill` write `out`, which holds rows of `row_bytes`, one range of rows at a time.
pub(super) fn fill_in_parallel(
    out: &mut [u8],
    row_bytes: usize,
    fill: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let step = BULK_TASK_BYTES.div_ceil(row_bytes.max(size_of::<i64>()));
    let tasks = parallel::ranges(out.len() / row_bytes, step).zip(out.chunks_mut(step * row_bytes));
    parallel::for_each(tasks, |(rows, out)| fill(rows, out))
}

/// Fills `out` with all of an array that has at least one axis, row-major.
pub(super) fn copy_array(rows: &Array, out: &mut [u8]) -> Result<()> {
    let row_bytes = out.len() / rows.shape()[0].max(1);
    fill_in_parallel(out, row_bytes, |range, out| {
        rows.copy_rows(range, out);
        Ok(())
    })
}

/// Fills `out` with `row(number)`, which is `bytes` long, for each number in `rows`.
pub(super) fn copy_rows<'a>(
    row: impl Fn(usize) -> &'a [u8] + Sync + Copy,
    bytes: usize,
    rows: &[i64],
    out: &mut [u8],
) -> Result<()> {
    assert_eq!(out.len(), rows.len() * bytes);
    if out.is_empty() {
        return Ok(());
    }
    let step = task_rows(bytes);
    let copy = |rows: &[i64], out: &mut [u8], mode: Option<WriteMode>| {
        parallel::for_each(rows.chunks(step).zip(out.chunks_mut(step * bytes)), |(rows, out)| {
            copy_task(row, rows, out, mode);
            Ok(())
        })
    };
    if out.len() < STREAM_BYTES || !(bytes | out.as_ptr() as usize).is_multiple_of(STREAM_UNIT) {
        return copy(rows, out, None);
    }
    write_mode::write_rows(rows.len(), out.len(), &mut |part, mode| {
        copy(&rows[part.clone()], &mut out[part.start * bytes..part.end * bytes], Some(mode))
    })
}

/// [`copy_rows`] for rows that `codec` has encoded.
pub(super) fn decode_rows<'a>(
    row: impl Fn(usize) -> &'a [u8] + Sync,
    codec: &Codec,
    rows: &[i64],
    out: &mut [u8],
) -> Result<()> {
    let set = InstructionSet::chosen()?;
    let bytes = codec.row_bytes();
    assert_eq!(out.len(), rows.len() * bytes);
    let step = task_rows(bytes);
    let streaming = out.len() >= STREAM_BYTES;
    parallel::for_each(rows.chunks(step).zip(out.chunks_mut(step * bytes)), |(rows, out)| {
        let rows = Vec::from_iter(rows.iter().map(|&number| row(number as usize)));
        simd::decode(set, codec.storage(), codec.dtype(), &rows, out, streaming);
        Ok(())
    })
}

/// A `mode` says that every row of `out` is aligned to [`STREAM_UNIT`], and a whole number of those.
fn copy_task<'a>(
    row: impl Fn(usize) -> &'a [u8],
    rows: &[i64],
    out: &mut [u8],
    mode: Option<WriteMode>,
) {
    let plain = |from: &[u8], to: &mut [u8], later: *const u8| {
        prefetch_row(later, to.len());
        to.copy_from_slice(from);
    };
    // A constant size turns the copy of a narrow row into a move or two.
    match out.len() / rows.len() {
        bytes if mode == Some(WriteMode::Prefetched) => {
            copy_each(row, rows, out, bytes, copy_prefetched)
        }
        bytes if mode == Some(WriteMode::NonTemporal) => {
            // SAFETY: the mode vouches for the rows' alignment and length, and the fence follows.
            copy_each(row, rows, out, bytes, |from, to, later| unsafe { stream(from, to, later) });
            finish_streaming();
        }
        1 => copy_each(row, rows, out, 1, plain),
        2 => copy_each(row, rows, out, 2, plain),
        4 => copy_each(row, rows, out, 4, plain),
        8 => copy_each(row, rows, out, 8, plain),
        16 => copy_each(row, rows, out, 16, plain),
        32 => copy_each(row, rows, out, 32, plain),
        64 => copy_each(row, rows, out, 64, plain),
        bytes => copy_each(row, rows, out, bytes, plain),
    }
}

/// Calls `copy` with each row, its target, and a later row to prefetch.
#[inline(always)]
fn copy_each<'a>(
    row: impl Fn(usize) -> &'a [u8],
    rows: &[i64],
    out: &mut [u8],
    bytes: usize,
    copy: impl Fn(&[u8], &mut [u8], *const u8),
) {
    let ahead = LINES_AHEAD.div_ceil(bytes.div_ceil(CACHE_LINE));
    rows.iter().take(ahead).for_each(|&first| prefetch_row(row(first as usize).as_ptr(), bytes));
    for (i, (&number, to)) in rows.iter().zip(out.chunks_exact_mut(bytes)).enumerate() {
        let later = *rows.get(i + ahead).unwrap_or(&number);
        copy(&row(number as usize)[..bytes], to, row(later as usize).as_ptr());
    }
}
