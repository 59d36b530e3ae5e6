//! The gather loop: copies or decodes rows, given by number, to consecutive places.

use super::Tensor;
use super::codec::Codec;
use crate::error::Result;
use crate::host::parallel;
use crate::simd::copy::{
    CACHE_LINE, LINES_AHEAD, STREAM_BYTES, STREAM_UNIT, finish_streaming, prefetch_row, stream,
};
use crate::simd::{self, InstructionSet};

/// Bytes that one task moves: about the time that it takes to wake another thread.
const TASK_BYTES: usize = 256 << 10;

impl Tensor {
    /// Fills `out` with the numbered rows. Panics if one is past the end.
    pub(crate) fn copy_rows(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
        self.ensure_rows_unchanged(rows)?;
        let table = self.current();
        match table.shards.as_slice() {
            _ if self.has_gpu_shards => table.fetch_rows(rows, out),
            [only] => copy_rows(|row| only.row(row), self.row_bytes, rows, out),
            _ => copy_rows(|row| table.row(row), self.row_bytes, rows, out),
        }
    }

    /// [`Self::copy_rows`] for a table on the host that `codec` has encoded.
    pub(super) fn decode_rows(&self, codec: &Codec, rows: &[i64], out: &mut [u8]) -> Result<()> {
        self.ensure_rows_unchanged(rows)?;
        match self.current().shards.as_slice() {
            [only] => decode_rows(|row| only.row(row), codec, rows, out),
            _ => decode_rows(|row| self.row(row), codec, rows, out),
        }
    }
}

/// Fills `out` with `row(number)`, which is `bytes` long, for each number in `rows`.
pub(crate) fn copy_rows<'a>(
    row: impl Fn(usize) -> &'a [u8] + Sync + Copy,
    bytes: usize,
    rows: &[i64],
    out: &mut [u8],
) -> Result<()> {
    assert_eq!(out.len(), rows.len() * bytes);
    if out.is_empty() {
        return Ok(());
    }
    let streaming =
        out.len() >= STREAM_BYTES && (bytes | out.as_ptr() as usize).is_multiple_of(STREAM_UNIT);
    let step = TASK_BYTES.div_ceil(bytes.max(CACHE_LINE));
    parallel::for_each(rows.chunks(step).zip(out.chunks_mut(step * bytes)), |(rows, out)| {
        copy_task(row, rows, out, streaming);
        Ok(())
    })
}

/// [`copy_rows`] for rows that `codec` has encoded.
pub(crate) fn decode_rows<'a>(
    row: impl Fn(usize) -> &'a [u8] + Sync,
    codec: &Codec,
    rows: &[i64],
    out: &mut [u8],
) -> Result<()> {
    let (set, bytes) = (InstructionSet::chosen()?, codec.row_bytes());
    assert_eq!(out.len(), rows.len() * bytes);
    let (step, streaming) = (TASK_BYTES.div_ceil(bytes.max(CACHE_LINE)), out.len() >= STREAM_BYTES);
    parallel::for_each(rows.chunks(step).zip(out.chunks_mut(step * bytes)), |(rows, out)| {
        let rows = Vec::from_iter(rows.iter().map(|&number| row(number as usize)));
        simd::decode(set, codec.storage(), codec.dtype(), &rows, out, streaming);
        Ok(())
    })
}

fn copy_task<'a>(row: impl Fn(usize) -> &'a [u8], rows: &[i64], out: &mut [u8], streaming: bool) {
    let plain = |from: &[u8], to: &mut [u8], later: *const u8| {
        prefetch_row(later, to.len());
        to.copy_from_slice(from);
    };
    // A constant size turns the copy of a narrow row into a move or two.
    match out.len() / rows.len() {
        bytes if streaming => {
            // SAFETY: `streaming` says that every row of `out` is aligned and a whole number of
            // units, and the fence follows.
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
