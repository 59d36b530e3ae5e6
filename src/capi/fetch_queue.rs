//! Queues of fetches that are over.

use super::fetch::rowfeed_fetch;
use super::guard::guard;
use super::partitioned::seconds;
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::fetch::FetchQueue;

/// Says which fetches are over, at a cost that does not grow with those still in progress. Any
/// thread of the process that made it may use it.
pub struct rowfeed_fetch_queue(FetchQueue);

/// Makes an empty queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_queue_new(
    queue: *mut *mut rowfeed_fetch_queue,
) -> rowfeed_status {
    handle::new(queue, "queue", || Ok(rowfeed_fetch_queue(FetchQueue::new())))
}

/// Frees the handle. Its fetches go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_queue_free(queue: *mut rowfeed_fetch_queue) {
    handle::free(queue);
}

/// Puts `tag` in the queue once the fetch is over or freed, or now if it is over. This replaces an
/// earlier call for that fetch, and rowfeed_fetch_notify.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_queue_add(
    queue: *const rowfeed_fetch_queue,
    fetch: *const rowfeed_fetch,
    tag: u64,
) -> rowfeed_status {
    guard(|| handle::get(queue, "queue")?.0.add(&handle::get(fetch, "fetch")?.0, tag))
}

/// Waits at most `timeout` seconds for a tag. If one comes, takes it out into `*tag` and sets
/// `*found` to 1. Otherwise sets both to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_queue_take(
    queue: *const rowfeed_fetch_queue,
    timeout: f64,
    tag: *mut u64,
    found: *mut i32,
) -> rowfeed_status {
    guard(|| {
        ptr::put(tag, "tag", 0)?;
        ptr::put(found, "found", 0)?;
        let taken = handle::get(queue, "queue")?.0.take(seconds(timeout, "timeout")?)?;
        ptr::put(tag, "tag", taken.unwrap_or(0))?;
        ptr::put(found, "found", taken.is_some().into())
    })
}
