//! Both samplers against the recorded output of the samplers that they replace.

use serde::Deserialize;

use super::groups::Groups;
use super::*;
use crate::array::{Array, ArrayMut};

#[derive(Deserialize)]
struct Recorded {
    group: Vec<GroupCase>,
    sequence: Vec<SequenceCase>,
}

#[derive(Deserialize)]
struct GroupCase {
    flags: Vec<i64>,
    batch_size: i64,
    world_size: i64,
    seed: i64,
    epoch: u64,
    indices_by_rank: Vec<Vec<i64>>,
}

#[derive(Deserialize)]
struct SequenceCase {
    flags: Vec<i64>,
    batch_size: i64,
    world_size: i64,
    seed: i64,
    seq_split_num: i64,
    warmup_split_num: i64,
    num_iters_to_seq: i64,
    batches_by_rank: Vec<Vec<Vec<i64>>>,
}

fn recorded() -> Recorded {
    serde_json::from_str(include_str!("../../tests/data/samplers.json")).unwrap()
}

fn vector(flags: &[i64]) -> Array<'_> {
    Array::from_slice("flags", flags, &[flags.len()])
}

fn indices(sampler: &GroupSampler, epoch: u64) -> Vec<i64> {
    let mut indices = vec![-1; sampler.len()];
    let out = ArrayMut::from_slice("indices", &mut indices, &[sampler.len()]);
    sampler.slice(epoch, 0, sampler.len(), Some(out), None).unwrap();
    indices
}

#[test]
fn group_epochs_are_the_recorded_ones_at_either_width_and_for_spread_out_flags() {
    let cases = recorded().group;
    assert_eq!(cases.len(), 24);
    for case in cases {
        let spread: Vec<i64> = case.flags.iter().map(|flag| (flag + 1) << 50).collect();
        for (expected, rank) in case.indices_by_rank.iter().zip(0..) {
            let share = Share::new(case.batch_size, case.world_size, rank).unwrap();
            let deal = Deal { share, order: Some(Order::Reference), seed: case.seed as u64 };
            for sampler in [
                GroupSampler::new(&vector(&case.flags), deal).unwrap(),
                GroupSampler::new(&vector(&spread), deal).unwrap(),
                GroupSampler::wide(Groups::new(&vector(&case.flags)).unwrap(), deal).unwrap(),
            ] {
                assert_eq!(&indices(&sampler, case.epoch), expected);
            }
        }
    }
}

#[test]
fn sequences_are_the_recorded_ones() {
    let cases = recorded().sequence;
    assert_eq!(cases.len(), 20);
    for case in cases {
        let cuts =
            Cuts::new(case.seq_split_num, case.warmup_split_num + 1, case.num_iters_to_seq, 0);
        let (cuts, flags) = (cuts.unwrap(), vector(&case.flags));
        for (expected, rank) in case.batches_by_rank.iter().zip(0..) {
            let share = Share::new(case.batch_size, case.world_size, rank).unwrap();
            let deal = Deal { share, order: Some(Order::Reference), seed: case.seed as u64 };
            let sampler = SequenceSampler::new(&flags, deal, cuts, false).unwrap();
            let shape = [expected.len(), share.batch_size];
            let mut batches = vec![-1i64; shape[0] * shape[1]];
            sampler
                .next(ArrayMut::from_slice("indices", &mut batches, &shape), None, &shape)
                .unwrap();
            assert_eq!(batches, expected.concat());
            assert_eq!(sampler.steps(), expected.len() as u64);
        }
    }
}
