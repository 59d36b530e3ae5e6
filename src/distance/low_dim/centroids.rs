//! Lays out the centroids for one pass, in groups of 16: as 16-bit codes for `tiles`, and column by
//! column as floats for `exact`.

use crate::distance::canonical::CostMetric;
use crate::distance::shortlist::{BoundRules, CentroidGroups, CentroidHistory};
use crate::distance::tiles::median_of_a_few;
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line};

/// Rows are padded with zeros, which change no distance, to one of these widths.
const WIDTHS: [usize; 6] = [2, 4, 6, 8, 12, LowDimSearch::MAX_COLUMNS];
pub(super) const MAX_GROUPS: usize = LowDimSearch::MAX_CENTROIDS / LANES;
/// Adding it rounds a small value to an integer, which is left in the low bits.
pub(super) const ROUNDER: f32 = (3 << 22) as f32;

/// Centroids, laid out for the squared Euclidean distance.
pub(crate) struct LowDimSearch {
    pub(super) set: InstructionSet,
    pub(super) dim: usize,
    pub(super) width: usize,
    pub(super) centre: [f32; Self::MAX_COLUMNS],
    pub(super) scale: f32,
    /// The largest magnitude in a code.
    pub(super) max_code: f32,
    /// For each centroid, as bits: the squared norm of its code, then -2 times that code, in pairs.
    pub(super) terms: Vec<f32>,
    /// For each group, a line for each column.
    pub(super) columns: Vec<Line>,
    /// Ascending within each group, so that the first lane wins a tie.
    pub(super) labels: [[u8; LANES]; MAX_GROUPS],
    pub(super) group_of: [u8; Self::MAX_CENTROIDS],
    pub(super) rules: BoundRules,
}

impl LowDimSearch {
    pub(crate) const MAX_COLUMNS: usize = LANES;
    pub(crate) const MAX_CENTROIDS: usize = 256;

    pub(crate) fn suits(k: usize, dim: usize) -> bool {
        k <= Self::MAX_CENTROIDS && dim <= Self::MAX_COLUMNS
    }

    /// As for `TileSearch::new`, with centroids that it [`Self::suits`].
    pub(crate) fn new(set: InstructionSet, centroids: &[f32], dim: usize) -> Result<Self> {
        Self::grouped(
            set,
            centroids,
            &CentroidGroups::in_order(centroids.len() / dim, MAX_GROUPS)?,
            None,
        )
    }

    /// For passes that keep bounds, with a `history` as for `ShortlistSearch::new`. Each of the
    /// `groups` is one panel.
    pub(crate) fn grouped(
        set: InstructionSet,
        centroids: &[f32],
        groups: &CentroidGroups,
        history: Option<&CentroidHistory>,
    ) -> Result<Self> {
        assert!(groups.are_panels());
        let dim = centroids.len() / groups.order.len();
        let width =
            WIDTHS.into_iter().find(|&width| width >= dim).expect("the rows have few columns");
        let k = centroids.len() / dim;
        let mut centre = [0.0; Self::MAX_COLUMNS];
        median_of_a_few(centroids, &mut centre[..dim]);
        // No `D` reaches `2^31`, and twice a column fits 16 bits.
        let max_code = (i32::MAX as usize / (4 * width)).isqrt() as f32;
        let radius = |centroid: &[f32]| {
            centroid.iter().zip(centre).fold(0f32, |most, (c, centre)| most.max((c - centre).abs()))
        };
        let mut radii = Vec::from_iter(centroids.chunks(dim).map(radius));
        // The box is for most centroids, so that a few distant ones do not blur the others.
        let usual = *radii.select_nth_unstable_by(k * 3 / 4, f32::total_cmp).1;
        let scale = (max_code / (4.0 * usual)).clamp(1e-30, 1e30);

        let mut labels = [[0; LANES]; MAX_GROUPS];
        let mut group_of = [0; Self::MAX_CENTROIDS];
        group_of[..k].copy_from_slice(&groups.of);
        for (labels, members) in labels.iter_mut().zip(groups.order.chunks(LANES)) {
            // Repeats fill the last group.
            labels
                .iter_mut()
                .zip(members.iter().cycle())
                .for_each(|(to, &label)| *to = label as u8);
            labels.sort_unstable();
        }
        let count = groups.count();
        let mut terms = memory::zeroed(count * LANES * (1 + width / 2), "packed centroids")?;
        let mut columns: Vec<Line> = memory::zeroed(count * width, "packed centroids")?;
        for (place, terms) in terms.chunks_mut(1 + width / 2).enumerate() {
            let centroid = &centroids[usize::from(labels.as_flattened()[place]) * dim..][..dim];
            let mut norm = 0;
            let mut factors = [0i16; Self::MAX_COLUMNS];
            for (j, &value) in centroid.iter().enumerate() {
                let code = ((value - centre[j]) * scale).clamp(-max_code, max_code) + ROUNDER;
                let code = code.to_bits() as i16;
                norm += i32::from(code).pow(2);
                factors[j] = -2 * code;
                columns[place / LANES * width + j].0[place % LANES] = value;
            }
            terms[0] = bytemuck::cast(norm);
            let factors: [f32; Self::MAX_COLUMNS / 2] = bytemuck::cast(factors);
            terms[1..].copy_from_slice(&factors[..width / 2]);
        }
        let rules = BoundRules::new(CostMetric::L2, dim, groups, history, false);
        Ok(Self {
            set,
            dim,
            width,
            centre,
            scale,
            max_code,
            terms,
            columns,
            labels,
            group_of,
            rules,
        })
    }

    pub(crate) fn dim(&self) -> usize {
        self.dim
    }

    #[inline(always)]
    pub(super) fn label(&self, group: usize, lane: u32) -> u32 {
        self.labels[group % MAX_GROUPS][lane as usize % LANES].into()
    }
}
