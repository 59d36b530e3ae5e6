//! The main job in one program: open a table, cluster it, use the clusters as sampler groups, and
//! let two worker processes each run a loader over the same rows, shared by IPC handle.
//!
//!     cargo run --release --example demo [TABLE]
//!
//! A worker is this program started again. It shares nothing with its parent but two handles, which
//! it reads from its standard input.

#![forbid(unsafe_code)]

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use rowfeed::{
    Array, ArrayMut, DType, GroupOptions, Input, KMeans, KMeansOptions, Loader, LoaderOptions,
    Sampler, SamplerOptions, Store, StoreOptions, Stream, Tensor, TensorBuilder,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKERS: i64 = 2;
const CLUSTERS: usize = 256;
const BATCH_SIZE: i64 = 32;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args_os().skip(1));
    match &arguments[..] {
        [flag, rank] if flag == "--worker" => work(rank.to_string_lossy().parse()?),
        [table] => run(Tensor::open(table, None)?),
        [] => run(make_table()?),
        _ => Err("usage: demo [TABLE]".into()),
    }
}

/// Rows around 200 centres, written block by block straight into shared memory.
fn make_table() -> Result<Tensor> {
    const ROWS: usize = 50_000;
    const BLOCK: usize = 1000;
    const COLUMNS: usize = 64;
    const CENTRES: usize = 200;
    let noise = |number: usize| checksum(&number.to_le_bytes()) as f32 / i64::MAX as f32;
    let value = |number: usize| 5.0 * noise(number % (CENTRES * COLUMNS)) + noise(number + ROWS);
    let builder = TensorBuilder::new(DType::F32, &[ROWS, COLUMNS])?;
    for first in (0..ROWS).step_by(BLOCK) {
        let block = Vec::from_iter((first * COLUMNS..(first + BLOCK) * COLUMNS).map(value));
        builder.write(first as i64, Array::from(&block).reshape(&[BLOCK, COLUMNS])?)?;
    }
    Ok(builder.finish()?)
}

fn checksum(bytes: &[u8]) -> i64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish() as i64
}

fn run(table: Tensor) -> Result<()> {
    let store = Store::new(&table, &StoreOptions::default())?;
    println!(
        "{} rows of {} bytes, {} threads",
        store.len(),
        store.row_bytes(),
        rowfeed::threads()?
    );

    let clustering = Instant::now();
    let kmeans = KMeans::new(&table, CLUSTERS.min(table.len()) as i64, &KMeansOptions::default())?;
    let labels = kmeans.predict(&table)?;
    let iterations = kmeans.iterations().len();
    println!(
        "k-means: {} clusters, {iterations} iterations, {:.2?}",
        kmeans.k(),
        clustering.elapsed()
    );

    let facts = describe(&store, &labels)?;
    let start = |rank| start_worker(rank, &store, &facts);
    let mut succeeded = true;
    for mut worker in (0..WORKERS).map(start).collect::<Result<Vec<_>>>()? {
        succeeded &= worker.wait()?.success();
    }
    if !succeeded {
        return Err("a worker failed".into());
    }
    println!("every row is right, and every batch comes from one cluster");
    Ok(())
}

/// For each row: its cluster, and a checksum for the workers to compare with what they get.
fn describe(store: &Store, labels: &[i64]) -> Result<Store> {
    let one_row = [&[1], store.row_shape()].concat();
    let mut row = vec![0; store.row_bytes()];
    let mut facts = Vec::new();
    for (id, &label) in (0i64..).zip(labels) {
        store.gather(&[id], ArrayMut::from_bytes(&mut row, store.dtype(), &one_row)?)?;
        facts.extend([label, checksum(&row)]);
    }
    let facts = Tensor::from_owner(facts, &[store.len(), 2])?;
    Ok(Store::new(&facts, &StoreOptions::default())?)
}

/// Handles are plain bytes, so any channel will do. Here each follows its length on a pipe.
fn start_worker(rank: i64, rows: &Store, facts: &Store) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    let mut worker = command.args(["--worker", &rank.to_string()]).stdin(Stdio::piped()).spawn()?;
    let mut pipe = worker.stdin.take().ok_or("the worker has no standard input")?;
    for store in [rows, facts] {
        let handle = store.export()?;
        pipe.write_all(&handle.len().to_le_bytes())?;
        pipe.write_all(&handle)?;
    }
    Ok(worker)
}

fn receive_store() -> Result<Store> {
    let mut length = [0; size_of::<usize>()];
    io::stdin().read_exact(&mut length)?;
    let mut handle = vec![0; usize::from_le_bytes(length)];
    io::stdin().read_exact(&mut handle)?;
    Ok(Store::import(&handle)?)
}

fn work(rank: i64) -> Result<()> {
    let store = receive_store()?;
    let facts = receive_store()?;

    let mut known = vec![0i64; 2 * facts.len()];
    facts.gather(&Vec::from_iter(0..facts.len() as i64), &mut known)?;
    let labels = Vec::from_iter(known.into_iter().step_by(2));
    let options = SamplerOptions::new(BATCH_SIZE, WORKERS, rank)?;
    let sampler = Sampler::group(&labels, GroupOptions::default(), options)?;

    // Its threads look up the next batches in both tables while this one checks the present batch.
    let mut loader = Loader::from_sampler(sampler, LoaderOptions::default())?;
    loader.add(&store)?;
    loader.add(&facts)?;
    let looping = Instant::now();
    let mut steps = 0;
    while let Some(batches) = loader.next(Stream::default())? {
        let Input::Host(rows) = batches[0].rows()? else { return Err("rows are on a GPU".into()) };
        let rows = rows.bytes().ok_or("rows are strided")?.chunks(store.row_bytes());
        let facts = batches[1].values::<i64>()?;
        for (row, fact) in rows.zip(facts.chunks(2)) {
            assert_eq!(fact[0], facts[0], "a batch mixes clusters");
            assert_eq!(fact[1], checksum(row), "a row is wrong");
        }
        steps += 1;
    }
    println!("worker {rank}: checked {steps} batches of {BATCH_SIZE}, {:.2?}", looping.elapsed());
    Ok(())
}
