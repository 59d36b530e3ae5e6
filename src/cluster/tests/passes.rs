//! Pass after pass, every way of shortlisting gives what the plain canonical loop gives.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::common::{nearest, noise, tensor};
use super::labels::{ALL, data};
use crate::cluster::cpu::{CpuEngine, SearchMethods};
use crate::cluster::dataset::Dataset;
use crate::cluster::engine::Engine;
use crate::cluster::rows::RankRows;
use crate::comm::Alone;
use crate::distance::{CostMetric, Precision};
use crate::simd::InstructionSet;

const METRICS: [CostMetric; 2] = [CostMetric::L2, CostMetric::InnerProduct];

fn table(values: &[f32], dim: usize) -> RankRows {
    Dataset::new(tensor(values, dim), None, &[], &Alone).unwrap().rows
}

fn expected(metric: CostMetric, values: &[f32], centroids: &[f32], dim: usize) -> Vec<(u32, u32)> {
    values.chunks(dim).map(|row| nearest(metric, row, centroids)).collect()
}

/// Each row's label and the bits of its distance.
fn run_pass(engine: &mut CpuEngine, centroids: &[f32]) -> Vec<(u32, u32)> {
    let mut distances = vec![0.0; engine.labels().unwrap().len()];
    engine.assign(centroids, Some(&mut distances)).unwrap();
    engine
        .labels()
        .unwrap()
        .iter()
        .zip(distances)
        .map(|(&label, found)| (label, found.to_bits()))
        .collect()
}

/// Runs the passes on each instruction set and with each coding.
fn check(metric: CostMetric, values: &[f32], dim: usize, bounds: usize, passes: &[Vec<f32>]) {
    let expected: Vec<_> = passes.iter().map(|pass| expected(metric, values, pass, dim)).collect();
    let mut rows = table(values, dim);
    for set in InstructionSet::available() {
        rows.set = set;
        for bytes in [false, true].into_iter().filter(|&bytes| !bytes || Precision::Int8.suits(set))
        {
            let mut engine = CpuEngine::new(&rows, metric, 0, usize::MAX).unwrap();
            for (number, (centroids, expected)) in passes.iter().zip(&expected).enumerate() {
                engine.strategy.methods = Some(SearchMethods { bytes, bounds });
                let found = run_pass(&mut engine, centroids);
                assert_eq!(&found, expected, "pass {number}, {set:?}, bytes: {bytes}");
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 400,
        ..Default::default()
    })]

    #[test]
    fn no_shortlist_or_bound_changes_a_label(
        case in prop::sample::select(&ALL),
        metric in prop::sample::select(&METRICS),
        (dim, k) in prop_oneof![
            8 => (1usize..40, 1usize..150),
            4 => (1usize..40, 1usize..65),
            3 => (40usize..200, 1usize..70),
            1 => (1023usize..1026, 1usize..40),
            1 => (1usize..9, 1000usize..1100),
        ],
        n in 1usize..22,
        bounds in prop::sample::select(&[0usize, 1, 3, 17, 64]),
        // In each pass some centroids go a share of the way to a row or to another centroid.
        moves in prop::collection::vec(
            prop::collection::vec(
                (0usize..1100, 0usize..1100, prop::sample::select(&[1e-6f32, 0.01, 0.3, 1.0])),
                0..30,
            ),
            5,
        ),
        seed in 0u64..1 << 32,
    ) {
        let values = data(case, seed, k, n, dim);
        let mut centroids = values[..k * dim].to_vec();
        let passes = moves.into_iter().map(|moves| {
            for (label, goal, share) in moves {
                let goal = &values[if goal % 2 == 0 { k + goal % n } else { goal % k } * dim..];
                for (value, &goal) in centroids[label % k * dim..][..dim].iter_mut().zip(goal) {
                    let low = value.min(goal);
                    let high = value.max(goal);
                    *value = (*value * (1.0 - share) + goal * share).clamp(low, high);
                }
            }
            centroids.clone()
        });
        check(metric, &values[k * dim..], dim, bounds, &passes.collect::<Vec<_>>());
    }

    /// The triangle inequality is then an equality, and only the margins keep the bound true.
    #[test]
    fn a_centroid_that_leaves_and_comes_straight_back_wins_its_tie_again(
        metric in prop::sample::select(&METRICS),
        dim in 1usize..20,
        row_scale in prop::sample::select(&[1.0f32, 1e-20, 1e-22, 1e-24]),
        scale in prop::sample::select(&[1.0f32, 1e-20, 1e-22, 1e-24]),
        step in prop::sample::select(&[1e-6f32, 1e-3, 0.7]),
        seed in 0u64..1 << 32,
    ) {
        let along = |by: f32| noise(seed, dim).into_iter().map(move |value| value * by);
        let (row, home, away) = match metric {
            CostMetric::L2 => (0.0, scale, scale * (1.0 + step)),
            CostMetric::InnerProduct => (row_scale, scale, scale * (1.0 - step)),
        };
        let pass = |first| along(first).chain(along(home)).chain(along(-1e3)).collect();
        let row: Vec<_> = along(row).collect();
        check(metric, &row, dim, 64, &[home, home, away, home].map(pass));
    }
}

/// `k` creeping_blobs of radius `spread`, and centroids that creep towards their first rows.
fn creeping_blobs(
    n: usize,
    k: usize,
    dim: usize,
    spread: f32,
) -> (Vec<f32>, impl Fn(usize) -> Vec<f32>) {
    let centres = noise(1, k * dim);
    let offsets = noise(2, n * dim).into_iter().zip(centres.iter().cycle());
    let values: Vec<_> = offsets.map(|(offset, centre)| centre + spread * offset).collect();
    let firsts = values.clone();
    let pass = move |pass: usize| {
        let share = pass as f32 / 8.0;
        centres.iter().zip(&firsts).map(|(centre, row)| centre + share * (row - centre)).collect()
    };
    (values, pass)
}

#[test]
fn rows_with_few_columns_keep_their_labels_over_whole_batches_of_bounds() {
    for (case, dim) in ALL.into_iter().zip([2, 4, 5, 8, 12, 16].into_iter().cycle()) {
        let k = 250;
        let n = 300;
        let values = data(case, dim as u64, k, n, dim);
        let (first, rows) = values.split_at(k * dim);
        let pass = |share: f32| {
            let step =
                |(&c, &x): (&f32, &f32)| (c * (1.0 - share) + x * share).clamp(c.min(x), c.max(x));
            first.iter().zip(rows).map(step).collect()
        };
        check(CostMetric::L2, rows, dim, 64, &[0.0, 0.0, 0.001, 0.02, 0.05, 0.5, 0.51].map(pass));
    }
}

/// Enough rows for a history of 1 to 8 epochs, and enough passes to fill it and start it again.
#[test]
fn bounds_of_any_age_hold_while_centroids_wander_and_come_back() {
    let shapes = [
        (100, 17, 200),
        (40, 18, 90),
        (70, 3, 50),
        (9, 130, 30),
        (64, 20, 30),
        (120, 4, 300),
        (100, 12, 300),
    ];
    let cases = ALL.into_iter().zip(shapes.into_iter().cycle()).zip(0..);
    for ((case, (k, dim, n)), seed) in cases {
        let values = data(case, seed, k, n, dim);
        let (first, rows) = values.split_at(k * dim);
        let pass = |number: u64| {
            // Some go steadily towards a row. All make detours, so that drifts rise and fall.
            let shares = noise(seed + number / 3 + number % 2, k);
            let goals = rows.iter().cycle();
            let step = |(at, (&c, &x)): (usize, (&f32, &f32))| {
                let label = at / dim;
                let progress = number as f32 / 16.0 * (label % 3) as f32 / 2.0;
                let share = (progress + 0.3 * shares[label].powi(8)).min(1.0);
                (c * (1.0 - share) + x * share).clamp(c.min(x), c.max(x))
            };
            first.iter().zip(goals).enumerate().map(step).collect()
        };
        let passes = Vec::from_iter((0..18).map(pass));
        check(METRICS[seed as usize % 2], rows, dim, 64, &passes);
    }
}

#[test]
fn bounds_shrink_to_the_spare_bytes_and_change_no_sum() {
    let n = 2100;
    let k = 1000;
    let dim = 12;
    let (values, pass) = creeping_blobs(n, k, dim, 0.5);
    let rows = table(&values, dim);
    let last = expected(CostMetric::L2, &values, &pass(3), dim);
    let mut afresh = CpuEngine::new(&rows, CostMetric::L2, k, 0).unwrap();
    let sums = afresh.assign(&pass(3), None).unwrap();
    for (spare, held) in [(usize::MAX, 256 * n), (200 * n, 128 * n), (70 * n, 64 * n), (64 * n, 0)]
    {
        let mut engine = CpuEngine::new(&rows, CostMetric::L2, k, spare).unwrap();
        run_pass(&mut engine, &pass(0));
        assert_eq!(engine.strategy.bounds_bytes(), 0, "one pass needs no bounds");
        run_pass(&mut engine, &pass(1));
        run_pass(&mut engine, &pass(2));
        assert_eq!(run_pass(&mut engine, &pass(3)), last);
        assert_eq!(engine.strategy.bounds_bytes(), held);
        let found = engine.assign(&pass(3), None).unwrap();
        assert_eq!((&found.centroids, &found.objective), (&sums.centroids, &sums.objective));
    }
}

#[test]
fn bytes_are_given_up_in_mid_pass_where_they_cannot_tell_centroids_apart() {
    let n = 4000;
    let k = 512;
    let dim = 64;
    let (loose, pass) = creeping_blobs(n, k, dim, 0.1);
    // Two tight clumps, far apart.
    let clump = |values: &[f32]| -> Vec<f32> {
        let side = |i: usize| if (i / dim).is_multiple_of(2) { 1e3 } else { -1e3 };
        values.iter().enumerate().map(|(i, value)| value + side(i)).collect()
    };
    let clumped = [0, 1, 2].map(|number| clump(&pass(number)));
    for (values, passes, pays) in
        [(clump(&loose), clumped, false), (loose, [0, 1, 2].map(pass), true)]
    {
        let rows = table(&values, dim);
        let mut engine = CpuEngine::new(&rows, CostMetric::L2, 0, usize::MAX).unwrap();
        let bytes = Precision::Int8.suits(rows.set);
        for (number, centroids) in passes.into_iter().enumerate() {
            // Once without bounds and once with them, which the last pass then relies on.
            if number < 2 {
                engine.strategy.methods = Some(SearchMethods { bytes, bounds: 64 });
            }
            let found = run_pass(&mut engine, &centroids);
            assert_eq!(engine.strategy.methods.unwrap().bytes, bytes && pays);
            for (row, &found) in values.chunks(dim).zip(&found).step_by(17) {
                assert_eq!(found, nearest(CostMetric::L2, row, &centroids));
            }
        }
    }
}

#[test]
fn the_largest_sums_of_bytes_do_not_overflow() {
    for (metric, dim) in
        [(CostMetric::L2, 1 << 16), (CostMetric::InnerProduct, 1 << 16), (CostMetric::L2, 8)]
    {
        let signs = [1.0, -1.0, 0.5, 0.0, 1.0, -1.0];
        let values: Vec<f32> = signs.iter().flat_map(|&sign| vec![sign; dim]).collect();
        check(metric, &values, dim, 64, &[values[dim..].to_vec(), values[..5 * dim].to_vec()]);
    }
}

/// A row that is parallel to a centroid makes Cauchy and Schwarz an equality, at the limit of a
/// sum.
#[test]
fn sums_of_16_bits_do_not_overflow_wherever_the_length_of_a_row_lies() {
    // Columns in use: all, those of either sum, two that share an instruction, one segment's.
    let patterns: [fn(usize) -> bool; 6] = [
        |_| true,
        |j| j % 4 < 2,
        |j| j % 4 >= 2,
        |j| j < 2,
        |j| j % 32 < 2,
        |j| (128..256).contains(&j),
    ];
    for (in_use, dim) in patterns.into_iter().flat_map(|one| [(one, 128), (one, 300)]) {
        for scale in [1.0, 1e-21, 3e-23] {
            // All round up, or all round down, for one of these.
            let row = |tilt: f32, sign: f32| {
                let value = move |j: usize| sign * scale * (1.0 + tilt * f32::from(j < 2));
                (0..dim).map(move |j| if in_use(j) { value(j) } else { 0.0 })
            };
            let tilts = (0..12).map(|i| i as f32 * 0.23);
            let both = tilts.flat_map(|tilt| row(tilt, 1.0).chain(row(tilt, -1.0)));
            let values = Vec::from_iter(both.chain(row(0.0, 0.0)));
            for metric in METRICS {
                check(metric, &values, dim, 64, std::slice::from_ref(&values));
            }
        }
    }
}

#[test]
fn methods_that_cannot_pay_are_skipped() {
    let set = InstructionSet::chosen().unwrap();
    let plain = SearchMethods { bytes: false, bounds: 0 };
    let all = SearchMethods { bytes: Precision::Int8.suits(set), bounds: 64 };
    assert_eq!(SearchMethods::choose(set, 100_000, 1024, 128), all);
    assert_eq!(SearchMethods::choose(set, 100_000, 1024, 2), SearchMethods { bytes: false, ..all });
    assert_eq!(SearchMethods::choose(set, 100_000, 32, 768), if all.bytes { all } else { plain });
    assert_eq!(SearchMethods::choose(set, 100_000, 32, 20), plain);
    assert_eq!(SearchMethods::choose(set, 100_000, 8, 128), plain);
    assert_eq!(SearchMethods::choose(set, 1, 1024, 128), plain);
    assert_eq!(SearchMethods::choose(set, 100_000, 1024, (1 << 16) + 1), plain);
}
