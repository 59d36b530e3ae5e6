//! Searches: the shortlist against the plain scan, recall, and bad arguments.

use super::*;
use crate::index::model::Model;

/// A `Flat` index of any values, even those that a build refuses.
fn flat_index(rows: &Matrix, metric: CostMetric) -> Index {
    let mut file = Vec::new();
    let model = Model::flat(metric, rows.dim);
    faiss::write_head(&mut file, &model, &[rows.len()], None).unwrap();
    file.extend_from_slice(bytemuck::cast_slice(&rows.values));
    open(&file).unwrap()
}

#[test]
fn the_shortlist_of_a_batch_drops_no_row_that_a_lone_query_finds() {
    // Ties, near ties, far clusters, rows of any scale, and squares that underflow.
    let kinds: [fn(usize, f32) -> f32; 5] = [
        |_, value| value.round(),
        |_, value| 1.0 + value * 2e-6,
        |row, value| value + (mix(row as u64) % 2 * 3000) as f32,
        |row, value| value * 10f32.powi((mix(row as u64) % 41) as i32 - 25),
        |_, value| value * 1e-22,
    ];
    for (kind, change) in kinds.into_iter().enumerate() {
        for (dim, count) in [(3, 531), (37, 70)] {
            let mut rows = Matrix::uniform(2003, dim, 0).map(change);
            for (row, value) in
                [(5, f32::NAN), (900, 1e19), (1500, -3e38), (1700, f32::INFINITY), (2002, 2e19)]
            {
                rows.values[row * dim + 1] = value;
            }
            let queries = Matrix::uniform(count, dim, 1).map(change);
            for metric in [CostMetric::L2, CostMetric::InnerProduct] {
                let index = flat_index(&rows, metric);
                let (distances, ids) = search(&index, &queries, 7, DEFAULTS).unwrap();
                for (query, (distances, ids)) in distances.chunks(7).zip(ids.chunks(7)).enumerate()
                {
                    let alone =
                        search(&index, &queries.pick(query..query + 1), 7, DEFAULTS).unwrap();
                    let bits = bytemuck::cast_slice::<f32, u32>;
                    assert_eq!(bits(distances), bits(&alone.0), "kind {kind}, {metric:?}");
                    assert_eq!(ids, alone.1, "kind {kind}, {metric:?}");
                }
            }
        }
    }
}

#[test]
fn rows_that_are_not_numbers_are_never_found() {
    let rows =
        Matrix { values: vec![f32::NAN, 0.0, 1.0, 1.0, f32::INFINITY, 0.0, 0.0, 2.0], dim: 2 };
    let origin = Matrix { values: vec![0.0; 2], dim: 2 };
    let found = search(&flat_index(&rows, CostMetric::L2), &origin, 3, DEFAULTS).unwrap();
    assert_eq!(found, (vec![2.0, 4.0, f32::MAX], vec![1, 3, -1]));
}

#[test]
fn recall_is_the_share_of_the_exact_neighbours_that_a_search_finds() {
    let rows = Matrix::uniform(600, 6, 0);
    let queries = Matrix::uniform(40, 6, 1);
    let index = open(&built(&rows, "IVF12,Flat", &options(0))).unwrap();
    let one_list = SearchOptions { nprobe: Some(1), ..DEFAULTS };
    let (_, exact) = search(&flat_index(&rows, CostMetric::L2), &queries, 5, DEFAULTS).unwrap();
    let (_, found) = search(&index, &queries, 5, one_list).unwrap();
    let hits = (0..200).filter(|&at| exact[at / 5 * 5..][..5].contains(&found[at])).count();
    assert!((1..200).contains(&hits));
    let recall = index.recall(&rows.tensor(), None, &queries.array("queries"), 5, one_list);
    assert_eq!(recall.unwrap(), hits as f64 / 200.0);
}

#[test]
fn bad_arguments_are_named() {
    let rows = Matrix::uniform(4, 3, 0);
    let index = flat_index(&rows, CostMetric::L2);
    let narrow = Matrix::uniform(4, 2, 0);
    assert_refused(
        search(&index, &narrow, 1, DEFAULTS),
        "queries has shape [4, 2], but this index needs shape [n, 3]",
    );
    let with_nan = rows.map(|row, value| if row == 2 { f32::NAN } else { value });
    assert_refused(search(&index, &with_nan, 1, DEFAULTS), "queries[2, 0] is NaN");
    assert_refused(
        search(&index, &rows.map(|_, _| 1e30), 1, DEFAULTS),
        "could overflow a distance",
    );
    assert_refused(search(&index, &rows, 0, DEFAULTS), "k is 0, but must be from 1 to 1048576");
    for value in [-1, 1 << 21] {
        let nprobe = SearchOptions { nprobe: Some(value), ..DEFAULTS };
        assert_refused(search(&index, &rows, 1, nprobe), &format!("nprobe is {value}"));
        let ef_search = SearchOptions { ef_search: Some(value), ..DEFAULTS };
        assert_refused(search(&index, &rows, 1, ef_search), &format!("ef_search is {value}"));
    }
}
