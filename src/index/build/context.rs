//! What every stage of one call works with: the ranks, the devices, the work folder and the
//! progress callback.
//!
//! It also has the two collective patterns that stages share: saving and loading a checkpoint, and
//! heartbeats during work that ranks do at their own pace.

use std::ops::Range;

use super::record::{RecordKey, WriteContents};
use super::stage::{BuildProgress, BuildStage};
use super::work_folder::WorkFolder;
use crate::cluster;
use crate::comm::Communicator;
use crate::error::{Result, ensure, error};
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// Tells the other ranks how much more this one has done, and fails if any has failed.
pub(super) type Heartbeat<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

pub(super) struct BuildContext<'a> {
    pub(super) comm: &'a dyn Communicator,
    pub(super) set: InstructionSet,
    /// As the user gave them.
    pub(super) devices: &'a [i32],
    pub(super) progress: &'a BuildProgress,
    pub(super) folder: WorkFolder,
}

impl BuildContext<'_> {
    /// This rank's part of `0..len`.
    pub(super) fn part(&self, len: usize) -> Range<usize> {
        let edge = |rank: usize| (len as u128 * rank as u128 / self.comm.size() as u128) as usize;
        edge(self.comm.rank())..edge(self.comm.rank() + 1)
    }

    /// The GPUs that are to work on `rows` and on what is made from them; none for the CPU.
    pub(super) fn gpus(&self, rows: Option<&Tensor>) -> Result<Vec<i32>> {
        let gpus = match rows {
            Some(rows) => cluster::choose_gpus(rows, self.devices)?,
            None => cluster::named_gpus(self.devices)?,
        };
        Ok(gpus.iter().map(|gpu| gpu.ordinal).collect())
    }

    fn report(&self, stage: BuildStage, done: usize, total: usize) -> Result<()> {
        let go_on = (self.progress)(stage, done, total);
        ensure!(go_on, Cancelled, "the progress callback cancelled the index build");
        Ok(())
    }

    /// Collective. Saves a stage's state and only then reports it, so cancelling loses nothing.
    pub(super) fn save_checkpoint(
        &self,
        stage: BuildStage,
        key: RecordKey,
        done: usize,
        total: usize,
        tables: &[&[f32]],
    ) -> Result<()> {
        let contents: WriteContents = &|out| {
            out.write_all(&(done as u64).to_le_bytes())?;
            tables.iter().try_for_each(|table| out.write_all(bytemuck::cast_slice(table)))
        };
        self.comm.agree(self.folder.save(stage.file(), key, contents))?;
        self.comm.agree(self.report(stage, done, total))
    }

    /// Collective. Undoes [`Self::save_checkpoint`]: fills `tables`, which hold zeros, and returns
    /// how much of `total` was done.
    pub(super) fn load_checkpoint(
        &self,
        stage: BuildStage,
        key: RecordKey,
        total: usize,
        tables: &mut [&mut [f32]],
    ) -> Result<usize> {
        let size: usize = tables.iter().map(|table| size_of_val(*table)).sum();
        let read = |contents: &[u8]| {
            let (done, mut rest) = contents.split_first_chunk()?;
            let done = Some(usize::from_le_bytes(*done)).filter(|done| (1..=total).contains(done));
            let done = done.filter(|_| rest.len() == size)?;
            for table in &mut *tables {
                let bytes = rest.split_off(..size_of_val(*table))?;
                bytemuck::cast_slice_mut(table).copy_from_slice(bytes);
            }
            Some(done)
        };
        let done = if self.comm.rank() == 0 {
            self.folder.load(stage.file(), key, read)
        } else {
            Ok(None)
        };
        let Some(done) = self.comm.share(done)?[0] else { return Ok(0) };
        tables.iter_mut().try_for_each(|table| self.comm.merge(table))?;
        Ok(done)
    }

    /// Collective. Runs `work`, which is this rank's alone, and may be far longer than another's.
    ///
    /// Ranks meet at each heartbeat, and one that has finished goes on meeting until all have. So
    /// no collective waits for long, and a failure stops all ranks soon. `done` grows by every
    /// heartbeat.
    pub(super) fn with_heartbeats(
        &self,
        stage: BuildStage,
        done: &mut usize,
        total: usize,
        work: impl FnOnce(Heartbeat) -> Result<()>,
    ) -> Result<()> {
        let mut over = false;
        let mut meet = |failed: bool, working: bool, amount: usize| -> Result<bool> {
            if !over {
                let mut sums = [failed.into(), working.into(), amount as i64];
                // If the collective itself fails, no rank meets again.
                over = true;
                self.comm.sum(&mut sums)?;
                let [ranks_failed, ranks_working, newly_done] = sums;
                over = ranks_failed > 0 || ranks_working == 0;
                *done += newly_done as usize;
                if !over && newly_done > 0 {
                    self.report(stage, *done, total)?;
                }
            }
            Ok(!over)
        };
        let mut stopped = false;
        let outcome = work(&mut |amount| {
            stopped = !meet(false, true, amount)?;
            ensure!(!stopped, Peer, "another rank has failed");
            Ok(())
        });
        // The rank that failed has the error worth telling.
        let mut outcome = if stopped { Ok(()) } else { outcome };
        loop {
            match meet(outcome.is_err(), false, 0) {
                Ok(true) => {}
                Ok(false) if self.comm.is_broken() => {
                    return outcome.and(Err(error!(Peer, "the communicator is broken")));
                }
                Ok(false) => return self.comm.agree(outcome),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }
}
