//! Builds and searches, through the calls that the C interface makes. This file has what the tests
//! share. The comparisons with Faiss itself are in `tests/python`.

mod additions;
mod cosine;
mod damaged_files;
mod default_nprobe;
mod rerank;
mod resume;
mod same_bytes;
mod searches;

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tempfile::tempdir;

use super::build::{self, BlockRequest, IndexBuilder, IndexBuilderOptions};
use super::{Index, SearchOptions, faiss};
use crate::array::{Array, ArrayMut};
use crate::comm::Alone;
use crate::distance::CostMetric;
use crate::distance::Metric;
use crate::error::Result;
use crate::random::mix;
use crate::table::Tensor;

const DEFAULTS: SearchOptions =
    SearchOptions { nprobe: None, ef_search: None, rerank: None, candidates: None };

/// Rows in a vector.
#[derive(Clone)]
struct Matrix {
    values: Vec<f32>,
    dim: usize,
}

impl Matrix {
    /// Seeded values between -1 and 1.
    fn uniform(count: usize, dim: usize, seed: u64) -> Self {
        let value = |i| (mix(seed << 32 | i as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        Self { values: (0..count * dim).map(value).collect(), dim }
    }

    /// Each value changed by a function of its row's number and of itself.
    fn map(&self, change: impl Fn(usize, f32) -> f32) -> Self {
        let values = self.values.iter().enumerate().map(|(i, &value)| change(i / self.dim, value));
        Self { values: values.collect(), dim: self.dim }
    }

    fn pick(&self, rows: impl Iterator<Item = usize>) -> Self {
        let values = rows.flat_map(|row| self.row(row));
        Self { values: values.copied().collect(), dim: self.dim }
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.dim..][..self.dim]
    }

    fn len(&self) -> usize {
        self.values.len() / self.dim
    }

    fn array(&self, name: &'static str) -> Array<'_> {
        Array::from_slice(name, &self.values, &[self.len(), self.dim])
    }

    fn tensor(&self) -> Tensor {
        Tensor::from_vec(self.values.clone(), self.dim).unwrap()
    }
}

fn options(block_rows: i64) -> IndexBuilderOptions {
    IndexBuilderOptions {
        metric: Metric::L2,
        seed: 1234,
        block_rows,
        devices: Vec::new(),
        comm: Arc::new(Alone),
        progress: Box::new(|_, _, _| true),
    }
}

/// The stage, the amount done and the total, of each call of a progress callback.
type ProgressLog = Arc<Mutex<Vec<(&'static str, usize, usize)>>>;

/// IndexBuilderOptions whose progress callback notes its calls, and goes on in the stages that `go_on` takes.
fn listening(block_rows: i64, heard: &ProgressLog, go_on: fn(&str) -> bool) -> IndexBuilderOptions {
    let heard = heard.clone();
    let progress = move |stage: build::BuildStage, done, total| {
        let stage = stage.name().to_str().unwrap();
        heard.lock().unwrap().push((stage, done, total));
        go_on(stage)
    };
    IndexBuilderOptions { progress: Box::new(progress), ..options(block_rows) }
}

/// The bytes of the file that a build in one call writes.
fn built(rows: &Matrix, spec: &str, options: &IndexBuilderOptions) -> Vec<u8> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("index");
    build::build(rows.tensor(), None, spec, &path, None, options).unwrap();
    fs::read(path).unwrap()
}

fn written(builder: &IndexBuilder, folder: &Path) -> Result<Vec<u8>> {
    builder.write(&folder.join("index"))?;
    Ok(fs::read(folder.join("index")).unwrap())
}

fn open(file: &[u8]) -> Result<Index> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("index"), file).unwrap();
    Index::open(folder.path().join("index"))
}

/// The distances and the ids of all queries' results.
fn search(
    index: &Index,
    queries: &Matrix,
    k: usize,
    parameters: SearchOptions,
) -> Result<(Vec<f32>, Vec<i64>)> {
    let shape = [queries.len(), k];
    let mut distances = vec![f32::NAN; queries.len() * k];
    let mut ids = vec![-2; queries.len() * k];
    index.search_on_host(
        &queries.array("queries"),
        k as i64,
        parameters,
        ArrayMut::from_slice("distances", &mut distances, &shape),
        ArrayMut::from_slice("ids", &mut ids, &shape),
    )?;
    Ok((distances, ids))
}

/// A callback for [`IndexBuilder::add_requested`] that notes what it is asked for.
struct TestCallback<'a> {
    rows: &'a Matrix,
    /// It fails when it is asked for the block that starts here.
    fail_at: Option<usize>,
    /// The first row of each block that it has given. A spot check asks for 8 rows, and is left
    /// out.
    starts: RefCell<Vec<usize>>,
}

impl<'a> TestCallback<'a> {
    fn new(rows: &'a Matrix) -> Self {
        Self { rows, fail_at: None, starts: RefCell::default() }
    }

    fn failing_at(rows: &'a Matrix, row: usize) -> Self {
        Self { fail_at: Some(row), ..Self::new(rows) }
    }

    fn add_to(
        &self,
        builder: &IndexBuilder,
        count: usize,
        fingerprint: Option<&str>,
    ) -> Result<()> {
        let read = |mut request: BlockRequest| {
            let range = request.range.clone();
            if range.len() != 8 {
                if self.fail_at == Some(range.start) {
                    return (request, false);
                }
                self.starts.borrow_mut().push(range.start);
            }
            request.set(Ok((&self.rows.pick(range).array("rows"), None))).unwrap();
            (request, true)
        };
        builder.add_requested(count, &read, None, fingerprint)
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, reason: &str) {
    let message = outcome.err().expect("it was accepted").message;
    assert!(message.contains(reason), "{message}");
}
