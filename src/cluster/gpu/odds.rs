//! The odds of rows on GPUs. The distances stay there, and the host sees only a few totals.
//!
//! Each run of rows has a *slot* in two small arrays, for its largest mass and for the sum of its
//! odds. Slots are in the order of the rows. A GPU fills its own and leaves zeros in the others, so
//! adding up the GPUs' arrays fills them all.

use super::arguments::{self, ClusterKernel, DRAW_BLOCK, LocateArgs, LowerArgs, OddsArgs};
use super::distribution::{GpuShare, RowChunk, RowDistribution, chunk_rows};
use super::group::GpuGroup;
use super::workspace::Workspace;
use crate::cluster::odds::Odds;
use crate::cluster::rows::RankRows;
use crate::cuda::Context;
use crate::error::Result;
use crate::host::memory;

pub(in crate::cluster) struct GpuOdds<'a> {
    rows: &'a RankRows,
    distribution: &'a RowDistribution,
    spherical: bool,
    pub(super) group: GpuGroup<OddsArrays>,
    /// This rank's runs, in the order of the rows, each with its kernels' arguments.
    pub(super) runs: Vec<(RowChunk, OddsArgs)>,
    pub(super) slots: usize,
}

/// What one GPU holds. The numbers are addresses in its workspace.
pub(super) struct OddsArrays {
    distances: u64,
    blocks: u64,
    /// A word for each slot. The totals follow at once, with two words for each.
    pub(super) largest: u64,
    pub(super) totals: u64,
    pub(super) centroids: u64,
    pub(super) points: u64,
    drawn: u64,
}

impl<'a> GpuOdds<'a> {
    /// For at most `most` centroids, or points, at a time. Every row starts far from all centroids.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        distribution: &'a RowDistribution,
        spherical: bool,
        most: usize,
    ) -> Result<Self> {
        // There is a slot even if there are no rows.
        let slots = distribution.run_count().max(1);
        Self::with_slots(rows, distribution, spherical, most, 0, slots)
    }

    /// [`Self::new`] for a rank whose slots start at `first_slot`, among the `slots` of all ranks.
    pub(super) fn with_slots(
        rows: &'a RankRows,
        distribution: &'a RowDistribution,
        spherical: bool,
        most: usize,
        first_slot: usize,
        slots: usize,
    ) -> Result<Self> {
        let centroid_words = rows.dim.div_ceil(2);
        let allocate = |share: &GpuShare| {
            let blocks = share.len / DRAW_BLOCK + distribution.run_count();
            let centroids = 8 * centroid_words * most;
            let bytes = [4 * share.len, 8 * blocks, 24 * slots, centroids, 16 * most, 8 * most];
            let (workspace, [distances, blocks, largest, centroids, points, drawn]) =
                Workspace::new(share.gpu, bytes, "seeding")?;
            // The kernels take NaN for the largest distance.
            workspace.fill(distances, 0xff, 4 * share.len)?;
            let totals = largest + 8 * slots as u64;
            let arrays =
                OddsArrays { distances, blocks, largest, totals, centroids, points, drawn };
            Ok((workspace, arrays))
        };
        let longest_sum = (2 * slots).max(most).max(centroid_words);
        let group = GpuGroup::new(distribution.shares.iter().map(allocate), longest_sum)?;
        let mut next_block = Vec::from_iter(group.members.iter().map(|(_, arrays)| arrays.blocks));
        let mut runs = Vec::new();
        for (slot, run) in (first_slot..).zip(distribution.runs(rows, &group)) {
            let arrays = &group.members[run.share].1;
            let args = OddsArgs {
                rows: run.rows,
                distances: run.part(arrays.distances),
                slot: slot as u64,
                slots: slots as u64,
                largest: arrays.largest,
                totals: arrays.totals,
                blocks: next_block[run.share],
            };
            next_block[run.share] += 8 * run.rows.count.div_ceil(DRAW_BLOCK as u64);
            runs.push((run, args));
        }
        Ok(Self { rows, distribution, spherical, group, runs, slots })
    }

    /// [`Odds::lower`], but with `labels` each row is measured from its own centroid alone. They
    /// are the address of each GPU's labels.
    pub(super) fn lower_by_labels(&self, centroids: &[f32], labels: Option<&[u64]>) -> Result<()> {
        let Self { rows, group, .. } = self;
        let (lead, arrays) = group.lead();
        lead.write(arrays.centroids, centroids)?;
        group.broadcast(|arrays| arrays.centroids, size_of_val(centroids))?;
        let count = centroids.len() / rows.dim;
        // Without tiles, a pair costs many times what it does in an assignment.
        let most = chunk_rows(rows, 32 * labels.map_or(count, |_| 1));
        self.distribution.for_each_chunk(rows, most, group, &mut |context, chunk| {
            let labels = labels.map_or(0, |labels| chunk.part(labels[chunk.share]));
            let centroids = group.members[chunk.share].1.centroids;
            self.queue_lower(context, chunk, centroids, count, labels)
        })?;
        group.wait()
    }

    /// Each row's least distance so far.
    pub(in crate::cluster) fn distances(&self) -> Result<Vec<f32>> {
        let mut distances = memory::zeroed(self.rows.len, "distances")?;
        self.distribution.download(&self.group, |arrays| arrays.distances, &mut distances)?;
        Ok(distances)
    }

    /// Measures a chunk from `count` centroids at an address. `labels` may be null.
    pub(super) fn queue_lower(
        &self,
        context: &Context,
        chunk: &RowChunk,
        centroids: u64,
        count: usize,
        labels: u64,
    ) -> Result<()> {
        let (workspace, arrays) = &self.group.members[chunk.share];
        let args = LowerArgs {
            rows: chunk.rows,
            centroids,
            count: count as u64,
            labels,
            spherical: self.spherical.into(),
            distances: chunk.part(arrays.distances),
            stop: workspace.stop,
        };
        let blocks = arguments::blocks(context, chunk.rows.count as usize);
        context.launch(ClusterKernel::Lower.kernel(), blocks, &args, chunk.stream)
    }

    /// Empties the slots, and has each run write its largest mass.
    pub(super) fn queue_largest(&self) -> Result<()> {
        for (workspace, arrays) in &self.group.members {
            workspace.fill(arrays.largest, 0, 24 * self.slots)?;
        }
        self.runs.iter().try_for_each(|(run, args)| {
            let context = self.group.members[run.share].0.enter()?;
            let blocks = arguments::blocks_by_thread(&context, run.rows.count as usize);
            context.launch(ClusterKernel::Largest.kernel(), blocks, args, run.stream)
        })
    }

    /// Has each run write the sum of its odds. Its GPU must have the largest mass of all.
    pub(super) fn queue_totals(&self) -> Result<()> {
        self.runs.iter().try_for_each(|(run, args)| {
            let context = self.group.members[run.share].0.enter()?;
            let count = (run.rows.count as usize).div_ceil(DRAW_BLOCK);
            let blocks = arguments::blocks(&context, count);
            context.launch(ClusterKernel::Odds.kernel(), blocks, args, run.stream)
        })
    }

    /// Has each run look for `count` points, from that with the number `first` on. Its GPU must
    /// have all totals. `output` says where the results go.
    pub(super) fn queue_locate(
        &self,
        first: usize,
        count: usize,
        output: impl Fn(&OddsArrays) -> Located,
    ) -> Result<()> {
        self.runs.iter().try_for_each(|(run, odds)| {
            let (workspace, arrays) = &self.group.members[run.share];
            let (drawn, centroid) = match output(arrays) {
                Located::Numbers(address) => (address, 0),
                Located::Row(address) => (0, address),
            };
            let args = LocateArgs {
                odds: *odds,
                first: (self.rows.first + run.first) as u64,
                points: arrays.points + 16 * first as u64,
                count: count as u64,
                drawn,
                centroid,
                spherical: self.spherical.into(),
            };
            let blocks = count.min(8 * workspace.gpu.multiprocessors);
            workspace.enter()?.launch(ClusterKernel::Locate.kernel(), blocks, &args, run.stream)
        })
    }

    /// The sum of the `words` that each GPU has at `array`. The lead keeps it there.
    fn read_sum(&self, array: fn(&OddsArrays) -> u64, words: usize) -> Result<Vec<u64>> {
        let (lead, arrays) = self.group.lead();
        let mut sum = memory::zeroed(words, "random draws")?;
        self.group.add_up(array, words, array(arrays))?;
        lead.read(array(arrays), &mut sum)?;
        Ok(sum)
    }
}

/// What a search writes, and the address to which.
pub(super) enum Located {
    /// The global number of each point's row.
    Numbers(u64),
    /// The row of the one point, as a centroid.
    Row(u64),
}

impl Odds for GpuOdds<'_> {
    fn lower(&mut self, centroids: &[f32]) -> Result<()> {
        self.lower_by_labels(centroids, None)
    }

    fn largest(&mut self) -> Result<u64> {
        self.queue_largest()?;
        Ok(self.read_sum(|arrays| arrays.largest, self.slots)?.into_iter().fold(0, u64::max))
    }

    fn total(&mut self, largest: u64) -> Result<u128> {
        let (lead, arrays) = self.group.lead();
        lead.write(arrays.largest, &[largest])?;
        self.group.broadcast(|arrays| arrays.largest, 8)?;
        self.queue_totals()?;
        let totals = self.read_sum(|arrays| arrays.totals, 2 * self.slots)?;
        self.group.broadcast(|arrays| arrays.totals, 16 * self.slots)?;
        let whole = |&[low, high]: &[u64; 2]| u128::from(low) + (u128::from(high) << 32);
        Ok(totals.as_chunks().0.iter().map(whole).sum())
    }

    fn locate(&mut self, points: &[u128], drawn: &mut [i64]) -> Result<()> {
        if points.is_empty() {
            return Ok(());
        }
        let (lead, arrays) = self.group.lead();
        lead.write(arrays.points, points)?;
        self.group.broadcast(|arrays| arrays.points, size_of_val(points))?;
        for (workspace, arrays) in &self.group.members {
            workspace.fill(arrays.drawn, 0, size_of_val(drawn))?;
        }
        self.queue_locate(0, points.len(), |arrays| Located::Numbers(arrays.drawn))?;
        let found = self.read_sum(|arrays| arrays.drawn, points.len())?;
        drawn.copy_from_slice(bytemuck::cast_slice(&found));
        Ok(())
    }
}
