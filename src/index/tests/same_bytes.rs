//! What may not change an index file: blocks, adds, ranks, and how the rows are stored.

use super::*;
use crate::comm::threads;

const SPEC: &str = "IVF10_HNSW4,PQ4x4";

#[test]
fn adds_and_blocks_may_be_cut_anywhere() {
    let rows = Matrix::uniform(700, 8, 0);
    let folder = tempdir().unwrap();
    let mut builder = IndexBuilder::new(SPEC, 8, folder.path(), options(5)).unwrap();
    builder.train(&rows.tensor()).unwrap();
    builder.add(rows.pick(0..403).tensor(), None).unwrap();
    builder.add(rows.pick(0..0).tensor(), None).unwrap();
    let rest = rows.pick(403..700);
    let callback = TestCallback::new(&rest);
    callback.add_to(&mut builder, 297, None).unwrap();
    assert!(callback.starts.take().into_iter().eq((0..297).step_by(5)));
    assert!(written(&mut builder, folder.path()).unwrap() == built(&rows, SPEC, &options(0)));
}

#[test]
fn ranks_write_the_file_of_one_process() {
    let rows = Matrix::uniform(300, 4, 1);
    for spec in ["Flat", "IVF2,SQ8", SPEC] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("index");
        threads::run(3, |comm| {
            let options = Options { comm, ..options(2) };
            build::build(rows.tensor(), None, spec, &path, None, &options).unwrap();
        });
        assert!(fs::read(&path).unwrap() == built(&rows, spec, &options(0)), "{spec}");
    }
}

#[test]
fn a_factory_string_may_have_spaces_and_any_letter_case() {
    let rows = Matrix::uniform(100, 4, 2);
    let messy = built(&rows, " Ivf 7_hnsw4 ,pq2X4NP\n", &options(0));
    assert!(messy == built(&rows, "IVF7_HNSW4,PQ2x4", &options(0)));
    assert_eq!(open(&messy).unwrap().info().spec.to_string(), "IVF7_HNSW4,PQ2x4");
}
