//! Loops and a sort over all samples that stop when the caller is interrupted, as by Ctrl-C. Each
//! works through a fixed number of items, and then checks for an interrupt.

use crate::error::Result;
use crate::host::{interrupt, parallel};
use crate::random::mix;

/// Items between two looks for an interrupt.
const INTERRUPT_INTERVAL: usize = 1 << 15;

/// Calls `visit` with each number below `count`, in order.
pub(super) fn for_each(count: usize, mut visit: impl FnMut(usize)) -> Result<()> {
    for interval in parallel::ranges(count, INTERRUPT_INTERVAL) {
        interrupt::check()?;
        interval.for_each(&mut visit);
    }
    Ok(())
}

/// Sorts items that all differ: a quicksort, down to parts that the standard library sorts at once.
pub(super) fn sort<T: Copy + Ord>(mut items: &mut [T]) -> Result<()> {
    while items.len() > INTERRUPT_INTERVAL {
        let last = items.len() - 1;
        let mut candidates = [1, 2, 3].map(|i| mix((last + i) as u64) as usize % items.len());
        candidates.sort_unstable_by_key(|&place| items[place]);
        items.swap(candidates[1], last);
        let pivot = items[last];
        let mut smaller = 0;
        for_each(last, |i| {
            let is_smaller = items[i] < pivot;
            items.swap(smaller, i);
            smaller += usize::from(is_smaller);
        })?;
        items.swap(smaller, last);
        let (low, high) = items.split_at_mut(smaller);
        let mut parts = [low, &mut high[1..]];
        // Only the shorter part is sorted by a call, which bounds the depth.
        parts.sort_by_key(|part| part.len());
        let [shorter, longer] = parts;
        sort(shorter)?;
        items = longer;
    }
    interrupt::check()?;
    items.sort_unstable();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorting_agrees_with_the_standard_library() {
        let keys: [fn(u64) -> u64; 4] = [mix, |i| mix(i) % 3, |i| i, |i| !i];
        for len in [0, INTERRUPT_INTERVAL, INTERRUPT_INTERVAL + 1, 5 * INTERRUPT_INTERVAL] {
            for key in keys {
                let mut pairs = Vec::from_iter((0..len as u64).map(|i| [key(i), i]));
                let mut expected = pairs.clone();
                expected.sort();
                sort(&mut pairs).unwrap();
                assert!(pairs == expected);
            }
        }
    }
}
