//! Applies the rule: goes through the rows in order, and drops those that a kept row is paired with.
//!
//! This mostly reads the pairs alone. But a row that `pairs` has skipped can turn out to be kept.
//! Such a *late target* has no pairs with later rows, so those are read and compared with it here.
//!
//! The ranks take turns. After its turn, a rank tells the others which of its rows are kept, and
//! sends them its late targets.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};

use super::messages::broadcast;
use super::options::{DuplicatesStage, Report};
use super::pairs::Pair;
use super::rows::ComparedRows;
use super::thresholds::{MAIN, ThresholdSet, Thresholds, members};
use super::visits::Visits;
use crate::comm::Communicator;
use crate::distance::{CostMetric, cost_of};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};

/// Rows that are compared with the earlier late targets in parallel, before they take their turns.
const STEP_ROWS: usize = if cfg!(test) { 100 } else { 8192 };
const TASK_ROWS: usize = 64;

/// The kept rows that a row has been found close to.
#[derive(Clone, Copy)]
struct Verdict {
    /// Where there is one.
    dropped: ThresholdSet,
    /// The first at the main threshold, or else the row itself.
    keep: usize,
}

impl Verdict {
    /// Whether being close to a row that is kept at these thresholds could change it.
    fn is_open_to(self, earlier: usize, thresholds: ThresholdSet) -> bool {
        thresholds & !self.dropped != 0 || (thresholds & MAIN != 0 && earlier < self.keep)
    }

    fn add(&mut self, earlier: usize, thresholds: ThresholdSet) {
        self.dropped |= thresholds;
        if thresholds & MAIN != 0 {
            self.keep = self.keep.min(earlier);
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LateTarget {
    row: usize,
    cluster: u32,
    /// A [`ThresholdSet`]: where it was skipped, and is kept.
    thresholds: u32,
}

/// Those of one cluster, in row order.
#[derive(Clone, Default)]
struct LateTargets {
    targets: Vec<LateTarget>,
    values: Vec<f32>,
}

/// The pairs of this rank's rows, by their later row.
struct PairsByRow {
    /// Where each row's pairs start, and where the last one's end.
    starts: Vec<usize>,
    pairs: Vec<Pair>,
}

impl PairsByRow {
    fn new(rows: &ComparedRows, lists: Vec<Vec<Pair>>) -> Result<Self> {
        let mut starts = memory::zeroed(rows.len + 1, "close pairs")?;
        for (i, pair) in lists.iter().flatten().enumerate() {
            interrupt::check_at(i)?;
            starts[pair.later - rows.first] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        // Each row's place is filled from its end, which leaves its start.
        let mut pairs = memory::zeroed(total, "close pairs")?;
        for (i, pair) in lists.into_iter().flatten().enumerate() {
            interrupt::check_at(i)?;
            let start = &mut starts[pair.later - rows.first];
            *start -= 1;
            pairs[*start] = pair;
        }
        Ok(Self { starts, pairs })
    }

    fn of(&self, row: usize) -> &[Pair] {
        &self.pairs[self.starts[row]..self.starts[row + 1]]
    }
}

/// All that is known of the rows so far.
pub(super) struct Resolution<'a> {
    rows: &'a ComparedRows,
    visits: &'a Visits,
    thresholds: &'a Thresholds,
    pairs: PairsByRow,
    /// Where each row is kept, by its global number.
    kept: Vec<ThresholdSet>,
    /// For each cluster.
    late: Vec<LateTargets>,
}

impl<'a> Resolution<'a> {
    /// Collective. Fills `keep`, and returns how many of this rank's rows each threshold drops.
    pub(super) fn run(
        rows: &'a ComparedRows,
        visits: &'a Visits,
        thresholds: &'a Thresholds,
        pairs: Vec<Vec<Pair>>,
        comm: &dyn Communicator,
        report: Report,
        keep: &mut [i64],
    ) -> Result<Vec<i64>> {
        let start = || {
            Ok(Self {
                rows,
                visits,
                thresholds,
                pairs: PairsByRow::new(rows, pairs)?,
                kept: memory::with_capacity(rows.first + rows.len, "the kept rows")?,
                late: memory::filled(LateTargets::default(), visits.cluster_count(), "clusters")?,
            })
        };
        let mut resolution = comm.agree(start())?;
        for turn in 0..comm.size() {
            let is_own = turn == comm.rank();
            let own_turn = || rows.while_unchanged(|| resolution.resolve_all(report, keep));
            comm.agree(is_own.then(own_turn).transpose())?;
            if turn + 1 < comm.size() {
                resolution.pass_on(turn, comm)?;
            }
        }
        let mut dropped = vec![0; thresholds.count()];
        for kept in &resolution.kept[rows.first..] {
            members(thresholds.all() & !kept).for_each(|i| dropped[i] += 1);
        }
        Ok(dropped)
    }

    fn resolve_all(&mut self, report: Report, keep: &mut [i64]) -> Result<()> {
        let rows = self.rows;
        let mut buffer = memory::zeroed(rows.dim, "a row")?;
        for step in parallel::ranges(rows.len, STEP_ROWS) {
            interrupt::check()?;
            let mut verdicts = Vec::from_iter(step.clone().map(|row| self.first_verdict(row)));
            if self.late.iter().any(|late| !late.targets.is_empty()) {
                self.compare_with_earlier_steps(&step, &mut verdicts)?;
            }
            for (row, verdict) in step.clone().zip(verdicts) {
                keep[row] =
                    self.resolve(row, verdict, rows.first + step.start, &mut buffer)? as i64;
            }
            report(DuplicatesStage::Resolving, step.end, rows.len)?;
        }
        Ok(())
    }

    /// What a row's pairs say, as far as their earlier rows are decided.
    fn first_verdict(&self, row: usize) -> Verdict {
        let mut verdict = Verdict { dropped: 0, keep: self.rows.first + row };
        for pair in self.pairs.of(row) {
            if let Some(kept) = self.kept.get(pair.earlier()) {
                verdict.add(pair.earlier(), pair.thresholds() & kept);
            }
        }
        verdict
    }

    fn compare_with_earlier_steps(
        &self,
        step: &Range<usize>,
        verdicts: &mut [Verdict],
    ) -> Result<()> {
        let dim = self.rows.dim;
        let tasks = step.clone().step_by(TASK_ROWS).zip(verdicts.chunks_mut(TASK_ROWS));
        let buffer = || memory::zeroed(TASK_ROWS * dim, "a block of rows");
        parallel::fold(tasks, buffer, |buffer, (first, verdicts)| {
            let is_open = |&row: &usize| self.is_open(row, verdicts[row - first], 0);
            let open = Vec::from_iter((first..first + verdicts.len()).filter(is_open));
            self.rows.read(&open, &mut buffer[..open.len() * dim])?;
            for (&row, values) in open.iter().zip(buffer.chunks(dim)) {
                self.compare(row, values, &mut verdicts[row - first], 0);
            }
            Ok(())
        })
        .map(drop)
    }

    /// Decides a row, which has been compared with the late targets before the row `since`. Returns
    /// the row that stands for it.
    fn resolve(
        &mut self,
        row: usize,
        mut verdict: Verdict,
        since: usize,
        values: &mut [f32],
    ) -> Result<usize> {
        let mut skipped = 0;
        for pair in self.pairs.of(row) {
            if pair.earlier() == pair.later {
                skipped |= pair.thresholds();
            } else {
                verdict.add(pair.earlier(), pair.thresholds() & self.kept[pair.earlier()]);
            }
        }
        if self.is_open(row, verdict, since) || skipped & !verdict.dropped != 0 {
            interrupt::check()?;
            self.rows.read(&[row], values)?;
            self.compare(row, values, &mut verdict, since);
        }
        let kept = self.thresholds.all() & !verdict.dropped;
        self.kept.push(kept);
        if skipped & kept != 0 {
            let target = LateTarget {
                row: self.rows.first + row,
                cluster: self.visits.of(row)[0],
                thresholds: (skipped & kept).into(),
            };
            self.add_late_target(target, values.iter().copied())?;
        }
        Ok(verdict.keep)
    }

    /// The late targets from the row `since` on that a row is compared with, and their values.
    fn late_targets(
        &self,
        row: usize,
        since: usize,
    ) -> impl Iterator<Item = (&LateTarget, &[f32])> {
        let dim = self.rows.dim;
        self.visits.of(row).iter().flat_map(move |&cluster| {
            let LateTargets { targets, values } = &self.late[cluster as usize];
            let first = targets.partition_point(|target| target.row < since);
            targets[first..].iter().zip(values[first * dim..].chunks(dim))
        })
    }

    /// Whether [`Self::compare`] could change the verdict.
    fn is_open(&self, row: usize, verdict: Verdict, since: usize) -> bool {
        self.late_targets(row, since)
            .any(|(target, _)| verdict.is_open_to(target.row, target.thresholds as ThresholdSet))
    }

    fn compare(&self, row: usize, values: &[f32], verdict: &mut Verdict, since: usize) {
        for (target, target_values) in self.late_targets(row, since) {
            let thresholds = target.thresholds as ThresholdSet;
            if verdict.is_open_to(target.row, thresholds) {
                let cost = cost_of(self.rows.set, CostMetric::L2, values, target_values);
                verdict.add(target.row, self.thresholds.met_by(cost) & thresholds);
            }
        }
    }

    fn add_late_target(
        &mut self,
        target: LateTarget,
        values: impl Iterator<Item = f32>,
    ) -> Result<()> {
        let late = &mut self.late[target.cluster as usize];
        memory::reserve(&mut late.targets, 1, "kept rows")?;
        memory::reserve(&mut late.values, self.rows.dim, "kept rows")?;
        late.targets.push(target);
        late.values.extend(values);
        Ok(())
    }

    /// Collective. Gives the later ranks what the rank whose turn it was has found.
    fn pass_on(&mut self, turn: usize, comm: &dyn Communicator) -> Result<()> {
        let is_own = turn == comm.rank();
        let kept = broadcast(comm, turn, if is_own { &self.kept[self.rows.first..] } else { &[] })?;
        let own = comm.agree(if is_own { self.own_late_targets() } else { Ok(Vec::new()) })?;
        let late = broadcast(comm, turn, &own)?;
        comm.agree(if turn < comm.rank() { self.take_in(&kept, &late) } else { Ok(()) })
    }

    /// Each [`LateTarget`] of this rank's, followed by its values.
    fn own_late_targets(&self) -> Result<Vec<u8>> {
        let mut message = Vec::new();
        for LateTargets { targets, values } in &self.late {
            for (target, values) in targets.iter().zip(values.chunks(self.rows.dim)) {
                if target.row >= self.rows.first {
                    let len = size_of_val(target) + size_of_val(values);
                    memory::reserve(&mut message, len, "kept rows")?;
                    message.extend(bytemuck::bytes_of(target));
                    message.extend(cast_slice::<_, u8>(values));
                }
            }
        }
        Ok(message)
    }

    fn take_in(&mut self, kept: &[ThresholdSet], late_targets: &[u8]) -> Result<()> {
        self.kept.extend(kept);
        let len = size_of::<LateTarget>() + self.rows.dim * size_of::<f32>();
        for bytes in late_targets.chunks(len) {
            let (target, values) = bytes.split_at(size_of::<LateTarget>());
            let values = values.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
            self.add_late_target(pod_read_unaligned(target), values)?;
        }
        Ok(())
    }
}
