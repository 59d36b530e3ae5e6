//! A save loses nothing: neither of the table, nor of the file that it replaces.

use super::{all_f32, tensor_f32};
use crate::array::Array;
use crate::error::ErrorKind;
use crate::fuzz::{TempFolder, assert_fails};
use crate::table::{Storage, Store, StoreOptions, Tensor};

const ROWS: [f32; 4] = [1.0, 2.0, 3.0, 4.0];

fn store_with(options: &StoreOptions) -> Store {
    Store::new(&tensor_f32(&ROWS), options).unwrap()
}

fn reversed() -> Option<Array<'static>> {
    Some(Array::from_slice("ids", &[1i64, 0], &[2]))
}

#[test]
fn a_name_whose_format_would_lose_something_is_refused() {
    let folder = TempFolder::new();
    let refused = |name: &str, store: Store, kind, cause| {
        let outcome = store.save(folder.path().join(name));
        assert_fails(outcome, kind, &["cannot save to", name, cause, ".safetensors"]);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    };
    let plain = StoreOptions::default;
    let cases = [
        ("t.npy", StoreOptions { ids: reversed(), ..plain() }, "cannot hold the ids"),
        ("t.npy", StoreOptions { id2index: reversed(), ..plain() }, "cannot hold the ids"),
        ("t.npy", StoreOptions { storage: Some(Storage::Int8), ..plain() }, "are compressed"),
        ("t.npz", plain(), ".npz files are only read"),
        ("t.fvecs", plain(), ".fvecs files are only read"),
    ];
    for (name, options, cause) in cases {
        refused(name, store_with(&options), ErrorKind::InvalidArgument, cause);
    }
    let rows = Tensor::copy(&Array::from_slice("rows", &[half::bf16::ONE], &[1])).unwrap();
    refused(
        "t.npy",
        Store::new(&rows, &plain()).unwrap(),
        ErrorKind::BadDtype,
        "cannot name bfloat16",
    );
}

#[test]
fn a_saved_store_replaces_itself_only_with_its_ids() {
    let folder = TempFolder::new();
    let path = folder.path().join("store");
    let open = |name| Store::open(&path, name, &StoreOptions::default()).unwrap();
    store_with(&StoreOptions { ids: reversed(), ..Default::default() }).save(&path).unwrap();
    assert_fails(open(Some("ids")).save(&path), ErrorKind::InvalidArgument, &["it holds 2 arrays"]);

    open(None).save(&path).unwrap();
    assert_eq!(open(None).find_rows(&[0, 1]).unwrap(), [1, 0]);
    assert_eq!(all_f32(&open(None)), ROWS);

    store_with(&StoreOptions::default()).save(&path).unwrap();
    assert_eq!(open(None).find_rows(&[0, 1]).unwrap(), [0, 1]);
}
