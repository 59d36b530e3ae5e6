//! Fuzz targets: one test for each parser, with `fuzz` in its name.
//!
//! `cargo test` gives each a few thousand seeded mutations. Under `make fuzz`, libFuzzer drives the
//! same targets, guided by coverage. `seeded` and `guided` are those two drivers, and the other files
//! are targets. This file also has a few helpers that any unit test may use.

mod checkpoints;
mod graphs;
#[cfg(fuzzing)]
mod guided;
mod handles;
mod indexes;
mod kmeans_results;
mod samplers;
#[cfg(not(fuzzing))]
mod seeded;
mod tables;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[cfg(fuzzing)]
use self::guided::drive;
#[cfg(not(fuzzing))]
use self::seeded::drive;
use crate::array::{Array, ArrayMut, byte_size};
use crate::error::{ErrorKind, Result};
use crate::table::Store;

/// Feeds `target` variations of `seeds`, which it must accept. It may refuse any other input, but
/// not by a panic, an internal error or running out of memory.
pub(crate) fn run(seeds: &[Vec<u8>], mut target: impl FnMut(&[u8]) -> Result<()>) {
    seeds.iter().for_each(|seed| target(seed).expect("a seed is valid"));
    drive(seeds, &mut |input| match target(input) {
        Ok(()) => true,
        Err(error) => {
            assert!(!matches!(error.kind, ErrorKind::Internal | ErrorKind::OutOfMemory), "{error}");
            false
        }
    });
}

/// `bytes` with its last four made the CRC-32 of the others, so that a mutation gets past them.
fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    let covered = &bytes[..bytes.len().saturating_sub(4)];
    [covered, &crc32fast::hash(covered).to_le_bytes()].concat()
}

/// Panics unless `outcome` is an error of that kind, whose message has all of `causes` in it.
#[track_caller]
pub(crate) fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, causes: &[&str]) {
    let Err(error) = outcome else { panic!("it succeeded, but must fail with {causes:?}") };
    assert_eq!(error.kind, kind, "{error}");
    assert!(causes.iter().all(|cause| error.message.contains(cause)), "{error}");
}

pub(crate) fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new("tests/data").join(name)).unwrap()
}

/// A folder in memory if there is room for one: a disk would set the pace.
pub(crate) struct TempFolder(tempfile::TempDir);

impl TempFolder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn put(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.path().join(name);
        let file = File::create(&path).unwrap();
        file.write_all_at(bytes, 0).unwrap();
        // Opening a file of this instant would wait for the clock's next tick.
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        path
    }
}

/// Passes `gather` a few ids of the store, one by one, with room for the row. Some are at its ends,
/// so that a bad offset would be followed.
pub(crate) fn read_rows_by(
    store: &Store,
    gather: impl Fn(Array, ArrayMut) -> Result<()>,
) -> Result<()> {
    let shape = [&[1], &store.shape()[1..]].concat();
    let bytes = byte_size(store.dtype(), &shape)?;
    let last = store.len() as i64 - 1;
    if bytes > 1 << 20 {
        return Ok(());
    }
    let mut out = vec![0u8; bytes];
    let outcomes = [0, 1, 2, 7, last / 2, last].map(|id| {
        let out = ArrayMut::from_bytes(&mut out, store.dtype(), &shape)?;
        gather(Array::from_slice("ids", &[id], &[1]), out)
    });
    outcomes
        .into_iter()
        .filter(|row| !matches!(row, Err(e) if e.kind == ErrorKind::BadId))
        .collect()
}

fn read_rows(store: &Store) -> Result<()> {
    read_rows_by(store, |ids, out| store.gather(ids, out))
}
