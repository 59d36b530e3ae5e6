//! What one rank's rows add up to, per centroid, and the totals over all ranks.
//!
//! The sums are exact, in the `i64` limbs of `distance::exact_sum`. So ranks add them with a plain
//! integer all-reduce, and each total is rounded once, afterwards.

use super::rows::RankRows;
use crate::comm::{self, Communicator};
use crate::distance::{self, FixedPoint};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::InstructionSet;

/// The limbs of one centroid: those of its columns, then those of its weight.
#[derive(Clone, Copy)]
pub(super) struct SumsFormat {
    set: InstructionSet,
    dim: usize,
    pub(super) columns: FixedPoint,
    pub(super) weight: FixedPoint,
    pub(super) objective: FixedPoint,
}

impl SumsFormat {
    pub(super) fn width(&self) -> usize {
        self.columns.limbs * self.dim + self.weight.limbs
    }

    /// Adds a row to a centroid's limbs. The opposite weight takes it out again.
    pub(super) fn add(&self, row: &[f32], weight: f32, limbs: &mut [i64]) {
        let (columns, total) = limbs.split_at_mut(self.columns.limbs * self.dim);
        distance::add_row(self.set, self.columns, row, weight, columns);
        // `FixedPoint::add` splits a term and its opposite into opposite counts.
        self.weight.add(weight.into(), total);
    }

    /// Adds the `costs` of the rows from `first` on, each times its weight, to an objective.
    pub(super) fn add_costs(&self, rows: &RankRows, first: usize, costs: &[f32], sum: &mut [i64]) {
        if rows.weights.is_none() {
            return distance::add_unweighted_costs(self.set, self.objective, costs, sum);
        }
        let term = |(i, &cost)| f64::from(rows.weight(i)) * f64::from(cost);
        self.objective.add_costs((first..).zip(costs).map(term), sum);
    }
}

/// One rank's sums.
pub(super) struct CentroidSums {
    pub(super) format: SumsFormat,
    pub(super) centroids: Vec<i64>,
    /// The sum of weight times distance.
    pub(super) objective: Vec<i64>,
}

impl CentroidSums {
    pub(super) fn new(rows: &RankRows, k: usize) -> Result<Self> {
        let format = SumsFormat {
            set: rows.set,
            dim: rows.dim,
            columns: FixedPoint::new(rows.ranges.terms, rows.total),
            weight: FixedPoint::new(rows.ranges.weights, rows.total),
            objective: FixedPoint::for_products(rows.ranges.weights, rows.total),
        };
        let centroids = memory::zeroed(k.saturating_mul(format.width()), "the centroids' sums")?;
        Ok(Self { format, centroids, objective: vec![0; format.objective.limbs] })
    }

    /// Collective. Writes each centroid's total weight, and calls `finish` with its sums, that
    /// weight and its row of `out`. Returns the objective.
    pub(super) fn reduce<T: Send>(
        &self,
        comm: &dyn Communicator,
        out: &mut [T],
        weights: &mut [f64],
        finish: impl Fn(&[f64], f64, &mut [T]) + Sync,
    ) -> Result<f64> {
        let SumsFormat { set, dim, columns, weight: weight_format, .. } = self.format;
        let width = self.format.width();
        let paired = comm.size() > 1 && columns.fits_i32 && weight_format.fits_i32;
        let words = if paired { width.div_ceil(2) } else { width };
        let per_block = comm::BLOCK.div_ceil(words);
        let per_task = (1usize << 14).div_ceil(dim);
        let outputs = out.chunks_mut(per_block * dim).zip(weights.chunks_mut(per_block));
        let mut objective = self.objective.clone();
        let mut message = Vec::new();
        if comm.size() > 1 {
            let most = per_block.min(self.centroids.len() / width) * words + objective.len();
            comm.agree(memory::reserve(&mut message, most, "a message between ranks"))?;
        }
        let mut outcome = Ok(());
        for (mut block, (out, weights)) in self.centroids.chunks(per_block * width).zip(outputs) {
            if comm.size() > 1 {
                let len = weights.len() * words;
                message.clear();
                match paired {
                    true => block.chunks(width).for_each(|limbs| pair(limbs, &mut message)),
                    false => message.extend(block),
                }
                // The objective's few limbs are not worth a collective of their own.
                message.extend(&self.objective);
                comm.sum(&mut message)?;
                objective.copy_from_slice(&message[len..]);
                block = &message[..len];
            }
            let outputs = out.chunks_mut(per_task * dim).zip(weights.chunks_mut(per_task));
            let tasks = block.chunks(per_task * words).zip(outputs);
            let start = || Ok((memory::zeroed(dim, "a row")?, memory::zeroed(2 * words, "a row")?));
            // After a failure this rank still takes part in the remaining blocks.
            outcome = outcome.and_then(|()| {
                parallel::fold(tasks, start, |(sums, unpaired), (limbs, (out, weights))| {
                    let outputs = out.chunks_mut(dim).zip(weights);
                    for (limbs, (out, weight)) in limbs.chunks(words).zip(outputs) {
                        let limbs = if paired { unpair(limbs, unpaired) } else { limbs };
                        distance::round_row(set, columns, limbs, sums);
                        *weight = weight_format.round(&limbs[columns.limbs * dim..], 1);
                        finish(sums, *weight, out);
                    }
                    Ok(())
                })
                .map(drop)
            });
        }
        comm.agree(outcome.map(|()| self.format.objective.round(&objective, 1)))
    }
}

/// Appends limbs that fit an `i32`, two to a word. A sum of such words is the word of the two sums.
fn pair(limbs: &[i64], words: &mut Vec<i64>) {
    let (pairs, odd) = limbs.as_chunks();
    words.extend(pairs.iter().map(|[low, high]| low + (high << 32)));
    words.extend(odd);
}

/// Undoes [`pair`].
fn unpair<'a>(words: &[i64], limbs: &'a mut [i64]) -> &'a [i64] {
    for (pair, &word) in limbs.as_chunks_mut().0.iter_mut().zip(words) {
        let low = i64::from(word as i32);
        *pair = [low, (word - low) >> 32];
    }
    limbs
}
