//! k-means in two levels, for a `k` at which comparing each row with each centroid is too slow.
//!
//! About `sqrt(k)` coarse centroids part the rows into groups. Each group gets a share of `k` in
//! proportion to its weight, and is clustered on its own. Rows never leave their rank: a group is a
//! list of row numbers, and its fit is as collective as a flat one.
//!
//! Everything here that decides a centroid is frozen. How groups are scheduled decides nothing.

use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::checkpoint::Checkpoint;
use super::dataset::Dataset;
use super::lloyd::{Ending, KMeansStats, Lloyd, LloydRun};
use super::options::{Init, KMeansOptions};
use super::seeding::Seeder;
use crate::comm::{Alone, Communicator, parts};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::random::{KeyedRng, Purpose};

/// The coarse centroids are trained on this many rows each, for this many iterations.
const COARSE_ROWS: usize = 256;
const COARSE_ITERATIONS: i64 = 10;
/// Groups are reported and saved in batches: at most so many, of at least so many groups.
const MOST_BATCHES: usize = 16;
const LEAST_BATCH: usize = 64;
/// A budget is first checked for groups of up to this many times the mean share of `k`.
const LARGE_SHARE: usize = 16;
/// A group with fewer products of rows and centroids takes under a second on one thread.
const SHORT_FIT: u128 = 1 << 34;

/// The number of groups for `k` centroids.
fn groups(k: usize) -> usize {
    k.isqrt()
}

/// The groups in a batch.
fn batch(k: usize) -> usize {
    groups(k).div_ceil(MOST_BATCHES).max(LEAST_BATCH)
}

/// How often a fit is reported: for the coarse level, and for each batch.
pub(crate) fn hierarchical_steps(k: usize) -> usize {
    1 + groups(k).div_ceil(batch(k))
}

/// The bytes needed for `len` rows, if no group has more than `share` centroids. Rows are listed
/// by group, and again in the group that is being fitted, which may have them all.
fn need(budget: &Budget, len: usize, dim: usize, k: usize, share: usize) -> u128 {
    // The count of distinct rows is over before the centroids exist.
    let centroids = (k + groups(k)) as u128 * (4 * dim as u128).max(80);
    let share = share.max(LARGE_SHARE * groups(k)).min(k);
    centroids + 16 * len as u128 + budget.flat(len, share)
}

/// The bytes needed unless one group turns out far heavier than the others.
pub(super) fn usual_need(budget: &Budget, len: usize, dim: usize, k: usize) -> u128 {
    need(budget, len, dim, k, 0)
}

/// All that the remaining batches depend on.
#[derive(Default, Serialize, Deserialize)]
struct HierarchyState {
    #[serde(skip)]
    coarse: Vec<f32>,
    /// One for the coarse level, and one for each finished batch.
    steps: Vec<KMeansStats>,
    /// Of the finished groups.
    outcomes: Vec<GroupStats>,
    /// Those of the finished groups, and then zeros.
    #[serde(skip)]
    centroids: Vec<f32>,
}

/// The statistics of one group's fit.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct GroupStats {
    objective: f64,
    /// The sum of the squares of its clusters' weights.
    squares: f64,
    splits: usize,
    hit_iteration_limit: bool,
}

/// The rows of one coarse centroid. Its numbers are over all ranks.
struct RowGroup {
    /// Where this rank's rows are in the list of all groups' rows.
    members: Range<usize>,
    count: usize,
    weight: f64,
    /// Under its coarse centroid.
    objective: f64,
    /// Its number of centroids.
    share: usize,
}

/// One hierarchical fit.
pub(super) struct Hierarchy<'a> {
    pub(super) seeder: Seeder<'a>,
    pub(super) k: usize,
    pub(super) options: &'a KMeansOptions<'a>,
    pub(super) budget: &'a Budget,
    pub(super) checkpoint: Option<&'a Checkpoint<'a>>,
}

impl Hierarchy<'_> {
    /// Collective, like all else here. There must be `k` distinct rows of positive weight.
    /// `report` is this rank's own, and may fail on it alone.
    pub(super) fn run(
        &self,
        report: &mut dyn FnMut(&KMeansStats) -> Result<()>,
    ) -> Result<LloydRun> {
        let Self { seeder: Seeder { rows, comm, .. }, k, budget, .. } = *self;
        let dim = rows.dim;
        let mut began = Instant::now();
        let mut state = match self.resume()? {
            Some(state) => state,
            None => HierarchyState {
                coarse: self.coarse(budget.spare(comm, usual_need(budget, rows.len, dim, k))?)?,
                ..HierarchyState::default()
            },
        };
        let (members, mut groups) = self.partition(&state.coarse)?;
        self.share_out_centroids(&members, &mut groups)?;
        let shares: Vec<_> = groups.iter().map(|group| group.share * dim).collect();
        let largest = shares.iter().fold(0, |largest, share| largest.max(share / dim));
        let spare = budget.spare(comm, need(budget, rows.len, dim, k, largest))?;
        if state.steps.is_empty() {
            state.centroids = comm.agree(memory::zeroed(k * dim, "the centroids"))?;
        }

        while state.outcomes.len() < groups.len() {
            let first = state.outcomes.len();
            if !state.steps.is_empty() {
                let end = groups.len().min(first + batch(k));
                state.outcomes.resize(end, GroupStats::default());
                let mut rest = &mut state.centroids[shares[..first].iter().sum()..];
                let fits =
                    (first..end).zip(&mut state.outcomes[first..]).map(|(number, outcome)| {
                        let group = &groups[number];
                        let centroids = rest.split_off_mut(..shares[number]);
                        let members = &members[group.members.clone()];
                        let centroids = centroids.unwrap_or_default();
                        GroupFit { number, group, members, centroids, outcome }
                    });
                self.fit_batch(fits.filter(|fit| fit.group.share > 0).collect(), spare)?;
            }
            comm.agree(rows.table.ensure_unchanged())?;
            let step = self.step(&state, &groups, first, began);
            state.steps.push(step);
            if let Some(checkpoint) = self.checkpoint {
                checkpoint.save(&state, &[&state.coarse, &state.centroids])?;
            }
            comm.agree(report(&step))?;
            comm.agree(rows.table.ensure_unchanged())?;
            began = Instant::now();
        }
        let hit_iteration_limit = state.outcomes.iter().any(|outcome| outcome.hit_iteration_limit);
        let ending =
            Some(if hit_iteration_limit { Ending::IterationLimit } else { Ending::Converged });
        Ok(LloydRun { centroids: state.centroids, iterations: state.steps, ending })
    }

    fn resume(&self) -> Result<Option<HierarchyState>> {
        let Some(checkpoint) = self.checkpoint else { return Ok(None) };
        let k = self.k;
        let dim = self.seeder.rows.dim;
        checkpoint.load(|state: &mut HierarchyState, arrays| {
            state.coarse = arrays.take(groups(k) * dim)?;
            state.centroids = arrays.take(k * dim)?;
            (!state.steps.is_empty() && state.outcomes.len() <= groups(k)).then_some(())
        })
    }

    /// The options of the coarse level, which is 0, or of a group, from 1 on.
    fn options_of(&self, number: usize) -> KMeansOptions<'_> {
        let seed = KeyedRng::new(self.options.seed, Purpose::Level).at(number as u64);
        KMeansOptions { seed, ..self.options.clone() }
    }

    fn coarse(&self, spare: usize) -> Result<Vec<f32>> {
        let Seeder { rows, comm, .. } = self.seeder;
        let k = groups(self.k);
        let iterations = COARSE_ITERATIONS;
        let options = &KMeansOptions {
            iterations,
            init: Init::Random,
            max_cluster_rows: 0,
            ..self.options_of(0)
        };
        let rng = KeyedRng::new(options.seed, Purpose::Sample);
        let mut sample = rows.sampled(comm, rng, k * COARSE_ROWS)?;
        let spare = spare / 2;
        let gathers = rows.gpus.is_empty() && 4 * sample.len * rows.dim <= spare;
        comm.agree(if gathers { sample.rows.gather(Vec::new()) } else { Ok(()) })?;
        let mut seeder = Seeder { rows: &sample, ..self.seeder };
        if seeder.fewer_distinct_than(k)?.is_some() {
            seeder = self.seeder;
        }
        let lloyd = Lloyd { seeder, k, options, given: &[], distinct: None, spare };
        Ok(lloyd.run(None, None, &mut |_| Ok(()))?.centroids)
    }

    /// This rank's row numbers, by group and then ascending, and the groups, with no shares yet.
    fn partition(&self, coarse: &[f32]) -> Result<(Vec<usize>, Vec<RowGroup>)> {
        let Seeder { rows, comm, .. } = self.seeder;
        let count = coarse.len() / rows.dim;
        let local = || {
            // A GPU that kept all the rows would have no room for a group's.
            let rows = &rows.alias()?;
            rows.table.ensure_unchanged()?;
            let mut engine = rows.engine(self.options.metric(), count, false, 0)?;
            let mut distances = memory::zeroed(rows.len, "distances")?;
            // It has room for a weight too, which is the product of that weight and 1.
            let format = engine.assign(coarse, Some(&mut distances))?.format.objective;
            let labels = engine.labels()?;
            let width = 2 * format.limbs + 1;
            let mut totals: Vec<i64> = memory::zeroed(count * width, "the groups")?;
            let mut lens: Vec<usize> = memory::zeroed(count, "the groups")?;
            for (i, (&label, distance)) in labels.iter().zip(distances).enumerate() {
                interrupt::check_at(i)?;
                let totals = &mut totals[label as usize * width..];
                let weight = rows.weight(i);
                format.add(weight.into(), totals);
                format.add(f64::from(weight) * f64::from(distance), &mut totals[format.limbs..]);
                totals[width - 1] += i64::from(weight > 0.0);
                lens[label as usize] += usize::from(weight > 0.0);
            }
            let mut members = memory::zeroed(lens.iter().sum(), "the groups' rows")?;
            let mut next: Vec<_> = parts(&lens).map(|part| part.start).collect();
            for (i, &label) in labels.iter().enumerate() {
                interrupt::check_at(i)?;
                if rows.weight(i) > 0.0 {
                    members[next[label as usize]] = i;
                    next[label as usize] += 1;
                }
            }
            Ok((format, totals, lens, members))
        };
        let (format, mut totals, lens, members) = comm.agree(local())?;
        comm.sum(&mut totals)?;
        let each = totals.chunks(2 * format.limbs + 1).zip(parts(&lens));
        let groups = each.map(|(totals, members)| RowGroup {
            members,
            count: totals[2 * format.limbs] as usize,
            weight: rows.scale.undo_within_f32(format.round(totals, 1)),
            objective: rows.scale.undo(format.round(&totals[format.limbs..], 1)),
            share: 0,
        });
        Ok((members, groups.collect()))
    }

    /// Shares out `k` by weight, but gives no group more centroids than it has distinct rows.
    fn share_out_centroids(&self, members: &[usize], groups: &mut [RowGroup]) -> Result<()> {
        let Seeder { rows, comm, .. } = self.seeder;
        let weights: Vec<_> = groups.iter().map(|group| group.weight).collect();
        // A cap counts rows, however little they weigh.
        let filled = |group: &RowGroup| self.options.cap().map_or(0, |cap| group.count / cap);
        let needs: Vec<_> = groups.iter().map(filled).collect();
        // A group's number of distinct rows lies between these.
        let mut least: Vec<_> = groups.iter().map(|group| group.count.min(1)).collect();
        let mut most: Vec<_> = groups.iter().map(|group| group.count).collect();
        loop {
            let shares = apportion(self.k, &weights, &needs, &most);
            let unproven = groups.iter().zip(&shares).zip(least.iter_mut().zip(&mut most));
            let unproven: Vec<_> =
                unproven.filter(|((_, share), (least, _))| **share > **least).collect();
            if unproven.is_empty() {
                groups.iter_mut().zip(shares).for_each(|(group, share)| group.share = share);
                return Ok(());
            }
            for ((group, &share), (least, most)) in unproven {
                let rows = &rows.subset(comm, &members[group.members.clone()])?;
                *least = share;
                if let Some(distinct) =
                    (Seeder { rows, ..self.seeder }).fewer_distinct_than(share)?
                {
                    *least = distinct.len();
                    *most = distinct.len();
                }
            }
        }
    }

    /// Short fits run side by side, a thread each, if they share no communicator or GPU and the
    /// budget allows. The others take turns, with all threads.
    fn fit_batch(&self, fits: Vec<GroupFit>, spare: usize) -> Result<()> {
        let Self { seeder: Seeder { rows, comm, .. }, options, budget, .. } = *self;
        let threads = comm.agree(parallel::threads())?;
        let work = |group: &RowGroup| [group.count, group.share, rows.dim].map(|n| n as u128);
        let passes = (options.iterations as u128).saturating_mul(options.restarts as u128);
        // For each thread: a third for the fit, a third for its rows, and a third for its speed.
        let third = spare / threads / 3;
        let need = |&RowGroup { count, share, .. }: &RowGroup| {
            (8 * count as u128 + budget.flat(count, share)).max(4 * (count * rows.dim) as u128)
        };
        let (mut short, long): (Vec<_>, Vec<_>) =
            fits.into_iter().partition(|GroupFit { group, .. }| {
                comm.size() == 1
                    && rows.gpus.is_empty()
                    && work(group).into_iter().fold(passes, u128::saturating_mul) < SHORT_FIT
                    && need(group) <= third as u128
            });
        // The longest go first, so that threads finish together.
        short.sort_by_key(|fit| std::cmp::Reverse(fit.group.count));
        let side_by_side = |buffer: &mut Vec<f32>, fit: GroupFit| {
            // The job has one rank, but its communicator belongs to the calling thread.
            let mut subset = rows.subset(&Alone, fit.members)?;
            subset.rows.gather(std::mem::take(buffer))?;
            self.fit(&subset, &Alone, fit, third)?;
            *buffer = subset.rows.gathered;
            Ok(())
        };
        comm.agree(parallel::fold(short.into_iter(), || Ok(Vec::new()), side_by_side).map(drop))?;
        for fit in long {
            self.fit(&rows.subset(comm, fit.members)?, comm, fit, spare)?;
        }
        Ok(())
    }

    fn fit(
        &self,
        rows: &Dataset,
        comm: &dyn Communicator,
        fit: GroupFit,
        spare: usize,
    ) -> Result<()> {
        let GroupFit { number, group: &RowGroup { share: k, weight, .. }, .. } = fit;
        let seeder = Seeder { rows, comm, ..self.seeder };
        let options = &self.options_of(1 + number);
        let lloyd = Lloyd { seeder, k, options, given: &[], distinct: None, spare };
        let run = lloyd.run(None, None, &mut |_| Ok(()))?;
        fit.centroids.copy_from_slice(&run.centroids);
        for iteration in run.iterations {
            *fit.outcome = GroupStats {
                objective: iteration.objective,
                squares: iteration.imbalance * weight * weight / k as f64,
                splits: fit.outcome.splits + iteration.splits,
                hit_iteration_limit: run.ending == Some(Ending::IterationLimit),
            };
        }
        Ok(())
    }

    /// The clustering so far, in which an unfinished group is one cluster. The groups from `first`
    /// on are new.
    fn step(
        &self,
        state: &HierarchyState,
        groups: &[RowGroup],
        first: usize,
        began: Instant,
    ) -> KMeansStats {
        let (finished, waiting) = groups.split_at(state.outcomes.len());
        let clusters = finished.iter().map(|group| group.share).sum::<usize>() + waiting.len();
        let fitted = state.outcomes.iter().map(|outcome| (outcome.objective, outcome.squares));
        let coarse = waiting.iter().map(|group| (group.objective, group.weight * group.weight));
        let (objective, squares) =
            fitted.chain(coarse).fold((0.0, 0.0), |sums, part| (sums.0 + part.0, sums.1 + part.1));
        let total: f64 = groups.iter().map(|group| group.weight).sum();
        KMeansStats {
            restart: 0,
            iteration: state.steps.len(),
            objective,
            seconds: began.elapsed().as_secs_f64(),
            imbalance: clusters as f64 * squares / (total * total),
            splits: state.outcomes[first..].iter().map(|outcome| outcome.splits).sum(),
        }
    }
}

/// The fit of one group, and where its results go.
struct GroupFit<'a> {
    number: usize,
    group: &'a RowGroup,
    members: &'a [usize],
    centroids: &'a mut [f32],
    outcome: &'a mut GroupStats,
}

/// Hands out `k` seats one by one, each to the group that has the most weight for each seat that it
/// holds, and to none past its limit. Groups with fewer than they need come first. Ties go to the
/// lowest index.
fn apportion(k: usize, weights: &[f64], needs: &[usize], limits: &[usize]) -> Vec<usize> {
    let mut seats = vec![0; weights.len()];
    let claim = |group: usize, held: usize| {
        // Positive numbers sort as their bits do. A first seat comes before any second.
        let claim = match held {
            0 => f64::INFINITY,
            _ if held < needs[group] => f64::MAX,
            _ => weights[group] / (held as f64 + 0.5),
        };
        (held < limits[group]).then_some((claim.to_bits(), std::cmp::Reverse(group)))
    };
    let mut claims: BinaryHeap<_> =
        (0..weights.len()).filter_map(|group| claim(group, 0)).collect();
    for _ in 0..k {
        let Some((_, std::cmp::Reverse(group))) = claims.pop() else { break };
        seats[group] += 1;
        claims.extend(claim(group, seats[group]));
    }
    seats
}
