//! Splitting tables into folders, and loading them back.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{SplitTable, load, split};
use crate::array::Array;
use crate::cuda::array::Input;
use crate::dtype::Element;
use crate::error::ErrorKind;
use crate::fuzz::assert_fails;
use crate::partitioned::tests::{NETWORK, book_of, exchange, on_ranks};
use crate::partitioned::{Book, Partitioned};
use crate::table::{Form, Store, Tensor};

const CITES: &str = r#"["paper", "cites", "paper"]"#;
const SPARSE_IDS: [i64; 4] = [i64::MAX, -5, 1 << 40, 3];

fn tensor<T: Element>(values: &[T], shape: &[usize]) -> Tensor {
    Tensor::copy(&Array::from_slice("rows", values, shape)).unwrap()
}

fn whole<'a>(name: &'a str, rows: &'a Tensor, book: &'a Book) -> SplitTable<'a> {
    SplitTable { name, rows, ids: None, book, hotness: None, storage: None }
}

/// The stored bytes of these ids.
fn stored(store: &Store, ids: &[i64]) -> Vec<u8> {
    let mut bytes = vec![0; ids.len() * store.row_bytes()];
    store.read(&store.find_rows(ids).unwrap(), Form::Stored, &mut bytes).unwrap();
    bytes
}

/// Splits a table "x" with one byte in each row.
fn split_bytes(rows: &[u8], book: &Book, root: &Path) {
    split(&[whole("x", &tensor(rows, &[rows.len(), 1]), book)], 0, root).unwrap();
}

/// Writes what `tests/data/partitions-v2` holds.
fn split_as_the_fixture(root: &Path) {
    let x = tensor(&Vec::from_iter((0..12).map(|i| i as f32)), &[6, 2]);
    let owners = book_of(&[0, 1, 1, 0, 1, 0]);
    let hotness = Some(Array::from_slice("hotness", &[0i64, 1, 2, 3, 4, 5], &[6]));
    let cites = tensor(&[0i16, 1, 2, 3, 4], &[5]);
    let ranges = Book::new_ranges(&[0, 2, 5]).unwrap();
    let tables = [SplitTable { hotness, ..whole("x", &x, &owners) }, whole(CITES, &cites, &ranges)];
    split(&tables, 1, root).unwrap();
}

/// Writes what `tests/data/partitions-v3` holds.
fn split_sparse_ids(root: &Path) {
    let ids = Array::from_slice("ids", &SPARSE_IDS, &[4]);
    let rows = tensor(&[10u8, 11, 12, 13], &[4]);
    let hashed = Book::new_hashed(2).unwrap();
    let owners = Input::Host(Array::from_slice("book", &[1i8, 0, 1, 0], &[4]));
    let listed = Book::new_sparse(Input::Host(ids.clone()), &owners).unwrap();
    let with_ids = |name, book| SplitTable { ids: Some(ids.clone()), ..whole(name, &rows, book) };
    split(&[with_ids("hashed", &hashed), with_ids("listed", &listed)], 0, root).unwrap();
}

fn fixture(version: usize) -> PathBuf {
    format!("tests/data/partitions-v{version}").into()
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into()));
    names.sort();
    names
}

/// Replaces some fields of a manifest.
fn change_manifest(folder: &Path, fields: &Value) {
    let path = folder.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fs::write(path, manifest.to_string()).unwrap();
}

fn assert_writes_fixture(version: usize, write: fn(&Path)) {
    let root = tempfile::tempdir().unwrap();
    write(root.path());
    assert_eq!(names_in(root.path()), names_in(&fixture(version)));
    for partition in names_in(root.path()) {
        let written = root.path().join(&partition);
        let kept = fixture(version).join(&partition);
        assert_eq!(names_in(&written), names_in(&kept));
        for name in names_in(&written) {
            assert!(fs::read(written.join(&name)).unwrap() == fs::read(kept.join(&name)).unwrap());
        }
    }
}

#[test]
fn version_3_is_written_only_for_the_books_that_need_it() {
    assert_writes_fixture(2, split_as_the_fixture);
    assert_writes_fixture(3, split_sparse_ids);
}

#[test]
fn version_3_loads() {
    for partition in 0..2 {
        let tables = load(&fixture(3), partition).unwrap().tables;
        assert_eq!(tables[1].book.owners(&SPARSE_IDS).unwrap(), [1, 0, 1, 0]);
        for table in &tables {
            let owners = table.book.owners(&SPARSE_IDS).unwrap();
            for row in (0..4).filter(|&row| owners[row] == partition as i64) {
                assert_eq!(stored(&table.store, &[SPARSE_IDS[row]]), [10 + row as u8]);
            }
        }
    }
}

#[test]
fn every_version_loads() {
    for version in [1, 2] {
        let tables = load(&fixture(version), 1).unwrap().tables;
        assert_eq!([&tables[0].name, &tables[1].name], ["x", CITES]);
        assert_eq!(stored(&tables[0].store, &[1]), bytemuck::bytes_of(&[2f32, 3.0]));
        assert_eq!(stored(&tables[1].store, &[4, 2]), bytemuck::bytes_of(&[4i16, 2]));
        assert_eq!(tables[0].book.owners(&[0, 1]).unwrap(), [0, 1]);
    }
}

#[test]
fn a_partition_has_its_own_rows_by_id_and_then_the_hottest_of_the_others() {
    let ids = Vec::from_iter(0..60i64);
    let rows = tensor(&ids, &[60]);
    let book = book_of(&Vec::from_iter(ids.iter().map(|id| id % 3)));
    // Negative scores, and many ties.
    let scores = Vec::from_iter((0..180).map(|i| (i * 37 % 23 - 9) as i8));
    for shape in [&[60][..], &[3, 60]] {
        let scores = &scores[..shape.iter().product()];
        for cache_rows in [0, 7, 1_000_000_000] {
            let root = tempfile::tempdir().unwrap();
            let hotness = Some(Array::from_slice("hotness", scores, shape));
            let tables =
                [SplitTable { hotness, ..whole("x", &rows, &book) }, whole("y", &rows, &book)];
            split(&tables, cache_rows, root.path()).unwrap();
            for (partition, scores) in scores.chunks(60).cycle().take(3).enumerate() {
                let (owned, mut others): (Vec<i64>, Vec<i64>) =
                    ids.iter().partition(|&&id| id % 3 == partition as i64);
                others.sort_by_key(|&id| -scores[id as usize]);
                others.truncate(cache_rows);
                let tables = load(root.path(), partition).unwrap().tables;
                for (table, held) in tables.iter().zip([[&owned[..], &others].concat(), owned]) {
                    let all_rows = Vec::from_iter(0..table.store.len() as i64);
                    assert_eq!(table.store.find_rows(&held).unwrap(), all_rows);
                    assert_eq!(stored(&table.store, &held), bytemuck::cast_slice::<_, u8>(&held));
                }
            }
        }
    }
}

#[test]
fn a_failed_split_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let rows = tensor(&[5u8, 6], &[2]);
    let book = book_of(&[0, 1]);
    let refused = |tables: &[SplitTable], cache_rows, cause| {
        for path in [&root.path().join("new"), root.path()] {
            assert_fails(split(tables, cache_rows, path), ErrorKind::InvalidArgument, &[cause]);
            assert!(names_in(root.path()).is_empty());
        }
    };
    let with_hotness = |scores: &'static [f32]| SplitTable {
        hotness: Some(Array::from_slice("hotness", scores, &[scores.len()])),
        ..whole("x", &rows, &book)
    };
    let with_ids = |ids: &'static [i64]| SplitTable {
        ids: Some(Array::from_slice("ids", ids, &[ids.len()])),
        ..whole("x", &rows, &book)
    };
    refused(&[], 0, "no tables");
    refused(&[whole("x", &rows, &book_of(&[0]))], 0, "covers 1 ids, but there are 2 rows");
    refused(&[whole("x", &rows, &book)], 5, "no table has a hotness");
    refused(&[with_hotness(&[1.0; 5])], 0, "hotness has shape [5]");
    refused(&[with_hotness(&[1.0, f32::NAN])], 0, "table 'x': the hotness of id 1 is NaN");
    refused(&[with_ids(&[1, 7])], 0, "row 1 has id 7, but");
    refused(&[with_ids(&[1, 1])], 0, "rows 0 and 1 both have id 1");
}

#[test]
fn nothing_is_overwritten() {
    let root = tempfile::tempdir().unwrap();
    let notes = root.path().join("notes");
    fs::write(&notes, "mine").unwrap();
    for path in [root.path(), &notes] {
        let outcome = split(&[whole("x", &tensor(&[5u8], &[1]), &book_of(&[0]))], 0, path);
        assert_fails(outcome, ErrorKind::Io, &["it exists"]);
    }
    assert_eq!(names_in(root.path()), [Path::new("notes")]);
    assert_eq!(fs::read(notes).unwrap(), b"mine");
}

#[test]
fn a_link_is_followed_and_kept() {
    for target_exists in [false, true] {
        let root = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("target", root.path().join("link")).unwrap();
        if target_exists {
            fs::create_dir(root.path().join("target")).unwrap();
        }
        split_as_the_fixture(&root.path().join("link/"));
        assert!(root.path().join("link").is_symlink());
        assert!(root.path().join("target/part-1").is_dir());
    }
}

#[test]
fn a_partition_may_be_empty() {
    let root = tempfile::tempdir().unwrap();
    split_bytes(&[0, 1, 2, 3], &Book::new_ranges(&[0, 0, 4]).unwrap(), root.path());
    on_ranks(2, |comm| {
        let parts = Partitioned::open_or_decline(comm, Ok((root.path(), NETWORK))).unwrap();
        assert_eq!(exchange(&parts, &[3, 0]).unwrap(), [3, 0]);
    });
}

#[test]
fn folders_of_different_splits_do_not_connect_but_those_of_equal_ones_do() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    let book = book_of(&[0, 0, 1, 1]);
    split_bytes(&[0, 1, 2, 3], &book, &at("first"));
    split_bytes(&[0, 1, 2, 3], &book, &at("again"));
    // Rank 1's own files are those of the first split.
    split_bytes(&[9, 1, 2, 3], &book, &at("other rows"));
    split_bytes(&[0, 1, 2, 3], &book_of(&[0, 1, 1, 1]), &at("other book"));
    let changed = at("other v1").join("part-1");
    fs::create_dir_all(&changed).unwrap();
    for name in names_in(&fixture(1).join("part-1")) {
        fs::copy(fixture(1).join("part-1").join(&name), changed.join(&name)).unwrap();
    }
    let tables = json!([{"name": "x"}, {"name": CITES, "bounds": [0, 3, 5]}]);
    change_manifest(&changed, &json!({ "tables": tables }));

    let pairs = [
        [at("first"), at("other rows")],
        [at("first"), at("other book")],
        [fixture(1), fixture(2)],
        [fixture(1), at("other v1")],
    ];
    on_ranks(2, |comm| {
        let open = |pair: &[PathBuf; 2]| {
            Partitioned::open_or_decline(comm, Ok((&pair[comm.rank()], NETWORK)))
        };
        for pair in &pairs {
            assert_fails(
                open(pair),
                ErrorKind::InvalidArgument,
                &["ranks 0 and 1", "different splits"],
            );
        }
        let parts = open(&[at("first"), at("again")]).unwrap();
        assert_eq!(exchange(&parts, &[3, 0]).unwrap(), [3, 0]);
    });
}

#[test]
fn a_damaged_or_newer_folder_is_refused() {
    let changes = [
        (json!({"rowfeed.partition": 4, "tables": null}), "version 4"),
        (json!({"tables": [{"name": "x", "buckets": []}]}), "no buckets"),
        (json!({"split": null}), "names no split"),
        (json!({"partition": 1}), "is of partition 1, not of 0"),
        (json!({"tables": 5}), "damaged"),
        (json!({"tables": [{"name": "x", "bounds": [3, 1]}]}), "must not decrease"),
    ];
    for (fields, cause) in changes {
        let root = tempfile::tempdir().unwrap();
        split_as_the_fixture(root.path());
        change_manifest(&root.path().join("part-0"), &fields);
        assert_fails(load(root.path(), 0), ErrorKind::BadFormat, &[cause]);
    }
}
