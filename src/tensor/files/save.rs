//! Writes a table to a file, in the format that the name says, without losing anything.

use std::path::Path;

use super::{extension, has_table_extension, npy, npz, safetensors};
use crate::error::{Result, ensure};
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::MappedFile;
use crate::tensor::Tensor;
use crate::tensor::codec::Codec;

/// Saves `rows`, and the id map under its name, atomically. A name that ends in .npy gives a .npy
/// file, and a name of no other known format gives a .safetensors file.
pub(crate) fn save(
    path: &Path,
    rows: &Tensor,
    codec: Option<&Codec>,
    map: Option<(&str, &Tensor)>,
) -> Result<()> {
    let header = header(path, rows, codec, map)
        .map_err(|error| error.about(format_args!("cannot save to {}", path.display())))?;
    let tensors = Vec::from_iter(map.into_iter().map(|(_, ids)| ids).chain([rows]));
    let data: usize = tensors.iter().map(|tensor| tensor.len() * tensor.row_bytes).sum();
    let mut file = AtomicFile::create(path, (header.len() + data) as u64)?;
    file.write(&header)?;
    for tensor in tensors {
        tensor.while_unchanged(|| write_rows(&mut file, tensor))?;
    }
    file.commit()
}

fn header(
    path: &Path,
    rows: &Tensor,
    codec: Option<&Codec>,
    map: Option<(&str, &Tensor)>,
) -> Result<Vec<u8>> {
    const WAY_OUT: &str = "end the name with .safetensors";
    ensure_nothing_else_is_there(path, rows, map.is_some())?;
    let extension = extension(path);
    if extension == "npy" {
        ensure!(map.is_none(), InvalidArgument, "a .npy file cannot hold the ids; {WAY_OUT}");
        ensure!(
            codec.is_none(),
            InvalidArgument,
            "a .npy file cannot say how the rows are compressed; {WAY_OUT}"
        );
        return npy::header(rows.dtype, &rows.shape);
    }
    ensure!(
        extension == "safetensors" || !has_table_extension(path),
        InvalidArgument,
        ".{extension} files are only read; {WAY_OUT} or .npy"
    );
    safetensors::header(rows, codec, map)
}

/// Fails if the file at `path` holds arrays that one table would not take the place of.
fn ensure_nothing_else_is_there(path: &Path, rows: &Tensor, with_map: bool) -> Result<()> {
    // What cannot be read has not been the source of these rows.
    let Ok(old) = MappedFile::open(path) else { return Ok(()) };
    let (count, is_store) = match safetensors::count(old.bytes()) {
        Some(found) => found,
        None => (npz::count(old.bytes()), false),
    };
    // A store's second tensor is its id map, which goes with its rows unless those live on in ours.
    let is_source = rows.files.iter().any(|file| file.identity == old.identity);
    let replaced_whole = count <= 1 || (is_store && (with_map || !is_source));
    ensure!(
        replaced_whole,
        InvalidArgument,
        "it holds {count} arrays, and the others would be lost; save to another name, or delete it"
    );
    Ok(())
}

fn write_rows(file: &mut AtomicFile, tensor: &Tensor) -> Result<()> {
    tensor.shards.iter().try_for_each(|shard| match shard.bytes() {
        Some(bytes) => file.write(bytes),
        None => (0..shard.rows()).try_for_each(|row| file.write(shard.row(row))),
    })
}
