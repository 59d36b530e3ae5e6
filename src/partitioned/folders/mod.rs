//! Splits tables by their books into one folder for each partition, and loads such a folder.
//!
//! `part-N/manifest.json` lists the tables. The one at position `i` has its rows and their ids in
//! `table-i.safetensors`, and unless its book is of ranges, that in `book-i.safetensors`. No name
//! of a table goes into a path.

mod draft;
mod shares;

use std::fs;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use self::draft::Draft;
pub(crate) use self::shares::Whole;
use self::shares::{ById, Share};
use super::connect::ensure_distinct;
use super::{Book, Part};
use crate::array::Array;
use crate::error::{Error, Result, ensure, error};
use crate::formats;
use crate::host::atomic_file::AtomicFile;
use crate::host::shared::SharedMemory;
use crate::host::{descriptor, interrupt};
use crate::table::Tensor;
use crate::table::{Form, Storage, StoredIds};
use crate::table::{Store, StoreOptions};

const MANIFEST: &str = "manifest.json";
const VERSION: u64 = 2;

#[derive(Deserialize)]
struct Versioned {
    #[serde(rename = "rowfeed.partition")]
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(rename = "rowfeed.partition")]
    version: u64,
    /// A checksum of all the folders' contents, so hosts that make the same split get the same.
    /// Version 1 has none.
    split: Option<String>,
    partition: usize,
    partitions: usize,
    tables: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    bounds: Option<Vec<i64>>,
}

fn folder_of(root: &Path, partition: usize) -> PathBuf {
    root.join(format!("part-{partition}"))
}

fn file_of(folder: &Path, kind: &str, position: usize) -> PathBuf {
    folder.join(format!("{kind}-{position}.safetensors"))
}

fn add_to_checksum(checksum: &mut Hasher, bytes: &[u8]) -> Result<()> {
    bytes.chunks(16 << 20).try_for_each(|block| {
        checksum.update(block);
        interrupt::check()
    })
}

/// Writes one partition's files of the table at `position`.
fn write_share(
    table: &Whole,
    share: &Share,
    folder: &Path,
    position: usize,
    checksum: &mut Hasher,
) -> Result<()> {
    let count = share.ids.len();
    let mut memory = SharedMemory::new(count * table.rows.row_bytes())?;
    table.rows.read(&share.rows, Form::Decoded, memory.bytes_mut())?;
    let shape = [&[count], table.rows.row_shape()].concat();
    let storage = table.storage.map_or("", Storage::name);
    let layout = format!("{} {} {shape:?} {storage}", table.name, table.rows.dtype());
    let ids = bytemuck::cast_slice(&share.ids);
    for bytes in [layout.as_bytes(), table.book.bytes(), ids, memory.bytes_mut()] {
        add_to_checksum(checksum, bytes)?;
    }

    let rows = Tensor::from_shared(memory, table.rows.dtype(), &shape)?;
    let rows = rows.stored_as(table.storage, &|row| share.rows[row] as usize)?;
    let ids = StoredIds::Ids(Tensor::copy(&Array::from_slice("ids", &share.ids, &[count]))?);
    formats::save(&file_of(folder, "table", position), &rows, Some(&ids))?;
    match table.book {
        Book::Ranges(_) => Ok(()),
        Book::Owners(owners) => formats::save(&file_of(folder, "book", position), owners, None),
    }
}

impl Entry {
    fn of(table: &Whole) -> Self {
        let bounds = match table.book {
            Book::Ranges(bounds) => Some(bounds.to_vec()),
            Book::Owners(_) => None,
        };
        Self { name: table.name.into(), bounds }
    }
}

impl Manifest {
    fn write(&self, folder: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self).expect("plain data serialises") + "\n";
        let mut file = AtomicFile::create(&folder.join(MANIFEST), text.len() as u64)?;
        file.write(text.as_bytes())?;
        file.commit()
    }
}

/// Writes all the folders under `root`, or none. Each partition also gets the
/// `cache_rows` hottest rows of the others, in each table that has a hotness.
pub(crate) fn split(tables: &[Whole], cache_rows: usize, root: &Path) -> Result<()> {
    ensure_distinct(tables.iter().map(|table| table.name))?;
    ensure!(
        cache_rows == 0 || tables.iter().any(|table| table.hotness.is_some()),
        InvalidArgument,
        "cache_rows is {cache_rows}, but no table has a hotness by which to choose them"
    );
    let about = |table: &Whole, error: Error| error.about(format_args!("table '{}'", table.name));
    let mut partitions = 1;
    let mut sorted = Vec::new();
    for table in tables {
        let by_id = ById::new(table).map_err(|error| about(table, error))?;
        partitions = partitions.max(by_id.partitions()?);
        sorted.push(by_id);
    }

    let draft = Draft::create(root)?;
    let mut checksum = Hasher::new();
    for partition in 0..partitions {
        let folder = folder_of(draft.path(), partition);
        draft.add_folder(&folder)?;
        for (position, by_id) in sorted.iter().enumerate() {
            let share = by_id.share(partition, partitions, cache_rows);
            share
                .and_then(|share| {
                    write_share(by_id.table, &share, &folder, position, &mut checksum)
                })
                .map_err(|error| about(by_id.table, error))?;
        }
    }
    tables.iter().try_for_each(|table| table.rows.ensure_unchanged())?;

    let mut manifest = Manifest {
        version: VERSION,
        split: Some(format!("{:08x}", checksum.finalize())),
        partition: 0,
        partitions,
        tables: tables.iter().map(Entry::of).collect(),
    };
    for partition in 0..partitions {
        manifest.partition = partition;
        manifest.write(&folder_of(draft.path(), partition))?;
    }
    draft.publish()
}

/// Maps the tables of one partition under `root`. No other partition's folder need be there.
pub(crate) fn load(root: &Path, partition: usize) -> Result<Vec<Part>> {
    let folder = folder_of(root, partition);
    let path = folder.join(MANIFEST);
    let text = descriptor::open(|| fs::read(&path))
        .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), cause))?;
    let manifest = parse(&text, partition).map_err(|error| error.about(path.display()))?;
    let load = |(position, Entry { name, bounds })| {
        let path = file_of(&folder, "table", position);
        let store = Store::open(&path, None, &StoreOptions::default())?;
        ensure!(store.has_ids(), BadFormat, "{} has rows, but not their ids", path.display());
        let book = match bounds {
            Some(bounds) => Book::from_bounds(&bounds),
            None => Book::from_table(Tensor::open(&file_of(&folder, "book", position), None)?),
        };
        let book = book.map_err(|error| error!(BadFormat, "{}: {error}", folder.display()))?;
        Ok(Part { name, store, book, split: None })
    };
    let mut parts =
        manifest.tables.into_iter().enumerate().map(load).collect::<Result<Vec<_>>>()?;
    let split = manifest.split.map_or_else(|| identify_version_1(&parts), Ok)?;
    parts.iter_mut().for_each(|part| part.split = Some(split.clone()));
    Ok(parts)
}

/// The books are all that the folders of a split of version 1 have in common.
fn identify_version_1(parts: &[Part]) -> Result<String> {
    let mut checksum = Hasher::new();
    parts.iter().try_for_each(|part| add_to_checksum(&mut checksum, part.book.bytes()))?;
    Ok(format!("{:08x} of version 1", checksum.finalize()))
}

fn parse(text: &[u8], partition: usize) -> Result<Manifest> {
    let damaged =
        |cause| error!(BadFormat, "it is damaged, or no manifest of a partition ({cause})");
    let Versioned { version } = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(
        (1..=VERSION).contains(&version),
        BadFormat,
        "it has version {version}, but this rowfeed reads versions 1 to {VERSION}; upgrade it"
    );
    let manifest: Manifest = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(
        version == 1 || manifest.split.is_some(),
        BadFormat,
        "it is damaged: it names no split"
    );
    let found = manifest.partition;
    ensure!(found == partition, BadFormat, "it is of partition {found}, not of {partition}");
    Ok(manifest)
}
