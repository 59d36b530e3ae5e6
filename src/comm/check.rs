//! A test of an engine and its links: every collective, on bytes that each rank can predict.

use super::{Communicator, parts};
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
pub(crate) fn check(comm: &dyn Communicator, bytes: usize) -> Result<()> {
    let (_turn, ()) = comm.begin("check", Ok(()))?;
    comm.ensure_same(&[("bytes", &bytes)])?;
    check_sum(comm, bytes.min(LONGEST_BLOCK) / 8)?;
    check_all_gather(comm, bytes.min(LONGEST_BLOCK / comm.size()))?;
    check_all_to_all(comm, bytes)
}

fn check_sum(comm: &dyn Communicator, count: usize) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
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
    let (rank, size) = (comm.rank(), comm.size());
    let mut all = comm.agree(memory::zeroed(short * (size + 1), "test messages"))?;
    let (mine, all) = all.split_at_mut(short);
    write(rank, size, mine);
    comm.all_gather(mine, all)?;
    let gathered = |from| verify("all_gather", from, size, &all[from * short..][..short]);
    comm.agree((0..size).try_for_each(gathered))
}

fn check_all_to_all(comm: &dyn Communicator, bytes: usize) -> Result<()> {
    let (rank, size, short) = (comm.rank(), comm.size(), bytes.min(LONGEST_BLOCK));
    // The other lengths are unequal, and some are 0.
    let length = |from: usize, to: usize| match (from + 1, to) == (size, 0) {
        true => bytes,
        false => short / size * ((2 * from + 3 * to) % 4) / 3,
    };
    let send_counts: Vec<_> = (0..size).map(|to| length(rank, to)).collect();
    let receive_counts: Vec<_> = (0..size).map(|from| length(from, rank)).collect();
    let room = |counts: &[usize]| {
        memory::zeroed(counts.iter().copied().fold(0, usize::saturating_add), "test messages")
    };
    let mut send = comm.agree(room(&send_counts))?;
    let mut receive = comm.agree(room(&receive_counts))?;
    parts(&send_counts).enumerate().for_each(|(to, part)| write(rank, to, &mut send[part]));
    let mut gpus = [i64::from(comm.gpu().is_some())];
    comm.sum(&mut gpus)?;
    // On the host; then, if any rank can, on the GPUs, and with ranks of both kinds.
    for on_gpu in [false, true, rank % 2 == 0].into_iter().take(if gpus == [0] { 1 } else { 3 }) {
        let gpu = comm.gpu().filter(|_| on_gpu);
        let staged = comm.agree(gpu.map(|gpu| upload(gpu, &send, receive.len())).transpose())?;
        receive.fill(0);
        let landed = match &staged {
            Some([from, to]) => {
                let (from, stream) = (from.address, std::ptr::null_mut());
                comm.all_to_all_on_gpu(from, &send_counts, to.address, &receive_counts, stream)?;
                to.gpu.enter().and_then(|gpu| gpu.read(to.address, &mut receive, Stream::LEGACY))
            }
            None => Ok(comm.all_to_all(&send, &send_counts, &mut receive, &receive_counts)?),
        };
        let mut received = parts(&receive_counts).enumerate();
        comm.agree(landed.and_then(|()| {
            received.try_for_each(|(from, at)| verify("all_to_all", from, rank, &receive[at]))
        }))?;
    }
    Ok(())
}

/// A copy of `send` on the GPU, and room for what is to be received.
fn upload(gpu: i32, send: &[u8], room: usize) -> Result<[DeviceMemory; 2]> {
    let context = Gpu::get(gpu)?.enter()?;
    Ok([context.upload(send, "test messages")?, context.allocate(room, "test messages")?])
}
