//! The pool of threads that help a caller with its job.
//!
//! The pool is private and per process: rayon's global one hangs in a forked child. The caller does
//! the job itself, and threads of the pool join in as they come free. They poll for a moment before
//! they sleep, since a small job can be over before a sleeper wakes.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon_core::{ThreadPool, ThreadPoolBuilder, Yield};

use super::fork::{ProcessLocal, lock};
use super::log::fallback;
use super::{interrupt, thread};
use crate::error::Result;

/// How long a thread polls before it sleeps.
const POLL: Duration = Duration::from_micros(100);

static POOL: ProcessLocal<Mutex<Option<Arc<ThreadPool>>>> = ProcessLocal::new();

thread_local! {
    /// Whether this thread is a caller that is working beside the pool.
    static BESIDE_POOL: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread of the pool is in [`poll_for_jobs`].
    static POLLING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a job that starts on this thread must stay on it. The pool could not help with a job
/// inside another before the outer one is over.
pub(super) fn must_run_alone() -> bool {
    thread::is_ours() || BESIDE_POOL.get()
}

/// The pool, or `None` if the system refuses threads: the caller alone gives the same result.
pub(super) fn get(size: usize) -> Option<Arc<ThreadPool>> {
    let mut pool = POOL.lock();
    if pool.as_ref().is_none_or(|pool| pool.current_num_threads() != size) {
        let builder = ThreadPoolBuilder::new()
            .num_threads(size)
            .thread_name(|i| format!("rowfeed-{i}"))
            .start_handler(|_| thread::on_start());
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
fn poll_for_jobs() {
    // Those jobs end here too, and must not pile up on the stack.
    if !POLLING.replace(true) {
        while poll(|| rayon_core::yield_now() == Some(Yield::Executed)) {}
        POLLING.set(false);
    }
}

/// Runs `work` on this thread, and on up to `helpers` of the pool's that come free before it ends.
///
/// A scope would also wait for those that have not started, and so hold a short gather up behind
/// another thread's long job. It fails if it was interrupted while it waited for the helpers.
pub(super) fn with_helpers(
    pool: &ThreadPool,
    helpers: usize,
    work: &(dyn Fn() + Sync),
) -> Result<()> {
    // SAFETY: a helper touches `work` only while it counts as working, none starts once the latch
    // is closed, and this function neither returns nor unwinds until it is closed and none is
    // working.
    let work: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(work) };
    let latch = Arc::new(HelperLatch::default());
    for _ in 0..helpers {
        let latch = latch.clone();
        // As a pointer, since a late helper holds it after `work` is gone.
        let work = SendPointer(work);
        pool.spawn(move || {
            // SAFETY: see above.
            latch.help(|| unsafe { work.get() }());
            drop(latch);
            poll_for_jobs();
        });
    }
    BESIDE_POOL.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    BESIDE_POOL.set(false);
    let waited = latch.close_and_wait();
    let helpers_panic = lock(&latch.helpers).panic.take();
    if let Some(payload) = outcome.err().or(helpers_panic) {
        panic::resume_unwind(payload);
    }
    waited
}

/// Counts the helpers that are working on one job, so that the caller can wait for those alone.
#[derive(Default)]
struct HelperLatch {
    helpers: Mutex<HelperCount>,
    helper_done: Condvar,
}

#[derive(Default)]
struct HelperCount {
    /// No helper may start any more.
    closed: bool,
    working: usize,
    /// The first panic among them.
    panic: Option<Box<dyn Any + Send>>,
}

impl HelperLatch {
    /// Runs `work`, unless the latch is closed.
    fn help(&self, work: impl FnOnce()) {
        let mut helpers = lock(&self.helpers);
        if helpers.closed {
            return;
        }
        helpers.working += 1;
        drop(helpers);
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        let mut helpers = lock(&self.helpers);
        helpers.working -= 1;
        helpers.panic = helpers.panic.take().or(outcome.err());
        self.helper_done.notify_one();
    }

    /// Returns only once no helper is working, and then fails if it was interrupted meanwhile.
    fn close_and_wait(&self) -> Result<()> {
        lock(&self.helpers).closed = true;
        poll(|| lock(&self.helpers).working == 0);
        let mut waited = Ok(());
        loop {
            let busy = |helpers: &mut HelperCount| helpers.working > 0;
            let woken =
                self.helper_done.wait_timeout_while(lock(&self.helpers), interrupt::INTERVAL, busy);
            let (helpers, _) = woken.unwrap_or_else(PoisonError::into_inner);
            if helpers.working == 0 {
                return waited;
            }
            drop(helpers);
            // The check also passes the interrupt on to the helpers.
            waited = waited.and_then(|()| interrupt::check());
        }
    }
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

    use super::*;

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
        let help = || interrupt::with_stop_flag(&stopped, work);
        let waited = interrupt::with_stop_flag(&stopped, || with_helpers(&pool, 1, &help));
        assert_eq!(waited.unwrap_err().kind, crate::error::ErrorKind::Cancelled);
    }
}
