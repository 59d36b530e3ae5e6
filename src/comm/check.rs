//! A test of an engine and its links: every collective, on bytes that each rank can predict.

use super::communicator::{Communicator, parts};
use crate::cuda::{DeviceMemory, Gpu, Stream};
use crate::error::{Result, ensure};
use crate::host::memory;

/// A message is this pattern over and over. The length is prime, so a misplaced piece shows.
const PERIOD: usize = 4093;
/// The most bytes of a collective, but for its one long message.
const LONGEST_BLOCK: usize = 40 << 20;

fn pattern(from: usize, to: usize) -> Vec<u8> {
    let byte = |i: usize| crc32fast::hash(bytemuck::bytes_of(&[from, to, i])) as u8;
    (0..PERIOD).map(byte).collect()
}

fn write(from: usize, to: usize, message: &mut [u8]) {
    let pattern = pattern(from, to);
    message.chunks_mut(PERIOD).for_each(|piece| piece.copy_from_slice(&pattern[..piece.len()]));
}

fn verify(collective: &str, from: usize, to: usize, message: &[u8]) -> Result<()> {
    let pattern = pattern(from, to);
    let intact = message.chunks(PERIOD).all(|piece| pattern.starts_with(piece));
    ensure!(intact, Peer, "the engine's {collective} gave wrong bytes for those of rank {from}");
    Ok(())
}

/// Collective. The longest message, from the last rank to the first, has `bytes`.
pub(super) fn check(comm: &dyn Communicator, bytes: usize) -> Result<()> {
    let (_claim, ()) = comm.begin("check", Ok(()))?;
    comm.ensure_same(&[("bytes", &bytes)])?;
    check_sum(comm, bytes.min(LONGEST_BLOCK) / 8)?;
    check_all_gather(comm, bytes.min(LONGEST_BLOCK / comm.size()))?;
    check_all_to_all(comm, bytes)
}

fn check_sum(comm: &dyn Communicator, count: usize) -> Result<()> {
    let rank = comm.rank();
    let size = comm.size();
    // These need both halves of an integer, and its sign.
    let term = |rank: usize, i: usize| ((rank + 1) * i) as i64 * -257 + (1 << 40);
    let mut values =
        comm.agree(memory::collect((0..count).map(|i| term(rank, i)), "test messages"))?;
    comm.sum(&mut values)?;
    comm.agree(values.iter().enumerate().try_for_each(|(i, &value)| {
        let expected: i64 = (0..size).map(|rank| term(rank, i)).sum();
        ensure!(value == expected, Peer, "the engine's sum gave {value} for {expected}");
        Ok(())
    }))
}

fn check_all_gather(comm: &dyn Communicator, short: usize) -> Result<()> {
    let rank = comm.rank();
    let size = comm.size();
    let mut all = comm.agree(memory::zeroed(short * (size + 1), "test messages"))?;
    let (mine, all) = all.split_at_mut(short);
    write(rank, size, mine);
    comm.all_gather(mine, all)?;
    let gathered = |from| verify("all_gather", from, size, &all[from * short..][..short]);
    comm.agree((0..size).try_for_each(gathered))
}

fn check_all_to_all(comm: &dyn Communicator, bytes: usize) -> Result<()> {
    let rank = comm.rank();
    let size = comm.size();
    let short = bytes.min(LONGEST_BLOCK);
    // The other lengths are unequal, and some are 0.
    let length = |from: usize, to: usize| {
        if from == size - 1 && to == 0 {
            bytes
        } else {
            short / size * ((2 * from + 3 * to) % 4) / 3
        }
    };
    let send_counts: Vec<_> = (0..size).map(|to| length(rank, to)).collect();
    let receive_counts: Vec<_> = (0..size).map(|from| length(from, rank)).collect();
    let room = |counts: &[usize]| {
        memory::zeroed(counts.iter().copied().fold(0, usize::saturating_add), "test messages")
    };
    let mut send = comm.agree(room(&send_counts))?;
    let mut receive = comm.agree(room(&receive_counts))?;
    for (to, part) in parts(&send_counts).enumerate() {
        write(rank, to, &mut send[part]);
    }
    let mut gpus = [i64::from(comm.gpu().is_some())];
    comm.sum(&mut gpus)?;
    // On the host; then, if any rank can, on the GPUs, and with ranks of both kinds.
    let passes = if gpus == [0] { 1 } else { 3 };
    for on_gpu in [false, true, rank.is_multiple_of(2)].into_iter().take(passes) {
        let buffers = match comm.gpu() {
            Some(gpu) if on_gpu => GpuBuffers::new(gpu, &send, receive.len()).map(Some),
            _ => Ok(None),
        };
        let buffers = comm.agree(buffers)?;
        receive.fill(0);
        // The engine's failures end the call at once. A failed download is this rank's alone.
        let downloaded = match &buffers {
            Some(buffers) => {
                let from = buffers.send.address;
                let to = buffers.receive.address;
                let stream = std::ptr::null_mut();
                comm.all_to_all_on_gpu(from, &send_counts, to, &receive_counts, stream, false)?;
                buffers.gpu.enter().and_then(|gpu| gpu.read(to, &mut receive, Stream::LEGACY))
            }
            None => {
                comm.all_to_all(&send, &send_counts, &mut receive, &receive_counts)?;
                Ok(())
            }
        };
        let mut received = parts(&receive_counts).enumerate();
        comm.agree(downloaded.and_then(|()| {
            received.try_for_each(|(from, at)| verify("all_to_all", from, rank, &receive[at]))
        }))?;
    }
    Ok(())
}

/// The two buffers of an all-to-all, on a GPU.
struct GpuBuffers {
    gpu: &'static Gpu,
    send: DeviceMemory,
    receive: DeviceMemory,
}

impl GpuBuffers {
    fn new(ordinal: i32, send: &[u8], receive_len: usize) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        let context = gpu.enter()?;
        let send = context.upload(send, "test messages")?;
        let receive = context.allocate(receive_len, "test messages")?;
        Ok(Self { gpu, send, receive })
    }
}
