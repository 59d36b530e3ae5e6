//! Chooses how each pass shortlists, and keeps what carries over from one pass to the next.
//! Nothing here can change a result. `docs/internals/shortlisting.md` gives the overview.

use memmap2::{Advice, MmapMut};

use super::search::{CentroidSearch, Int8Payoff};
use crate::cluster::rows::RankRows;
use crate::distance::{self, CentroidGroups, CentroidHistory, CostMetric, LowDimSearch, Precision};
use crate::distance::{DirectSearch, ShortlistSearch, TileSearch};
use crate::error::{Error, ErrorKind, Result};
use crate::host::log::fallback;
use crate::host::{limits, memory};
use crate::simd::{InstructionSet, LANES, Line};

/// Up to here all canonical costs together take about as long as reading the row.
const MAX_DIRECT_CENTROIDS: usize = 8;
/// From here on even a few centroids cost more than coding a row, or than keeping its bounds.
const MIN_WIDE_COLUMNS: usize = 48;
/// The centroids that are watched for a restart.
const WATCHED_CENTROIDS: usize = 32;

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
        let shortlisted =
            dim <= ShortlistSearch::MAX_COLUMNS && rows >= 64 && k > MAX_DIRECT_CENTROIDS;
        let wide = dim >= MIN_WIDE_COLUMNS && has_quick_costs(set);
        // Coding a short row costs as much as some dozens of centroids, and gains little.
        let least_k = if set.has_vnni() { 24 + 7000 / dim } else { 48 + 10_000 / dim };
        let bytes =
            shortlisted && Precision::Int8.suits(set) && dim >= 12 && (wide || k >= least_k);
        // Grouping the centroids costs as much as labelling some hundreds of rows.
        let bounded = shortlisted && rows >= 2048 && (wide || k >= 128);
        Self { bytes, bounds: if bounded { CentroidGroups::MAX_COUNT } else { 0 } }
    }
}

/// Whether a canonical cost is about as cheap as a score. Portable code may have to emulate its
/// FMA.
fn has_quick_costs(set: InstructionSet) -> bool {
    !matches!(set, InstructionSet::Portable)
}

/// For each row, a bound for each group of centroids.
struct RowBounds {
    groups: CentroidGroups,
    /// Whether there is a bound for each centroid instead. The groups are then just its panels.
    for_each_centroid: bool,
    lines: MmapMut,
    history: CentroidHistory,
}

/// What the passes over one set of rows have in common.
pub(in crate::cluster) struct SearchStrategy {
    set: InstructionSet,
    metric: CostMetric,
    rows: usize,
    dim: usize,
    spare: usize,
    /// Chosen in the first pass, when the number of centroids is known.
    pub(in crate::cluster) methods: Option<SearchMethods>,
    /// The first few of the latest pass's centroids; none before the first pass.
    previous: Vec<f32>,
    bounds: Option<RowBounds>,
    /// The grouping of a pass without bounds.
    in_order: Option<CentroidGroups>,
}

impl SearchStrategy {
    pub(in crate::cluster) fn new(rows: &RankRows, metric: CostMetric, spare: usize) -> Self {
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
        let watched = &centroids[..k.min(WATCHED_CENTROIDS) * dim];
        if self.is_new() {
            self.previous = memory::zeroed(watched.len(), "the centroids")?;
        } else if self.has_jumped(watched) {
            self.bounds = None;
        } else if let Some(bounds) = &mut self.bounds {
            bounds.history.advance(set, metric, centroids, dim)?;
        } else {
            self.bounds = self.new_bounds(centroids, methods.bounds)?;
        }
        self.previous.copy_from_slice(watched);
        Ok(())
    }

    /// Whether there are so few columns and centroids that [`LowDimSearch`] is quickest.
    fn is_low_dim(&self, k: usize) -> bool {
        self.metric == CostMetric::L2 && LowDimSearch::suits(k, self.dim)
    }

    /// Whether a few centroids are nearly as far from where they were as from one another.
    fn has_jumped(&self, centroids: &[f32]) -> bool {
        let now = || centroids.chunks(self.dim);
        let apart = |(a, b)| f64::from(distance::cost_of(self.set, CostMetric::L2, a, b));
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
        let wanted = most.min(k).div_ceil(LANES);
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
        let most = most.min(width * LANES);
        let for_each_centroid = k <= most && !self.is_low_dim(k);
        // A budget has counted one copy of the centroids. More take no more than the bounds do.
        let room = (spare - bytes(width)).min(bytes(width));
        let epoch_bytes = size_of_val(centroids) + 2 * k * size_of::<f32>();
        // With few columns, looking up a bound's epoch costs more than it saves.
        let most_epochs = if self.is_low_dim(k) { 1 } else { CentroidHistory::MAX_EPOCHS };
        let epochs = (1 + room / epoch_bytes).min(most_epochs);
        let groups = match for_each_centroid {
            true => CentroidGroups::in_order(k, most),
            false => CentroidGroups::by_proximity(self.set, centroids, self.dim, most),
        };
        let bounds = groups.and_then(|groups| {
            let count = if for_each_centroid { k } else { groups.count() };
            let lines = MmapMut::map_anon(bytes(count.div_ceil(LANES)))
                .map_err(|cause| Error::io("cannot map them", cause))?;
            // Without huge pages the first pass over them is slower, and no more.
            lines.advise(Advice::HugePage).ok();
            let history = CentroidHistory::new(centroids, epochs)?;
            Ok(RowBounds { groups, for_each_centroid, lines, history })
        });
        match bounds {
            Err(error) if error.kind != ErrorKind::Cancelled => {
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
        let among_few = match &self.bounds {
            Some(bounds) => bounds.for_each_centroid,
            None => k <= ShortlistSearch::MAX_FEW,
        };
        let mut history = None;
        let (groups, lines): (&CentroidGroups, &mut [Line]) = match &mut self.bounds {
            Some(bounds) => {
                history = Some(&bounds.history);
                (&bounds.groups, bytemuck::cast_slice_mut(&mut bounds.lines))
            }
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
            None if k <= MAX_DIRECT_CENTROIDS && has_quick_costs(set) => {
                let search = DirectSearch { set, metric, centroids, dim };
                return Ok((CentroidSearch::Direct(search), &mut []));
            }
            None => {
                return Ok((
                    CentroidSearch::Tiles(TileSearch::new(set, metric, centroids, dim)?),
                    &mut [],
                ));
            }
        };
        if low_dim && !bytes && groups.are_panels() {
            let search = LowDimSearch::grouped(set, centroids, groups, history)?;
            return Ok((CentroidSearch::LowDim(search.into()), lines));
        }
        let precision = if bytes { Precision::Int8 } else { Precision::Float32 };
        let search =
            ShortlistSearch::new(set, metric, precision, centroids, groups, history, among_few)?;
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
