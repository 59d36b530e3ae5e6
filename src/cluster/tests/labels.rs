//! Every instruction set gives the labels and distances of the plain canonical loop.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::common::{nearest, noise};
use crate::distance::{
    CostMetric, DirectSearch, LowDimSearch, TileScratch, TileSearch, value_limit,
};
use crate::simd::InstructionSet;

#[derive(Clone, Copy, Debug)]
pub(super) enum HardCase {
    None,
    Ties,
    /// All within a few units in the last place of one of two distant points.
    NearTies,
    FarFromOrigin,
    /// The same values in another order, so that only rounding separates the costs.
    Permuted,
    MixedScales,
    Outliers,
    SquaresUnderflow,
    TinyRows,
    TinyCentroids,
    /// Bytes hold the centroids exactly, and the squares of what they lose of a row underflow.
    FaintRows,
    /// Rows lie a rounding error from the centre, and centroids all as far from it.
    AtTheCentre,
    Subnormal,
    ConstantColumns,
    AtTheLimit,
}

use HardCase::*;

pub(super) const ALL: [HardCase; 15] = [
    None,
    Ties,
    NearTies,
    FarFromOrigin,
    Permuted,
    MixedScales,
    Outliers,
    SquaresUnderflow,
    TinyRows,
    TinyCentroids,
    FaintRows,
    AtTheCentre,
    Subnormal,
    ConstantColumns,
    AtTheLimit,
];

/// `k` centroids and then `n` rows.
pub(super) fn data(case: HardCase, seed: u64, k: usize, n: usize, dim: usize) -> Vec<f32> {
    let per_row = noise(seed + 1, k + n);
    let per_column = noise(seed + 2, dim);
    let shape = |(at, x): (usize, f32)| {
        let i = at / dim;
        let j = at % dim;
        let permuted = if i < k { per_column[(i + j) % dim] } else { per_row[i] };
        let either = if seed.is_multiple_of(2) { x } else { permuted };
        match case {
            None => x,
            Ties => (x * 1.5).round(),
            NearTies => per_column[j].copysign(per_row[i]) * (1.0 + x * 4e-7),
            FarFromOrigin => 1e6 * per_column[j] + x,
            Permuted => permuted,
            MixedScales => x * 2f32.powi((per_row[i] * 40.0 + per_column[j] * 10.0) as i32),
            Outliers if per_row[i] > 0.9 => x * 1e12,
            Outliers => x,
            SquaresUnderflow => x * 2f32.powi((per_row[0] * 8.0) as i32 - 68),
            TinyRows => either * if i < k { 1e9 } else { 1e-25 },
            TinyCentroids => either * if i < k { 1e-25 } else { 1e9 },
            FaintRows if i < k => x.signum() * 1e9,
            FaintRows => (1.0 + x * 0.02) * 3e-21,
            AtTheCentre if i < k => f32::from(((i + j) % dim).is_multiple_of(3)) * permuted,
            AtTheCentre => x * 1e-7,
            Subnormal => x * 1e-41,
            ConstantColumns if !j.is_multiple_of(4) => 1e4 * per_column[j],
            ConstantColumns => x,
            AtTheLimit => value_limit(dim).copysign(per_row[i] + x * 0.1),
        }
    };
    noise(seed, (k + n) * dim).into_iter().enumerate().map(shape).collect()
}

fn check(metric: CostMetric, centroids: &[f32], rows: &[f32], dim: usize) {
    let expected: Vec<_> = rows.chunks(dim).map(|row| nearest(metric, row, centroids)).collect();
    let n = expected.len();
    for set in InstructionSet::available() {
        let mut labels = vec![0; n];
        let mut distances = vec![0.0; n];
        let search = TileSearch::new(set, metric, centroids, dim).unwrap();
        search.find(rows, &mut TileScratch::new(n, dim).unwrap(), &mut labels, &mut distances);
        assert!(distances.iter().all(|distance| distance.is_finite()));
        let found: Vec<_> = labels.into_iter().zip(distances.iter().map(|d| d.to_bits())).collect();
        assert_eq!(found, expected, "{set:?}");
        let mut labels = vec![0; n];
        let mut distances = vec![0.0; n];
        let search = DirectSearch { set, metric, centroids, dim };
        search.find(rows, bytemuck::cast_slice(rows), &mut labels, &mut distances);
        let found = labels.into_iter().zip(distances.iter().map(|d| d.to_bits()));
        assert_eq!(Vec::from_iter(found), expected, "every pair, {set:?}");
        if metric == CostMetric::L2 && LowDimSearch::suits(centroids.len() / dim, dim) {
            let mut labels = vec![0; n];
            let mut distances = vec![0.0; n];
            LowDimSearch::new(set, centroids, dim).unwrap().find(
                rows,
                dim,
                &mut [],
                &mut labels,
                &mut distances,
            );
            let found = labels.into_iter().zip(distances.iter().map(|d| d.to_bits()));
            assert_eq!(Vec::from_iter(found), expected, "few columns, {set:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 500,
        ..Default::default()
    })]

    #[test]
    fn the_shortlist_never_changes_a_label(
        case in prop::sample::select(&ALL),
        metric in prop::sample::select(&[CostMetric::L2, CostMetric::InnerProduct]),
        dim in prop_oneof![12 => 1usize..40, 3 => 40usize..200, 1 => 1023usize..1026],
        k in 1usize..150,
        n in 1usize..14,
        seed in 0u64..1 << 32,
    ) {
        let values = data(case, seed, k, n, dim);
        let (centroids, rows) = values.split_at(k * dim);
        check(metric, centroids, rows, dim);
    }
}

#[test]
fn no_hard_case_changes_a_label_of_rows_with_few_columns() {
    for (case, dim) in ALL.into_iter().flat_map(|one| (1..=16).map(move |dim| (one, dim))) {
        let k = 5 * dim;
        let n = 35;
        let values = data(case, dim as u64, k, n, dim);
        check(CostMetric::L2, &values[..k * dim], &values[k * dim..], dim);
    }
}

#[test]
fn rows_too_wide_for_the_proof_are_labelled_without_it() {
    let dim = (1 << 20) + 1;
    let values = data(NearTies, 3, 3, 1, dim);
    check(CostMetric::L2, &values[..3 * dim], &values[3 * dim..], dim);
}
