//! Scores product-quantised rows by asymmetric distance computation.
//!
//! A query gets a table with an entry for each codeword of each part, and a row's score is the sum
//! of the entries that its code names. A sum has one order and no fused step, on every instruction
//! set.

use crate::simd::kernel;

/// What a table's entry adds up, over the columns of a part and of one of its codewords.
#[derive(Clone, Copy)]
pub(crate) enum PqTerm {
    SquaredDifference,
    /// The product, times this.
    Product(f32),
    /// `w * (w + 2 x)`: what the codeword `w` adds to the squared length of `x`.
    Growth,
}

kernel! {
    /// Fills `table`, `[parts][words]`, for the vector `x`. `columns` is `[x.len()][words]`: each
    /// column's value in every codeword of its part.
    pub(crate) fn fill_pq_table(_, term: PqTerm, x: &[f32], columns: &[f32], table: &mut [f32]) {
        match term {
            PqTerm::SquaredDifference => fill(x, columns, table, |x, w| (x - w) * (x - w)),
            PqTerm::Product(factor) => fill(x, columns, table, |x, w| factor * x * w),
            PqTerm::Growth => fill(x, columns, table, |x, w| w * (w + 2.0 * x)),
        }
    }
}

#[inline(always)]
fn fill(x: &[f32], columns: &[f32], table: &mut [f32], term: impl Fn(f32, f32) -> f32) {
    let words = columns.len() / x.len();
    let width = columns.len() / table.len();
    let parts = x.chunks(width).zip(columns.chunks(width * words));
    for (entries, (x, columns)) in table.chunks_mut(words).zip(parts) {
        entries.fill(0.0);
        for (&x, column) in x.iter().zip(columns.chunks(words)) {
            entries.iter_mut().zip(column).for_each(|(entry, &w)| *entry += term(x, w));
        }
    }
}

kernel! {
    /// Adds to each of `sums` the entries of `table` that its row's code names, part by part.
    pub(crate) fn add_pq_entries(_, table: &[f32], bits: usize, codes: &[u8], sums: &mut [f32]) {
        let size = ((table.len() >> bits) * bits).div_ceil(8);
        let mut done = 0;
        if bits == 8 {
            let table = table.as_chunks().0;
            done = match size {
                8 => add_by_bytes(&table[..8], codes, sums),
                16 => add_by_bytes(&table[..16], codes, sums),
                32 => add_by_bytes(&table[..32], codes, sums),
                64 => add_by_bytes(&table[..64], codes, sums),
                _ => add_by_bytes(table, codes, sums),
            };
        }
        for (sum, code) in sums.iter_mut().zip(codes.chunks_exact(size)).skip(done) {
            let mut bytes = code.iter();
            let mut window = 0usize;
            let mut held = 0;
            for entries in table.chunks_exact(1 << bits) {
                while held < bits {
                    window |= usize::from(*bytes.next().unwrap_or(&0)) << held;
                    held += 8;
                }
                *sum += entries[window & (entries.len() - 1)];
                window >>= bits;
                held -= bits;
            }
        }
    }
}

/// Takes several rows at a time, since one sum is a chain. Returns how many rows it has done.
#[inline(always)]
fn add_by_bytes(table: &[[f32; 256]], codes: &[u8], sums: &mut [f32]) -> usize {
    const ROWS: usize = 8;
    let size = table.len();
    let groups = sums.as_chunks_mut::<ROWS>().0;
    for (sums, codes) in groups.iter_mut().zip(codes.chunks_exact(ROWS * size)) {
        let mut held = *sums;
        for (part, entries) in table.iter().enumerate() {
            for (row, sum) in held.iter_mut().enumerate() {
                // SAFETY: `codes` has `ROWS` rows of `size` bytes, and `part < size`.
                *sum += entries[usize::from(*unsafe { codes.get_unchecked(row * size + part) })];
            }
        }
        *sums = held;
    }
    groups.len() * ROWS
}
