//! Flat k-means in one process: its bytes, its starts, its endings and its options.

use std::collections::HashSet;

use super::common::{assert_close, assert_refused, assign, assigner, blobs, distinct_rows};
use super::common::{essence, fit, matrix, objectives, predict, tensor, try_fit, vector};
use crate::cluster::{Ending, Init, KMeans, KMeansOptions};
use crate::comm::Alone;
use crate::table::{Storage, Store, StoreOptions};

fn starting_at(centroids: &[f32], dim: usize) -> KMeansOptions<'_> {
    KMeansOptions {
        init: Init::Centroids(matrix("init", centroids, dim)),
        ..KMeansOptions::DEFAULT
    }
}

/// Users keep centroids and expect to get them again. A change that alters these is a fault.
#[test]
fn the_bytes_are_pinned() {
    let scramble = |state: u64| (state ^ state >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = |i| (scramble(scramble(scramble(i))) >> 40) as f32 / 999.0 - 5000.0;
    let rows = Vec::from_iter((1..=1000 * 37).map(value));
    let weights = Vec::from_iter(rows.chunks(37).map(|row| row[0].abs()));
    let weights = Some(vector("weights", &weights));
    for (options, pinned) in [
        (KMeansOptions::DEFAULT, 0xc25a_25ff),
        (
            KMeansOptions {
                init: Init::PlusPlus,
                weights,
                seed: u64::MAX,
                ..KMeansOptions::DEFAULT
            },
            0xb4ef_acf9,
        ),
        (KMeansOptions { spherical: true, restarts: 2, ..KMeansOptions::DEFAULT }, 0x7c04_adec),
        (KMeansOptions { max_rows_per_centroid: 10, ..KMeansOptions::DEFAULT }, 0x1c31_02ed),
        (starting_at(&[0.0; 40 * 37], 37), 0xcfcc_419c),
        (KMeansOptions { hierarchical: true, ..KMeansOptions::DEFAULT }, 0x87ac_a7ef),
    ] {
        let result = fit(&rows, 37, 40, &KMeansOptions { iterations: 4, ..options });
        let mut digest = crc32fast::Hasher::new();
        digest.update(bytemuck::cast_slice(&result.centroids));
        digest.update(bytemuck::cast_slice(&predict(&result, &rows)));
        digest.update(bytemuck::cast_slice(&objectives(&result)));
        assert_eq!(digest.finalize(), pinned);
    }
}

#[test]
fn moving_rows_between_sums_equals_adding_up_afresh() {
    let rows = blobs(2100, 20, 3, 1.0);
    let assigner = assigner(&rows, 20, None).unwrap();
    // Threads have their own sums for few centroids, and share them for many.
    for k in [10, 600] {
        let mut centroids = rows[..k * 20].to_vec();
        for _ in 0..3 {
            let found = assign(&assigner, &centroids, 20).unwrap();
            for (at, value) in centroids.iter_mut().enumerate() {
                *value = (found.sums[at] / found.counts[at / 20]) as f32;
            }
        }
        let options = KMeansOptions { iterations: 3, ..starting_at(&rows[..k * 20], 20) };
        assert_eq!(fit(&rows, 20, k as i64, &options).centroids, centroids);
    }
}

#[test]
fn data_far_from_the_origin_clusters_as_well() {
    // Multiples of 1/16, so that adding the offset is exact.
    let rows = Vec::from_iter(blobs(1000, 16, 20, 2.0).iter().map(|x| (x * 16.0).round() / 16.0));
    let shifted = Vec::from_iter(rows.iter().map(|x| x + 16384.0));
    // Far centroids are rounded more coarsely, so a longer run may end in another local optimum.
    let options = KMeansOptions { iterations: 2, ..KMeansOptions::DEFAULT };
    let near = objectives(&fit(&rows, 16, 20, &options));
    let far = objectives(&fit(&shifted, 16, 20, &options));
    assert_eq!(far[0], near[0]);
    assert_close(far[1] / near[1], 1.0, 1e-3);
}

#[test]
fn a_huge_outlier_leaves_the_other_centroids_as_they_were() {
    let rows = blobs(2000, 8, 10, 2.0);
    let spoilt = [&[3e12; 8], &rows[..]].concat();
    let without = fit(&rows, 8, 10, &starting_at(&rows[..80], 8));
    let with = fit(&spoilt, 8, 11, &starting_at(&spoilt[..88], 8));
    assert_eq!(with.centroids, [&spoilt[..8], &without.centroids].concat());
}

#[test]
fn the_random_start_is_different_rows_chosen_by_the_seed() {
    let rows = Vec::from_iter((0..1000).map(|i| i as f32));
    let start = |seed| {
        let result =
            fit(&rows, 1, 500, &KMeansOptions { iterations: 0, seed, ..KMeansOptions::DEFAULT });
        assert!(result.iterations.is_empty() && result.centroids.iter().all(|x| rows.contains(x)));
        HashSet::<u32>::from_iter(result.centroids.iter().map(|x| x.to_bits()))
    };
    assert_eq!(start(0).len(), 500);
    assert!((200..300).contains(&start(0).intersection(&start(1)).count()));
}

#[test]
fn empty_clusters_are_refilled() {
    for (offset, spherical) in [(0.0, false), (1e6, false), (0.0, true)] {
        // Most rows are the same one, and splitting their cluster would gain nothing.
        let mut rows = [vec![1.0; 1000 * 6], blobs(60, 6, 60, 1.0).repeat(5)].concat();
        rows.iter_mut().for_each(|value| *value += offset);
        let result =
            fit(&rows, 6, 40, &KMeansOptions { spherical, ..starting_at(&rows[..240], 6) });
        assert_eq!(result.iterations[0].splits, 39);
        assert_eq!(result.ending, Ending::Converged);
        assert_eq!(HashSet::<i64>::from_iter(predict(&result, &rows)).len(), 40);
    }
}

#[test]
fn fewer_distinct_rows_than_k_end_normally_from_any_start() {
    let distinct = [0.1, 0.0, 0.3, 7.0, -5.0, 1e-3];
    // The two zeros are one value, and a row without weight does not count.
    let rows = [distinct.repeat(50), vec![0.1, -0.0, 99.0, 99.0]].concat();
    let weights = Vec::from_iter((0..152).rev().map(|i| i as f32 / 50.0));
    for init in [Init::Random, Init::PlusPlus, Init::Centroids(matrix("init", &[0.0; 16], 2))] {
        let weights = Some(vector("weights", &weights));
        let result = fit(&rows, 2, 8, &KMeansOptions { init, weights, ..KMeansOptions::DEFAULT });
        assert_eq!(result.ending, Ending::FewDistinctRows(3));
        assert_eq!(objectives(&result), [0.0]);
        assert_eq!(result.centroids, distinct.repeat(3)[..16]);
    }
}

#[test]
fn k_may_be_the_number_of_rows() {
    let result = fit(&blobs(30, 3, 30, 1.0), 3, 30, &KMeansOptions::DEFAULT);
    assert_eq!(result.ending, Ending::Converged);
    assert_eq!(objectives(&result), [0.0]);
}

#[test]
fn restarts_keep_the_best_run() {
    let rows = blobs(600, 5, 15, 2.0);
    for spherical in [false, true] {
        let mut runs = vec![Vec::new(); 6];
        let options = KMeansOptions { restarts: 6, spherical, ..KMeansOptions::DEFAULT };
        let result = KMeans::collective(tensor(&rows, 5), 15, &options, &Alone, &mut |stats| {
            runs[stats.restart].push(stats.objective);
            true
        });
        runs.sort_by(|a, b| a.last().unwrap().total_cmp(b.last().unwrap()));
        assert!(runs.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(objectives(&result.unwrap()), runs[if spherical { 5 } else { 0 }]);
    }
}

#[test]
fn tolerance_stops_at_the_first_small_gain() {
    let rows = blobs(1500, 4, 1, 30.0);
    for spherical in [false, true] {
        let options = KMeansOptions { spherical, ..KMeansOptions::DEFAULT };
        let full = objectives(&fit(&rows, 4, 30, &options));
        let is_small = |pair: &[f64]| (pair[0] - pair[1]).abs() <= 0.003 * pair[0];
        let stop = 2 + full.windows(2).position(is_small).unwrap();
        assert!(2 < stop && stop < full.len());
        let result = fit(&rows, 4, 30, &KMeansOptions { tolerance: 0.003, ..options });
        assert_eq!(result.ending, Ending::Converged);
        assert_eq!(objectives(&result), full[..stop]);
    }
}

#[test]
fn a_sample_trains_on_that_many_rows_with_their_weights() {
    let identity = Vec::from_iter((0..200 * 200).map(|at| f32::from(at % 201 == 0)));
    let weights = Vec::from_iter((1..=200).map(|i| i as f32));
    let centroid = |max_rows_per_centroid| {
        let weights = Some(vector("weights", &weights));
        let options = KMeansOptions { max_rows_per_centroid, weights, ..KMeansOptions::DEFAULT };
        fit(&identity, 200, 1, &options).centroids
    };
    let found = centroid(50);
    let chosen = Vec::from_iter((0..200).filter(|&i| found[i] > 0.0));
    assert_eq!(chosen.len(), 50);
    assert!((70..130).contains(&(chosen.iter().sum::<usize>() / 50)));
    let total: f32 = chosen.iter().map(|&i| weights[i]).sum();
    for i in chosen {
        assert_close(found[i].into(), (weights[i] / total).into(), 1e-8);
    }
    assert!(centroid(1 << 62).iter().all(|&value| value > 0.0));
}

#[test]
fn spherical_centroids_have_length_one_whatever_the_rows() {
    let options = KMeansOptions { spherical: true, ..KMeansOptions::DEFAULT };
    let result = fit(&[0.0, 0.0, 3e-42, 4e-42, -1e18, 0.0, -2.0, 0.0], 2, 4, &options);
    assert_eq!(result.ending, Ending::FewDistinctRows(3));
    for (&found, expected) in result.centroids.iter().zip([1., 0., 0.6, 0.8, -1., 0., 1., 0.]) {
        assert_close(found.into(), expected, 1e-3);
    }
    let cancelling = fit(&[0.0, 5.0, 0.0, -5.0], 2, 1, &options).centroids;
    assert_eq!([cancelling[0], cancelling[1].abs()], [0.0, 1.0]);
}

#[test]
fn bad_arguments_are_named() {
    let rows = blobs(10, 3, 2, 1.0);
    assert_refused(
        try_fit(&rows, 3, 11, &KMeansOptions::DEFAULT),
        "k is 11, but there are only 10 rows",
    );
    assert_refused(try_fit(&rows, 3, 0, &KMeansOptions::DEFAULT), "k is 0");
    assert_refused(
        try_fit(&[], 3, 2, &KMeansOptions::DEFAULT),
        "k is 2, but there are only 0 rows",
    );
    assert_refused(
        try_fit(&[f32::INFINITY; 9], 3, 2, &KMeansOptions::DEFAULT),
        "rows[0, 0] is inf",
    );
    let weights = Some(vector("weights", &[0f32; 10]));
    let hierarchical = true;
    for (options, text) in [
        (KMeansOptions { iterations: -1, ..KMeansOptions::DEFAULT }, "iterations is -1"),
        (KMeansOptions { restarts: 0, ..KMeansOptions::DEFAULT }, "restarts is 0"),
        (KMeansOptions { tolerance: f64::NAN, ..KMeansOptions::DEFAULT }, "tolerance is NaN"),
        (starting_at(&[0.0; 9], 3), "init has 3 rows, but k is 2"),
        (starting_at(&[f32::NAN; 6], 3), "init[0, 0] is NaN"),
        (
            KMeansOptions { weights, ..KMeansOptions::DEFAULT },
            "the weights of all 10 training rows are 0",
        ),
        (KMeansOptions { hierarchical, ..starting_at(&[0.0; 6], 3) }, "makes its own start"),
        (
            KMeansOptions { hierarchical, iterations: 0, ..KMeansOptions::DEFAULT },
            "must be at least 1",
        ),
    ] {
        assert_refused(try_fit(&rows, 3, 2, &options), text);
    }
}

#[test]
fn the_error_names_the_least_budget() {
    let rows = blobs(1000, 8, 1, 1.0);
    let weights = Vec::from_iter((0..1000).map(|i| i as f32));
    for hierarchical in [false, true] {
        let within = |memory_budget| {
            let weights = Some(vector("weights", &weights));
            let options = KMeansOptions {
                iterations: 2,
                weights,
                hierarchical,
                memory_budget,
                ..KMeansOptions::DEFAULT
            };
            try_fit(&rows, 8, 50, &options)
        };
        let message = within(1).err().unwrap().message;
        let rest = message.split_once("must be at least ").unwrap().1;
        let least: i64 = rest.split(' ').next().unwrap().parse().unwrap();
        assert_refused(within(least - 1), &format!("must be at least {least} bytes"));
        assert_eq!(essence(&within(least).unwrap()), essence(&within(0).unwrap()));
    }
}

#[test]
fn a_compressed_table_gives_the_bytes_of_its_decoded_rows() {
    let rows = blobs(700, 50, 9, 3.0);
    for storage in [Storage::F16, Storage::BF16, Storage::Int8] {
        let options = StoreOptions { storage: Some(storage), ..StoreOptions::default() };
        let table = Store::new(&tensor(&rows, 50), &options).unwrap().tensor();
        let mut decoded = vec![0.0; rows.len()];
        table.read_f32(&Vec::from_iter(0..700), &mut decoded).unwrap();
        assert!(table.storage().is_some() && decoded != rows);
        for options in [
            KMeansOptions::DEFAULT,
            KMeansOptions { init: Init::PlusPlus, spherical: true, ..KMeansOptions::DEFAULT },
            KMeansOptions { max_rows_per_centroid: 20, ..KMeansOptions::DEFAULT },
            KMeansOptions { hierarchical: true, ..KMeansOptions::DEFAULT },
        ] {
            let options = KMeansOptions { iterations: 3, ..options };
            let found =
                KMeans::collective(table.clone(), 9, &options, &Alone, &mut |_| true).unwrap();
            assert_eq!(essence(&found), essence(&fit(&decoded, 50, 9, &options)));
            assert_eq!(distinct_rows(&found.centroids, 50), 9);
        }
    }
}
