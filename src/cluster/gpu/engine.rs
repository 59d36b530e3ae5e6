//! Labels rows and adds them up on GPUs. Each keeps the labels and the sums of its own share.

use super::layout::{self, DEPTH, Findings, LANES, Step, TILE};
use super::placement::{Piece, Placement, Share, TRACKS};
use super::survey;
use super::workspace::Workspace;
use crate::cluster::engine::Engine;
use crate::cluster::rows::Rows;
use crate::cluster::sums::Sums;
use crate::cuda::Context;
use crate::distance::{self, Metric};
use crate::error::Result;
use crate::host::memory;

/// Very wide rows get fewer blocks, so that a track's panels stay within this.
const PANELS_BYTES: usize = 128 << 20;
/// Limbs that come back from a second GPU at a time.
const BATCH: usize = 1 << 20;

pub(in crate::cluster) struct GpuEngine<'a> {
    rows: &'a Rows,
    placement: &'a Placement,
    metric: Metric,
    labels: Vec<u32>,
    sums: Sums,
    /// One for each share, from the first pass on.
    workers: Vec<Worker>,
}

/// What one GPU holds. The numbers are addresses in `space`.
struct Worker {
    space: Workspace,
    centroids: layout::Centroids,
    /// The most that `nearest` may be launched with.
    blocks: usize,
    panels: [u64; TRACKS],
    labels: u64,
    distances: u64,
    /// Null if only labels are wanted.
    sums: u64,
    objective: u64,
    findings: u64,
}

impl<'a> GpuEngine<'a> {
    /// `summed` is the number of centroids, or 0 if only labels are wanted.
    pub(in crate::cluster) fn new(rows: &'a Rows, metric: Metric, summed: usize) -> Result<Self> {
        let (labels, sums) = (memory::zeroed(rows.len, "labels")?, Sums::new(rows, summed)?);
        Ok(Self { rows, placement: rows.placement()?, metric, labels, sums, workers: Vec::new() })
    }

    fn worker(&self, share: &Share, k: usize) -> Result<Worker> {
        let (dim, tiles) = (self.rows.dim, k.div_ceil(TILE));
        let panel = 4 * TILE * dim.next_multiple_of(DEPTH);
        let blocks = (2 * share.gpu.multiprocessors).min(share.len.div_ceil(TILE));
        let blocks = blocks.min(PANELS_BYTES.div_ceil(panel));
        let bytes = [
            4 * k * dim,
            4 * dim,
            tiles * panel,
            4 * tiles * TILE,
            TRACKS * blocks * panel,
            4 * share.len,
            4 * share.len,
            8 * self.sums.centroids.len(),
            8 * self.sums.objective.len(),
            size_of::<Findings>(),
        ];
        let (space, [values, centre, factors, biases, panels, rest @ ..]) =
            Workspace::new(share, bytes, "centroids, labels and sums")?;
        let [labels, distances, sums, objective, findings] = rest;
        // No row is in a sum yet.
        space.enter()?.fill(labels, 0xff, 4 * share.len, space.stream.get())?;
        let (e, tiny) = distance::tile_margins(dim);
        let centroids = layout::Centroids {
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
        let panels = std::array::from_fn(|track| panels + (track * blocks * panel) as u64);
        let sums = if self.sums.centroids.is_empty() { 0 } else { sums };
        Ok(Worker {
            space,
            centroids,
            blocks,
            panels,
            labels,
            distances,
            sums,
            objective,
            findings,
        })
    }

    /// Gets every GPU ready for a pass with these centroids.
    fn broadcast(&self, centroids: &[f32]) -> Result<()> {
        let mut centre = memory::zeroed(self.rows.dim, "a row")?;
        if self.metric == Metric::L2 {
            distance::median_of_a_few(centroids, &mut centre);
        }
        for Worker { space, centroids: packed, objective, .. } in &self.workers {
            let (context, stream) = (space.enter()?, space.stream.get());
            space.write(packed.values, centroids)?;
            space.write(packed.centre, &centre)?;
            context.zero(*objective, 8 * self.sums.objective.len(), stream)?;
            let blocks = layout::blocks(&context, (packed.k as usize).next_multiple_of(TILE));
            context.launch(Step::Pack.kernel(), blocks, packed, stream)?;
        }
        let wait = |space: &Workspace| space.enter()?.wait(space.stream.get());
        self.workers.iter().try_for_each(|worker| wait(&worker.space))
    }

    fn queue(&self, context: &Context, piece: &Piece) -> Result<()> {
        let (worker, grids, rows) = (&self.workers[piece.share], self.sums.layout, piece.rows);
        let (count, distances) = (rows.count as usize, piece.part(worker.distances));
        let nearest = layout::Nearest {
            rows,
            centroids: worker.centroids,
            panels: worker.panels[piece.track],
            labels: piece.part(worker.labels),
            distances,
            sums: worker.sums,
            columns: grids.columns.into(),
            weight: grids.weight.into(),
        };
        let blocks = worker.blocks.min(count.div_ceil(TILE));
        context.launch(Step::Nearest.kernel(), blocks, &nearest, piece.stream)?;
        let (grid, limbs) = (grids.objective.into(), worker.objective);
        let objective = layout::Objective { rows, distances, grid, limbs };
        let blocks = layout::blocks(context, count.div_ceil(LANES));
        context.launch(Step::Objective.kernel(), blocks, &objective, piece.stream)
    }

    /// Brings the results of a pass to the host.
    fn collect(&mut self, mut distances: Option<&mut [f32]>) -> Result<()> {
        for (share, worker) in self.placement.shares.iter().zip(&self.workers) {
            for (range, from) in share.parts(worker.labels) {
                worker.space.read(from, &mut self.labels[range])?;
            }
            if let Some(distances) = &mut distances {
                for (range, from) in share.parts(worker.distances) {
                    worker.space.read(from, &mut distances[range])?;
                }
            }
        }
        add_up(&self.workers, |worker| worker.sums, &mut self.sums.centroids)?;
        add_up(&self.workers, |worker| worker.objective, &mut self.sums.objective)
    }
}

/// Sets `totals` to the sum of the limbs that each worker has at `address`.
fn add_up(workers: &[Worker], address: fn(&Worker) -> u64, totals: &mut [i64]) -> Result<()> {
    let Some((first, others)) = workers.split_first() else { return Ok(()) };
    first.space.read(address(first), totals)?;
    for worker in others {
        let mut parts: Vec<i64> = memory::zeroed(BATCH.min(totals.len()), "the centroids' sums")?;
        for (from, totals) in (address(worker)..).step_by(8 * BATCH).zip(totals.chunks_mut(BATCH)) {
            worker.space.read(from, &mut parts[..totals.len()])?;
            for (total, part) in totals.iter_mut().zip(&parts) {
                *total = total.wrapping_add(*part);
            }
        }
    }
    Ok(())
}

impl Engine for GpuEngine<'_> {
    fn assign(&mut self, centroids: &[f32], distances: Option<&mut [f32]>) -> Result<&Sums> {
        let (rows, first_pass) = (self.rows, self.workers.is_empty());
        let k = centroids.len() / rows.dim;
        if first_pass {
            let each = self.placement.shares.iter().map(|share| self.worker(share, k));
            self.workers = each.collect::<Result<_>>()?;
        }
        self.broadcast(centroids)?;
        // A piece gives every block the same number of tiles.
        let wave = TILE * self.workers.iter().map(|worker| worker.blocks).max().unwrap_or(1);
        let most = super::piece_rows(rows, k).next_multiple_of(wave);
        self.placement.sweep(rows, most, |context, piece| {
            if first_pass {
                survey::queue(context, piece, self.workers[piece.share].findings)?;
            }
            self.queue(context, piece)
        })?;
        if first_pass {
            let findings = self.workers.iter().map(|worker| (&worker.space, worker.findings));
            rows.ensure_covered(
                survey::conclude(rows, findings)?,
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
