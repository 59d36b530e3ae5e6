//! Gives each row its home, which is the nearest cluster, and the other clusters that it visits.
//!
//! A duplicate of a row is at most the *radius* away. Its home is then at most two radii farther
//! from the row than the row's own. With many columns it is nearly always much less, since little of
//! a step between duplicates points at any one centroid. So a row visits:
//!
//! - the second nearest cluster, if that is within those two radii;
//! - every cluster that is within the *reach*, up to [`MAX_CLUSTERS`] in all.
//!
//! Distances to centroids are those between 8-bit codes, which are the same on every processor. Where
//! the codes are too coarse to tell centroids apart, they are canonical.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::centroids::Clusters;
use super::options::{DuplicatesStage, Report};
use super::pairs::Member;
use super::rows::ComparedRows;
use crate::distance::near_pairs::{CodedRows, Grid, NearestRule, Panels, list_nearest};
use crate::distance::{self, CostMetric, costs_of_all};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::simd::{InstructionSet, LANES, Line};

/// The most clusters of one row, with its home.
const MAX_CLUSTERS: usize = 16;
/// The reach is this many times the typical effect of a step between duplicates, and at least this
/// part of the radius. Both were chosen on sentence embeddings.
const REACH_IN_EFFECTS: f32 = 2.0;
const LEAST_REACH_IN_RADII: f32 = 0.125;
/// The steps that are tried to find that effect.
const TRIAL_STEPS: usize = 128;
/// Fewer centroids get canonical distances, since too few rows are known to make a grid from.
const LEAST_CODED_CENTROIDS: usize = 16;
/// Codes are too coarse for a row that is within this many steps of a centroid, per column.
const COARSE_STEPS: f32 = 4.0;
/// What rounding to codes may change a difference of two distances by, in steps.
const ROUNDING_STEPS: f32 = 1.0;
const BLOCK_ROWS: usize = 64;
/// For each thread, between two reports of progress.
const BLOCKS_PER_REPORT: usize = 512;

/// The clusters of each of this rank's rows. A row that has no cosine has none.
pub(super) struct Visits {
    cluster_count: usize,
    /// Where each row's clusters start, and where the last one's end.
    starts: Vec<usize>,
    clusters: Vec<u32>,
}

/// [`Visits`] of one block of rows.
#[derive(Default)]
struct BlockVisits {
    counts: Vec<u8>,
    clusters: Vec<u32>,
}

impl Visits {
    /// Without `clusters`, all rows are at home in one.
    pub(super) fn find(
        rows: &ComparedRows,
        clusters: Option<&Clusters>,
        radius: f32,
        report: Report,
    ) -> Result<Self> {
        let search = clusters.map(|clusters| CentroidSearch::new(rows, clusters, radius));
        let search = search.transpose()?;
        let cluster_count = search.as_ref().map_or(1, |search| search.count);
        let mut starts = memory::with_capacity(rows.len + 1, "the clusters of rows")?;
        starts.push(0);
        let mut visits = Self { cluster_count, starts, clusters: Vec::new() };
        report(DuplicatesStage::Assigning, 0, rows.len)?;
        let step = BLOCK_ROWS * BLOCKS_PER_REPORT * parallel::threads()?;
        for range in parallel::ranges(rows.len, step) {
            let find = || find_in_blocks(rows, search.as_ref(), range.clone());
            for block in rows.while_unchanged(find)? {
                visits.append(block)?;
            }
            report(DuplicatesStage::Assigning, range.end, rows.len)?;
        }
        Ok(visits)
    }

    fn append(&mut self, block: BlockVisits) -> Result<()> {
        let mut end = self.clusters.len();
        for count in block.counts {
            end += usize::from(count);
            self.starts.push(end);
        }
        memory::reserve(&mut self.clusters, block.clusters.len(), "the clusters of rows")?;
        self.clusters.extend(block.clusters);
        Ok(())
    }

    pub(super) fn cluster_count(&self) -> usize {
        self.cluster_count
    }

    /// The clusters of the row with this local number, its home first.
    pub(super) fn of(&self, row: usize) -> &[u32] {
        &self.clusters[self.starts[row]..self.starts[row + 1]]
    }

    /// This rank's members of each cluster, in row order. `first_row` is the global number of its
    /// row 0.
    pub(super) fn members(&self, first_row: usize) -> Result<Vec<Vec<Member>>> {
        let purpose = "the members of clusters";
        let mut sizes: Vec<usize> = memory::zeroed(self.cluster_count, purpose)?;
        self.clusters.iter().for_each(|&cluster| sizes[cluster as usize] += 1);
        let lists = sizes.into_iter().map(|size| memory::with_capacity(size, purpose));
        let mut lists = lists.collect::<Result<Vec<_>>>()?;
        for row in 0..self.starts.len() - 1 {
            interrupt::check_at(row)?;
            for (i, &cluster) in self.of(row).iter().enumerate() {
                let member = Member { row: first_row + row, cluster, is_home: (i == 0).into() };
                lists[cluster as usize].push(member);
            }
        }
        Ok(lists)
    }
}

/// One thread's working memory.
struct VisitScratch {
    values: Vec<f32>,
    coded: CodedRows,
    /// For each row of a block, its squared distance from each centroid, in whole lines.
    distances: Vec<Line>,
    nearest: Vec<(f32, u32)>,
}

fn find_in_blocks(
    rows: &ComparedRows,
    search: Option<&CentroidSearch>,
    range: Range<usize>,
) -> Result<Vec<BlockVisits>> {
    let lines = search.map_or(0, |search| search.count.div_ceil(LANES));
    let scratch = || {
        Ok(VisitScratch {
            values: memory::zeroed(BLOCK_ROWS.min(range.len()) * rows.dim, "a block of rows")?,
            coded: CodedRows::default(),
            distances: memory::zeroed(BLOCK_ROWS * lines, "distances from centroids")?,
            nearest: Vec::new(),
        })
    };
    let mut blocks = Vec::new();
    blocks.resize_with(range.len().div_ceil(BLOCK_ROWS), BlockVisits::default);
    let tasks = blocks.iter_mut().zip(parallel::ranges(range.len(), BLOCK_ROWS));
    parallel::fold(tasks, scratch, |scratch, (block, within)| {
        let VisitScratch { values, coded, distances, nearest } = scratch;
        let values = &mut values[..within.len() * rows.dim];
        rows.read(&Vec::from_iter(within.map(|i| range.start + i)), values)?;
        if let Some((grid, panels)) = search.and_then(|search| search.coded.as_ref()) {
            grid.encode(values, coded)?;
            panels.distances(coded, distances)?;
        }
        for (i, row) in values.chunks(rows.dim).enumerate() {
            let before = block.clusters.len();
            match search {
                _ if !rows.is_comparable(row) => {}
                None => block.clusters.push(0),
                Some(search) => {
                    search.choose(row, &mut distances[i * lines..][..lines], nearest);
                    block.clusters.extend(nearest.iter().map(|&(_, cluster)| cluster));
                }
            }
            block.counts.push((block.clusters.len() - before) as u8);
        }
        Ok(())
    })?;
    Ok(blocks)
}

struct CentroidSearch<'a> {
    set: InstructionSet,
    centroids: &'a [f32],
    count: usize,
    coded: Option<(Grid, Panels)>,
    rule: NearestRule,
}

impl<'a> CentroidSearch<'a> {
    fn new(rows: &ComparedRows, clusters: &'a Clusters, radius: f32) -> Result<Self> {
        let set = rows.set;
        let centroids = &clusters.centroids[..];
        let count = centroids.len() / rows.dim;
        let mut coded = None;
        if count >= LEAST_CODED_CENTROIDS {
            let grid = Grid::new(set, &clusters.start, rows.dim, 0.0)?;
            let mut codes = CodedRows::default();
            grid.encode(centroids, &mut codes)?;
            let mut panels = Panels::new(&grid);
            (0..count).try_for_each(|centroid| panels.push(&codes, centroid, 0))?;
            coded = Some((grid, panels));
        }
        let reach = REACH_IN_EFFECTS * typical_effect(set, clusters, rows.dim, radius)?;
        let second_reach = 2.0 * radius;
        let reach = reach.max(LEAST_REACH_IN_RADII * radius).min(second_reach);
        let rule = NearestRule { second_reach, reach, most: MAX_CLUSTERS };
        Ok(Self { set, centroids, count, coded, rule })
    }

    /// Sets `nearest` to a row's clusters, nearest first. If there is a grid, `distances` has those
    /// between the codes.
    fn choose(&self, row: &[f32], distances: &mut [Line], nearest: &mut Vec<(f32, u32)>) {
        if let Some((grid, _)) = &self.coded {
            let in_steps = |distance: f32| distance / grid.step() + ROUNDING_STEPS;
            let second_reach = in_steps(self.rule.second_reach);
            let rule = NearestRule { second_reach, reach: in_steps(self.rule.reach), ..self.rule };
            list_nearest(self.set, distances, self.count, rule, nearest);
            if nearest[0].0 >= COARSE_STEPS * COARSE_STEPS * grid.columns() as f32 {
                return;
            }
        }
        distances.fill(Line::INFINITE);
        let costs = &mut cast_slice_mut(distances)[..self.count];
        costs_of_all(self.set, CostMetric::L2, row, self.centroids, costs);
        list_nearest(self.set, distances, self.count, self.rule, nearest);
    }
}

/// By how much a step of one radius changes the lead of a row's nearest centroid over the second,
/// as a root mean square. The steps go in the directions in which rows differ.
fn typical_effect(
    set: InstructionSet,
    clusters: &Clusters,
    dim: usize,
    radius: f32,
) -> Result<f32> {
    let count = clusters.centroids.len() / dim;
    let row = |i: usize| &clusters.start[i % count * dim..][..dim];
    let mut costs = memory::zeroed(count, "distances from centroids")?;
    let mut moved = memory::zeroed(dim, "a row")?;
    let trials = count.min(TRIAL_STEPS);
    let mut squares = 0.0;
    for i in 0..trials {
        interrupt::check()?;
        costs_of_all(set, CostMetric::L2, row(i), &clusters.centroids, &mut costs);
        let mut order = Vec::from_iter(0..count);
        order.select_nth_unstable_by_key(1, |&centroid| (costs[centroid].to_bits(), centroid));
        let lead = |row: &[f32]| {
            let centroid = |rank: usize| &clusters.centroids[order[rank] * dim..][..dim];
            let distance =
                |rank| distance::cost_of(set, CostMetric::L2, row, centroid(rank)).sqrt();
            distance(1) - distance(0)
        };
        for ((moved, from), to) in moved.iter_mut().zip(row(i + 1)).zip(row(i + 2)) {
            *moved = to - from;
        }
        distance::normalise(set, &mut moved);
        moved.iter_mut().zip(row(i)).for_each(|(moved, value)| *moved = value + radius * *moved);
        let effect = f64::from(lead(&moved) - lead(row(i)));
        squares += effect * effect;
    }
    Ok((squares / trials as f64).sqrt() as f32)
}
