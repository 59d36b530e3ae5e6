//! The one way to use more than one thread: [`for_each`] and [`fold`] over a list of tasks.
//!
//! Threads take the tasks from one queue, in order. The calling thread works too, so one task never
//! leaves it. This file also decides how many threads a call may use.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::environment::setting;
use super::fork::{ProcessLocal, lock};
use super::{interrupt, thread, thread_pool};
use crate::error::{Error, Result, ensure};

const MAX_THREADS: usize = 1024;

/// What the setter asked for, or 0. A forked child inherits it.
static REQUESTED: AtomicUsize = AtomicUsize::new(0);
/// The default, or 0 until it is needed. A child may have another affinity.
static DEFAULT: ProcessLocal<AtomicUsize> = ProcessLocal::new();

thread_local! {
    /// The most threads for this thread's calls, or 0.
    static LIMIT: Cell<usize> = const { Cell::new(0) };
}

fn checked_count(threads: i64) -> Result<usize> {
    ensure!(
        (0..=MAX_THREADS as i64).contains(&threads),
        InvalidArgument,
        "threads is {threads}, but must be from 1 to {MAX_THREADS}, or 0 for the default"
    );
    Ok(threads as usize)
}

/// Sets the number of threads that a call may use, for the whole process. 0 restores the default,
/// which is what the CPU affinity and the cgroup allow. No result depends on it.
pub fn set_threads(threads: i64) -> Result<()> {
    REQUESTED.store(checked_count(threads)?, Ordering::Relaxed);
    Ok(())
}

/// Caps the threads of this thread's calls, or with 0 lifts the cap. Returns the cap before.
pub fn limit_threads(threads: i64) -> Result<usize> {
    Ok(LIMIT.replace(checked_count(threads)?))
}

/// How many threads a call on this thread may use.
pub fn threads() -> Result<usize> {
    let threads = process_threads()?;
    Ok(match LIMIT.get() {
        0 => threads,
        limit => threads.min(limit),
    })
}

fn process_threads() -> Result<usize> {
    let known = [&REQUESTED, DEFAULT.get()].map(|threads| threads.load(Ordering::Relaxed));
    if let Some(threads) = known.into_iter().find(|&threads| threads > 0) {
        return Ok(threads);
    }
    let threads = match setting("ROWFEED_THREADS")? {
        None | Some(0) => thread::processors().min(MAX_THREADS),
        Some(threads) => threads,
    };
    ensure!(
        threads <= MAX_THREADS,
        InvalidArgument,
        "ROWFEED_THREADS is {threads}, but the limit is {MAX_THREADS}"
    );
    DEFAULT.get().store(threads, Ordering::Relaxed);
    Ok(threads)
}

/// `0..len` in consecutive ranges of `size`, the last one shorter.
pub(crate) fn ranges(len: usize, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Runs `work` on this thread, and on as many others as `tasks` can keep busy. It is not generic,
/// so that the library has one copy of it.
fn run_on_threads(tasks: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    let alone = tasks <= 1 || thread_pool::must_run_alone();
    let threads = if alone { 1 } else { threads()? };
    let pool =
        if threads > 1 { thread_pool::get(process_threads()?.max(threads) - 1) } else { None };
    let Some(pool) = pool else {
        work();
        return Ok(());
    };
    let stopped = AtomicBool::new(false);
    let help = || interrupt::with_stop_flag(&stopped, work);
    interrupt::with_stop_flag(&stopped, || {
        thread_pool::with_helpers(&pool, threads.min(tasks) - 1, &help)
    })
}

/// Runs `work` on each task. See [`fold`].
pub(crate) fn for_each<I>(tasks: I, work: impl Fn(I::Item) -> Result<()> + Sync) -> Result<()>
where
    I: ExactSizeIterator + Send,
{
    fold(tasks, || Ok(()), |(), task| work(task)).map(drop)
}

/// Runs `work` on each task, with one state from `start` per thread that takes any, and returns
/// those states. Which thread takes which task varies from run to run.
///
/// Tasks are handed out in order and stop at a failure; the error is that of the earliest failing
/// task, whatever the threads. Keep a task to milliseconds: interrupts are seen between tasks.
pub(crate) fn fold<I, S>(
    tasks: I,
    start: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, I::Item) -> Result<()> + Sync,
) -> Result<Vec<S>>
where
    I: ExactSizeIterator + Send,
    S: Send,
{
    struct TaskQueue<I, S> {
        tasks: std::iter::Enumerate<I>,
        failure: Option<(usize, Error)>,
        states: Vec<S>,
    }

    let count = tasks.len();
    let queue =
        Mutex::new(TaskQueue { tasks: tasks.enumerate(), failure: None, states: Vec::new() });
    let next = || {
        let mut queue = lock(&queue);
        if queue.failure.is_some() { None } else { queue.tasks.next() }
    };
    let run = || {
        let mut state = None;
        while let Some((position, task)) = next() {
            let done = interrupt::check().and_then(|()| match &mut state {
                Some(state) => work(state, task),
                None => work(state.insert(start()?), task),
            });
            if let Err(error) = done {
                let failure = &mut lock(&queue).failure;
                if failure.as_ref().is_none_or(|(earliest, _)| position < *earliest) {
                    *failure = Some((position, error));
                }
            }
        }
        lock(&queue).states.extend(state);
    };
    run_on_threads(count, &run)?;
    let mut queue = lock(&queue);
    match queue.failure.take() {
        Some((_, error)) => Err(error),
        None => Ok(std::mem::take(&mut queue.states)),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        let add = |sum: &mut usize, range: Range<usize>| {
            *sum += range.sum::<usize>();
            Ok(())
        };
        let sums = fold(ranges(100_000, 7), || Ok(0), add).unwrap();
        assert_eq!(sums.iter().sum::<usize>(), 100_000 * 99_999 / 2);
    }

    #[test]
    fn a_bad_count_of_threads_is_named() {
        for count in [-1, 1025] {
            assert!(
                set_threads(count)
                    .unwrap_err()
                    .message
                    .starts_with(&format!("threads is {count},"))
            );
            assert!(limit_threads(count).is_err());
        }
    }

    #[test]
    fn a_limit_of_one_keeps_every_task_on_the_calling_thread() {
        let caller = std::thread::current().id();
        let before = limit_threads(1).unwrap();
        let ran = for_each(0..50, |task| {
            std::thread::sleep(Duration::from_micros(200));
            ensure!(std::thread::current().id() == caller, Internal, "task {task} has left");
            Ok(())
        });
        assert_eq!(limit_threads(before as i64).unwrap(), 1);
        ran.unwrap();
    }

    #[test]
    fn the_earliest_failure_wins_even_if_it_comes_last() {
        let failed = for_each(0..100, |task| {
            std::thread::sleep(Duration::from_millis(if task == 3 { 30 } else { 0 }));
            ensure!(task < 3, InvalidArgument, "task {task}");
            Ok(())
        });
        assert_eq!(failed.unwrap_err().message, "task 3");
    }
}
