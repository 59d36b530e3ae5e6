//! Finds the nearest entry of one PQ codebook for a sub-vector, or part, of each row.
//!
//! Parts of a few columns have a kernel that reads them in place. Wider ones are copied together
//! for the general search.

use crate::distance::{CostMetric, LowDimSearch, TileScratch, TileSearch};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::{InstructionSet, Line};

/// Rows that are labelled at a time.
const BATCH: usize = 384;

/// Either kind gives the canonical labels.
pub(super) enum CodebookSearch<'a> {
    LowDim(Box<LowDimSearch>),
    Tiled(TileSearch<'a>),
}

/// One thread's working memory.
pub(super) struct CodebookScratch {
    distances: [f32; BATCH],
    parts: Vec<f32>,
    scratch: TileScratch,
}

impl CodebookScratch {
    /// For parts of `dim` columns.
    pub(super) fn new(dim: usize) -> Result<Self> {
        let parts = memory::zeroed(BATCH * dim, "a block of rows")?;
        Ok(Self { distances: [0.0; BATCH], parts, scratch: TileScratch::new(BATCH, dim)? })
    }
}

impl<'a> CodebookSearch<'a> {
    pub(super) fn new(set: InstructionSet, codebook: &'a [f32], dim: usize) -> Result<Self> {
        match LowDimSearch::suits(codebook.len() / dim, dim) {
            true => LowDimSearch::new(set, codebook, dim).map(|search| Self::LowDim(search.into())),
            false => TileSearch::new(set, CostMetric::L2, codebook, dim).map(Self::Tiled),
        }
    }

    /// Part `i` starts at `rows[i * stride]`. `bounds` are as for [`LowDimSearch::find`].
    pub(super) fn find(
        &self,
        rows: &[f32],
        stride: usize,
        bounds: &mut [Line],
        scratch: &mut CodebookScratch,
        labels: &mut [u32],
    ) {
        let mut bounds = bounds.chunks_mut(BATCH);
        for range in parallel::ranges(labels.len(), BATCH) {
            let rows = &rows[range.start * stride..];
            let len = range.len();
            let labels = &mut labels[range];
            let distances = &mut scratch.distances[..len];
            match self {
                Self::LowDim(search) => {
                    search.find(rows, stride, bounds.next().unwrap_or_default(), labels, distances);
                }
                Self::Tiled(search) => {
                    let parts = &mut scratch.parts[..len * search.dim()];
                    copy_parts(rows, stride, search.dim(), parts);
                    search.find(parts, &mut scratch.scratch, labels, distances);
                }
            }
        }
    }
}

/// Fills `out` with parts of `dim` columns, of which part `i` starts at `rows[i * stride]`.
pub(super) fn copy_parts(rows: &[f32], stride: usize, dim: usize, out: &mut [f32]) {
    #[inline(always)]
    fn copy(rows: &[f32], stride: usize, dim: usize, out: &mut [f32]) {
        for (part, row) in out.chunks_exact_mut(dim).zip(rows.chunks(stride)) {
            part.copy_from_slice(&row[..dim]);
        }
    }
    // A known width needs no call for each part.
    match dim {
        2 => copy(rows, stride, 2, out),
        4 => copy(rows, stride, 4, out),
        8 => copy(rows, stride, 8, out),
        _ => copy(rows, stride, dim, out),
    }
}
