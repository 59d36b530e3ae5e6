//! Trains and fills an index on all ranks, and goes on after being killed.
//!
//! A builder holds only what its own calls have done. A rerun makes the same calls, and each finds
//! its finished work in the folder. The file depends on the rows, the ids, the spec, the metric and
//! the seed: never on threads, ranks, devices, blocks or interruptions.

mod add;
mod encode;
mod finder;
mod fingerprint;
mod folder;
mod input;
mod job;
mod merge;
mod model_file;
mod nprobe;
mod output;
mod part;
mod polar;
pub(crate) mod record;
mod rotation;
mod run;
mod spot_check;
mod start;
mod state;
mod target;
mod train;
mod used_ids;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::add::{Block, Source};
use self::folder::Folder;
use self::job::Job;
pub(crate) use self::job::{Progress, Stage};
use self::start::Start;
use self::state::State;
use crate::array::Array;
use crate::cluster;
use crate::comm::Communicator;
use crate::distance::Metric;
use crate::error::{Error, Result, ensure, error};
use crate::simd::InstructionSet;
use crate::table::Tensor;

const MAX_BLOCK_ROWS: usize = 1 << 24;

pub(crate) struct Options {
    pub(crate) metric: Metric,
    pub(crate) seed: u64,
    /// 0 for the default.
    pub(crate) block_rows: i64,
    /// GPU ordinals, or -1 for the CPU, or none for where the rows are.
    pub(crate) devices: Vec<i32>,
    pub(crate) comm: Arc<dyn Communicator>,
    pub(crate) progress: Box<Progress>,
}

impl Options {
    fn check(&self) -> Result<()> {
        let rows = self.block_rows;
        ensure!(
            (0..=MAX_BLOCK_ROWS as i64).contains(&rows),
            InvalidArgument,
            "block_rows is {rows}, but must be from 1 to {MAX_BLOCK_ROWS}, or 0 for the default"
        );
        cluster::named_gpus(&self.devices).map(drop)
    }

    /// Collective.
    fn job(&self, folder: Folder) -> Result<Job<'_>> {
        let (comm, progress) = (&*self.comm, &*self.progress);
        let set = comm.agree(InstructionSet::chosen())?;
        Ok(Job { comm, set, devices: &self.devices, progress, folder })
    }
}

/// Every method is collective, and holds the folder's lock while it runs. One that fails can be
/// called again.
pub(crate) struct Builder {
    options: Options,
    work_dir: PathBuf,
    state: State,
}

/// The same place after a change of the current directory.
fn absolute(path: &Path, name: &str) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "{name} is empty");
    std::path::absolute(path).map_err(|cause| Error::io(path.display(), cause))
}

impl Builder {
    pub(crate) fn new(spec: &str, dim: i64, work_dir: &Path, options: Options) -> Result<Self> {
        let dim = usize::try_from(dim)
            .map_err(|_| error!(InvalidArgument, "dim is {dim}, but must be positive"));
        let state = State::new(spec, dim, &options)?;
        let work_dir = options.comm.agree(absolute(work_dir, "work_dir"))?;
        Self { options, work_dir, state }.compared()
    }

    /// Goes on from an index file, whose metric and training it keeps.
    pub(crate) fn open(path: &Path, work_dir: &Path, options: Options) -> Result<Self> {
        let comm = &*options.comm;
        let (model, start) = comm.agree(options.check().and_then(|()| Start::open(path)))?;
        let work_dir = comm.agree(absolute(work_dir, "work_dir"))?;
        let job = options.job(Folder::within(&work_dir, comm)?)?;
        comm.agree(job.folder.restrict_to_readers_of(path))?;
        let state = State::open(&job, model, start)?;
        drop(job);
        Self { options, work_dir, state }.compared()
    }

    /// Refuses a folder of another build now, before the caller has worked on its rows.
    fn compared(self) -> Result<Self> {
        let folder = Folder::within(&self.work_dir, &*self.options.comm)?;
        self.options.comm.agree(self.state.compare(&folder))?;
        Ok(self)
    }

    fn call<T>(&mut self, work: impl FnOnce(&mut State, &Job, &Options) -> Result<T>) -> Result<T> {
        let job = self.options.job(Folder::within(&self.work_dir, &*self.options.comm)?)?;
        work(&mut self.state, &job, &self.options)
    }

    pub(crate) fn train(&mut self, rows: &Tensor) -> Result<()> {
        self.call(|state, job, options| state.train(job, options, rows).map(drop))
    }

    pub(crate) fn add(&mut self, source: &Source, ids: Option<&Array>) -> Result<()> {
        self.call(|state, job, options| state.add(job, options, (source, None), ids))
    }

    pub(crate) fn write(&mut self, path: &Path) -> Result<()> {
        self.call(|state, job, _| state.write(job, path))
    }

    /// The rows that [`Self::write`] would write. Not collective.
    pub(crate) fn count(&self) -> usize {
        self.state.count()
    }
}

/// Collective. Trains on `rows`, adds them and writes the index.
pub(crate) fn build(
    rows: Tensor,
    ids: Option<&Array>,
    spec: &str,
    (path, work_dir): (&Path, Option<&Path>),
    options: &Options,
) -> Result<()> {
    let comm = &*options.comm;
    let mut state = State::new(spec, cluster::input::columns(rows.dtype(), rows.shape()), options)?;
    let check = || {
        state.ensure_enough(&rows)?;
        ids.map(|ids| input::ids(ids, 0, rows.len())).transpose()?;
        target::ensure_no_rows_at(path)?;
        Ok((
            target::destination(path)?,
            work_dir.map(|folder| absolute(folder, "work_dir")).transpose()?,
        ))
    };
    let (path, work_dir) = comm.agree(check())?;
    comm.ensure_same(&[("having a work_dir", &work_dir.is_some())])?;
    // The index may be meant to go in the work folder, which may be new.
    let folder = work_dir.map(|folder| Folder::within(&folder, comm)).transpose()?;
    comm.agree(if comm.rank() == 0 { target::ensure_writable(&path) } else { Ok(()) })?;
    let job = &options.job(folder.map_or_else(|| Folder::beside(&path, comm), Ok)?)?;
    comm.agree(job.folder.restrict_to_readers_of(&path))?;
    let surveyed = state.train(job, options, &rows)?;
    state.add(job, options, (&Source::Table(rows), Some(surveyed)), ids)?;
    state.write(job, &path)
}
