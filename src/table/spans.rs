//! Finds whether a range of addresses overlaps any of many others, by one binary search.
//!
//! An output must not lie over the rows that are read into it. A table may have thousands of
//! shards, so a small gather cannot afford to compare its output with each.

use std::ops::Range;

/// Ranges of addresses, each with a label. They may overlap each other.
pub(crate) struct SpanIndex<T> {
    /// Sorted by `start`.
    reaches: Vec<Reach<T>>,
}

/// Of the spans that start at `start` or below, the one with `label` goes furthest: up to `end`.
struct Reach<T> {
    start: u64,
    end: u64,
    label: T,
}

impl<T: Copy> SpanIndex<T> {
    pub(crate) fn new(spans: impl Iterator<Item = (Range<u64>, T)>) -> Self {
        let mut reaches = Vec::new();
        for (span, label) in spans.filter(|(span, _)| !span.is_empty()) {
            reaches.push(Reach { start: span.start, end: span.end, label });
        }
        reaches.sort_unstable_by_key(|reach| reach.start);
        for i in 1..reaches.len() {
            if reaches[i - 1].end > reaches[i].end {
                reaches[i] = Reach { start: reaches[i].start, ..reaches[i - 1] };
            }
        }
        Self { reaches }
    }

    /// The label of a span that shares an address with `other`.
    pub(crate) fn overlapping(&self, other: &Range<u64>) -> Option<T> {
        let below = self.reaches.partition_point(|reach| reach.start < other.end);
        let furthest = self.reaches[..below].last()?;
        (furthest.end > other.start && !other.is_empty()).then_some(furthest.label)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn the_index_agrees_with_a_look_at_every_span(
            spans in prop::collection::vec((0u64..60, 0u64..12), 0..8),
            (start, len) in (0u64..70, 0u64..6),
        ) {
            let spans = Vec::from_iter(spans.into_iter().map(|(start, len)| start..start + len));
            let other = start..start + len;
            let overlaps = |span: &Range<u64>| other.clone().any(|address| span.contains(&address));
            match SpanIndex::new(spans.iter().cloned().zip(0..)).overlapping(&other) {
                Some(label) => prop_assert!(overlaps(&spans[label])),
                None => prop_assert!(!spans.iter().any(overlaps)),
            }
        }
    }
}
