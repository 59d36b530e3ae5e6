//! The search against a plain loop of the rule. Waves and steps are tiny in tests, so that clusters
//! are cut often.

use super::centroids::Sample;
use super::pairs::Pair;
use super::*;
use crate::array::ArrayMut;
use crate::comm::threads;
use crate::distance::{CostMetric, cost_of};
use crate::host::parallel;
use crate::random::{KeyedRng, Purpose};

fn uniform(len: usize, seed: u64) -> Vec<f32> {
    let rng = KeyedRng::new(seed, Purpose::Sample);
    (0..len).map(|i| (rng.at(i as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

/// Rows that each lie a small step from the last, so that every decision hangs on earlier ones.
fn walk(rows: usize, dim: usize) -> Vec<f32> {
    let mut values = uniform(rows * dim, 1);
    (dim..values.len()).for_each(|at| values[at] = values[at - dim] + 0.1 * values[at]);
    values
}

fn l2(clusters: i64) -> DuplicatesOptions<'static> {
    DuplicatesOptions { metric: Metric::L2, clusters, ..DuplicatesOptions::DEFAULT }
}

/// `keep`, and the counts at the other thresholds.
fn find(
    values: &[f32],
    dim: usize,
    threshold: f64,
    options: &DuplicatesOptions,
    comm: &dyn Communicator,
) -> Result<(Vec<i64>, Vec<i64>)> {
    let table = Tensor::from_vec(values.to_vec(), dim)?;
    let mut keep = vec![-1; table.len()];
    let out = Output::Host(ArrayMut::from_slice("keep", &mut keep, &[table.len()]));
    let counts = find_into(table, threshold, options, comm, &mut |_| true, out, Stream::LEGACY)?;
    Ok((keep, counts))
}

/// The stages of a search by L2 up to the close pairs.
struct Stages {
    rows: ComparedRows,
    visits: Visits,
    pairs: Vec<Pair>,
}

impl Stages {
    fn new(values: &[f32], dim: usize, threshold: f64, clusters: usize) -> Self {
        let table = Tensor::from_vec(values.to_vec(), dim).unwrap();
        let rows = ComparedRows::new(table, Metric::L2, &Alone).unwrap();
        let thresholds = l2(0).check(threshold).unwrap();
        let sample = Sample::draw(&rows, clusters, l2(0).seed, &Alone).unwrap();
        let start = without_duplicates(&sample.start, dim, &thresholds).unwrap();
        let clusters = sample.fit(start, l2(0).seed, &Alone).unwrap();
        let report = &mut |_, _, _| Ok(());
        let visits = Visits::find(&rows, clusters.as_ref(), thresholds.radius(), report).unwrap();
        let pairs = waves::close_pairs(&rows, &visits, &thresholds, &Alone, report).unwrap();
        Self { rows, visits, pairs: pairs.concat() }
    }

    /// The rule, for the pairs that these clusters compare.
    fn plain_loop(&self, values: &[f32], threshold: f32) -> Vec<i64> {
        let dim = self.rows.dim;
        let row = |i: usize| &values[i * dim..][..dim];
        let mut kept = Vec::new();
        let mut keep = Vec::new();
        for i in 0..self.rows.len {
            let stands_for = |&&j: &&usize| {
                self.visits.of(i).contains(&self.visits.of(j)[0])
                    && cost_of(self.rows.set, CostMetric::L2, row(i), row(j))
                        <= threshold * threshold
            };
            let first = kept.iter().find(stands_for).copied();
            kept.extend(first.is_none().then_some(i));
            keep.push(first.unwrap_or(i) as i64);
        }
        keep
    }

    /// The rows that were skipped and are kept.
    fn late_targets(&self, keep: &[i64]) -> usize {
        let is_late =
            |pair: &&Pair| pair.earlier() == pair.later && keep[pair.later] == pair.later as i64;
        self.pairs.iter().filter(is_late).count()
    }
}

fn dropped(keep: &[i64]) -> i64 {
    keep.iter().zip(0..).filter(|&(&first, row)| first != row).count() as i64
}

#[test]
fn the_result_is_that_of_a_plain_loop_at_every_threshold_on_any_ranks() {
    let cases = [(walk(1500, 3), 3, 0.4), (uniform(1200 * 2, 2), 2, 0.1), (walk(700, 40), 40, 1.5)];
    let mut late_targets = 0;
    for (values, dim, threshold) in cases {
        for clusters in [1, 5, 40] {
            let others = [0.5 * threshold, 1.2 * threshold];
            let options = DuplicatesOptions { other_thresholds: &others, ..l2(clusters) };
            let stages = Stages::new(&values, dim, threshold, clusters as usize);
            let keep = stages.plain_loop(&values, threshold as f32);
            let counts = others.map(|other| dropped(&stages.plain_loop(&values, other as f32)));
            late_targets += stages.late_targets(&keep);
            let expected = (keep, counts.to_vec());
            assert!(find(&values, dim, threshold, &options, &Alone).unwrap() == expected);

            let edges = [0, 0, 301 * dim, 302 * dim, values.len()];
            let found = threads::run(4, |comm| {
                parallel::limit_threads(1).unwrap();
                let own = &values[edges[comm.rank()]..edges[comm.rank() + 1]];
                find(own, dim, threshold, &options, &*comm).unwrap()
            });
            assert!(found.iter().flat_map(|(keep, _)| keep).eq(&expected.0));
            assert!(found.iter().all(|(_, counts)| *counts == expected.1));
        }
    }
    assert!(late_targets > 20, "only {late_targets} rows took the slow path");
}

#[test]
fn groups_of_near_copies_leave_a_few_pairs_for_each_row_and_one_row_each() {
    let dim = 8;
    let rows = 9000;
    let centres = uniform(3 * dim, 3);
    let noise = uniform(rows * dim, 4);
    let near_copy = |at: usize| centres[at / (3000 * dim) * dim + at % dim] + 0.001 * noise[at];
    let values = Vec::from_iter((0..rows * dim).map(near_copy));
    for clusters in [1, 100] {
        assert!(Stages::new(&values, dim, 0.1, clusters).pairs.len() <= 5 * rows);
        let (keep, _) = find(&values, dim, 0.1, &l2(clusters as i64), &Alone).unwrap();
        assert!(keep.into_iter().eq((0..rows as i64).map(|row| row / 3000 * 3000)));
    }
}

#[test]
fn rows_that_are_close_to_very_many_kept_rows_leave_a_bounded_number_of_pairs() {
    // 600 corners of a cube that are far from each other, 1,400 rows at its centre, and the corners
    // again.
    let dim = 64;
    let corners = Vec::from_iter(uniform(600 * dim, 5).into_iter().map(f32::signum));
    let values = [&corners[..], &vec![0.0; 1400 * dim], &corners[..]].concat();
    let stages = Stages::new(&values, dim, 8.0, 1);
    assert!(stages.pairs.len() < 200_000);
    let expected = stages.plain_loop(&values, 8.0);
    assert!(stages.late_targets(&expected) > 500);
    assert!(find(&values, dim, 8.0, &l2(1), &Alone).unwrap().0 == expected);
}

#[test]
fn a_bad_value_or_option_on_one_rank_fails_on_all() {
    let values = uniform(400, 6);
    let messages = threads::run(2, |comm| {
        let mut own = values.clone();
        own[391] = [0.0, f32::NAN][comm.rank()];
        let threshold = [0.1, 0.2][comm.rank()];
        [find(&own, 4, 0.1, &l2(2), &*comm), find(&values, 4, threshold, &l2(2), &*comm)]
            .map(|found| found.unwrap_err().message)
    });
    for [value, option] in messages {
        assert!(value.starts_with("rank 1: rows[97, 3] is NaN"), "{value}");
        assert!(option.contains("on rank 1 threshold is 0.2"), "{option}");
    }
}
