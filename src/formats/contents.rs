//! Turns the extent that a parser has found into a tensor, after a check that the file holds it.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::host::mapped_file::MappedFile;
use crate::table::{Extent, Place, StoredIds, Tensor, row_bytes};

/// The table in a file, and the id map if a store saved it.
pub(super) struct FileContents {
    pub(super) rows: Tensor,
    pub(super) ids: Option<StoredIds>,
}

/// The bytes of the extent's rows, after a check that they end within `len` bytes.
pub(super) fn bytes_within(extent: &Extent, len: usize) -> Result<usize> {
    let bytes = row_bytes(extent.dtype, &extent.shape)
        .map_err(|error| Error { kind: ErrorKind::BadFormat, ..error })?;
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
pub(super) fn map(file: &Arc<MappedFile>, extent: &Extent) -> Result<Tensor> {
    bytes_within(extent, file.bytes().len())?;
    Tensor::from_extents(&Place::File(file.clone()), std::slice::from_ref(extent))
}
