//! Table files. Each format's reader only says where the rows are; the file is mapped, not loaded.

mod convert;
mod folder;
mod foreign;
mod names;
mod npy;
mod npz;
pub(crate) mod safetensors;
mod save;
mod vectors;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::convert::Conversion;
pub(crate) use self::foreign::git_lfs_pointer;
pub(crate) use self::save::save;
use super::codec::Codec;
use super::shard::{Place, Shard};
use super::{Tensor, row_bytes};
use crate::dtype::DType;
use crate::error::{Error, Kind, Result, ensure, error};
use crate::host::interrupt;
use crate::host::mapped_file::MappedFile;

/// The most bytes in which a .safetensors or .npz file may list its tensors.
const MAX_DIRECTORY: u64 = 16 << 20;
/// The most names that an error lists.
const LISTED: usize = 20;

/// Where a table lies in its file.
pub(crate) struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    /// In the file, or if `deflated`, in what that inflates to.
    offset: usize,
    /// Bytes from the end of one row to the start of the next.
    gap: usize,
    column_major: bool,
    big_endian: bool,
    deflated: Option<npz::Deflated>,
}

impl Layout {
    fn row_major(dtype: DType, shape: Vec<usize>, offset: usize) -> Self {
        Self {
            dtype,
            shape,
            offset,
            gap: 0,
            column_major: false,
            big_endian: false,
            deflated: None,
        }
    }

    /// The bytes in a row, after a check that the table ends within `len` bytes.
    fn row_bytes_within(&self, len: usize) -> Result<usize> {
        let bytes = row_bytes(self.dtype, &self.shape)
            .map_err(|error| Error { kind: Kind::BadFormat, ..error })?;
        let rows = self.shape[0];
        let end = self.offset + rows * bytes;
        ensure!(
            end <= len,
            BadFormat,
            "it is truncated: {rows} rows of {bytes} bytes need {end} bytes, but there are {len}"
        );
        Ok(bytes)
    }

    /// The rows in place, which suits a layout that needs no conversion.
    fn map(&self, file: &Arc<MappedFile>) -> Result<Tensor> {
        let Self { dtype, ref shape, offset, gap, .. } = *self;
        let (bytes, place) =
            (self.row_bytes_within(file.bytes().len())?, Place::File(file.clone()));
        let shard = Shard::within(place, offset, shape[0], bytes, (bytes + gap) as isize)?;
        Tensor::from_shards(dtype, &shape[1..], vec![shard])
    }
}

/// The table in a file, and the id map if a store saved it.
pub(crate) struct Contents {
    pub(crate) rows: Tensor,
    /// With one, the rows are compressed.
    pub(crate) codec: Option<Codec>,
    pub(crate) id2index: Option<Tensor>,
    pub(crate) ids: Option<Tensor>,
}

impl Contents {
    /// The rows; if they are compressed, a decoded copy.
    pub(crate) fn table(self) -> Result<Tensor> {
        match &self.codec {
            None => Ok(self.rows),
            Some(codec) => self.rows.decode(codec),
        }
    }
}

impl From<Tensor> for Contents {
    fn from(rows: Tensor) -> Self {
        Self { rows, codec: None, id2index: None, ids: None }
    }
}

/// Opens a table file, or the shards in a folder or that fit a pattern. `name` picks one tensor of
/// each .safetensors or .npz file.
pub(crate) fn open(path: &Path, name: Option<&str>) -> Result<Contents> {
    if let Some(paths) = folder::shards(path)? {
        return open_shards(&paths, name).map(Contents::from);
    }
    match open_file(path, name)? {
        Opened::Mapped(contents) => Ok(*contents),
        Opened::Unconverted(conversion) => Ok(convert::all(&[conversion])?.remove(0).into()),
    }
}

/// The shards of a folder or a pattern, if they are saved stores with ids. The first one decides.
pub(crate) fn shards_with_ids(path: &Path) -> Result<Option<Vec<PathBuf>>> {
    let has_ids = |paths: &Vec<PathBuf>| match open_file(&paths[0], None) {
        Ok(Opened::Mapped(first)) => first.ids.is_some() || first.id2index.is_some(),
        _ => false,
    };
    Ok(folder::shards(path)?.filter(has_ids))
}

enum Opened {
    Mapped(Box<Contents>),
    Unconverted(Conversion),
}

fn open_file(path: &Path, name: Option<&str>) -> Result<Opened> {
    let file = Arc::new(MappedFile::open(path)?);
    let read = || match layout(file.bytes(), path, name)? {
        None => Ok(Opened::Mapped(safetensors::read(&file, name)?.into())),
        Some(layout) if layout.column_major || layout.big_endian || layout.deflated.is_some() => {
            let len = layout.deflated.as_ref().map_or(file.bytes().len(), |member| member.len);
            let row_bytes = layout.row_bytes_within(len)?;
            Ok(Opened::Unconverted(Conversion { path: path.into(), file, layout, row_bytes }))
        }
        Some(layout) => Ok(Opened::Mapped(Box::new(layout.map(&file)?.into()))),
    };
    read().map_err(|error: Error| error.about(path.display()))
}

fn open_shards(paths: &[PathBuf], name: Option<&str>) -> Result<Tensor> {
    let (mut ready, mut conversions) = (Vec::new(), Vec::new());
    for path in paths {
        interrupt::check()?;
        let stray = "each file must be a shard, unless a pattern like *.npy picks some";
        let explain =
            |error: Error| if has_table_extension(path) { error } else { error.about(stray) };
        match open_file(path, name).map_err(explain)? {
            Opened::Mapped(contents) => {
                ensure!(
                    name.is_some() || (contents.ids.is_none() && contents.id2index.is_none()),
                    InvalidArgument,
                    "{} is a store with an id map, which would be lost; open it as a store, alone \
                     or among others with ids, or pass the name \"rows\" to go by row number",
                    path.display()
                );
                ready.push(Some(contents.table()?));
            }
            Opened::Unconverted(conversion) => {
                ready.push(None);
                conversions.push(conversion);
            }
        }
    }
    let converted = convert::all(&conversions)?;
    let mut converted = converted.iter();
    let parts =
        Vec::from_iter(ready.iter().filter_map(|part| part.as_ref().or_else(|| converted.next())));
    let table = Tensor::concat_named(&parts, |i| paths[i].display().to_string())?;
    folder::ensure_none_is_the_whole(paths, &parts)?;
    Ok(table)
}

/// Where the table is in the `bytes` of the file at `path`, or `None` for a .safetensors file.
pub(crate) fn layout(bytes: &[u8], path: &Path, name: Option<&str>) -> Result<Option<Layout>> {
    let extension = extension(path);
    let unnamed = |layout| {
        ensure!(name.is_none(), InvalidArgument, "only .safetensors and .npz have named tensors");
        Ok(Some(layout))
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
