//! Factory strings, index files, and the files of a build's work folder.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::{TempFolder, run, with_checksum};
use crate::array::{Array, ArrayMut};
use crate::comm::Alone;
use crate::distance::Metric;
use crate::error::Result;
use crate::index::{Index, SearchOptions, Spec, build};
use crate::table::Tensor;

const SPECS: [&str; 10] = [
    "Flat",
    "IVF2,Flat",
    "IVF4_HNSW2,SQ8",
    "IVF2,PQ2x2np",
    "OPQ2_2,IVF3_HNSW2,PQ2x1",
    "SQfp16",
    "IDMap,L2norm,Flat",
    "L2norm,IDMap2,IVF2,SQfp16",
    "L2norm,OPQ1_2,IVF2,SQ8",
    "OPQ1_2,L2norm,IVF2,SQfp16",
];

fn rows(count: usize, dim: usize) -> Result<Tensor> {
    Tensor::from_vec(Vec::from_iter((0..count * dim).map(|i| (i * i % 1009) as f32)), dim)
}

fn build(spec: &str, metric: Metric, path: &Path, work_dir: Option<&Path>) -> Result<()> {
    let rows = rows(if spec.contains("OPQ") { 300 } else { 12 }, 4)?;
    let comm = Arc::new(Alone);
    let progress = Box::new(|_, _, _| true);
    let options = build::IndexBuilderOptions {
        metric,
        seed: 1,
        block_rows: 8,
        devices: vec![],
        comm,
        progress,
    };
    build::build(rows, None, spec, path, work_dir, &options)
}

fn search(path: &Path) -> Result<()> {
    let index = Index::open(path)?;
    let dim = index.info().dim;
    let mut distances = [0f32; 3];
    let mut ids = [0i64; 3];
    let table = rows(index.info().count, dim)?;
    let defaults = SearchOptions::default();
    let settings = [
        defaults,
        SearchOptions { nprobe: Some(5), ..defaults },
        SearchOptions { rerank: Some(&table), ..defaults },
    ];
    settings.into_iter().try_for_each(|parameters| {
        let distances = ArrayMut::from_slice("distances", &mut distances, &[3]);
        let ids = ArrayMut::from_slice("ids", &mut ids, &[3]);
        index.search_on_host(
            &Array::from_slice("query", &vec![1f32; dim], &[dim]),
            3,
            parameters,
            distances,
            ids,
        )
    })
}

#[test]
fn factory_strings() {
    run(&SPECS.map(|spec| spec.as_bytes().to_vec()), |text| {
        let (spec, _) = Spec::parse(&String::from_utf8_lossy(text))?;
        assert_eq!(Spec::parse(&spec.to_string()).unwrap().0.to_string(), spec.to_string());
        spec.fitted(64).map(drop)
    });
}

#[test]
fn index_files() {
    let folder = TempFolder::new();
    let path = folder.put("index", &[]);
    let metrics = [Metric::L2, Metric::InnerProduct].into_iter().cycle();
    let seeds = SPECS.iter().zip(metrics).map(|(spec, metric)| {
        build(spec, metric, &path, None).unwrap();
        fs::read(&path).unwrap()
    });
    run(&Vec::from_iter(seeds), |file| search(&folder.put("index", file)));
}

#[test]
fn work_folders() {
    let folder = TempFolder::new();
    let path = folder.put("index", &[]);
    let ours = folder.path().join("index-build");
    let finish = || build(SPECS[3], Metric::L2, &path, Some(folder.path()));
    finish().unwrap();
    let mut names = Vec::from_iter(fs::read_dir(&ours).unwrap().map(|entry| entry.unwrap().path()));
    names.retain(|name| !name.ends_with("lock"));
    names.sort();
    let files = Vec::from_iter(names.iter().map(|name| fs::read(name).unwrap()));
    // The first byte picks the file to replace.
    let seeds = (0..).zip(&files).map(|(number, file)| [&[number][..], file].concat());
    run(&Vec::from_iter(seeds), |input| {
        let (&number, file) = input.split_first().unwrap_or((&0, &[]));
        names.iter().zip(&files).for_each(|(name, file)| fs::write(name, file).unwrap());
        fs::write(&names[number as usize % names.len()], with_checksum(file)).unwrap();
        finish().and_then(|()| search(&path))
    });
}
