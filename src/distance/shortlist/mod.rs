//! Finds each row's nearest centroid while scoring only some pairs, and those in 8 bits.
//!
//! Centroids lie in *panels* of [`LANES`], and panels in at most 64 [`Groups`]. For a block of rows:
//!
//! 1. `bounds` says which groups may hold something nearer than a row's old centroid.
//! 2. `codes` turns the rows into bytes, or leaves them as floats.
//! 3. `tiles` scores each panel for the rows that need it. A score is a lower bound on a cost.
//! 4. `settle` gives the canonical cost to every centroid that its score does not rule out.
//!
//! A *round* takes steps 3 and 4 for one panel of each group, so the working memory does not grow
//! with the number of centroids. `codes` and `bounds` prove their margins, and the others add none.

mod bounds;
mod codes;
mod groups;
mod products;
mod refine;
mod tiles;

use bytemuck::Zeroable;

pub(crate) use self::codes::Coding;
pub(super) use self::codes::margins;
use self::codes::{Coder, RowTerms};
pub(crate) use self::groups::Groups;
use super::canonical::{Metric, cost};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// Rows in a tile.
const TILE: usize = 8;
/// One value for each group.
type PerGroup = [Line; Groups::MOST / LANES];
const INFINITE: Line = Line([f32::INFINITY; LANES]);

/// Centroids, coded and laid out for the tiles.
pub(crate) struct Screen<'a> {
    coder: Coder,
    centroids: &'a [f32],
    groups: &'a Groups,
    /// Each is [`Coder::panel_len`] lines.
    panels: Vec<Line>,
    /// The largest norm in each panel.
    norms: Vec<f32>,
    /// The largest drift in each group, if the bounds are from the last pass.
    drifts: Option<PerGroup>,
}

/// What is known of one row of a block.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Row {
    /// Each group's least score in this round; infinite if it was not scored.
    least: PerGroup,
    /// Where in [`Sheet::kept`] those scores are; 0 if they were not kept.
    slots: [u16; Groups::MOST],
    terms: RowTerms,
    /// A guess at the winner's score. Only scores that come up to it are kept.
    hope: f32,
    /// A bit for each group that its bounds do not rule out.
    needed: u64,
    /// The best so far.
    cost: f32,
    label: u32,
}

/// One thread's working memory.
pub(crate) struct Sheet {
    /// The last is a spare, which fills up tiles.
    rows: Vec<Row>,
    /// [`Coder::stride`] words for each of `rows`.
    codes: Vec<u32>,
    /// The rows that need any group.
    active: Vec<u16>,
    /// Those that are scored for every group, which is quicker by the pair; in whole tiles.
    dense: Vec<u16>,
    /// The others that need each group, `rows.len() + TILE` places apart.
    lists: Vec<u16>,
    lens: [u16; Groups::MOST],
    kept: Vec<Line>,
}

/// Rows that are labelled together. With drifts, `old` and `bounds` are as the last pass left them.
pub(crate) struct Batch<'a> {
    pub(crate) rows: &'a [f32],
    /// Any labels at all; good ones save work.
    pub(crate) old: Option<&'a [u32]>,
    /// Empty, or for each row a lane for each group, in whole lines.
    pub(crate) bounds: &'a mut [Line],
    /// Memory that the caller reads next. It is fetched while the tiles run.
    pub(crate) next: &'a [u8],
}

/// What a block took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Effort {
    /// Pairs of a row and a panel that were scored.
    pub(crate) panels: usize,
    /// Centroids that got a canonical cost and lost.
    pub(crate) rivals: usize,
}

impl<'a> Screen<'a> {
    /// The widest rows for which the proofs hold.
    pub(crate) const MAX_COLUMNS: usize = 1 << 16;

    /// `drifts` are from [`Self::drifts`], or empty if no bounds have been written for `groups`.
    /// No value may pass `value_limit`.
    pub(crate) fn new(
        set: InstructionSet,
        metric: Metric,
        coding: Coding,
        centroids: &'a [f32],
        groups: &'a Groups,
        drifts: &[f32],
    ) -> Result<Self> {
        let dim = centroids.len() / groups.order.len();
        let coder = Coder::new(set, metric, coding, centroids, dim)?;
        let (count, len) = (groups.order.len().div_ceil(LANES), coder.panel_len());
        let mut panels = memory::zeroed(count * len, "coded centroids")?;
        let mut norms = memory::zeroed(count, "coded centroids")?;
        let per_task = (1 << 12) / dim + 1;
        let outputs = panels.chunks_mut(per_task * len).zip(norms.chunks_mut(per_task));
        parallel::fold(
            groups.order.chunks(per_task * LANES).zip(outputs),
            || memory::zeroed(coder.stride(), "a row"),
            |code, (labels, (panels, norms))| {
                let outputs = panels.chunks_mut(len).zip(norms);
                for (labels, (panel, norm)) in labels.chunks(LANES).zip(outputs) {
                    *norm = codes::pack(set, &coder, centroids, labels, code, panel);
                }
                Ok(())
            },
        )?;
        let drifts = (!drifts.is_empty()).then(|| groups.largest(drifts));
        Ok(Self { coder, centroids, groups, panels, norms, drifts })
    }

    pub(crate) fn dim(&self) -> usize {
        self.coder.dim
    }

    /// Room for `rows` rows at a time, at most 1,024.
    pub(crate) fn sheet(&self, rows: usize) -> Result<Sheet> {
        assert!(rows <= 1024, "rows and slots are numbered in 16 bits");
        let (groups, purpose) = (self.groups.count(), "a block of rows");
        let mut sheet = Sheet {
            rows: memory::zeroed(rows + 1, purpose)?,
            codes: memory::zeroed((rows + 1) * self.coder.stride(), purpose)?,
            active: Vec::with_capacity(rows),
            dense: Vec::with_capacity(rows + TILE),
            lists: memory::zeroed(groups * (rows + 1 + TILE), purpose)?,
            lens: [0; Groups::MOST],
            kept: memory::zeroed(rows * groups.min(12) + 2 * TILE, purpose)?,
        };
        sheet.rows.iter_mut().for_each(|row| row.least.fill(INFINITE));
        sheet.rows[rows].hope = f32::NEG_INFINITY;
        Ok(sheet)
    }

    /// Gives each row its label, and its canonical distance or dot product with that centroid.
    pub(crate) fn find(
        &self,
        Batch { rows, old, bounds, mut next }: Batch,
        sheet: &mut Sheet,
        labels: &mut [u32],
        distances: &mut [f32],
    ) -> Effort {
        let (set, mut effort) = (self.coder.set, Effort::default());
        prepare(set, self, rows, old, bounds, sheet);
        for round in 0..self.groups.panels_each {
            effort.panels += tiles::score(self, round, sheet, std::mem::take(&mut next));
            effort.rivals += refine::settle(set, self, round, rows, bounds, sheet);
        }
        for ((label, distance), row) in labels.iter_mut().zip(distances).zip(&sheet.rows) {
            (*label, *distance) = (row.label, self.coder.metric.orient(row.cost));
        }
        effort
    }

    #[inline(always)]
    fn cost(&self, simd: impl Simd, row: &[f32], label: u32) -> f32 {
        let centroid = &self.centroids[label as usize * row.len()..][..row.len()];
        cost(simd, self.coder.metric, row, centroid)
    }

    /// The lines that hold a value for each group.
    #[inline(always)]
    fn width(&self) -> usize {
        self.groups.count().div_ceil(LANES)
    }
}

impl Sheet {
    fn spare(&self) -> u16 {
        (self.rows.len() - 1) as u16
    }

    /// Lists a row under each group whose bit is set.
    #[inline(always)]
    fn enlist(&mut self, row: u16, mut groups: u64) {
        let (list_len, lists) = (self.rows.len() + TILE, &mut self.lists[..]);
        while groups != 0 {
            let group = groups.trailing_zeros() as usize;
            groups &= groups - 1;
            let len = self.lens[group];
            lists[group * list_len + usize::from(len)] = row;
            self.lens[group] = len + 1;
        }
    }
}

impl Row {
    /// No centroid with a higher score can win or tie.
    #[inline(always)]
    fn limit(&self) -> f32 {
        // Finite, so that what is not scored is never taken.
        let limit = self.cost - self.terms.offset;
        if limit < f32::MAX { limit } else { f32::MAX }
    }
}

kernel! {
    /// Starts each row at its old centroid, lists it under the groups that it needs, and codes it.
    fn prepare(
        simd,
        screen: &Screen,
        rows: &[f32],
        old: Option<&[u32]>,
        bounds: &mut [Line],
        sheet: &mut Sheet,
    ) {
        let (dim, stride, width) = (screen.dim(), screen.coder.stride(), screen.width());
        let len = rows.len() / dim;
        // Separate loops, so that the unpredictable branches of listing do not stall the rest.
        for (i, (values, row)) in rows.chunks_exact(dim).zip(&mut sheet.rows).enumerate() {
            (row.cost, row.label) = match old {
                Some(old) => (screen.cost(simd, values, old[i]), old[i]),
                None => (f32::INFINITY, 0),
            };
        }
        sheet.active.clear();
        sheet.dense.clear();
        sheet.lens.fill(0);
        if let Some(drifts) = &screen.drifts {
            let every_group = screen.groups.mask();
            let tenths = if simd.holds_wide_tiles() { 7 } else { 9 };
            let most = screen.groups.count() * tenths / 10;
            let each = rows.chunks_exact(dim).zip(bounds.chunks_mut(width));
            for ((values, bounds), row) in each.zip(&mut sheet.rows) {
                row.needed = screen.coder.carry(simd, values, row.cost, drifts, bounds);
            }
            for (i, bounds) in bounds.chunks_mut(width).enumerate() {
                let needed = sheet.rows[i].needed & every_group;
                if needed == 0 {
                    continue;
                }
                sheet.active.push(i as u16);
                if needed.count_ones() as usize > most {
                    bounds.fill(INFINITE);
                    sheet.dense.push(i as u16);
                } else {
                    sheet.enlist(i as u16, needed);
                }
            }
            while let Some(i) = sheet.dense.as_chunks::<TILE>().1.last() {
                sheet.enlist(*i, every_group);
                sheet.dense.pop();
            }
        } else {
            bounds.fill(INFINITE);
            sheet.active.extend(0..len as u16);
            sheet.dense.extend(0..len as u16);
            sheet.dense.resize(len.next_multiple_of(TILE), sheet.spare());
        }
        for i in sheet.active.iter().map(|&i| usize::from(i)) {
            let (row, code) = (&mut sheet.rows[i], &mut sheet.codes[i * stride..][..stride]);
            row.terms = screen.coder.row(simd, &rows[i * dim..][..dim], code);
            row.hope = row.limit();
        }
    }
}
