//! Chooses how a large gather writes its output, by timing both ways on real gathers.
//!
//! Non-temporal stores save reading the output's lines only to overwrite them. On AMD's Zen that
//! wins. On Intel's Xeons each of them holds one of the few buffers that the reads of rows need too,
//! and ordinary stores win by a quarter. No feature flag says which, so now and then a gather writes
//! each half of its output in one way, and the faster half gets a vote. The bytes are the same.

use std::ops::Range;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};
use std::time::Instant;

use crate::error::Result;

/// A process's first gathers of each size are trials, and after those one in every so many.
const FIRST_TRIALS: u32 = 3;
const TRIAL_EVERY: u32 = 15;
/// The largest lead, so that a change in the machine's load can turn the choice.
const MAX_LEAD: i32 = 3;
/// Outputs below this may fit the last-level cache, so they have a contest of their own.
const CACHEABLE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WriteMode {
    /// Past the cache.
    NonTemporal,
    /// Through the cache, asking for each line of the output ahead of its turn.
    Prefetched,
}

/// The votes so far. Races between threads can only lose one.
struct Contest {
    gathers: AtomicU32,
    /// Above 0 if ordinary stores are ahead.
    lead: AtomicI32,
}

static CONTESTS: [Contest; 2] = [const { Contest::new() }; 2];

/// Has `write` fill the `rows` of an output of `bytes`, in one or two ranges.
pub(super) fn write_rows(
    rows: usize,
    bytes: usize,
    write: &mut dyn FnMut(Range<usize>, WriteMode) -> Result<()>,
) -> Result<()> {
    let mut timed = |rows, mode| {
        let start = Instant::now();
        write(rows, mode).map(|()| start.elapsed().as_secs_f64())
    };
    CONTESTS[usize::from(bytes >= CACHEABLE_BYTES)].run(rows, &mut timed)
}

impl Contest {
    const fn new() -> Self {
        Self { gathers: AtomicU32::new(0), lead: AtomicI32::new(0) }
    }

    /// `write` gives the seconds that it took.
    fn run(
        &self,
        rows: usize,
        write: &mut dyn FnMut(Range<usize>, WriteMode) -> Result<f64>,
    ) -> Result<()> {
        let gather = self.gathers.fetch_add(1, Ordering::Relaxed);
        let lead = self.lead.load(Ordering::Relaxed);
        let is_trial = gather < FIRST_TRIALS || gather.is_multiple_of(TRIAL_EVERY);
        if !is_trial || rows < 2 {
            let mode = if lead > 0 { WriteMode::Prefetched } else { WriteMode::NonTemporal };
            return write(0..rows, mode).map(drop);
        }
        // The first half also pays for waking the pool, so the two take turns at it.
        let mut modes = [WriteMode::NonTemporal, WriteMode::Prefetched];
        modes.rotate_left(gather as usize % 2);
        let half = rows / 2;
        let first = write(0..half, modes[0])? / half as f64;
        let second = write(half..rows, modes[1])? / (rows - half) as f64;
        let winner = modes[usize::from(second < first)];
        let vote = if winner == WriteMode::Prefetched { 1 } else { -1 };
        self.lead.store((lead + vote).clamp(-MAX_LEAD, MAX_LEAD), Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rows that 200 gathers write in the `faster` mode, of 200 x 11.
    fn rows_written_fast(contest: &Contest, faster: WriteMode) -> usize {
        let mut fast = 0;
        for _ in 0..200 {
            let mut next = 0;
            let mut write = |rows: Range<usize>, mode| {
                assert_eq!(rows.start, next);
                next = rows.end;
                fast += if mode == faster { rows.len() } else { 0 };
                Ok(rows.len() as f64 * if mode == faster { 1.0 } else { 1.1 })
            };
            contest.run(11, &mut write).unwrap();
            assert_eq!(next, 11);
        }
        fast
    }

    #[test]
    fn gathers_settle_on_the_faster_mode_and_follow_a_change() {
        let contest = Contest::new();
        assert!(rows_written_fast(&contest, WriteMode::Prefetched) > 2000);
        assert!(rows_written_fast(&contest, WriteMode::NonTemporal) > 1500);
        assert!(rows_written_fast(&contest, WriteMode::NonTemporal) > 2000);
    }
}
