//! The one way to use more than one thread.
//!
//! The pool is private and per process: rayon's global one hangs in a forked child. The calling
//! thread works too, so one task never leaves it.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder, Yield};

use super::fork::{ProcessLocal, lock};
use super::log::fallback;
use super::{interrupt, thread};
use crate::error::{Error, Result, ensure};

const MAX_THREADS: usize = 1024;
/// How long a thread polls before it sleeps. A small job can be over before a sleeper wakes.
const POLL: Duration = Duration::from_micros(100);

/// What the setter asked for, or 0. A forked child inherits it.
static REQUESTED: AtomicUsize = AtomicUsize::new(0);
/// The default, or 0 until it is needed. A child may have another affinity.
static DEFAULT: ProcessLocal<AtomicUsize> = ProcessLocal::new();
static POOL: ProcessLocal<Mutex<Option<Arc<ThreadPool>>>> = ProcessLocal::new();

thread_local! {
    /// The most threads for this thread's calls, or 0.
    static LIMIT: Cell<usize> = const { Cell::new(0) };
    /// Whether this thread is working beside the pool. A job inside that work stays on it: the pool
    /// could not help with it before the outer job is over.
    static BESIDE_POOL: Cell<bool> = const { Cell::new(false) };
    static LINGERING: Cell<bool> = const { Cell::new(false) };
}

fn checked_count(threads: i64) -> Result<usize> {
    ensure!(
        (0..=MAX_THREADS as i64).contains(&threads),
        InvalidArgument,
        "threads is {threads}, but must be from 1 to {MAX_THREADS}, or 0 for the default"
    );
    Ok(threads as usize)
}

/// Sets the number of threads that a call may use; 0 restores the default.
pub(crate) fn set_threads(threads: i64) -> Result<()> {
    REQUESTED.store(checked_count(threads)?, Ordering::Relaxed);
    Ok(())
}

/// Caps the threads of this thread's calls, or with 0 lifts the cap. Returns the cap before.
pub(crate) fn limit_threads(threads: i64) -> Result<usize> {
    Ok(LIMIT.replace(checked_count(threads)?))
}

/// How many threads a call on this thread may use.
pub(crate) fn threads() -> Result<usize> {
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
    let threads = match super::setting("ROWFEED_THREADS")? {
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

/// The pool, or `None` if the system refuses threads: the caller alone gives the same result.
fn pool(size: usize) -> Option<Arc<ThreadPool>> {
    let mut pool = POOL.lock();
    if pool.as_ref().is_none_or(|pool| pool.current_num_threads() != size) {
        let builder = ThreadPoolBuilder::new()
            .num_threads(size)
            .thread_name(|i| format!("rowfeed-{i}"))
            .start_handler(|_| thread::enlist());
        *pool = match thread::with_signals_blocked(|| builder.build()) {
            Ok(built) => Some(Arc::new(built)),
            Err(cause) => {
                fallback!("cannot start {size} threads ({cause}), so each call runs on one");
                None
            }
        };
    }
    pool.clone()
}

/// Whether `ready` holds within [`POLL`]. Any other thread that wants the processor gets it.
fn poll(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > POLL {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

/// Keeps this thread of the pool awake for as long as jobs follow each other closely.
fn linger() {
    // Those jobs end here too, and must not pile up on the stack.
    if !LINGERING.replace(true) {
        while poll(|| rayon::yield_now() == Some(Yield::Executed)) {}
        LINGERING.set(false);
    }
}

/// Runs `work` on this thread, and on up to `helpers` of the pool's that come free before it ends.
///
/// A scope would also wait for those that have not started, and so hold a short gather up behind
/// another thread's long job. It fails if it was interrupted while it waited for the helpers.
fn with_helpers(pool: &ThreadPool, helpers: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    #[derive(Default)]
    struct Crew {
        closed: bool,
        working: usize,
        panic: Option<Box<dyn Any + Send>>,
    }

    // SAFETY: a helper touches `work` only while it counts as working, none starts once the crew is
    // closed, and this function neither returns nor unwinds until it is closed and none is working.
    let work: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(work) };
    let shared = Arc::new((Mutex::<Crew>::default(), Condvar::new()));
    for shared in std::iter::repeat_n(shared.clone(), helpers) {
        // As a pointer, since a late helper holds it after `work` is gone.
        let work = SendPointer(work);
        let help = move || {
            let mut crew = lock(&shared.0);
            if crew.closed {
                return;
            }
            crew.working += 1;
            drop(crew);
            // SAFETY: see above.
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| unsafe { work.get() }()));
            let mut crew = lock(&shared.0);
            crew.working -= 1;
            crew.panic = crew.panic.take().or(outcome.err());
            shared.1.notify_one();
        };
        pool.spawn(move || {
            help();
            linger();
        });
    }
    BESIDE_POOL.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    BESIDE_POOL.set(false);
    lock(&shared.0).closed = true;
    poll(|| lock(&shared.0).working == 0);
    let mut waited = Ok(());
    let mut crew = loop {
        let busy = |crew: &mut Crew| crew.working > 0;
        let woken = shared.1.wait_timeout_while(lock(&shared.0), interrupt::INTERVAL, busy);
        let (crew, _) = woken.unwrap_or_else(PoisonError::into_inner);
        if crew.working == 0 {
            break crew;
        }
        drop(crew);
        waited = waited.and_then(|()| interrupt::check());
    };
    if let Some(payload) = outcome.err().or(crew.panic.take()) {
        drop(crew);
        panic::resume_unwind(payload);
    }
    waited
}

struct SendPointer(*const (dyn Fn() + Sync));

// SAFETY: what it points to is `Sync`.
unsafe impl Send for SendPointer {}

impl SendPointer {
    /// # Safety
    /// The target must be alive.
    unsafe fn get(&self) -> &(dyn Fn() + Sync) {
        // SAFETY: the caller's promise.
        unsafe { &*self.0 }
    }
}

/// `0..len` in consecutive ranges of `size`, the last one shorter.
pub(crate) fn ranges(len: usize, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Runs `work` on this thread, and on as many others as `tasks` can keep busy. It is not generic,
/// so that the library has one copy of it.
fn spread(tasks: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    let alone = tasks <= 1 || thread::is_ours() || BESIDE_POOL.get();
    let threads = if alone { 1 } else { threads()? };
    let pool = if threads > 1 { pool(process_threads()?.max(threads) - 1) } else { None };
    let Some(pool) = pool else {
        work();
        return Ok(());
    };
    let stopped = AtomicBool::new(false);
    let help = || interrupt::sharing(&stopped, work);
    interrupt::sharing(&stopped, || with_helpers(&pool, threads.min(tasks) - 1, &help))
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
    struct Job<I, S> {
        tasks: std::iter::Enumerate<I>,
        failure: Option<(usize, Error)>,
        states: Vec<S>,
    }

    let count = tasks.len();
    let job = Mutex::new(Job { tasks: tasks.enumerate(), failure: None, states: Vec::new() });
    let next = || {
        let mut job = lock(&job);
        if job.failure.is_some() { None } else { job.tasks.next() }
    };
    let run = || {
        let mut state = None;
        while let Some((position, task)) = next() {
            let done = interrupt::check().and_then(|()| match &mut state {
                Some(state) => work(state, task),
                None => work(state.insert(start()?), task),
            });
            if let Err(error) = done {
                let failure = &mut lock(&job).failure;
                if failure.as_ref().is_none_or(|(earliest, _)| position < *earliest) {
                    *failure = Some((position, error));
                }
            }
        }
        lock(&job).states.extend(state);
    };
    spread(count, &run)?;
    let mut job = lock(&job);
    job.failure.take().map_or_else(|| Ok(std::mem::take(&mut job.states)), |(_, error)| Err(error))
}

#[cfg(test)]
mod tests {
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
    fn a_job_does_not_wait_for_pool_threads_that_are_busy_with_another() {
        let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (report, reported) = std::sync::mpsc::channel();
        pool.spawn(move || report.send(released.recv_timeout(Duration::from_secs(20))).unwrap());
        let runs = AtomicUsize::new(0);
        with_helpers(&pool, 1, &|| _ = runs.fetch_add(1, Ordering::Relaxed)).unwrap();
        release.send(()).expect("the job waited until the other had given up");
        reported.recv().unwrap().unwrap();
        pool.install(|| ());
        assert_eq!(runs.into_inner(), 1);
    }

    #[test]
    fn an_interrupt_reaches_a_long_task_on_a_helper_while_the_caller_waits() {
        unsafe extern "C" fn stop(_context: *mut std::ffi::c_void) -> i32 {
            1
        }
        let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let caller = std::thread::current().id();
        let started = std::sync::Barrier::new(2);
        let stopped = AtomicBool::new(false);
        let work = || {
            started.wait();
            while std::thread::current().id() != caller && interrupt::check().is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        // SAFETY: the hook touches nothing.
        unsafe { interrupt::set(Some(stop), std::ptr::null_mut()) };
        let help = || interrupt::sharing(&stopped, work);
        let waited = interrupt::sharing(&stopped, || with_helpers(&pool, 1, &help));
        assert_eq!(waited.unwrap_err().kind, crate::error::Kind::Cancelled);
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
