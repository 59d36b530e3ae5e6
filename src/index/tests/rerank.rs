//! Reranking, against a `Flat` index of the same rows.

use super::*;
use crate::table::{Storage, Store, StoreOptions, Table};

fn reranked_by(table: &Table, candidates: Option<i64>) -> SearchOptions<'_> {
    SearchOptions { nprobe: Some(4), rerank: Some(table), candidates, ..DEFAULTS }
}

#[test]
fn with_every_row_as_a_candidate_it_is_an_exact_search() {
    // The candidates' rows take more than one read.
    let rows = Matrix::uniform(300, 100, 0).map(|row, value| value * (row % 7) as f32);
    let queries = Matrix::uniform(40, 100, 1);
    let table = rows.tensor();
    for metric in [Metric::L2, Metric::InnerProduct, Metric::Cosine] {
        let options = IndexBuilderOptions { metric, ..options(0) };
        let index = open(&built(&rows, "IVF4,PQ2x2", &options)).unwrap();
        let flat = open(&built(&rows, "Flat", &options)).unwrap();
        for k in [5, 310] {
            let found = search(&index, &queries, k, reranked_by(&table, Some(400))).unwrap();
            assert_eq!(found, search(&flat, &queries, k, DEFAULTS).unwrap(), "{metric:?}");
        }
    }
}

#[test]
fn only_the_candidates_are_reranked() {
    let rows = Matrix::uniform(600, 8, 0);
    let query = Matrix::uniform(1, 8, 1);
    let table = rows.tensor();
    let index = open(&built(&rows, "IVF4,PQ1x1", &options(0))).unwrap();
    let flat = open(&built(&rows, "Flat", &options(0))).unwrap();
    let (_, exact_order) = search(&flat, &query, 600, DEFAULTS).unwrap();
    for (k, given, count) in [(5, Some(5), 5), (5, Some(20), 20), (20, None, 100), (50, None, 200)]
    {
        let all_lists = SearchOptions { nprobe: Some(4), ..DEFAULTS };
        let (_, candidates) = search(&index, &query, count, all_lists).unwrap();
        let expected = exact_order.iter().filter(|id| candidates.contains(id)).take(k);
        let (_, ids) = search(&index, &query, k, reranked_by(&table, given)).unwrap();
        assert!(ids.iter().eq(expected), "{count} candidates");
    }
}

#[test]
fn a_store_gives_its_decoded_rows_by_id_and_an_id_comes_once() {
    let mut rows = Matrix::uniform(30, 8, 0);
    let ids = Vec::from_iter((0..30).map(|row| 1000 - 70 * row));
    let ids = || Array::from_slice("ids", &ids, &[30]);
    let compressed =
        StoreOptions { ids: Some(ids()), storage: Some(Storage::Int8), ..StoreOptions::default() };
    let store = Store::new(&rows.tensor(), &compressed).unwrap();
    store.read_f32(&Vec::from_iter(0..30), &mut rows.values).unwrap();
    let folder = tempdir().unwrap();
    let path = folder.path().join("index");
    build::build(rows.tensor(), Some(&ids()), "Flat", &path, None, &options(0)).unwrap();
    let queries = Matrix::uniform(3, 8, 1);
    let expected = search(&Index::open(&path).unwrap(), &queries, 40, DEFAULTS).unwrap();

    build::add_to_index(&path, rows.tensor(), Some(&ids()), None, &options(0)).unwrap();
    let twice = Index::open(&path).unwrap();
    assert_eq!(search(&twice, &queries, 40, reranked_by(&store, None)).unwrap(), expected);
    assert_refused(
        search(&twice, &queries, 1, reranked_by(&rows.tensor(), None)),
        "the id -1030, but that is none of the 30 rows of rerank",
    );
}

#[test]
fn bad_arguments_are_named() {
    let rows = Matrix::uniform(9, 3, 0);
    let index = open(&built(&rows, "Flat", &options(0))).unwrap();
    let refused = |table: &Matrix, candidates, reason| {
        assert_refused(search(&index, &rows, 4, reranked_by(&table.tensor(), candidates)), reason);
    };
    refused(&Matrix::uniform(9, 2, 0), None, "rerank has shape [9, 2], but this index needs");
    refused(&rows, Some(3), "candidates is 3, but must be at least k, which is 4");
    refused(&rows, Some(-1), "candidates is -1, but must be from 1 to 1048576");
    let with_nan = rows.map(|row, value| if row == 6 { f32::NAN } else { value });
    refused(&with_nan, None, "the row of id 6 has a value that is not finite");
    let alone = SearchOptions { candidates: Some(9), ..DEFAULTS };
    assert_refused(search(&index, &rows, 4, alone), "pass rerank too");
}
