//! Labels rows and adds them up on GPUs. Each keeps the labels and the sums of its own share.
//!
//! A pass copies the centroids from the lead to the other GPUs, and launches the `nearest` and
//! `objective` kernels on each chunk of rows. Its results stay on the GPUs until they are asked
//! for.

use super::arguments::{self, CheckResult, ClusterKernel, DEPTH, TILE};
use super::check;
use super::distribution::{GpuShare, RowChunk, RowDistribution, chunk_rows};
use super::group::GpuGroup;
use super::odds::GpuOdds;
use super::workspace::{STREAMS, Workspace};
use crate::cluster::engine::{Engine, Member};
use crate::cluster::odds::Odds;
use crate::cluster::rows::RankRows;
use crate::cluster::sums::CentroidSums;
use crate::cuda::Context;
use crate::distance::{self, CostMetric};
use crate::error::Result;
use crate::host::memory;
use crate::random::KeyedRng;

/// Very wide rows get fewer blocks, so that a stream's panels stay within this.
const PANELS_BYTES: usize = 128 << 20;

pub(in crate::cluster) struct GpuEngine<'a> {
    pub(super) rows: &'a RankRows,
    distribution: &'a RowDistribution,
    pub(super) group: GpuGroup<GpuArrays>,
    pub(super) k: usize,
    /// Of all centroids' sums: 0 if only labels are wanted.
    pub(super) limbs: usize,
    /// Whether a pass has checked that the rows still suit the sums' format.
    checked: bool,
    /// The host's copies. Each has room only once it has been asked for.
    labels: Vec<u32>,
    pub(super) sums: CentroidSums,
}

/// What one GPU holds. The numbers are addresses in its workspace.
pub(super) struct GpuArrays {
    pub(super) centroids: arguments::CentroidsArgs,
    /// The most that `nearest` may be launched with.
    blocks: usize,
    panels: [u64; STREAMS],
    labels: u64,
    distances: u64,
    /// The limbs of the centroids' sums, and right after them those of the objective.
    pub(super) sums: u64,
    objective: u64,
    check_result: u64,
    members: u64,
}

impl<'a> GpuEngine<'a> {
    /// Unless `summed`, it only labels.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        distribution: &'a RowDistribution,
        metric: CostMetric,
        k: usize,
        summed: bool,
    ) -> Result<Self> {
        let sums = CentroidSums::new(rows, 0)?;
        let limbs = if summed { k * sums.format.width() } else { 0 };
        let words = limbs + sums.objective.len();
        let allocate = |share| GpuArrays::new(share, metric, k, rows.dim, limbs, words);
        let group = GpuGroup::new(distribution.shares.iter().map(allocate), words)?;
        Ok(Self { rows, distribution, group, k, limbs, checked: false, labels: Vec::new(), sums })
    }

    /// The limbs of the centroids' sums and of the objective.
    pub(super) fn words(&self) -> usize {
        self.limbs + self.sums.objective.len()
    }

    /// Gives the lead the centroids for the next pass.
    pub(super) fn upload(&self, centroids: &[f32]) -> Result<()> {
        let (lead, arrays) = self.group.lead();
        lead.write(arrays.centroids.values, centroids)
    }

    /// Labels and sums the rows under the lead's centroids, and waits for that.
    pub(super) fn pass(&mut self) -> Result<()> {
        let Self { rows, group, k, .. } = &*self;
        group.broadcast(|arrays| arrays.centroids.values, 4 * k * rows.dim)?;
        for (workspace, arrays) in &group.members {
            self.prepare(workspace, arrays)?;
        }
        // A chunk gives every block the same number of tiles.
        let wave = TILE * group.members.iter().fold(1, |most, (_, arrays)| most.max(arrays.blocks));
        let most = chunk_rows(rows, *k).next_multiple_of(wave);
        self.distribution
            .for_each_chunk(rows, most, group, &mut |context, chunk| self.queue(context, chunk))?;
        group.wait()?;
        if !self.checked {
            let terms = check::conclude(rows, group, |arrays| arrays.check_result)?;
            rows.ensure_covered(terms, self.limbs > 0)?;
            self.checked = true;
        }
        Ok(())
    }

    /// Queues what comes before a GPU's first chunk.
    fn prepare(&self, workspace: &Workspace, arrays: &GpuArrays) -> Result<()> {
        let context = workspace.enter()?;
        let stream = workspace.stream();
        let centroids = &arrays.centroids;
        context.zero(arrays.objective, 8 * self.sums.objective.len(), stream)?;
        if centroids.inner_product == 0 {
            let blocks = arguments::blocks(&context, self.rows.dim);
            context.launch(ClusterKernel::Centre.kernel(), blocks, centroids, stream)?;
        }
        let blocks = arguments::blocks(&context, self.k.next_multiple_of(TILE));
        context.launch(ClusterKernel::Pack.kernel(), blocks, centroids, stream)
    }

    fn queue(&self, context: &Context, chunk: &RowChunk) -> Result<()> {
        let (workspace, arrays) = &self.group.members[chunk.share];
        if !self.checked {
            check::queue(context, chunk, arrays.check_result)?;
        }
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
            sums: if self.limbs > 0 { arrays.sums } else { 0 },
            columns: formats.columns.into(),
            weight: formats.weight.into(),
            stop: workspace.stop,
        };
        let blocks = arrays.blocks.min(count.div_ceil(TILE));
        context.launch(ClusterKernel::Nearest.kernel(), blocks, &nearest, chunk.stream)?;
        let grid = formats.objective.into();
        let limbs = arrays.objective;
        let objective = arguments::ObjectiveArgs { rows, distances, grid, limbs };
        let blocks = arguments::blocks_by_thread(context, count);
        context.launch(ClusterKernel::Objective.kernel(), blocks, &objective, chunk.stream)
    }

    /// Brings the total of all GPUs' sums to the host.
    fn download_sums(&mut self) -> Result<()> {
        if self.sums.centroids.len() != self.limbs {
            self.sums.centroids = memory::zeroed(self.limbs, "the centroids' sums")?;
        }
        let (lead, arrays) = self.group.lead();
        let context = lead.enter()?;
        let mut totals = arrays.sums;
        // The lead's own sums must last, for the next pass to go on from.
        let scratch;
        if self.group.members.len() > 1 {
            scratch = context.scratch(8 * self.words(), lead.stream())?;
            totals = scratch.address;
            self.group.add_up(|arrays| arrays.sums, self.words(), totals)?;
        }
        lead.read(totals, &mut self.sums.centroids)?;
        lead.read(totals + 8 * self.limbs as u64, &mut self.sums.objective)
    }
}

impl GpuArrays {
    /// The centroids' sums have `limbs` words, and with the objective's `words`.
    fn new(
        share: &GpuShare,
        metric: CostMetric,
        k: usize,
        dim: usize,
        limbs: usize,
        words: usize,
    ) -> Result<(Workspace, Self)> {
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
            8 * words,
            size_of::<CheckResult>(),
            k * size_of::<Member>(),
        ];
        let (workspace, [values, centre, factors, biases, panels, rest @ ..]) =
            Workspace::new(share.gpu, bytes, "centroids, labels and sums")?;
        let [labels, distances, sums, check_result, members] = rest;
        // No row is in a sum yet.
        workspace.fill(labels, 0xff, 4 * share.len)?;
        let (e, tiny) = distance::tile_margins(dim);
        let centroids = arguments::CentroidsArgs {
            values,
            centre,
            factors,
            biases,
            k: k as u64,
            dim: dim as u64,
            inner_product: (metric == CostMetric::InnerProduct).into(),
            e,
            tiny,
        };
        let panels =
            std::array::from_fn(|stream_index| panels + (stream_index * blocks * panel) as u64);
        let objective = sums + 8 * limbs as u64;
        let arrays = Self {
            centroids,
            blocks,
            panels,
            labels,
            distances,
            sums,
            objective,
            check_result,
            members,
        };
        Ok((workspace, arrays))
    }
}

impl Engine for GpuEngine<'_> {
    fn assign(
        &mut self,
        centroids: &[f32],
        distances: Option<&mut [f32]>,
    ) -> Result<&CentroidSums> {
        self.upload(centroids)?;
        self.pass()?;
        if let Some(out) = distances {
            self.distribution.download(&self.group, |arrays| arrays.distances, out)?;
        }
        self.download_sums()?;
        Ok(&self.sums)
    }

    fn labels(&mut self) -> Result<&[u32]> {
        self.labels = memory::zeroed(self.rows.len, "labels")?;
        self.distribution.download(&self.group, |arrays| arrays.labels, &mut self.labels)?;
        Ok(&self.labels)
    }

    fn odds(&self, spherical: bool, centroids: &[f32]) -> Result<Box<dyn Odds + '_>> {
        let odds = GpuOdds::new(self.rows, self.distribution, spherical, self.k)?;
        let labels = Vec::from_iter(self.group.members.iter().map(|(_, arrays)| arrays.labels));
        odds.lower_by_labels(centroids, Some(&labels))?;
        Ok(Box::new(odds))
    }

    fn draw_members(&self, rng: KeyedRng, clusters: &[usize]) -> Result<Vec<Member>> {
        for (workspace, arrays) in &self.group.members {
            workspace.fill(arrays.members, 0, self.k * size_of::<Member>())?;
        }
        let runs = self.distribution.runs(self.rows, &self.group);
        for settled in [false, true] {
            for run in &runs {
                let (workspace, arrays) = &self.group.members[run.share];
                let args = arguments::MembersArgs {
                    rows: run.rows,
                    labels: run.part(arrays.labels),
                    first: (self.rows.first + run.first) as u64,
                    rng: rng.key(),
                    members: arrays.members,
                    settled: settled.into(),
                };
                let context = workspace.enter()?;
                let blocks = arguments::blocks_by_thread(&context, run.rows.count as usize);
                context.launch(ClusterKernel::Members.kernel(), blocks, &args, run.stream)?;
            }
        }
        let mut members: Vec<Member> = memory::zeroed(clusters.len(), "the clusters")?;
        let mut found: Vec<Member> = memory::zeroed(self.k, "the clusters")?;
        for (workspace, arrays) in &self.group.members {
            workspace.read(arrays.members, &mut found)?;
            for (member, &label) in members.iter_mut().zip(clusters) {
                *member = found[label].max(*member);
            }
        }
        Ok(members)
    }
}
