//! The gather loop: copies or converts rows, given by number, into an output on the host.
//!
//! The numbers are cut into tasks for the pool. Each task asks for rows some way ahead of the one
//! that it copies, since a gather spends its time waiting for memory. A large output is written
//! in the way that `write_mode` has found faster.

use std::ops::Range;

use super::format::{ABSENT, RowFormat, StoredValues};
use super::write_mode::{self, WriteMode};
use crate::array::{Array, RowsMut};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::copy::{
    CACHE_LINE, LINES_AHEAD, STREAM_BYTES, STREAM_UNIT, copy_prefetched, finish_streaming,
    prefetch_row, stream,
};
use crate::simd::{self, InstructionSet, Storage};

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

/// [`copy_rows`] for any format and any output. Where the format fills rows, a number may be
/// [`ABSENT`].
pub(super) fn convert_rows<'a>(
    row: impl Fn(usize) -> &'a [u8] + Sync,
    format: &RowFormat,
    rows: &[i64],
    mut out: RowsMut,
) -> Result<()> {
    let bytes = format.row_bytes();
    if rows.is_empty() || bytes == 0 {
        return Ok(());
    }
    assert!(out.len() == rows.len() && out.row_bytes() == bytes);
    let set = InstructionSet::chosen()?;
    let streaming = rows.len() * bytes >= STREAM_BYTES;
    // Standing in for absent rows, it keeps the loops free of branches.
    let zeros = memory::zeroed(usize::from(format.fills()) * format.stored_row_bytes(), "a row")?;
    let step = task_rows(bytes);
    parallel::for_each(rows.chunks(step).zip(out.chunks(step)), |(rows, mut out)| {
        let source =
            |&number: &i64| if number == ABSENT { &zeros[..] } else { row(number as usize) };
        write_task(set, format, &Vec::from_iter(rows.iter().map(source)), &mut out, streaming);
        if let Some(fill) = &format.fill {
            for (_, out) in rows.iter().zip(out.iter_mut()).filter(|&(&number, _)| number == ABSENT)
            {
                let (whole, rest) = out.as_chunks_mut();
                whole.fill(*fill);
                rest.copy_from_slice(&fill[..rest.len()]);
            }
        }
        Ok(())
    })
}

fn write_task(
    set: InstructionSet,
    format: &RowFormat,
    rows: &[&[u8]],
    out: &mut RowsMut,
    streaming: bool,
) {
    let bytes = format.row_bytes();
    if !format.converts() {
        return copy_apart(rows, out);
    }
    if let Some(packed) = out.as_packed() {
        return convert_task(set, format, rows, packed, streaming);
    }
    let mut packed = vec![0; rows.len() * bytes];
    convert_task(set, format, rows, &mut packed, false);
    copy_apart(&Vec::from_iter(packed.chunks_exact(bytes)), out);
}

fn convert_task(
    set: InstructionSet,
    format: &RowFormat,
    rows: &[&[u8]],
    out: &mut [u8],
    streaming: bool,
) {
    match format.stored {
        StoredValues::Plain(dtype) => {
            simd::convert_rows(set, [dtype, format.dtype], rows, out, streaming)
        }
        StoredValues::Int8(dtype) if dtype == format.dtype => {
            simd::decode(set, Storage::Int8, dtype, rows, out, streaming);
        }
        StoredValues::Int8(dtype) => {
            let bytes = format.values * dtype.size();
            let mut decoded = vec![0; rows.len() * bytes];
            simd::decode(set, Storage::Int8, dtype, rows, &mut decoded, false);
            let rows = Vec::from_iter(decoded.chunks_exact(bytes));
            simd::convert_rows(set, [dtype, format.dtype], &rows, out, streaming);
        }
    }
}

/// Copies rows to places that need not lie end to end.
fn copy_apart(rows: &[&[u8]], out: &mut RowsMut) {
    let bytes = out.row_bytes();
    let ahead = LINES_AHEAD.div_ceil(bytes.div_ceil(CACHE_LINE));
    for (i, (row, out)) in rows.iter().zip(out.iter_mut()).enumerate() {
        prefetch_row(rows.get(i + ahead).unwrap_or(row).as_ptr(), bytes);
        out.copy_from_slice(row);
    }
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
