//! Outputs whose rows need not lie end to end, such as some columns of a wider batch.
//!
//! The bytes between such rows are somebody else's, who may be writing them meanwhile. So no slice
//! is ever made of more than one row, unless the rows have no gaps.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::{Array, ArrayMut, row_major_strides};
use crate::dtype::DType;
use crate::error::{Result, error};

impl<'a> Array<'a> {
    /// The bytes in each contiguous run from `axis` on, and those from one run to the next. `None`
    /// unless the runs are evenly spaced, ascend, and do not overlap.
    fn runs_from(&self, axis: usize) -> Option<(usize, usize)> {
        if self.contiguous_tail().0 > axis {
            return None;
        }
        let run = self.shape[axis..].iter().product::<usize>() * self.dtype.size();
        if self.is_contiguous() {
            return Some((run, run));
        }
        let outer = self.shape[..axis].iter().zip(&self.strides).rev();
        let mut outer = outer.filter(|&(&length, _)| length > 1).peekable();
        let stride = *outer.peek()?.1;
        let mut expected = stride;
        for (&length, &step) in outer {
            if step != expected {
                return None;
            }
            expected = step.saturating_mul(length as isize);
        }
        (stride >= run as isize).then_some((run, stride as usize))
    }

    /// The bytes from one row to the next, after a check that the array can take a result of that
    /// dtype and shape. The last `row_axes` axes are those of a row.
    pub(crate) fn output_stride(
        &self,
        dtype: DType,
        shape: &[usize],
        row_axes: usize,
    ) -> Result<usize> {
        self.check_result(dtype, shape)?;
        if self.is_flat_form_of(shape) {
            return Ok(shape[shape.len() - row_axes..].iter().product::<usize>() * dtype.size());
        }
        let (_, stride) = self.runs_from(shape.len() - row_axes).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{} is strided; each of its rows must be contiguous, and the rows evenly spaced",
                self.name
            )
        })?;
        Ok(stride)
    }

    /// Of a contiguous array, the values of its last axis from `first` on, as rows of that shape.
    pub(crate) fn columns(&self, first: usize, row_shape: &[usize]) -> Self {
        let (&width, outer) = self.shape.split_last().expect("it has an axis");
        assert!(self.is_contiguous() && first + row_shape.iter().product::<usize>() <= width);
        let shape = [outer, row_shape].concat();
        if shape.contains(&0) {
            let strides = row_major_strides(self.dtype, &shape);
            return Self { shape, strides, ..self.clone() };
        }
        let inner = row_major_strides(self.dtype, row_shape);
        Self {
            data: self.data.wrapping_add(first * self.dtype.size()),
            strides: [&self.strides[..outer.len()], &inner].concat(),
            shape,
            ..self.clone()
        }
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let span = self.span();
        let runs = self.runs_from(self.contiguous_tail().0);
        Footprint { span: span.start as u64..span.end as u64, runs }
    }
}

/// The addresses that an array takes up, on the host or on a GPU.
pub(crate) struct Footprint {
    pub(crate) span: Range<u64>,
    /// The bytes in each contiguous run and from one to the next, if the runs are evenly spaced.
    runs: Option<(usize, usize)>,
}

impl Footprint {
    /// Whether the two may share an address. Different columns of one array do not.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        if self.span.start.max(other.span.start) >= self.span.end.min(other.span.end) {
            return false;
        }
        let Some(((own_run, stride), (other_run, other_stride))) = self.runs.zip(other.runs) else {
            return true;
        };
        let distance = other.span.start.wrapping_sub(self.span.start) as isize;
        let offset = distance.rem_euclid(stride as isize) as usize;
        stride != other_stride || offset < own_run || offset + other_run > stride
    }
}

impl<'a> ArrayMut<'a> {
    /// The rows to fill, after the checks of [`Array::output_stride`].
    pub(crate) fn into_rows(
        self,
        dtype: DType,
        shape: &[usize],
        row_axes: usize,
    ) -> Result<RowsMut<'a>> {
        let stride = self.0.output_stride(dtype, shape, row_axes)?;
        let (outer, row_shape) = shape.split_at(shape.len() - row_axes);
        Ok(RowsMut {
            first: self.0.data.cast_mut(),
            count: outer.iter().product(),
            row_bytes: row_shape.iter().product::<usize>() * dtype.size(),
            stride,
            memory: PhantomData,
        })
    }

    pub(crate) fn overlaps(&self, other: &Array) -> bool {
        self.0.footprint().overlaps(&other.footprint())
    }

    /// See [`Array::columns`].
    pub(crate) fn columns(&mut self, first: usize, row_shape: &[usize]) -> ArrayMut<'_> {
        ArrayMut(self.0.columns(first, row_shape))
    }
}

/// Invariant: for each `i < count`, the `row_bytes` at `first + i * stride` are writable, and ours
/// alone, for `'a`. So `stride` is at least `row_bytes`.
pub(crate) struct RowsMut<'a> {
    first: *mut u8,
    count: usize,
    row_bytes: usize,
    stride: usize,
    memory: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]` of each row.
unsafe impl Send for RowsMut<'_> {}

impl<'a> RowsMut<'a> {
    /// `count` rows that fill `bytes`.
    pub(crate) fn packed(bytes: &'a mut [u8], count: usize) -> Self {
        let row_bytes = bytes.len().checked_div(count).unwrap_or(0);
        assert_eq!(count * row_bytes, bytes.len());
        Self { first: bytes.as_mut_ptr(), count, row_bytes, stride: row_bytes, memory: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// All the rows, if they lie end to end.
    pub(crate) fn as_packed(&mut self) -> Option<&mut [u8]> {
        let is_packed = self.stride == self.row_bytes || self.count <= 1;
        // SAFETY: the invariant, with each row ending where the next starts.
        is_packed
            .then(|| unsafe { slice::from_raw_parts_mut(self.first, self.count * self.row_bytes) })
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let Self { first, count, row_bytes, stride, .. } = *self;
        // SAFETY: the invariant. Each row is lent once.
        (0..count)
            .map(move |i| unsafe { slice::from_raw_parts_mut(first.add(i * stride), row_bytes) })
    }

    /// The rows, at most `step` at a time.
    pub(crate) fn chunks(&mut self, step: usize) -> Vec<RowsMut<'_>> {
        let chunk = |start: usize| RowsMut {
            first: self.first.wrapping_add(start * self.stride),
            count: step.min(self.count - start),
            ..*self
        };
        (0..self.count).step_by(step).map(chunk).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_of_one_batch_are_filled_apart() {
        let mut values = [0u8; 30];
        let mut batch = ArrayMut::from_slice("out", &mut values, &[2, 3, 5]);
        for (first, row_shape, value) in [(0, &[2, 1][..], 1), (3, &[], 2)] {
            let shape = [&[2, 3], row_shape].concat();
            let columns = batch.columns(first, row_shape);
            let mut rows = columns.into_rows(DType::U8, &shape, row_shape.len()).unwrap();
            assert!(rows.as_packed().is_none());
            for mut chunk in rows.chunks(4) {
                chunk.iter_mut().for_each(|row| row.fill(value));
            }
        }
        assert_eq!(values[..], [1, 1, 0, 2, 0].repeat(6));
    }

    #[test]
    fn footprints_overlap_exactly_where_their_columns_do() {
        let batch = Array::from_slice("out", &[0u16; 24], &[4, 6]);
        let ranges =
            Vec::from_iter((0..6).flat_map(|start| (start + 1..=6).map(move |end| start..end)));
        for one in &ranges {
            for other in &ranges {
                let [a, b] =
                    [one, other].map(|at| batch.columns(at.start, &[at.len()]).footprint());
                let shared = one.start.max(other.start) < one.end.min(other.end);
                assert_eq!(a.overlaps(&b), shared, "{one:?} {other:?}");
            }
        }
    }

    #[test]
    fn rows_that_are_uneven_reversed_or_on_top_of_each_other_are_refused() {
        let memory = [0u8; 200];
        for strides in [[30, 4, 1], [-12, -4, 1], [3, 1, 1], [0, 0, 1], [12, 4, 2]] {
            let start = memory.as_ptr().wrapping_add(100);
            // SAFETY: no index strays 100 bytes from the start.
            let array =
                unsafe { Array::new("out", start, DType::U8, vec![2, 3, 2], Some(strides.into())) };
            assert!(array.unwrap().output_stride(DType::U8, &[2, 3, 2], 1).is_err(), "{strides:?}");
        }
    }
}
