//! Table files of every format, saved stores, serialized tables, and the manifests of partitions.

use std::fs;

use super::{TempFolder, fixture, read_rows, run, with_checksum};
use crate::error::ensure;
use crate::partitioned::folders;
use crate::table::{Store, StoreOptions, Table, Tensor};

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
        read_rows(&Store::open(folder.put(&name, file), None, &StoreOptions::default())?)
    });
}

#[test]
fn manifests() {
    // The first byte picks the version whose other files lie beside the manifest.
    let folders = [1, 2, 3].map(|version| {
        let folder = TempFolder::new();
        fs::create_dir(folder.path().join("part-0")).unwrap();
        for file in fs::read_dir(format!("tests/data/partitions-v{version}/part-0")).unwrap() {
            let path = file.unwrap().path();
            let name = format!("part-0/{}", path.file_name().unwrap().display());
            folder.put(&name, &fs::read(path).unwrap());
        }
        folder
    });
    let seed = |version: u8| {
        [vec![version - 1], fixture(&format!("partitions-v{version}/part-0/manifest.json"))]
            .concat()
    };
    run(&[1, 2, 3].map(seed), |input| {
        let (&choice, manifest) = input.split_first().unwrap_or((&0, &[]));
        let folder = &folders[choice as usize % folders.len()];
        folder.put("part-0/manifest.json", manifest);
        let loaded = folders::load(folder.path(), 0)?;
        loaded.tables.iter().try_for_each(|table| read_rows(&table.store))
    });
}

#[test]
fn serialized_tables() {
    // Rows in a file go by their path, and rows in memory by value.
    let in_files = SEEDS.map(|name| {
        Store::open(format!("tests/data/{name}"), None, &StoreOptions::default()).unwrap()
    });
    let selected = in_files.each_ref().map(|store| store.select(&[1, 0]).unwrap());
    let options = StoreOptions { ids: Some((&[7, -3, 9]).into()), ..StoreOptions::default() };
    let held = Store::new(&Tensor::new(&[1.5f32, 2.5, 3.5]).unwrap(), &options).unwrap();
    let serialized = |store: &Store| {
        let mut bytes = Vec::new();
        store.serialize(&mut bytes).unwrap();
        bytes
    };
    let seeds = Vec::from_iter(in_files.iter().chain(&selected).chain([&held]).map(serialized));
    run(&seeds, |input| {
        let bytes = with_header_checksum(input);
        // A stream has no length, so a header that passes its checksum is believed, and its rows
        // are given memory before they are read.
        let values = Table::serialized_values(&bytes)?;
        ensure!(values <= 1 << 20, BadFormat, "{values} values are too many to fuzz");
        read_rows(&Store::deserialize(bytes.as_slice())?)
    });
}

/// A serialized table whose header passes its checksum. That follows the header, before the rows.
fn with_header_checksum(bytes: &[u8]) -> Vec<u8> {
    let Some(&[.., a, b, c, d]) = bytes.first_chunk::<8>() else { return bytes.to_vec() };
    let end = 8 + u32::from_le_bytes([a, b, c, d]) as usize + size_of::<u32>();
    match bytes.split_at_checked(end) {
        Some((header, rows)) => [&with_checksum(header), rows].concat(),
        None => bytes.to_vec(),
    }
}
