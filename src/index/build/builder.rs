//! The calls that build an index: [`IndexBuilder`] takes the steps one by one, [`build`] takes
//! them all, and [`add_to_index`] takes those that extend a file.
//!
//! Each call locks the work folder, hands the work to [`BuildState`], and releases the folder when
//! it returns.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, TryLockError};

use super::base_index::BaseIndex;
use super::context::BuildContext;
use super::options::BuildOptions;
use super::source::{AddSource, ReadBlock};
use super::state::BuildState;
use super::work_folder::WorkFolder;
use super::{input, output_path};
use crate::array::Array;
use crate::cluster;
use crate::error::{Error, Result, ensure, error};
use crate::host::mapped_file::MappedFile;
use crate::index::cosine::IndexMetric;
use crate::table::Tensor;

/// Every method is collective, and holds the folder's lock while it runs. One that fails can be
/// called again.
pub(crate) struct IndexBuilder {
    options: BuildOptions,
    work_dir: PathBuf,
    state: Mutex<BuildState>,
}

/// The same place after a change of the current directory.
fn absolute(path: &Path, name: &str) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "{name} is empty");
    std::path::absolute(path).map_err(|cause| Error::io(path.display(), cause))
}

impl IndexBuilder {
    pub(crate) fn new(
        spec: &str,
        dim: i64,
        work_dir: &Path,
        options: BuildOptions,
    ) -> Result<Self> {
        let comm = options.comm.clone();
        let _turn = comm.begin("make an index builder", Ok(()))?;
        let dim = usize::try_from(dim)
            .map_err(|_| error!(InvalidArgument, "dim is {dim}, but must be positive"));
        let state = BuildState::new(spec, dim, &options)?;
        let work_dir = comm.agree(absolute(work_dir, "work_dir"))?;
        Self::compared(options, work_dir, state)
    }

    /// Goes on from an index file, whose metric and training it keeps.
    pub(crate) fn open(path: &Path, work_dir: &Path, options: BuildOptions) -> Result<Self> {
        let comm = options.comm.clone();
        let _turn = comm.begin("open an index builder", Ok(()))?;
        let (model, base) = comm.agree(options.check().and_then(|()| BaseIndex::open(path)))?;
        let work_dir = comm.agree(absolute(work_dir, "work_dir"))?;
        let context = options.context(WorkFolder::within(&work_dir, &*comm)?)?;
        comm.agree(context.folder.restrict_to_readers_of(path))?;
        let state = BuildState::open(&context, model, base)?;
        drop(context);
        Self::compared(options, work_dir, state)
    }

    /// Refuses a folder of another build now, before the caller has worked on its rows.
    fn compared(options: BuildOptions, work_dir: PathBuf, state: BuildState) -> Result<Self> {
        let folder = WorkFolder::within(&work_dir, &*options.comm)?;
        options.comm.agree(state.compare(&folder))?;
        drop(folder);
        Ok(Self { options, work_dir, state: Mutex::new(state) })
    }

    /// Waiting could hang, since a callback may be the caller.
    fn claim(&self) -> Result<MutexGuard<'_, BuildState>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(error!(InvalidArgument, "the builder is in use by another call"))
            }
        }
    }

    /// Collective, in place of any method: tells the other ranks that this one cannot make its call.
    pub(crate) fn refuse(&self, error: Error) -> Result<()> {
        let _state = self.claim()?;
        self.options.comm.begin::<()>("use an index builder", Err(error)).map(drop)
    }

    /// Runs the collective call that has that `name`.
    fn call(
        &self,
        name: &str,
        work: impl FnOnce(&mut BuildState, &BuildContext, &BuildOptions) -> Result<()>,
    ) -> Result<()> {
        let comm = &*self.options.comm;
        let mut state = self.claim()?;
        let _turn = comm.begin(name, Ok(()))?;
        let context = self.options.context(WorkFolder::within(&self.work_dir, comm)?)?;
        work(&mut state, &context, &self.options)
    }

    pub(crate) fn train(&self, rows: &Tensor) -> Result<()> {
        self.call("train an index", |state, context, options| {
            state.train(context, options, rows).map(drop)
        })
    }

    pub(crate) fn add(&self, rows: Tensor, ids: Option<&Array>) -> Result<()> {
        let source = AddSource::Table { rows, checked: None };
        self.call("add a table to an index", |state, context, options| {
            state.add(context, options, &source, ids)
        })
    }

    /// Adds `count` rows, which `read` makes a block at a time. A rerun with another `fingerprint`
    /// is refused.
    pub(crate) fn add_blocks(
        &self,
        count: usize,
        read: ReadBlock,
        ids: Option<&Array>,
        fingerprint: Option<&str>,
    ) -> Result<()> {
        let source = AddSource::Callback { count, read, fingerprint };
        self.call("add blocks to an index", |state, context, options| {
            state.add(context, options, &source, ids)
        })
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        self.call("write an index", |state, context, _| state.write(context, path))
    }

    /// That of the index that it writes.
    pub(crate) fn metric(&self) -> Result<IndexMetric> {
        Ok(self.claim()?.metric())
    }

    /// The rows that [`Self::write`] would write. Not collective.
    pub(crate) fn count(&self) -> Result<usize> {
        Ok(self.claim()?.count())
    }
}

/// Collective. Trains on `rows`, adds them and writes the index.
pub(crate) fn build(
    rows: Tensor,
    ids: Option<&Array>,
    spec: &str,
    path: &Path,
    work_dir: Option<&Path>,
    options: &BuildOptions,
) -> Result<()> {
    let comm = &*options.comm;
    let _turn = comm.begin("build an index", Ok(()))?;
    let mut state =
        BuildState::new(spec, cluster::input::columns(rows.dtype(), rows.shape()), options)?;
    let check = || {
        state.ensure_enough(&rows)?;
        ensure_ids_fit(ids, &rows)?;
        output_path::ensure_no_rows_at(path)
    };
    let (context, path) = &one_call_context(check(), path, work_dir, options)?;
    let checked = state.train(context, options, &rows)?;
    state.add(context, options, &AddSource::Table { rows, checked: Some(checked) }, ids)?;
    state.write(context, path)
}

/// Collective. Replaces the index at `path` with one that also has `rows`, or fails and leaves it
/// as it was. Returns the number of rows that it then has.
///
/// The file decides the metric. With a `work_dir`, the same call resumes, and never adds twice.
pub(crate) fn add_to_index(
    path: &Path,
    rows: Tensor,
    ids: Option<&Array>,
    work_dir: Option<&Path>,
    options: &BuildOptions,
) -> Result<usize> {
    let comm = &*options.comm;
    let _turn = comm.begin("add to an index", Ok(()))?;
    let check = || {
        options.check()?;
        ensure_ids_fit(ids, &rows)?;
        MappedFile::open(path).map(drop)
    };
    let (context, destination) = &one_call_context(check(), path, work_dir, options)?;
    // Without a work folder, this job now has the index's lock: no other can get in between.
    let (model, base) = comm.agree(BaseIndex::open(path))?;
    let mut state = BuildState::open(context, model, base)?;
    state.add(context, options, &AddSource::Table { rows, checked: None }, ids)?;
    state.write(context, destination)?;
    Ok(state.count())
}

fn ensure_ids_fit(ids: Option<&Array>, rows: &Tensor) -> Result<()> {
    ids.map_or(Ok(()), |ids| input::ids(ids, 0, rows.len()).map(drop))
}

/// Collective. Locks the folder of a call that ends by writing to `path`, if its `arguments` are
/// good on all ranks. Also returns where that write lands.
fn one_call_context<'a>(
    arguments: Result<()>,
    path: &Path,
    work_dir: Option<&Path>,
    options: &'a BuildOptions,
) -> Result<(BuildContext<'a>, PathBuf)> {
    let comm = &*options.comm;
    let resolve = |()| {
        let path = output_path::destination(path)?;
        let work_dir = work_dir.map(|folder| absolute(folder, "work_dir")).transpose()?;
        Ok((path, work_dir))
    };
    let (path, work_dir) = comm.agree(arguments.and_then(resolve))?;
    comm.ensure_same(&[("having a work_dir", &work_dir.is_some())])?;
    // The index may be meant to go in the work folder, which may be new.
    let folder = work_dir.map(|folder| WorkFolder::within(&folder, comm)).transpose()?;
    comm.agree(if comm.rank() == 0 { output_path::ensure_writable(&path) } else { Ok(()) })?;
    let folder = match folder {
        Some(folder) => folder,
        None => WorkFolder::beside(&path, comm)?,
    };
    let context = options.context(folder)?;
    comm.agree(context.folder.restrict_to_readers_of(&path))?;
    Ok((context, path))
}
