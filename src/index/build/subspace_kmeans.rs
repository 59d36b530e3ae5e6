//! The short k-means with which OPQ refines one codebook between two rotations.
//!
//! It is Lloyd's algorithm on one thread, with plain `f32` sums in a fixed order. An index's bytes
//! depend on that order, so it cannot be replaced by `cluster`'s k-means.

use super::codebook_search::{CodebookScratch, CodebookSearch};
use crate::distance::{self, CentroidGroups, CentroidHistory, CostMetric, LowDimSearch};
use crate::error::Result;
use crate::host::{interrupt, memory};
use crate::random::{KeyedRng, Permutation};
use crate::simd::{InstructionSet, LANES, Line};

pub(super) const ENTRIES: usize = 256;
/// The k-means iterations for the first rotation, and for each later one.
const FIRST_ITERATIONS: usize = 40;
const LATER_ITERATIONS: usize = 4;

/// One part of each row of the rotated sample.
pub(super) struct SubspaceKMeans {
    pub(super) values: Vec<f32>,
    pub(super) labels: Vec<u32>,
    /// Empty unless the part suits [`LowDimSearch`].
    bounds: Vec<Line>,
    scratch: CodebookScratch,
}

impl SubspaceKMeans {
    pub(super) fn new(len: usize, sub: usize) -> Result<Self> {
        let values = memory::zeroed(len * sub, "the rotation's sample")?;
        let bounds =
            memory::zeroed(if LowDimSearch::suits(ENTRIES, sub) { len } else { 0 }, "bounds")?;
        Ok(Self {
            values,
            labels: memory::zeroed(len, "labels")?,
            bounds,
            scratch: CodebookScratch::new(sub)?,
        })
    }

    /// Lloyd's algorithm, from random rows if it is the `first` time.
    pub(super) fn refine(
        &mut self,
        set: InstructionSet,
        codebook: &mut [f32],
        first: bool,
        rng: KeyedRng,
    ) -> Result<()> {
        let Self { values, labels, bounds, scratch } = self;
        let sub = codebook.len() / ENTRIES;
        let mut sums = memory::zeroed(codebook.len(), "the rotation")?;
        let mut counts = [0u32; ENTRIES];
        let mut bounded: Option<(CentroidGroups, CentroidHistory)> = None;
        // Round 0 finds every entry unused.
        let rounds = if first { 0..=FIRST_ITERATIONS } else { 1..=LATER_ITERATIONS };
        for round in rounds {
            interrupt::check()?;
            if round > 0 {
                let search = if bounds.is_empty() {
                    CodebookSearch::new(set, codebook, sub)?
                } else {
                    if let Some((_, history)) = &mut bounded {
                        history.advance(set, CostMetric::L2, codebook, sub)?;
                    }
                    let (groups, history) = match &bounded {
                        Some(bounded) => bounded,
                        None => &*bounded.insert((
                            CentroidGroups::by_proximity(set, codebook, sub, LANES)?,
                            CentroidHistory::new(codebook, 1)?,
                        )),
                    };
                    CodebookSearch::LowDim(
                        LowDimSearch::grouped(set, codebook, groups, Some(history))?.into(),
                    )
                };
                search.find(values, sub, bounds, scratch, labels);
                distance::sum_by_label(set, values, labels, &mut sums, &mut counts);
            }
            let shuffle = Permutation::new(rng.branch(round), labels.len());
            for (number, (entry, sums)) in
                codebook.chunks_mut(sub).zip(sums.chunks(sub)).enumerate()
            {
                match counts[number] {
                    0 => entry.copy_from_slice(&values[shuffle.at(number) * sub..][..sub]),
                    count => entry.iter_mut().zip(sums).for_each(|(to, x)| *to = x / count as f32),
                }
            }
        }
        Ok(())
    }
}
