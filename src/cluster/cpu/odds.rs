//! The odds of rows, on the CPU's threads. Distances are to few centroids, so none is shortlisted.

use std::ops::Range;

use crate::cluster::odds::Odds;
use crate::cluster::rows::RankRows;
use crate::distance::{self, Metric, power_of_two};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};

/// Rows whose odds are added up, or searched, at a time.
const DRAW_BLOCK: usize = 1 << 14;

pub(in crate::cluster) struct CpuOdds<'a> {
    rows: &'a RankRows,
    /// Whether a row stands for its direction.
    spherical: bool,
    pub(in crate::cluster) factors: Vec<f32>,
    /// What the last `total` multiplied masses by, and the sum that it found for each block.
    scale: f64,
    sums: Vec<u128>,
}

impl<'a> CpuOdds<'a> {
    /// Every row starts with this `factor`.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        spherical: bool,
        factor: f32,
    ) -> Result<Self> {
        let factors = memory::filled(factor, rows.len, "distances")?;
        Ok(Self { rows, spherical, factors, scale: 0.0, sums: Vec::new() })
    }

    /// [`Odds::lower`], but with `labels` each row is measured from its own centroid alone.
    pub(super) fn lower_by_labels(
        &mut self,
        centroids: &[f32],
        labels: Option<&[u32]>,
    ) -> Result<()> {
        let Self { rows, spherical, .. } = *self;
        let RankRows { set, dim, .. } = *rows;
        let per_row = if labels.is_some() { 1 } else { centroids.len() / dim };
        let block = rows.block_rows().div_ceil(per_row.div_ceil(256));
        let tasks = parallel::ranges(rows.len, block).zip(self.factors.chunks_mut(block));
        let start = || rows.buffer();
        parallel::fold(tasks, start, |buffer, (range, factors)| {
            let values = if spherical {
                let values = &mut buffer[..range.len() * dim];
                rows.copy_range(range.clone(), values)?;
                values.chunks_mut(dim).for_each(|row| distance::normalise(set, row));
                values
            } else {
                rows.block(range.clone(), buffer)?
            };
            for ((i, row), least) in range.zip(values.chunks(dim)).zip(factors) {
                let first = labels.map_or(0, |labels| labels[i] as usize);
                for centroid in centroids[first * dim..][..per_row * dim].chunks(dim) {
                    *least = least.min(distance::cost_of(set, Metric::L2, row, centroid));
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    fn blocks(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Send + use<> {
        parallel::ranges(self.rows.len, DRAW_BLOCK)
    }

    fn mass(&self, i: usize) -> f64 {
        f64::from(self.rows.weight(i)) * f64::from(self.factors[i])
    }

    fn odds(&self, i: usize) -> u128 {
        u128::from((self.mass(i) * self.scale) as u64)
    }
}

impl Odds for CpuOdds<'_> {
    fn lower(&mut self, centroids: &[f32]) -> Result<()> {
        self.lower_by_labels(centroids, None)
    }

    fn largest(&mut self) -> Result<u64> {
        let start = || Ok(0);
        let each = parallel::fold(self.blocks(), start, |largest, range| {
            *largest = range.map(|i| self.mass(i).to_bits()).fold(*largest, u64::max);
            Ok(())
        })?;
        Ok(each.into_iter().fold(0, u64::max))
    }

    fn total(&mut self, largest: u64) -> Result<u128> {
        self.scale = power_of_two(52 + 1023 - (largest >> 52) as i32);
        let mut sums: Vec<u128> = memory::zeroed(self.blocks().len(), "random draws")?;
        parallel::for_each(self.blocks().zip(&mut sums), |(range, sum)| {
            *sum = range.map(|i| self.odds(i)).sum();
            Ok(())
        })?;
        self.sums = sums;
        Ok(self.sums.iter().sum())
    }

    fn locate(&mut self, points: &[u128], drawn: &mut [i64]) -> Result<()> {
        let mut passed = 0;
        let mut next = 0;
        for (range, sum) in self.blocks().zip(&self.sums) {
            if next == points.len() || points[next] >= passed + sum {
                passed += sum;
                continue;
            }
            for i in range {
                passed += self.odds(i);
                while next < points.len() && points[next] < passed {
                    drawn[next] = (self.rows.first + i) as i64;
                    next += 1;
                }
            }
            interrupt::check()?;
        }
        Ok(())
    }
}
