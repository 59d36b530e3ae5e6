//! Chooses how each pass shortlists, and keeps what carries over from one pass to the next.
//! Nothing here can change a result. `docs/internals/shortlisting.md` gives the overview.

use memmap2::{Advice, MmapMut};

use super::search::{CentroidSearch, Int8Payoff};
use crate::cluster::rows::RankRows;
use crate::distance::{self, CentroidGroups, LowDimSearch, Metric, Precision};
use crate::distance::{ShortlistSearch, TileSearch};
use crate::error::{Error, Kind, Result};
use crate::host::log::fallback;
use crate::host::{limits, memory};
use crate::simd::{InstructionSet, LANES, Line};

/// The methods that are worth their set-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::cluster) struct SearchMethods {
    /// Whether to shortlist with 8-bit codes.
    pub(in crate::cluster) bytes: bool,
    /// The most bounds that a row may have; 0 for none.
    pub(in crate::cluster) bounds: usize,
}

impl SearchMethods {
    pub(in crate::cluster) fn choose(
        set: InstructionSet,
        rows: usize,
        k: usize,
        dim: usize,
    ) -> Self {
        let shortlisted = dim <= ShortlistSearch::MAX_COLUMNS && rows >= 64;
        // Coding a row costs as much as some dozens of centroids, and short rows gain little.
        let least_k = if set.has_vnni() { 24 + 7000 / dim } else { 48 + 10_000 / dim };
        let bytes = shortlisted && Precision::Int8.suits(set) && dim >= 12 && k >= least_k;
        // Grouping the centroids costs as much as labelling some hundreds of rows.
        let bounded = shortlisted && rows >= 2048 && k >= 128;
        Self { bytes, bounds: if bounded { CentroidGroups::MAX_COUNT } else { 0 } }
    }
}

/// For each row, a bound for each group of centroids.
struct RowBounds {
    groups: CentroidGroups,
    lines: MmapMut,
}

/// What the passes over one set of rows have in common.
pub(in crate::cluster) struct SearchStrategy {
    set: InstructionSet,
    metric: Metric,
    rows: usize,
    dim: usize,
    spare: usize,
    /// Chosen in the first pass, when the number of centroids is known.
    pub(in crate::cluster) methods: Option<SearchMethods>,
    /// The latest pass's centroids; none before the first.
    previous: Vec<f32>,
    bounds: Option<RowBounds>,
    /// The grouping of a pass without bounds.
    in_order: Option<CentroidGroups>,
    /// How far each centroid has moved since the bounds were written. Empty if they never were.
    drifts: Vec<f32>,
}

impl SearchStrategy {
    pub(in crate::cluster) fn new(rows: &RankRows, metric: Metric, spare: usize) -> Self {
        let RankRows { set, len: rows, dim, .. } = *rows;
        Self {
            set,
            metric,
            rows,
            dim,
            spare,
            methods: None,
            previous: Vec::new(),
            bounds: None,
            in_order: None,
            drifts: Vec::new(),
        }
    }

    /// Whether no pass has begun.
    pub(in crate::cluster) fn is_new(&self) -> bool {
        self.previous.is_empty()
    }

    /// Starts a pass. The first keeps no bounds: it may be the only one, and if it is not, the
    /// centroids are about to move too far for bounds to hold. A restart is such a pass too.
    pub(in crate::cluster) fn begin(&mut self, centroids: &[f32]) -> Result<()> {
        let Self { set, metric, rows, dim, .. } = *self;
        let k = centroids.len() / dim;
        let usual = SearchMethods::choose(set, rows, k, dim);
        let bytes = usual.bytes && !self.is_low_dim(k);
        let methods = *self.methods.get_or_insert(SearchMethods { bytes, ..usual });
        if self.is_new() {
            self.previous = memory::zeroed(centroids.len(), "the centroids")?;
        } else if self.has_jumped(centroids) {
            self.bounds = None;
            self.drifts = Vec::new();
        } else if self.bounds.is_some() {
            self.drifts = distance::drifts(set, metric, &self.previous, centroids, dim)?;
        } else {
            self.bounds = self.new_bounds(centroids, methods.bounds)?;
        }
        self.previous.copy_from_slice(centroids);
        Ok(())
    }

    /// Whether there are so few columns and centroids that [`LowDimSearch`] is quickest.
    fn is_low_dim(&self, k: usize) -> bool {
        self.metric == Metric::L2 && LowDimSearch::suits(k, self.dim)
    }

    /// Whether a few centroids are nearly as far from where they were as from one another.
    fn has_jumped(&self, centroids: &[f32]) -> bool {
        let now = || centroids.chunks(self.dim).take(32);
        let apart = |(a, b)| f64::from(distance::cost_of(self.set, Metric::L2, a, b));
        let moved: f64 = now().zip(self.previous.chunks(self.dim)).map(apart).sum();
        self.bounds.is_some() && moved > 0.7 * now().zip(now().skip(1)).map(apart).sum::<f64>()
    }

    /// As many bounds as `most`, the spare bytes and half of the free memory allow, if any.
    fn new_bounds(&self, centroids: &[f32], most: usize) -> Result<Option<RowBounds>> {
        let k = centroids.len() / self.dim;
        let spare =
            self.spare.saturating_sub(k * (CentroidGroups::BYTES_PER_CENTROID + size_of::<f32>()));
        let bytes = |width: usize| self.rows.saturating_mul(width * size_of::<Line>());
        let fits = |&width: &usize| {
            bytes(width) <= spare
                && limits::ensure_memory(bytes(width).saturating_mul(2), "bounds").is_ok()
        };
        let wanted = most.div_ceil(LANES);
        let width = (1..=wanted).rev().find(fits).unwrap_or(0);
        if width < wanted {
            fallback!(
                "k-means has no room for {} bytes of distance bounds, so it keeps {} and its \
                 iterations take longer",
                bytes(wanted),
                bytes(width)
            );
        }
        if width == 0 {
            return Ok(None);
        }
        let groups =
            CentroidGroups::by_proximity(self.set, centroids, self.dim, most.min(width * LANES));
        let bounds = groups.and_then(|groups| {
            let lines = MmapMut::map_anon(bytes(groups.count().div_ceil(LANES)))
                .map_err(|cause| Error::io("cannot map them", cause))?;
            // Without huge pages the first pass over them is slower, and no more.
            lines.advise(Advice::HugePage).ok();
            Ok(RowBounds { groups, lines })
        });
        match bounds {
            Err(error) if error.kind != Kind::Cancelled => {
                fallback!(
                    "k-means keeps no distance bounds, so its iterations take longer: {error}"
                );
                Ok(None)
            }
            bounds => bounds.map(Some),
        }
    }

    /// The search for the pass that has begun, and the bounds of all rows.
    pub(super) fn search<'a>(
        &'a mut self,
        centroids: &'a [f32],
    ) -> Result<(CentroidSearch<'a>, &'a mut [Line])> {
        let Self { set, metric, rows, dim, .. } = *self;
        let k = centroids.len() / dim;
        let bytes = self.methods.is_some_and(|methods| methods.bytes);
        let low_dim = self.is_low_dim(k);
        let (groups, lines): (&CentroidGroups, &mut [Line]) = match &mut self.bounds {
            Some(RowBounds { groups, lines }) => (groups, bytemuck::cast_slice_mut(lines)),
            None if bytes => (
                self.in_order.insert(CentroidGroups::in_order(k, CentroidGroups::MAX_COUNT)?),
                &mut [],
            ),
            None if low_dim => {
                return Ok((
                    CentroidSearch::LowDim(LowDimSearch::new(set, centroids, dim)?.into()),
                    &mut [],
                ));
            }
            None => {
                return Ok((
                    CentroidSearch::Tiles(TileSearch::new(set, metric, centroids, dim)?),
                    &mut [],
                ));
            }
        };
        if low_dim && !bytes && groups.are_panels() {
            let search = LowDimSearch::grouped(set, centroids, groups, &self.drifts)?;
            return Ok((CentroidSearch::LowDim(search.into()), lines));
        }
        let precision = if bytes { Precision::Int8 } else { Precision::Float32 };
        let search = ShortlistSearch::new(set, metric, precision, centroids, groups, &self.drifts)?;
        let payoff = if bytes { Some(Int8Payoff::new(rows, k, dim)) } else { None };
        Ok((CentroidSearch::Shortlist(Box::new(search), payoff), lines))
    }

    /// The bytes that the bounds hold.
    #[cfg(test)]
    pub(in crate::cluster) fn bounds_bytes(&self) -> usize {
        self.bounds.as_ref().map_or(0, |bounds| bounds.lines.len())
    }

    pub(in crate::cluster) fn give_up_int8(&mut self) {
        self.methods = self.methods.map(|methods| SearchMethods { bytes: false, ..methods });
    }
}
