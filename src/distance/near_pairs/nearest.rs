//! Picks the nearest of many things, and those that are nearly as near, from their distances.

use crate::simd::{LANES, Line, kernel};

/// Which are picked besides the nearest. A reach is a difference of distances that are not squared.
#[derive(Clone, Copy)]
pub(crate) struct NearestRule {
    /// How much farther than the nearest the second may be.
    pub(crate) second_reach: f32,
    /// How much farther than the nearest any other may be.
    pub(crate) reach: f32,
    /// The most that are picked.
    pub(crate) most: usize,
}

kernel! {
    /// Sets `nearest` to the squared distance and the number of each that is picked, nearest first
    /// and with ties going to the lowest number. Only the first `count` of `distances` count: they
    /// are not negative, and the others are larger.
    pub(crate) fn list_nearest(
        simd,
        distances: &[Line],
        count: usize,
        rule: NearestRule,
        nearest: &mut Vec<(f32, u32)>,
    ) {
        let mut least = simd.load(&Line::INFINITE.0);
        let mut runner_up = least;
        for line in distances {
            let line = simd.load(&line.0);
            runner_up = simd.min(runner_up, simd.max(least, line));
            least = simd.min(least, line);
        }
        let first = simd.least(least);
        let lane = simd.first_at_most(least, first) as usize;
        let mut others = simd.store(least);
        others[lane] = simd.store(runner_up)[lane];
        let second = simd.least(simd.load(&others));
        let limit_at = |reach: f32| {
            let distance = first.sqrt() + reach;
            (distance * distance).max(first)
        };
        let limit = limit_at(rule.reach).max(second.min(limit_at(rule.second_reach)));
        nearest.clear();
        for (start, line) in (0..).step_by(LANES).zip(distances) {
            let mut lanes = simd.at_most(simd.load(&line.0), limit);
            while lanes != 0 {
                let lane = lanes.trailing_zeros() as usize;
                if start + lane < count {
                    nearest.push((line.0[lane], (start + lane) as u32));
                }
                lanes &= lanes - 1;
            }
        }
        keep_nearest(nearest, rule.most);
    }
}

fn keep_nearest(nearest: &mut Vec<(f32, u32)>, most: usize) {
    let key = |&(distance, number): &(f32, u32)| (distance.to_bits(), number);
    if nearest.len() > most {
        nearest.select_nth_unstable_by_key(most, key);
        nearest.truncate(most);
    }
    nearest.sort_unstable_by_key(key);
}
