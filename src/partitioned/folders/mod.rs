//! Splits tables by their books into one folder for each partition, and loads such a folder.
//!
//! `part-N/manifest.json` lists the tables. The one at position `i` has its rows and their ids in
//! `table-i.safetensors`, and unless its book is of ranges or a hash, that in `book-i.safetensors`.
//! No name of a table goes into a path.
//!
//! `rows` picks each partition's rows, `manifest` reads and writes the manifest, and `staging` makes
//! the folders appear only once all are complete. `shares` deals them to any number of ranks.

mod manifest;
mod rows;
pub(super) mod shares;
mod staging;

use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use self::manifest::{ManifestTable, PartitionManifest};
pub use self::rows::SplitTable;
use self::rows::{PartitionRows, RowsById};
use self::staging::StagingFolder;
use super::book::{Book, BookForm};
use super::names::{canonical, ensure_distinct};
use super::table::PartitionedTable;
use crate::array::Array;
use crate::error::{Error, Result, ensure, error};
use crate::formats;
use crate::host::interrupt;
use crate::host::shared::SharedMemory;
use crate::table::{Form, Storage, Store, StoreOptions, StoredIds, Tensor};

/// What [`load`] finds.
pub(crate) struct PartitionFolder {
    pub(crate) tables: Vec<PartitionedTable>,
    /// The same in all folders of one split.
    pub(super) split: String,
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
fn write_table(
    table: &SplitTable,
    picked: &PartitionRows,
    folder: &Path,
    position: usize,
    checksum: &mut Hasher,
) -> Result<()> {
    let count = picked.ids.len();
    let mut memory = SharedMemory::new(count * table.rows.row_bytes())?;
    table.rows.read(&picked.rows, Form::Decoded, memory.bytes_mut())?;
    let shape = [&[count], table.rows.row_shape()].concat();
    let storage = table.storage.map_or("", Storage::name);
    let layout = format!("{} {} {shape:?} {storage}", canonical(table.name), table.rows.dtype());
    let ids = bytemuck::cast_slice(&picked.ids);
    let listed = table.book.listed_ids()?;
    let listed = bytemuck::cast_slice(&listed);
    for bytes in [layout.as_bytes(), table.book.bytes(), listed, ids, memory.bytes_mut()] {
        add_to_checksum(checksum, bytes)?;
    }

    let rows = Tensor::from_shared(memory, table.rows.dtype(), &shape)?;
    let rows = rows.stored_as(table.storage, &|row| picked.rows[row] as usize)?;
    let ids = StoredIds::Ids(Tensor::copy(&Array::from_slice("ids", &picked.ids, &[count]))?);
    formats::save(&file_of(folder, "table", position), &rows, Some(&ids))?;
    let path = file_of(folder, "book", position);
    match &table.book.0 {
        BookForm::Ranges(_) | BookForm::Hashed(_) => Ok(()),
        BookForm::Owners(owners) => formats::save(&path, owners, None),
        BookForm::Sparse(owners) => formats::save(&path, owners, owners.stored_ids()?.as_ref()),
    }
}

fn manifest_entry(table: &SplitTable) -> ManifestTable {
    ManifestTable {
        name: canonical(table.name).into(),
        bounds: table.book.bounds().map(Vec::from),
        buckets: match &table.book.0 {
            BookForm::Hashed(buckets) => Some(buckets.to_vec()),
            _ => None,
        },
    }
}

/// The book of the table at `position`.
fn load_book(entry: &ManifestTable, folder: &Path, position: usize) -> Result<Book> {
    let book = match (&entry.bounds, &entry.buckets) {
        (Some(bounds), _) => Book::new_ranges(bounds),
        (None, Some(buckets)) => Book::from_buckets(buckets.clone()),
        (None, None) => {
            let path = file_of(folder, "book", position);
            let owners = Store::open(&path, None, &StoreOptions::default())?;
            match owners.has_ids() {
                true => Book::from_store(owners),
                false => Book::from_tensor(owners.tensor()),
            }
        }
    };
    book.map_err(|error| error!(BadFormat, "{}: {error}", folder.display()))
}

/// Writes all the folders under `root`, or none. Each partition also gets the `cache_rows` hottest
/// rows of the others, in each table that has a hotness.
pub(crate) fn split(tables: &[SplitTable], cache_rows: usize, root: &Path) -> Result<()> {
    ensure_distinct(tables.iter().map(|table| table.name))?;
    ensure!(
        cache_rows == 0 || tables.iter().any(|table| table.hotness.is_some()),
        InvalidArgument,
        "cache_rows is {cache_rows}, but no table has a hotness by which to choose them"
    );
    let about =
        |table: &SplitTable, error: Error| error.about(format_args!("table '{}'", table.name));
    let mut partitions = 1;
    let mut sorted = Vec::new();
    for table in tables {
        sorted.push(RowsById::new(table).map_err(|error| about(table, error))?);
        partitions = partitions.max(table.book.partitions()?);
    }

    let staging = StagingFolder::create(root)?;
    let mut checksum = Hasher::new();
    for partition in 0..partitions {
        let folder = folder_of(staging.path(), partition);
        staging.add_folder(&folder)?;
        for (position, by_id) in sorted.iter().enumerate() {
            by_id
                .rows_of(partition, partitions, cache_rows)
                .and_then(|picked| {
                    write_table(by_id.table, &picked, &folder, position, &mut checksum)
                })
                .map_err(|error| about(by_id.table, error))?;
        }
    }
    for table in tables {
        table.rows.ensure_unchanged()?;
    }

    let mut manifest = PartitionManifest {
        version: manifest::version_for(tables.iter().map(|table| table.book)),
        split: Some(format!("{:08x}", checksum.finalize())),
        partition: 0,
        partitions,
        tables: tables.iter().map(manifest_entry).collect(),
    };
    for partition in 0..partitions {
        manifest.partition = partition;
        manifest.write(&folder_of(staging.path(), partition))?;
    }
    staging.publish()
}

/// Maps the tables of one partition under `root`. No other partition's folder need be there.
pub(crate) fn load(root: &Path, partition: usize) -> Result<PartitionFolder> {
    let folder = folder_of(root, partition);
    let manifest = PartitionManifest::read(&folder, partition)?;
    let mut tables = Vec::new();
    for (position, entry) in manifest.tables.iter().enumerate() {
        let path = file_of(&folder, "table", position);
        let store = Store::open(&path, None, &StoreOptions::default())?;
        ensure!(store.has_ids(), BadFormat, "{} has rows, but not their ids", path.display());
        let book = load_book(entry, &folder, position)?;
        tables.push(PartitionedTable::new(&entry.name, store, book));
    }
    let split = match manifest.split {
        Some(split) => split,
        None => identify_version_1(&tables)?,
    };
    Ok(PartitionFolder { tables, split })
}

/// The books are all that the folders of a split of version 1 have in common.
fn identify_version_1(tables: &[PartitionedTable]) -> Result<String> {
    let mut checksum = Hasher::new();
    for table in tables {
        add_to_checksum(&mut checksum, table.book.bytes())?;
    }
    Ok(format!("{:08x} of version 1", checksum.finalize()))
}

#[cfg(test)]
mod tests;
