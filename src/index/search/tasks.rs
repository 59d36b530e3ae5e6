//! Cuts the scans of lists, of any lengths, into even tasks for the thread pool.
//!
//! The rows of all scans are numbered end to end, and each task takes an equal range of those
//! numbers.

use std::ops::{Range, RangeInclusive};

use crate::error::Result;
use crate::host::{memory, parallel};

/// A job of fewer of the smallest tasks is over before another thread has joined it.
const MIN_TASKS: usize = 4;
/// Tasks shrink until there are this many, so that threads share even a single query.
const WANTED_TASKS: usize = 16;

/// A query's visit to a list.
#[derive(Clone, Copy)]
pub(super) struct ListVisit {
    pub(super) query: u32,
    pub(super) list: u32,
    /// That of the list's centroid.
    pub(super) cost: f32,
}

/// Runs `work` on the rows of every scan, in tasks of a size in `rows_per_task`. A task may hold
/// many short scans, or a part of a long one. `start` makes each thread's state.
pub(super) fn run_scans<T: Sync, S: Send>(
    scans: &[T],
    len: impl Fn(&T) -> usize,
    rows_per_task: RangeInclusive<usize>,
    start: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, &T, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let mut before = memory::with_capacity(scans.len() + 1, "the lists to visit")?;
    before.push(0);
    before.extend(scans.iter().scan(0, |sum, scan| {
        *sum += len(scan);
        Some(*sum)
    }));
    let run = |state: &mut S, task: Range<usize>| {
        let first = before.partition_point(|&rows| rows <= task.start) - 1;
        let touched = (first..scans.len()).take_while(|&scan| before[scan] < task.end);
        touched.filter(|&scan| before[scan] < before[scan + 1]).try_for_each(|scan| {
            let start = task.start.max(before[scan]);
            let end = task.end.min(before[scan + 1]);
            work(state, &scans[scan], start - before[scan]..end - before[scan])
        })
    };
    let rows = before[scans.len()];
    let (least, most) = rows_per_task.into_inner();
    let size =
        if rows < MIN_TASKS * least { most } else { (rows / WANTED_TASKS).clamp(least, most) };
    parallel::fold(parallel::ranges(rows, size), start, run).map(drop)
}
