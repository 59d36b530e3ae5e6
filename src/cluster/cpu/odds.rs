//! The odds of rows, on the CPU's threads.
//!
//! Rows lie in blocks, and each block knows its largest mass and the sum of its odds, so a draw
//! looks into one block only. For k-means++, a block also keeps 8-bit codes of its rows. A new
//! centroid is then compared only with the rows that those do not rule out.

use std::ops::Range;

use crate::cluster::odds::Odds;
use crate::cluster::rows::RankRows;
use crate::distance::{self, CodedCentroid, CostMetric, RowCodes, power_of_two};
use crate::error::{ErrorKind, Result};
use crate::host::log::fallback;
use crate::host::{interrupt, limits, memory, parallel};
use crate::simd::LANES;

/// Coding the rows takes as long as comparing them with about this many centroids.
const LEAST_CODED_CENTROIDS: usize = 24;
/// The rows whose mean the codes are centred on.
const CENTRE_ROWS: usize = 64;

/// What is known of one block of rows.
#[derive(Default)]
struct Block {
    /// The bits of the largest mass, unless that has to be found again.
    largest: Option<u64>,
    /// Of the odds at the current scale, likewise.
    sum: Option<u128>,
    codes: Option<RowCodes>,
}

/// Turns the factor of a row, by its local number, into its mass and its odds.
#[derive(Clone, Copy)]
struct OddsRule<'a> {
    rows: &'a RankRows,
    /// What the last `total` multiplied masses by.
    scale: f64,
}

impl OddsRule<'_> {
    fn mass(self, i: usize, factor: f32) -> f64 {
        f64::from(self.rows.weight(i)) * f64::from(factor)
    }

    fn odds(self, i: usize, factor: f32) -> u128 {
        u128::from((self.mass(i, factor) * self.scale) as u64)
    }

    /// Lowers the `factor` of row `i` to `distance`, and keeps its block up to date.
    fn lower(self, i: usize, factor: &mut f32, distance: f32, block: &mut Block) {
        if distance < *factor {
            let old = std::mem::replace(factor, distance);
            block.largest.take_if(|largest| *largest == self.mass(i, old).to_bits());
            if let Some(sum) = &mut block.sum {
                *sum -= self.odds(i, old) - self.odds(i, distance);
            }
        }
    }
}

pub(in crate::cluster) struct CpuOdds<'a> {
    rule: OddsRule<'a>,
    /// Whether a row stands for its direction.
    spherical: bool,
    factors: Vec<f32>,
    /// The rows in a block.
    block_len: usize,
    blocks: Vec<Block>,
    /// That of the codes, if the blocks have any.
    centre: Option<Vec<f32>>,
}

impl<'a> CpuOdds<'a> {
    /// Every row starts with this `factor`.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        spherical: bool,
        factor: f32,
    ) -> Result<Self> {
        let block_len = (4 * rows.block_rows()).clamp(256, 2048).next_multiple_of(LANES);
        let blocks = parallel::ranges(rows.len, block_len).map(|_| Block::default());
        Ok(Self {
            rule: OddsRule { rows, scale: 0.0 },
            spherical,
            factors: memory::filled(factor, rows.len, "distances")?,
            block_len,
            blocks: memory::collect(blocks, "random draws")?,
            centre: None,
        })
    }

    /// Gives the row with this local number no more odds.
    pub(in crate::cluster) fn exclude(&mut self, i: usize) {
        self.rule.lower(i, &mut self.factors[i], 0.0, &mut self.blocks[i / self.block_len]);
    }

    /// [`Odds::lower`], but with `labels` each row is measured from its own centroid alone.
    pub(in crate::cluster) fn lower_by_labels(
        &mut self,
        centroids: &[f32],
        labels: Option<&[u32]>,
    ) -> Result<()> {
        let Self { rule, spherical, .. } = *self;
        let RankRows { set, dim, .. } = *rule.rows;
        let per_row = if labels.is_some() { 1 } else { centroids.len() / dim };
        let step = rule.rows.block_rows().div_ceil(per_row.div_ceil(256));
        let start = || rule.rows.buffer();
        parallel::fold(self.each_block(), start, |buffer, (first, factors, block)| {
            for (first, factors) in (first..).step_by(step).zip(factors.chunks_mut(step)) {
                interrupt::check()?;
                let values = read(rule.rows, spherical, first..first + factors.len(), buffer)?;
                for ((i, row), factor) in (first..).zip(values.chunks(dim)).zip(factors) {
                    let label = labels.map_or(0, |labels| labels[i] as usize);
                    for centroid in centroids[label * dim..][..per_row * dim].chunks(dim) {
                        let distance = distance::cost_of(set, CostMetric::L2, row, centroid);
                        rule.lower(i, factor, distance, block);
                    }
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// [`Odds::lower`] for one centroid, if the blocks have codes.
    fn lower_by_codes(&mut self, centroid: &[f32], coded: &CodedCentroid) -> Result<()> {
        let Self { rule, spherical, .. } = *self;
        let RankRows { set, dim, .. } = *rule.rows;
        let start = || Ok((Vec::new(), Vec::new()));
        parallel::fold(self.each_block(), start, |(near, buffer), (first, factors, block)| {
            near.clear();
            if let Some(codes) = &block.codes {
                codes.shortlist(set, coded, factors, near);
            }
            for near in near.chunks(rule.rows.block_rows()) {
                if buffer.len() < near.len() * dim {
                    *buffer = memory::zeroed(near.len() * dim, "a block of rows")?;
                }
                let values = &mut buffer[..near.len() * dim];
                rule.rows.copy(near.iter().map(|place| first + place), values)?;
                for (&place, row) in near.iter().zip(values.chunks_mut(dim)) {
                    if spherical {
                        distance::normalise(set, row);
                    }
                    let distance = distance::cost_of(set, CostMetric::L2, row, centroid);
                    rule.lower(first + place, &mut factors[place], distance, block);
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Gives each block its codes.
    fn code_rows(&mut self) -> Result<()> {
        let Self { rule: OddsRule { rows, .. }, spherical, block_len, .. } = *self;
        let centre = self.find_centre()?;
        let start = || memory::zeroed(block_len.min(rows.len) * rows.dim, "a block of rows");
        parallel::fold(self.each_block(), start, |buffer, (first, factors, block)| {
            let values = read(rows, spherical, first..first + factors.len(), buffer)?;
            block.codes = Some(RowCodes::new(rows.set, values, &centre)?);
            Ok(())
        })?;
        self.centre = Some(centre);
        Ok(())
    }

    /// The mean of a few rows from all over the table.
    fn find_centre(&self) -> Result<Vec<f32>> {
        let rows = self.rule.rows;
        let mut centre: Vec<f32> = memory::zeroed(rows.dim, "a row")?;
        let mut buffer = rows.buffer()?;
        let chosen = (0..rows.len).step_by(rows.len.div_ceil(CENTRE_ROWS));
        let count = chosen.len() as f32;
        let limit = distance::value_limit(rows.dim);
        for i in chosen {
            let row = read(rows, self.spherical, i..i + 1, &mut buffer)?;
            for (mean, value) in centre.iter_mut().zip(row) {
                *mean = (*mean + value / count).min(limit).max(-limit);
            }
        }
        Ok(centre)
    }

    /// For each block, the local number of its first row, its rows' factors, and itself.
    fn each_block(&mut self) -> impl ExactSizeIterator<Item = (usize, &mut [f32], &mut Block)> {
        let block_len = self.block_len;
        let blocks = self.factors.chunks_mut(block_len).zip(&mut self.blocks).enumerate();
        blocks.map(move |(number, (factors, block))| (number * block_len, factors, block))
    }

    /// Calls `update` on each block that `is_stale`.
    fn refresh(
        &mut self,
        is_stale: fn(&Block) -> bool,
        update: &(dyn Fn(usize, &[f32], &mut Block) + Sync),
    ) -> Result<()> {
        let stale = self.each_block().filter(|(_, _, block)| is_stale(block));
        let mut stale = memory::collect(stale, "random draws")?;
        parallel::for_each(stale.chunks_mut(16), |blocks| {
            blocks.iter_mut().for_each(|(first, factors, block)| update(*first, factors, block));
            Ok(())
        })
    }
}

/// The rows of `range`, or their directions if `spherical`.
fn read<'a>(
    rows: &'a RankRows,
    spherical: bool,
    range: Range<usize>,
    buffer: &'a mut [f32],
) -> Result<&'a [f32]> {
    if !spherical {
        return rows.block(range, buffer);
    }
    let values = &mut buffer[..range.len() * rows.dim];
    rows.copy_range(range, values)?;
    values.chunks_mut(rows.dim).for_each(|row| distance::normalise(rows.set, row));
    Ok(values)
}

impl Odds for CpuOdds<'_> {
    fn prepare(&mut self, centroids: usize, spare: usize) -> Result<()> {
        let Self { rule: OddsRule { rows, .. }, block_len, .. } = *self;
        if centroids < LEAST_CODED_CENTROIDS || rows.len == 0 || rows.dim > RowCodes::MAX_COLUMNS {
            return Ok(());
        }
        let buffers = parallel::threads()? * block_len.min(rows.len) * rows.dim * size_of::<f32>();
        let bytes = RowCodes::bytes(rows.len, rows.dim) + buffers;
        if bytes <= spare && limits::ensure_memory(2 * bytes, "codes").is_ok() {
            match self.code_rows() {
                Err(error) if error.kind == ErrorKind::OutOfMemory => {
                    self.blocks.iter_mut().for_each(|block| block.codes = None);
                }
                outcome => return outcome,
            }
        }
        fallback!("k-means++ has no room for {bytes} bytes of 8-bit codes, so it takes longer");
        Ok(())
    }

    fn lower(&mut self, centroids: &[f32]) -> Result<()> {
        match &self.centre {
            Some(centre) if centre.len() == centroids.len() => {
                let coded = CodedCentroid::new(self.rule.rows.set, centroids, centre)?;
                self.lower_by_codes(centroids, &coded)
            }
            _ => self.lower_by_labels(centroids, None),
        }
    }

    fn largest(&mut self) -> Result<u64> {
        let rule = self.rule;
        self.refresh(|block| block.largest.is_none(), &|first, factors, block| {
            let masses = (first..).zip(factors).map(|(i, &factor)| rule.mass(i, factor));
            block.largest = masses.map(f64::to_bits).max();
        })?;
        Ok(self.blocks.iter().filter_map(|block| block.largest).fold(0, u64::max))
    }

    fn total(&mut self, largest: u64) -> Result<u128> {
        let scale = power_of_two(52 + 1023 - (largest >> 52) as i32);
        if std::mem::replace(&mut self.rule.scale, scale) != scale {
            self.blocks.iter_mut().for_each(|block| block.sum = None);
        }
        let rule = self.rule;
        self.refresh(|block| block.sum.is_none(), &|first, factors, block| {
            block.sum = Some((first..).zip(factors).map(|(i, &factor)| rule.odds(i, factor)).sum());
        })?;
        Ok(self.blocks.iter().filter_map(|block| block.sum).sum())
    }

    fn locate(&mut self, points: &[u128], drawn: &mut [i64]) -> Result<()> {
        let rule = self.rule;
        let mut passed = 0;
        let mut next = 0;
        for (first, factors, block) in self.each_block() {
            let sum = block.sum.expect("`total` came first");
            if next == points.len() || points[next] >= passed + sum {
                passed += sum;
                continue;
            }
            for (i, &factor) in (first..).zip(&*factors) {
                passed += rule.odds(i, factor);
                while next < points.len() && points[next] < passed {
                    drawn[next] = (rule.rows.first + i) as i64;
                    next += 1;
                }
            }
            interrupt::check()?;
        }
        Ok(())
    }
}
