//! Gives each row its list and its code.
//!
//! A row is transformed, and goes to the list of its nearest centroid. What is left after
//! subtracting that centroid, the residual, is then quantised. `Flat` codes are the transformed
//! rows themselves.

use half::f16;

use super::codebook_search::{CodebookScratch, CodebookSearch};
use super::input::FloatRows;
use super::transform::RowTransform;
use crate::cluster;
use crate::error::{Result, error};
use crate::host::{memory, parallel};
use crate::index::model::{FineQuantizer, Ivf, Model, ProductQuantizer};
use crate::simd::{self, InstructionSet, Storage};
use crate::table::Tensor;

/// With more lists than this, k-means is hierarchical, and a graph, if there is one, assigns. Up to
/// here comparing a row with every centroid is about as fast as the graph, and is exact.
pub(super) const MANY_LISTS: usize = 1 << 14;
/// The least width of a search that assigns. Faiss uses 16, which misses more nearest lists.
const ASSIGNING_WIDTH: usize = 32;
/// The values that are encoded together, which stay in the second-level cache.
const TASK_VALUES: usize = 1 << 15;

/// The list of each of `rows`, which are transformed already.
pub(super) fn assign(
    set: InstructionSet,
    ivf: &Ivf,
    gpus: &[i32],
    rows: &FloatRows,
) -> Result<Vec<u32>> {
    let Some(graph) = ivf.graph.as_ref().filter(|_| ivf.lists() > MANY_LISTS) else {
        return cluster::label(rows.tensor(), &ivf.centroids, ivf.coarse_metric, gpus);
    };
    let mut labels = memory::zeroed(rows.values().len() / ivf.inner_dim, "labels")?;
    graph.assign(ivf.points(set), rows.values(), ASSIGNING_WIDTH, &mut labels)?;
    Ok(labels)
}

pub(super) fn subtract(row: &[f32], centroid: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(row.iter().zip(centroid)).for_each(|(out, (x, c))| *out = x - c);
}

/// A block of rows, ready to be written.
pub(super) struct EncodedBlock {
    pub(super) lists: Vec<u32>,
    rows: FloatRows,
    /// Unless the rows are their own codes.
    codes: Option<Vec<u8>>,
}

impl EncodedBlock {
    pub(super) fn codes(&self) -> &[u8] {
        self.codes.as_deref().unwrap_or_else(|| bytemuck::cast_slice(self.rows.values()))
    }

    /// Fills `out` with what the code of `row` stands for.
    pub(super) fn decode_pq(&self, ivf: &Ivf, pq: &ProductQuantizer, row: usize, out: &mut [f32]) {
        let code = &self.codes()[row * ivf.code_size()..];
        let sub = ivf.inner_dim / pq.parts;
        for (part, out) in out.chunks_mut(sub).enumerate() {
            let entry = (part << pq.bits) + get_bits(part, pq.bits, code);
            out.copy_from_slice(&pq.codebooks[entry * sub..][..sub]);
        }
        if ivf.residual {
            let centroid = ivf.centroid(self.lists[row] as usize);
            out.iter_mut().zip(centroid).for_each(|(value, centre)| *value += centre);
        }
    }
}

/// Gives the number by which the user knows each row of a block, for an error.
pub(super) type RowNumbers<'a> = &'a (dyn Fn(usize) -> usize + Sync);

pub(super) struct BlockEncoder<'a> {
    set: InstructionSet,
    model: &'a Model,
    gpus: Vec<i32>,
    transform: Option<RowTransform>,
    /// One for each part of a product quantiser.
    searches: Vec<CodebookSearch<'a>>,
}

impl<'a> BlockEncoder<'a> {
    pub(super) fn new(set: InstructionSet, model: &'a Model, gpus: Vec<i32>) -> Result<Self> {
        let transform = RowTransform::of_model(set, model)?;
        let mut encoder = Self { set, model, gpus, transform, searches: Vec::new() };
        let Some(ivf) = &model.ivf else { return Ok(encoder) };
        if let FineQuantizer::Pq(pq) = &ivf.fine_quantizer {
            let sub = ivf.inner_dim / pq.parts;
            let searches =
                pq.codebooks.chunks(sub << pq.bits).map(|one| CodebookSearch::new(set, one, sub));
            encoder.searches = searches.collect::<Result<_>>()?;
        }
        Ok(encoder)
    }

    /// `rows` have been checked.
    pub(super) fn encode(&self, rows: Tensor, numbers: RowNumbers) -> Result<EncodedBlock> {
        let len = rows.len();
        let rows = FloatRows::of(rows, self.transform.as_ref())?;
        let Some(ivf) = &self.model.ivf else {
            let halves = || self.to_halves(rows.values(), self.model.dim, &|_| None, numbers);
            let codes = self.model.is_flat_fp16.then(halves).transpose()?;
            return Ok(EncodedBlock { lists: memory::zeroed(len, "labels")?, rows, codes });
        };
        let lists = assign(self.set, ivf, &self.gpus, &rows)?;
        let codes = match ivf.fine_quantizer {
            FineQuantizer::Flat => None,
            FineQuantizer::Fp16 => {
                let centroid = |row: usize| ivf.residual.then(|| ivf.centroid(lists[row] as usize));
                Some(self.to_halves(rows.values(), ivf.inner_dim, &centroid, numbers)?)
            }
            _ => Some(self.quantise(ivf, rows.values(), &lists)?),
        };
        Ok(EncodedBlock { codes, lists, rows })
    }

    /// SQfp16 codes of the rows, each less its `centroid` if it has one.
    fn to_halves(
        &self,
        rows: &[f32],
        dim: usize,
        centroid: &(dyn Fn(usize) -> Option<&'a [f32]> + Sync),
        numbers: RowNumbers,
    ) -> Result<Vec<u8>> {
        let size = dim * size_of::<f16>();
        let count = rows.len() / dim;
        let step = TASK_VALUES.div_ceil(dim);
        let mut codes = memory::zeroed(count * size, "a block's codes")?;
        let tasks = parallel::ranges(count, step).zip(codes.chunks_mut(step * size));
        let start = || memory::zeroed::<f32>(dim, "a row");
        parallel::fold(tasks, start, |residual, (range, codes)| {
            for (row, code) in range.zip(codes.chunks_mut(size)) {
                let mut values = &rows[row * dim..][..dim];
                if let Some(centroid) = centroid(row) {
                    subtract(values, centroid, residual);
                    values = residual;
                }
                // Faiss would store an infinity, and never find the row.
                if !simd::encode(self.set, Storage::F16, values, code) {
                    let largest = values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
                    return Err(error!(
                        InvalidArgument,
                        "the code of rows[{}] needs a magnitude of {largest:e}, but SQfp16 holds \
                         none over {}; scale the rows down, or use Flat or SQ8",
                        numbers(row),
                        f16::MAX
                    ));
                }
            }
            Ok(())
        })?;
        Ok(codes)
    }

    /// SQ8 or PQ codes.
    fn quantise(&self, ivf: &Ivf, rows: &[f32], lists: &[u32]) -> Result<Vec<u8>> {
        let dim = ivf.inner_dim;
        let size = ivf.code_size();
        let step = (TASK_VALUES / dim).next_multiple_of(48).max(48);
        let sub = dim / self.searches.len().max(1);
        let mut codes = memory::zeroed(lists.len() * size, "a block's codes")?;
        let start = || {
            let residuals = memory::zeroed(step * dim, "a block of rows")?;
            Ok((residuals, memory::zeroed(step, "labels")?, CodebookScratch::new(sub)?))
        };
        let tasks =
            rows.chunks(step * dim).zip(lists.chunks(step)).zip(codes.chunks_mut(step * size));
        parallel::fold(
            tasks,
            start,
            |(residuals, labels, scratch), ((mut rows, lists), codes)| {
                if ivf.residual {
                    for ((row, &list), out) in
                        rows.chunks(dim).zip(lists).zip(residuals.chunks_mut(dim))
                    {
                        subtract(row, ivf.centroid(list as usize), out);
                    }
                    rows = &residuals[..rows.len()];
                }
                match &ivf.fine_quantizer {
                    FineQuantizer::Flat | FineQuantizer::Fp16 => unreachable!("encode has those"),
                    FineQuantizer::Sq8 { low, span } => {
                        let each = rows.chunks(dim).zip(codes.chunks_mut(dim));
                        each.for_each(|(row, code)| to_bytes(row, low, span, code));
                    }
                    FineQuantizer::Pq(pq) => {
                        let labels = &mut labels[..lists.len()];
                        for (part, search) in self.searches.iter().enumerate() {
                            search.find(&rows[part * sub..], dim, &mut [], scratch, labels);
                            let each = labels.iter().zip(codes.chunks_mut(size));
                            each.for_each(|(&label, code)| put_bits(label, part, pq.bits, code));
                        }
                    }
                }
                Ok(())
            },
        )?;
        Ok(codes)
    }
}

fn to_bytes(row: &[f32], low: &[f32], span: &[f32], code: &mut [u8]) {
    for ((byte, value), (low, &span)) in code.iter_mut().zip(row).zip(low.iter().zip(span)) {
        // The conversion clamps.
        *byte = if span == 0.0 { 0 } else { (255.0 * ((value - low) / span)) as u8 };
    }
}

/// Sets part `part` of a code in which it is still zero.
fn put_bits(label: u32, part: usize, bits: usize, code: &mut [u8]) {
    let first = part * bits / 8;
    let last = ((part + 1) * bits - 1) / 8;
    let shifted = (label & ((1 << bits) - 1)) << (part * bits % 8);
    code[first..=last].iter_mut().zip(shifted.to_le_bytes()).for_each(|(to, byte)| *to |= byte);
}

/// What [`put_bits`] has set.
fn get_bits(part: usize, bits: usize, code: &[u8]) -> usize {
    let bytes = &code[part * bits / 8..((part + 1) * bits).div_ceil(8)];
    let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte));
    word >> (part * bits % 8) & ((1 << bits) - 1)
}
