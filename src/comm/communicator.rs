//! The collectives that an engine provides, and the ways of agreeing that are built on them.
//!
//! An engine has a sum, an all-gather and an all-to-all. With those, `agree` makes one rank's
//! failure every rank's, `share` gathers a value from each, and `ensure_same` compares settings.

use std::ffi::c_void;
use std::fmt::Debug;
use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::monitor::{Claim, Monitor, Traffic};
use crate::error::{Error, Result, ensure, error};

/// The most values in one call of [`Communicator::sum`], unless a single item needs more.
pub(crate) const BLOCK: usize = 1 << 20;

/// Queues the replacement of so many `i64`, at an address on a GPU, with their sums over the ranks.
pub(crate) type QueueSum<'a> = &'a dyn Fn(u64, usize) -> Result<()>;

/// What an engine provides. Every rank makes the same calls, with the same lengths, in one order.
pub(crate) trait Communicator: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Replaces each value with its sum over the ranks.
    fn sum(&self, values: &mut [i64]) -> Result<()>;
    /// Fills `all` with each rank's `mine`, in rank order.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()>;
    /// Sends each rank its part of `send`, and fills `receive` with each rank's part for this one.
    /// The counts are of bytes, one for each rank, and the parts lie end to end in rank order.
    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()>;
    /// The most bytes that go between two ranks at once, in an all-to-all that some rank makes on the
    /// host. Longer parts go in several rounds.
    fn chunk_bytes(&self) -> usize {
        usize::MAX
    }
    /// The GPU that [`Self::all_to_all_on_gpu`] works on. Without one, go through the host.
    fn gpu(&self) -> Option<i32> {
        None
    }
    /// [`Self::all_to_all`] between addresses on that GPU, in the order of `stream`, a CUDA stream
    /// there. Other ranks may answer it with either of the two, unless all say that `all_use_gpus`.
    fn all_to_all_on_gpu(
        &self,
        _send: u64,
        _send_counts: &[usize],
        _receive: u64,
        _receive_counts: &[usize],
        _stream: *mut c_void,
        _all_use_gpus: bool,
    ) -> Result<()> {
        Err(error!(Internal, "this engine takes no GPU memory"))
    }
    /// Whether it has [`Self::sum_on_gpu`].
    fn sums_on_gpu(&self) -> bool {
        false
    }
    /// Lets `work` queue sums between its own kernels on `stream`, and then waits for that stream.
    /// The sums have `values` values in all. An error of `work` counts as the engine's.
    fn sum_on_gpu(
        &self,
        _values: usize,
        _stream: *mut c_void,
        _work: &mut dyn FnMut(QueueSum) -> Result<()>,
    ) -> Result<()> {
        Err(error!(Internal, "this engine sums no GPU memory"))
    }
    /// Only what `Monitored` wraps has one.
    fn monitor(&self) -> Option<&Monitor> {
        None
    }
}

/// The communicator of a job that has one process.
pub(crate) struct Alone;

impl Communicator for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn sum(&self, _: &mut [i64]) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        all.copy_from_slice(mine);
        Ok(())
    }

    fn all_to_all(&self, send: &[u8], _: &[usize], receive: &mut [u8], _: &[usize]) -> Result<()> {
        receive.copy_from_slice(send);
        Ok(())
    }
}

impl dyn Communicator + '_ {
    /// Keeps other threads off the communicator. Hold it from a call's first collective to its
    /// last.
    pub(crate) fn claim(&self) -> Result<Claim<'_>> {
        match self.monitor() {
            Some(monitor) => monitor.claim(),
            None => Ok(Claim::NONE),
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.monitor().is_some_and(Monitor::is_broken)
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.monitor().map(Monitor::traffic).unwrap_or_default()
    }

    /// This rank's value if every rank has one. Otherwise, on all, the lowest failing rank's error.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.fail_together(outcome.as_ref().err())?;
        outcome
    }

    /// The part of [`Self::agree`] that is not generic, so that the library has one copy of it.
    fn fail_together(&self, failure: Option<&Error>) -> Result<()> {
        let mut failures = [i64::from(failure.is_some())];
        self.sum(&mut failures)?;
        if failures == [0] { Ok(()) } else { self.share_failure(failure) }
    }

    /// The lowest failing rank's error, once all ranks know that one of them has failed.
    pub(super) fn share_failure(&self, failure: Option<&Error>) -> Result<()> {
        let mine = match failure {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        };
        self.share(mine).map(drop)
    }

    /// Every rank's value, in rank order, or the error that [`Self::agree`] would give.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(&self, mine: Result<T>) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![mine?]);
        }
        let mine = postcard::to_allocvec(&mine).map_err(garbled)?;
        let all = self.all_gather_padded(mine)?;
        let mut values = Vec::with_capacity(self.size());
        for (rank, bytes) in all.chunks(all.len() / self.size()).enumerate() {
            let theirs: Result<T> = postcard::from_bytes(bytes).map_err(garbled)?;
            values.push(theirs.map_err(|error| error.about(format_args!("rank {rank}")))?);
        }
        Ok(values)
    }

    /// Every rank's bytes in rank order, each padded with zeros to the length of the longest.
    fn all_gather_padded(&self, mut mine: Vec<u8>) -> Result<Vec<u8>> {
        let my_length = (mine.len() as u64).to_ne_bytes();
        let mut lengths = vec![0u64; self.size()];
        self.all_gather(&my_length, bytemuck::cast_slice_mut(&mut lengths))?;
        mine.resize(lengths.into_iter().fold(0, u64::max) as usize, 0);
        let mut all = vec![0; mine.len() * self.size()];
        self.all_gather(&mine, &mut all)?;
        Ok(all)
    }

    /// Fails unless every rank names the same settings with the same values.
    pub(crate) fn ensure_same(&self, settings: &[(&str, &dyn Debug)]) -> Result<()> {
        let mine = settings.iter().map(|(name, value)| format!("{name} is {value:?}"));
        let all = self.share(Ok(mine.collect::<Vec<_>>()))?;
        for (rank, theirs) in all.iter().enumerate() {
            for (first, theirs) in all[0].iter().zip(theirs) {
                ensure!(
                    first == theirs,
                    InvalidArgument,
                    "ranks must agree, but on rank 0 {first} and on rank {rank} {theirs}"
                );
            }
        }
        Ok(())
    }

    /// Stands for bulky `bytes` in [`Self::ensure_same`]. A lone rank does not read them.
    pub(crate) fn checksum(&self, bytes: &[u8]) -> u32 {
        if self.size() == 1 { 0 } else { crc32fast::hash(bytes) }
    }

    /// Gives every rank the values that any has filled in. All others must hold `+0` there.
    pub(crate) fn merge(&self, values: &mut [f32]) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        // Adding zeros keeps every bit, so two values can travel as one integer.
        for block in values.chunks_mut(2 * BLOCK) {
            if let Ok(pairs) = bytemuck::try_cast_slice_mut(block) {
                self.sum(pairs)?;
                continue;
            }
            let mut pairs = vec![0i64; block.len().div_ceil(2)];
            bytemuck::cast_slice_mut(&mut pairs)[..block.len()].copy_from_slice(block);
            self.sum(&mut pairs)?;
            block.copy_from_slice(&bytemuck::cast_slice(&pairs)[..block.len()]);
        }
        Ok(())
    }
}

fn garbled(cause: postcard::Error) -> Error {
    error!(Internal, "a message between ranks is garbled: {cause}")
}

/// Where each rank's part lies in a buffer of [`Communicator::all_to_all`].
pub(crate) fn parts(counts: &[usize]) -> impl Iterator<Item = Range<usize>> {
    counts.iter().scan(0, |end, &count| {
        *end += count;
        Some(*end - count..*end)
    })
}

/// Fails unless `rank` is one of `world_size` ranks.
pub(crate) fn check_rank(rank: i32, world_size: i32) -> Result<()> {
    ensure!(world_size > 0, InvalidArgument, "world_size is {world_size}, but must be positive");
    let last = world_size - 1;
    ensure!(
        (0..=last).contains(&rank),
        InvalidArgument,
        "rank is {rank}, but must be from 0 to {last}"
    );
    Ok(())
}
