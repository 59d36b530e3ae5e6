//! What one rank's rows add up to, per centroid, and the totals over all ranks.

use super::rows::Rows;
use crate::comm::{self, Communicator};
use crate::distance::{self, Grid};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::InstructionSet;

/// The limbs of one centroid: those of its columns, then those of its weight.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    set: InstructionSet,
    dim: usize,
    pub(super) columns: Grid,
    pub(super) weight: Grid,
    pub(super) objective: Grid,
}

impl Layout {
    pub(super) fn width(&self) -> usize {
        self.columns.limbs * self.dim + self.weight.limbs
    }

    /// Adds a row to a centroid's limbs. The opposite weight takes it out again.
    pub(super) fn add(&self, set: InstructionSet, row: &[f32], weight: f32, limbs: &mut [i64]) {
        let (columns, total) = limbs.split_at_mut(self.columns.limbs * self.dim);
        distance::add_row(set, self.columns, row, weight, columns);
        // `Grid::add` splits a term and its opposite into opposite counts.
        self.weight.add(weight.into(), total);
    }
}

pub(super) struct Sums {
    pub(super) layout: Layout,
    pub(super) centroids: Vec<i64>,
    /// The sum of weight times distance.
    pub(super) objective: Vec<i64>,
}

impl Sums {
    pub(super) fn new(rows: &Rows, k: usize) -> Result<Self> {
        let layout = Layout {
            set: rows.set,
            dim: rows.dim,
            columns: Grid::new(rows.spans.terms, rows.total),
            weight: Grid::new(rows.spans.weights, rows.total),
            objective: Grid::for_products(rows.spans.weights, rows.total),
        };
        let centroids = memory::zeroed(k.saturating_mul(layout.width()), "the centroids' sums")?;
        Ok(Self { layout, centroids, objective: vec![0; layout.objective.limbs] })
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
        let Layout { set, dim, columns, weight: weight_grid, .. } = self.layout;
        let width = self.layout.width();
        let paired = comm.size() > 1 && columns.narrow && weight_grid.narrow;
        let words = if paired { width.div_ceil(2) } else { width };
        let (per_block, per_task) = (comm::BLOCK.div_ceil(words), (1usize << 14).div_ceil(dim));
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
                parallel::fold(tasks, start, |(sums, room), (limbs, (out, weights))| {
                    let outputs = out.chunks_mut(dim).zip(weights);
                    for (limbs, (out, weight)) in limbs.chunks(words).zip(outputs) {
                        let limbs = if paired { unpair(limbs, room) } else { limbs };
                        distance::round_row(set, columns, limbs, sums);
                        *weight = weight_grid.round(&limbs[columns.limbs * dim..], 1);
                        finish(sums, *weight, out);
                    }
                    Ok(())
                })
                .map(drop)
            });
        }
        comm.agree(outcome.map(|()| self.layout.objective.round(&objective, 1)))
    }
}

/// Appends narrow limbs two to a word. A sum of such words is the word of the two sums.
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
