//! The communicator, and the adapter that makes an engine of a caller's table of C functions.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::guard::guard;
use super::sized::{self, Options, Versioned};
use super::status::{self, ROWFEED_ERROR_TIMEOUT, ROWFEED_OK, rowfeed_status};
use super::{handle, ptr};
use crate::comm::{Alone, Comm, Communicator, check_rank};
use crate::error::{Error, Result, ensure, error};
use crate::host::float_mode;

/// One rank's end of the collectives between the ranks of a job.
///
/// A call that is collective must be made by every rank, in one order. If it fails on one rank it
/// fails on all, the message names that rank, and the next call works. Only a failure of the engine
/// itself (ROWFEED_ERROR_TIMEOUT or ROWFEED_ERROR_PEER) breaks the communicator for good. It serves
/// one thread at a time, and no forked child.
pub struct rowfeed_comm(pub(super) Comm);

/// The collectives of an engine, such as MPI. Start from zeros, and set struct_size.
///
/// They run on the thread that called rowfeed, one at a time, and return when this rank's part is
/// done. Each returns ROWFEED_OK, ROWFEED_ERROR_TIMEOUT or ROWFEED_ERROR_PEER, and must not touch
/// its buffers afterwards, even after a failure. Sizes may pass 2 GiB, and all_to_all's may be 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_collectives {
    /// Set this to sizeof(rowfeed_collectives).
    pub struct_size: usize,
    /// This rank, from 0.
    pub rank: i32,
    /// The number of ranks.
    pub world_size: i32,
    /// Passed to every function here.
    pub context: *mut c_void,
    /// Replaces each of `count` values with its sum over the ranks.
    pub sum: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            values: *mut i64,
            count: usize,
        ) -> rowfeed_status,
    >,
    /// Fills `all` with the `bytes` at every rank's `mine`, in rank order.
    pub all_gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            mine: *const c_void,
            bytes: usize,
            all: *mut c_void,
        ) -> rowfeed_status,
    >,
    /// Sends `send_bytes[r]` to each rank r, this one included, and gets `receive_bytes[r]` from it.
    /// In both buffers the parts lie end to end, in rank order.
    pub all_to_all: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            send: *const c_void,
            send_bytes: *const usize,
            receive: *mut c_void,
            receive_bytes: *const usize,
        ) -> rowfeed_status,
    >,
    /// Says why the latest collective failed. The text is copied at once. It may be NULL.
    pub last_error: Option<unsafe extern "C" fn(context: *mut c_void) -> *const c_char>,
    /// Called once, when the communicator and all that was made with it are freed, but never in a
    /// forked child. It may be NULL.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// all_to_all between buffers on the GPU `device`, or NULL if the engine has none. It works in
    /// the order of `stream`, and may return once that is arranged. Other ranks may be answering it
    /// with all_to_all.
    pub all_to_all_on_gpu: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            send: *const c_void,
            send_bytes: *const usize,
            receive: *mut c_void,
            receive_bytes: *const usize,
            stream: *mut c_void,
        ) -> rowfeed_status,
    >,
    /// The ordinal of the GPU for all_to_all_on_gpu.
    pub device: i64,
}

// SAFETY: integers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_collectives {}

impl Options for rowfeed_collectives {
    const DEFAULT: Self = Self {
        struct_size: 0,
        rank: 0,
        world_size: 0,
        context: null_mut(),
        sum: None,
        all_gather: None,
        all_to_all: None,
        last_error: None,
        release: None,
        all_to_all_on_gpu: None,
        device: 0,
    };
}

/// A caller's engine. The communicator checks the lengths that its functions are given.
struct CallerEngine(rowfeed_collectives);

// SAFETY: the header says that the functions run on whichever thread calls rowfeed.
unsafe impl Send for CallerEngine {}
// SAFETY: the monitor lets one thread in at a time.
unsafe impl Sync for CallerEngine {}

impl CallerEngine {
    fn run<F>(&self, function: Option<F>, call: impl FnOnce(F) -> rowfeed_status) -> Result<()> {
        let function = function.expect("the table was checked");
        let status = float_mode::with_callers(|| call(function));
        if status == ROWFEED_OK {
            return Ok(());
        }
        // SAFETY: the caller gave us this function, which returns NULL or a string.
        let cause = self.0.last_error.and_then(|describe| unsafe {
            let text = float_mode::with_callers(|| describe(self.0.context));
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        });
        let cause = cause.unwrap_or_else(|| format!("status {status}"));
        let rank = self.0.rank;
        Err(match status {
            ROWFEED_ERROR_TIMEOUT => {
                error!(Timeout, "rank {rank} timed out waiting for the other ranks: {cause}")
            }
            _ => error!(Peer, "a collective failed on rank {rank}: {cause}"),
        })
    }
}

impl Communicator for CallerEngine {
    fn rank(&self) -> usize {
        self.0.rank as usize
    }

    fn size(&self) -> usize {
        self.0.world_size as usize
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        // SAFETY: the pointer and the count are those of a slice.
        self.run(self.0.sum, |sum| unsafe {
            sum(self.0.context, values.as_mut_ptr(), values.len())
        })
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        // SAFETY: `all` has room for every rank's part.
        self.run(self.0.all_gather, |all_gather| unsafe {
            all_gather(self.0.context, mine.as_ptr().cast(), mine.len(), all.as_mut_ptr().cast())
        })
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        let send = send.as_ptr().cast();
        let receive = receive.as_mut_ptr().cast();
        // SAFETY: there is a count for each rank, and they add up to the buffers' lengths.
        self.run(self.0.all_to_all, |all_to_all| unsafe {
            all_to_all(self.0.context, send, send_counts.as_ptr(), receive, receive_counts.as_ptr())
        })
    }

    fn gpu(&self) -> Option<i32> {
        self.0.all_to_all_on_gpu.map(|_| self.0.device as i32)
    }

    fn all_to_all_on_gpu(
        &self,
        send: u64,
        send_counts: &[usize],
        receive: u64,
        receive_counts: &[usize],
        stream: *mut c_void,
        _all_use_gpus: bool,
    ) -> Result<()> {
        let send = send as *const c_void;
        let receive = receive as *mut c_void;
        let send_bytes = send_counts.as_ptr();
        let receive_bytes = receive_counts.as_ptr();
        // SAFETY: there is a count for each rank, and the host does not read the buffers.
        self.run(self.0.all_to_all_on_gpu, |all_to_all| unsafe {
            all_to_all(self.0.context, send, send_bytes, receive, receive_bytes, stream)
        })
    }
}

impl Drop for CallerEngine {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: the caller gave us this pair to be called once.
            float_mode::with_callers(|| unsafe { release(self.0.context) });
        }
    }
}

/// The communicator of a `comm` that may be NULL.
pub(super) unsafe fn or_alone(comm: *const rowfeed_comm) -> Result<Arc<dyn Communicator>> {
    Ok(match handle::optional(comm, "comm")? {
        Some(comm) => comm.0.communicator(),
        None => Arc::new(Alone),
    })
}

/// Makes a communicator of an engine's collectives. It is not collective.
///
/// The table is copied. If this call fails, its release is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_new(
    collectives: *const rowfeed_collectives,
    comm: *mut *mut rowfeed_comm,
) -> rowfeed_status {
    handle::new(comm, "comm", || {
        ptr::get(collectives.cast::<usize>(), "collectives")?;
        let table = sized::read(collectives)?;
        check_rank(table.rank, table.world_size)?;
        for (name, given) in [
            ("sum", table.sum.is_some()),
            ("all_gather", table.all_gather.is_some()),
            ("all_to_all", table.all_to_all.is_some()),
        ] {
            ensure!(given, InvalidArgument, "collectives->{name} is NULL");
        }
        let device = table.device;
        ensure!(
            (0..=i32::MAX.into()).contains(&device),
            InvalidArgument,
            "collectives->device is {device}, but must be a GPU's ordinal, or 0 if there is none"
        );
        Ok(rowfeed_comm(Comm::with_engine(CallerEngine(table))))
    })
}

/// Frees the handle. It is not collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_free(comm: *mut rowfeed_comm) {
    handle::free(comm);
}

/// A rank's place in its job, and its traffic so far.
///
/// Bytes are those of the collectives' arguments. What crosses the wire is the engine's choice.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_comm_stats {
    /// Set this to sizeof(rowfeed_comm_stats).
    pub struct_size: usize,
    /// This rank, from 0.
    pub rank: i32,
    /// The number of ranks.
    pub world_size: i32,
    /// The collectives that this rank has begun.
    pub calls: u64,
    /// The bytes that it has put into them for other ranks, each counted once.
    pub bytes_sent: u64,
    /// The bytes that they have brought from other ranks. A sum counts once.
    pub bytes_received: u64,
    /// 1 once the engine has failed, and otherwise 0.
    pub broken: i64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_comm_stats {}

/// This rank's place and traffic. It is not collective, and any thread may call it at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_get_stats(
    comm: *const rowfeed_comm,
    stats: *mut rowfeed_comm_stats,
) -> rowfeed_status {
    guard(|| {
        let found = handle::get(comm, "comm")?.0.stats();
        let value = rowfeed_comm_stats {
            struct_size: 0,
            rank: found.rank as i32,
            world_size: found.world_size as i32,
            calls: found.calls,
            bytes_sent: found.bytes_sent,
            bytes_received: found.bytes_received,
            broken: found.broken.into(),
        };
        sized::write(stats, "stats", value)
    })
}

/// Collective. Succeeds if `status` is ROWFEED_OK on every rank. Otherwise it fails on all, with the
/// status and the `message`, which may be NULL, of the lowest rank that failed.
///
/// Use it after work that can fail on one rank alone, such as opening a shard. With a failure it
/// can also take the place of a call to an assigner or to k-means that the other ranks are making.
/// A NULL `comm` stands for one process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_agree(
    comm: *const rowfeed_comm,
    status: rowfeed_status,
    message: *const c_char,
) -> rowfeed_status {
    guard(|| {
        let message = if status == ROWFEED_OK || message.is_null() {
            format!("status {status}")
        } else {
            CStr::from_ptr(message).to_string_lossy().into_owned()
        };
        let outcome = match status::kind(status) {
            Some(kind) => Err(Error { kind, message }),
            None if status == ROWFEED_OK => Ok(()),
            None => Err(error!(InvalidArgument, "status is {status}, which is no rowfeed_status")),
        };
        match handle::optional(comm, "comm")? {
            Some(comm) => comm.0.agree(outcome),
            None => outcome,
        }
    })
}

/// Collective. Replaces `*seed` with rank 0's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_sync_random_seed(
    comm: *const rowfeed_comm,
    seed: *mut u64,
) -> rowfeed_status {
    guard(|| {
        let comm = &handle::get(comm, "comm")?.0;
        comm.sync_random_seed(comm.arguments(ptr::get_mut(seed, "seed"))?)
    })
}

/// Collective. Tests the engine and its links by running every collective on known bytes.
///
/// One message has `bytes`, and the others add up to at most 40 MiB. Wrong bytes give ROWFEED_ERROR_PEER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_check(
    comm: *const rowfeed_comm,
    bytes: usize,
) -> rowfeed_status {
    guard(|| handle::get(comm, "comm")?.0.check(bytes))
}
