//! A saved result has the bytes of its fixture, loads again, and is refused if it is damaged.

use std::fs;

use super::common::{assert_refused, essence, fit, predict, vector};
use crate::cluster::{KMeans, KMeansOptions, KMeansSaveOptions};
use crate::fuzz::{TempFolder, fixture};
use crate::table::Strings;

const DIM: usize = 2;
const INTEGER_IDS: [i64; 6] = [7, -1, 1 << 40, 3, 0, 9];
const OFFSETS: [i64; 7] = [0, 1, 1, 3, 6, 7, 8];
const TEXT: &str = "aé猫xy";

/// Made by arithmetic alone, since the fixtures hold their centroids.
fn rows() -> Vec<f32> {
    (1..=6 * DIM).map(|i| (i * i * 7 % 23) as f32).collect()
}

fn fitted(spherical: bool) -> KMeans {
    fit(
        &rows(),
        DIM,
        3,
        &KMeansOptions { spherical, max_cluster_rows: 2, ..KMeansOptions::DEFAULT },
    )
}

fn saved(result: &KMeans, options: &KMeansSaveOptions) -> Vec<u8> {
    let folder = TempFolder::new();
    let path = folder.path().join("result");
    result.save(&path, options).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn the_fixtures_are_what_is_written_and_load_as_the_fit() {
    let strings = Strings { text: TEXT.as_bytes(), starts: &OFFSETS[..6], ends: &OFFSETS[1..] };
    let with_integers =
        KMeansSaveOptions { ids: Some(vector("ids", &INTEGER_IDS)), ..Default::default() };
    let with_strings = KMeansSaveOptions { string_ids: Some(strings), ..Default::default() };
    for (name, spherical, options) in [
        ("kmeans_v1_integer_ids.result", false, with_integers),
        ("kmeans_v1_string_ids.result", true, with_strings),
    ] {
        let result = fitted(spherical);
        assert_eq!(saved(&result, &options), fixture(name));
        let loaded = KMeans::load(format!("tests/data/{name}"), &[]).unwrap();
        assert_eq!(essence(&loaded), essence(&result));
        assert_eq!(predict(&loaded, &rows()), predict(&result, &rows()));
        assert_eq!(loaded.is_spherical(), spherical);
        assert_eq!(loaded.ids(), (!spherical).then_some(&INTEGER_IDS[..]));
        assert_eq!(loaded.string_ids().map(|ids| ids.text), spherical.then_some(TEXT.as_bytes()));
        assert_eq!(saved(&loaded, &KMeansSaveOptions::default()), fixture(name));
        let bare = saved(&loaded, &KMeansSaveOptions { omit_labels: true, ..Default::default() });
        assert_eq!(bare, result.serialize().unwrap());
        assert_eq!(KMeans::deserialize(&bare, &[]).unwrap().labelled_rows(), None);
    }
}

#[test]
fn any_cut_or_changed_byte_is_refused_and_so_is_a_later_version() {
    let good = fixture("kmeans_v1_string_ids.result");
    for at in 0..good.len() {
        let cause = if at < 16 { "is not a saved k-means result" } else { "is damaged" };
        assert_refused(KMeans::deserialize(&good[..at], &[]), cause);
        let mut changed = good.clone();
        changed[at] ^= 4;
        assert_refused(KMeans::deserialize(&changed, &[]), cause);
    }
    let mut later = good[..good.len() - 4].to_vec();
    later[16] = 2;
    later.extend(crc32fast::hash(&later).to_le_bytes());
    assert_refused(KMeans::deserialize(&later, &[]), "of version 2, but this rowfeed reads 1");
}

#[test]
fn labels_and_ids_that_do_not_fit_are_not_saved() {
    let folder = TempFolder::new();
    let path = folder.path().join("result");
    let labels = |values| KMeansSaveOptions {
        labels: Some(vector::<i64>("labels", values)),
        ..Default::default()
    };
    let distances = || Some(vector("distances", &[0.5f32, 1.5]));
    for (options, cause) in [
        (labels(&[0, 1]), "labels and distances are saved together"),
        (KMeansSaveOptions { distances: distances(), ..labels(&[0]) }, "but distances has 2"),
        (KMeansSaveOptions { distances: distances(), ..labels(&[0, 3]) }, "labels[1] is 3"),
        (
            KMeansSaveOptions { ids: Some(vector("ids", &[1i64])), ..Default::default() },
            "1 ids, but 6",
        ),
    ] {
        assert_refused(fitted(false).save(&path, &options), cause);
        assert!(!path.exists());
    }
}
