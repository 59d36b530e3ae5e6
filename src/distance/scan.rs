//! Rows as an index file stores them: decoded for many queries, or scored in place for one. Both
//! ways give the same canonical costs.

use std::array;

use super::canonical::CostMetric;
use super::costs::{total, with_term};
use crate::simd::copy::prefetch;
use crate::simd::{LANES, Simd, kernel};

const PREFETCHED_BYTES: usize = 2048;
const STREAMS: usize = 4;

/// The bytes of rows, at any alignment.
#[derive(Clone, Copy)]
pub(crate) enum StoredRows<'a> {
    Floats(&'a [u8]),
    /// A value is its column's `start`, plus its code, which is an `f16`.
    Halves {
        codes: &'a [u8],
        start: &'a [f32],
    },
    /// A value is its column's `start`, plus its code times the column's `step`.
    Bytes {
        codes: &'a [u8],
        start: &'a [f32],
        step: &'a [f32],
    },
}

kernel! {
    /// Fills `out` with the first rows.
    pub(crate) fn decode_stored(simd, rows: StoredRows, out: &mut [f32]) {
        match rows {
            // `memcpy` is slow when its two sides are aligned differently.
            StoredRows::Floats(bytes) => {
                let (lines, tail) = out.as_chunks_mut::<LANES>();
                for (line, bytes) in lines.iter_mut().zip(bytes.as_chunks::<{ LANES * 4 }>().0) {
                    prefetch(bytes.as_ptr().wrapping_add(PREFETCHED_BYTES));
                    *line = simd.store(floats(simd, bytes));
                }
                let rest = &bytes[size_of_val(lines)..][..size_of_val(tail)];
                bytemuck::cast_slice_mut(tail).copy_from_slice(rest);
            }
            StoredRows::Halves { codes, start } => {
                let dim = start.len();
                let (start, start_tail) = start.as_chunks::<LANES>();
                for (row, codes) in out.chunks_mut(dim).zip(codes.chunks(2 * dim)) {
                    let (lines, tail) = row.as_chunks_mut::<LANES>();
                    let (codes, codes_tail) = codes.as_chunks::<{ LANES * 2 }>();
                    for ((line, codes), start) in lines.iter_mut().zip(codes).zip(start) {
                        prefetch(codes.as_ptr().wrapping_add(PREFETCHED_BYTES));
                        *line = simd.store(simd.add(simd.load(start), halves(simd, codes)));
                    }
                    if !tail.is_empty() {
                        let start = simd.load_partial(start_tail);
                        let line = simd.store(simd.add(start, halves(simd, &padded(codes_tail))));
                        tail.copy_from_slice(&line[..start_tail.len()]);
                    }
                }
            }
            StoredRows::Bytes { codes, start, step } => {
                for (row, codes) in out.chunks_mut(start.len()).zip(codes.chunks(start.len())) {
                    prefetch(codes.as_ptr().wrapping_add(PREFETCHED_BYTES));
                    let columns = codes.iter().zip(start).zip(step);
                    for (out, ((&code, &start), &step)) in row.iter_mut().zip(columns) {
                        *out = start + f32::from(code) * step;
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn floats<S: Simd>(simd: S, bytes: &[u8; LANES * 4]) -> S::Vector {
    simd.load(&bytemuck::cast(*bytes))
}

#[inline(always)]
fn halves<S: Simd>(simd: S, bytes: &[u8; LANES * 2]) -> S::Vector {
    simd.load_f16(bytemuck::cast(*bytes))
}

kernel! {
    /// Fills `costs` with those of the first rows.
    pub(crate) fn costs_of_stored(
        simd,
        metric: CostMetric,
        query: &[f32],
        rows: StoredRows,
        costs: &mut [f32],
    ) {
        match metric {
            CostMetric::L2 => score(simd, true, query, rows, costs),
            CostMetric::InnerProduct => score(simd, false, query, rows, costs),
        }
    }
}

/// Scores distant parts of the rows side by side: memory serves several streams faster than one.
#[inline(always)]
fn score<S: Simd>(simd: S, l2: bool, query: &[f32], rows: StoredRows, costs: &mut [f32]) {
    let apart = costs.len().div_ceil(STREAMS);
    let last = costs.len().saturating_sub(1);
    for first in 0..apart {
        let chosen = array::from_fn(|stream| last.min(first + stream * apart));
        let sums = match rows {
            StoredRows::Floats(bytes) => sums_of_floats(simd, l2, query, bytes, chosen),
            StoredRows::Halves { codes, start } => {
                sums_of_halves(simd, l2, query, start, codes, chosen)
            }
            StoredRows::Bytes { codes, start, step } => {
                sums_of_bytes(simd, l2, query, start, step, codes, chosen)
            }
        };
        for (row, sum) in chosen.into_iter().zip(sums) {
            costs[row] = total(simd, l2, sum);
        }
    }
}

/// Each chosen row of `size` bytes, as whole pieces of `N` and the rest.
#[inline(always)]
fn pieces<const N: usize>(
    bytes: &[u8],
    size: usize,
    chosen: [usize; STREAMS],
) -> [(&[[u8; N]], &[u8]); STREAMS] {
    let mut rows = [Default::default(); STREAMS];
    for (pieces, row) in rows.iter_mut().zip(chosen) {
        *pieces = bytes[row * size..][..size].as_chunks();
    }
    rows
}

#[inline(always)]
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut piece = [0; N];
    piece[..bytes.len()].copy_from_slice(bytes);
    piece
}

#[inline(always)]
fn sums_of_floats<S: Simd>(
    simd: S,
    l2: bool,
    query: &[f32],
    bytes: &[u8],
    chosen: [usize; STREAMS],
) -> [S::Vector; STREAMS] {
    let (lines, tail) = query.as_chunks::<LANES>();
    let rows = pieces::<{ LANES * 4 }>(bytes, size_of_val(query), chosen);
    let mut sums = [simd.splat(0.0); STREAMS];
    for (j, x) in lines.iter().enumerate() {
        for (sum, row) in sums.iter_mut().zip(&rows) {
            *sum = with_term(simd, l2, simd.load(x), floats(simd, &row.0[j]), *sum);
        }
    }
    if !tail.is_empty() {
        let x = simd.load_partial(tail);
        for (sum, row) in sums.iter_mut().zip(&rows) {
            *sum = with_term(simd, l2, x, floats(simd, &padded(row.1)), *sum);
        }
    }
    sums
}

#[inline(always)]
fn sums_of_halves<S: Simd>(
    simd: S,
    l2: bool,
    query: &[f32],
    start: &[f32],
    codes: &[u8],
    chosen: [usize; STREAMS],
) -> [S::Vector; STREAMS] {
    let rows = pieces::<{ LANES * 2 }>(codes, 2 * query.len(), chosen);
    let (query, tail) = query.as_chunks::<LANES>();
    let (start, start_tail) = start.as_chunks();
    let mut sums = [simd.splat(0.0); STREAMS];
    for (j, (x, start)) in query.iter().zip(start).enumerate() {
        let x = simd.load(x);
        let start = simd.load(start);
        for (sum, row) in sums.iter_mut().zip(&rows) {
            *sum = with_term(simd, l2, x, simd.add(start, halves(simd, &row.0[j])), *sum);
        }
    }
    if !tail.is_empty() {
        let start = simd.load_partial(start_tail);
        for (sum, row) in sums.iter_mut().zip(&rows) {
            let values = simd.add(start, halves(simd, &padded(row.1)));
            *sum = with_term(simd, l2, simd.load_partial(tail), values, *sum);
        }
    }
    sums
}

#[inline(always)]
fn sums_of_bytes<S: Simd>(
    simd: S,
    l2: bool,
    query: &[f32],
    start: &[f32],
    step: &[f32],
    codes: &[u8],
    chosen: [usize; STREAMS],
) -> [S::Vector; STREAMS] {
    let (query, tail) = query.as_chunks::<LANES>();
    let start = start.as_chunks();
    let step = step.as_chunks();
    let rows = pieces::<LANES>(codes, query.len() * LANES + tail.len(), chosen);
    let mut sums = [simd.splat(0.0); STREAMS];
    for (j, ((x, start), step)) in query.iter().zip(start.0).zip(step.0).enumerate() {
        let x = simd.load(x);
        let start = simd.load(start);
        let step = simd.load(step);
        for (sum, row) in sums.iter_mut().zip(&rows) {
            let values = simd.add(start, simd.mul(simd.load_u8(row.0[j]), step));
            *sum = with_term(simd, l2, x, values, *sum);
        }
    }
    if !tail.is_empty() {
        let start = simd.load_partial(start.1);
        let step = simd.load_partial(step.1);
        for (sum, row) in sums.iter_mut().zip(&rows) {
            let values = simd.add(start, simd.mul(simd.load_u8(padded(row.1)), step));
            *sum = with_term(simd, l2, simd.load_partial(tail), values, *sum);
        }
    }
    sums
}
