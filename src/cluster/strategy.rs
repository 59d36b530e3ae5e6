//! Chooses how each pass shortlists, and keeps what carries over from one pass to the next.
//! Nothing here can change a result. `docs/shortlisting.md` gives the overview.

use memmap2::{Advice, MmapMut};

use super::rows::Rows;
use super::search::{Account, Search};
use crate::distance::{self, Coding, Groups, Metric, Narrow, Nearest, Screen};
use crate::error::{Error, Kind, Result};
use crate::host::log::fallback;
use crate::host::{limits, memory};
use crate::simd::{InstructionSet, LANES, Line};

/// The methods that are worth their set-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    /// Whether to screen with 8-bit codes.
    pub(super) bytes: bool,
    /// The most bounds that a row may have; 0 for none.
    pub(super) bounds: usize,
}

impl Plan {
    pub(super) fn choose(set: InstructionSet, rows: usize, k: usize, dim: usize) -> Self {
        let screened = dim <= Screen::MAX_COLUMNS && rows >= 64;
        // Coding a row costs as much as some dozens of centroids, and narrow rows gain little.
        let least_k = if set.has_vnni() { 24 + 7000 / dim } else { 48 + 10_000 / dim };
        let bytes = screened && Coding::Bytes.suits(set) && dim >= 12 && k >= least_k;
        // Grouping the centroids costs as much as labelling some hundreds of rows.
        let bounded = screened && rows >= 2048 && k >= 128;
        Self { bytes, bounds: if bounded { Groups::MOST } else { 0 } }
    }
}

/// For each row, a bound for each group of centroids.
struct Bounds {
    groups: Groups,
    lines: MmapMut,
}

pub(super) struct Strategy {
    set: InstructionSet,
    metric: Metric,
    rows: usize,
    dim: usize,
    spare: usize,
    /// Chosen in the first pass, when the number of centroids is known.
    pub(super) plan: Option<Plan>,
    /// The latest pass's centroids; none before the first.
    previous: Vec<f32>,
    bounds: Option<Bounds>,
    /// The grouping of a pass without bounds.
    in_order: Option<Groups>,
    /// How far each centroid has moved since the bounds were written. Empty if they never were.
    drifts: Vec<f32>,
}

impl Strategy {
    pub(super) fn new(rows: &Rows, metric: Metric, spare: usize) -> Self {
        let Rows { set, len: rows, dim, .. } = *rows;
        let (previous, drifts) = (Vec::new(), Vec::new());
        let (plan, bounds, in_order) = (None, None, None);
        Self { set, metric, rows, dim, spare, plan, previous, bounds, in_order, drifts }
    }

    pub(super) fn is_new(&self) -> bool {
        self.previous.is_empty()
    }

    /// Starts a pass. The first keeps no bounds: it may be the only one, and if it is not, the
    /// centroids are about to move too far for bounds to hold. A restart is such a pass too.
    pub(super) fn begin(&mut self, centroids: &[f32]) -> Result<()> {
        let Self { set, metric, rows, dim, .. } = *self;
        let k = centroids.len() / dim;
        let usual = Plan::choose(set, rows, k, dim);
        let bytes = usual.bytes && !self.is_narrow(k);
        let plan = *self.plan.get_or_insert(Plan { bytes, ..usual });
        if self.is_new() {
            self.previous = memory::zeroed(centroids.len(), "the centroids")?;
        } else if self.has_jumped(centroids) {
            (self.bounds, self.drifts) = (None, Vec::new());
        } else if self.bounds.is_some() {
            self.drifts = Screen::drifts(set, metric, &self.previous, centroids, dim)?;
        } else {
            self.bounds = self.new_bounds(centroids, plan.bounds)?;
        }
        self.previous.copy_from_slice(centroids);
        Ok(())
    }

    /// Whether rows are so narrow, and centroids so few, that [`Narrow`] is quickest.
    fn is_narrow(&self, k: usize) -> bool {
        self.metric == Metric::L2 && Narrow::suits(k, self.dim)
    }

    /// Whether a few centroids are nearly as far from where they were as from one another.
    fn has_jumped(&self, centroids: &[f32]) -> bool {
        let now = || centroids.chunks(self.dim).take(32);
        let apart = |(a, b)| f64::from(distance::cost_of(self.set, Metric::L2, a, b));
        let moved: f64 = now().zip(self.previous.chunks(self.dim)).map(apart).sum();
        self.bounds.is_some() && moved > 0.7 * now().zip(now().skip(1)).map(apart).sum::<f64>()
    }

    /// As many bounds as `most`, the spare bytes and half of the free memory allow, if any.
    fn new_bounds(&self, centroids: &[f32], most: usize) -> Result<Option<Bounds>> {
        let k = centroids.len() / self.dim;
        let spare = self.spare.saturating_sub(k * (Groups::BYTES_PER_CENTROID + size_of::<f32>()));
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
        let groups = Groups::by_place(self.set, centroids, self.dim, most.min(width * LANES));
        let bounds = groups.and_then(|groups| {
            let lines = MmapMut::map_anon(bytes(groups.count().div_ceil(LANES)))
                .map_err(|cause| Error::io("cannot map them", cause))?;
            // Without huge pages the first pass over them is slower, and no more.
            lines.advise(Advice::HugePage).ok();
            Ok(Bounds { groups, lines })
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
    ) -> Result<(Search<'a>, &'a mut [Line])> {
        let Self { set, metric, rows, dim, .. } = *self;
        let (k, bytes) = (centroids.len() / dim, self.plan.is_some_and(|plan| plan.bytes));
        let narrow = self.is_narrow(k);
        let (groups, lines): (&Groups, &mut [Line]) = match &mut self.bounds {
            Some(Bounds { groups, lines }) => (groups, bytemuck::cast_slice_mut(lines)),
            None if bytes => (self.in_order.insert(Groups::in_order(k, Groups::MOST)?), &mut []),
            None if narrow => {
                return Ok((Search::Narrow(Narrow::new(set, centroids, dim)?.into()), &mut []));
            }
            None => {
                return Ok((Search::Tiles(Nearest::new(set, metric, centroids, dim)?), &mut []));
            }
        };
        if narrow && !bytes && groups.are_panels() {
            let narrow = Narrow::grouped(set, centroids, groups, &self.drifts)?;
            return Ok((Search::Narrow(narrow.into()), lines));
        }
        let coding = if bytes { Coding::Bytes } else { Coding::Floats };
        let screen = Screen::new(set, metric, coding, centroids, groups, &self.drifts)?;
        let account = bytes.then(|| Account::new(rows, k, dim));
        Ok((Search::Screen(Box::new(screen), account), lines))
    }

    /// The bytes that the bounds hold.
    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.bounds.as_ref().map_or(0, |bounds| bounds.lines.len())
    }

    pub(super) fn give_up_bytes(&mut self) {
        self.plan = self.plan.map(|plan| Plan { bytes: false, ..plan });
    }
}
