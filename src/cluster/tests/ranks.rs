//! Any number of ranks gives the bytes of one, and no rank is left waiting.

use std::ops::Range;
use std::sync::Arc;

use super::common::{assign, essence, matrix, noise, tensor, vector};
use crate::array::ArrayMut;
use crate::cluster::{Assigner, Ending, Init, KMeans, KMeansOptions};
use crate::comm::{Alone, Communicator, threads};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::distance::CostMetric;
use crate::error::{ErrorKind, Result};

const DIM: usize = 5;
const ROWS: usize = 300;
/// The edges between ranks: equal shards; then empty ones, and ones smaller than k.
const SPLITS: [&[usize]; 3] = [&[0, 150, ROWS], &[0, 0, 3, 3, 250, ROWS, ROWS], &[0, 299, ROWS]];

fn shard(edges: &[usize], comm: &dyn Communicator) -> Range<usize> {
    edges[comm.rank()]..edges[comm.rank() + 1]
}

/// Later rows are larger, so that each rank alone would choose another grid.
fn table() -> Vec<f32> {
    noise(1, ROWS * DIM).iter().enumerate().map(|(i, x)| x * (1 + i * i / 999) as f32).collect()
}

fn weights() -> Vec<f32> {
    noise(2, ROWS).iter().map(|w| w.max(0.0)).collect()
}

fn fit(rows: &[f32], k: i64, options: &KMeansOptions, comm: &dyn Communicator) -> Result<KMeans> {
    KMeans::collective(tensor(rows, DIM), k, options, comm, &mut |_| true)
}

/// Returns what one rank gets, after checking that many get the same.
fn same_on_all_splits(rows: &[f32], weights: Option<&[f32]>, options: KMeansOptions) -> KMeans {
    let run = |part: Range<usize>, comm: &dyn Communicator| {
        let weights = weights.map(|all| vector("weights", &all[part.clone()]));
        let options = KMeansOptions { weights, ..options.clone() };
        fit(&rows[part.start * DIM..part.end * DIM], 12, &options, comm).unwrap()
    };
    let alone = run(0..ROWS, &Alone);
    for edges in SPLITS {
        for result in threads::run(edges.len() - 1, |comm| run(shard(edges, &*comm), &*comm)) {
            assert_eq!(essence(&result), essence(&alone), "{edges:?}");
        }
    }
    alone
}

#[test]
fn every_option_gives_the_bytes_of_one_rank() {
    let base = KMeansOptions { iterations: 4, ..KMeansOptions::DEFAULT };
    for options in [
        base.clone(),
        KMeansOptions { init: Init::PlusPlus, restarts: 2, ..base.clone() },
        KMeansOptions { init: Init::PlusPlus, spherical: true, ..base.clone() },
        KMeansOptions { max_rows_per_centroid: 7, tolerance: 0.2, ..base.clone() },
        KMeansOptions { hierarchical: true, iterations: 6, ..base.clone() },
        KMeansOptions {
            hierarchical: true,
            spherical: true,
            max_rows_per_centroid: 9,
            ..base.clone()
        },
        KMeansOptions { hierarchical: true, init: Init::PlusPlus, restarts: 2, ..base.clone() },
    ] {
        same_on_all_splits(&table(), None, options.clone());
        same_on_all_splits(&table(), Some(&weights()), options);
    }
}

#[test]
fn a_rank_without_weights_has_ones() {
    let rows = table();
    let light = Vec::from_iter(weights()[100..].iter().map(|weight| weight / 64.0));
    let all = [&[1.0; 100], &light[..]].concat();
    let options =
        KMeansOptions { weights: Some(vector("weights", &all)), ..KMeansOptions::DEFAULT };
    let alone = fit(&rows, 8, &options, &Alone).unwrap();
    threads::run(2, |comm| {
        let (rows, weights) = match comm.rank() {
            0 => (&rows[..100 * DIM], None),
            _ => (&rows[100 * DIM..], Some(vector("weights", &light))),
        };
        let found =
            fit(rows, 8, &KMeansOptions { weights, ..KMeansOptions::DEFAULT }, &*comm).unwrap();
        assert_eq!(essence(&found), essence(&alone));
    });
}

#[test]
fn integers_add_up_on_both_sides_of_the_limit_for_pairing_limbs() {
    // With 300 rows the limit is 22 places. At 23 these sums would overflow half a word.
    for (places, dim) in [(22, 3), (22, 4), (23, 3)] {
        let row = [-1.0, 1.0, 1.0, -1.0].map(|sign| sign * ((1 << places) - 1) as f32);
        let rows = row[..dim].repeat(ROWS / 2);
        threads::run(2, |comm| {
            let result = KMeans::collective(
                tensor(&rows, dim),
                1,
                &KMeansOptions::DEFAULT,
                &*comm,
                &mut |_| true,
            );
            assert_eq!(result.unwrap().centroids, row[..dim]);
        });
    }
}

#[test]
fn empty_clusters_are_refilled_alike() {
    let init = Init::Centroids(matrix("init", &[0.0; 12 * DIM], DIM));
    let options = KMeansOptions { init, iterations: 3, ..KMeansOptions::DEFAULT };
    assert_eq!(same_on_all_splits(&table(), Some(&weights()), options).iterations[0].splits, 11);
}

#[test]
fn distinct_rows_are_counted_over_all_ranks() {
    for (distinct, ending) in [(10, Ending::FewDistinctRows(10)), (12, Ending::Converged)] {
        let rows: Vec<_> = (0..ROWS * DIM).map(|i| (i / DIM * distinct / ROWS) as f32).collect();
        let result = same_on_all_splits(&rows, None, KMeansOptions::DEFAULT);
        assert_eq!((result.ending, result.iterations.last().unwrap().objective), (ending, 0.0));
    }
}

#[test]
fn an_assigner_has_local_labels_and_global_sums() {
    // Enough centroids for several blocks of the reduction, and for threads to share their sums.
    let k = 100_000;
    let rows = table();
    let weights = weights();
    let centroids = noise(3, k * DIM);
    let ids = [299i64, 0, 150, 2, 299];
    let run = |part: Range<usize>, comm: Arc<dyn Communicator>| {
        let weights = vector("weights", &weights[part.clone()]);
        let rows = tensor(&rows[part.start * DIM..part.end * DIM], DIM);
        let assigner =
            Assigner::collective(rows, CostMetric::L2, Some(&weights), &[], comm).unwrap();
        let found = assign(&assigner, &centroids, DIM).unwrap();
        let mut subset = vec![1f32; ids.len() * DIM];
        let out = ArrayMut::from_slice("out", &mut subset, &[ids.len(), DIM]);
        assigner
            .subset(Input::Host(vector("ids", &ids)), Output::Host(out), Stream::LEGACY)
            .unwrap();
        (found.labels, (assigner.count(), subset, found.sums, found.counts))
    };
    let (labels, global) = run(0..ROWS, Arc::new(Alone));
    assert_eq!(global.1, ids.map(|id| &rows[id as usize * DIM..][..DIM]).concat());
    let edges = SPLITS[1];
    let parts = threads::run(edges.len() - 1, |comm| run(shard(edges, &*comm), comm));
    assert!(parts.iter().all(|part| part.1 == global));
    assert_eq!(parts.into_iter().flat_map(|part| part.0).collect::<Vec<_>>(), labels);
}

#[test]
fn a_failure_on_one_rank_returns_on_all_and_the_next_call_works() {
    threads::run(3, |comm| {
        let comm = &*comm;
        let rows = table();
        let odd = comm.rank() == 1;
        let fails = |outcome: Result<KMeans>, kind, text| {
            let error = outcome.err().unwrap();
            assert!(error.kind == kind && error.message.contains(text), "{error}");
        };
        let mut spoilt = rows.clone();
        spoilt[7] = if odd { f32::NAN } else { 0.0 };
        let invalid = ErrorKind::InvalidArgument;
        fails(fit(&spoilt, 4, &KMeansOptions::DEFAULT, comm), invalid, "rank 1: rows[1, 2] is NaN");
        fails(
            fit(&rows, if odd { 0 } else { 4 }, &KMeansOptions::DEFAULT, comm),
            invalid,
            "rank 1: k is 0",
        );
        let options = KMeansOptions { seed: odd.into(), ..KMeansOptions::DEFAULT };
        fails(fit(&rows, 4, &options, comm), invalid, "rank 0 seed is 0 and on rank 1 seed is 1");
        let start = [f32::from(odd); DIM];
        let options = KMeansOptions {
            init: Init::Centroids(matrix("init", &start, DIM)),
            ..KMeansOptions::DEFAULT
        };
        fails(fit(&rows, 1, &options, comm), invalid, "on rank 1 the checksum of init");
        let narrow = tensor(&rows, if odd { 1 } else { DIM });
        let outcome = KMeans::collective(narrow, 4, &KMeansOptions::DEFAULT, comm, &mut |_| true);
        fails(outcome, invalid, "on rank 1 the number of columns is 1");
        let outcome =
            KMeans::collective(tensor(&rows, DIM), 4, &KMeansOptions::DEFAULT, comm, &mut |_| !odd);
        fails(outcome, ErrorKind::Cancelled, "rank 1: the progress callback cancelled");
        fit(&rows, 4, &KMeansOptions::DEFAULT, comm).unwrap();
    });
}

#[test]
fn traffic_per_iteration_does_not_grow_with_the_rows() {
    let traffic = |len: usize| {
        threads::run(2, |comm| {
            let rows: Vec<_> =
                noise(comm.rank() as u64, len * DIM).iter().map(|x| (x * 99.0).round()).collect();
            let options = KMeansOptions { iterations: 2, ..KMeansOptions::DEFAULT };
            let mut sent = Vec::new();
            let progress = &mut |_: &_| {
                sent.push(comm.sent());
                true
            };
            KMeans::collective(tensor(&rows, DIM), 4, &options, &*comm, progress).unwrap();
            sent[1] - sent[0]
        })
    };
    assert_eq!(traffic(200), traffic(2000));
}
