//! The centroids of the latest passes, and how far each has come since each of those.
//!
//! A centroid wanders, so it ends up nearer to where it was than the sum of its steps. A bound
//! therefore stays as it was written, with the number of that pass, its *epoch*, and falls by the
//! drift since then. Once the history is full, one pass writes all bounds anew as epoch 0.

use super::codes::margins;
use crate::distance::canonical::{CostMetric, cost, dot};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{InstructionSet, Simd, kernel};

/// What the bounds of one set of rows refer to.
pub(crate) struct CentroidHistory {
    /// The centroids of each epoch, end to end. The last are those of this pass.
    epochs: Vec<f32>,
    /// The values in one epoch.
    len: usize,
    most: usize,
    /// For each centroid, its drift since each epoch that a bound may have.
    drifts: Vec<f32>,
}

impl CentroidHistory {
    /// As many as the three lowest bits of a bound can name.
    pub(crate) const MAX_EPOCHS: usize = 8;

    /// For the pass that first writes bounds. It has room for `most` epochs.
    pub(crate) fn new(centroids: &[f32], most: usize) -> Result<Self> {
        assert!((1..=Self::MAX_EPOCHS).contains(&most));
        let len = centroids.len();
        let mut epochs = memory::with_capacity(most * len, "earlier centroids")?;
        epochs.extend_from_slice(centroids);
        Ok(Self { epochs, len, most, drifts: Vec::new() })
    }

    /// Starts the next pass.
    pub(crate) fn advance(
        &mut self,
        set: InstructionSet,
        metric: CostMetric,
        centroids: &[f32],
        dim: usize,
    ) -> Result<()> {
        let count = self.epochs.len() / self.len;
        let mut drifts = memory::zeroed(self.len / dim * count, "the centroids' drifts")?;
        let step = (1usize << 16).div_ceil(dim);
        let tasks = drifts.chunks_mut(step * count).zip(centroids.chunks(step * dim));
        parallel::for_each(tasks.enumerate(), |(task, (drifts, now))| {
            let before = &self.epochs[task * step * dim..];
            measure(set, metric, before, self.len, now, dim, drifts);
            Ok(())
        })?;
        self.drifts = drifts;
        if count == self.most {
            self.epochs.clear();
        }
        self.epochs.extend_from_slice(centroids);
        Ok(())
    }

    /// That of the bounds which this pass writes.
    pub(super) fn epoch(&self) -> u32 {
        (self.epochs.len() / self.len - 1) as u32
    }

    /// For each centroid, its drift since each epoch. Empty in the pass that first writes bounds.
    pub(super) fn drifts(&self) -> &[f32] {
        &self.drifts
    }
}

/// How much a centroid's move from `before` to `now` can lower a bound. `bounds` has the proof.
#[inline(always)]
fn drift(simd: impl Simd, metric: CostMetric, before: &[f32], now: &[f32]) -> f32 {
    let (e, tiny) = margins(now.len());
    let drift = cost(simd, CostMetric::L2, before, now).sqrt() + tiny.sqrt();
    match metric {
        CostMetric::L2 => drift,
        CostMetric::InnerProduct => {
            drift + e * (dot(simd, before, before).sqrt() + dot(simd, now, now).sqrt())
        }
    }
}

kernel! {
    /// Epoch `i` of the centroids `now` starts at `before[i * stride]`.
    fn measure(
        simd,
        metric: CostMetric,
        before: &[f32],
        stride: usize,
        now: &[f32],
        dim: usize,
        drifts: &mut [f32],
    ) {
        let count = drifts.len() / (now.len() / dim);
        for (i, (drifts, now)) in drifts.chunks_mut(count).zip(now.chunks(dim)).enumerate() {
            for (epoch, out) in drifts.iter_mut().enumerate() {
                *out = drift(simd, metric, &before[epoch * stride + i * dim..][..dim], now);
            }
        }
    }
}
