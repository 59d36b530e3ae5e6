//! Writes a table to a file, in the format that the name says, without losing anything.
//!
//! A format that cannot hold the ids or the codec is refused, and so is replacing a file that holds
//! other arrays. The rows are written a block at a time.

use std::path::Path;

use super::extension::{extension, has_table_extension};
use super::{npy, npz, safetensors};
use crate::error::{Result, ensure};
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::MappedFile;
use crate::table::{Form, Store, StoredIds, Table};

impl Store {
    /// Writes the rows and the id map. The file appears whole and durable, or the old one stays.
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        save(path, self, self.stored_ids()?.as_ref())
    }
}

/// Saves `rows` as they are stored, with those ids, atomically. A name that ends in .npy gives a
/// .npy file, and a name of no other known format gives a .safetensors file.
pub(crate) fn save(path: &Path, rows: &Table, ids: Option<&StoredIds>) -> Result<()> {
    let header = header(path, rows, ids)
        .map_err(|error| error.about(format_args!("cannot save to {}", path.display())))?;
    let id_map = ids.map(|(StoredIds::Id2Index(map) | StoredIds::Ids(map))| &**map);
    let tables = Vec::from_iter(id_map.into_iter().chain([rows]));
    let data: usize = tables.iter().map(|one| one.len() * one.row_bytes_as(Form::Stored)).sum();
    let mut file = AtomicFile::create(path, (header.len() + data) as u64)?;
    file.write(&header)?;
    for table in tables {
        table.scan(&mut |block| file.write(block))?;
    }
    file.commit()
}

fn header(path: &Path, rows: &Table, ids: Option<&StoredIds>) -> Result<Vec<u8>> {
    const WAY_OUT: &str = "end the name with .safetensors";
    ensure_nothing_else_is_there(path, rows, ids.is_some())?;
    let extension = extension(path);
    if extension == "npy" {
        ensure!(ids.is_none(), InvalidArgument, "a .npy file cannot hold the ids; {WAY_OUT}");
        ensure!(
            rows.codec().is_none(),
            InvalidArgument,
            "a .npy file cannot say how the rows are compressed; {WAY_OUT}"
        );
        return npy::header(rows.dtype(), rows.shape());
    }
    ensure!(
        extension == "safetensors" || !has_table_extension(path),
        InvalidArgument,
        ".{extension} files are only read; {WAY_OUT} or .npy"
    );
    safetensors::header(rows, ids)
}

/// Fails if the file at `path` holds arrays that one table would not take the place of.
fn ensure_nothing_else_is_there(path: &Path, rows: &Table, with_map: bool) -> Result<()> {
    // What cannot be read has not been the source of these rows.
    let Ok(old) = MappedFile::open(path) else { return Ok(()) };
    let (count, is_store) = match safetensors::count(old.bytes()) {
        Some(found) => found,
        None => (npz::count(old.bytes()), false),
    };
    // A store's second tensor is its id map, which goes with its rows unless those live on in ours.
    let is_source = rows.reads_file(&old);
    let replaced_whole = count <= 1 || (is_store && (with_map || !is_source));
    ensure!(
        replaced_whole,
        InvalidArgument,
        "it holds {count} arrays, and the others would be lost; save to another name, or delete it"
    );
    Ok(())
}
