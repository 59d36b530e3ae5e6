//! Splits tables by their books into one folder for each partition, and loads such a folder.
//!
//! `part-N/manifest.json` lists the tables. The one at position `i` has its rows and their ids in
//! `table-i.safetensors`, and unless its book is of ranges, that in `book-i.safetensors`. No name
//! of a table goes into a path.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::connect::ensure_distinct;
use super::{Book, Part};
use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::atomic_file::AtomicFile;
use crate::host::memory;
use crate::host::shared::{SharedMemory, random_token};
use crate::store::{self, Store};
use crate::tensor::Tensor;
use crate::tensor::codec::Storage;
use crate::tensor::files::{self, safetensors};

const MANIFEST: &str = "manifest.json";
const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Versioned {
    #[serde(rename = "rowfeed.partition")]
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(rename = "rowfeed.partition")]
    version: u64,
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

/// A whole table, in which an id is a row number.
pub(crate) struct Whole<'a> {
    pub(crate) name: &'a str,
    pub(crate) rows: &'a Tensor,
    pub(crate) book: &'a Book,
    /// A score for each id, or a row of such scores for each partition.
    pub(crate) hotness: Option<Array<'a>>,
    pub(crate) storage: Option<Storage>,
}

impl Whole<'_> {
    /// The number of partitions that the book names.
    fn partitions(&self) -> Result<usize> {
        let (ids, rows) = (self.book.len(), self.rows.len());
        ensure!(
            ids == rows,
            InvalidArgument,
            "the book covers {ids} ids, but there are {rows} rows"
        );
        if let Book::Ranges(bounds) = self.book {
            return Ok(bounds.len() - 1);
        }
        let mut partitions = 0;
        self.book.scan(0, |_, owner| partitions = partitions.max(owner + 1))?;
        Ok(partitions)
    }

    /// How much `partition` wants each id.
    fn scores(&self, hotness: &Array, partition: usize, partitions: usize) -> Result<Vec<f64>> {
        let (ids, shape) = (self.rows.len(), hotness.shape());
        ensure!(
            shape == [ids] || shape == [partitions, ids],
            InvalidArgument,
            "hotness has shape {shape:?}, but needs [{ids}], or [{partitions}, {ids}] for a row \
             for each partition"
        );
        let mut bytes = memory::zeroed(ids * hotness.dtype().size(), "hotness")?;
        hotness.copy_rows(
            if shape.len() == 1 { 0..ids } else { partition..partition + 1 },
            &mut bytes,
        );
        let read: fn(&[u8]) -> f64 = match hotness.dtype() {
            DType::F32 => |score| bytemuck::pod_read_unaligned::<f32>(score).into(),
            DType::F64 => bytemuck::pod_read_unaligned,
            DType::I32 => |score| bytemuck::pod_read_unaligned::<i32>(score).into(),
            DType::I64 => |score| bytemuck::pod_read_unaligned::<i64>(score) as f64,
            other => {
                let wanted = "float32, float64, int32 or int64";
                return Err(error!(BadDtype, "hotness has dtype {other}, but must be {wanted}"));
            }
        };
        let mut scores = memory::zeroed(ids, "hotness")?;
        for (id, score) in bytes.chunks_exact(hotness.dtype().size()).map(read).enumerate() {
            ensure!(!score.is_nan(), InvalidArgument, "the hotness of id {id} is NaN");
            // Adding zero makes the two zeros tie.
            scores[id] = score + 0.0;
        }
        Ok(scores)
    }

    /// The ids that `partition` owns, ascending, then those that it caches, hottest first.
    fn ids_of(&self, partition: usize, partitions: usize, cache_rows: usize) -> Result<Vec<i64>> {
        let mut ids = memory::zeroed::<i64>(self.rows.len(), "ids")?;
        let (mut owned, mut foreign) = (0, ids.len());
        self.book.scan(0, |id, owner| {
            if owner == partition {
                ids[owned] = id as i64;
                owned += 1;
            } else {
                foreign -= 1;
                ids[foreign] = id as i64;
            }
        })?;
        let mut cached = 0;
        if let Some(hotness) = &self.hotness {
            let scores = self.scores(hotness, partition, partitions)?;
            let hotter = |&a: &i64, &b: &i64| {
                scores[b as usize].total_cmp(&scores[a as usize]).then(a.cmp(&b))
            };
            let others = &mut ids[foreign..];
            cached = cache_rows.min(others.len());
            if cached < others.len() {
                others.select_nth_unstable_by(cached, hotter);
            }
            others[..cached].sort_unstable_by(hotter);
            ids.copy_within(foreign..foreign + cached, owned);
        }
        ids.truncate(owned + cached);
        Ok(ids)
    }

    fn write(&self, ids: &[i64], folder: &Path, position: usize) -> Result<Entry> {
        let mut memory = SharedMemory::new(ids.len() * self.rows.row_bytes())?;
        self.rows.copy_rows(ids, memory.bytes_mut())?;
        let shape = [&[ids.len()], self.rows.row_shape()].concat();
        let rows = Tensor::from_shared(memory, self.rows.dtype(), &shape)?;
        let encode = |storage| rows.encode(storage, |row| ids[row] as usize);
        let (encoded, codec) = self.storage.map_or(Ok(None), encode)?.unzip();
        let ids = Tensor::copy(&Array::from_slice("ids", ids, &[ids.len()]))?;
        files::save(
            &file_of(folder, "table", position),
            encoded.as_ref().unwrap_or(&rows),
            codec.as_ref(),
            Some((safetensors::IDS, &ids)),
        )?;
        let bounds = match self.book {
            Book::Ranges(bounds) => Some(bounds.to_vec()),
            Book::Owners(owners) => {
                files::save(&file_of(folder, "book", position), owners, None, None)?;
                None
            }
        };
        Ok(Entry { name: self.name.into(), bounds })
    }
}

/// Writes all the folders under `root`, which appears whole or not at all. Each partition also
/// gets the `cache_rows` hottest rows of the others, in each table that has a hotness.
pub(crate) fn split(tables: &[Whole], cache_rows: usize, root: &Path) -> Result<()> {
    ensure_distinct(tables.iter().map(|table| table.name))?;
    ensure!(
        cache_rows == 0 || tables.iter().any(|table| table.hotness.is_some()),
        InvalidArgument,
        "cache_rows is {cache_rows}, but no table has a hotness by which to choose them"
    );
    let about = |table: &Whole, error: Error| error.about(format_args!("table '{}'", table.name));
    let mut partitions = 1;
    for table in tables {
        partitions = partitions.max(table.partitions().map_err(|error| about(table, error))?);
    }
    let draft = Draft::create(root)?;
    for partition in 0..partitions {
        let folder = folder_of(&draft.temporary, partition);
        fs::create_dir(&folder).map_err(|cause| unwritable(root, cause))?;
        let entries = tables.iter().enumerate().map(|(position, table)| {
            let ids = table.ids_of(partition, partitions, cache_rows);
            ids.and_then(|ids| table.write(&ids, &folder, position)).map_err(|e| about(table, e))
        });
        let tables = entries.collect::<Result<_>>()?;
        let manifest = Manifest { version: VERSION, partition, partitions, tables };
        let text = serde_json::to_string_pretty(&manifest).expect("plain data serialises") + "\n";
        let mut file = AtomicFile::create(&folder.join(MANIFEST), text.len() as u64)?;
        file.write(text.as_bytes())?;
        file.commit()?;
    }
    draft.publish().map_err(|cause| unwritable(root, cause))
}

fn unwritable(root: &Path, cause: std::io::Error) -> Error {
    Error::io(format_args!("cannot write {}", root.display()), cause)
}

/// A folder that is removed unless it is published.
struct Draft {
    temporary: PathBuf,
    target: PathBuf,
}

impl Draft {
    fn create(root: &Path) -> Result<Self> {
        let vacant =
            fs::read_dir(root).map_or(!root.exists(), |mut entries| entries.next().is_none());
        ensure!(
            vacant,
            Io,
            "cannot write {}: it exists; name a new or empty folder",
            root.display()
        );
        let create = || {
            let target = fs::canonicalize(root).or_else(|_| std::path::absolute(root))?;
            let temporary = target.with_file_name(format!(".rowfeed-{:032x}.tmp", random_token()?));
            fs::create_dir(&temporary)?;
            Ok(Self { temporary, target })
        };
        create().map_err(|cause| unwritable(root, cause))
    }

    fn publish(self) -> std::io::Result<()> {
        File::open(&self.temporary)?.sync_all()?;
        fs::rename(&self.temporary, &self.target)?;
        File::open(self.target.join(".."))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Nothing is there once it is published, and otherwise an earlier error is being reported.
        let _ = fs::remove_dir_all(&self.temporary);
    }
}

/// Maps the tables of one partition under `root`. No other partition's folder need be there.
pub(crate) fn load(root: &Path, partition: usize) -> Result<Vec<Part>> {
    let folder = folder_of(root, partition);
    let path = folder.join(MANIFEST);
    let text = fs::read(&path)
        .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), cause))?;
    let manifest = parse(&text, partition).map_err(|error| error.about(path.display()))?;
    let load = |(position, Entry { name, bounds })| {
        let path = file_of(&folder, "table", position);
        let store = Store::open(&path, None, &store::Options::default())?;
        ensure!(store.has_id_map(), BadFormat, "{} has rows, but not their ids", path.display());
        let book = match bounds {
            Some(bounds) => Book::from_bounds(&bounds),
            None => Book::from_table(files::open(&file_of(&folder, "book", position), None)?.rows),
        };
        let book = book.map_err(|error| error!(BadFormat, "{}: {error}", folder.display()))?;
        Ok(Part { name, store: Arc::new(store), book })
    };
    manifest.tables.into_iter().enumerate().map(load).collect()
}

fn parse(text: &[u8], partition: usize) -> Result<Manifest> {
    let damaged =
        |cause| error!(BadFormat, "it is damaged, or no manifest of a partition ({cause})");
    let Versioned { version } = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(
        version == VERSION,
        BadFormat,
        "it has version {version}, but this rowfeed reads version {VERSION}; upgrade it"
    );
    let manifest: Manifest = serde_json::from_slice(text).map_err(damaged)?;
    let found = manifest.partition;
    ensure!(found == partition, BadFormat, "it is of partition {found}, not of {partition}");
    Ok(manifest)
}
