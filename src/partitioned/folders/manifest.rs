//! `manifest.json`, which says what a partition's folder holds and which split it belongs to.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure, error};
use crate::host::atomic_file::AtomicFile;
use crate::host::descriptor;
use crate::partitioned::book::Book;

const FILE_NAME: &str = "manifest.json";
const VERSION: u64 = 3;

/// All that can be read of a later version.
#[derive(Deserialize)]
struct ManifestVersion {
    #[serde(rename = "rowfeed.partition")]
    version: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PartitionManifest {
    #[serde(rename = "rowfeed.partition")]
    pub(super) version: u64,
    /// A checksum of all the folders' contents, so hosts that make the same split get the same.
    /// Version 1 has none.
    pub(super) split: Option<String>,
    pub(super) partition: usize,
    pub(super) partitions: usize,
    pub(super) tables: Vec<ManifestTable>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ManifestTable {
    pub(super) name: String,
    /// Those of its book, if that is of ranges.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bounds: Option<Vec<i64>>,
    /// The owner of each bucket of its book, if that is a hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) buckets: Option<Vec<u32>>,
}

/// The oldest version that has all these kinds of book, so that older releases open what they can.
pub(super) fn version_for<'a>(mut books: impl Iterator<Item = &'a Book>) -> u64 {
    if books.all(|book| book.ids_from_zero().is_some()) { 2 } else { VERSION }
}

impl PartitionManifest {
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self).expect("plain data serialises") + "\n";
        let mut file = AtomicFile::create(&folder.join(FILE_NAME), text.len() as u64)?;
        file.write(text.as_bytes())?;
        file.commit()
    }

    /// The manifest in `folder`, which must be that of `partition`.
    pub(super) fn read(folder: &Path, partition: usize) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let text = descriptor::open(|| fs::read(&path))
            .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), cause))?;
        parse(&text, partition).map_err(|error| error.about(path.display()))
    }
}

fn parse(text: &[u8], partition: usize) -> Result<PartitionManifest> {
    let damaged =
        |cause| error!(BadFormat, "it is damaged, or no manifest of a partition ({cause})");
    let ManifestVersion { version } = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(
        (1..=VERSION).contains(&version),
        BadFormat,
        "it has version {version}, but this rowfeed reads versions 1 to {VERSION}; upgrade it"
    );
    let manifest: PartitionManifest = serde_json::from_slice(text).map_err(damaged)?;
    ensure!(
        version == 1 || manifest.split.is_some(),
        BadFormat,
        "it is damaged: it names no split"
    );
    let found = manifest.partition;
    ensure!(found == partition, BadFormat, "it is of partition {found}, not of {partition}");
    Ok(manifest)
}
