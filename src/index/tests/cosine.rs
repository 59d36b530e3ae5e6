//! Cosine indexes and SQfp16 codes, against plain loops in `f64`.

use half::f16;

use super::*;

fn cosine_options() -> IndexBuilderOptions {
    IndexBuilderOptions { metric: Metric::Cosine, ..options(0) }
}

/// Rows whose lengths differ by twenty powers of ten. Row 3 is zeros.
fn uneven_rows(count: usize, dim: usize) -> Matrix {
    let scale = |row: usize| if row == 3 { 0.0 } else { 10f32.powi(row as i32 % 21 - 15) };
    Matrix::uniform(count, dim, 0).map(|row, value| value * scale(row))
}

fn cosine(one: &[f32], other: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    let lengths = (dot(one, one) * dot(other, other)).sqrt();
    if lengths == 0.0 { 0.0 } else { dot(one, other) / lengths }
}

#[test]
fn every_row_gets_its_cosine_whatever_its_length() {
    let rows = uneven_rows(300, 19);
    let queries = Matrix::uniform(5, 19, 1).map(|row, value| value * (row * 100) as f32);
    for (spec, tolerance) in [
        ("Flat", 1e-6),
        ("SQfp16", 1e-3),
        ("IVF4,Flat", 1e-6),
        ("IVF4,SQfp16", 1e-3),
        ("OPQ1,IVF4,Flat", 1e-4),
        ("OPQ1,L2norm,IVF4,Flat", 1e-4),
    ] {
        let index = open(&built(&rows, spec, &cosine_options())).unwrap();
        assert_eq!(index.info().metric, Metric::Cosine);
        let all_lists = SearchOptions { nprobe: Some(4), ..DEFAULTS };
        let (scores, ids) = search(&index, &queries, 300, all_lists).unwrap();
        for (at, (&score, &id)) in scores.iter().zip(&ids).enumerate() {
            let expected = cosine(queries.row(at / 300), rows.row(id as usize));
            assert!((f64::from(score) - expected).abs() < tolerance, "{spec}: {score}, {expected}");
        }
        assert!(scores.chunks(300).all(|scores| scores.is_sorted_by(|a, b| a >= b)));
        let asked = queries.pick(1..5);
        let recall = index.recall(&rows.tensor(), None, &asked.array("queries"), 3, all_lists);
        assert_eq!(recall.unwrap(), 1.0, "{spec}");
    }
}

#[test]
fn cosine_is_l2norm_with_the_inner_product() {
    let rows = uneven_rows(100, 4);
    let expected = built(&rows, "IVF3,SQ8", &cosine_options());
    let inner_product = IndexBuilderOptions { metric: Metric::InnerProduct, ..options(7) };
    assert!(built(&rows, "L2norm,IVF3,SQ8", &inner_product) == expected);
    assert!(built(&rows, "L2norm,IVF3,SQ8", &cosine_options()) == expected);
    assert_eq!(open(&expected).unwrap().info().spec, "L2norm,IVF3,SQ8");
    let with_l2 = open(&built(&rows, "L2norm,IVF3,SQ8", &options(0))).unwrap();
    assert_eq!(with_l2.info().metric, Metric::L2);
}

#[test]
fn rows_of_zeros_do_not_raise_the_default_nprobe() {
    let two_directions = Matrix::uniform(1000, 24, 0).map(|row, value| match row % 4 {
        0 => value + 5.0,
        1 => value - 5.0,
        _ => 0.0,
    });
    let index = open(&built(&two_directions, "IVF2,Flat", &cosine_options())).unwrap();
    assert_eq!(index.info().nprobe, 1);
}

#[test]
fn sqfp16_is_flat_over_rounded_rows_for_a_batch_and_for_a_lone_query() {
    for dim in [3, 16, 37] {
        let rows = Matrix::uniform(900, dim, 0);
        let rounded = rows.map(|_, value| f16::from_f32(value).to_f32());
        let halves = open(&built(&rows, "SQfp16", &options(0))).unwrap();
        let floats = open(&built(&rounded, "Flat", &options(0))).unwrap();
        let lists = open(&built(&rows, "IVF2,SQfp16", &options(0))).unwrap();
        let queries = Matrix::uniform(40, dim, 1);
        let (_, ids_in_batch) = search(&lists, &queries, 3, DEFAULTS).unwrap();
        for count in [1, 5, 40] {
            let found = |index| search(index, &queries.pick(0..count), 3, DEFAULTS).unwrap();
            assert_eq!(found(&halves), found(&floats));
            assert_eq!(found(&lists).1, ids_in_batch[..3 * count]);
        }
    }
}

#[test]
fn a_value_that_float16_cannot_hold_is_refused_with_its_row() {
    let rows = Matrix::uniform(50, 4, 0).map(|row, value| if row == 33 { -7e4 } else { value });
    let folder = tempdir().unwrap();
    let path = folder.path().join("index");
    for spec in ["SQfp16", "IVF1,SQfp16"] {
        let outcome = build::build(rows.tensor(), None, spec, &path, None, &options(10));
        assert_refused(outcome, "the code of rows[33] needs a magnitude of");
    }
    assert!(!path.exists());
    built(&rows, "SQfp16", &cosine_options());
}
