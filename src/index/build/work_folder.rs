//! The work folder, which all ranks share and one job holds at a time.
//!
//! A *manifest* names the settings and inputs of a stage, so that an error can say what differs.
//! A *checkpoint* is a result. One that is damaged, or has another key, counts as absent and is
//! made again. So the lock only saves two jobs from repeating and disturbing each other's work:
//! they could not corrupt the folder without it.
//!
//! Blocks hold rows, and are written before anybody has said who is to read the index. So a new
//! folder is its owner's alone.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::manifest::StageManifest;
use super::record::{self, RecordFile, RecordKey, RecordWriter, WriteContents};
use crate::comm::Communicator;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::host::access::FilePermissions;
use crate::host::atomic_file::{self, AtomicFile};
use crate::host::descriptor;
use crate::host::lease::FileLock;
use crate::host::log::fallback;
use crate::host::mapped_file::MappedFile;
use crate::host::token::random_token;

/// Our files keep to a folder of this name, so that none of the user's can be taken for one.
const FOLDER_NAME: &str = "index-build";
const LOCK: &str = "lock";
/// A symbolic link to the temporary name of the index that is being written.
const WRITING: &str = "writing";
/// How the names of the merge's own files start.
pub(super) const MERGED: &str = "merged";

pub(super) struct WorkFolder {
    path: PathBuf,
    /// If not, it holds only the blocks of one call, and goes when that ends.
    persistent: bool,
    /// Whether this is rank 0, which holds the lock and writes all but the blocks.
    is_owner: bool,
    hold: Option<FileLock>,
}

impl WorkFolder {
    /// Collective, like [`Self::beside`].
    pub(super) fn within(work_dir: &Path, comm: &dyn Communicator) -> Result<Self> {
        Self::enter(work_dir.join(FOLDER_NAME), true, comm)
    }

    /// A temporary one. Its name follows from the index's, so a rerun clears what a kill has left.
    pub(super) fn beside(index: &Path, comm: &dyn Communicator) -> Result<Self> {
        let name = crc32fast::hash(index.file_name().unwrap_or_default().as_bytes());
        Self::enter(index.with_file_name(format!(".rowfeed-{FOLDER_NAME}-{name:08x}")), false, comm)
    }

    fn enter(path: PathBuf, persistent: bool, comm: &dyn Communicator) -> Result<Self> {
        let mut folder = Self { path, persistent, is_owner: false, hold: None };
        let token = if comm.rank() == 0 { folder.take(comm.size() > 1) } else { Ok(0) };
        let token = comm.share(token)?[0].to_le_bytes();
        let read_token = || descriptor::open(|| fs::read(folder.file(LOCK)));
        let shared = folder.is_owner || read_token().is_ok_and(|read| read == token);
        let ensure_shared = || {
            ensure!(
                shared,
                InvalidArgument,
                "{} is not the folder that rank 0 sees; all ranks must share it",
                folder.display_name()
            );
            Ok(())
        };
        comm.agree(ensure_shared())?;
        Ok(folder)
    }

    /// Returns a token, which is in the lock file if `others` are to look for it.
    fn take(&mut self, others: bool) -> Result<u128> {
        let display_name = self.display_name();
        let failed = |cause| Error::io(format_args!("cannot use the folder {display_name}"), cause);
        let lock = descriptor::open(|| self.lock()).map_err(failed)?;
        let lock = lock.ok_or_else(|| match self.persistent {
            true => error!(
                Io,
                "another job is using {display_name}; wait for it to end, or use another folder"
            ),
            false => error!(
                Io,
                "another job is using {display_name} to write the same index; wait for it to end"
            ),
        })?;
        self.is_owner = true;
        self.clean_up().map_err(failed)?;
        let token = random_token().map_err(failed)?;
        if others {
            lock.write_all_at(&token.to_le_bytes(), 0).map_err(failed)?;
        }
        Ok(token)
    }

    /// The lock file, or nothing if another job has it.
    fn lock(&mut self) -> io::Result<Option<File>> {
        // Everything in a temporary folder gets deleted.
        if !self.persistent && self.path.is_symlink() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let file = match self.open_lock_file() {
            // A job that was just ending has deleted its temporary folder between our steps.
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists
                ) && !self.persistent
                    && !self.path.is_file() =>
            {
                return Ok(None);
            }
            file => file?,
        };
        match FileLock::exclusive(&file) {
            Ok(None) => return Ok(None),
            Ok(hold) => self.hold = hold,
            // The file system has no locks, or no shared mappings.
            Err(cause)
                if matches!(
                    cause.raw_os_error(),
                    Some(libc::ENOLCK | libc::ENOSYS | libc::EOPNOTSUPP | libc::ENODEV)
                ) =>
            {
                fallback!(
                    "cannot lock {} ({cause}), so two jobs there could repeat each other's work",
                    self.display_name()
                );
            }
            Err(cause) => return Err(cause),
        }
        // A job that was just ending may have deleted the file that we locked.
        let ours = file.metadata()?.ino();
        Ok(fs::metadata(self.file(LOCK)).is_ok_and(|named| named.ino() == ours).then_some(file))
    }

    /// Makes the folder and that file, if they are not there.
    fn open_lock_file(&self) -> io::Result<File> {
        let new: Vec<_> = self.path.ancestors().take_while(|folder| !folder.exists()).collect();
        if let Some(parent) = self.path.parent() {
            fs::create_dir_all(parent)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        for parent in new.iter().filter(|_| self.persistent).filter_map(|folder| folder.parent()) {
            File::open(parent)?.sync_all()?;
        }
        File::options().read(true).write(true).create(true).truncate(false).open(self.file(LOCK))
    }

    /// Deletes what no later call has a use for, and what a killed job has left half done.
    fn clean_up(&self) -> io::Result<()> {
        if let Ok(unfinished) = fs::read_link(self.file(WRITING))
            && atomic_file::is_temporary(&unfinished)
        {
            // It is there only if the job was killed.
            fs::remove_file(unfinished).ok();
        }
        for entry in descriptor::open(|| fs::read_dir(&self.path))? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let spent = name == WRITING || name.starts_with(MERGED) || !self.persistent;
            if name != LOCK && (spent || atomic_file::is_temporary(&path)) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// If others may enter the folder but not all may read the file at `index`, the folder gets
    /// that file's access. That is for a folder that was there already.
    pub(super) fn restrict_to_readers_of(&self, index: &Path) -> Result<()> {
        let restrict = || {
            let folder = descriptor::open(|| File::open(&self.path))?;
            let metadata = folder.metadata()?;
            let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
            let is_open = metadata.mode() & 0o077 != 0;
            let is_private = fs::metadata(index).is_ok_and(|file| file.mode() & 0o044 != 0o044);
            if self.is_owner
                && is_ours
                && is_open
                && is_private
                && let Some(access) = FilePermissions::of(index)?
            {
                access.give_to(&folder)?;
            }
            Ok(())
        };
        restrict().map_err(|cause| {
            Error::io(format_args!("cannot make {} private", self.display_name()), cause)
        })
    }

    /// Notes the temporary name of `file`, for [`Self::clean_up`]. Some file systems have no links.
    pub(super) fn note_temporary(&self, file: &AtomicFile) {
        std::os::unix::fs::symlink(file.temporary(), self.file(WRITING)).ok();
    }

    /// Its path as the user knows it.
    pub(super) fn display_name(&self) -> String {
        self.path.parent().filter(|_| self.persistent).unwrap_or(&self.path).display().to_string()
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn record_file(&self, name: &str, key: RecordKey) -> RecordFile {
        RecordFile {
            path: self.file(name),
            key,
            durable: self.persistent && !name.starts_with(MERGED),
        }
    }

    pub(super) fn is_persistent(&self) -> bool {
        self.persistent
    }

    /// Whether the name of any file starts so.
    pub(super) fn has_any(&self, prefix: &str) -> bool {
        let mut entries =
            descriptor::open(|| fs::read_dir(&self.path)).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
    }

    /// What `read` makes of the file of that name, if there is one.
    fn open<T>(&self, name: &str, read: impl FnOnce(RecordKey, &[u8]) -> T) -> Result<Option<T>> {
        let path = self.file(name);
        let file = match MappedFile::open(&path) {
            Err(Error { kind: ErrorKind::NotFound, .. }) => return Ok(None),
            file => file?,
        };
        let (key, contents) =
            record::parse(file.bytes()).map_err(|error| error.about(path.display()))?;
        Ok(Some(read(key, contents)))
    }

    /// What `read` makes of a checkpoint, unless that counts as absent.
    pub(super) fn load<T>(
        &self,
        name: &str,
        key: RecordKey,
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.open(name, |its, contents| (its == key).then(|| read(contents))?) {
            Err(Error { kind: ErrorKind::BadFormat, .. }) => Ok(None),
            found => found.map(Option::flatten),
        }
    }

    /// Writes a checkpoint, on rank 0 alone.
    pub(super) fn save(&self, name: &str, key: RecordKey, contents: WriteContents) -> Result<()> {
        if !(self.is_owner && self.persistent) {
            return Ok(());
        }
        let mut writer =
            RecordWriter::create(&self.record_file(name, key), record::length(contents)?)?;
        record::for_each_chunk(contents, |bytes| writer.write(bytes))?;
        writer.commit()
    }

    pub(super) fn manifest(&self, name: &str) -> Result<Option<StageManifest>> {
        let read = |_, contents: &[u8]| postcard::from_bytes(contents).map(StageManifest).ok();
        let how = match self.open(name, read) {
            Ok(Some(None)) => format!("{}: it cannot be read", self.file(name).display()),
            Err(Error { kind: ErrorKind::BadFormat, message }) => message,
            found => return found.map(Option::flatten),
        };
        Err(error!(BadFormat, "{how}; delete that file, and the same calls go on where they were"))
    }

    /// Whether the manifest is there. Fails if another is there in its place.
    pub(super) fn compare(&self, name: &str, manifest: &StageManifest) -> Result<bool> {
        let Some(saved) = self.manifest(name)? else { return Ok(false) };
        let differences = manifest.differences(&saved);
        ensure!(
            differences.is_empty(),
            InvalidArgument,
            "the work folder {} is of another build: {}; use another folder, or delete it",
            self.display_name(),
            differences.join(", ")
        );
        Ok(true)
    }

    /// Writes a manifest, on rank 0 alone. While it is `binding`, one that is there must match.
    pub(super) fn save_manifest(
        &self,
        name: &str,
        manifest: &StageManifest,
        binding: bool,
    ) -> Result<()> {
        if !self.is_owner || binding && self.compare(name, manifest)? {
            return Ok(());
        }
        let bytes = postcard::to_allocvec(&manifest.0)
            .map_err(|cause| error!(Internal, "cannot encode a manifest: {cause}"))?;
        self.save(name, RecordKey::default(), &|out| out.write_all(&bytes))
    }
}

impl Drop for WorkFolder {
    /// What cannot be deleted now is tried again by the next call, which reports it.
    fn drop(&mut self) {
        if self.is_owner && self.clean_up().is_ok() && !self.persistent {
            fs::remove_file(self.file(LOCK)).ok();
            self.hold = None;
            fs::remove_dir(&self.path).ok();
        }
    }
}
