//! The temporary folder in which a split is written until it is complete.
//!
//! A new target appears by one rename. A folder that exists is never replaced: it may be private, a
//! mount point or someone's working folder. The staging folder then lies inside it, so nobody can
//! read the one who could not read the other, and the partitions move up at the end.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, ensure};
use crate::host::token::random_token;
use crate::host::{atomic_file, descriptor};

/// A folder that is removed unless it is published.
pub(super) struct StagingFolder<'a> {
    /// As the caller named it.
    root: &'a Path,
    target: PathBuf,
    temporary: PathBuf,
}

fn unwritable(root: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", root.display()), cause)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    descriptor::open(|| fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect())
}

/// Fails unless `target` is absent, or holds nothing but staging folders, as a killed split leaves.
fn ensure_vacant(root: &Path, target: &Path) -> Result<()> {
    let vacant = match entries(target) {
        Ok(paths) => paths.iter().all(|path| atomic_file::is_temporary(path)),
        Err(_) => !target.exists(),
    };
    ensure!(vacant, Io, "cannot write {}: it exists; name a new or empty folder", root.display());
    Ok(())
}

fn sync(folder: &Path) -> io::Result<()> {
    descriptor::open(|| File::open(folder))?.sync_all()
}

impl<'a> StagingFolder<'a> {
    pub(super) fn create(root: &'a Path) -> Result<Self> {
        // With a slash at its end, a link to nothing would not be seen as a link.
        let plain = PathBuf::from_iter(root.components());
        let target = atomic_file::destination(&plain).map_err(|cause| unwritable(root, cause))?;
        ensure_vacant(root, &target)?;
        let create = || {
            let name = format!(".rowfeed-{:032x}.tmp", random_token()?);
            let temporary = match target.exists() {
                true => target.join(name),
                false => target.with_file_name(name),
            };
            fs::create_dir(&temporary).map(|()| temporary)
        };
        let temporary = create().map_err(|cause| unwritable(root, cause))?;
        Ok(Self { root, target, temporary })
    }

    pub(super) fn path(&self) -> &Path {
        &self.temporary
    }

    pub(super) fn add_folder(&self, folder: &Path) -> Result<()> {
        fs::create_dir(folder).map_err(|cause| unwritable(self.root, cause))
    }

    pub(super) fn publish(self) -> Result<()> {
        ensure_vacant(self.root, &self.target)?;
        let published = if self.target.exists() { self.move_contents() } else { self.rename() };
        published.map_err(|cause| unwritable(self.root, cause))
    }

    fn rename(&self) -> io::Result<()> {
        sync(&self.temporary)?;
        fs::rename(&self.temporary, &self.target)?;
        sync(&self.target.join(".."))
    }

    /// Moves all of the partitions' folders, or none.
    fn move_contents(&self) -> io::Result<()> {
        let mut folders = entries(&self.temporary)?;
        // Of two splits that end together, the second then fails at its first move.
        folders.sort_unstable();
        let published = |folder: &Path| self.target.join(folder.file_name().unwrap_or_default());
        for (moved, folder) in folders.iter().enumerate() {
            if let Err(cause) = fs::rename(folder, published(folder)) {
                for folder in &folders[..moved] {
                    // The first failure is the one worth reporting.
                    let _ = fs::rename(published(folder), folder);
                }
                return Err(cause);
            }
        }
        sync(&self.target)
    }
}

impl Drop for StagingFolder<'_> {
    fn drop(&mut self) {
        // Nothing is in it once it is published, and otherwise an earlier error is being reported.
        let _ = descriptor::open(|| fs::remove_dir_all(&self.temporary));
    }
}
