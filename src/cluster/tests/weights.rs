//! Weights: how they steer the random starts, and that only their ratios matter.

use super::common::{assert_close, blobs, distinct_rows, fit, noise, vector};
use crate::cluster::{Init, KMeansOptions};
use crate::dtype::Element;

fn weighted<T: Element>(weights: &[T]) -> KMeansOptions<'_> {
    KMeansOptions { weights: Some(vector("weights", weights)), ..KMeansOptions::DEFAULT }
}

/// How often each of the four `rows` is the first centroid of a start, with each as the second.
fn shares_of_starts(rows: [f32; 4], options: &KMeansOptions) -> [[f64; 4]; 4] {
    const SEEDS: u64 = 3000;
    let mut shares = [[0.0; 4]; 4];
    for seed in 0..SEEDS {
        let start = fit(&rows, 1, 2, &KMeansOptions { iterations: 0, seed, ..options.clone() });
        let row_of = |label: usize| rows.iter().position(|&x| x == start.centroids[label]).unwrap();
        shares[row_of(0)][row_of(1)] += 1.0 / SEEDS as f64;
    }
    shares
}

#[test]
fn kmeans_plus_plus_draws_by_weight_times_squared_distance() {
    let rows = [0.0, 1.0, 3.0, 9.0];
    let weights = [1.0, 3.0, 2.0, 0.0];
    let shares =
        shares_of_starts(rows, &KMeansOptions { init: Init::PlusPlus, ..weighted(&weights) });
    for (first, shares) in shares.iter().enumerate() {
        let odds = |second: usize| weights[second] * f64::from(rows[first] - rows[second]).powi(2);
        let total: f64 = (0..4).map(odds).sum();
        for (second, &share) in shares.iter().enumerate() {
            let expected = weights[first] / 6.0 * odds(second) / total;
            assert_close(share, expected, if expected == 0.0 { 0.0 } else { 0.025 });
        }
    }
}

#[test]
fn the_random_start_draws_by_weight_without_replacement() {
    let weights = [0.1, 0.6, 0.3, 0.0];
    let shares = shares_of_starts([0.0, 1.0, 2.0, 3.0], &weighted(&weights));
    let in_order = |a: usize, b: usize| weights[a] * weights[b] / (1.0 - weights[a]);
    for (a, b) in (0..4).flat_map(|a| (a..4).map(move |b| (a, b))) {
        let expected = if a == b { 0.0 } else { in_order(a, b) + in_order(b, a) };
        let tolerance = if expected == 0.0 { 0.0 } else { 0.03 };
        assert_close(shares[a][b] + shares[b][a], expected, tolerance);
    }
}

#[test]
fn a_start_reaches_the_lightest_rows_if_it_needs_them() {
    let rows = Vec::from_iter((0..40).map(|i| i as f32));
    let weights = Vec::from_iter((0..40).map(|i| 10f64.powi(-i)));
    let start = fit(&rows, 1, 30, &KMeansOptions { iterations: 0, ..weighted(&weights) }).centroids;
    assert_eq!(distinct_rows(&start, 1), 30);
    assert!(rows[..25].iter().all(|row| start.contains(row)));
}

#[test]
fn far_rows_of_negligible_weight_hold_no_centroid() {
    let rows = [2.0, 2.0, 7.0, 7.0, 300.0, 300.0];
    let weights = [1.0, 1.0, 1.0, 1.0, 1e-12, 1e-12];
    for seed in 0..20 {
        let mut found = fit(&rows, 1, 2, &KMeansOptions { seed, ..weighted(&weights) }).centroids;
        found.sort_by(f32::total_cmp);
        assert_eq!(found, [2.0, 7.0]);
    }
}

#[test]
fn equal_weights_give_the_unweighted_centroids() {
    let rows = blobs(900, 5, 12, 3.0);
    let expected = fit(&rows, 5, 8, &KMeansOptions::DEFAULT).centroids;
    assert_eq!(fit(&rows, 5, 8, &weighted(&[f32::from_bits(1); 900])).centroids, expected);
    for weight in [1.0, 2f64.powi(-1000)] {
        assert_eq!(fit(&rows, 5, 8, &weighted(&[weight; 900])).centroids, expected);
    }
}

#[test]
fn the_scale_of_the_weights_changes_only_the_objective() {
    let rows = blobs(900, 5, 12, 3.0);
    for (spherical, hierarchical) in [(false, false), (true, false), (false, true)] {
        let scaled = |scale: f64| {
            let weights = Vec::from_iter(noise(3, 900).iter().map(|&x| f64::from(x + 1.5) * scale));
            let result =
                fit(&rows, 5, 9, &KMeansOptions { spherical, hierarchical, ..weighted(&weights) });
            let stats = result.iterations.iter().map(|it| (it.objective / scale, it.imbalance));
            (Vec::from_iter(stats), result.centroids)
        };
        let usual = scaled(1.0);
        assert_eq!(scaled(2f64.powi(-140)), usual);
        assert_eq!(scaled(2f64.powi(-900)), usual);
    }
}
