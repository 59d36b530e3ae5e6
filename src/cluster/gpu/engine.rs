//! Labels rows and adds them up on GPUs. Each keeps the labels and the sums of its own share.
//!
//! A pass sends every GPU the centroids, launches the `nearest` and `objective` kernels on each
//! chunk of rows, and brings the labels and sums back to the host.

use super::arguments::{self, CheckResult, ClusterKernel, DEPTH, LANES, TILE};
use super::check;
use super::distribution::{GpuShare, RowChunk, RowDistribution, STREAMS, chunk_rows};
use super::workspace::Workspace;
use crate::cluster::engine::Engine;
use crate::cluster::rows::RankRows;
use crate::cluster::sums::CentroidSums;
use crate::cuda::Context;
use crate::distance::{self, Metric};
use crate::error::Result;
use crate::host::memory;

/// Very wide rows get fewer blocks, so that a stream's panels stay within this.
const PANELS_BYTES: usize = 128 << 20;
/// Limbs that come back from a second GPU at a time.
const DOWNLOAD_LIMBS: usize = 1 << 20;

pub(in crate::cluster) struct GpuEngine<'a> {
    rows: &'a RankRows,
    distribution: &'a RowDistribution,
    metric: Metric,
    labels: Vec<u32>,
    sums: CentroidSums,
    /// One for each share, from the first pass on.
    per_gpu: Vec<GpuArrays>,
}

/// What one GPU holds. The numbers are addresses in `workspace`.
struct GpuArrays {
    workspace: Workspace,
    centroids: arguments::CentroidsArgs,
    /// The most that `nearest` may be launched with.
    blocks: usize,
    panels: [u64; STREAMS],
    labels: u64,
    distances: u64,
    /// Null if only labels are wanted.
    sums: u64,
    objective: u64,
    check_result: u64,
}

impl<'a> GpuEngine<'a> {
    /// `summed` is the number of centroids, or 0 if only labels are wanted.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        distribution: &'a RowDistribution,
        metric: Metric,
        summed: usize,
    ) -> Result<Self> {
        let labels = memory::zeroed(rows.len, "labels")?;
        let sums = CentroidSums::new(rows, summed)?;
        Ok(Self { rows, distribution, metric, labels, sums, per_gpu: Vec::new() })
    }

    fn allocate(&self, share: &GpuShare, k: usize) -> Result<GpuArrays> {
        let dim = self.rows.dim;
        let tiles = k.div_ceil(TILE);
        let panel = 4 * TILE * dim.next_multiple_of(DEPTH);
        let blocks = (2 * share.gpu.multiprocessors).min(share.len.div_ceil(TILE));
        let blocks = blocks.min(PANELS_BYTES.div_ceil(panel));
        let bytes = [
            4 * k * dim,
            4 * dim,
            tiles * panel,
            4 * tiles * TILE,
            STREAMS * blocks * panel,
            4 * share.len,
            4 * share.len,
            8 * self.sums.centroids.len(),
            8 * self.sums.objective.len(),
            size_of::<CheckResult>(),
        ];
        let (workspace, [values, centre, factors, biases, panels, rest @ ..]) =
            Workspace::new(share, bytes, "centroids, labels and sums")?;
        let [labels, distances, sums, objective, check_result] = rest;
        // No row is in a sum yet.
        workspace.enter()?.fill(labels, 0xff, 4 * share.len, workspace.stream.get())?;
        let (e, tiny) = distance::tile_margins(dim);
        let centroids = arguments::CentroidsArgs {
            values,
            centre,
            factors,
            biases,
            k: k as u64,
            dim: dim as u64,
            inner_product: (self.metric == Metric::InnerProduct).into(),
            e,
            tiny,
        };
        let panels =
            std::array::from_fn(|stream_index| panels + (stream_index * blocks * panel) as u64);
        let sums = if self.sums.centroids.is_empty() { 0 } else { sums };
        Ok(GpuArrays {
            workspace,
            centroids,
            blocks,
            panels,
            labels,
            distances,
            sums,
            objective,
            check_result,
        })
    }

    /// Gets every GPU ready for a pass with these centroids.
    fn broadcast(&self, centroids: &[f32]) -> Result<()> {
        let mut centre = memory::zeroed(self.rows.dim, "a row")?;
        if self.metric == Metric::L2 {
            distance::median_of_a_few(centroids, &mut centre);
        }
        for GpuArrays { workspace, centroids: packed, objective, .. } in &self.per_gpu {
            let context = workspace.enter()?;
            let stream = workspace.stream.get();
            workspace.write(packed.values, centroids)?;
            workspace.write(packed.centre, &centre)?;
            context.zero(*objective, 8 * self.sums.objective.len(), stream)?;
            let blocks = arguments::blocks(&context, (packed.k as usize).next_multiple_of(TILE));
            context.launch(ClusterKernel::Pack.kernel(), blocks, packed, stream)?;
        }
        let wait = |workspace: &Workspace| workspace.enter()?.wait(workspace.stream.get());
        self.per_gpu.iter().try_for_each(|arrays| wait(&arrays.workspace))
    }

    fn queue(&self, context: &Context, chunk: &RowChunk) -> Result<()> {
        let arrays = &self.per_gpu[chunk.share];
        let formats = self.sums.format;
        let rows = chunk.rows;
        let count = rows.count as usize;
        let distances = chunk.part(arrays.distances);
        let nearest = arguments::NearestArgs {
            rows,
            centroids: arrays.centroids,
            panels: arrays.panels[chunk.stream_index],
            labels: chunk.part(arrays.labels),
            distances,
            sums: arrays.sums,
            columns: formats.columns.into(),
            weight: formats.weight.into(),
        };
        let blocks = arrays.blocks.min(count.div_ceil(TILE));
        context.launch(ClusterKernel::Nearest.kernel(), blocks, &nearest, chunk.stream)?;
        let grid = formats.objective.into();
        let limbs = arrays.objective;
        let objective = arguments::ObjectiveArgs { rows, distances, grid, limbs };
        let blocks = arguments::blocks(context, count.div_ceil(LANES));
        context.launch(ClusterKernel::Objective.kernel(), blocks, &objective, chunk.stream)
    }

    /// Brings the results of a pass to the host.
    fn collect(&mut self, mut distances: Option<&mut [f32]>) -> Result<()> {
        for (share, arrays) in self.distribution.shares.iter().zip(&self.per_gpu) {
            for (range, from) in share.parts(arrays.labels) {
                arrays.workspace.read(from, &mut self.labels[range])?;
            }
            if let Some(distances) = &mut distances {
                for (range, from) in share.parts(arrays.distances) {
                    arrays.workspace.read(from, &mut distances[range])?;
                }
            }
        }
        add_up(&self.per_gpu, |arrays| arrays.sums, &mut self.sums.centroids)?;
        add_up(&self.per_gpu, |arrays| arrays.objective, &mut self.sums.objective)
    }
}

/// Sets `totals` to the sum of the limbs that each GPU has at `address`.
fn add_up(per_gpu: &[GpuArrays], address: fn(&GpuArrays) -> u64, totals: &mut [i64]) -> Result<()> {
    let Some((first, others)) = per_gpu.split_first() else { return Ok(()) };
    first.workspace.read(address(first), totals)?;
    for arrays in others {
        let mut parts: Vec<i64> =
            memory::zeroed(DOWNLOAD_LIMBS.min(totals.len()), "the centroids' sums")?;
        for (from, totals) in
            (address(arrays)..).step_by(8 * DOWNLOAD_LIMBS).zip(totals.chunks_mut(DOWNLOAD_LIMBS))
        {
            arrays.workspace.read(from, &mut parts[..totals.len()])?;
            for (total, part) in totals.iter_mut().zip(&parts) {
                *total = total.wrapping_add(*part);
            }
        }
    }
    Ok(())
}

impl Engine for GpuEngine<'_> {
    fn assign(
        &mut self,
        centroids: &[f32],
        distances: Option<&mut [f32]>,
    ) -> Result<&CentroidSums> {
        let rows = self.rows;
        let first_pass = self.per_gpu.is_empty();
        let k = centroids.len() / rows.dim;
        if first_pass {
            let each = self.distribution.shares.iter().map(|share| self.allocate(share, k));
            self.per_gpu = each.collect::<Result<_>>()?;
        }
        self.broadcast(centroids)?;
        // A chunk gives every block the same number of tiles.
        let wave = TILE * self.per_gpu.iter().map(|arrays| arrays.blocks).max().unwrap_or(1);
        let most = chunk_rows(rows, k).next_multiple_of(wave);
        self.distribution.for_each_chunk(rows, most, &mut |context, chunk| {
            if first_pass {
                check::queue(context, chunk, self.per_gpu[chunk.share].check_result)?;
            }
            self.queue(context, chunk)
        })?;
        if first_pass {
            let check_result =
                self.per_gpu.iter().map(|arrays| (&arrays.workspace, arrays.check_result));
            rows.ensure_covered(
                check::conclude(rows, check_result)?,
                !self.sums.centroids.is_empty(),
            )?;
        }
        self.collect(distances)?;
        Ok(&self.sums)
    }

    fn labels(&self) -> &[u32] {
        &self.labels
    }
}
