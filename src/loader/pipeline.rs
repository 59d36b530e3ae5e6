//! The loader itself. It keeps the batches that are read ahead in the source's order, and counts
//! those that it hands out.
//!
//! Each call for a batch first asks the source for more, until `ahead` follow the one that is due.
//! The end of an epoch and a failure of the source wait their turn in the same queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::batch::{Batch, LookedUp};
use super::gpu_memory::BatchMemoryPool;
use super::lookup::BatchLookup;
use super::neighbors::{LookUpBy, NeighborStep};
use super::source::{BatchPlace, IdSource};
use super::tables::{LoaderOutput, LoaderTable};
use super::workers::{BatchTask, Workers};
use crate::array::Array;
use crate::cuda::Stream;
use crate::cuda::array::refuse_capture;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::{Graph, GraphSample, GraphSampleOptions, NeighborSampler};

const MAX_AHEAD: i64 = 1024;
const MAX_THREADS: usize = 16;

/// The options of a [`Loader`].
///
/// ```
/// use rowfeed::{Loader, LoaderOptions};
///
/// let mut options = LoaderOptions::default();
/// options.ahead = 8;
/// let loader = Loader::new(|_epoch, step| Ok((step < 10).then(|| vec![0, 1])), options)?;
/// assert_eq!(loader.options().ahead, 8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// How many batches are looked up while the caller works on one, from 0 to 1,024. The default
    /// is 2.
    pub ahead: i64,
    /// The GPU for the rows. Without one they go to the host.
    pub device: Option<i32>,
    /// For each fetch from other ranks. The default is a minute.
    pub timeout: Duration,
}

impl Default for LoaderOptions {
    fn default() -> Self {
        Self { ahead: 2, device: None, timeout: Duration::from_secs(60) }
    }
}

/// What the source has answered for a place.
enum Upcoming {
    Batch(Arc<BatchTask>),
    Failure(BatchPlace, Error),
    End,
}

/// Looks up the next batches in one or more tables, on other threads, while you train on the
/// present one.
///
/// ```
/// use rowfeed::{GroupOptions, Loader, LoaderOptions, Sampler, SamplerOptions, Stream, Tensor};
///
/// let squares = Tensor::new(&[0i64, 1, 4, 9, 16, 25])?;
/// let options = SamplerOptions::new(2, 1, 0)?;
/// let sampler = Sampler::group_of_count(6, GroupOptions::default(), options)?;
/// let mut loader = Loader::from_sampler(sampler, LoaderOptions::default())?;
/// loader.add(&squares)?;
///
/// let mut sum = 0;
/// while let Some(batches) = loader.next(Stream::default())? {
///     sum += batches[0].values::<i64>()?.iter().sum::<i64>();
/// }
/// assert_eq!(sum, 55);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Loader {
    source: Box<dyn IdSource>,
    lookup: BatchLookup,
    options: LoaderOptions,
    ahead: usize,
    /// After the last batch that was handed out. This is what a state holds.
    place: BatchPlace,
    /// The next place to ask the source for.
    asked: BatchPlace,
    upcoming: VecDeque<Upcoming>,
    /// Started by the first call for a batch, in each process anew.
    workers: Option<Workers>,
    failed_step: Option<u64>,
    /// That of the batch that was handed out last, until it is taken.
    sample: Option<GraphSample>,
}

impl Loader {
    pub(crate) fn with_source(source: Box<dyn IdSource>, options: LoaderOptions) -> Result<Self> {
        let LoaderOptions { ahead, device, timeout } = options;
        ensure!(
            (0..=MAX_AHEAD).contains(&ahead),
            InvalidArgument,
            "ahead is {ahead}, but must be from 0 to {MAX_AHEAD}"
        );
        let ahead = ahead as usize;
        let gpu_memory = match device {
            Some(ordinal) => Some(BatchMemoryPool::new(ordinal, ahead.min(MAX_THREADS) + 1)?),
            None => None,
        };
        let place = source.first_place();
        Ok(Self {
            source,
            lookup: BatchLookup { outputs: Vec::new(), neighbors: None, gpu_memory, timeout },
            options,
            ahead,
            place,
            asked: place,
            upcoming: VecDeque::new(),
            workers: None,
            failed_step: None,
            sample: None,
        })
    }

    fn ensure_unstarted(&self) -> Result<()> {
        ensure!(
            self.workers.is_none(),
            InvalidArgument,
            "the loader has begun to read; add all tables before the first batch"
        );
        Ok(())
    }

    /// Adds a table in which the ids of each batch are looked up. Add all before the first batch.
    pub fn add(&mut self, table: impl Into<LoaderTable>) -> Result<()> {
        self.ensure_unstarted()?;
        self.lookup.outputs.push(LoaderOutput { tables: vec![table.into()], by: LookUpBy::Source });
        Ok(())
    }

    /// Makes one table of the last `count`, whose rows are theirs side by side.
    pub fn join_columns(&mut self, count: usize) -> Result<()> {
        self.ensure_unstarted()?;
        let tables = self.tables();
        ensure!(
            (1..=tables).contains(&count),
            InvalidArgument,
            "count is {count}, but must be from 1 to the loader's {tables} tables"
        );
        let joined = LoaderOutput::join(&self.lookup.outputs[tables - count..])?;
        self.lookup.outputs.splice(tables - count.., [joined]);
        Ok(())
    }

    /// Has each batch sample the neighbourhood of the source's ids, as [`Graph::sample`] does. Each
    /// step of each epoch has other random choices.
    ///
    /// With `input_nodes`, the source's ids are positions in that vector.
    pub fn set_graph<'a>(
        &mut self,
        graph: &Graph,
        input_nodes: Option<&Array>,
        fanouts: impl Into<Array<'a>>,
        options: &GraphSampleOptions,
    ) -> Result<()> {
        let fanouts = &fanouts.into().named("fanouts");
        self.ensure_unstarted()?;
        ensure!(self.lookup.neighbors.is_none(), InvalidArgument, "the loader has a graph already");
        let sampler = NeighborSampler::new(graph, fanouts, options)?;
        self.lookup.neighbors = Some(Arc::new(NeighborStep::new(sampler, input_nodes)?));
        Ok(())
    }

    /// Says which ids the table that was added last is looked up by.
    pub fn look_up_by(&mut self, by: LookUpBy) -> Result<()> {
        self.ensure_unstarted()?;
        let BatchLookup { neighbors: Some(neighbors), outputs, .. } = &mut self.lookup else {
            return Err(error!(InvalidArgument, "the loader has no graph; set one first"));
        };
        neighbors.check(by)?;
        let Some(last) = outputs.last_mut() else {
            return Err(error!(InvalidArgument, "the loader has no tables; add one first"));
        };
        last.by = by;
        Ok(())
    }

    /// The sample of the batch that [`Self::next`] has just given. It can be taken once.
    pub fn take_sample(&mut self) -> Result<GraphSample> {
        self.sample.take().ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no sample; a loader with a graph has one for each batch"
            )
        })
    }

    /// The number of tables. Those that are joined count as one.
    pub fn tables(&self) -> usize {
        self.lookup.outputs.len()
    }

    /// The options that the loader was made with.
    pub fn options(&self) -> LoaderOptions {
        self.options
    }

    /// The place after the last batch that was handed out.
    pub fn place(&self) -> BatchPlace {
        self.place
    }

    /// The batches in an epoch, if the source knows.
    pub fn steps(&self) -> Option<u64> {
        self.source.steps()
    }

    /// The batch whose error the latest [`Self::next`] returned, if it was a batch's.
    pub fn failed_step(&self) -> Option<u64> {
        self.failed_step
    }

    /// The next batch of each table, for work on `stream`. At the end of an epoch it gives `None`,
    /// and moves to the start of the next.
    ///
    /// A batch that fails is not counted, and the next call gives the one after it. After any other
    /// error, such as an interrupt, the next call gives the same batch.
    pub fn next(&mut self, stream: Stream) -> Result<Option<Vec<Batch>>> {
        self.failed_step = None;
        self.sample = None;
        ensure!(self.tables() > 0, InvalidArgument, "the loader has no tables; add at least one");
        if let Some(pool) = &self.lookup.gpu_memory {
            refuse_capture(&pool.gpu.enter()?, stream, "taking a batch from a loader")?;
        }
        self.start_workers();
        self.read_ahead()?;
        let workers = self.workers.as_ref().expect("they have been started");
        let (place, outcome) = match self.upcoming.front().expect("the source has been asked") {
            Upcoming::Batch(task) => (task.place, workers.finish(task)?),
            Upcoming::Failure(place, error) => (*place, Err(error.clone())),
            Upcoming::End => {
                self.upcoming.clear();
                self.place = BatchPlace::new(self.place.epoch.wrapping_add(1), 0);
                self.asked = self.place;
                return Ok(None);
            }
        };
        self.upcoming.pop_front();
        let handed = outcome.and_then(|mut found| {
            found.batches.iter_mut().try_for_each(|batch| batch.hand_to(stream))?;
            Ok(found)
        });
        match handed {
            Ok(LookedUp { batches, sample }) => {
                self.sample = sample;
                self.place = place.next();
                Ok(Some(batches))
            }
            Err(error) => {
                self.failed_step = Some(place.step);
                Err(error.about(format_args!("batch {}", place.step)))
            }
        }
    }

    /// Makes sure that this process has workers. A forked child looks its parent's tasks up again.
    fn start_workers(&mut self) {
        if self.workers.as_ref().is_some_and(|workers| !workers.are_inherited()) {
            return;
        }
        let workers = Workers::start(&self.lookup, self.ahead.min(MAX_THREADS));
        for upcoming in &mut self.upcoming {
            if let Upcoming::Batch(task) = upcoming {
                let again = workers.submit(task.place, task.ids.clone());
                std::mem::forget(std::mem::replace(task, again));
            }
        }
        self.workers = Some(workers);
    }

    /// Asks the source for the batch that is due and those ahead of it. It stops at an end, and at
    /// a failure until the caller has heard of that.
    fn read_ahead(&mut self) -> Result<()> {
        let workers = self.workers.as_ref().expect("they have been started");
        while self.upcoming.len() <= self.ahead
            && matches!(self.upcoming.back(), None | Some(Upcoming::Batch(_)))
        {
            let place = self.asked;
            self.upcoming.push_back(match self.source.ids(place, self.lookup.outputs.len()) {
                Ok(Some(ids)) => Upcoming::Batch(workers.submit(place, ids)),
                Ok(None) => Upcoming::End,
                Err(error) if error.kind == ErrorKind::Cancelled => return Err(error),
                Err(error) => Upcoming::Failure(place, error),
            });
            self.asked = place.next();
        }
        Ok(())
    }

    /// Moves to the start of `epoch`, unless the loader is in that epoch, as after a restore.
    pub fn set_epoch(&mut self, epoch: u64) {
        if self.source.has_epochs() && epoch != self.place.epoch {
            self.move_to(BatchPlace::new(epoch, 0));
        }
    }

    /// Makes the next batch that of `step` in the present epoch.
    pub fn seek(&mut self, step: i64) -> Result<()> {
        let last = self.steps().unwrap_or(i64::MAX as u64);
        ensure!(
            u64::try_from(step).is_ok_and(|step| step <= last),
            InvalidArgument,
            "step is {step}, but must be from 0 to {last}"
        );
        self.move_to(BatchPlace::new(self.place.epoch, step as u64));
        Ok(())
    }

    /// The state after the last batch that was handed out. Batches that were only read ahead do not
    /// count.
    pub fn save(&self) -> Result<String> {
        self.source.save(self.place)
    }

    /// Goes on from a state that [`save`](Self::save), or the sampler, gave.
    pub fn restore(&mut self, state: &[u8]) -> Result<()> {
        let place = self.source.restore(state)?;
        self.move_to(place);
        Ok(())
    }

    fn move_to(&mut self, place: BatchPlace) {
        self.stop();
        self.place = place;
        self.asked = place;
    }

    /// Ends the workers, and drops what was read ahead.
    fn stop(&mut self) {
        let upcoming = std::mem::take(&mut self.upcoming);
        if self.workers.take().is_some_and(|workers| workers.are_inherited()) {
            // A thread that is not here may have been writing a task's outcome.
            std::mem::forget(upcoming);
        }
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.stop();
    }
}
