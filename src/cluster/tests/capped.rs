//! `max_cluster_rows` holds under every option, costs little, and gives one result on any ranks.

use std::ops::Range;

use super::common::{
    assert_close, assert_refused, blobs, essence, fit, matrix, nearest, noise, objectives, predict,
    tensor, try_fit, vector,
};
use crate::cluster::{Init, KMeans, KMeansOptions};
use crate::comm::{Alone, Communicator, threads};
use crate::distance::CostMetric;

const DIM: usize = 4;

fn capped(cap: usize) -> KMeansOptions<'static> {
    KMeansOptions { max_cluster_rows: cap as i64, iterations: 3, ..KMeansOptions::DEFAULT }
}

fn labels(result: &KMeans) -> &[u32] {
    &result.labelling.as_ref().unwrap().labels
}

fn distances(result: &KMeans) -> &[f32] {
    &result.labelling.as_ref().unwrap().distances
}

fn largest_cluster(result: &KMeans) -> usize {
    let mut sizes = vec![0; result.k()];
    labels(result).iter().for_each(|&label| sizes[label as usize] += 1);
    sizes.into_iter().fold(0, usize::max)
}

fn cost(result: &KMeans) -> f64 {
    distances(result).iter().map(|&distance| f64::from(distance)).sum()
}

/// Most rows crowd around the origin.
fn lopsided(rows: usize) -> Vec<f32> {
    noise(1, rows * DIM).iter().map(|x| x.powi(5)).collect()
}

/// Two thirds of the rows are equal.
fn mostly_equal(rows: usize) -> Vec<f32> {
    let mut values = noise(2, rows * DIM);
    values[rows / 6 * DIM..rows * 5 / 6 * DIM].fill(0.25);
    values
}

#[test]
fn the_cap_holds_under_every_option_with_the_same_bytes_on_any_ranks() {
    const ROWS: usize = 360;
    const K: usize = 12;
    let weights = Vec::from_iter(noise(3, ROWS).iter().map(|weight| weight.max(0.0)));
    let cases = [
        (lopsided(ROWS), false, capped(30)),
        (lopsided(ROWS), true, KMeansOptions { spherical: true, ..capped(33) }),
        (lopsided(ROWS), true, KMeansOptions { hierarchical: true, ..capped(30) }),
        (lopsided(ROWS), false, KMeansOptions { max_rows_per_centroid: 7, ..capped(36) }),
        (mostly_equal(ROWS), false, KMeansOptions { init: Init::PlusPlus, ..capped(30) }),
        (vec![1.0; ROWS * DIM], false, KMeansOptions { restarts: 2, ..capped(31) }),
    ];
    for (rows, weighted, options) in cases {
        let run = |part: Range<usize>, comm: &dyn Communicator| {
            let weights = weighted.then(|| vector("weights", &weights[part.clone()]));
            let options = KMeansOptions { weights, iterations: 2, ..options.clone() };
            let rows = tensor(&rows[part.start * DIM..part.end * DIM], DIM);
            KMeans::collective(rows, K as i64, &options, comm, &mut |_| true).unwrap()
        };
        let alone = run(0..ROWS, &Alone);
        assert!(largest_cluster(&alone) <= options.max_cluster_rows as usize);
        for (i, row) in rows.chunks(DIM).enumerate() {
            let centroid = &alone.centroids[labels(&alone)[i] as usize * DIM..][..DIM];
            assert_eq!(distances(&alone)[i].to_bits(), nearest(alone.metric, row, centroid).1);
        }
        let edges = [0, 100, 100, ROWS];
        let parts = threads::run(3, |comm| run(edges[comm.rank()]..edges[comm.rank() + 1], &*comm));
        assert!(parts.iter().all(|part| essence(part) == essence(&alone)));
        assert_eq!(parts.iter().map(labels).collect::<Vec<_>>().concat(), labels(&alone));
    }
}

#[test]
fn an_iteration_moves_each_centroid_to_the_mean_of_its_capped_rows() {
    let rows = lopsided(400);
    let options =
        KMeansOptions { init: Init::Centroids(matrix("init", &rows[..40], DIM)), ..capped(42) };
    let start = fit(&rows, DIM, 10, &KMeansOptions { iterations: 0, ..options.clone() });
    let next = fit(&rows, DIM, 10, &KMeansOptions { iterations: 1, ..options });
    assert!(labels(&start).iter().zip(predict(&start, &rows)).any(|(&a, b)| i64::from(a) != b));
    assert_close(objectives(&next)[0], cost(&start), 1e-9);
    for (label, centroid) in (0..).zip(next.centroids.chunks(DIM)) {
        let own = || rows.chunks(DIM).zip(labels(&start)).filter(|row| *row.1 == label);
        for (j, &value) in centroid.iter().enumerate() {
            let sum: f64 = own().map(|(row, _)| f64::from(row[j])).sum();
            assert_close(value.into(), sum / own().count() as f64, 1e-7);
        }
    }
}

#[test]
fn the_rows_that_leave_are_those_that_lose_least() {
    // Row 0 is farthest from its centroid, but row 2 is nearly as close to the other one.
    let rows = [-9.0, 0.0, 4.0, 10.0];
    let init = Init::Centroids(matrix("init", &[0.0, 10.0], 1));
    let options = KMeansOptions { init, iterations: 0, ..capped(2) };
    assert_eq!(labels(&fit(&rows, 1, 2, &options)), [0, 0, 1, 1]);
    let weights = Some(vector("weights", &[1.0f32, 1.0, 100.0, 1.0]));
    assert_eq!(labels(&fit(&rows, 1, 2, &KMeansOptions { weights, ..options })), [0, 1, 0, 1]);
}

#[test]
fn a_cap_that_no_cluster_reaches_changes_nothing() {
    let rows = blobs(300, DIM, 6, 1.0);
    let free = fit(&rows, DIM, 6, &capped(0));
    for cap in [299, 300, i64::MAX as usize] {
        let result = fit(&rows, DIM, 6, &capped(cap));
        assert_eq!(essence(&result), essence(&free));
        let expected = rows.chunks(DIM).map(|row| nearest(CostMetric::L2, row, &free.centroids).0);
        assert_eq!(labels(&result), Vec::from_iter(expected));
    }
}

#[test]
fn a_common_value_gets_as_many_centroids_as_its_rows_need() {
    let rows = Vec::from_iter((0..1000).map(|i| if i % 10 == 0 { 5.0 } else { 1.0 }));
    for init in [Init::Random, Init::PlusPlus] {
        let result = fit(&rows, 1, 10, &KMeansOptions { init, iterations: 25, ..capped(120) });
        assert!(largest_cluster(&result) <= 120);
        assert_eq!(cost(&result), 0.0);
    }
}

#[test]
fn a_cap_that_cannot_hold_the_rows_is_refused() {
    let rows = noise(1, 101);
    let message = "max_cluster_rows is 10, but 101 rows do not fit in 10 such clusters; raise it to \
                   at least 11, or k to at least 11";
    assert_refused(try_fit(&rows, 1, 10, &capped(10)), message);
    let negative = KMeansOptions { max_cluster_rows: -1, ..KMeansOptions::DEFAULT };
    assert_refused(try_fit(&rows, 1, 10, &negative), "max_cluster_rows is -1");
}

#[test]
fn a_capped_fit_resumes_only_under_its_own_cap() {
    let rows = lopsided(400);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fit");
    let with_file = |cap| KMeansOptions { checkpoint: Some(&path), ..capped(cap) };
    assert!(
        KMeans::collective(tensor(&rows, DIM), 10, &with_file(44), &Alone, &mut |_| false).is_err()
    );
    assert_refused(
        try_fit(&rows, DIM, 10, &with_file(0)),
        "max_cluster_rows was 44 and is now none",
    );
    let resumed = fit(&rows, DIM, 10, &with_file(44));
    let unbroken = fit(&rows, DIM, 10, &capped(44));
    assert_eq!(essence(&resumed), essence(&unbroken));
    assert_eq!(labels(&resumed), labels(&unbroken));
}
