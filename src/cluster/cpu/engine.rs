//! Labels one rank's rows and adds them up, on the CPU's threads.
//!
//! A thread takes a block of rows from the table, labels it, and moves each row whose label has
//! changed from its old centroid's sum to its new one's. The sums are exact, so they can be kept
//! from pass to pass, and the order of the rows does not matter.

use std::sync::Mutex;

use super::odds::CpuOdds;
use super::search::{SearchScratch, block_and_task};
use super::strategy::SearchStrategy;
use crate::cluster::engine::{Engine, Member};
use crate::cluster::odds::Odds;
use crate::cluster::rows::RankRows;
use crate::cluster::sums::CentroidSums;
use crate::distance::{CostMetric, RowBatch};
use crate::error::{Result, error};
use crate::host::fork::lock;
use crate::host::log::fallback;
use crate::host::{interrupt, memory, parallel};
use crate::random::KeyedRng;
use crate::simd::Line;

/// The label of a row that is in no sum yet.
const UNLABELLED: u32 = u32::MAX;
/// Within both of these limits each thread has its own sums. Otherwise threads share them, under a
/// lock for each centroid, and seldom meet.
const PRIVATE_CENTROIDS: usize = 512;
const PRIVATE_LIMBS: usize = 1 << 17;

pub(in crate::cluster) struct CpuEngine<'a> {
    rows: &'a RankRows,
    labels: Vec<u32>,
    sums: CentroidSums,
    pub(in crate::cluster) strategy: SearchStrategy,
}

/// Consecutive rows, from `first` on, and what is kept or wanted for them.
struct AssignTask<'a> {
    first: usize,
    labels: &'a mut [u32],
    bounds: &'a mut [Line],
    distances: Option<&'a mut [f32]>,
}

/// One thread's buffers, and its part of the sums.
struct AssignWorker {
    values: Vec<f32>,
    scratch: SearchScratch,
    limbs: Vec<i64>,
    objective: Vec<i64>,
}

impl<'a> CpuEngine<'a> {
    /// `summed` is the number of centroids, or 0 if only labels are wanted. Structures that only
    /// save time, and grow with the rows, take at most `spare` bytes: `usize::MAX` for no limit.
    pub(in crate::cluster) fn new(
        rows: &'a RankRows,
        metric: CostMetric,
        summed: usize,
        spare: usize,
    ) -> Result<Self> {
        let labels = memory::filled(UNLABELLED, rows.len, "labels")?;
        let strategy = SearchStrategy::new(rows, metric, spare);
        Ok(Self { rows, labels, sums: CentroidSums::new(rows, summed)?, strategy })
    }
}

impl Engine for CpuEngine<'_> {
    fn assign(
        &mut self,
        centroids: &[f32],
        mut distances: Option<&mut [f32]>,
    ) -> Result<&CentroidSums> {
        let Self { rows, labels, sums, strategy } = self;
        let rows = *rows;
        let first_pass = strategy.is_new();
        let dim = rows.dim;
        let format = sums.format;
        let limbs = sums.centroids.len();
        let private = limbs <= PRIVATE_LIMBS.min(PRIVATE_CENTROIDS * format.width());
        let mut shared = Vec::new();
        if !private {
            let each = sums.centroids.chunks_mut(format.width());
            shared.try_reserve_exact(each.len()).map_err(|_| {
                error!(OutOfMemory, "cannot allocate a lock for each of {} centroids", each.len())
            })?;
            shared.extend(each.map(Mutex::new));
        }
        let add = |own: &mut [i64], label: u32, row: &[f32], weight: f32| match private {
            true => format.add(row, weight, &mut own[label as usize * format.width()..]),
            false => format.add(row, weight, &mut lock(&shared[label as usize])),
        };
        strategy.begin(centroids)?;
        let (block, task) = block_and_task(dim, centroids.len() / dim);
        let mut workers = Vec::new();
        // A search that gives up leaves the rows from `done` on to the next.
        let mut done = 0;
        while done < rows.len {
            let (search, bounds) = strategy.search(centroids)?;
            let start = || {
                Ok(AssignWorker {
                    values: memory::zeroed(block * dim, "a block of rows")?,
                    scratch: search.scratch(block)?,
                    limbs: memory::zeroed(if private { limbs } else { 0 }, "the centroids' sums")?,
                    objective: vec![0; format.objective.limbs],
                })
            };
            let width = bounds.len() / rows.len;
            let mut bounds = bounds[done * width..].chunks_mut((task * width).max(1));
            let mut distances = distances.as_mut().map(|all| all[done..].chunks_mut(task));
            let tasks = labels[done..].chunks_mut(task).map(|labels| {
                if !search.is_paying() {
                    return None;
                }
                let first = done;
                done += labels.len();
                Some(AssignTask {
                    first,
                    labels,
                    bounds: bounds.next().unwrap_or_default(),
                    distances: distances.as_mut().and_then(Iterator::next),
                })
            });
            workers.extend(parallel::fold(tasks, start, |worker, task| {
                let Some(AssignTask { first, labels, bounds, mut distances }) = task else {
                    return Ok(());
                };
                for range in parallel::ranges(labels.len(), block) {
                    let len = range.len();
                    let at = first + range.start;
                    let values = rows.block(at..at + len, &mut worker.values)?;
                    if first_pass {
                        rows.recheck(at, values, limbs > 0)?;
                    }
                    let batch = RowBatch {
                        rows: values,
                        old: if first_pass { None } else { Some(&labels[range.clone()]) },
                        bounds: &mut bounds[range.start * width..range.end * width],
                        next: rows
                            .prefetchable(at + len..first + labels.len().min(range.end + block)),
                    };
                    let (new, found) = search.label(batch, &mut worker.scratch);
                    format.add_costs(rows, at, found, &mut worker.objective);
                    for (i, row) in values.chunks_exact(dim).enumerate() {
                        let old = std::mem::replace(&mut labels[range.start + i], new[i]);
                        // Sums are exact, so moving a row gives the bits of adding all up afresh.
                        if old != new[i] && limbs > 0 {
                            let weight = rows.weight(at + i);
                            add(&mut worker.limbs, new[i], row, weight);
                            if old != UNLABELLED {
                                add(&mut worker.limbs, old, row, -weight);
                            }
                        }
                    }
                    if let Some(distances) = &mut distances {
                        distances[range].copy_from_slice(found);
                    }
                }
                Ok(())
            })?);
            if !search.is_paying() {
                fallback!(
                    "8-bit shortlists rule out too few centroids for these rows, so clustering goes \
                     on with float32 ones"
                );
                strategy.give_up_int8();
            }
        }
        sums.objective.fill(0);
        for worker in workers {
            let limbs = sums.centroids.iter_mut().zip(worker.limbs);
            for (total, part) in limbs.chain(sums.objective.iter_mut().zip(worker.objective)) {
                *total = total.wrapping_add(part);
            }
        }
        Ok(sums)
    }

    fn labels(&mut self) -> Result<&[u32]> {
        Ok(&self.labels)
    }

    fn odds(&self, spherical: bool, centroids: &[f32]) -> Result<Box<dyn Odds + '_>> {
        let mut odds = CpuOdds::new(self.rows, spherical, f32::MAX)?;
        odds.lower_by_labels(centroids, Some(&self.labels))?;
        Ok(Box::new(odds))
    }

    fn draw_members(&self, rng: KeyedRng, clusters: &[usize]) -> Result<Vec<Member>> {
        let rows = self.rows;
        let k = clusters.iter().fold(0, |k, label| k.max(label + 1));
        let mut position_of = memory::filled(usize::MAX, k, "the clusters")?;
        for (position, &label) in clusters.iter().enumerate() {
            position_of[label] = position;
        }
        let mut members: Vec<Member> = memory::zeroed(clusters.len(), "the clusters")?;
        for (i, &label) in self.labels.iter().enumerate() {
            interrupt::check_at(i)?;
            if let Some(&position) = position_of.get(label as usize)
                && let Some(member) = members.get_mut(position)
                && rows.weight(i) > 0.0
            {
                let row = (rows.first + i) as u64;
                *member = Member { key: rng.at(row), row }.max(*member);
            }
        }
        Ok(members)
    }
}
