//! Streams rows of unknown count to a table file.
//!
//! Room for the header comes first, and the rows are appended. The finish adds any ids, writes the
//! real header, and only then gives the file its name.

use std::path::{Path, PathBuf};

use super::header::FileHeader;
use super::save::{self, ensure_nothing_else_is_there};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::atomic_file::AtomicFile;
use crate::host::fork::Process;
use crate::host::parallel;
use crate::host::shared::SharedMemory;
use crate::table::{Form, Storage, Store, Tensor};

/// Bytes of rows that are compressed at a time.
const COMPRESSED_BYTES: usize = 16 << 20;

/// Streams rows to a `.npy` or `.safetensors` file, without knowing their count. The file appears
/// at [`finish`](Self::finish). A writer that is dropped before then leaves nothing.
///
/// ```
/// use rowfeed::{DType, TableWriter, Tensor};
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("rows.npy");
/// let mut writer = TableWriter::new(&path, DType::F32, &[2], None)?;
/// for _ in 0..3 {
///     writer.append(&Tensor::from_owner(vec![0.5f32; 10], &[5, 2])?)?;
/// }
/// writer.finish(None)?;
/// assert_eq!(Tensor::open(&path, None)?.shape(), [15, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TableWriter {
    path: PathBuf,
    /// A table of no rows, with the dtype, the shape of row and the storage of the file.
    model: Tensor,
    header_bytes: usize,
    rows: usize,
    /// `None` once it is finished, or a write has failed.
    file: Option<AtomicFile>,
    owner: Process,
}

impl TableWriter {
    /// Starts a file of rows with that dtype and shape. With a `storage`, they are compressed.
    pub fn new(
        path: impl AsRef<Path>,
        dtype: DType,
        row_shape: &[usize],
        storage: Option<Storage>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let empty = Tensor::from_shared(SharedMemory::new(0)?, dtype, &[&[0], row_shape].concat())?;
        let model = empty.stored_as(storage, &|row| row)?;
        let room = ensure_nothing_else_is_there(path, &model, false)
            .and_then(|()| FileHeader::of(&model, None).room(path))
            .map_err(|error| save::failed(path, error))?;
        let mut file = AtomicFile::create(path, room as u64)?;
        file.write(&vec![0; room])?;
        let owner = Process::current();
        Ok(Self { path: path.into(), model, header_bytes: room, rows: 0, file: Some(file), owner })
    }

    fn ensure_open(&self) -> Result<()> {
        ensure!(
            self.owner == Process::current(),
            InvalidArgument,
            "a writer works only in the process that made it, not in a forked child"
        );
        ensure!(self.file.is_some(), InvalidArgument, "the writer has finished or failed");
        Ok(())
    }

    /// Adds rows. Those of the wrong dtype or shape change nothing. After any other failure the
    /// file is gone.
    pub fn append(&mut self, rows: &Tensor) -> Result<()> {
        self.ensure_open()?;
        if rows.is_empty() {
            return Ok(());
        }
        ensure!(
            rows.dtype() == self.model.dtype(),
            BadDtype,
            "rows has dtype {}, but the file has {}",
            rows.dtype(),
            self.model.dtype()
        );
        ensure!(
            rows.row_shape() == self.model.row_shape(),
            InvalidArgument,
            "rows has shape {:?}, but the file's rows have shape {:?}",
            rows.shape(),
            self.model.row_shape()
        );
        let mut file = self.file.take().expect("checked above");
        file.ensure_room(rows.len().saturating_mul(self.model.row_bytes_as(Form::Stored)))?;
        self.write_rows(rows, &mut |block| file.write(block))?;
        self.rows += rows.len();
        self.file = Some(file);
        Ok(())
    }

    fn write_rows(&self, rows: &Tensor, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let storage = self.model.storage();
        if storage.is_none() {
            return rows.scan(Form::Decoded, write);
        }
        if storage == rows.storage() {
            return rows.scan(Form::Stored, write);
        }
        for block in parallel::ranges(rows.len(), COMPRESSED_BYTES.div_ceil(rows.row_bytes())) {
            let first = self.rows + block.start;
            let block = rows.slice(block.start as i64..block.end as i64)?;
            block.stored_as(storage, &|row| first + row)?.scan(Form::Stored, write)?;
        }
        Ok(())
    }

    /// Gives the file its name. With `ids_from`, a store of as many rows, it gets that store's ids.
    pub fn finish(&mut self, ids_from: Option<&Store>) -> Result<()> {
        self.ensure_open()?;
        let failed = |error: Error| save::failed(&self.path, error);
        if let Some(count) = ids_from.map(|store| store.len()).filter(|&count| count != self.rows) {
            let rows = self.rows;
            return Err(failed(error!(InvalidArgument, "there are {count} ids, but {rows} rows")));
        }
        let ids = ids_from.map_or(Ok(None), |store| store.stored_ids())?;
        let mut header = FileHeader::of(&self.model, ids.as_ref());
        header.shape[0] = self.rows;
        header.streamed_into = Some(self.header_bytes);
        let header_bytes = header.bytes(&self.path).map_err(failed)?;

        let mut file = self.file.take().expect("checked above");
        for (_, part) in header.ids {
            file.ensure_room(part.len() * part.row_bytes())?;
            part.scan(Form::Stored, &mut |block| file.write(block))?;
        }
        file.rewrite_start(&header_bytes)?;
        file.commit()
    }
}

impl Drop for TableWriter {
    fn drop(&mut self) {
        // A forked child would write the parent's buffer a second time, or delete its file.
        if self.owner != Process::current() {
            std::mem::forget(self.file.take());
        }
    }
}
