//! Plain references and hostile data, shared by the tests of this module.

mod labels;
mod passes;
mod ranks;

use crate::array::Array;
use crate::distance::Metric;
use crate::random::mix;
use crate::table::Tensor;

/// The canonical form, as its definition reads.
fn canonical(metric: Metric, x: &[f32], c: &[f32]) -> f32 {
    let mut sums = [0f32; 16];
    for j in 0..x.len() {
        let (a, b) = if metric == Metric::L2 { (x[j] - c[j], x[j] - c[j]) } else { (x[j], c[j]) };
        sums[j % 16] = a.mul_add(b, sums[j % 16]);
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|i| sums[i] += sums[i + half]);
    }
    sums[0] + 0.0
}

/// The label and the bits of the distance.
fn nearest(metric: Metric, row: &[f32], centroids: &[f32]) -> (u32, u32) {
    let mut best = (0, canonical(metric, row, centroids));
    for (label, centroid) in (0..).zip(centroids.chunks(row.len())) {
        let value = canonical(metric, row, centroid);
        if if metric == Metric::L2 { value < best.1 } else { value > best.1 } {
            best = (label, value);
        }
    }
    (best.0, best.1.to_bits())
}

/// Values from -1 to 1 that use the whole significand.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| mix(mix(seed) ^ i) as i64 as f32 / i64::MAX as f32).collect()
}

fn tensor(values: &[f32], dim: usize) -> Tensor {
    Tensor::copy(&matrix("rows", values, dim)).unwrap()
}

fn matrix<'a>(name: &'static str, values: &'a [f32], dim: usize) -> Array<'a> {
    Array::from_slice(name, values, &[values.len() / dim, dim])
}
