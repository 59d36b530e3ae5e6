//! Codes the centroids for one pass, and packs them into panels, group after group.

use super::codes::{self, Precision, RowQuantizer};
use super::groups::{CentroidGroups, PerGroup};
use crate::distance::canonical::{Metric, cost};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{InstructionSet, LANES, Line, Simd};

/// Centroids, coded and laid out for the tiles.
pub(crate) struct ShortlistSearch<'a> {
    pub(super) quantizer: RowQuantizer,
    pub(super) centroids: &'a [f32],
    pub(super) groups: &'a CentroidGroups,
    /// Each is [`RowQuantizer::panel_len`] lines.
    pub(super) panels: Vec<Line>,
    /// The largest norm in each panel.
    pub(super) norms: Vec<f32>,
    /// The largest drift in each group, if the bounds are from the last pass.
    pub(super) drifts: Option<PerGroup>,
}

impl<'a> ShortlistSearch<'a> {
    pub(crate) const MAX_COLUMNS: usize = codes::MAX_CODED_COLUMNS;

    /// `drifts` are from `bounds::drifts`, or empty if no bounds have been written for `groups`.
    /// No value may pass `value_limit`.
    pub(crate) fn new(
        set: InstructionSet,
        metric: Metric,
        precision: Precision,
        centroids: &'a [f32],
        groups: &'a CentroidGroups,
        drifts: &[f32],
    ) -> Result<Self> {
        let dim = centroids.len() / groups.order.len();
        let quantizer = RowQuantizer::new(set, metric, precision, centroids, dim)?;
        let count = groups.order.len().div_ceil(LANES);
        let len = quantizer.panel_len();
        let mut panels = memory::zeroed(count * len, "coded centroids")?;
        let mut norms = memory::zeroed(count, "coded centroids")?;
        let per_task = (1 << 12) / dim + 1;
        let outputs = panels.chunks_mut(per_task * len).zip(norms.chunks_mut(per_task));
        parallel::fold(
            groups.order.chunks(per_task * LANES).zip(outputs),
            || memory::zeroed(quantizer.stride(), "a row"),
            |code, (labels, (panels, norms))| {
                let outputs = panels.chunks_mut(len).zip(norms);
                for (labels, (panel, norm)) in labels.chunks(LANES).zip(outputs) {
                    *norm = codes::pack(set, &quantizer, centroids, labels, code, panel);
                }
                Ok(())
            },
        )?;
        let drifts = (!drifts.is_empty()).then(|| groups.largest(drifts));
        Ok(Self { quantizer, centroids, groups, panels, norms, drifts })
    }

    pub(crate) fn dim(&self) -> usize {
        self.quantizer.dim
    }

    #[inline(always)]
    pub(super) fn cost(&self, simd: impl Simd, row: &[f32], label: u32) -> f32 {
        let centroid = &self.centroids[label as usize * row.len()..][..row.len()];
        cost(simd, self.quantizer.metric, row, centroid)
    }

    /// The lines that hold a value for each group.
    #[inline(always)]
    pub(super) fn width(&self) -> usize {
        self.groups.count().div_ceil(LANES)
    }
}
