//! The nearest matrix with orthonormal rows, or columns if it is tall: `U Vᵀ` of its SVD.
//!
//! Newton-Schulz steps, `X <- s (3 I - s² X Xᵀ) X / 2`, keep the singular vectors and draw the
//! singular values to 1. They need only matrix products, which are fast, parallel, and have the
//! same bits everywhere. No library's SVD promises that.

use crate::distance::{self, Linear};
use crate::error::{Result, ensure};
use crate::host::memory;
use crate::simd::InstructionSet;

/// The first steps have `s` over 1, and make a small singular value 2.4 times as large, not 1.5.
/// The largest then swing between 0.35 and 1, so the last steps must be plain.
const SCALED_STEPS: usize = 10;
const SCALE: f32 = 1.6;
const MOST_STEPS: usize = 100;
/// One step from within this of 1 leaves only rounding errors.
const TOLERANCE: f32 = 1e-4;

/// `matrix` is `[rows][columns]`, and has full rank.
pub(super) fn orthonormalise(
    set: InstructionSet,
    matrix: &mut [f32],
    [rows, columns]: [usize; 2],
) -> Result<()> {
    if rows > columns {
        let mut wide = memory::zeroed(matrix.len(), "the rotation")?;
        transpose(matrix, columns, &mut wide);
        orthonormalise(set, &mut wide, [columns, rows])?;
        transpose(&wide, rows, matrix);
        return Ok(());
    }
    // This bounds every singular value by 1.
    let norm = distance::length(matrix);
    matrix.iter_mut().for_each(|value| *value = (f64::from(*value) / norm) as f32);
    let mut gram = memory::zeroed(rows * rows, "the rotation")?;
    for step in 0.. {
        ensure!(step < MOST_STEPS, Internal, "the rotation does not converge; try another seed");
        let at = |row: usize, column: usize| matrix[row * columns + column];
        Linear::new(set, [rows, columns], at)?.apply(matrix, &mut gram)?;
        let s = if step < SCALED_STEPS { SCALE } else { 1.0 };
        let mut settled = step >= SCALED_STEPS;
        for (i, row) in gram.chunks_mut(rows).enumerate() {
            // The squares of a row of `X Xᵀ - I` add up to at least a `rows`-th of the worst.
            let mut error = 0.0;
            for (j, value) in row.iter_mut().enumerate() {
                let identity = f32::from(i == j);
                error += (*value - identity) * (*value - identity);
                *value = 0.5 * s * (3.0 * identity - s * s * *value);
            }
            settled &= error < TOLERANCE * TOLERANCE;
        }
        Linear::new(set, [columns, rows], |column, row| at(row, column))?.apply(&gram, matrix)?;
        if settled {
            break;
        }
    }
    Ok(())
}

fn transpose(matrix: &[f32], columns: usize, out: &mut [f32]) {
    let rows = matrix.len() / columns;
    for (at, &value) in matrix.iter().enumerate() {
        out[at % columns * rows + at / columns] = value;
    }
}
