//! Matrix products, and sums of rows, whose bits depend on neither the processor nor the threads.
//!
//! An output starts at zero and takes one fused multiply-add for each input column, ascending.

use super::tiles::TILE_ROWS;
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::simd::{InstructionSet, LANES, Line, kernel};

/// Multiply-adds in a task.
const TASK_WORK: usize = 1 << 22;

/// A matrix, laid out to multiply many rows.
pub(crate) struct Linear {
    set: InstructionSet,
    inputs: usize,
    outputs: usize,
    /// For each [`LANES`] outputs, a line for each input.
    panels: Vec<Line>,
}

impl Linear {
    /// `factor(output, input)` gives the matrix, which has at least one of each.
    pub(crate) fn new(
        set: InstructionSet,
        [outputs, inputs]: [usize; 2],
        factor: impl Fn(usize, usize) -> f32,
    ) -> Result<Self> {
        let mut panels: Vec<Line> = memory::zeroed(outputs.div_ceil(LANES) * inputs, "a matrix")?;
        for (panel, range) in panels.chunks_mut(inputs).zip(parallel::ranges(outputs, LANES)) {
            interrupt::check()?;
            for (input, line) in panel.iter_mut().enumerate() {
                line.0.iter_mut().zip(range.clone()).for_each(|(at, o)| *at = factor(o, input));
            }
        }
        Ok(Self { set, inputs, outputs, panels })
    }

    pub(crate) fn outputs(&self) -> usize {
        self.outputs
    }

    /// The rows that are worth a task.
    pub(crate) fn task_rows(&self) -> usize {
        (TASK_WORK / (self.inputs * self.outputs * TILE_ROWS)).clamp(8, 64) * TILE_ROWS
    }

    /// Fills each row of `out` with the matrix times that row of `rows`, on this thread.
    pub(crate) fn apply_here(&self, rows: &[f32], out: &mut [f32]) {
        assert_eq!(rows.len() * self.outputs, out.len() * self.inputs);
        multiply(self.set, self, rows, out);
    }

    /// [`Self::apply_here`] on all threads.
    pub(crate) fn apply(&self, rows: &[f32], out: &mut [f32]) -> Result<()> {
        let step = self.task_rows();
        let tasks = rows.chunks(step * self.inputs).zip(out.chunks_mut(step * self.outputs));
        parallel::for_each(tasks, |(rows, out)| {
            self.apply_here(rows, out);
            Ok(())
        })
    }
}

kernel! {
    fn multiply(simd, linear: &Linear, rows: &[f32], out: &mut [f32]) {
        let Linear { inputs, outputs, .. } = *linear;
        for (panel, first) in linear.panels.chunks_exact(inputs).zip((0..).step_by(LANES)) {
            let tiles = rows.chunks(TILE_ROWS * inputs).zip(out.chunks_mut(TILE_ROWS * outputs));
            for (rows, out) in tiles {
                // A short tile repeats its last row.
                let mut tile = [&rows[..inputs]; TILE_ROWS];
                for (i, row) in tile.iter_mut().enumerate() {
                    *row = &rows[(i * inputs).min(rows.len() - inputs)..][..inputs];
                }
                let mut sums = [simd.splat(0.0); TILE_ROWS];
                for (j, factors) in panel.iter().enumerate() {
                    let factors = simd.load(&factors.0);
                    for (sum, row) in sums.iter_mut().zip(tile) {
                        // SAFETY: a panel has `inputs` lines, and a row as many values.
                        *sum = simd.fma(simd.splat(*unsafe { row.get_unchecked(j) }), factors, *sum);
                    }
                }
                let mut lines = [[0.0; LANES]; TILE_ROWS];
                for (line, sum) in lines.iter_mut().zip(sums) {
                    *line = simd.store(sum);
                }
                for (out, line) in out.chunks_mut(outputs).zip(&lines) {
                    match out[first..].first_chunk_mut() {
                        Some(whole) => *whole = *line,
                        None => out[first..].copy_from_slice(&line[..outputs - first]),
                    }
                }
            }
        }
    }
}

kernel! {
    /// Adds each line, in order, to the sum that its label names.
    pub(crate) fn add_by_label(simd, lines: &[Line], labels: &[u8], sums: &mut [Line; 256]) {
        for (line, &label) in lines.iter().zip(labels) {
            let sum = &mut sums[usize::from(label)].0;
            *sum = simd.store(simd.add(simd.load(sum), simd.load(&line.0)));
        }
    }
}

kernel! {
    /// Sets each label's sum of rows, added in order, and its count.
    pub(crate) fn sum_by_label(
        _,
        rows: &[f32],
        labels: &[u32],
        sums: &mut [f32],
        counts: &mut [u32; 256],
    ) {
        sums.fill(0.0);
        counts.fill(0);
        // A known width unrolls.
        match sums.len() / counts.len() {
            2 => add_rows(2, rows, labels, sums, counts),
            4 => add_rows(4, rows, labels, sums, counts),
            8 => add_rows(8, rows, labels, sums, counts),
            12 => add_rows(12, rows, labels, sums, counts),
            dim => add_rows(dim, rows, labels, sums, counts),
        }
    }
}

#[inline(always)]
fn add_rows(dim: usize, rows: &[f32], labels: &[u32], sums: &mut [f32], counts: &mut [u32; 256]) {
    for (row, &label) in rows.chunks_exact(dim).zip(labels) {
        let label = usize::from(label as u8);
        counts[label] += 1;
        sums[label * dim..][..dim].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
}
