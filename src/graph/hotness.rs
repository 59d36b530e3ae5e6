//! Two estimates of how often each node's features will be looked up, for a store's `hotness`.
//!
//! A sample reaches a node through the edges that leave it, so their number is the cheap estimate.
//! Presampling is the better one: it draws an epoch of samples, and counts.

use std::sync::Mutex;

use super::sample::{GraphSampleOptions, NeighborSampler};
use super::stored::Graph;
use crate::array::{Array, ArrayMut};
use crate::error::{Result, ensure};
use crate::host::fork::lock;
use crate::host::mapped_file::Access;
use crate::host::{arrays, interrupt, memory, parallel};
use crate::random::{KeyedRng, Permutation, Purpose};
use crate::simd::copy::prefetch;

/// Edges whose sources' counts are asked for ahead of their turn.
const AHEAD: usize = 32;
/// Counts that one task sets to zero.
const TASK: usize = 1 << 18;

impl Graph {
    /// Fills `out` with the number of edges that leave each node, or with `incoming` that enter it.
    ///
    /// `out` is an int64 vector with the nodes of all types, one type after another.
    pub fn degrees<'a>(&self, incoming: bool, out: impl Into<ArrayMut<'a>>) -> Result<()> {
        let out = out.into();
        let mut counts = self.zeros_by_type(out)?;
        self.words.while_unchanged(|| {
            for edge_type in self.edge_types() {
                let csc = self.csc(edge_type, Access::Sequential)?;
                self.ensure_readable(if incoming { &edge_type.offsets } else { &edge_type.rows })?;
                if incoming {
                    for (node, count) in counts[edge_type.target].iter_mut().enumerate() {
                        interrupt::check_at(node)?;
                        *count += csc.rows_into(node)?.len() as i64;
                    }
                    continue;
                }
                let counts = &mut *counts[edge_type.source];
                for row in 0..csc.num_edges {
                    interrupt::check_at(row)?;
                    if let Some(&later) = csc.rows.get((row + AHEAD) * csc.widths.row()) {
                        prefetch(counts.as_ptr().wrapping_add(later as usize).cast());
                    }
                    let (source, _) = csc.edge(row)?;
                    counts[source] += 1;
                }
            }
            Ok(())
        })
    }

    /// Samples one shuffled epoch over `seeds`, and fills `out` with the number of its batches that
    /// have each node.
    ///
    /// `fanouts` and `options` are as for [`Self::sample`], and `out` as for [`Self::degrees`].
    pub fn presample<'a>(
        &self,
        seeds: impl Into<Array<'a>>,
        fanouts: impl Into<Array<'a>>,
        batch_size: i64,
        options: &GraphSampleOptions,
        out: impl Into<ArrayMut<'a>>,
    ) -> Result<()> {
        let seeds = &seeds.into().named("seeds");
        let fanouts = &fanouts.into().named("fanouts");
        let out = out.into();
        ensure!(
            batch_size > 0,
            InvalidArgument,
            "batch_size is {batch_size}, but must be positive"
        );
        let sampler = NeighborSampler::new(self, fanouts, options)?;
        let len = seeds.vector_len()?;
        let seeds = arrays::ids(seeds)?;
        sampler.check_seeds(&seeds, "seeds")?;
        let order = Permutation::new(KeyedRng::new(options.seed, Purpose::Presampling), len);
        let counts = Mutex::new(self.zeros_by_type(out)?);
        let batches = parallel::ranges(len, (batch_size as usize).min(len.max(1)));
        parallel::for_each(batches.enumerate(), |(step, batch)| {
            let batch = memory::collect(batch.map(|i| seeds[order.at(i)]), "a batch of seeds")?;
            let sample = sampler.sample_batch(&batch, 0, step as u64)?;
            for (counts, sampled) in lock(&counts).iter_mut().zip(&sample.nodes) {
                sampled.nodes().iter().for_each(|&node| counts[node as usize] += 1);
            }
            Ok(())
        })
    }

    /// The part of `out` for each node type, set to zero.
    fn zeros_by_type<'a>(&self, out: ArrayMut<'a>) -> Result<Vec<&'a mut [i64]>> {
        let mut rest = out.into_slice::<i64>(&[self.num_nodes()])?;
        parallel::for_each(rest.chunks_mut(TASK), |counts| {
            counts.fill(0);
            Ok(())
        })?;
        let sizes = self.node_types().iter().map(|nodes| nodes.num_nodes);
        Ok(sizes.map(|size| rest.split_off_mut(..size).expect("out has them all")).collect())
    }
}
