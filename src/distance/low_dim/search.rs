//! Labels rows a batch at a time: by their bounds while those rule out enough, and else by tiles.
//! The loop is compiled for each padded width, so that a row stays in registers.

use super::centroids::LowDimSearch;
use super::exact::{BATCH_ROWS, BatchOutputs};
use super::{bounds, tiles};
use crate::simd::{Line, Simd, kernel};

impl LowDimSearch {
    /// Gives each row its label and its canonical distance. Row `i` starts at `rows[i * stride]`.
    ///
    /// `bounds` is empty, or has a line for each row, which is renewed. After the first such pass,
    /// it and `labels` are as the last pass left them.
    pub(crate) fn find(
        &self,
        rows: &[f32],
        stride: usize,
        bounds: &mut [Line],
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        let find = match self.width {
            2 => find::<2, 1>,
            4 => find::<4, 2>,
            6 => find::<6, 3>,
            8 => find::<8, 4>,
            12 => find::<12, 6>,
            _ => find::<16, 8>,
        };
        find(self.set, self, rows, stride, BatchOutputs { bounds, labels, distances });
    }
}

kernel! {
    /// Each width is a function of its own: one function with all six is very slow to compile.
    #[inline(never)]
    fn find<const WIDTH: usize, const PAIRS: usize>(
        simd,
        search: &LowDimSearch,
        rows: &[f32],
        stride: usize,
        outputs: BatchOutputs,
    ) {
        batches::<_, WIDTH, PAIRS>(simd, search, rows, stride, outputs);
    }
}

#[inline(always)]
fn batches<S: Simd, const WIDTH: usize, const PAIRS: usize>(
    simd: S,
    search: &LowDimSearch,
    rows: &[f32],
    stride: usize,
    BatchOutputs { bounds, labels, distances }: BatchOutputs,
) {
    let mut batch = [[0.0; WIDTH]; BATCH_ROWS];
    let mut pairs = [0; bounds::MAX_PAIRS];
    let mut bounds = bounds.chunks_mut(BATCH_ROWS);
    let mut use_bounds = search.rules.has_bounds();
    let outputs = labels.chunks_mut(BATCH_ROWS).zip(distances.chunks_mut(BATCH_ROWS));
    for (number, (labels, distances)) in outputs.enumerate() {
        // A short batch ends in stale rows, whose results nobody reads.
        for (i, row) in batch.iter_mut().enumerate().take(labels.len()) {
            let values = &rows[(number * BATCH_ROWS + i) * stride..];
            match search.dim == WIDTH {
                true => row.copy_from_slice(&values[..WIDTH]),
                false => row[..search.dim].copy_from_slice(&values[..search.dim]),
            }
        }
        let mut outputs =
            BatchOutputs { bounds: bounds.next().unwrap_or_default(), labels, distances };
        // Bounds that fail one batch would fail the next.
        use_bounds = use_bounds && bounds::find(simd, search, &batch, &mut pairs, &mut outputs);
        if !use_bounds {
            tiles::find::<S, WIDTH, PAIRS>(simd, search, &batch, outputs);
        }
    }
}
