//! A fit that is stopped and resumed gives the bytes of one that is not.

use std::fs;
use std::path::Path;

use super::common::{Essence, assert_refused, essence, matrix, tensor, try_fit, vector};
use crate::cluster::{Init, KMeans, KMeansOptions};
use crate::comm::{Alone, Communicator, threads};
use crate::error::{ErrorKind, Result};

const DIM: usize = 3;
const FLAT: KMeansOptions = KMeansOptions { iterations: 4, ..KMeansOptions::DEFAULT };
const RESTARTS: KMeansOptions =
    KMeansOptions { iterations: 2, restarts: 3, init: Init::PlusPlus, ..FLAT };
const HIERARCHICAL: KMeansOptions = KMeansOptions { iterations: 3, hierarchical: true, ..FLAT };

/// Made by arithmetic alone, since the fixtures hold their fingerprint.
fn rows() -> Vec<f32> {
    (0..9000 * DIM).map(|i| (i * i * 7919 % 10007) as f32 / 64.0).collect()
}

/// Fits until `stop` iterations have been reported. Returns the result, and how many were.
fn run(
    rows: &[f32],
    options: &KMeansOptions,
    checkpoint: Option<&Path>,
    comm: &dyn Communicator,
    stop: usize,
) -> Result<(Essence, usize)> {
    // With this many centroids, the groups come in two batches.
    let k = if options.hierarchical { 4300 } else { 12 };
    let options = KMeansOptions { checkpoint, ..options.clone() };
    let mut heard = 0;
    let result = KMeans::collective(tensor(rows, DIM), k, &options, comm, &mut |_| {
        heard += 1;
        heard < stop
    })?;
    Ok((essence(&result), heard))
}

fn finish(rows: &[f32], options: &KMeansOptions, checkpoint: Option<&Path>) -> (Essence, usize) {
    run(rows, options, checkpoint, &Alone, usize::MAX).unwrap()
}

fn stop_after(count: usize, rows: &[f32], options: &KMeansOptions, path: &Path) {
    assert_eq!(
        run(rows, options, Some(path), &Alone, count).unwrap_err().kind,
        ErrorKind::Cancelled
    );
}

#[test]
fn resuming_after_any_iteration_gives_the_same_bytes() {
    let rows = rows();
    let zeros = Init::Centroids(matrix("init", &[0.0; 12 * DIM], DIM));
    for options in [
        FLAT,
        RESTARTS,
        KMeansOptions {
            tolerance: 0.02,
            max_rows_per_centroid: 50,
            restarts: 2,
            ..KMeansOptions::DEFAULT
        },
        KMeansOptions { iterations: 3, init: zeros, spherical: true, ..FLAT },
        HIERARCHICAL,
    ] {
        let (expected, total) = finish(&rows, &options, None);
        assert!(total >= 3);
        for done in 1..=total {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("fit");
            stop_after(done, &rows, &options, &path);
            for left in [total - done, 0] {
                let (found, heard) = finish(&rows, &options, Some(&path));
                assert_eq!((&found, heard), (&expected, left));
            }
        }
    }
}

#[test]
fn any_number_of_ranks_can_resume() {
    let rows = rows();
    for options in [|| RESTARTS, || HIERARCHICAL] {
        let (expected, total) = finish(&rows, &options(), None);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fit");
        let unopened = folder.path().join("only/rank/0/opens/it");
        let on_ranks = |edges: &[usize], stop| {
            threads::run(edges.len() - 1, |comm| {
                let rank = comm.rank();
                let own = &rows[edges[rank] * DIM..edges[rank + 1] * DIM];
                run(own, &options(), Some(if rank == 0 { &path } else { &unopened }), &*comm, stop)
            })
        };
        for outcome in on_ranks(&[0, 5000, 9000], 1) {
            assert_eq!(outcome.unwrap_err().kind, ErrorKind::Cancelled);
        }
        stop_after(1, &rows, &options(), &path);
        for outcome in on_ranks(&[0, 0, 700, 9000], usize::MAX) {
            let (found, heard) = outcome.unwrap();
            assert_eq!((&found, heard), (&expected, total - 2));
        }
    }
}

#[test]
fn a_checkpoint_of_another_fit_is_refused_and_kept() {
    let rows = rows();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fit");
    stop_after(2, &rows, &FLAT, &path);
    let saved = fs::read(&path).unwrap();
    let refuse = |rows: &[f32], k, options: KMeansOptions, text: &str| {
        let outcome = try_fit(rows, DIM, k, &KMeansOptions { checkpoint: Some(&path), ..options });
        assert_eq!(outcome.as_ref().err().unwrap().kind, ErrorKind::InvalidArgument);
        assert_refused(outcome, &format!("is of another fit: {text}"));
        assert_eq!(fs::read(&path).unwrap(), saved);
    };
    let text = "k was 12 and is now 13, seed was 1234 and is now 5;";
    refuse(&rows, 13, KMeansOptions { seed: 5, ..FLAT }, text);
    let weights = Vec::from_iter((0..9000).map(|i| f32::from(i != 8999)));
    let weights = Some(vector("weights", &weights));
    for (options, text) in [
        (KMeansOptions { iterations: 9, ..FLAT }, "iterations was 4 and is now 9"),
        (
            KMeansOptions { init: Init::PlusPlus, ..FLAT },
            r#"init was "random" and is now "kmeans++""#,
        ),
        (KMeansOptions { spherical: true, ..FLAT }, "spherical was false and is now true"),
        (KMeansOptions { restarts: 2, ..FLAT }, "restarts was 1"),
        (KMeansOptions { tolerance: 0.5, ..FLAT }, "tolerance was 0.0"),
        (KMeansOptions { max_rows_per_centroid: 9, ..FLAT }, "max_rows_per_centroid was 0"),
        (KMeansOptions { hierarchical: true, ..FLAT }, "hierarchical was false"),
        (KMeansOptions { weights, ..FLAT }, "the fingerprint of the weights was"),
    ] {
        refuse(&rows, 12, options, text);
    }
    refuse(&rows[DIM..], 12, FLAT, "the number of rows was 9000 and is now 8999");
    let mut swapped = rows.clone();
    swapped[..2 * DIM].rotate_left(DIM);
    refuse(&swapped, 12, FLAT, "the fingerprint of the rows was");
    let mut changed = rows.clone();
    *changed.last_mut().unwrap() += 1e-3;
    refuse(&changed, 12, FLAT, "the fingerprint of the rows was");
}

#[test]
fn any_damage_is_an_error() {
    let rows = &rows()[..50 * DIM];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fit");
    stop_after(2, rows, &FLAT, &path);
    let good = fs::read(&path).unwrap();
    let message_for = |bad: &[u8]| {
        fs::write(&path, bad).unwrap();
        let error = run(rows, &FLAT, Some(&path), &Alone, usize::MAX).unwrap_err();
        assert_eq!(fs::read(&path).unwrap(), bad);
        error.message
    };
    let mut damaged = vec![[&good[..], &[0]].concat()];
    for at in 0..good.len() {
        let mut flipped = good.clone();
        flipped[at] ^= 4;
        damaged.extend([flipped, good[..at].to_vec()]);
    }
    for bad in damaged {
        let message = message_for(&bad);
        assert!(message.contains("is damaged") || message.contains("is not a k-means checkpoint"));
    }
    let mut newer = good[..good.len() - 4].to_vec();
    newer[16] = 2;
    newer.extend(crc32fast::hash(&newer).to_le_bytes());
    assert!(message_for(&newer).contains("has version 2, but this rowfeed reads 1"));
}

#[test]
fn ranks_fail_together() {
    let rows = rows();
    let folder = tempfile::tempdir().unwrap();
    let foreign = folder.path().join("foreign");
    let other = folder.path().join("other");
    fs::write(&foreign, "a diary").unwrap();
    threads::run(2, |comm| {
        let attempt = |path: Option<&Path>| run(&rows, &FLAT, path, &*comm, usize::MAX);
        assert_refused(attempt(Some(&foreign)), "is not a k-means checkpoint");
        let one_sided = if comm.rank() == 0 { Some(&*other) } else { None };
        assert_refused(attempt(one_sided), "on rank 1 having a checkpoint is false");
    });
}

#[test]
fn checkpoints_of_version_1_can_be_resumed() {
    let rows = rows();
    for (name, options, done) in [("restarts", RESTARTS, 3), ("hierarchical", HIERARCHICAL, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fit");
        fs::copy(format!("tests/data/kmeans_v1_{name}.checkpoint"), &path).unwrap();
        let (expected, total) = finish(&rows, &options, None);
        assert_eq!(finish(&rows, &options, Some(&path)), (expected, total - done));
    }
}
