//! A sort that can be interrupted, for the random keys of samples and of a graph's nodes.
//!
//! The keys are spread evenly, so one pass puts the values into buckets of about equal size. The
//! buckets are then sorted in parallel, with a check for an interrupt between them.

use bytemuck::Zeroable;

use crate::error::Result;
use crate::host::{interrupt, memory, parallel};

/// The values that a bucket holds on average.
const BUCKET: usize = 1 << 16;

/// The `values` in the order of their keys, which are spread evenly from 0 to `largest`.
pub(super) fn by_random_key<T: Copy + Send + Zeroable>(
    values: &[T],
    largest: u64,
    key: impl Fn(T) -> u64 + Sync,
) -> Result<Vec<T>> {
    let count = values.len() / BUCKET + 1;
    let bucket_of = |value| (key(value) as u128 * count as u128 / (largest as u128 + 1)) as usize;
    let mut lengths: Vec<usize> = memory::zeroed(count, "sorting")?;
    for (i, &value) in values.iter().enumerate() {
        interrupt::check_at(i)?;
        lengths[bucket_of(value)] += 1;
    }
    let mut sorted = memory::zeroed(values.len(), "sorting")?;
    let mut rest = &mut sorted[..];
    let buckets = lengths.iter().map(|&length| rest.split_off_mut(..length).unwrap_or_default());
    let mut buckets = memory::collect(buckets, "sorting")?;
    for (i, &value) in values.iter().enumerate() {
        interrupt::check_at(i)?;
        let bucket = bucket_of(value);
        lengths[bucket] -= 1;
        buckets[bucket][lengths[bucket]] = value;
    }
    parallel::for_each(buckets.into_iter(), |bucket| {
        bucket.sort_unstable_by_key(|&value| key(value));
        Ok(())
    })?;
    Ok(sorted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::mix;

    #[test]
    fn it_agrees_with_a_plain_sort_on_several_buckets() {
        for len in [0, 1, 3 * BUCKET as u64 + 5] {
            let mut values = Vec::from_iter(0..len);
            let sorted = by_random_key(&values, u64::MAX, mix).unwrap();
            values.sort_by_key(|&value| mix(value));
            assert_eq!(sorted, values);
        }
    }
}
