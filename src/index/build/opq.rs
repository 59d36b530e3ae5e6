//! Optimised product quantisation (Ge, He, Ke and Sun, 2013): a rotation after which a product
//! quantiser loses little. The sample size and the iteration counts are Faiss's.
//!
//! Each iteration refines the codebooks of the rotated sample, and then takes the rotation that
//! brings the sample nearest to its decoded form. The parts are independent, so each is done by one
//! thread of one rank, in a fixed order. That needs no exact sums, which cost more here than the
//! search does.

use super::codebook_search;
use super::context::BuildContext;
use super::input;
use super::polar::orthonormalise;
use super::record::RecordKey;
use super::stage::BuildStage;
use super::subspace_kmeans::{ENTRIES, SubspaceKMeans};
use crate::distance::{self, Linear};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::random::KeyedRng;
use crate::simd::{InstructionSet, LANES, Line};
use crate::table::Tensor;

const SAMPLE: usize = 256 * ENTRIES;
const ITERATIONS: usize = 50;
/// The rows that are rotated together.
const BLOCK: usize = 384;
/// The parts that share one reading of the sample, which is too large for the caches.
const PARTS_PER_PASS: usize = 8;
/// How strongly a rotation is drawn to the one before. That decides only the directions in which
/// the sample hardly varies, and keeps the rank full.
const INERTIA: f64 = 1e-5;

/// Centred, and scaled so that no magnitude is far from 1.
struct OpqSample {
    set: InstructionSet,
    dim: usize,
    len: usize,
    rows: Vec<f32>,
    /// The same again: for each [`LANES`] columns, a line for each row.
    panels: Vec<Line>,
}

/// Collective. The matrix, `[inner][dim]`, for a quantiser of `parts` parts.
pub(super) fn train(
    context: &BuildContext,
    rows: &Tensor,
    parts: usize,
    inner: usize,
    seed: u64,
    key: RecordKey,
) -> Result<Vec<f32>> {
    let comm = context.comm;
    let set = context.set;
    let dim = rows.shape()[1];
    let sub = inner / parts;
    let rng = BuildStage::Rotation.rng(seed);
    let zeros = |len| comm.agree(memory::zeroed::<f32>(len, "the rotation"));
    let mut matrix = zeros(inner * dim)?;
    let mut codebooks = zeros(inner * ENTRIES)?;
    let done = context.load_checkpoint(
        BuildStage::Rotation,
        key,
        ITERATIONS,
        &mut [&mut matrix, &mut codebooks],
    )?;
    if done == ITERATIONS {
        return Ok(matrix);
    }
    if done == 0 {
        for (at, value) in matrix.iter_mut().enumerate() {
            *value = rng.branch(0).at(at as u64) as i32 as f32;
        }
        comm.agree(orthonormalise(set, &mut matrix, [inner, dim]))?;
    }
    let sample = comm.agree(OpqSample::new(set, rows, rng.branch(1)))?;
    let own = context.part(parts);
    let first = own.start * sub;
    let width = own.len() * sub;
    let mut rotated = zeros(sample.len * width)?;
    let mut cross = zeros(inner * dim)?;
    let mut labels = comm.agree(memory::zeroed(own.len() * sample.len, "the rotation"))?;
    for iteration in done..ITERATIONS {
        cross.fill(0.0);
        codebooks[..first * ENTRIES].fill(0.0);
        codebooks[(first + width) * ENTRIES..].fill(0.0);
        let mut local = || {
            let factor = |output: usize, input: usize| matrix[(first + output) * dim + input];
            sample.rotate(&Linear::new(set, [width, dim], factor)?, sub, &mut rotated)?;
            let codebooks = &mut codebooks[first * ENTRIES..][..width * ENTRIES];
            let outputs = codebooks.chunks_mut(ENTRIES * sub).zip(labels.chunks_mut(sample.len));
            let start = || SubspaceKMeans::new(sample.len, sub);
            parallel::fold(
                own.clone().zip(outputs),
                start,
                |part, (number, (codebook, labels))| {
                    for (to, block) in
                        part.values.chunks_mut(BLOCK * sub).zip(rotated.chunks(BLOCK * width))
                    {
                        to.copy_from_slice(&block[(number - own.start) * to.len()..][..to.len()]);
                    }
                    let rng = rng.branch(2 + iteration).branch(number);
                    part.refine(set, codebook, iteration == 0, rng)?;
                    labels.iter_mut().zip(&part.labels).for_each(|(to, &label)| *to = label as u8);
                    Ok(())
                },
            )?;
            sample.correlate(&labels, codebooks, &mut cross[first * dim..])
        };
        comm.agree(if own.is_empty() { Ok(()) } else { local() })?;
        comm.merge(&mut cross)?;
        comm.merge(&mut codebooks)?;
        let weight = (1.0 / distance::length(&cross) / INERTIA) as f32;
        // Rows that are all alike have nothing to teach.
        if weight.is_finite() {
            matrix.iter_mut().zip(&cross).for_each(|(value, cross)| *value += weight * cross);
            comm.agree(orthonormalise(set, &mut matrix, [inner, dim]))?;
        }
        context.save_checkpoint(
            BuildStage::Rotation,
            key,
            iteration + 1,
            ITERATIONS,
            &[&matrix, &codebooks],
        )?;
    }
    Ok(matrix)
}

impl OpqSample {
    fn new(set: InstructionSet, table: &Tensor, rng: KeyedRng) -> Result<Self> {
        let dim = table.shape()[1];
        let picks = input::sample(rng, table.len(), SAMPLE)?;
        let len = picks.len();
        let mut rows = memory::zeroed(len * dim, "the rotation's sample")?;
        input::gather(table, |i| picks[i], None, &mut rows)?;
        let mut means = vec![0.0; dim];
        for row in rows.chunks(dim) {
            interrupt::check()?;
            means.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        let mut largest = 0;
        for row in rows.chunks_mut(dim) {
            interrupt::check()?;
            let centre = |(value, sum): (&mut f32, &f64)| *value -= (sum / len as f64) as f32;
            row.iter_mut().zip(&means).for_each(centre);
            largest = largest.max(distance::bit_range(set, row, 1.0).largest);
        }
        let exponent = (largest >> 23) as i32 - 127;
        let scale = distance::power_of_two(-exponent) as f32;
        parallel::for_each(rows.chunks_mut(BLOCK * dim), |block| {
            block.iter_mut().for_each(|value| *value *= scale);
            Ok(())
        })?;
        let mut panels =
            memory::zeroed::<Line>(dim.div_ceil(LANES) * len, "the rotation's sample")?;
        let tasks = panels.chunks_mut(len).zip(parallel::ranges(dim, LANES));
        parallel::for_each(tasks, |(panel, columns)| {
            let lines = bytemuck::cast_slice_mut::<_, f32>(panel).chunks_mut(LANES);
            for (line, row) in lines.zip(rows.chunks(dim)) {
                line[..columns.len()].copy_from_slice(&row[columns.clone()]);
            }
            Ok(())
        })?;
        Ok(Self { set, dim, len, rows, panels })
    }

    /// Fills each [`BLOCK`] rows of `out` with one part of the rotated rows after another.
    fn rotate(&self, rotation: &Linear, sub: usize, out: &mut [f32]) -> Result<()> {
        let width = rotation.outputs();
        let tasks = self.rows.chunks(BLOCK * self.dim).zip(out.chunks_mut(BLOCK * width));
        let start = || memory::zeroed(BLOCK * width, "a block of rows");
        parallel::fold(tasks, start, |rotated, (rows, out)| {
            rotation.apply_here(rows, &mut rotated[..out.len()]);
            for (part, out) in out.chunks_mut(rows.len() / self.dim * sub).enumerate() {
                codebook_search::copy_parts(&rotated[part * sub..], width, sub, out);
            }
            Ok(())
        })
        .map(drop)
    }

    /// Fills `cross`, `[parts][sub][dim]`, with the sum of each row's entry of a codebook times the
    /// row. Adding up the rows of each entry first makes that `sub` times cheaper than a product.
    fn correlate(&self, labels: &[u8], codebooks: &[f32], cross: &mut [f32]) -> Result<()> {
        let Self { set, dim, len, .. } = *self;
        let parts = labels.len() / len;
        let width = codebooks.len() / ENTRIES;
        let sub = width / parts;
        let mut products =
            memory::zeroed::<[f32; LANES]>(dim.div_ceil(LANES) * width, "the rotation")?;
        let tasks =
            self.panels.chunks(len).zip(products.chunks_mut(width)).flat_map(|(panel, out)| {
                let inputs = labels
                    .chunks(PARTS_PER_PASS * len)
                    .zip(codebooks.chunks(PARTS_PER_PASS * sub * ENTRIES));
                inputs.zip(out.chunks_mut(PARTS_PER_PASS * sub)).map(move |task| (panel, task))
            });
        let start = || memory::zeroed::<Line>(PARTS_PER_PASS * ENTRIES, "the rotation");
        parallel::fold(
            memory::collect(tasks, "the rotation")?.into_iter(),
            start,
            |sums, (panel, ((labels, codebooks), out))| {
                sums.fill(bytemuck::Zeroable::zeroed());
                for rows in parallel::ranges(len, 4 * BLOCK) {
                    for (labels, sums) in labels.chunks(len).zip(sums.as_chunks_mut().0) {
                        distance::add_by_label(
                            set,
                            &panel[rows.clone()],
                            &labels[rows.clone()],
                            sums,
                        );
                    }
                }
                let sums = bytemuck::cast_slice::<Line, [f32; LANES]>(sums);
                for (number, (entry, sum)) in codebooks.chunks(sub).zip(sums).enumerate() {
                    for (factor, line) in entry.iter().zip(&mut out[number / ENTRIES * sub..]) {
                        line.iter_mut().zip(sum).for_each(|(to, x)| *to += factor * x);
                    }
                }
                Ok(())
            },
        )?;
        for (lines, columns) in products.chunks(width).zip(parallel::ranges(dim, LANES)) {
            for (line, row) in lines.iter().zip(cross.chunks_mut(dim)) {
                row[columns.clone()].copy_from_slice(&line[..columns.len()]);
            }
        }
        Ok(())
    }
}
