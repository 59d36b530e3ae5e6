//! Guards the path that an index is written to.
//!
//! A write is refused if it would lose something: a file of rows, another build's write, or a
//! change that was made since this builder read the index.

use std::fs;
use std::path::{Path, PathBuf};

use super::work_folder::WorkFolder;
use crate::comm::Alone;
use crate::error::{Error, Result, ensure};
use crate::formats;
use crate::host::atomic_file::{self, AtomicFile};
use crate::host::mapped_file::FileIdentity;
use crate::index::faiss;

/// While it lives, no other build writes to its path. Rank 0 alone has one.
pub(super) struct OutputPath {
    path: PathBuf,
    /// The file that this builder last read or wrote there, if any.
    pub(super) known: Option<FileIdentity>,
    /// The index's hidden folder, whose lock stands for the index, unless the job holds it anyway.
    _lock: Option<WorkFolder>,
}

/// The absolute path at which a write lands, after any links.
pub(super) fn destination(path: &Path) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "path is empty");
    atomic_file::destination(path)
        .map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
}

impl OutputPath {
    /// `path` is a [`destination`], and `folder` is the job's.
    pub(super) fn claim(
        path: &Path,
        known: Option<FileIdentity>,
        folder: &WorkFolder,
    ) -> Result<Self> {
        // Taking the lock would make any folder that is missing.
        ensure_writable(path)?;
        let lock =
            if folder.is_persistent() { Some(WorkFolder::beside(path, &Alone)?) } else { None };
        let target = Self { path: path.into(), known, _lock: lock };
        target.ensure_current()?;
        Ok(target)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    fn identity(&self) -> Option<FileIdentity> {
        fs::metadata(&self.path).ok().map(FileIdentity::from)
    }

    /// Fails if somebody else has written the file since this builder read or wrote it.
    fn ensure_current(&self) -> Result<()> {
        ensure!(
            self.known.zip(self.identity()).is_none_or(|(known, now)| known == now),
            Io,
            "{} has changed since this builder read or wrote it, and writing would lose that \
             change; write to another path, or open it again with another work folder and add again",
            self.path.display()
        );
        Ok(())
    }

    pub(super) fn commit(&mut self, file: AtomicFile) -> Result<()> {
        // Faiss takes no lock.
        self.ensure_current()?;
        let committed = file.commit();
        // A commit can fail after the file has taken its place.
        self.known = self.identity();
        committed
    }
}

pub(super) fn ensure_writable(path: &Path) -> Result<()> {
    AtomicFile::create(path, 0).map(drop)
}

/// Fails if the file at `path` may be where rows or ids came from.
pub(super) fn ensure_no_rows_at(path: &Path) -> Result<()> {
    formats::ensure_no_rows_at(path, "index", faiss::is_index)
}
