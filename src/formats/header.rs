//! The header of a file that rowfeed writes, in the format that the file's name says.
//!
//! A name that ends in .npy gives a .npy file, and a name of no other known format gives a
//! .safetensors file. A format that cannot hold the ids or the codec is refused.

use std::path::Path;

use super::extension::{extension, has_table_extension};
use super::npy;
use super::safetensors::{self, TensorEntry};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::table::{Codec, StoredIds, Table, Tensor};

const WAY_OUT: &str = "end the name with .safetensors";

pub(super) struct FileHeader<'a> {
    /// Of the rows as they are stored.
    dtype: DType,
    pub(super) shape: Vec<usize>,
    codec: Option<&'a Codec>,
    /// The tensors that hold the ids, with their names, in the order of the file.
    pub(super) ids: Vec<(&'static str, &'a Tensor)>,
    /// For rows that were streamed, the bytes that were left for the header. The ids then follow the
    /// rows. Otherwise they come first.
    pub(super) streamed_into: Option<usize>,
}

impl<'a> FileHeader<'a> {
    pub(super) fn of(rows: &'a Table, ids: Option<&'a StoredIds>) -> Self {
        let (dtype, shape) = rows.stored_layout();
        let ids = ids.map(safetensors::id_tensors).unwrap_or_default();
        Self { dtype, shape, codec: rows.codec(), ids, streamed_into: None }
    }

    /// Enough bytes for the header with any count of rows, and any ids.
    pub(super) fn room(mut self, path: &Path) -> Result<usize> {
        // That of a .safetensors file is padded to a page, of which it needs less than half.
        if extension(path) == "npy" {
            self.shape[0] = usize::MAX;
        }
        Ok(self.bytes(path)?.len())
    }

    pub(super) fn bytes(&self, path: &Path) -> Result<Vec<u8>> {
        let extension = extension(path);
        if extension == "npy" {
            ensure!(
                self.ids.is_empty(),
                InvalidArgument,
                "a .npy file cannot hold the ids; {WAY_OUT}"
            );
            ensure!(
                self.codec.is_none(),
                InvalidArgument,
                "a .npy file cannot say how the rows are compressed; {WAY_OUT}"
            );
            return npy::header(self.dtype, &self.shape, self.streamed_into.unwrap_or(0));
        }
        ensure!(
            extension == "safetensors" || !has_table_extension(path),
            InvalidArgument,
            ".{extension} files are only read; {WAY_OUT} or .npy"
        );
        let entry = |&(name, ids): &(_, &'a Tensor)| TensorEntry {
            name,
            dtype: ids.dtype(),
            shape: ids.shape(),
        };
        let mut entries = Vec::from_iter(self.ids.iter().map(entry));
        let rows = TensorEntry { name: safetensors::ROWS, dtype: self.dtype, shape: &self.shape };
        entries.insert(if self.streamed_into.is_some() { 0 } else { entries.len() }, rows);
        let header = safetensors::header(&entries, self.codec)?;
        assert!(self.streamed_into.is_none_or(|room| room == header.len()));
        Ok(header)
    }
}
