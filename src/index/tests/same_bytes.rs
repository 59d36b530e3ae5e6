//! What may not change an index file: blocks, adds, ranks, and how the rows are stored.

use super::*;
use crate::comm::threads;
use crate::table::{Storage, Store, StoreOptions};

const SPEC: &str = "IVF10_HNSW4,PQ4x4";

#[test]
fn adds_and_blocks_may_be_cut_anywhere() {
    let rows = Matrix::uniform(700, 8, 0);
    let folder = tempdir().unwrap();
    let builder = IndexBuilder::new(SPEC, 8, folder.path(), options(5)).unwrap();
    builder.train(&rows.tensor()).unwrap();
    builder.add(rows.pick(0..403).tensor(), None).unwrap();
    builder.add(rows.pick(0..0).tensor(), None).unwrap();
    let rest = rows.pick(403..700);
    let callback = TestCallback::new(&rest);
    callback.add_to(&builder, 297, None).unwrap();
    assert!(callback.starts.take().into_iter().eq((0..297).step_by(5)));
    assert!(written(&builder, folder.path()).unwrap() == built(&rows, SPEC, &options(0)));
}

#[test]
fn ranks_write_the_file_of_one_process() {
    let rows = Matrix::uniform(300, 4, 1);
    for spec in ["Flat", "IVF2,SQ8", SPEC, "L2norm,SQfp16", "L2norm,OPQ1_2,IVF3,SQfp16"] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("index");
        threads::run(3, |comm| {
            let options = IndexBuilderOptions { comm, ..options(2) };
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
    assert_eq!(open(&messy).unwrap().info().spec, "IVF7_HNSW4,PQ2x4");
}

/// Checks that `rows` give the file and the recall of `plain`, which has the same values.
fn assert_indexed_like(rows: &Tensor, plain: &Matrix) {
    assert!(rows.in_place(0..rows.len()).is_none());
    let folder = tempdir().unwrap();
    let path = folder.path().join("index");
    let queries = Matrix::uniform(40, plain.dim, 9);
    for spec in ["Flat", "IVF5,SQ8", "OPQ1_2,IVF3,PQ2x2", "L2norm,IVF5,SQfp16"] {
        build::build(rows.clone(), None, spec, &path, None, &options(70)).unwrap();
        assert!(fs::read(&path).unwrap() == built(plain, spec, &options(0)), "{spec}");
        let index = Index::open(&path).unwrap();
        let recall =
            |rows| index.recall(rows, None, &queries.array("queries"), 3, DEFAULTS).unwrap();
        assert_eq!(recall(rows), recall(&plain.tensor()), "{spec}");
    }
}

#[test]
fn a_compressed_table_is_indexed_as_its_decoded_rows() {
    let mut plain = Matrix::uniform(260, 4, 3);
    let compressed = StoreOptions { storage: Some(Storage::Int8), ..StoreOptions::default() };
    let rows = Store::new(&plain.tensor(), &compressed).unwrap().tensor();
    rows.read_f32(&Vec::from_iter(0..260), &mut plain.values).unwrap();
    assert_indexed_like(&rows, &plain);
}

#[test]
fn a_column_major_big_endian_file_is_indexed_as_its_rows() {
    let plain = Matrix::uniform(260, 4, 4);
    let header = "{'descr': '>f4', 'fortran_order': True, 'shape': (260, 4), }";
    let mut file = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
    file.extend(format!("{header:117}\n").bytes());
    for column in 0..4 {
        file.extend(plain.values.chunks(4).flat_map(|row| row[column].to_be_bytes()));
    }
    let folder = tempdir().unwrap();
    let path = folder.path().join("rows.npy");
    fs::write(&path, file).unwrap();
    assert_indexed_like(&Tensor::open(&path, None).unwrap(), &plain);
}
