//! Unit vectors, for spherical k-means. The order of operations is fixed.

use crate::simd::{LANES, kernel};

/// The Euclidean length. Column `j` goes into partial sum `j % 16`, and those are added in order.
/// In `f64` no square of an `f32`, or of a sum of them, overflows or underflows.
#[inline(always)]
pub(crate) fn length<T: Copy + Into<f64>>(values: &[T]) -> f64 {
    let mut sums = [0.0; LANES];
    let mut add = |values: &[T]| {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += value.into() * value.into();
        }
    };
    let (whole, tail) = values.as_chunks::<LANES>();
    for values in whole {
        add(values);
    }
    add(tail);
    sums.iter().sum::<f64>().sqrt()
}

kernel! {
    /// Scales a row to length one. A zero row has no direction, and gets that of the first axis.
    pub(crate) fn normalise(_, row: &mut [f32]) {
        let scale = 1.0 / length(row);
        if scale.is_infinite() {
            row[0] = 1.0;
            return;
        }
        for value in row {
            *value = (f64::from(*value) * scale) as f32;
        }
    }
}
