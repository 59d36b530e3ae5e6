//! Single files: each format, whole, cut and damaged.

use super::{all_bytes, all_f32, npy, npy_f32, npy_with};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result};
use crate::fuzz::{TempFolder, assert_fails, fixture};
use crate::table::{Store, StoreOptions, Tensor};

fn open(name: &str, bytes: &[u8]) -> Result<Tensor> {
    Tensor::open(TempFolder::new().put(name, bytes), None)
}

/// Each row follows the number of its values, which have `size` bytes.
fn vecs<'a>(rows: impl IntoIterator<Item = &'a [u8]>, size: usize) -> Vec<u8> {
    let framed = |row: &[u8]| [&((row.len() / size) as u32).to_le_bytes(), row].concat();
    rows.into_iter().flat_map(framed).collect()
}

fn bin(rows: u32, dim: u32, values: &[u8]) -> Vec<u8> {
    [&rows.to_le_bytes(), &dim.to_le_bytes(), values].concat()
}

fn safetensors(header: &str, values: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), values].concat()
}

/// Three rows of five values.
fn values(dtype: DType) -> Vec<u8> {
    Vec::from_iter(1..=15 * dtype.size() as u8)
}

/// The extension, the dtype and a file of its [`values`], for each format but .npz.
fn one_file_of_each_format() -> Vec<(&'static str, DType, Vec<u8>)> {
    let header = r#"{"x":{"dtype":"F32","shape":[3,5],"data_offsets":[0,60]}}"#;
    let mut files = vec![
        ("npy", DType::F16, npy("'<f2'", "(3, 5)", &values(DType::F16))),
        ("safetensors", DType::F32, safetensors(header, &values(DType::F32))),
    ];
    for (extension, dtype) in [("fvecs", DType::F32), ("bvecs", DType::U8), ("ivecs", DType::I32)] {
        files.push((extension, dtype, vecs(values(dtype).chunks(5 * dtype.size()), dtype.size())));
    }
    let bins = [
        ("fbin", DType::F32),
        ("f16bin", DType::F16),
        ("ibin", DType::I32),
        ("u8bin", DType::U8),
        ("i8bin", DType::I8),
    ];
    files.extend(bins.map(|(extension, dtype)| (extension, dtype, bin(3, 5, &values(dtype)))));
    files
}

#[test]
fn each_format_gives_its_rows_whatever_the_case_of_its_extension() {
    for (extension, dtype, file) in one_file_of_each_format() {
        for extension in [extension, &extension.to_uppercase()] {
            let tensor = open(&format!("t.{extension}"), &file).unwrap();
            assert_eq!(tensor.dtype(), dtype);
            assert_eq!(tensor.shape(), [3, 5]);
            assert_eq!(all_bytes(&tensor), values(dtype));
        }
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let made = one_file_of_each_format().into_iter().map(|(extension, _, file)| (extension, file));
    for (extension, file) in made.chain([("npz", fixture("tables/stored.npz"))]) {
        let name = format!("t.{extension}");
        for size in 0..file.len() {
            // The format has no row count, so this is a whole, shorter table.
            if extension.ends_with("vecs") && size.is_multiple_of(file.len() / 3) {
                continue;
            }
            let cause = format!("{name}: it is truncated");
            assert_fails(open(&name, &file[..size]), ErrorKind::BadFormat, &[&cause]);
        }
    }
}

#[test]
fn a_file_that_is_no_table_is_named() {
    let ones = bytemuck::bytes_of(&[1f32; 3]);
    let refusals = [
        ("t.dat", Vec::from_iter(0..30), "the format is not known"),
        ("t.dat", vec![], "it is empty"),
        ("t.npy", b"<!DOCTYPE html>\n<p>Not found".into(), "starts with \"<!DOCTYPE html>\""),
        ("t.npy", b"version https://git-lfs.github.com/spec/v1\n".into(), "lfs pull"),
        ("t.npy", npy("'|u1'", "(1,)", b"x").repeat(2), "several arrays"),
        ("t.npy", npy("'|u1'", "(1,)", b"xy"), "if rows were appended"),
        ("t.npy", npy_with("{'descr': '<f4'}\n"), "header is damaged"),
        ("t.npy", npy("'<f4'", "()", &[0; 4]), "at least one axis"),
        ("t.npy", npy("'<f4'", "(1099511627776, 1099511627776)", &[]), "too large"),
        ("t.npy", npy("'>f4'", "(1125899906842624,)", &[]), "truncated"),
        ("t.npz", [&b"PK\x05\x06"[..], &[0; 18]].concat(), "no .npy file in it"),
        ("t", vecs([ones; 5], 4), "rename it to .fvecs for [5, 3] float32, or .ivecs"),
        ("t.fvecs", vecs([ones, &ones[..4], &ones[..4]], 4), "has length 1"),
        ("t.fvecs", vec![0xff; 4], "truncated"),
        ("t.u8bin", bin(1, 2, &[0; 8]), "right type"),
        ("t.safetensors", safetensors("{x", &[]), "header is damaged"),
    ];
    for (name, file, cause) in refusals {
        assert_fails(open(name, &file), ErrorKind::BadFormat, &[&format!("{name}: "), cause]);
    }
}

#[test]
fn an_array_that_holds_no_plain_numbers_is_refused() {
    let refusals = [
        ("'<U3'", "it holds strings"),
        ("'<M8'", "it holds times"),
        ("'|V2'", "cannot name bfloat16"),
        ("[('a', '<f4')]", "structured array"),
    ];
    for (descr, cause) in refusals {
        assert_fails(open("t.npy", &npy(descr, "(1,)", &[])), ErrorKind::BadDtype, &[cause]);
    }
}

#[test]
fn a_header_or_a_row_past_its_limit_is_refused() {
    let refusals = [
        ("t.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff".into(), "the limit is 65536"),
        ("t.npy", npy("'|u1'", "(0, 1073741825)", &[]), "the limit is 1073741824"),
        ("t.fbin", bin(0, u32::MAX, &[]), "the limit is 1073741824"),
        ("t.safetensors", b"\x01\0\0\x01\0\0\0\0{".into(), "the limit is 16777216"),
    ];
    for (name, file, cause) in refusals {
        assert_fails(open(name, &file), ErrorKind::BadFormat, &[cause]);
    }
    let widest = open("t.npy", &npy("'|u1'", "(0, 1073741824)", &[])).unwrap();
    assert_eq!(widest.shape(), [0, 1 << 30]);
}

#[test]
fn an_npy_header_from_python_2() {
    let tensor = open("t.npy", &npy("'|u1'", "(2L, 1L)", &[5, 6])).unwrap();
    assert_eq!(tensor.shape(), [2, 1]);
    assert_eq!(all_bytes(&tensor), [5, 6]);
}

#[test]
fn a_table_that_starts_like_a_pickle_or_like_gzip_is_a_table() {
    for columns in [0x0280, 0x8b1f] {
        let row = vec![b'.'; columns];
        assert_eq!(all_bytes(&open("t.bvecs", &vecs([&row[..]; 2], 1)).unwrap()), row.repeat(2));
    }
}

#[test]
fn an_empty_vecs_file_is_an_empty_shard() {
    let parts = [open("0.fvecs", &[]).unwrap(), open("1.npy", &npy_f32(&[1.0, 2.0])).unwrap()];
    assert_eq!(all_f32(&Tensor::concat(&parts.each_ref()).unwrap()), [1.0, 2.0]);
}

#[test]
fn no_damage_to_a_compressed_archive_gives_wrong_rows() {
    let whole = fixture("tables/deflated.npz");
    let rows = all_bytes(&open("t.npz", &whole).unwrap());
    let mut refused = 0;
    for at in 0..whole.len() {
        let mut file = whole.clone();
        file[at] ^= 0x81;
        match open("t.npz", &file) {
            Ok(tensor) => assert_eq!(all_bytes(&tensor), rows),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > whole.len() / 3, "{refused} of {}", whole.len());
}

/// The first release wrote this format under any name.
#[test]
fn a_saved_store_opens_under_any_extension() {
    let file = fixture("store_v1_plain.safetensors");
    let rows = all_bytes(&open("t.safetensors", &file).unwrap());
    let extensions = one_file_of_each_format().into_iter().map(|(extension, ..)| extension);
    for extension in extensions.chain(["npz", "csv"]) {
        assert_eq!(all_bytes(&open(&format!("t.{extension}"), &file).unwrap()), rows);
    }
}

#[test]
fn stores_of_format_version_1_open() {
    let rows = Vec::from_iter((0..15).map(|i| half::f16::from_f32(i as f32)));
    let maps = [("plain", [0, 1, 2]), ("dense", [2, 4, 1]), ("sparse", [1 << 62, -5, 11])];
    for (kind, ids) in maps {
        let path = format!("tests/data/store_v1_{kind}.safetensors");
        let store = Store::open(path, None, &StoreOptions::default()).unwrap();
        assert_eq!(store.find_rows(&ids).unwrap(), [0, 1, 2]);
        assert_eq!(all_bytes(&store), bytemuck::cast_slice::<_, u8>(&rows));
    }
}

#[test]
fn a_later_version_or_a_damaged_id_map_is_refused() {
    let folder = TempFolder::new();
    let open = |version: u32, map: &str, entries: [i64; 2]| {
        let header = serde_json::json!({
            "__metadata__": { "rowfeed.store": version.to_string() },
            map: { "dtype": "I64", "shape": [2], "data_offsets": [0, 16] },
            "rows": { "dtype": "U8", "shape": [2], "data_offsets": [16, 18] },
        });
        let values = [bytemuck::bytes_of(&entries), &[7, 8]].concat();
        let path = folder.put("t", &safetensors(&format!("{:512}", header.to_string()), &values));
        Store::open(&path, None, &StoreOptions::default())
    };
    assert_eq!(open(1, "ids", [4, 5]).unwrap().find_rows(&[5]).unwrap(), [1]);
    assert_fails(open(4, "ids", [4, 5]), ErrorKind::BadFormat, &["version \"4\""]);
    assert_fails(open(3, "ids", [4, 5]), ErrorKind::BadFormat, &["lacks its string ids"]);
    assert_fails(open(1, "ids", [4, 4]), ErrorKind::InvalidArgument, &["duplicate"]);
    let found = open(1, "id2index", [0, 2]).and_then(|store| store.find_rows(&[1]));
    assert_fails(found, ErrorKind::BadFormat, &["puts id 1 in row 2"]);
}
