//! A folder's rows are those that its owner meant, or an error where the names leave a doubt.

use super::{all_f32, npy, npy_f32, tensor_f32};
use crate::array::Array;
use crate::error::{ErrorKind, Result};
use crate::fuzz::{TempFolder, assert_fails};
use crate::table::{Storage, Store, StoreOptions, Tensor};

/// Shard `i` has three rows of the value `i`.
fn folder_of(names: &[impl AsRef<str>]) -> TempFolder {
    let folder = TempFolder::new();
    for (i, name) in names.iter().enumerate() {
        folder.put(name.as_ref(), &npy_f32(&[i as f32; 6]));
    }
    folder
}

/// The shards that the pattern picks, in order. An empty pattern stands for the folder itself.
fn order(folder: &TempFolder, pattern: &str) -> Result<Vec<usize>> {
    let tensor = Tensor::open(folder.path().join(pattern), None)?;
    Ok(all_f32(&tensor).into_iter().step_by(6).map(|value| value as usize).collect())
}

#[test]
fn a_backup_or_a_draft_is_no_shard() {
    let after_extension = [
        ".bak",
        "~",
        ".tmp",
        ".orig",
        ".OLD",
        ".~1~",
        ".crdownload",
        ".bak2",
        ".bak.1",
        ".tmp.12345",
        "_bak",
        ".save",
    ];
    let before_extension =
        [" copy", " copy 2", " - Copy (2)", "_backup", ".tmp", ".bak", ".partial"];
    let mut spares = Vec::from(after_extension.map(|end| format!("part1.npy{end}")));
    spares.extend(before_extension.map(|end| format!("part1{end}.npy")));
    spares.extend(["Copy of part1.npy", "#part1.npy#", "backup_part1.npy"].map(String::from));
    spares.push("part2.npy.tmp".into());
    for spare in spares {
        let folder = folder_of(&["part0.npy", "part1.npy", &spare]);
        for pattern in ["", "*part*"] {
            assert_eq!(order(&folder, pattern).unwrap(), [0, 1], "{spare}");
        }
    }
}

#[test]
fn a_pattern_may_ask_for_backups_and_a_word_alone_makes_none() {
    let folder = folder_of(&["hard-copy.npy", "soft-copy.npy", "part0.npy.bak"]);
    assert_eq!(order(&folder, "").unwrap(), [0, 1]);
    assert_eq!(order(&folder, "*.bak").unwrap(), [2]);
}

#[test]
fn a_temporary_file_that_shows_a_missing_shard_is_an_error() {
    let folders: [&[&str]; 4] = [
        &["part0.npy", "part1.npy.crdownload"],
        &["part0.npy", "part1.npy", "part1.npy.aria2"],
        &["part0.npy", "part1.tmp.npy", "part2.npy"],
        &["part0.npy", "part1.npy.bak", "part2.npy"],
    ];
    for names in folders {
        for pattern in ["", "*.npy"] {
            let cause = "shard part1.npy is unfinished or missing";
            assert_fails(order(&folder_of(names), pattern), ErrorKind::NotFound, &[cause]);
        }
    }
}

#[test]
fn names_that_build_on_each_other_are_shards() {
    assert_eq!(order(&folder_of(&["emb.npy", "emb_1.npy", "emb_2.npy"]), "").unwrap(), [0, 1, 2]);
}

#[test]
fn two_versions_of_a_shard_are_an_error() {
    let mut others =
        Vec::from([" (1)", "_old", "-new", "_v2", " 2"].map(|end| format!("part1{end}.npy")));
    others.extend([".1", ".20241229", ".new"].map(|end| format!("part1.npy{end}")));
    others.push("fixed_part1.npy".into());
    for other in others {
        let outcome = order(&folder_of(&["part0.npy", "part1.npy", &other]), "");
        assert_fails(outcome, ErrorKind::InvalidArgument, &[&other, "another version of a shard"]);
    }
}

#[test]
fn a_gap_in_a_counted_set_is_named() {
    for first in [0, 1] {
        let names = [0, 1, 2, 3].map(|i| format!("part-{:05}-of-00004.npy", first + i));
        for missing in 0..4 {
            let folder = folder_of(&names);
            assert_eq!(order(&folder, "").unwrap(), [0, 1, 2, 3]);
            assert_eq!(order(&folder, &format!("part-*{}-of*", first + 1)).unwrap(), [1]);
            std::fs::remove_file(folder.path().join(&names[missing])).unwrap();
            // Without its lowest or its highest, a set may count from 0 or from 1.
            let cause = match first + missing {
                0 | 4 => "shard 0 or 4 of the 4 ".into(),
                number => format!("shard {number} of the 4 "),
            };
            for pattern in ["", "*.npy"] {
                assert_fails(order(&folder, pattern), ErrorKind::NotFound, &[&cause]);
            }
        }
    }
}

#[test]
fn shards_of_an_earlier_run_are_an_error() {
    let folder = folder_of(&["t-0-of-2.npy", "t-1-of-2.npy", "t-0-of-1.npy"]);
    assert_fails(order(&folder, ""), ErrorKind::InvalidArgument, &["mixes two sets"]);
    assert_eq!(order(&folder, "*-of-2.npy").unwrap(), [0, 1]);
}

#[test]
fn names_of_one_length_sort_as_ls_sorts_them() {
    let hexadecimal = Vec::from_iter((0..40).map(|i| format!("{i:02x}.npy")));
    let mut hashes = Vec::from_iter((0..40).map(|i| format!("{:08x}.npy", crc32fast::hash(&[i]))));
    hashes.sort();
    for names in [hexadecimal, hashes, vec!["01a1.npy".into(), "1a01.npy".into()]] {
        assert_eq!(order(&folder_of(&names), "").unwrap(), Vec::from_iter(0..names.len()));
    }
}

#[test]
fn a_table_saved_among_its_shards_does_not_double_them() {
    for count in [1, 2, 5] {
        for storage in [None, Some(Storage::F16)] {
            let folder = folder_of(&Vec::from_iter((0..count).map(|i| format!("part{i}.npy"))));
            let options = StoreOptions { storage, ..Default::default() };
            let store = Store::open(folder.path(), None, &options).unwrap();
            store.save(folder.path().join("store.safetensors")).unwrap();
            assert_fails(
                order(&folder, ""),
                ErrorKind::InvalidArgument,
                &["the other shards joined"],
            );
            assert_eq!(order(&folder, "part*").unwrap(), Vec::from_iter(0..count));
        }
    }
}

#[test]
fn nor_does_the_only_file_of_a_folder_saved_under_another_name() {
    let folder = TempFolder::new();
    for name in ["emb.npy", "all.npy"] {
        folder.put(name, &npy_f32(&[0.0, 1.0, 2.0, 3.0]));
    }
    assert_fails(order(&folder, ""), ErrorKind::InvalidArgument, &["the other shards joined"]);
}

#[test]
fn a_shard_that_merely_has_half_of_the_rows_is_one() {
    let folder = folder_of(&["test.npy", "valid.npy"]);
    assert_eq!(order(&folder, "").unwrap(), [0, 1]);
    folder.put("train.npy", &npy_f32(&[2.0; 12]));
    assert_eq!(order(&folder, "").unwrap(), [0, 2, 2, 1]);
}

#[test]
fn a_folder_that_is_not_one_table_names_the_file() {
    assert_fails(order(&TempFolder::new(), ""), ErrorKind::NotFound, &["no table file is there"]);
    let refused = |name: &str, file: &[u8], kind, causes: &[&str]| {
        let folder = folder_of(&["part1.npy"]);
        folder.put(name, file);
        assert_fails(order(&folder, ""), kind, causes);
    };
    let twice = ["part01.fbin and ", "part1.npy look like one shard twice"];
    refused("part01.fbin", &[0; 8], ErrorKind::InvalidArgument, &twice);
    let narrow = ["part2.npy has rows of shape [1], but ", "part1.npy has"];
    refused("part2.npy", &npy("'<f4'", "(1, 1)", &[0; 4]), ErrorKind::InvalidArgument, &narrow);
    let wide = ["part2.npy has dtype float64, but ", "part1.npy has"];
    refused("part2.npy", &npy("'<f8'", "(1, 2)", &[0; 16]), ErrorKind::BadDtype, &wide);
    let stray = ["each file must be a shard, unless a pattern", "part2.raw"];
    refused("part2.raw", &[1; 30], ErrorKind::BadFormat, &stray);
}

#[test]
fn a_shard_does_not_lose_its_id_map_in_silence() {
    let folder = TempFolder::new();
    for id in [5i64, 100] {
        let ids = [id];
        let ids = Some(Array::from_slice("ids", &ids, &[1]));
        let options = StoreOptions { ids, ..Default::default() };
        let store = Store::new(&tensor_f32(&[id as f32; 2]), &options).unwrap();
        store.save(folder.path().join(format!("{id}.safetensors"))).unwrap();
    }
    let open_store = || Store::open(folder.path(), None, &StoreOptions::default());
    assert_eq!(open_store().unwrap().find_rows(&[100, 5]).unwrap(), [1, 0]);
    assert_fails(order(&folder, ""), ErrorKind::InvalidArgument, &["id map"]);
    let by_row = Tensor::open(folder.path(), Some("rows")).unwrap();
    assert_eq!(all_f32(&by_row), [5.0, 5.0, 100.0, 100.0]);
    folder.put("200.npy", &npy_f32(&[0.0; 2]));
    assert_fails(open_store(), ErrorKind::InvalidArgument, &["has none"]);
}

#[test]
fn a_compressed_store_is_a_shard_of_decoded_rows() {
    let folder = TempFolder::new();
    let options = StoreOptions { storage: Some(Storage::Int8), ..Default::default() };
    let store = Store::new(&tensor_f32(&[0.3, -1.7]), &options).unwrap();
    store.save(folder.path().join("0.safetensors")).unwrap();
    folder.put("1.npy", &npy_f32(&[0.1, 0.2]));
    let joined = Tensor::open(folder.path(), None).unwrap();
    assert_eq!(all_f32(&joined), [all_f32(&store), vec![0.1, 0.2]].concat());
}

#[test]
fn a_star_may_be_in_any_part_and_two_stand_for_any_depth() {
    let folder = TempFolder::new();
    let names = ["day=2/a.npy", "day=2/b.npy", "day=10/a.npy", "day=10/late/a.npy"];
    for (i, name) in names.iter().enumerate() {
        std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        folder.put(name, &npy_f32(&[i as f32; 6]));
    }
    assert_eq!(order(&folder, "day=*/a.npy").unwrap(), [0, 2]);
    assert_eq!(order(&folder, "*/*/*.npy").unwrap(), [3]);
    assert_fails(order(&folder, ""), ErrorKind::Io, &["late"]);
    assert_fails(order(&folder, "night*/a.npy"), ErrorKind::NotFound, &["night*"]);
    // A link that leads back up brings no file a second time.
    std::os::unix::fs::symlink("..", folder.path().join("day=2/up")).unwrap();
    assert_eq!(order(&folder, "**/*.npy").unwrap(), [0, 1, 2, 3]);
}
