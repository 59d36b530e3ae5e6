//! Table files. Each format's reader only says where the rows are; the file is mapped, not loaded.

mod folder;
mod foreign;
mod inflate;
mod names;
mod npy;
mod npz;
mod safetensors;
mod save;
mod vectors;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::foreign::git_lfs_pointer;
use self::inflate::DeflatedTable;
pub(crate) use self::save::save;
use crate::error::{Error, Kind, Result, ensure, error};
use crate::host::interrupt;
use crate::host::mapped_file::MappedFile;
use crate::table::{Extent, Place, Store, StoreOptions, StoredIds, Tensor, row_bytes};

/// The most bytes in which a .safetensors or .npz file may list its tensors.
const MAX_DIRECTORY: u64 = 16 << 20;
/// The most names that an error lists.
const LISTED: usize = 20;

/// Where a table lies in its file.
pub(crate) struct Layout {
    /// In the file, or if `deflated`, in what that inflates to.
    extent: Extent,
    deflated: Option<npz::Deflated>,
}

impl From<Extent> for Layout {
    fn from(extent: Extent) -> Self {
        Self { extent, deflated: None }
    }
}

/// The bytes of the extent's rows, after a check that they end within `len` bytes.
fn bytes_within(extent: &Extent, len: usize) -> Result<usize> {
    let bytes = row_bytes(extent.dtype, &extent.shape)
        .map_err(|error| Error { kind: Kind::BadFormat, ..error })?;
    let rows = extent.shape[0];
    let end = extent.offset + rows * bytes;
    ensure!(
        end <= len,
        BadFormat,
        "it is truncated: {rows} rows of {bytes} bytes need {end} bytes, but there are {len}"
    );
    Ok(rows * bytes)
}

/// The rows of an extent of the file, in place.
fn map(file: &Arc<MappedFile>, extent: &Extent) -> Result<Tensor> {
    bytes_within(extent, file.bytes().len())?;
    Tensor::from_extent(Place::File(file.clone()), extent)
}

/// The table in a file, and the id map if a store saved it.
struct Contents {
    rows: Tensor,
    ids: Option<StoredIds>,
}

impl Tensor {
    /// Maps a table file, or the shards in a folder or that fit a pattern. `name` picks one tensor
    /// of each .safetensors or .npz file.
    pub(crate) fn open(path: &Path, name: Option<&str>) -> Result<Self> {
        match folder::shards(path)? {
            Some(paths) => open_shards(&paths, name),
            None => Ok(open_one(path, name)?.rows),
        }
    }
}

impl Store {
    /// [`Tensor::open`] for a store. Saved stores bring their storage, and their ids unless
    /// `options` has a map.
    pub(crate) fn open(path: &Path, name: Option<&str>, options: &StoreOptions) -> Result<Self> {
        let origin = path.display().to_string();
        let Some(paths) = folder::shards(path)? else {
            let Contents { rows, ids } = open_one(path, name)?;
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
    matches!(open_file(path, None), Ok(Opened::Mapped(Contents { ids: Some(_), .. })))
}

enum Opened {
    Mapped(Contents),
    Deflated(DeflatedTable),
}

fn open_one(path: &Path, name: Option<&str>) -> Result<Contents> {
    match open_file(path, name)? {
        Opened::Mapped(contents) => Ok(contents),
        Opened::Deflated(table) => {
            Ok(Contents { rows: inflate::all(&[table])?.remove(0), ids: None })
        }
    }
}

fn open_file(path: &Path, name: Option<&str>) -> Result<Opened> {
    let file = Arc::new(MappedFile::open(path)?);
    let read = || match layout(file.bytes(), path, name)? {
        None => Ok(Opened::Mapped(safetensors::read(&file, name)?)),
        Some(Layout { extent, deflated: None }) => {
            Ok(Opened::Mapped(Contents { rows: map(&file, &extent)?, ids: None }))
        }
        Some(Layout { extent, deflated: Some(member) }) => {
            let bytes = bytes_within(&extent, member.len)?;
            Ok(Opened::Deflated(DeflatedTable { path: path.into(), file, member, extent, bytes }))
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
            Opened::Mapped(contents) => {
                ensure!(
                    name.is_some() || contents.ids.is_none(),
                    InvalidArgument,
                    "{} is a store with an id map, which would be lost; open it as a store, alone \
                     or among others with ids, or pass the name \"rows\" to go by row number",
                    path.display()
                );
                mapped.push(Some(contents.rows));
            }
            Opened::Deflated(table) => {
                mapped.push(None);
                deflated.push(table);
            }
        }
    }
    let inflated = inflate::all(&deflated)?;
    let mut inflated = inflated.iter();
    let parts =
        Vec::from_iter(mapped.iter().filter_map(|part| part.as_ref().or_else(|| inflated.next())));
    let table = Tensor::concat_named(&parts, |i| paths[i].display().to_string())?;
    folder::ensure_none_is_the_whole(paths, &parts)?;
    Ok(table)
}

/// Where the table is in the `bytes` of the file at `path`, or `None` for a .safetensors file.
pub(crate) fn layout(bytes: &[u8], path: &Path, name: Option<&str>) -> Result<Option<Layout>> {
    let extension = extension(path);
    let unnamed = |extent: Extent| {
        ensure!(name.is_none(), InvalidArgument, "only .safetensors and .npz have named tensors");
        Ok(Some(extent.into()))
    };
    if bytes.starts_with(npy::MAGIC) {
        return unnamed(npy::layout(bytes, bytes.len(), (path, None))?);
    }
    // These files can start with anything, so one that is whole is believed.
    let not_vectors = match vectors::layout(bytes, &extension) {
        Some(_) if safetensors::is_valid(bytes) => return Ok(None),
        Some(Ok(layout)) => return unnamed(layout),
        other => other.and_then(Result::err),
    };
    if npz::is_likely(bytes) {
        return npz::layout(bytes, path, name).map(Some);
    }
    if safetensors::is_likely(bytes) && not_vectors.is_none() {
        return Ok(None);
    }
    // The first few bytes of a table may pass for text.
    let foreign = foreign::explain(bytes, path);
    if let Some(error) = foreign.filter(|_| bytes.len() > 8 || !has_table_extension(path)) {
        return Err(error);
    }
    let size = bytes.len();
    Err(match extension.as_str() {
        "safetensors" => return Ok(None),
        "npy" | "npz" => error!(
            BadFormat,
            "it is truncated or no .{extension} file: its {size} bytes have no header"
        ),
        _ if size == 0 && not_vectors.is_none() => error!(BadFormat, "it is empty"),
        _ => not_vectors.or_else(|| vectors::misnamed(bytes)).unwrap_or_else(|| {
            error!(
                BadFormat,
                "the format is not known; use .npy, .npz, .safetensors, .fvecs, .bvecs, .ivecs, \
                 .fbin, .f16bin, .ibin, .u8bin or .i8bin"
            )
        }),
    })
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn has_table_extension(path: &Path) -> bool {
    let extension = extension(path);
    ["npy", "npz", "safetensors"].contains(&extension.as_str()) || vectors::has(&extension)
}

fn ensure_directory_fits(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_DIRECTORY,
        BadFormat,
        "its list of tensors has {bytes} bytes; the limit is {MAX_DIRECTORY}"
    );
    Ok(())
}

/// The error for a file of these tensors, when `name` picks none.
fn not_named(mut names: Vec<impl Ord + std::fmt::Debug>, name: Option<&str>) -> Error {
    let count = names.len();
    names.sort();
    names.truncate(LISTED);
    let pick = "pass the name of one, as in UnifiedTensor(path, name=...) or with --name";
    let wanted = name.map_or(pick.into(), |name| format!("none is {name:?}"));
    error!(InvalidArgument, "it holds {count} tensors, among them {names:?}; {wanted}")
}
