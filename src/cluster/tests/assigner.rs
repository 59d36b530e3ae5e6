//! The assigner's rules, and what it refuses.

use std::sync::Arc;

use super::common::{assert_close, assert_refused, assign, assigner, noise, tensor, vector};
use crate::array::ArrayMut;
use crate::cluster::Assigner;
use crate::comm::Alone;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::distance::CostMetric;

#[test]
fn ties_go_to_the_lowest_index() {
    let rows = noise(0, 500 * 9);
    for metric in [CostMetric::L2, CostMetric::InnerProduct] {
        let assigner =
            Assigner::collective(tensor(&rows, 9), metric, None, &[], Arc::new(Alone)).unwrap();
        let once = assign(&assigner, &rows[..21 * 9], 9).unwrap();
        let repeated = assign(&assigner, &rows[..21 * 9].repeat(9), 9).unwrap();
        assert_eq!(repeated.labels, once.labels);
    }
}

#[test]
fn a_label_does_not_depend_on_the_other_rows() {
    // So far from the origin, many rows are within rounding of two centroids.
    let far = |seed, n: usize| Vec::from_iter(noise(seed, n * 12).iter().map(|x| 2.0 * x + 3e6));
    let rows = far(0, 200);
    let centroids = far(1, 100);
    let with_outlier = [&rows[..], &[-3e12; 12]].concat();
    let together = assign(&assigner(&with_outlier, 12, None).unwrap(), &centroids, 12).unwrap();
    for (i, row) in rows.chunks(12).enumerate() {
        let alone = assign(&assigner(row, 12, None).unwrap(), &centroids, 12).unwrap();
        assert_eq!(alone.labels[0], together.labels[i]);
        assert_eq!(alone.distances[0], together.distances[i]);
    }
}

#[test]
fn the_largest_values_and_weights_overflow_nothing() {
    let limit = 2f32.powi(60);
    let rows = [[limit; 4], [-limit; 4]].concat();
    let found = assign(&assigner(&rows, 4, Some(&[1e19; 2])).unwrap(), &rows[..4], 4).unwrap();
    assert_eq!(found.distances, [0.0, 2f32.powi(124)]);
    assert_eq!(found.sums, [0.0; 4]);
}

#[test]
fn a_cluster_of_tiny_weights_beside_heavy_ones_has_its_mean() {
    let assigner = assigner(&[0.3, 0.4, 50.0, 52.0], 1, Some(&[1e-45, 1e-45, 1.0, 1.0])).unwrap();
    let found = assign(&assigner, &[0.3, 50.0], 1).unwrap();
    assert_eq!(found.counts, [2f64.powi(-148), 2.0]);
    assert_close(found.sums[0] / found.counts[0], 0.35, 3e-8);
    assert_eq!(found.sums[1] / found.counts[1], 51.0);
}

#[test]
fn the_first_bad_value_is_named() {
    let good = noise(0, 40_000 * 4);
    for (value, text) in [
        (f32::NAN, "rows[9000, 2] is NaN"),
        (2e18, "rows[9000, 2] is 2e18, but with 4 columns a magnitude over 1.15"),
    ] {
        let mut rows = good.clone();
        rows[9000 * 4 + 2] = value;
        rows[39_000 * 4 + 2] = value;
        assert_refused(assigner(&rows, 4, None), text);
    }
    let weigh = |weights: &[f32]| assigner(&good[..8], 4, Some(weights));
    assert_refused(weigh(&[1.0, -1.0]), "weights[1] is -1.0");
    assert_refused(weigh(&[1.0, f32::NAN]), "weights[1] is NaN");
    assert_refused(weigh(&[1.0, f32::INFINITY]), "weights[1] is inf");
    assert_refused(weigh(&[1.0]), "weights has 1 values, but there are 2 rows");
}

#[test]
fn it_stays_usable_after_bad_calls() {
    let rows = noise(0, 400);
    let assigner = assigner(&rows, 4, None).unwrap();
    let expected = assign(&assigner, &rows[..12], 4).unwrap();
    assert_refused(assign(&assigner, &[0.0, f32::NAN, 0.0, 0.0], 4), "centroids[0, 1] is NaN");
    assert_refused(assign(&assigner, &[-1e30; 4], 4), "centroids[0, 0] is -1e30");
    assert_refused(assign(&assigner, &rows[..6], 2), "shape [3, 2], but needs shape [k, 4]");
    assert_refused(assign(&assigner, &[], 4), "centroids has shape [0, 4]");
    for bad in [-1i64, 100] {
        let ids = [0, bad];
        let mut out = [0f32; 8];
        let out = Output::Host(ArrayMut::from_slice("out", &mut out, &[2, 4]));
        let outcome = assigner.subset(Input::Host(vector("ids", &ids)), out, Stream::LEGACY);
        assert_refused(outcome, &format!("ids[1] is {bad}, but the assigner has 100 rows"));
    }
    assert_eq!(assign(&assigner, &rows[..12], 4).unwrap(), expected);
}
