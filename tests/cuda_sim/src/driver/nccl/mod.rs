//! An NCCL that works between processes. The library answers to `libnccl.so.2` through a link.

mod wire;

use std::collections::BTreeMap;
use std::ffi::{OsStr, c_char};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use self::wire::{Batch, MessageKind, Transfer};
use super::{Driver, Gpu, Handle, Out, find, lock, new_handle, out, this_thread};
use crate::error::*;

const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;
const IN_PROGRESS: Status = 7;

#[repr(C)]
pub struct UniqueId([u8; 128]);

#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

#[derive(Default)]
struct Comm {
    folder: PathBuf,
    rank: usize,
    size: usize,
    gpu: Gpu,
    blocking: bool,
    connected: bool,
    /// How many messages have gone to each rank, and come from it.
    sent: Vec<u64>,
    received: Vec<u64>,
    /// Calls that are not on their stream yet, and whether the caller has asked about them.
    unqueued: Option<(Handle, Batch, bool)>,
    aborted: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct Nccl {
    comms: BTreeMap<Handle, Comm>,
    /// The open group of each thread, and the communicator that it has used.
    groups: BTreeMap<u64, Option<Handle>>,
}

impl Nccl {
    pub fn live(&self) -> usize {
        self.comms.len()
    }
}

impl Comm {
    fn peer(&self, peer: i32) -> Result<usize> {
        require!((0..self.size as i32).contains(&peer), INVALID_VALUE, "there is no rank {peer}");
        Ok(peer as usize)
    }

    fn send(&mut self, kind: MessageKind, peer: usize, address: u64, len: usize) -> Transfer {
        self.sent[peer] += 1;
        let path = self.folder.join(format!("{}-to-{peer}-{}", self.rank, self.sent[peer]));
        Transfer { kind, path, address, len }
    }

    fn receive(&mut self, kind: MessageKind, peer: usize, address: u64, len: usize) -> Transfer {
        self.received[peer] += 1;
        let path = self.folder.join(format!("{peer}-to-{}-{}", self.rank, self.received[peer]));
        Transfer { kind, path, address, len }
    }

    fn connect(&mut self) -> Status {
        let gpu_of = |rank| fs::read(self.folder.join(format!("rank-{rank}"))).ok();
        let Some(mut gpus) = (0..self.size).map(gpu_of).collect::<Option<Vec<_>>>() else {
            return IN_PROGRESS;
        };
        gpus.sort();
        self.connected = gpus.windows(2).all(|pair| pair[0] != pair[1]);
        if self.connected { SUCCESS } else { INVALID_USAGE }
    }
}

/// Like a driver call, but with NCCL's codes. A broken rule is invalid usage.
fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result<Status>) -> Status {
    let mut driver = lock();
    if let Some(injected) = driver.controls.count(name) {
        return injected;
    }
    body(&mut driver).unwrap_or_else(|error| {
        driver.controls.report(format!("{name}: {}", error.violation.unwrap_or_default()));
        INVALID_USAGE
    })
}

fn bytes_of(count: usize, dtype: u32) -> Result<usize> {
    require!(matches!(dtype, 1 | 4), INVALID_VALUE, "only ncclUint8 and ncclInt64 are simulated");
    Ok(if dtype == 4 { count * 8 } else { count })
}

impl Driver {
    fn comm(&mut self, comm: Handle) -> Result<&mut Comm> {
        find(&mut self.nccl.comms, comm, "communicator")
    }

    fn idle_comm(&mut self, handle: Handle) -> Result<&mut Comm> {
        let grouped = self.nccl.groups.get(&this_thread()) == Some(&Some(handle));
        let comm = self.comm(handle)?;
        let idle = comm.connected && (grouped || comm.unqueued.is_none());
        require!(idle, ILLEGAL_STATE, "the communicator's last call is still in progress");
        Ok(comm)
    }

    /// Adds to the thread's group, or else makes a group of its own.
    fn post(
        &mut self,
        handle: Handle,
        stream: Handle,
        add: impl FnOnce(&mut Comm, &mut Batch) -> Result,
    ) -> Result<Status> {
        let (key, gpu) = self.resolve(stream).map(|(key, stream)| (key, stream.gpu))?;
        let comm = self.idle_comm(handle)?;
        // NCCL's own thread may do the launch, and its default stream is not the caller's.
        let per_thread = stream == 2 && !comm.blocking;
        require!(!per_thread, INVALID_HANDLE, "a non-blocking call has the per-thread stream");
        require!(gpu == comm.gpu, INVALID_HANDLE, "the stream is not on the communicator's GPU");
        let (first, mut batch, _) = comm.unqueued.take().unwrap_or((key, Batch::default(), false));
        require!(first == key, NOT_SUPPORTED, "a group of several streams is not simulated");
        add(comm, &mut batch)?;
        comm.unqueued = Some((key, batch, false));
        let Some(used) = self.nccl.groups.get_mut(&this_thread()) else {
            return self.submit(handle);
        };
        let alone = used.replace(handle).is_none_or(|earlier| earlier == handle);
        require!(alone, NOT_SUPPORTED, "a group of several communicators is not simulated");
        Ok(SUCCESS)
    }

    /// A non-blocking communicator queues its work only when it is asked for the second time.
    fn submit(&mut self, handle: Handle) -> Result<Status> {
        let comm = self.comm(handle)?;
        let blocking = comm.blocking;
        match comm.unqueued.take_if(|(_, _, asked)| std::mem::replace(asked, true) || blocking) {
            Some((stream, batch, _)) => {
                let work = batch.into_work(comm.gpu, comm.aborted.clone());
                self.enqueue(stream, work).map(|()| SUCCESS)
            }
            None => Ok(if comm.unqueued.is_some() { IN_PROGRESS } else { SUCCESS }),
        }
    }
}

/// A message of `len` bytes to every rank, and one from each that lands `stride` after the last.
fn with_every_rank(
    kind: MessageKind,
    send: u64,
    receive: u64,
    len: usize,
    stride: usize,
) -> impl FnOnce(&mut Comm, &mut Batch) -> Result {
    move |comm, batch| {
        for peer in 0..comm.size {
            let to = receive + (peer * stride) as u64;
            batch.sends.push(comm.send(kind, peer, send, len));
            batch.receives.push(comm.receive(kind, peer, to, len));
        }
        Ok(())
    }
}

/// Exports functions whose bodies give an NCCL code.
macro_rules! nccl_exports {
    ($(fn $name:ident($driver:ident: _ $(, $arg:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($arg: $type),*) -> Status {
            call(stringify!($name), |$driver| Ok($body))
        }
    )*};
}

nccl_exports!(
    fn ncclGetVersion(d: _, version: Out<i32>) {
        *out(version)? = d.controls.setting("nccl_version") as i32;
        SUCCESS
    }

    fn ncclGetUniqueId(_d: _, id: Out<UniqueId>) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("nccl-sim-{}-{now}", std::process::id());
        let id = out(id)?;
        id.0.fill(0);
        id.0[..name.len()].copy_from_slice(name.as_bytes());
        SUCCESS
    }

    fn ncclCommCount(d: _, comm: Handle, size: Out<i32>) {
        *out(size)? = d.idle_comm(comm)?.size as i32;
        SUCCESS
    }

    fn ncclCommUserRank(d: _, comm: Handle, rank: Out<i32>) {
        *out(rank)? = d.idle_comm(comm)?.rank as i32;
        SUCCESS
    }

    fn ncclCommCuDevice(d: _, comm: Handle, device: Out<i32>) {
        let gpu = d.idle_comm(comm)?.gpu;
        *out(device)? = d.ordinal(gpu);
        SUCCESS
    }

    fn ncclCommGetAsyncError(d: _, handle: Handle, state: Out<Status>) {
        let comm = d.comm(handle)?;
        *out(state)? = match comm.connected {
            false => comm.connect(),
            true if comm.folder.join("aborted").exists() => REMOTE_ERROR,
            true => d.submit(handle)?,
        };
        SUCCESS
    }

    fn ncclCommFinalize(d: _, comm: Handle) {
        if d.idle_comm(comm)?.blocking { SUCCESS } else { IN_PROGRESS }
    }

    fn ncclCommDestroy(d: _, comm: Handle) {
        let idle = Arc::strong_count(&d.idle_comm(comm)?.aborted) == 1;
        require!(idle, ILLEGAL_STATE, "the communicator has work queued");
        d.nccl.comms.remove(&comm);
        SUCCESS
    }

    fn ncclCommAbort(d: _, handle: Handle) {
        let comm = d.comm(handle)?;
        comm.aborted.store(true, Relaxed);
        fs::write(comm.folder.join("aborted"), [])?;
        d.nccl.comms.remove(&handle);
        SUCCESS
    }

    fn ncclGroupStart(d: _) {
        let outermost = d.nccl.groups.insert(this_thread(), None).is_none();
        require!(outermost, NOT_SUPPORTED, "nested groups are not simulated");
        SUCCESS
    }

    fn ncclGroupEnd(d: _) {
        let group = d.nccl.groups.remove(&this_thread());
        let used = group.ok_or_else(|| violation!(ILLEGAL_STATE, "no group is open"))?;
        match used {
            Some(comm) => d.submit(comm)?,
            None => SUCCESS,
        }
    }

    fn ncclSend(d: _, from: u64, count: usize, dtype: u32, peer: i32, comm: Handle, on: Handle) {
        d.post(comm, on, |comm, batch| {
            let peer = comm.peer(peer)?;
            batch.sends.push(comm.send(MessageKind::Direct, peer, from, bytes_of(count, dtype)?));
            Ok(())
        })?
    }

    fn ncclRecv(d: _, to: u64, count: usize, dtype: u32, peer: i32, comm: Handle, on: Handle) {
        d.post(comm, on, |comm, batch| {
            let peer = comm.peer(peer)?;
            batch.receives.push(comm.receive(
                MessageKind::Direct,
                peer,
                to,
                bytes_of(count, dtype)?,
            ));
            Ok(())
        })?
    }

    fn ncclAllGather(d: _, from: u64, to: u64, count: usize, dtype: u32, comm: Handle, on: Handle) {
        let len = bytes_of(count, dtype)?;
        d.post(comm, on, with_every_rank(MessageKind::Gather, from, to, len, len))?
    }

    fn ncclAllReduce(
        d: _,
        from: u64,
        to: u64,
        count: usize,
        dtype: u32,
        op: u32,
        comm: Handle,
        on: Handle,
    ) {
        require!((dtype, op) == (4, 0), INVALID_VALUE, "only a sum of ncclInt64 is simulated");
        d.post(comm, on, with_every_rank(MessageKind::Sum, from, to, bytes_of(count, dtype)?, 0))?
    }
);

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRankConfig(
    comm: Out<Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> Status {
    let handle = new_handle();
    let blocking = config.is_none_or(|config| config.blocking != 0);
    let mut status = call("ncclCommInitRankConfig", |d| {
        let known = |c: &Config| c.magic == 0xcafebeef && c.version >= 21400 && c.size >= 20;
        require!(config.is_none_or(known), INVALID_VALUE, "the config is not initialised");
        require!((0..size).contains(&rank), INVALID_VALUE, "rank {rank} is not among {size}");
        let name = id.0.split(|&byte| byte == 0).next().unwrap_or_default();
        require!(name.starts_with(b"nccl-sim-"), INVALID_VALUE, "the id is not one of NCCL's");
        let folder = std::env::temp_dir().join(OsStr::from_bytes(name));
        let gpu = d.current()?;
        fs::create_dir_all(&folder)?;
        wire::publish(&folder.join(format!("rank-{rank}")), &[&[gpu as u8]])?;
        let rank = rank as usize;
        let size = size as usize;
        let sent = vec![0; size];
        let received = vec![0; size];
        let fresh = Comm { folder, rank, size, gpu, blocking, sent, received, ..Comm::default() };
        d.nccl.comms.insert(handle, fresh);
        *out(comm)? = handle;
        Ok(IN_PROGRESS)
    });
    while blocking && status == IN_PROGRESS {
        std::thread::sleep(Duration::from_millis(1));
        ncclCommGetAsyncError(handle, Some(&mut status));
    }
    status
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    match status {
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"another rank has aborted",
        _ => c"a simulated error",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: Handle) -> *const c_char {
    c"".as_ptr()
}
