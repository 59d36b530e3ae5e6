//! Opens a table file, a folder of shards or a pattern, as a tensor or a store.
//!
//! Each file is mapped and parsed by itself. The compressed ones among them are then inflated
//! together, and all are joined in the order of their names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::contents::{FileContents, bytes_within, map};
use super::detect::{FileLayout, detect};
use super::extension::has_table_extension;
use super::inflate::{self, DeflatedTable};
use super::{folder, npz, pattern, safetensors};
use crate::error::{Error, Result, ensure};
use crate::host::interrupt;
use crate::host::mapped_file::MappedFile;
use crate::table::{Store, StoreOptions, Tensor};

impl Tensor {
    /// Maps a table file, or the shards in a folder or that fit a pattern. `name` picks one tensor
    /// of each .safetensors or .npz file.
    pub fn open(path: impl AsRef<Path>, name: Option<&str>) -> Result<Self> {
        let path = path.as_ref();
        match pattern::shards(path)? {
            Some(paths) => open_shards(&paths, name),
            None => Ok(open_one(path, name)?.rows),
        }
    }
}

impl Store {
    /// [`Tensor::open`] for a store. Saved stores bring their storage, and their ids unless
    /// `options` has a map.
    pub fn open(
        path: impl AsRef<Path>,
        name: Option<&str>,
        options: &StoreOptions,
    ) -> Result<Self> {
        let path = path.as_ref();
        let origin = path.display().to_string();
        let Some(paths) = pattern::shards(path)? else {
            let FileContents { rows, ids } = open_one(path, name)?;
            if let (Some(saved), Some(wanted)) = (rows.storage(), options.storage) {
                ensure!(
                    saved == wanted,
                    InvalidArgument,
                    "storage is {}, but {origin} holds its rows as {}; open it without a storage",
                    wanted.name(),
                    saved.name()
                );
            }
            return Self::from_saved(&rows, ids, &origin, options);
        };
        if name.is_some() || !has_ids(&paths[0]) {
            return Self::from_saved(&open_shards(&paths, name)?, None, &origin, options);
        }
        let parts = paths.iter().map(|path| Self::open(path, None, &StoreOptions::default()));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Self::concat(&Vec::from_iter(&parts), options).map_err(|error| error.about(origin))
    }
}

/// Whether the file is a saved store with ids.
fn has_ids(path: &Path) -> bool {
    matches!(open_file(path, None), Ok(OpenedFile::Mapped(FileContents { ids: Some(_), .. })))
}

enum OpenedFile {
    Mapped(FileContents),
    Deflated(DeflatedTable),
}

fn open_one(path: &Path, name: Option<&str>) -> Result<FileContents> {
    match open_file(path, name)? {
        OpenedFile::Mapped(contents) => Ok(contents),
        OpenedFile::Deflated(table) => {
            Ok(FileContents { rows: inflate::all(&[table])?.remove(0), ids: None })
        }
    }
}

fn open_file(path: &Path, name: Option<&str>) -> Result<OpenedFile> {
    let file = Arc::new(MappedFile::open(path)?);
    let read = || match detect(file.bytes(), path, name)? {
        FileLayout::Safetensors => Ok(OpenedFile::Mapped(safetensors::read(&file, name)?)),
        FileLayout::InPlace(extent) => {
            Ok(OpenedFile::Mapped(FileContents { rows: map(&file, &extent)?, ids: None }))
        }
        FileLayout::Deflated(extent, member) => {
            let bytes = bytes_within(&extent, member.len)?;
            Ok(OpenedFile::Deflated(DeflatedTable {
                path: path.into(),
                file,
                member,
                extent,
                bytes,
            }))
        }
    };
    read().map_err(|error: Error| error.about(path.display()))
}

fn open_shards(paths: &[PathBuf], name: Option<&str>) -> Result<Tensor> {
    let mut mapped = Vec::new();
    let mut deflated = Vec::new();
    for path in paths {
        interrupt::check()?;
        let stray = "each file must be a shard, unless a pattern like *.npy picks some";
        let explain =
            |error: Error| if has_table_extension(path) { error } else { error.about(stray) };
        match open_file(path, name).map_err(explain)? {
            OpenedFile::Mapped(contents) => {
                ensure!(
                    name.is_some() || contents.ids.is_none(),
                    InvalidArgument,
                    "{} is a store with an id map, which would be lost; open it as a store, alone \
                     or among others with ids, or pass the name \"rows\" to go by row number",
                    path.display()
                );
                mapped.push(Some(contents.rows));
            }
            OpenedFile::Deflated(table) => {
                mapped.push(None);
                deflated.push(table);
            }
        }
    }
    let inflated = inflate::all(&deflated)?;
    let mut inflated = inflated.iter();
    let parts =
        Vec::from_iter(mapped.iter().filter_map(|part| part.as_ref().or_else(|| inflated.next())));
    join_shards(paths, &parts)
}

/// The tables of a folder's files as one, after the checks that need their rows.
pub(crate) fn join_shards(paths: &[PathBuf], parts: &[&Tensor]) -> Result<Tensor> {
    let table = Tensor::concat_named(parts, |i| paths[i].display().to_string())?;
    folder::ensure_none_is_the_whole(paths, parts)?;
    Ok(table)
}

/// The names that pick a tensor of the file. A saved store is one table, and has none.
pub(crate) fn tensor_names(path: &Path) -> Result<Vec<String>> {
    let file = MappedFile::open(path)?;
    match safetensors::names(file.bytes()) {
        Some((names, false)) => Ok(names),
        None if npz::is_likely(file.bytes()) => {
            npz::names(file.bytes()).map_err(|error| error.about(path.display()))
        }
        _ => Ok(Vec::new()),
    }
}
