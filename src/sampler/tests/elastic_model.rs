//! The elastic orders as `docs/internals/sampler-orders.md` defines them, in plain loops that share no code
//! with the samplers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::MarkedBatch;

const STEPS: u64 = 32;
const MEMBERS: u64 = 33;
const PASSES: u64 = 34;
const CUTS: u64 = 35;
const PIECES: u64 = 36;

fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

fn draw(key: u64, counter: u64) -> u64 {
    mix(key ^ mix(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn key(seed: u64, path: &[u64]) -> u64 {
    path.iter().fold(mix(seed), |key, &number| draw(key, number))
}

fn by_swaps<T>(key: u64, mut items: Vec<T>) -> Vec<T> {
    for i in 0..items.len() {
        let product = u128::from(draw(key, i as u64)) * (items.len() - i) as u128;
        items.swap(i, i + (product >> 64) as usize);
    }
    items
}

fn by_bijection<T: Clone>(key: u64, items: Vec<T>) -> Vec<T> {
    let half = (4..).find(|half| 1 << (2 * half) >= items.len()).unwrap();
    let item_at = |mut position: u64| loop {
        let mut high = position >> half;
        let mut low = position % (1 << half);
        for round in 0..8 {
            (high, low) = (low, high ^ (mix(draw(key, round) ^ low) % (1 << half)));
        }
        position = high << half | low;
        if let Some(item) = items.get(position as usize) {
            return item.clone();
        }
    };
    (0..items.len() as u64).map(item_at).collect()
}

fn groups_of(flags: &[i64]) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (sample, flag) in flags.iter().enumerate() {
        groups.entry(flag).or_default().push(sample);
    }
    groups.into_values().collect()
}

/// The global batches of an epoch of the group sampler.
pub(super) fn group_epoch(
    flags: &[i64],
    global_batch: usize,
    seed: u64,
    epoch: u64,
) -> Vec<MarkedBatch> {
    let mut batches = Vec::new();
    for (group, members) in (0..).zip(groups_of(flags)) {
        let size = members.len();
        let shuffle = if size <= 64 { by_swaps } else { by_bijection };
        let members = shuffle(key(seed, &[MEMBERS, epoch, group]), members);
        let padded =
            (0..size.next_multiple_of(global_batch)).map(|i| (members[i % size], i >= size));
        batches.extend(Vec::from_iter(padded).chunks(global_batch).map(<[_]>::to_vec));
    }
    by_bijection(key(seed, &[STEPS, epoch]), batches)
}

fn split(groups: Vec<Vec<usize>>, wanted: usize) -> Vec<Vec<usize>> {
    let mut runs = vec![1; groups.len()];
    for _ in groups.len()..wanted {
        let longest = (0..groups.len()).min_by_key(|&g| Reverse(groups[g].len().div_ceil(runs[g])));
        runs[longest.unwrap()] += 1;
    }
    let mut parts = Vec::new();
    for (mut frames, count) in groups.into_iter().zip(runs) {
        for left in (1..=count).rev() {
            parts.push(frames.drain(..frames.len().div_ceil(left)).collect());
        }
    }
    parts
}

/// The first global batches of the sequence sampler. `pieces` gives the number to cut at a step.
pub(super) fn sequence(
    flags: &[i64],
    global_batch: usize,
    seed: u64,
    pieces: impl Fn(u64) -> usize,
    steps: usize,
) -> Vec<MarkedBatch> {
    let groups = split(groups_of(flags), global_batch);
    let mut turns = (0..).flat_map(|pass| {
        let mut order = Vec::from_iter(0..groups.len() as u64);
        order.sort_by_key(|&group| draw(key(seed, &[PASSES, pass]), group) >> 32);
        order
    });
    let mut playing = vec![None; global_batch];
    let mut frames = vec![VecDeque::new(); global_batch];
    let mut batches = Vec::new();
    for step in 0..steps as u64 {
        let idle = Vec::from_iter((0..global_batch).filter(|&slot| frames[slot].is_empty()));
        for &slot in &idle {
            playing[slot] = None;
        }
        for slot in idle {
            let group = turns.find(|&group| !playing.contains(&Some(group))).unwrap();
            playing[slot] = Some(group);
            let members = &groups[group as usize];
            let mut cuts = by_swaps(key(seed, &[CUTS, step, group]), (1..members.len()).collect());
            cuts.truncate(pieces(step) - 1);
            cuts.extend([0, members.len()]);
            cuts.sort();
            for piece in by_swaps(key(seed, &[PIECES, step, group]), cuts.windows(2).collect()) {
                frames[slot].extend((piece[0]..piece[1]).map(|i| (members[i], i == piece[0])));
            }
        }
        batches.push(frames.iter_mut().map(|left| left.pop_front().unwrap()).collect());
    }
    batches
}
