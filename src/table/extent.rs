//! Extents: where an array lies in a file, and in which order its values are.
//!
//! An extent is all that the table knows of any file format. Most hold plain rows, which are read
//! in place. One that is column-major or big-endian has a [`Conversion`], which turns any of its
//! rows into plain ones as they are read.

use crate::dtype::DType;
use crate::error::Result;
use crate::host::{interrupt, memory};

/// An array in a file.
#[derive(Clone)]
pub(crate) struct Extent {
    pub(crate) dtype: DType,
    /// The number of rows, then the shape of one.
    pub(crate) shape: Vec<usize>,
    /// Of the first value.
    pub(crate) offset: usize,
    /// Bytes from the end of one row to the start of the next. Only plain rows have any.
    pub(crate) gap: usize,
    pub(crate) column_major: bool,
    pub(crate) big_endian: bool,
}

impl Extent {
    /// Plain rows that lie end to end.
    pub(crate) fn row_major(dtype: DType, shape: Vec<usize>, offset: usize) -> Self {
        Self { dtype, shape, offset, gap: 0, column_major: false, big_endian: false }
    }

    /// Turns `bytes`, which are this extent's values, into plain rows.
    pub(crate) fn make_plain(&self, bytes: &mut [u8]) -> Result<()> {
        let Some(conversion) = self.conversion().filter(|_| !bytes.is_empty()) else {
            return Ok(());
        };
        let mut columns = Vec::new();
        if self.column_major {
            columns = memory::collect(bytes.iter().copied(), "an array in Fortran order")?;
        }
        let row_bytes = conversion.row_bytes();
        for (band, out) in bytes.chunks_mut(BAND * row_bytes).enumerate() {
            interrupt::check()?;
            if self.column_major {
                let rows = ((band * BAND) as i64..).take(out.len() / row_bytes);
                conversion.read(&columns, 0, &Vec::from_iter(rows), out);
            } else {
                conversion.swap_bytes(out);
            }
        }
        Ok(())
    }

    /// What makes plain rows of these, or `None` if they are plain already.
    pub(super) fn conversion(&self) -> Option<Conversion> {
        if !self.column_major && !self.big_endian {
            return None;
        }
        Some(Conversion {
            dtype: self.dtype,
            row_shape: self.shape[1..].to_vec(),
            column_bytes: self.column_major.then(|| self.shape[0] * self.dtype.size()),
            big_endian: self.big_endian,
        })
    }
}

/// Reads rows that are column-major, big-endian or both.
pub(super) struct Conversion {
    dtype: DType,
    row_shape: Vec<usize>,
    /// From one column to the next, if the rows are column-major.
    column_bytes: Option<usize>,
    big_endian: bool,
}

/// Rows that are read down one column before the next, so that neighbours share cache lines.
const BAND: usize = 64;

impl Conversion {
    fn row_bytes(&self) -> usize {
        self.row_shape.iter().product::<usize>() * self.dtype.size()
    }

    /// Bytes from the first value of one row to that of the next.
    pub(super) fn stride(&self) -> usize {
        if self.column_bytes.is_some() { self.dtype.size() } else { self.row_bytes() }
    }

    /// Fills `out` with the numbered rows. `stored` starts at the first value of row `first`.
    pub(super) fn read(&self, stored: &[u8], first: usize, rows: &[i64], out: &mut [u8]) {
        let row_bytes = self.row_bytes();
        if out.is_empty() {
            return;
        }
        for (rows, out) in rows.chunks(BAND).zip(out.chunks_mut(BAND * row_bytes)) {
            match (self.column_bytes, self.dtype.size()) {
                (None, _) => {
                    for (&row, out) in rows.iter().zip(out.chunks_exact_mut(row_bytes)) {
                        let start = (row as usize - first) * row_bytes;
                        out.copy_from_slice(&stored[start..][..row_bytes]);
                    }
                }
                (Some(step), 1) => self.transpose::<1>(stored, step, first, rows, out),
                (Some(step), 2) => self.transpose::<2>(stored, step, first, rows, out),
                (Some(step), 4) => self.transpose::<4>(stored, step, first, rows, out),
                (Some(step), 8) => self.transpose::<8>(stored, step, first, rows, out),
                (Some(step), _) => self.transpose::<16>(stored, step, first, rows, out),
            }
            if self.big_endian {
                self.swap_bytes(out);
            }
        }
    }

    /// Copies one band of column-major rows, whose values have `SIZE` bytes.
    fn transpose<const SIZE: usize>(
        &self,
        stored: &[u8],
        column_bytes: usize,
        first: usize,
        rows: &[i64],
        out: &mut [u8],
    ) {
        let (out, _) = out.as_chunks_mut::<SIZE>();
        let values = out.len() / rows.len();
        for value in 0..values {
            let (column, _) = stored[self.column_of(value) * column_bytes..].as_chunks::<SIZE>();
            for (i, &row) in rows.iter().enumerate() {
                out[i * values + value] = column[row as usize - first];
            }
        }
    }

    /// The column that holds a plain row's `value`. There the last axis runs fastest, and among the
    /// columns the first does.
    fn column_of(&self, value: usize) -> usize {
        let mut rest = value;
        let mut column = 0;
        for &length in self.row_shape.iter().rev() {
            column = column * length + rest % length;
            rest /= length;
        }
        column
    }

    fn swap_bytes(&self, rows: &mut [u8]) {
        let parts = if matches!(self.dtype, DType::C64 | DType::C128) { 2 } else { 1 };
        match self.dtype.size() / parts {
            2 => reverse_each::<2>(rows),
            4 => reverse_each::<4>(rows),
            8 => reverse_each::<8>(rows),
            _ => {}
        }
    }
}

fn reverse_each<const SIZE: usize>(numbers: &mut [u8]) {
    numbers.as_chunks_mut::<SIZE>().0.iter_mut().for_each(|number| number.reverse());
}
