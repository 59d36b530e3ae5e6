//! Tells a file's format, and has its parser find the rows.
//!
//! The first bytes decide where a format has any, so a wrong extension does no harm. The vector
//! formats have none, and go by their extension.

use std::path::Path;

use super::extension::{NAMED_FORMATS, extension, has_table_extension};
use super::npz::DeflatedMember;
use super::{foreign, npy, npz, safetensors, vectors};
use crate::error::{Result, ensure, error};
use crate::table::Extent;

/// Where a table lies in its file.
pub(super) enum FileLayout {
    InPlace(Extent),
    /// The extent is of what the member inflates to.
    Deflated(Extent, DeflatedMember),
    /// The file may hold a store's ids and codec too, which `safetensors::read` finds.
    Safetensors,
}

/// Whether the file is a table, or may hold one that the Python package reads.
pub(super) fn holds_rows(bytes: &[u8], path: &Path) -> bool {
    npz::is_likely(bytes) || foreign::columnar(bytes).is_some() || detect(bytes, path, None).is_ok()
}

/// Where the table is in the `bytes` of the file at `path`. `name` picks one of several.
pub(super) fn detect(bytes: &[u8], path: &Path, name: Option<&str>) -> Result<FileLayout> {
    let extension = extension(path);
    let unnamed = |extent: Extent| {
        ensure!(name.is_none(), InvalidArgument, "only .safetensors and .npz have named tensors");
        Ok(FileLayout::InPlace(extent))
    };
    if bytes.starts_with(npy::MAGIC) {
        return unnamed(npy::extent(bytes, bytes.len())?);
    }
    // A vector file can start with anything, so one that is whole is believed.
    let vectors_error = match vectors::extent(bytes, &extension) {
        None => None,
        Some(_) if safetensors::is_valid(bytes) => return Ok(FileLayout::Safetensors),
        Some(Ok(extent)) => return unnamed(extent),
        Some(Err(error)) => Some(error),
    };
    if npz::is_likely(bytes) {
        return Ok(match npz::extent(bytes, name)? {
            (extent, None) => FileLayout::InPlace(extent),
            (extent, Some(member)) => FileLayout::Deflated(extent, member),
        });
    }
    if safetensors::is_likely(bytes) && vectors_error.is_none() {
        return Ok(FileLayout::Safetensors);
    }

    // It is no table. What is left is to find the most helpful error.
    let size = bytes.len();
    // The first few bytes of a table may pass for text.
    if (size > 8 || !has_table_extension(path))
        && let Some(error) = foreign::explain(bytes, &extension)
    {
        return Err(error);
    }
    if let Some(error) = vectors_error {
        return Err(error);
    }
    match extension.as_str() {
        // Its parser says what is wrong.
        "safetensors" => Ok(FileLayout::Safetensors),
        known if NAMED_FORMATS.contains(&known) => Err(error!(
            BadFormat,
            "it is truncated or no .{extension} file: its {size} bytes have no header"
        )),
        _ if size == 0 => Err(error!(BadFormat, "it is empty")),
        _ => Err(vectors::misnamed(bytes).unwrap_or_else(|| {
            error!(
                BadFormat,
                "the format is not known; use .npy, .npz, .safetensors, .fvecs, .bvecs, .ivecs, \
                 .fbin, .f16bin, .ibin, .u8bin or .i8bin, or open a file without a header as a \
                 raw one"
            )
        })),
    }
}
