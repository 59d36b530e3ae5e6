//! Picks and sorts the lowest of many items, in steps between which the caller can interrupt.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{interrupt, memory, parallel};
use crate::error::Result;

/// Items that are handled between two looks for an interrupt.
const BLOCK: usize = 1 << 17;

/// A key to sort by, and what it belongs to, which breaks ties.
pub(crate) type Keyed = (u64, usize);

/// A key that falls as the score rises.
pub(crate) fn hottest_first(score: f64) -> u64 {
    // Adding zero makes the two zeros tie.
    let bits = (score + 0.0).to_bits();
    if score < 0.0 { bits } else { !bits & (u64::MAX >> 1) }
}

/// The `count` lowest items, ascending. It sorts blocks and merges them, so it can be interrupted.
pub(crate) fn lowest(mut items: Vec<Keyed>, count: usize) -> Result<Vec<Keyed>> {
    let count = count.min(items.len());
    parallel::for_each(items.chunks_mut(BLOCK), |block| {
        let wanted = count.min(block.len());
        if wanted < block.len() {
            block.select_nth_unstable(wanted);
        }
        block[..wanted].sort_unstable();
        Ok(())
    })?;
    let mut heads = BinaryHeap::from_iter(
        (0..items.len()).step_by(BLOCK).map(|first| Reverse((items[first], first))),
    );
    let mut merged = memory::with_capacity(count, "sorting")?;
    while merged.len() < count {
        if merged.len().is_multiple_of(BLOCK) {
            interrupt::check()?;
        }
        let Reverse((item, at)) = heads.pop().expect("there are at least `count` items");
        merged.push(item);
        let next = at + 1;
        if next < items.len() && !next.is_multiple_of(BLOCK) {
            heads.push(Reverse((items[next], next)));
        }
    }
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_of_several_blocks_are_those_of_a_plain_sort() {
        let items = Vec::from_iter((0..2 * BLOCK + 77).map(|i| (i as u64 * 7919 % 1009, i)));
        let mut sorted = items.clone();
        sorted.sort_unstable();
        for count in [0, 1, 500, BLOCK + 1, usize::MAX] {
            assert!(lowest(items.clone(), count).unwrap() == sorted[..count.min(items.len())]);
        }
    }

    #[test]
    fn keys_fall_as_scores_rise() {
        let scores = [f64::INFINITY, 2.0, 1e-320, 0.0, -1e-320, -1.0, -2.0, f64::NEG_INFINITY];
        assert!(scores.map(hottest_first).is_sorted_by(|one, next| one < next));
        assert_eq!(hottest_first(-0.0), hottest_first(0.0));
    }
}
