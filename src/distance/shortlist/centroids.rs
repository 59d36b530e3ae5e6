//! Codes the centroids for one pass, and packs them into panels, group after group.

use super::bounds::BoundRules;
use super::codes::{self, Precision, RowQuantizer};
use super::groups::CentroidGroups;
use super::history::CentroidHistory;
use crate::distance::canonical::CostMetric;
use crate::distance::costs::{TOGETHER, pairwise};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::copy::{CACHE_LINE, PacedPrefetch};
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
    pub(super) rules: BoundRules,
    /// Whether bounds and drifts are for each centroid instead, as `few` takes them.
    pub(super) is_few: bool,
}

impl<'a> ShortlistSearch<'a> {
    pub(crate) const MAX_COLUMNS: usize = codes::MAX_CODED_COLUMNS;
    /// The most centroids that can each have a bound.
    pub(crate) const MAX_FEW: usize = CentroidGroups::MAX_COUNT;

    /// There is a `history` if rows keep bounds. If `is_few`, those are for each centroid, of which
    /// there are at most [`Self::MAX_FEW`], in `groups` that are panels in order. No value may pass
    /// `value_limit`.
    pub(crate) fn new(
        set: InstructionSet,
        metric: CostMetric,
        precision: Precision,
        centroids: &'a [f32],
        groups: &'a CentroidGroups,
        history: Option<&CentroidHistory>,
        is_few: bool,
    ) -> Result<Self> {
        assert!(!is_few || groups.order.is_sorted() && groups.are_panels());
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
        let rules = BoundRules::new(metric, dim, groups, history, is_few);
        Ok(Self { quantizer, centroids, groups, panels, norms, rules, is_few })
    }

    pub(crate) fn dim(&self) -> usize {
        self.quantizer.dim
    }

    /// The cost of each of a block's `rows` that `numbers` names with the centroid of its label.
    /// Meanwhile it fetches some of `next`.
    #[inline(always)]
    pub(super) fn costs(
        &self,
        simd: impl Simd,
        rows: &[f32],
        numbers: [usize; TOGETHER],
        labels: [u32; TOGETHER],
        next: &mut &[u8],
    ) -> [f32; TOGETHER] {
        let dim = self.dim();
        let row = |i: usize| &rows[numbers[i] * dim..][..dim];
        let centroid = |i: usize| &self.centroids[labels[i] as usize * dim..][..dim];
        let rows = [row(0), row(1), row(2), row(3)];
        let centroids = [centroid(0), centroid(1), centroid(2), centroid(3)];
        let ahead = Some(PacedPrefetch::take(next, dim / LANES, CACHE_LINE));
        match self.quantizer.metric {
            CostMetric::L2 => pairwise(simd, true, rows, centroids, ahead),
            CostMetric::InnerProduct => pairwise(simd, false, rows, centroids, ahead),
        }
    }

    /// The lines that hold a value for each group.
    #[inline(always)]
    pub(super) fn width(&self) -> usize {
        self.groups.count().div_ceil(LANES)
    }
}
