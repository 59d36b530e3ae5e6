//! Table files of every format, saved stores, and the manifests of partitions.

use std::fs;

use super::{TempFolder, fixture, read_rows, run};
use crate::partitioned::folders;
use crate::table::{Store, StoreOptions};

const SEEDS: [&str; 10] = [
    "tables/plain.npy",
    "tables/fortran.npy",
    "tables/stored.npz",
    "tables/deflated.npz",
    "tables/rows.fvecs",
    "tables/rows.u8bin",
    "store_v1_dense.safetensors",
    "store_v1_sparse.safetensors",
    "store_v2_int8.safetensors",
    "store_v3_strings.safetensors",
];
const EXTENSIONS: [&str; 4] = ["fvecs", "u8bin", "bvecs", "csv"];

#[test]
fn tables() {
    // The first byte picks the extension, which decides only for formats that have no magic.
    let seed = |name: &str| {
        let extension = EXTENSIONS.iter().position(|extension| name.ends_with(extension));
        [vec![extension.unwrap_or(EXTENSIONS.len()) as u8], fixture(name)].concat()
    };
    let folder = TempFolder::new();
    run(&SEEDS.map(seed), |input| {
        let (&extension, file) = input.split_first().unwrap_or((&0, &[]));
        let name = format!("table.{}", EXTENSIONS.get(extension as usize).unwrap_or(&"bin"));
        read_rows(&Store::open(&folder.put(&name, file), None, &StoreOptions::default())?)
    });
}

#[test]
fn manifests() {
    let folder = TempFolder::new();
    fs::create_dir(folder.path().join("part-0")).unwrap();
    for name in ["book-0", "table-0", "table-1"].map(|name| format!("part-0/{name}.safetensors")) {
        folder.put(&name, &fixture(&format!("partitions-v1/{name}")));
    }
    run(&[fixture("partitions-v1/part-0/manifest.json")], |input| {
        folder.put("part-0/manifest.json", input);
        let loaded = folders::load(folder.path(), 0)?;
        loaded.tables.iter().try_for_each(|table| read_rows(&table.store))
    });
}
