//! Plain references, seeded data and short calls, shared by the tests of clustering.

use std::collections::HashSet;
use std::sync::Arc;

use crate::array::{Array, ArrayMut};
use crate::cluster::{AssignOutputs, Assigner, Ending, KMeans, KMeansOptions, KMeansStats};
use crate::comm::Alone;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::distance::CostMetric;
use crate::dtype::Element;
use crate::error::Result;
use crate::random::mix;
use crate::table::Tensor;

/// The canonical form, as its definition reads.
fn canonical(metric: CostMetric, x: &[f32], c: &[f32]) -> f32 {
    let mut sums = [0f32; 16];
    for j in 0..x.len() {
        let (a, b) =
            if metric == CostMetric::L2 { (x[j] - c[j], x[j] - c[j]) } else { (x[j], c[j]) };
        sums[j % 16] = a.mul_add(b, sums[j % 16]);
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|i| sums[i] += sums[i + half]);
    }
    sums[0] + 0.0
}

/// The label and the bits of the distance.
pub(super) fn nearest(metric: CostMetric, row: &[f32], centroids: &[f32]) -> (u32, u32) {
    let mut best = (0, canonical(metric, row, centroids));
    for (label, centroid) in (0..).zip(centroids.chunks(row.len())) {
        let value = canonical(metric, row, centroid);
        if if metric == CostMetric::L2 { value < best.1 } else { value > best.1 } {
            best = (label, value);
        }
    }
    (best.0, best.1.to_bits())
}

/// Values from -1 to 1 that use the whole significand.
pub(super) fn noise(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|i| mix(mix(seed) ^ i) as i64 as f32 / i64::MAX as f32).collect()
}

pub(super) fn tensor(values: &[f32], dim: usize) -> Tensor {
    Tensor::copy(&matrix("rows", values, dim)).unwrap()
}

pub(super) fn matrix<'a>(name: &'static str, values: &'a [f32], dim: usize) -> Array<'a> {
    Array::from_slice(name, values, &[values.len() / dim, dim])
}

pub(super) fn vector<'a, T: Element>(name: &'static str, values: &'a [T]) -> Array<'a> {
    Array::from_slice(name, values, &[values.len()])
}

/// `n` rows, dealt in turn to `centres` points, and each up to `spread` from its own in any column.
pub(super) fn blobs(n: usize, dim: usize, centres: usize, spread: f32) -> Vec<f32> {
    let centres = noise(7, centres * dim);
    let offsets = noise(8, n * dim).into_iter().zip(centres.iter().cycle());
    offsets.map(|(offset, centre)| 10.0 * centre + spread * offset).collect()
}

pub(super) fn try_fit(rows: &[f32], dim: usize, k: i64, options: &KMeansOptions) -> Result<KMeans> {
    KMeans::collective(tensor(rows, dim), k, options, &Alone, &mut |_| true)
}

pub(super) fn fit(rows: &[f32], dim: usize, k: i64, options: &KMeansOptions) -> KMeans {
    try_fit(rows, dim, k, options).unwrap()
}

pub(super) fn predict(result: &KMeans, rows: &[f32]) -> Vec<i64> {
    let n = rows.len() / result.dim;
    let mut labels = vec![0; n];
    let out = Output::Host(ArrayMut::from_slice("labels", &mut labels, &[n]));
    result.predict_into(tensor(rows, result.dim), Some(out), None, Stream::LEGACY).unwrap();
    labels
}

pub(super) fn objectives(result: &KMeans) -> Vec<f64> {
    result.iterations.iter().map(|stats| stats.objective).collect()
}

/// Everything in a result but its timings.
#[derive(Debug, PartialEq)]
pub(super) struct Essence {
    centroids: Vec<u32>,
    stats: Vec<String>,
    ending: Ending,
}

pub(super) fn essence(result: &KMeans) -> Essence {
    let stats = result.iterations.iter().map(|stats| KMeansStats { seconds: 0.0, ..*stats });
    Essence {
        centroids: bytemuck::cast_slice(&result.centroids).to_vec(),
        stats: stats.map(|stats| format!("{stats:?}")).collect(),
        ending: result.ending,
    }
}

pub(super) fn distinct_rows(values: &[f32], dim: usize) -> usize {
    HashSet::<&[u32]>::from_iter(bytemuck::cast_slice(values).chunks(dim)).len()
}

#[track_caller]
pub(super) fn assert_close(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
}

#[track_caller]
pub(super) fn assert_refused<T>(outcome: Result<T>, text: &str) {
    let error = outcome.err().expect(text);
    assert!(error.message.contains(text), "{error}");
}

/// All that an assigner gives.
#[derive(Debug, PartialEq)]
pub(super) struct Assignment {
    pub(super) labels: Vec<i64>,
    pub(super) distances: Vec<f32>,
    pub(super) sums: Vec<f64>,
    pub(super) counts: Vec<f64>,
}

pub(super) fn assigner(rows: &[f32], dim: usize, weights: Option<&[f32]>) -> Result<Assigner> {
    let weights = weights.map(|weights| vector("weights", weights));
    Assigner::collective(tensor(rows, dim), CostMetric::L2, weights.as_ref(), &[], Arc::new(Alone))
}

pub(super) fn assign(assigner: &Assigner, centroids: &[f32], dim: usize) -> Result<Assignment> {
    let n = assigner.table().len();
    let k = centroids.len() / dim;
    let mut found = Assignment {
        labels: vec![0; n],
        distances: vec![0.0; n],
        sums: vec![0.0; k * dim],
        counts: vec![0.0; k],
    };
    let host = |array| Some(Output::Host(array));
    let outputs = AssignOutputs {
        labels: host(ArrayMut::from_slice("labels", &mut found.labels, &[n])),
        distances: host(ArrayMut::from_slice("distances", &mut found.distances, &[n])),
        sums: host(ArrayMut::from_slice("sums", &mut found.sums, &[k, dim])),
        counts: host(ArrayMut::from_slice("counts", &mut found.counts, &[k])),
    };
    assigner.assign(Input::Host(matrix("centroids", centroids, dim)), outputs, Stream::LEGACY)?;
    Ok(found)
}
