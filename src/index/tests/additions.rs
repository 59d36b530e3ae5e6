//! `add_to_index`: its bytes, and what a failure or a second writer leaves.

use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::comm::threads;

/// A folder that holds only this index.
fn saved(file: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("index");
    fs::write(&path, file).unwrap();
    (folder, path)
}

#[test]
fn on_any_ranks_it_gives_the_file_of_a_builder_that_adds_twice() {
    let first = Matrix::uniform(300, 4, 0);
    let more = Matrix::uniform(70, 4, 1);
    for spec in ["Flat", "L2norm,SQfp16", "L2norm,IVF3,SQfp16", "IVF3_HNSW2,PQ2x2"] {
        let work = tempdir().unwrap();
        let builder = IndexBuilder::new(spec, 4, work.path(), options(0)).unwrap();
        builder.train(&first.tensor()).unwrap();
        builder.add(first.tensor(), None).unwrap();
        let before = written(&builder, work.path()).unwrap();
        builder.add(more.tensor(), None).unwrap();
        let expected = written(&builder, work.path()).unwrap();
        for ranks in [1, 3] {
            let (folder, path) = saved(&before);
            let counts = threads::run(ranks, |comm| {
                let options = IndexBuilderOptions { comm, ..options(9) };
                build::add_to_index(&path, more.tensor(), None, None, &options).unwrap()
            });
            assert_eq!(counts, vec![370; ranks]);
            assert!(fs::read(&path).unwrap() == expected, "{spec}");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}

#[test]
fn a_call_that_fails_leaves_the_file_and_nothing_else() {
    let rows = Matrix::uniform(40, 4, 0);
    let before = built(&rows, "IVF2,SQfp16", &options(0));
    let (folder, path) = saved(&before);
    let add =
        |rows: &Matrix, options| build::add_to_index(&path, rows.tensor(), None, None, &options);
    let heard = ProgressLog::default();
    assert_refused(add(&rows, listening(9, &heard, |stage| stage != "add")), "cancelled");
    assert_refused(add(&rows, listening(9, &heard, |stage| stage != "write")), "cancelled");
    assert_refused(add(&Matrix::uniform(4, 3, 0), options(0)), "3 columns, but the index has 4");
    assert_refused(add(&rows.map(|_, _| f32::NAN), options(0)), "rows[0, 0] is NaN");
    let absent = folder.path().join("absent/index");
    assert_refused(build::add_to_index(&absent, rows.tensor(), None, None, &options(0)), "absent");
    assert!(fs::read(&path).unwrap() == before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_second_writer_is_refused_from_the_start_of_the_first() {
    let rows = Matrix::uniform(40, 4, 0);
    let (_folder, path) = saved(&built(&rows, "Flat", &options(0)));
    let same_path = path.clone();
    let second_writer = move |_, _, _| {
        let row = Matrix::uniform(1, 4, 1).tensor();
        assert_refused(
            build::add_to_index(&same_path, row, None, None, &options(0)),
            "to write the same index",
        );
        true
    };
    let first = IndexBuilderOptions { progress: Box::new(second_writer), ..options(10) };
    assert_eq!(build::add_to_index(&path, rows.tensor(), None, None, &first).unwrap(), 80);
}

#[test]
fn with_a_work_folder_a_rerun_repeats_no_block_and_no_add() {
    let rows = Matrix::uniform(40, 4, 0);
    let (folder, path) = saved(&built(&rows, "IVF2,Flat", &options(0)));
    let work = folder.path().join("work");
    let add = |rows: &Matrix, options| {
        build::add_to_index(&path, rows.tensor(), None, Some(&work), &options)
    };
    let heard = ProgressLog::default();
    assert_refused(add(&rows, listening(20, &heard, |_| false)), "cancelled");
    for _ in 0..2 {
        assert_eq!(add(&rows, listening(20, &heard, |_| true)).unwrap(), 80);
    }
    let heard = heard.lock().unwrap();
    let added = heard.iter().filter(|(stage, _, _)| *stage == "add").map(|&(_, done, _)| done);
    assert_eq!(Vec::from_iter(added), [20, 40]);
    assert_refused(add(&Matrix::uniform(40, 4, 1), options(20)), "use another folder");
    assert_eq!(Index::open(&path).unwrap().info().count, 80);
}
