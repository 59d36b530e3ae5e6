//! Writes a table to a file, without losing anything.
//!
//! Replacing a file that holds other arrays is refused. The rows are written a block at a time.

use std::path::Path;

use super::header::FileHeader;
use super::{npz, safetensors};
use crate::error::{Error, Result, ensure};
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::MappedFile;
use crate::table::{Form, Store, StoredIds, Table};

impl Store {
    /// Writes the rows and the id map. The file appears whole and durable, or the old one stays.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        save(path, self, self.stored_ids()?.as_ref())
    }
}

/// Saves `rows` as they are stored, with those ids, atomically.
pub(crate) fn save(path: &Path, rows: &Table, ids: Option<&StoredIds>) -> Result<()> {
    let contents = FileHeader::of(rows, ids);
    let header = ensure_nothing_else_is_there(path, rows, ids.is_some())
        .and_then(|()| contents.bytes(path))
        .map_err(|error| failed(path, error))?;
    let tables = Vec::from_iter(contents.ids.iter().map(|&(_, ids)| &**ids).chain([rows]));
    let data: usize = tables.iter().map(|one| one.len() * one.row_bytes_as(Form::Stored)).sum();
    let mut file = AtomicFile::create(path, (header.len() + data) as u64)?;
    file.write(&header)?;
    for table in tables {
        table.scan(Form::Stored, &mut |block| file.write(block))?;
    }
    file.commit()
}

pub(super) fn failed(path: &Path, error: Error) -> Error {
    error.about(format_args!("cannot save to {}", path.display()))
}

/// Fails if the file at `path` holds arrays that one table would not take the place of.
pub(super) fn ensure_nothing_else_is_there(
    path: &Path,
    rows: &Table,
    with_map: bool,
) -> Result<()> {
    // What cannot be read has not been the source of these rows.
    let Ok(old) = MappedFile::open(path) else { return Ok(()) };
    let (count, is_store) = match safetensors::names(old.bytes()) {
        Some((names, is_store)) => (names.len(), is_store),
        None => (npz::count(old.bytes()), false),
    };
    // A store's other tensors are its ids, which go with its rows unless those live on in ours.
    let is_source = rows.reads_file(&old);
    let replaced_whole = count <= 1 || (is_store && (with_map || !is_source));
    ensure!(
        replaced_whole,
        InvalidArgument,
        "it holds {count} arrays, and the others would be lost; save to another name, or delete it"
    );
    Ok(())
}
