//! One rank's rows, read as `f32`, and their place among the rows of all ranks.
//!
//! This is where clustering on the host reads the table, always a block at a time. A block is lent
//! in place if it lies in memory as `f32`. Otherwise the table converts or decodes it into the
//! caller's buffer, so no kind of table is ever copied whole.
//!
//! A row has up to three numbers. Its *table row* is its number in the table. Its *local number*
//! counts only the rows in use, which may be a sample. Its *global number* also counts the rows in
//! use on earlier ranks.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::input;
use super::weights::WeightScale;
use crate::comm::Communicator;
use crate::distance::{self, BitRange};
use crate::error::{Result, ensure};
use crate::host::{interrupt, memory, parallel};
use crate::random::{KeyedRng, Permutation};
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// The binary places that exact sums must cover.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SumRanges {
    /// Of weight times value.
    pub(super) terms: BitRange,
    pub(super) weights: BitRange,
}

impl SumRanges {
    pub(super) const EMPTY: Self = Self { terms: BitRange::EMPTY, weights: BitRange::EMPTY };

    pub(super) fn join(self, other: Self) -> Self {
        Self { terms: self.terms.join(other.terms), weights: self.weights.join(other.weights) }
    }
}

/// The rows of a table that are in use on this rank, with their weights.
pub(super) struct RankRows {
    pub(super) table: Tensor,
    /// The table rows that are in use, ascending, unless all are.
    pub(super) sample: Option<Vec<usize>>,
    /// One for each table row. Each is the caller's times `scale`.
    pub(super) weights: Option<Arc<Vec<f32>>>,
    pub(super) scale: WeightScale,
    /// Empty, or all the rows in use, end to end: see [`Self::gather`].
    pub(super) gathered: Vec<f32>,
    pub(super) set: InstructionSet,
    pub(super) dim: usize,
    pub(super) len: usize,
    /// The global number of this rank's row 0.
    pub(super) first: usize,
    /// Over all ranks, like `ranges`.
    pub(super) total: usize,
    pub(super) ranges: SumRanges,
}

impl RankRows {
    /// All rows of the table, with no weights, before any has been checked.
    pub(super) fn new(table: Tensor) -> Result<Self> {
        table.ensure_unchanged()?;
        Ok(Self {
            set: InstructionSet::chosen()?,
            dim: input::columns(table.dtype(), table.shape())?,
            len: table.len(),
            first: 0,
            total: table.len(),
            table,
            sample: None,
            weights: None,
            scale: WeightScale::NONE,
            gathered: Vec::new(),
            ranges: SumRanges::EMPTY,
        })
    }

    /// The same table and weights, with this sample in use.
    pub(super) fn with_sample(&self, sample: Option<Vec<usize>>) -> Self {
        Self {
            table: self.table.clone(),
            len: sample.as_ref().map_or(self.len, Vec::len),
            sample,
            weights: self.weights.clone(),
            gathered: Vec::new(),
            ..*self
        }
    }

    /// Collective. Gives the rows their global numbers.
    pub(super) fn number_globally(&mut self, comm: &dyn Communicator) -> Result<()> {
        let lens = comm.share(Ok(self.len))?;
        self.first = lens[..comm.rank()].iter().sum();
        self.total = lens.iter().sum();
        Ok(())
    }

    /// Checks every value on the host, and returns the bit ranges of this rank's sums.
    pub(super) fn check_all(&self) -> Result<SumRanges> {
        let blocks = parallel::ranges(self.len, self.block_rows());
        let start = || Ok((SumRanges::EMPTY, self.buffer()?));
        let parts = parallel::fold(blocks, start, |(found, buffer), range| {
            let values = self.block(range.clone(), buffer)?;
            *found = found.join(self.check(range.start, values)?);
            Ok(())
        })?;
        Ok(parts.into_iter().map(|(found, _)| found).fold(SumRanges::EMPTY, SumRanges::join))
    }

    /// Checks the `values` of rows from `first` on.
    fn check(&self, first: usize, values: &[f32]) -> Result<SumRanges> {
        let Self { set, dim, .. } = *self;
        let range = distance::bit_range(set, values, 1.0);
        if !range.is_within(distance::value_limit(dim))
            && let Some(at) = input::first_refused(values, dim)
        {
            let row = self.table_row(first + at / dim);
            return Err(input::refusal("rows", row, at % dim, values[at], dim));
        }
        if self.weights.is_none() {
            return Ok(SumRanges { terms: range, weights: BitRange::ONE });
        }
        let each = values.chunks(dim).zip(first..).map(|(row, i)| SumRanges {
            terms: distance::bit_range(set, row, self.weight(i)),
            weights: distance::bit_range(set, &[self.weight(i)], 1.0),
        });
        Ok(each.fold(SumRanges::EMPTY, SumRanges::join))
    }

    /// Borrowed rows can be overwritten. Fails if that would make labels, or sums, wrong.
    pub(super) fn recheck(&self, first: usize, values: &[f32], summed: bool) -> Result<()> {
        self.ensure_covered(self.check(first, values)?.terms, summed)
    }

    /// [`Self::recheck`] for rows that have passed their check, with these `terms`.
    pub(super) fn ensure_covered(&self, terms: BitRange, summed: bool) -> Result<()> {
        ensure!(
            !summed || self.ranges.terms.join(terms) == self.ranges.terms,
            InvalidArgument,
            "the rows have changed since the assigner was made; make a new one"
        );
        Ok(())
    }

    /// The table rows of this rank's part of a uniform sample of `count` of all ranks' rows.
    pub(super) fn draw_sample(&self, rng: KeyedRng, count: usize) -> Result<Vec<usize>> {
        let permutation = Permutation::new(rng, self.total);
        // A bit for each row, which says whether it is drawn.
        let mut words: Vec<u64> = memory::zeroed(self.len.div_ceil(64), "the sample")?;
        let tasks = words.chunks_mut(256).zip(parallel::ranges(self.len, 256 * 64));
        parallel::for_each(tasks, |(words, range)| {
            for (bit, i) in range.enumerate() {
                words[bit / 64] |= u64::from(permutation.at(self.first + i) < count) << (bit % 64);
            }
            Ok(())
        })?;
        let kept = words.iter().map(|word| word.count_ones() as usize).sum();
        let mut sample = memory::zeroed(kept, "the sample")?;
        let mut slots = sample.iter_mut();
        for i in 0..self.len {
            interrupt::check_at(i)?;
            if words[i / 64] >> (i % 64) & 1 == 1 {
                *slots.next().expect("the bits were counted") = self.table_row(i);
            }
        }
        Ok(sample)
    }

    /// Copies scattered rows together, into `buffer` if that is large enough, so that later passes
    /// stream through them.
    pub(super) fn gather(&mut self, mut buffer: Vec<f32>) -> Result<()> {
        if buffer.len() < self.len * self.dim {
            drop(buffer);
            buffer = memory::zeroed(self.len * self.dim, "a group's rows")?;
        }
        for range in parallel::ranges(self.len, self.block_rows()) {
            interrupt::check()?;
            let out = &mut buffer[range.start * self.dim..range.end * self.dim];
            self.copy_range(range, out)?;
        }
        self.gathered = buffer;
        Ok(())
    }

    /// Collective. Row `i` of `out` becomes, on every rank, the row with global number `row_at(i)`.
    pub(super) fn fetch(
        &self,
        comm: &dyn Communicator,
        row_at: &(dyn Fn(usize) -> usize + Sync),
        out: &mut [f32],
    ) -> Result<()> {
        let block = self.block_rows();
        let tasks =
            parallel::ranges(out.len() / self.dim, block).zip(out.chunks_mut(block * self.dim));
        let copy = |(positions, out): (Range<usize>, &mut [f32])| {
            self.copy_own(&memory::collect(positions.map(row_at), "a block of rows")?, out)
        };
        comm.agree(self.table.while_unchanged(|| parallel::for_each(tasks, copy)))?;
        comm.merge(out)
    }

    /// Fills `out` with the rows that have these global numbers, and with zeros for other ranks'.
    fn copy_own(&self, wanted: &[usize], out: &mut [f32]) -> Result<()> {
        let dim = self.dim;
        let own = self.first..self.first + self.len;
        let local = wanted.iter().filter(|row| own.contains(row)).map(|row| row - self.first);
        let mut unplaced = local.clone().count();
        self.copy(local, &mut out[..unplaced * dim])?;
        // They came as one batch, at the front. From the last on, each moves back to its place.
        for (position, row) in wanted.iter().enumerate().rev() {
            if unplaced > position {
                break;
            }
            if own.contains(row) {
                unplaced -= 1;
                out.copy_within(unplaced * dim..(unplaced + 1) * dim, position * dim);
            } else {
                out[position * dim..][..dim].fill(0.0);
            }
        }
        Ok(())
    }

    /// Runs a pass over the rows, which fails if a file that it reads has been rewritten.
    pub(super) fn while_unchanged<T>(&self, pass: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.gathered.is_empty() { self.table.while_unchanged(pass) } else { pass() }
    }

    /// The rows in a task that only streams through them.
    pub(super) fn block_rows(&self) -> usize {
        (1usize << 15).div_ceil(self.dim)
    }

    /// Room for [`Self::block_rows`] rows.
    pub(super) fn buffer(&self) -> Result<Vec<f32>> {
        memory::zeroed(self.block_rows() * self.dim, "a block of rows")
    }

    /// The rows of `range`, in place if they are stored so, and otherwise in `buffer`.
    pub(super) fn block<'a>(
        &'a self,
        range: Range<usize>,
        buffer: &'a mut [f32],
    ) -> Result<&'a [f32]> {
        if !self.gathered.is_empty() {
            return Ok(&self.gathered[range.start * self.dim..range.end * self.dim]);
        }
        if self.sample.is_none() {
            return self.table.block_f32(range, buffer);
        }
        let buffer = &mut buffer[..range.len() * self.dim];
        self.copy_range(range, buffer)?;
        Ok(buffer)
    }

    /// Fills `out` with the rows of `range`.
    pub(super) fn copy_range(&self, range: Range<usize>, out: &mut [f32]) -> Result<()> {
        match &self.sample {
            Some(sample) => self.table.read_f32(&sample[range], out),
            None => self.copy(range, out),
        }
    }

    /// Fills `out` with the rows that have these local numbers.
    pub(super) fn copy(&self, rows: impl Iterator<Item = usize>, out: &mut [f32]) -> Result<()> {
        self.table.read_f32(&self.table_rows(rows)?, out)
    }

    /// The memory to prefetch for the rows of `range`: none unless they lie in one piece.
    pub(super) fn prefetchable(&self, range: Range<usize>) -> &[u8] {
        if self.sample.is_some() || range.is_empty() {
            return &[];
        }
        self.table.in_place(range).unwrap_or_default()
    }

    pub(super) fn weight(&self, i: usize) -> f32 {
        self.weights.as_ref().map_or(1.0, |weights| weights[self.table_row(i)])
    }

    /// How many rows in use come before this table row.
    pub(super) fn count_before(&self, table_row: usize) -> usize {
        match &self.sample {
            Some(sample) => sample.partition_point(|&row| row < table_row),
            None => table_row,
        }
    }

    /// The table row of the row with local number `i`.
    pub(super) fn table_row(&self, i: usize) -> usize {
        self.sample.as_ref().map_or(i, |sample| sample[i])
    }

    /// [`Self::table_row`] for each.
    pub(super) fn table_rows(&self, rows: impl Iterator<Item = usize>) -> Result<Vec<usize>> {
        memory::collect(rows.map(|i| self.table_row(i)), "a list of rows")
    }
}
