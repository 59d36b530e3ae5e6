//! The samplers against the recorded output of the samplers that they replace, and what the other
//! test files share.

mod elastic;
mod elastic_model;
mod state;
mod streams;

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use serde::Deserialize;

use super::groups::SampleGroups;
use super::*;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::Result;
use crate::host::interrupt;
use crate::random::mix;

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
    serde_json::from_str(include_str!("../../../tests/data/samplers.json")).unwrap()
}

fn vector(flags: &[i64]) -> Array<'_> {
    Array::from_slice("flags", flags, &[flags.len()])
}

fn grouped(flags: &Array, options: SamplerOptions) -> Result<Sampler> {
    Sampler::group(flags, GroupOptions::default(), options)
}

fn counted(samples: i64, options: SamplerOptions) -> Result<Sampler> {
    Sampler::group_of_count(samples, GroupOptions::default(), options)
}

fn indices(sampler: &Sampler, epoch: u64) -> Vec<i64> {
    let mut indices = vec![-1; sampler.positions().unwrap().length()];
    let out =
        ArrayMut::from_slice("indices", &mut indices, &[sampler.positions().unwrap().length()]);
    sampler.positions().unwrap().epoch(epoch, Some(out), None).unwrap();
    indices
}

/// Samples, each with its mark: that it is padding, or that it starts a piece.
type MarkedBatch = Vec<(usize, bool)>;

fn marked_batches(indices: &[i64], marks: &[u8], batch_size: usize) -> Vec<MarkedBatch> {
    let samples = indices.iter().zip(marks).map(|(&index, &mark)| (index as usize, mark == 1));
    Vec::from_iter(samples).chunks(batch_size).map(<[_]>::to_vec).collect()
}

fn epoch_batches(sampler: &Sampler, epoch: u64, batch_size: usize) -> Vec<MarkedBatch> {
    let mut padding = vec![2; sampler.positions().unwrap().length()];
    let out =
        ArrayMut::from_bytes(&mut padding, DType::Bool, &[sampler.positions().unwrap().length()])
            .unwrap();
    sampler.positions().unwrap().epoch(epoch, None, Some(out)).unwrap();
    marked_batches(&indices(sampler, epoch), &padding, batch_size)
}

fn next_batches(sampler: &SequenceSampler, steps: usize, batch_size: usize) -> Vec<MarkedBatch> {
    let shape = [steps, batch_size];
    let mut indices = vec![-1i64; steps * batch_size];
    let mut starts = vec![2; steps * batch_size];
    let marks = ArrayMut::from_bytes(&mut starts, DType::Bool, &shape).unwrap();
    sampler.next(ArrayMut::from_slice("indices", &mut indices, &shape), Some(marks)).unwrap();
    marked_batches(&indices, &starts, batch_size)
}

fn options(order: Order, batch_size: usize, world_size: usize, rank: usize) -> SamplerOptions {
    let layout = BatchLayout::new(batch_size as i64, world_size as i64, rank as i64).unwrap();
    SamplerOptions { layout, order: Some(order), seed: 0 }
}

/// Flags for consecutive groups of these sizes.
fn flags_of_sizes(sizes: impl IntoIterator<Item = usize>) -> Vec<i64> {
    (0..).zip(sizes).flat_map(|(flag, size)| vec![flag; size]).collect()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, reason: &str) {
    let message = outcome.err().expect("it was accepted").message;
    assert!(message.contains(reason), "{message}");
}

#[test]
fn group_epochs_are_the_recorded_ones_at_either_width_and_for_spread_out_flags() {
    let cases = recorded().group;
    assert_eq!(cases.len(), 24);
    for case in cases {
        let spread: Vec<i64> = case.flags.iter().map(|flag| (flag + 1) << 50).collect();
        for (expected, rank) in case.indices_by_rank.iter().zip(0..) {
            let layout = BatchLayout::new(case.batch_size, case.world_size, rank).unwrap();
            let options =
                SamplerOptions { layout, order: Some(Order::Reference), seed: case.seed as u64 };
            for sampler in [
                grouped(&vector(&case.flags), options).unwrap(),
                grouped(&vector(&spread), options).unwrap(),
                Sampler::wide_group(
                    SampleGroups::new(&vector(&case.flags)).unwrap(),
                    GroupOptions::default(),
                    options,
                )
                .unwrap(),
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
        let cuts = cuts.unwrap();
        let flags = vector(&case.flags);
        for (expected, rank) in case.batches_by_rank.iter().zip(0..) {
            let layout = BatchLayout::new(case.batch_size, case.world_size, rank).unwrap();
            let options =
                SamplerOptions { layout, order: Some(Order::Reference), seed: case.seed as u64 };
            let sampler = SequenceSampler::with_cuts(&flags, options, cuts, false).unwrap();
            let shape = [expected.len(), layout.batch_size];
            let mut batches = vec![-1i64; shape[0] * shape[1]];
            sampler.next(ArrayMut::from_slice("indices", &mut batches, &shape), None).unwrap();
            assert_eq!(batches, expected.concat());
            assert_eq!(sampler.step(), expected.len() as u64);
        }
    }
}

#[test]
fn groups_are_the_same_for_dense_and_for_spread_out_flags() {
    let dense = Vec::from_iter((0..100_000).map(|i| [0, 1, 3, 7][mix(i) as usize % 4]));
    let spread = Vec::from_iter(dense.iter().map(|&flag| if flag < 2 { flag } else { flag << 40 }));
    let mut members = Vec::from_iter(0..dense.len());
    members.sort_by_key(|&sample| dense[sample]);
    for flags in [dense, spread] {
        let groups = SampleGroups::<usize>::new(&vector(&flags)).unwrap();
        assert!(groups.members == members);
        assert_eq!((groups.count(), groups.first_unused_flag()), (4, 2));
    }
}

/// What `work` returns if the caller is interrupted when the library first asks.
#[allow(unsafe_code)]
fn interrupted<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn stop(_: *mut c_void) -> i32 {
        1
    }
    // SAFETY: `stop` is safe to call at any time.
    unsafe { interrupt::set(Some(stop), ptr::null_mut()) };
    // A new hook is not asked at once.
    std::thread::sleep(Duration::from_millis(60));
    let outcome = work();
    // SAFETY: no hook is set.
    unsafe { interrupt::set(None, ptr::null_mut()) };
    outcome
}

#[test]
fn sorting_splitting_and_a_long_run_of_batches_can_be_interrupted() {
    let mut pairs = Vec::from_iter((0..100_000).map(mix));
    assert!(interrupted(|| interruptible::sort(&mut pairs)).is_err());
    let mut groups = SampleGroups::<usize>::single(1000);
    assert!(interrupted(|| groups.split_into(1000)).is_err());

    let options =
        SamplerOptions { layout: BatchLayout::new(1, 1, 0).unwrap(), order: None, seed: 0 };
    let cuts = Cuts::new(2, 2, 0, 0).unwrap();
    let sampler = SequenceSampler::with_cuts(&vector(&[0, 0, 0, 1]), options, cuts, false).unwrap();
    let shape = [300_000, 1];
    let mut batches = vec![-1i64; shape[0]];
    let mut next = || sampler.next(ArrayMut::from_slice("out", &mut batches, &shape), None);
    assert!(interrupted(&mut next).is_err());
    assert_eq!(sampler.step(), 0);
    next().unwrap();
    sampler.seek(299_999).unwrap();
    let mut last = [-1i64];
    sampler.next(ArrayMut::from_slice("out", &mut last, &[1]), None).unwrap();
    assert_eq!(last, batches[299_999..]);
}
