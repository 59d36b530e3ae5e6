//! NCCL as an engine.
//!
//! Host memory goes through staging buffers of a fixed size, so that no rank can run out of memory
//! halfway through a collective. A long message therefore goes in rounds, one chunk in each. GPU
//! memory goes directly. If some ranks use the host, it goes in the same rounds, since NCCL needs all
//! ranks to group their calls alike. Otherwise an all-to-all is one group, however long.
//!
//! `library` has NCCL's functions, `deadline` paces the polling, and `nccl_comm` opens, polls and
//! closes one `ncclComm_t`. This file has the collectives.

mod deadline;
mod library;
mod nccl_comm;

use std::ffi::c_void;
use std::ops::Range;

use cudarc::nccl::sys::ncclDataType_t::{ncclInt64, ncclUint8};
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclUniqueId};
use parking_lot::Mutex;

use self::deadline::Deadline;
use self::library::{IN_PROGRESS, NcclLibrary, SUCCESS};
use self::nccl_comm::NcclComm;
use super::communicator::{Communicator, QueueSum, check_rank, parts};
use crate::cuda::entry_points::Status;
use crate::cuda::{Context, DeviceMemory, Gpu, OwnStream, Stream};
use crate::error::{Result, ensure, error};
use crate::host::{self, memory};

/// The most bytes that a rank sends in one round, and the most that it receives.
const ROUND: usize = 32 << 20;

/// The bytes of an `ncclUniqueId`.
pub(crate) type UniqueId = [u8; size_of::<ncclUniqueId>()];

pub(super) fn unique_id() -> Result<UniqueId> {
    let library = NcclLibrary::get()?;
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: the output is a live local.
    let make = || unsafe { (library.ncclGetUniqueId)(&mut id) };
    // NCCL opens a socket here, and starts a thread that listens on it.
    library.check("making an id", host::start_library(make))?;
    Ok(bytemuck::cast(id.internal))
}

/// The release of the library that would be used, such as "2.19.3".
pub(crate) fn version() -> Result<String> {
    NcclLibrary::get()?.version().map(library::version_text)
}

/// The stream and the buffers through which host memory goes.
struct Staging {
    stream: OwnStream,
    /// Two rounds: one to send and one to receive.
    device: DeviceMemory,
    /// One round, in which all ranks' chunks are packed for a single copy.
    host: Vec<u8>,
}

impl Staging {
    fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            stream: context.new_stream()?,
            device: context.allocate(2 * ROUND, "NCCL's messages")?,
            host: memory::zeroed(ROUND, "NCCL's messages")?,
        })
    }

    fn send_address(&self) -> u64 {
        self.device.address
    }

    fn receive_address(&self) -> u64 {
        self.device.address + ROUND as u64
    }
}

pub(super) struct NcclEngine {
    /// `None` once it has failed. A forked child never takes this lock: its calls are refused
    /// before they get here, and it leaks the engine.
    open: Mutex<Option<(NcclComm, Staging)>>,
    /// False if the `ncclComm_t` is the caller's.
    owned: bool,
    rank: usize,
    size: usize,
    gpu: i32,
    timeout: f64,
}

fn check_timeout(timeout: f64) -> Result<()> {
    ensure!(timeout > 0.0, InvalidArgument, "timeout is {timeout}, but must be positive");
    Ok(())
}

impl NcclEngine {
    /// Collective.
    pub(super) fn join(id: UniqueId, rank: i32, size: i32, gpu: i32, timeout: f64) -> Result<Self> {
        check_rank(rank, size)?;
        let context = Gpu::get(gpu)?.enter()?;
        check_timeout(timeout)?;
        let staging = Staging::new(&context)?;
        let id = ncclUniqueId { internal: bytemuck::cast(id) };
        let comm = NcclComm::join(&context, id, rank, size, timeout)?;
        let open = Mutex::new(Some((comm, staging)));
        Ok(Self { open, owned: true, rank: rank as usize, size: size as usize, gpu, timeout })
    }

    /// # Safety
    /// `handle` stays open for as long as the result is used.
    pub(super) unsafe fn wrap(handle: ncclComm_t, timeout: f64) -> Result<Self> {
        let library = NcclLibrary::loaded()?;
        let ask = |query: unsafe extern "C" fn(ncclComm_t, *mut i32) -> Status| {
            let mut answer = 0;
            // SAFETY: the caller's promise, and the output is a live local.
            let status = unsafe { query(handle, &mut answer) };
            library.check("describing the communicator", status).map(|()| answer)
        };
        let rank = ask(library.ncclCommUserRank)?;
        let size = ask(library.ncclCommCount)?;
        let gpu = ask(library.ncclCommCuDevice)?;
        let context = Gpu::get(gpu)?.enter()?;
        check_timeout(timeout)?;
        let staging = Staging::new(&context)?;
        let comm = NcclComm { library, handle, gpu: context.gpu };
        let open = Mutex::new(Some((comm, staging)));
        Ok(Self { open, owned: false, rank: rank as usize, size: size as usize, gpu, timeout })
    }

    /// Runs one collective, in the order of the caller's stream if there is one. If that fails, it
    /// aborts the communicator, unless that is the caller's.
    fn run(
        &self,
        callers_stream: Option<*mut c_void>,
        work: impl FnOnce(&mut Collective) -> Result<()>,
    ) -> Result<()> {
        let mut open = self.open.lock();
        let (comm, staging) = open.as_mut().ok_or_else(|| error!(Peer, "NCCL has failed"))?;
        let outcome = comm.gpu.enter().and_then(|context| {
            let stream = choose_stream(&context, callers_stream, staging.stream.get())?;
            let deadline = Deadline::after(self.timeout);
            work(&mut Collective { comm: *comm, staging, context, stream, deadline })
        });
        let Err(mut error) = outcome else { return Ok(()) };
        let (comm, staging) = open.take().expect("it was open above");
        // Freeing the staging waits for the GPU, which until an abort is over may be for ever.
        if self.owned {
            comm.abort_and_drop(staging);
        } else {
            std::mem::forget(staging.stream);
            std::mem::forget(staging.device);
            error.message += "; call ncclCommAbort on your communicator to end its kernels";
        }
        Err(error.about(format_args!("on rank {}", self.rank)))
    }
}

impl Drop for NcclEngine {
    fn drop(&mut self) {
        if let Some((comm, _staging)) = self.open.get_mut().take()
            && self.owned
        {
            comm.close(self.timeout);
        }
    }
}

/// The stream to give to NCCL: the caller's if there is one, and else our `own`.
///
/// A non-blocking communicator may launch from a thread of its own, where the per-thread stream is
/// another one. So in place of that stream it gets ours, which is made to wait for it.
fn choose_stream(
    context: &Context,
    callers: Option<*mut c_void>,
    own: Stream,
) -> Result<cudaStream_t> {
    let Some(callers) = callers else { return Ok(own.raw().cast()) };
    if Stream::from_raw(callers) != Stream::PER_THREAD {
        return Ok(callers.cast());
    }
    let event = context.new_event()?;
    context.record(&event, Stream::PER_THREAD)?;
    context.order_after(&event, own)?;
    Ok(own.raw().cast())
}

/// One collective in progress.
struct Collective<'a> {
    comm: NcclComm,
    staging: &'a mut Staging,
    context: Context,
    stream: cudaStream_t,
    deadline: Deadline,
}

impl Collective<'_> {
    fn stream(&self) -> Stream {
        Stream::from_raw(self.stream.cast())
    }

    /// Waits until a call that returned `status` has been queued.
    fn queued(&self, status: Status) -> Result<()> {
        self.comm.complete("in a collective", status, self.deadline)
    }

    /// Waits for the stream. Any wait inside the driver would have no deadline.
    fn finish(&self) -> Result<()> {
        let event = self.context.new_event()?;
        self.context.record(&event, self.stream())?;
        self.comm.wait("in a collective", self.deadline, || self.context.is_reached(&event))
    }

    /// Queues the sum over the ranks, in place, of `count` values at a device address.
    fn queue_sum(&self, address: u64, count: usize) -> Result<()> {
        let NcclComm { library, handle, .. } = self.comm;
        let buffer = address as *mut c_void;
        // SAFETY: the communicator is open, and the values lie within GPU memory.
        self.queued(unsafe {
            (library.ncclAllReduce)(buffer, buffer, count, ncclInt64, ncclSum, handle, self.stream)
        })
    }

    /// Queues one round of an all-to-all, between the buffers at two device addresses.
    fn send_and_receive(&self, send: u64, receive: u64, round: &AllToAllRound) -> Result<()> {
        let NcclComm { library, handle, .. } = self.comm;
        let is_well = |status| matches!(status, SUCCESS | IN_PROGRESS);
        // SAFETY: it takes no argument.
        let mut status = unsafe { (library.ncclGroupStart)() };
        for (peer, chunk) in (0..).zip(&round.sends) {
            if is_well(status) && !chunk.is_empty() {
                let from = (send + chunk.start as u64) as *const c_void;
                // SAFETY: the communicator is open, and the chunk lies within GPU memory.
                status = unsafe {
                    (library.ncclSend)(from, chunk.len(), ncclUint8, peer, handle, self.stream)
                };
            }
        }
        for (peer, chunk) in (0..).zip(&round.receives) {
            if is_well(status) && !chunk.is_empty() {
                let to = (receive + chunk.start as u64) as *mut c_void;
                // SAFETY: as above.
                status = unsafe {
                    (library.ncclRecv)(to, chunk.len(), ncclUint8, peer, handle, self.stream)
                };
            }
        }
        // Even after a failure, or the thread's later calls would be part of this group.
        // SAFETY: it takes no argument.
        let ended = unsafe { (library.ncclGroupEnd)() };
        self.queued(status)?;
        self.queued(ended)
    }
}

/// For each rank, the bytes of the send buffer and of the receive buffer that one round carries.
struct AllToAllRound {
    sends: Vec<Range<usize>>,
    receives: Vec<Range<usize>>,
}

/// Cuts an all-to-all into rounds of at most `chunk_bytes` between any two ranks. A pair of ranks
/// agrees on its own rounds, so the ranks need not agree on how many there are.
fn rounds(
    send_counts: &[usize],
    receive_counts: &[usize],
    chunk_bytes: usize,
) -> impl Iterator<Item = AllToAllRound> {
    let longest = send_counts.iter().chain(receive_counts).copied().fold(0, usize::max);
    (0..longest).step_by(chunk_bytes).map(move |done| {
        let chunk = |part: Range<usize>| {
            let start = (part.start + done).min(part.end);
            start..(start + chunk_bytes).min(part.end)
        };
        AllToAllRound {
            sends: parts(send_counts).map(chunk).collect(),
            receives: parts(receive_counts).map(chunk).collect(),
        }
    })
}

/// Where the chunks lie when they are put end to end, and their total length.
fn pack(chunks: &[Range<usize>]) -> (Vec<Range<usize>>, usize) {
    let lengths: Vec<_> = chunks.iter().map(Range::len).collect();
    (parts(&lengths).collect(), lengths.iter().sum())
}

impl Communicator for NcclEngine {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        self.run(None, |call| {
            let address = call.staging.send_address();
            for chunk in values.chunks_mut(ROUND / size_of::<i64>()) {
                call.context.write(address, bytemuck::cast_slice(chunk), call.stream())?;
                call.queue_sum(address, chunk.len())?;
                call.finish()?;
                call.context.read(address, bytemuck::cast_slice_mut(chunk), call.stream())?;
            }
            Ok(())
        })
    }

    fn sums_on_gpu(&self) -> bool {
        true
    }

    fn sum_on_gpu(
        &self,
        _values: usize,
        stream: *mut c_void,
        work: &mut dyn FnMut(QueueSum) -> Result<()>,
    ) -> Result<()> {
        self.run(Some(stream), |call| {
            work(&|address, count| call.queue_sum(address, count))?;
            call.finish()
        })
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.run(None, |call| {
            let NcclComm { library, handle, .. } = call.comm;
            let from = call.staging.send_address();
            let to = call.staging.receive_address();
            let stream = call.stream();
            for (round, chunk) in mine.chunks(self.chunk_bytes()).enumerate() {
                let len = chunk.len();
                call.context.write(from, chunk, stream)?;
                // SAFETY: the communicator is open, and every rank's chunk fits the staging.
                call.queued(unsafe {
                    (library.ncclAllGather)(from as _, to as _, len, ncclUint8, handle, call.stream)
                })?;
                call.finish()?;
                let packed = &mut call.staging.host[..len * self.size];
                call.context.read(to, packed, stream)?;
                for (part, theirs) in all.chunks_mut(mine.len()).zip(packed.chunks(len)) {
                    part[round * self.chunk_bytes()..][..len].copy_from_slice(theirs);
                }
            }
            Ok(())
        })
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.run(None, |call| {
            let from = call.staging.send_address();
            let to = call.staging.receive_address();
            let stream = call.stream();
            for round in rounds(send_counts, receive_counts, self.chunk_bytes()) {
                let (sends, sent) = pack(&round.sends);
                let (receives, received) = pack(&round.receives);
                let packed = AllToAllRound { sends, receives };
                for (chunk, at) in round.sends.into_iter().zip(&packed.sends) {
                    call.staging.host[at.clone()].copy_from_slice(&send[chunk]);
                }
                call.context.write(from, &call.staging.host[..sent], stream)?;
                call.send_and_receive(from, to, &packed)?;
                call.finish()?;
                call.context.read(to, &mut call.staging.host[..received], stream)?;
                for (chunk, at) in round.receives.into_iter().zip(packed.receives) {
                    receive[chunk].copy_from_slice(&call.staging.host[at]);
                }
            }
            Ok(())
        })
    }

    fn chunk_bytes(&self) -> usize {
        (ROUND / self.size).max(1)
    }

    fn gpu(&self) -> Option<i32> {
        Some(self.gpu)
    }

    fn all_to_all_on_gpu(
        &self,
        send: u64,
        send_counts: &[usize],
        receive: u64,
        receive_counts: &[usize],
        stream: *mut c_void,
        all_use_gpus: bool,
    ) -> Result<()> {
        let chunk_bytes = if all_use_gpus { isize::MAX as usize } else { self.chunk_bytes() };
        self.run(Some(stream), |call| {
            for round in rounds(send_counts, receive_counts, chunk_bytes) {
                call.send_and_receive(send, receive, &round)?;
            }
            call.finish()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_carry_each_part_once_and_in_order() {
        let found = Vec::from_iter(rounds(&[5, 0, 2], &[1, 9, 0], 4));
        let sends = Vec::from_iter(found.iter().map(|round| round.sends.clone()));
        let receives = Vec::from_iter(found.iter().map(|round| round.receives.clone()));
        assert_eq!(sends, [[0..4, 5..5, 5..7], [4..5, 5..5, 7..7], [5..5, 5..5, 7..7]]);
        assert_eq!(receives, [[0..1, 1..5, 10..10], [1..1, 5..9, 10..10], [1..1, 9..10, 10..10]]);
        assert_eq!(pack(&receives[1]), (vec![0..0, 0..4, 4..4], 4));
    }
}
