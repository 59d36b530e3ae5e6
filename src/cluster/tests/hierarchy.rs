//! Hierarchical k-means: its statistics, and how it shares out the centroids.

use std::collections::HashSet;

use super::common::{assert_close, assign, assigner, blobs, distinct_rows, fit, noise};
use super::common::{objectives, predict, tensor, vector};
use crate::cluster::{Ending, KMeans, KMeansOptions};
use crate::comm::Alone;
use crate::distance;

const OPTIONS: KMeansOptions =
    KMeansOptions { iterations: 8, hierarchical: true, ..KMeansOptions::DEFAULT };

#[test]
fn statistics_describe_the_clustering_so_far() {
    // Groups this far apart lose no row to one another, so exact labels are the groups' own.
    let mut rows = noise(0, 450 * 2);
    rows.chunks_mut(2).skip(150).for_each(|row| row[0] += 1000.0);
    let mut heard = Vec::new();
    let options = KMeansOptions { iterations: 100, ..OPTIONS };
    let result = KMeans::collective(tensor(&rows, 2), 6, &options, &Alone, &mut |stats| {
        heard.push(stats.objective);
        true
    });
    let result = result.unwrap();
    assert_eq!(heard, objectives(&result));
    assert_eq!(result.ending, Ending::Converged);
    assert_eq!(result.centroids.chunks(2).filter(|centroid| centroid[0] > 500.0).count(), 4);

    let assigner = assigner(&rows, 2, None).unwrap();
    let groups = assign(&assigner, &[0.0, 0.0, 1000.0, 0.0], 2).unwrap();
    let means = Vec::from_iter((0..4).map(|at| (groups.sums[at] / groups.counts[at / 2]) as f32));
    assert_eq!(result.iterations.len(), 2);
    for (stats, centroids) in result.iterations.iter().zip([&means, &result.centroids]) {
        let found = assign(&assigner, centroids, 2).unwrap();
        let objective: f64 = found.distances.iter().copied().map(f64::from).sum();
        let squares: f64 = found.counts.iter().map(|count| (count / 450.0).powi(2)).sum();
        assert_close(stats.objective / objective, 1.0, 1e-5);
        assert_close(stats.imbalance, found.counts.len() as f64 * squares, 1e-6);
    }
}

#[test]
fn centroids_follow_the_weight() {
    let mut rows = noise(0, 3000 * 2);
    rows.chunks_mut(2).enumerate().for_each(|(i, row)| row[0] += (i / 1000 * 100) as f32);
    let weights = [[3f32; 1000], [1.0; 1000], [0.0; 1000]].concat();
    let options = KMeansOptions { weights: Some(vector("weights", &weights)), ..OPTIONS };
    let centroids = fit(&rows, 2, 100, &options).centroids;
    let below = |limit| centroids.chunks(2).filter(|centroid| centroid[0] < limit).count();
    assert!(below(50.0).abs_diff(75) <= 2);
    assert_eq!(below(150.0), 100);
}

#[test]
fn repeated_rows_take_one_centroid() {
    let rows = [vec![40.0; 2000 * 6], blobs(300, 6, 30, 2.0)].concat();
    assert_eq!(distinct_rows(&fit(&rows, 6, 270, &OPTIONS).centroids, 6), 270);
    let result = fit(&rows, 6, 302, &OPTIONS);
    assert_eq!(result.ending, Ending::FewDistinctRows(301));
    assert_eq!(objectives(&result), [0.0]);
}

#[test]
fn any_k_up_to_the_rows() {
    let rows = blobs(100, 24, 7, 2.0);
    for k in [1, 2, 3, 4, 5, 99, 100] {
        let result = fit(&rows, 24, k as i64, &OPTIONS);
        assert_eq!(result.k(), k);
        assert_eq!(HashSet::<i64>::from_iter(predict(&result, &rows)).len(), k);
    }
}

#[test]
fn spherical_centroids_have_length_one_and_are_nearly_as_good_as_flat() {
    let rows = blobs(2000, 24, 30, 3.0);
    let options = KMeansOptions { spherical: true, ..OPTIONS };
    let result = fit(&rows, 24, 100, &options);
    for centroid in result.centroids.chunks(24) {
        assert_close(distance::length(centroid), 1.0, 1e-6);
    }
    let flat = fit(&rows, 24, 100, &KMeansOptions { hierarchical: false, ..options });
    assert!(*objectives(&result).last().unwrap() > 0.995 * objectives(&flat).last().unwrap());
}
