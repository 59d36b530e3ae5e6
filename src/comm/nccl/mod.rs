//! NCCL as an engine.
//!
//! Host memory goes through staging of a fixed size, so that no rank can run out of memory halfway
//! through a collective. GPU memory goes directly, but in the same rounds, so ranks may mix the two.

mod library;
mod link;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;

pub(crate) use self::library::UniqueId;
use self::library::{Handle, INT64, Library, SUCCESS, SUM, UINT8};
use self::link::{Deadline, Link};
use super::{Communicator, parts};
use crate::cuda::{Context, DeviceMemory, Gpu, OwnStream, Stream};
use crate::error::{Result, ensure, error};
use crate::host::fork::lock;
use crate::host::{self, memory};

/// The most bytes that a rank sends in one round, and the most that it receives.
const ROUND: usize = 32 << 20;
/// Names the default stream of whichever thread uses it. A non-blocking communicator may launch
/// from a thread of its own, so NCCL must never be given it.
const PER_THREAD_STREAM: Handle = 2;

pub(crate) fn unique_id() -> Result<UniqueId> {
    let (library, mut id) = (Library::get()?, UniqueId([0; 128]));
    // SAFETY: the output is a live local.
    let make = || unsafe { (library.ncclGetUniqueId)(&mut id) };
    // NCCL opens a socket here, and starts a thread that listens on it.
    library.check("making an id", host::start_library(make))?;
    Ok(id)
}

/// The release of the library that would be used, such as "2.19.3".
pub(crate) fn version() -> Result<String> {
    Library::get()?.version().map(|(_, text)| text)
}

struct Open {
    link: Link,
    room: Room,
}

struct Room {
    stream: OwnStream,
    /// Two rounds: one to send and one to receive.
    staging: DeviceMemory,
    /// One round, in which all ranks' pieces are packed for a single copy.
    packed: Vec<u8>,
}

pub(crate) struct Nccl {
    /// `None` once it has failed.
    open: Mutex<Option<Open>>,
    owned: bool,
    rank: usize,
    size: usize,
    gpu: i32,
    timeout: f64,
}

fn prepare(context: &Context, timeout: f64) -> Result<Room> {
    ensure!(timeout > 0.0, InvalidArgument, "timeout is {timeout}, but must be positive");
    Ok(Room {
        stream: context.new_stream()?,
        staging: context.allocate(2 * ROUND, "NCCL's messages")?,
        packed: memory::zeroed(ROUND, "NCCL's messages")?,
    })
}

impl Nccl {
    /// Collective.
    pub(crate) fn join(id: UniqueId, rank: i32, size: i32, gpu: i32, timeout: f64) -> Result<Self> {
        let context = Gpu::get(gpu)?.enter()?;
        let room = prepare(&context, timeout)?;
        let link = Link::join(&context, id, (rank, size), timeout)?;
        let open = Mutex::new(Some(Open { link, room }));
        Ok(Self { open, owned: true, rank: rank as usize, size: size as usize, gpu, timeout })
    }

    /// # Safety
    /// `comm` is an `ncclComm_t` that stays open for as long as the result is used.
    pub(crate) unsafe fn wrap(comm: *mut c_void, timeout: f64) -> Result<Self> {
        let (library, handle) = (Library::loaded()?, comm as Handle);
        let ask = |query: unsafe extern "C" fn(Handle, *mut i32) -> u32| {
            let mut answer = 0;
            // SAFETY: the caller's promise, and the output is a live local.
            let status = unsafe { query(handle, &mut answer) };
            library.check("describing the communicator", status).map(|()| answer)
        };
        let (rank, size) = (ask(library.ncclCommUserRank)?, ask(library.ncclCommCount)?);
        let gpu = ask(library.ncclCommCuDevice)?;
        let context = Gpu::get(gpu)?.enter()?;
        let room = prepare(&context, timeout)?;
        let link = Link { library, handle, gpu: context.gpu };
        let open = Mutex::new(Some(Open { link, room }));
        Ok(Self { open, owned: false, rank: rank as usize, size: size as usize, gpu, timeout })
    }

    /// Runs one collective, in the order of the caller's stream if there is one, and if that fails,
    /// aborts the communicator unless it is borrowed.
    fn run(
        &self,
        callers: Option<Handle>,
        work: impl FnOnce(&mut Call) -> Result<()>,
    ) -> Result<()> {
        let mut slot = lock(&self.open);
        let open = slot.as_mut().ok_or_else(|| error!(Peer, "NCCL has failed"))?;
        let outcome = open.link.gpu.enter().and_then(|context| {
            let own = open.room.stream.get();
            if callers == Some(PER_THREAD_STREAM) {
                let event = context.new_event()?;
                context.record(&event, Stream::from_raw(PER_THREAD_STREAM as *mut c_void))?;
                context.order_after(&event, own)?;
            }
            let stream = callers.filter(|&stream| stream != PER_THREAD_STREAM).unwrap_or(own.raw());
            work(&mut Call { open, context, stream, deadline: Deadline::after(self.timeout) })
        });
        let Err(mut error) = outcome else { return Ok(()) };
        let Open { link, room } = slot.take().expect("it was open above");
        // Freeing the room waits for the GPU, which until an abort is over may be for ever.
        if self.owned {
            link.abort_and_drop(room);
        } else {
            std::mem::forget((room.stream, room.staging));
            error.message += "; call ncclCommAbort on your communicator to end its kernels";
        }
        Err(error.about(format_args!("on rank {}", self.rank)))
    }

    /// The most bytes between two ranks in one round.
    fn piece(&self) -> usize {
        (ROUND / self.size).max(1)
    }

    /// For each round, the piece of each rank's part that is sent, and the one that is received.
    /// A pair of ranks agrees on its own rounds, so the ranks need not agree on how many there are.
    fn rounds<'a>(
        &self,
        send_counts: &'a [usize],
        receive_counts: &'a [usize],
    ) -> impl Iterator<Item = [Vec<Range<usize>>; 2]> {
        let longest = send_counts.iter().chain(receive_counts).copied().fold(0, usize::max);
        let (both, piece) = ([send_counts, receive_counts], self.piece());
        (0..longest).step_by(piece).map(move |done| {
            let cut = |part: Range<usize>| {
                (part.start + done).min(part.end)..(part.start + done + piece).min(part.end)
            };
            both.map(|counts| parts(counts).map(cut).collect())
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if let Some(open) = lock(&self.open).take().filter(|_| self.owned) {
            open.link.close(self.timeout);
        }
    }
}

/// One collective in progress.
struct Call<'a> {
    open: &'a mut Open,
    context: Context,
    stream: Handle,
    deadline: Deadline,
}

impl Call<'_> {
    fn stream(&self) -> Stream {
        Stream::from_raw(self.stream as *mut c_void)
    }

    /// Where to stage what is sent, and what is received.
    fn staging(&self) -> [u64; 2] {
        [0, ROUND as u64].map(|offset| self.open.room.staging.address + offset)
    }

    /// Waits until a call that returned `status` has been queued.
    fn queued(&self, status: u32) -> Result<()> {
        self.open.link.settle("in a collective", status, self.deadline)
    }

    /// Waits for the stream. Any wait inside the driver would have no deadline.
    fn finish(&self) -> Result<()> {
        let event = self.context.new_event()?;
        self.context.record(&event, self.stream())?;
        self.open.link.wait("in a collective", self.deadline, || self.context.is_reached(&event))
    }

    /// Queues one round of an all-to-all. Each buffer comes with a piece for each rank.
    fn swap(&self, send: (u64, &[Range<usize>]), receive: (u64, &[Range<usize>])) -> Result<()> {
        let Link { library, handle, .. } = self.open.link;
        // SAFETY: the communicator is open, and the pieces lie within GPU memory.
        let (first, last) = unsafe {
            let mut first = (library.ncclGroupStart)();
            for (post, (base, pieces)) in [(library.ncclSend, send), (library.ncclRecv, receive)] {
                for (peer, piece) in (0..).zip(pieces).filter(|(_, piece)| !piece.is_empty()) {
                    if matches!(first, SUCCESS | library::IN_PROGRESS) {
                        let address = base + piece.start as u64;
                        first = post(address, piece.len(), UINT8, peer, handle, self.stream);
                    }
                }
            }
            // Even after a failure, or the thread's later calls would be part of this group.
            (first, (library.ncclGroupEnd)())
        };
        self.queued(first)?;
        self.queued(last)
    }
}

/// Where the pieces lie when they are put end to end, and their total length.
fn packing(pieces: &[Range<usize>]) -> (Vec<Range<usize>>, usize) {
    let lengths: Vec<_> = pieces.iter().map(Range::len).collect();
    (parts(&lengths).collect(), lengths.iter().sum())
}

impl Communicator for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        self.run(None, |call| {
            let (Link { library, handle, .. }, [at, _]) = (call.open.link, call.staging());
            for block in values.chunks_mut(ROUND / size_of::<i64>()) {
                call.context.write(at, bytemuck::cast_slice(block), call.stream())?;
                // SAFETY: the communicator is open, and the block fits the staging.
                call.queued(unsafe {
                    (library.ncclAllReduce)(at, at, block.len(), INT64, SUM, handle, call.stream)
                })?;
                call.finish()?;
                call.context.read(at, bytemuck::cast_slice_mut(block), call.stream())?;
            }
            Ok(())
        })
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.run(None, |call| {
            let (Link { library, handle, .. }, [from, to]) = (call.open.link, call.staging());
            for (round, piece) in mine.chunks(self.piece()).enumerate() {
                let (stream, len) = (call.stream(), piece.len());
                call.context.write(from, piece, stream)?;
                // SAFETY: the communicator is open, and every rank's piece fits the staging.
                call.queued(unsafe {
                    (library.ncclAllGather)(from, to, len, UINT8, handle, call.stream)
                })?;
                call.finish()?;
                let packed = &mut call.open.room.packed[..len * self.size];
                call.context.read(to, packed, stream)?;
                for (part, theirs) in all.chunks_mut(mine.len()).zip(packed.chunks(len)) {
                    part[round * self.piece()..][..len].copy_from_slice(theirs);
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
            let ([from, to], stream) = (call.staging(), call.stream());
            for [outgoing, incoming] in self.rounds(send_counts, receive_counts) {
                let ((sends, sent), (receives, received)) =
                    (packing(&outgoing), packing(&incoming));
                for (piece, at) in outgoing.into_iter().zip(sends.iter().cloned()) {
                    call.open.room.packed[at].copy_from_slice(&send[piece]);
                }
                call.context.write(from, &call.open.room.packed[..sent], stream)?;
                call.swap((from, &sends), (to, &receives))?;
                call.finish()?;
                call.context.read(to, &mut call.open.room.packed[..received], stream)?;
                for (piece, at) in incoming.into_iter().zip(receives) {
                    receive[piece].copy_from_slice(&call.open.room.packed[at]);
                }
            }
            Ok(())
        })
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
    ) -> Result<()> {
        self.run(Some(stream as Handle), |call| {
            for [outgoing, incoming] in self.rounds(send_counts, receive_counts) {
                call.swap((send, &outgoing), (receive, &incoming))?;
            }
            call.finish()
        })
    }
}
