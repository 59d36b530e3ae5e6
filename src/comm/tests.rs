//! The communicator's verbs and the monitor's rules, on ranks that are threads.

use std::sync::Arc;

use super::communicator::{Alone, Communicator, check_rank};
use super::handle::Comm;
use super::monitor::Traffic;
use super::threads::{self, Rank};
use crate::error::{ErrorKind, Result, ensure, error};

/// What is wrong with an engine.
#[derive(Clone, Copy, PartialEq)]
enum Defect {
    None,
    SumTimesOut,
    AllToAllFlipsABit,
}

struct TestEngine(Arc<Rank>, Defect);

impl Communicator for TestEngine {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn sum(&self, values: &mut [i64]) -> Result<()> {
        ensure!(self.1 != Defect::SumTimesOut, Timeout, "nobody came");
        self.0.sum(values)
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.0.all_gather(mine, all)
    }

    fn all_to_all(
        &self,
        send: &[u8],
        send_counts: &[usize],
        receive: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.0.all_to_all(send, send_counts, receive, receive_counts)?;
        if self.1 == Defect::AllToAllFlipsABit && self.rank() == 0 {
            *receive.last_mut().unwrap() ^= 1;
        }
        Ok(())
    }
}

fn on_ranks<T: Send>(size: usize, defect: Defect, work: impl Fn(Comm) -> T + Sync) -> Vec<T> {
    threads::run(size, |rank| work(Comm::with_engine(TestEngine(rank, defect))))
}

fn synced(comm: &Comm, mut seed: u64) -> Result<u64> {
    comm.sync_random_seed(&mut seed)?;
    Ok(seed)
}

#[test]
fn every_rank_gets_the_first_ranks_seed_in_two_sums() {
    on_ranks(3, Defect::None, |comm| {
        assert_eq!(synced(&comm, u64::MAX - comm.stats().rank as u64).unwrap(), u64::MAX);
        assert_eq!(comm.communicator().traffic(), Traffic { calls: 2, sent: 32, received: 32 });
    });
}

#[test]
fn the_lowest_failing_rank_is_named_on_all_and_the_next_call_works() {
    on_ranks(3, Defect::None, |comm| {
        let rank = comm.stats().rank;
        let outcome = if rank == 0 { Ok(()) } else { Err(error!(NotFound, "no shard {rank}")) };
        let error = comm.agree(outcome).unwrap_err();
        assert_eq!(error.kind, ErrorKind::NotFound);
        assert_eq!(error.message, "rank 1: no shard 1");
        assert_eq!(synced(&comm, 5 + rank as u64).unwrap(), 5);
    });
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    for exchanges in [false, true] {
        on_ranks(2, Defect::None, |comm| {
            if exchanges {
                comm.communicator().expect_exchanges();
            }
            let outcome = match comm.stats().rank {
                0 => synced(&comm, 5).map(drop),
                _ => comm.agree(Ok(())),
            };
            assert_eq!(
                outcome.unwrap_err().message,
                "ranks must agree, but on rank 0 the call is sync_random_seed and on rank 1 the \
                 call is agree"
            );
            assert_eq!(synced(&comm, 5).unwrap(), 5);
        });
    }
}

#[test]
fn a_sound_engine_passes_the_check_and_one_wrong_bit_fails_it_on_all_ranks() {
    for size in 1..=3 {
        for bytes in [0, 1, 13, 10_001] {
            on_ranks(size, Defect::None, |comm| comm.check(bytes).unwrap());
        }
    }
    for error in on_ranks(2, Defect::AllToAllFlipsABit, |comm| comm.check(5000).unwrap_err()) {
        assert_eq!(
            error.message,
            "rank 0: the engine's all_to_all gave wrong bytes for those of rank 1"
        );
    }
}

#[test]
fn a_failure_of_the_engine_breaks_the_communicator_for_good() {
    on_ranks(1, Defect::SumTimesOut, |comm| {
        assert_eq!(synced(&comm, 5).unwrap_err().kind, ErrorKind::Timeout);
        assert!(comm.stats().broken);
        let later = comm.check(1).unwrap_err();
        assert_eq!(later.kind, ErrorKind::Peer);
        assert!(later.message.contains("is broken") && later.message.ends_with("nobody came"));
    });
}

#[test]
fn a_claim_keeps_other_threads_out_and_lets_its_own_in() {
    let comm = Comm::with_engine(Alone);
    let on_another_thread =
        || std::thread::scope(|scope| scope.spawn(|| synced(&comm, 5)).join().unwrap());
    let communicator = comm.communicator();
    let claim = communicator.claim().unwrap();
    assert_eq!(synced(&comm, 5).unwrap(), 5);
    assert!(on_another_thread().unwrap_err().message.contains("in use by another call"));
    drop(claim);
    assert_eq!(on_another_thread().unwrap(), 5);
}

#[test]
fn merging_keeps_every_bit_of_an_odd_number_of_values() {
    let expected = [-0.0, f32::MIN_POSITIVE / 2.0, -1.5, f32::MAX, 3.0];
    on_ranks(2, Defect::None, |comm| {
        let rank = comm.stats().rank;
        let mut values: [f32; 5] =
            std::array::from_fn(|i| if i % 2 == rank { expected[i] } else { 0.0 });
        comm.communicator().merge(&mut values).unwrap();
        assert_eq!(values.map(f32::to_bits), expected.map(f32::to_bits));
    });
}

#[test]
fn a_rank_outside_the_world_is_named() {
    let message = |rank, size| check_rank(rank, size).unwrap_err().message;
    assert_eq!(message(2, 2), "rank is 2, but must be from 0 to 1");
    assert_eq!(message(-1, 2), "rank is -1, but must be from 0 to 1");
    assert_eq!(message(0, 0), "world_size is 0, but must be positive");
    check_rank(1, 2).unwrap();
}
