//! The shortlist against the canonical cost of every pair, on every instruction set.

use super::{CodedRows, Grid, NearestRule, Panels, list_nearest};
use crate::distance::{CostMetric, cost_of, value_limit};
use crate::random::{KeyedRng, Purpose};
use crate::simd::{InstructionSet, Line};

const ROWS: usize = 45;

/// Values from `offset - scale` to `offset + scale`.
fn uniform(dim: usize, scale: f32, offset: f32) -> Vec<f32> {
    let rng = KeyedRng::new(dim as u64, Purpose::Sample);
    let unit = |i: usize| (rng.at(i as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0;
    (0..ROWS * dim).map(|i| offset + scale * unit(i)).collect()
}

fn shortlist(grid: &Grid, rows: &[f32], limit_of: impl Fn(usize) -> f32) -> Vec<[usize; 2]> {
    let mut coded = CodedRows::default();
    grid.encode(rows, &mut coded).unwrap();
    let mut panels = Panels::new(grid);
    for row in 0..ROWS {
        panels.push(&coded, row, grid.code_limit(limit_of(row))).unwrap();
    }
    let mut pairs = Vec::new();
    panels.shortlist(&coded, &mut pairs).unwrap();
    pairs.sort_unstable();
    pairs
}

#[test]
fn no_pair_within_its_limit_is_lost_on_any_grid() {
    for dim in [1, 2, 15, 16, 40, 130, 4100] {
        let huge = value_limit(dim);
        for (scale, offset) in [(1.0, 0.0), (1.0, 1e6), (1e-22, 0.0), (huge, 0.0), (0.0, 3.0)] {
            let rows = uniform(dim, scale, offset);
            let row = |i: usize| &rows[i * dim..][..dim];
            let best = InstructionSet::chosen().unwrap();
            let cost = |i: usize, j: usize| cost_of(best, CostMetric::L2, row(i), row(j));
            // Each row's limit is the cost of one of its pairs, which has no room to spare.
            let limits = Vec::from_iter((0..ROWS).map(|j| cost((j + 1) % ROWS, j)));
            for set in InstructionSet::available() {
                // The second grid is made from too few rows, and clamps the others.
                for sample in [&rows[..], row(0)] {
                    let grid = Grid::new(set, sample, dim, 0.0).unwrap();
                    let pairs = shortlist(&grid, &rows, |j| limits[j]);
                    for pair @ [i, j] in (0..ROWS * ROWS).map(|at| [at / ROWS, at % ROWS]) {
                        let is_listed = pairs.binary_search(&pair).is_ok();
                        assert!(is_listed || cost(i, j) > limits[j], "{set:?} {dim} {scale}");
                    }
                    assert!(pairs.iter().flatten().all(|&row| row < ROWS));
                }
            }
        }
    }
}

#[test]
fn rows_that_round_apart_in_every_column_are_still_listed() {
    let dim = 64;
    let sample = [vec![-63.0; dim], vec![0.0; dim], vec![63.0; dim]].concat();
    let rows = Vec::from_iter((0..ROWS * dim).map(|at| [0.499, 0.501][at / dim % 2]));
    for set in InstructionSet::available() {
        let grid = Grid::new(set, &sample, dim, 0.0).unwrap();
        assert_eq!(grid.step(), 1.0);
        let limit = cost_of(set, CostMetric::L2, &rows[..dim], &rows[dim..2 * dim]);
        assert_eq!(shortlist(&grid, &rows, |_| limit).len(), ROWS * ROWS);
    }
}

#[test]
fn a_few_columns_rule_out_all_pairs_that_are_far_apart() {
    let dim = 384;
    let rows = uniform(dim, 1.0, 50.0);
    let limit = 10.0;
    for set in InstructionSet::available() {
        let grid = Grid::new(set, &rows, dim, limit).unwrap().shortened(&rows, limit);
        assert!(grid.columns() <= dim / 4);
        assert_eq!(shortlist(&grid, &rows, |_| limit), Vec::from_iter((0..ROWS).map(|i| [i, i])));
    }
}

#[test]
fn the_nearest_are_picked_by_their_reach_and_in_order() {
    let mut lines = [Line([100.0; 16]); 2];
    for (at, distance) in [(19, 1.0), (3, 4.0), (7, 9.0), (5, 9.0)] {
        lines[at / 16].0[at % 16] = distance;
    }
    for set in InstructionSet::available() {
        let picked = |second_reach, reach, most| {
            let mut nearest = Vec::new();
            list_nearest(set, &lines, 20, NearestRule { second_reach, reach, most }, &mut nearest);
            Vec::from_iter(nearest.into_iter().map(|(_, number)| number))
        };
        assert_eq!(picked(0.5, 0.5, 16), [19]);
        assert_eq!(picked(5.0, 0.5, 16), [19, 3]);
        assert_eq!(picked(2.0, 2.0, 16), [19, 3, 5, 7]);
        assert_eq!(picked(2.0, 2.0, 3), [19, 3, 5]);
        assert_eq!(picked(50.0, 50.0, 32).len(), 20);
    }
}
