//! The calls that build an index: [`IndexBuilder`] takes the steps one by one, [`build`] takes
//! them all, and [`add_to_index`] takes those that extend a file.
//!
//! Each call locks the work folder, hands the work to [`BuildState`], and releases the folder when
//! it returns.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, TryLockError};

use super::base_index::BaseIndex;
use super::context::BuildContext;
use super::options::IndexBuilderOptions;
use super::source::{AddSource, BlockRequest, ReadBlock};
use super::state::BuildState;
use super::work_folder::WorkFolder;
use super::{input, output_path};
use crate::array::Array;
use crate::cluster;
use crate::distance::Metric;
use crate::error::{Error, Result, ensure, error};
use crate::host::mapped_file::MappedFile;
use crate::index::search::Index;
use crate::table::Tensor;

/// Builds an index step by step: train, add any number of times, and write. [`Index::build`] does
/// all three in one call.
///
/// Each step is saved in the work folder, so a program that is killed and run again goes on where
/// it was. Every step is collective, and one that fails can be called again.
///
/// ```
/// use rowfeed::{Index, IndexBuilder, IndexBuilderOptions, Tensor};
///
/// let rows = Tensor::from_owner(Vec::from_iter((0..200).map(|i| i as f32)), &[100, 2])?;
/// let folder = tempfile::tempdir()?;
/// let builder = IndexBuilder::new("IVF2,Flat", 2, folder.path(), IndexBuilderOptions::default())?;
/// builder.train(&rows)?;
/// builder.add(rows, None)?;
/// builder.add_blocks(50, None, None, |block| Ok(vec![0.5; block.len() * 2]))?;
/// builder.write(&folder.path().join("rows.index"))?;
/// assert_eq!(Index::open(folder.path().join("rows.index"))?.info().count, 150);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct IndexBuilder {
    options: IndexBuilderOptions,
    work_dir: PathBuf,
    state: Mutex<BuildState>,
}

/// The same place after a change of the current directory.
fn absolute(path: &Path, name: &str) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "{name} is empty");
    std::path::absolute(path).map_err(|cause| Error::io(path.display(), cause))
}

impl IndexBuilder {
    /// A builder of the kind of index that a Faiss factory string names, for rows of `dim` values.
    pub fn new(
        spec: &str,
        dim: i64,
        work_dir: &Path,
        options: IndexBuilderOptions,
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
    pub fn open(path: &Path, work_dir: &Path, options: IndexBuilderOptions) -> Result<Self> {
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
    fn compared(
        options: IndexBuilderOptions,
        work_dir: PathBuf,
        state: BuildState,
    ) -> Result<Self> {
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
        work: impl FnOnce(&mut BuildState, &BuildContext, &IndexBuilderOptions) -> Result<()>,
    ) -> Result<()> {
        let comm = &*self.options.comm;
        let mut state = self.claim()?;
        let _turn = comm.begin(name, Ok(()))?;
        let context = self.options.context(WorkFolder::within(&self.work_dir, comm)?)?;
        work(&mut state, &context, &self.options)
    }

    /// Trains the index on `rows`, or on a sample if there are more than it needs.
    pub fn train(&self, rows: &Tensor) -> Result<()> {
        self.call("train an index", |state, context, options| {
            state.train(context, options, rows).map(drop)
        })
    }

    /// Adds rows. Without `ids`, they are numbered on from the rows that the index has.
    pub fn add(&self, rows: Tensor, ids: Option<&Array>) -> Result<()> {
        let source = AddSource::Table { rows, checked: None };
        self.call("add a table to an index", |state, context, options| {
            state.add(context, options, &source, ids)
        })
    }

    /// Adds `count` rows that are never all in memory. `read` gives the values of a range of them.
    ///
    /// `fingerprint` is your word for what the rows are made from, such as a model's version. A
    /// rerun with another is refused.
    pub fn add_blocks(
        &self,
        count: usize,
        ids: Option<&Array>,
        fingerprint: Option<&str>,
        read: impl Fn(Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let answer = |mut request: BlockRequest| {
            let values = read(request.range.clone());
            let rows =
                values.as_ref().map_err(Clone::clone).and_then(|values| request.as_rows(values));
            // The request keeps an error, and the add fails with it.
            let _ = request.set(rows.as_ref().map(|rows| (rows, None)).map_err(Clone::clone));
            (request, true)
        };
        self.add_requested(count, &answer, ids, fingerprint)
    }

    /// [`Self::add_blocks`], for a callback that answers each request itself.
    pub(crate) fn add_requested(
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

    /// Writes the index file, which appears whole and durable, or the old one stays.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.call("write an index", |state, context, _| state.write(context, path))
    }

    /// The metric of the index that it writes.
    pub fn metric(&self) -> Result<Metric> {
        Ok(self.claim()?.metric())
    }

    /// The rows that [`Self::write`] would write. Not collective.
    pub fn count(&self) -> Result<usize> {
        Ok(self.claim()?.count())
    }
}

impl Index {
    /// Collective. Trains the kind of index that the Faiss factory string `spec` names, adds
    /// `rows`, and writes it to `path`.
    ///
    /// Without `ids`, a row's id is its number. With a `work_dir`, the same call goes on where a
    /// killed one was.
    pub fn build(
        rows: &Tensor,
        ids: Option<&Array>,
        spec: &str,
        path: impl AsRef<Path>,
        work_dir: Option<&Path>,
        options: &IndexBuilderOptions,
    ) -> Result<()> {
        build(rows.clone(), ids, spec, path.as_ref(), work_dir, options)
    }

    /// Collective. Replaces the index at `path` with one that also has `rows`, or fails and leaves
    /// it as it was. It returns the number of rows that the index then has.
    ///
    /// The file decides the metric. With a `work_dir`, the same call resumes, and never adds twice.
    pub fn add(
        path: impl AsRef<Path>,
        rows: &Tensor,
        ids: Option<&Array>,
        work_dir: Option<&Path>,
        options: &IndexBuilderOptions,
    ) -> Result<usize> {
        add_to_index(path.as_ref(), rows.clone(), ids, work_dir, options)
    }
}

/// The work of [`Index::build`].
pub(crate) fn build(
    rows: Tensor,
    ids: Option<&Array>,
    spec: &str,
    path: &Path,
    work_dir: Option<&Path>,
    options: &IndexBuilderOptions,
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

/// The work of [`Index::add`].
pub(crate) fn add_to_index(
    path: &Path,
    rows: Tensor,
    ids: Option<&Array>,
    work_dir: Option<&Path>,
    options: &IndexBuilderOptions,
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
    options: &'a IndexBuilderOptions,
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
