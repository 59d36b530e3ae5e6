//! Rows that are streamed to a file.

use super::{all_f32, tensor_f32};
use crate::array::Array;
use crate::dtype::DType;
use crate::error::ErrorKind;
use crate::formats::writer::TableWriter;
use crate::fuzz::{TempFolder, assert_fails, fixture};
use crate::table::{Storage, Store, StoreOptions, Tensor};

#[test]
fn the_old_file_stays_until_the_finish() {
    let folder = TempFolder::new();
    let files = [("t.npy", None), ("t.safetensors", None), ("small", Some(Storage::F16))];
    for (name, storage) in files {
        let path = folder.put(name, b"");
        let old = Store::new(&tensor_f32(&[8.0, 9.0]), &StoreOptions::default()).unwrap();
        old.save(&path).unwrap();
        let rows = || all_f32(&Tensor::open(&path, None).unwrap());
        let started = || {
            let mut writer = TableWriter::new(&path, DType::F32, &[2], storage).unwrap();
            writer.append(&tensor_f32(&[1.0, 2.0, 3.0, 4.0])).unwrap();
            writer
        };
        drop(started());
        let mut writer = started();
        let narrow = Tensor::copy(&Array::from_slice("rows", &[0f32], &[1, 1])).unwrap();
        assert_fails(writer.append(&narrow), ErrorKind::InvalidArgument, &["have shape [2]"]);
        writer.append(&tensor_f32(&[5.0, 6.0])).unwrap();
        assert_eq!(rows(), [8.0, 9.0]);
        writer.finish(None).unwrap();
        assert_eq!(rows(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    }
}

#[test]
fn the_file_gets_the_ids_of_a_store_of_as_many_rows() {
    let folder = TempFolder::new();
    let open = |path| Store::open(path, None, &StoreOptions::default()).unwrap();
    let source = folder.put("ids", &fixture("store_v3_strings.safetensors"));
    let path = source.with_file_name("t.safetensors");
    let mut writer = TableWriter::new(&path, DType::F32, &[2], None).unwrap();
    writer.append(&tensor_f32(&[0.0, 1.0])).unwrap();
    assert_fails(
        writer.finish(Some(&open(&source))),
        ErrorKind::InvalidArgument,
        &["3 ids, but 1 rows"],
    );
    writer.append(&tensor_f32(&[2.0, 3.0, 4.0, 5.0])).unwrap();
    writer.finish(Some(&open(&source))).unwrap();

    let saved = source.with_file_name("saved.safetensors");
    open(&path).save(&saved).unwrap();
    assert_eq!(std::fs::read(saved).unwrap(), fixture("store_v3_strings.safetensors"));
}
