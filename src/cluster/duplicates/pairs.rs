//! Lists the close pairs of one cluster, whose rows come in order and in any number of pieces.
//!
//! A row that is at home here becomes a *target*: every later row is compared with it, first by the
//! 8-bit shortlist and then by the canonical cost. With a million copies of a row that would take
//! quadratic time. So a row that is all but sure to be dropped does not become a target. It is
//! *skipped*, and if it turns out to be kept after all, `resolve` compares it with the later rows.
//! Which rows are skipped therefore affects the speed alone.
//!
//! Rows come in *steps*. The blocks of a step are compared with the earlier targets in parallel, and
//! then with each other on one thread, which decides the new targets.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::thresholds::{ThresholdSet, Thresholds, members};
use crate::distance::near_pairs::{CodedRows, Grid, Panels};
use crate::distance::{CostMetric, cost_of};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::simd::InstructionSet;

/// A row is skipped if it is close to this many targets, of which one looks kept.
const CROWD: u8 = 4;
/// A cluster that lists more pairs than this for each row skips all its rows, which bounds memory.
const MAX_PAIRS_PER_ROW: usize = 128;
/// The rows of a piece that its grid is made from.
const SAMPLE_ROWS: usize = 32;
const BLOCK_ROWS: usize = 32;
/// A step grows with the targets, so that the part on one thread stays a small share of it.
const TARGETS_PER_STEP_ROW: usize = 32;
const STEP_ROWS: Range<usize> = 128..4096;

/// A row in one of its clusters.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Member {
    /// Its global number.
    pub(super) row: usize,
    pub(super) cluster: u32,
    /// 1 if this is its home, and 0 if it is a visitor.
    pub(super) is_home: u32,
}

/// Two rows that are duplicates at some thresholds. A row that is paired with itself was skipped at
/// those thresholds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pair {
    pub(super) later: usize,
    /// The earlier row, above the bits of the thresholds.
    packed: usize,
}

impl Pair {
    fn new(earlier: usize, later: usize, thresholds: ThresholdSet) -> Self {
        Self { later, packed: earlier << ThresholdSet::BITS | usize::from(thresholds) }
    }

    pub(super) fn earlier(self) -> usize {
        self.packed >> ThresholdSet::BITS
    }

    pub(super) fn thresholds(self) -> ThresholdSet {
        self.packed as ThresholdSet
    }
}

/// Fills its second argument with the rows of those members of a piece, as they are compared.
pub(super) type ReadMembers<'a> = &'a (dyn Fn(Range<usize>, &mut [f32]) -> Result<()> + Sync);

#[derive(Clone, Copy)]
struct Target {
    row: usize,
    /// Where it is a target.
    thresholds: ThresholdSet,
    /// Where it would be kept if this were the only cluster.
    looks_kept: ThresholdSet,
}

/// What one row has been found close to.
#[derive(Clone, Copy, Default)]
struct Neighbours {
    counts: [u8; Thresholds::MAX_COUNT],
    looks_dropped: ThresholdSet,
}

impl Neighbours {
    fn add(&mut self, target: Target, met: ThresholdSet) {
        members(met).for_each(|i| self.counts[i] = self.counts[i].saturating_add(1));
        self.looks_dropped |= met & target.looks_kept;
    }

    /// Where the row is to be skipped.
    fn skipped(self) -> ThresholdSet {
        let crowded = members(self.looks_dropped).filter(|&i| self.counts[i] >= CROWD);
        crowded.fold(0, |set, i| set | 1 << i)
    }
}

/// Up to [`BLOCK_ROWS`] consecutive members of a piece. Its memory serves step after step.
#[derive(Default)]
struct Block {
    members: Range<usize>,
    values: Vec<f32>,
    coded: CodedRows,
    neighbours: [Neighbours; BLOCK_ROWS],
    shortlist: Vec<[usize; 2]>,
    pairs: Vec<Pair>,
}

/// What is kept of a cluster from one piece to the next.
pub(super) struct ClusterPairs<'a> {
    set: InstructionSet,
    dim: usize,
    thresholds: &'a Thresholds,
    targets: Vec<Target>,
    /// The targets' rows, end to end.
    values: Vec<f32>,
    row_count: usize,
    pair_count: usize,
}

impl<'a> ClusterPairs<'a> {
    pub(super) fn new(set: InstructionSet, dim: usize, thresholds: &'a Thresholds) -> Self {
        let targets = Vec::new();
        Self { set, dim, thresholds, targets, values: Vec::new(), row_count: 0, pair_count: 0 }
    }

    pub(super) fn target_count(&self) -> usize {
        self.targets.len()
    }

    /// Takes the cluster's next members, and adds their pairs to `out`.
    pub(super) fn add(
        &mut self,
        piece: &[Member],
        read: ReadMembers,
        out: &mut Vec<Pair>,
    ) -> Result<()> {
        let grid = self.grid_for(piece.len(), read)?;
        let mut panels = self.earlier_targets(&grid)?;
        let mut blocks = Vec::new();
        let mut done = 0;
        while done < piece.len() && !self.has_too_many_pairs() {
            interrupt::check()?;
            let step = self.targets.len() / TARGETS_PER_STEP_ROW;
            let step = step.clamp(STEP_ROWS.start, STEP_ROWS.end).min(piece.len() - done);
            blocks.resize_with(step.div_ceil(BLOCK_ROWS), Block::default);
            let tasks = blocks.iter_mut().zip(parallel::ranges(step, BLOCK_ROWS));
            parallel::for_each(tasks, |(block, range)| {
                block.members = done + range.start..done + range.end;
                self.load(block, &grid, read)?;
                panels.shortlist(&block.coded, &mut block.shortlist)?;
                for at in 0..block.shortlist.len() {
                    let [row, target] = block.shortlist[at];
                    self.compare(piece, block, row, target)?;
                }
                Ok(())
            })?;
            self.add_targets(piece, &mut blocks, &grid, &mut panels)?;
            for block in &blocks {
                memory::reserve(out, block.pairs.len(), "close pairs")?;
                out.extend(&block.pairs);
                self.pair_count += block.pairs.len();
            }
            self.row_count += step;
            done += step;
        }
        if self.has_too_many_pairs() { self.skip_all(&piece[done..], out) } else { Ok(()) }
    }

    fn has_too_many_pairs(&self) -> bool {
        self.pair_count > MAX_PAIRS_PER_ROW * self.row_count
    }

    /// Skips the targets so far, and those of `rest` that are at home here.
    fn skip_all(&mut self, rest: &[Member], out: &mut Vec<Pair>) -> Result<()> {
        memory::reserve(out, self.targets.len() + rest.len(), "close pairs")?;
        let at_home = rest.iter().filter(|member| member.is_home == 1).map(|member| member.row);
        let rows = self.targets.drain(..).map(|target| target.row).chain(at_home);
        out.extend(rows.map(|row| Pair::new(row, row, self.thresholds.all())));
        self.values = Vec::new();
        Ok(())
    }

    /// A grid that suits evenly spaced rows of a piece.
    fn grid_for(&self, len: usize, read: ReadMembers) -> Result<Grid> {
        let count = len.min(SAMPLE_ROWS);
        let mut sample = memory::zeroed(count * self.dim, "a sample of rows")?;
        for (i, out) in sample.chunks_mut(self.dim).enumerate() {
            let member = i * len / count;
            read(member..member + 1, out)?;
        }
        let limit = self.thresholds.loosest(self.thresholds.all());
        Ok(Grid::new(self.set, &sample, self.dim, limit)?.shortened(&sample, limit))
    }

    /// The targets of earlier pieces, on this piece's grid.
    fn earlier_targets(&self, grid: &Grid) -> Result<Panels> {
        let mut panels = Panels::new(grid);
        let mut coded = CodedRows::default();
        let blocks = self.targets.chunks(BLOCK_ROWS).zip(self.values.chunks(BLOCK_ROWS * self.dim));
        for (targets, values) in blocks {
            interrupt::check()?;
            grid.encode(values, &mut coded)?;
            for (row, target) in targets.iter().enumerate() {
                panels.push(&coded, row, self.code_limit(grid, target.thresholds))?;
            }
        }
        Ok(panels)
    }

    fn code_limit(&self, grid: &Grid, thresholds: ThresholdSet) -> i32 {
        grid.code_limit(self.thresholds.loosest(thresholds))
    }

    /// Reads and codes a block's rows, and forgets what it knew of the last ones.
    fn load(&self, block: &mut Block, grid: &Grid, read: ReadMembers) -> Result<()> {
        let len = block.members.len() * self.dim;
        if block.values.len() < len {
            block.values = memory::zeroed(len, "a block of rows")?;
        }
        read(block.members.clone(), &mut block.values[..len])?;
        block.neighbours = Default::default();
        block.pairs.clear();
        grid.encode(&block.values[..len], &mut block.coded)
    }

    /// Gives a row of a block and a target their canonical cost, and notes them if they are close.
    fn compare(
        &self,
        piece: &[Member],
        block: &mut Block,
        row: usize,
        number: usize,
    ) -> Result<()> {
        let dim = self.dim;
        let target = self.targets[number];
        let values = &block.values[row * dim..][..dim];
        let cost = cost_of(self.set, CostMetric::L2, values, &self.values[number * dim..][..dim]);
        let met = self.thresholds.met_by(cost) & target.thresholds;
        if met != 0 {
            block.neighbours[row].add(target, met);
            memory::reserve(&mut block.pairs, 1, "close pairs")?;
            block.pairs.push(Pair::new(target.row, piece[block.members.start + row].row, met));
        }
        Ok(())
    }

    /// Goes through a step's rows in order: compares each with the targets that the step has added
    /// so far, and then makes it a target or skips it.
    fn add_targets(
        &mut self,
        piece: &[Member],
        blocks: &mut [Block],
        grid: &Grid,
        panels: &mut Panels,
    ) -> Result<()> {
        let all = self.thresholds.all();
        // The step's rows that might become targets, and for those that have had their turn, which
        // target each has become.
        let mut candidates = Panels::new(grid);
        let mut outcomes: Vec<Option<usize>> = Vec::new();
        let mut shortlist = Vec::new();
        for block in blocks {
            let block_members = &piece[block.members.clone()];
            let mut is_candidate = [false; BLOCK_ROWS];
            for (row, member) in block_members.iter().enumerate() {
                let open = all & !block.neighbours[row].skipped();
                if member.is_home == 1 && open != 0 {
                    is_candidate[row] = true;
                    candidates.push(&block.coded, row, self.code_limit(grid, open))?;
                }
            }
            candidates.shortlist(&block.coded, &mut shortlist)?;
            shortlist.sort_unstable();
            let mut listed = shortlist.iter().peekable();
            for (row, member) in block_members.iter().enumerate() {
                while let Some(&[_, candidate]) = listed.next_if(|[listed, _]| *listed == row) {
                    if let Some(&Some(target)) = outcomes.get(candidate) {
                        self.compare(piece, block, row, target)?;
                    }
                }
                if member.is_home == 0 {
                    continue;
                }
                let target = self.add_target(member.row, block, row, grid, panels)?;
                if is_candidate[row] {
                    outcomes.push(target);
                }
            }
        }
        Ok(())
    }

    /// Makes a row of a block a target wherever it is not skipped. Returns its number if it is one.
    fn add_target(
        &mut self,
        global_row: usize,
        block: &mut Block,
        row: usize,
        grid: &Grid,
        panels: &mut Panels,
    ) -> Result<Option<usize>> {
        let all = self.thresholds.all();
        let neighbours = block.neighbours[row];
        let skipped = neighbours.skipped();
        if skipped != 0 {
            memory::reserve(&mut block.pairs, 1, "close pairs")?;
            block.pairs.push(Pair::new(global_row, global_row, skipped));
        }
        if skipped == all {
            return Ok(None);
        }
        let thresholds = all & !skipped;
        panels.push(&block.coded, row, self.code_limit(grid, thresholds))?;
        memory::reserve(&mut self.values, self.dim, "the rows of a cluster")?;
        self.values.extend_from_slice(&block.values[row * self.dim..][..self.dim]);
        memory::reserve(&mut self.targets, 1, "the rows of a cluster")?;
        let looks_kept = all & !neighbours.looks_dropped;
        self.targets.push(Target { row: global_row, thresholds, looks_kept });
        Ok(Some(self.targets.len() - 1))
    }
}
