//! Puts centroids on rows: at the start, and when a cluster has lost all its rows.
//!
//! A draw picks global row numbers from the seed, and every rank then fetches those rows. So the
//! centroids do not depend on which rank holds which row.

use std::collections::HashSet;

use super::cpu::CpuOdds;
use super::dataset::Dataset;
use super::odds::Odds;
use super::updater::Updater;
use crate::comm::Communicator;
use crate::distance;
use crate::error::{Error, Result, error};
use crate::host::{interrupt, memory, parallel};
use crate::random::{KeyedRng, Permutation, mix};

/// The training rows as candidates for centroids. Every method is collective.
#[derive(Clone, Copy)]
pub(super) struct Seeder<'a> {
    pub(super) rows: &'a Dataset,
    pub(super) comm: &'a dyn Communicator,
    /// Whether a row stands for its direction.
    pub(super) spherical: bool,
}

impl Seeder<'_> {
    /// Fills `centroids` with different rows, each drawn in proportion to its weight.
    pub(super) fn random(self, rng: KeyedRng, centroids: &mut [f32]) -> Result<()> {
        if self.has_equal_weights()? {
            let permutation = Permutation::new(rng, self.rows.total);
            return self.fetch(|position| permutation.at(position), centroids);
        }
        let Self { rows, comm, .. } = self;
        let k = centroids.len() / rows.dim;
        // 1 for a row that has not been drawn, and 0 for one that has.
        let mut undrawn = comm.agree(CpuOdds::new(rows, self.spherical, 1.0))?;
        let mut chosen = comm.agree(memory::with_capacity(k, "the start"))?;
        while chosen.len() < k {
            let mut drawn = self.draw(&mut undrawn, rng.branch(chosen.len()), k - chosen.len())?;
            if drawn.is_empty() {
                break;
            }
            drawn.dedup();
            for own in drawn.iter().filter_map(|row| row.checked_sub(rows.first)) {
                if own < rows.len {
                    undrawn.exclude(own);
                }
            }
            chosen.extend(drawn);
        }
        // With fewer than k rows that have weight, those repeat.
        self.fetch(|label| chosen.get(label % chosen.len().max(1)).map_or(0, |&row| row), centroids)
    }

    fn has_equal_weights(self) -> Result<bool> {
        if self.rows.weights.is_none() {
            return Ok(true);
        }
        let scan = || {
            let first = self.rows.weight(0);
            for i in 0..self.rows.len {
                interrupt::check_at(i)?;
                if self.rows.weight(i) != first {
                    return Ok((first, false));
                }
            }
            Ok((first, true))
        };
        let own = if self.rows.len > 0 { scan().map(Some) } else { Ok(None) };
        let all = Vec::from_iter(self.comm.share(own)?.into_iter().flatten());
        Ok(all.iter().all(|&(first, equal)| equal && first == all[0].0))
    }

    /// k-means++: a row's odds are its weight times its squared distance from those chosen so far.
    /// It may spend `spare` bytes on speed.
    pub(super) fn plus_plus(
        self,
        rng: KeyedRng,
        spare: usize,
        centroids: &mut [f32],
    ) -> Result<()> {
        let Self { rows, comm, spherical } = self;
        // The random number that `draw` uses for each centroid.
        let point = |number: usize| rng.branch(number).branch(0).wide();
        if rows.try_plus_plus_on_gpus(comm, spherical, &point, centroids)? {
            return Ok(());
        }
        let odds = &mut *comm.agree(rows.odds(spherical))?;
        comm.agree(odds.prepare(centroids.len() / rows.dim, spare))?;
        for (number, centroid) in centroids.chunks_mut(rows.dim).enumerate() {
            let drawn = self.draw(odds, rng.branch(number), 1)?;
            // If every row is on a centroid already, any will do.
            self.fetch(|_| drawn.first().map_or(0, |&row| row), centroid)?;
            comm.agree(odds.lower(centroid))?;
        }
        Ok(())
    }

    /// Splits other clusters to refill the `empty` ones, and returns how many it refilled.
    ///
    /// An empty cluster's centroid moves onto a row drawn as in k-means++, and so takes the part of
    /// that row's cluster which is nearer to it. Unlike a nudged copy of the cluster's centroid,
    /// this needs no scale, and cannot pick a cluster of identical rows.
    pub(super) fn split(
        self,
        rng: KeyedRng,
        updater: &dyn Updater,
        empty: &[usize],
        centroids: &mut [f32],
    ) -> Result<usize> {
        let dim = self.rows.dim;
        let odds = &mut *self.comm.agree(updater.odds(self.spherical, centroids))?;
        let mut filled = 0;
        loop {
            let drawn = self.draw(odds, rng.branch(filled), empty.len() - filled)?;
            let mut found = self.comm.agree(memory::zeroed(drawn.len() * dim, "new centroids"))?;
            self.fetch(|position| drawn[position], &mut found)?;
            // Equal rows would make a cluster empty again, so another round replaces repeats.
            self.comm.agree(remove_repeats(&mut found, dim))?;
            for (row, &label) in found.chunks(dim).zip(&empty[filled..]) {
                centroids[label * dim..][..dim].copy_from_slice(row);
            }
            filled += found.len() / dim;
            if found.is_empty() || filled == empty.len() {
                return Ok(filled);
            }
            self.comm.agree(odds.lower(&found))?;
        }
    }

    /// The global numbers of the first occurrences of different rows that have weight, unless there
    /// are `k` or more of them. Ordinary data shows that within little more than `k` rows.
    pub(super) fn fewer_distinct_than(self, k: usize) -> Result<Option<Vec<usize>>> {
        let mut seen = HashSet::new();
        let mut firsts = Vec::new();
        let mut scan = || {
            let dim = self.rows.dim;
            let mut buffer = self.rows.buffer()?;
            let most = k.min(self.rows.len);
            reserve_fingerprints(&mut seen, most)?;
            memory::reserve(&mut firsts, most, "the distinct rows")?;
            for range in parallel::ranges(self.rows.len, self.rows.block_rows()) {
                interrupt::check()?;
                let weighted = range.filter(|&i| self.rows.weight(i) != 0.0);
                let values = &mut buffer[..weighted.clone().count() * dim];
                self.rows.copy(weighted.clone(), values)?;
                for (i, row) in weighted.zip(values.chunks_mut(dim)) {
                    self.project(row);
                    let key = fingerprint(row);
                    if seen.insert(key) {
                        firsts.push((key, self.rows.first + i));
                    }
                    if seen.len() == k {
                        return Ok(true);
                    }
                }
            }
            Ok(false)
        };
        if self.comm.share(scan())?.contains(&true) {
            return Ok(None);
        }
        seen.clear();
        let all = self.comm.share(Ok(firsts))?;
        let join = || {
            reserve_fingerprints(&mut seen, k.min(all.iter().map(Vec::len).sum()))?;
            let firsts = all.into_iter().flatten().filter(|first| seen.insert(first.0));
            memory::collect(firsts.take(k).map(|first| first.1), "the distinct rows")
        };
        let firsts = self.comm.agree(join())?;
        Ok((firsts.len() < k).then_some(firsts))
    }

    /// Fills `centroids` with the rows whose global numbers `row_at` gives.
    pub(super) fn fetch(
        self,
        row_at: impl Fn(usize) -> usize + Sync,
        centroids: &mut [f32],
    ) -> Result<()> {
        self.rows.fetch(self.comm, &row_at, centroids)?;
        centroids.chunks_mut(self.rows.dim).for_each(|centroid| self.project(centroid));
        Ok(())
    }

    /// Makes a row fit to be a centroid: of length one if spherical.
    pub(super) fn project(self, row: &mut [f32]) {
        if self.spherical {
            distance::normalise(self.rows.set, row);
        }
    }

    /// The global numbers, ascending, of `count` rows drawn with replacement in proportion to their
    /// odds. Empty if no row has any.
    fn draw(self, odds: &mut dyn Odds, rng: KeyedRng, count: usize) -> Result<Vec<usize>> {
        let largest = self.comm.share(odds.largest())?.into_iter().fold(0, u64::max);
        if largest == 0 {
            return Ok(Vec::new());
        }
        let allocate = || {
            let points: Vec<u128> = memory::with_capacity(count, "random draws")?;
            Ok((points, memory::zeroed::<i64>(count, "random draws")?))
        };
        let allocated = allocate();
        let own = allocated.as_ref().map_err(Error::clone).and_then(|_| odds.total(largest));
        let totals = self.comm.share(own)?;
        let (mut points, mut drawn) = allocated?;
        let total = totals.iter().sum();
        points.extend((0..count).map(|draw| rng.branch(draw).below(total)));
        points.sort_unstable();

        let start: u128 = totals[..self.comm.rank()].iter().sum();
        let end = start + totals[self.comm.rank()];
        let points_before = |bound| points.partition_point(|&point| point < bound);
        let own = points_before(start)..points_before(end);
        let points = &mut points[own.clone()];
        points.iter_mut().for_each(|point| *point -= start);
        self.comm.agree(odds.locate(points, &mut drawn[own]))?;
        self.comm.sum(&mut drawn)?;
        Ok(bytemuck::cast_vec(drawn))
    }
}

fn reserve_fingerprints(seen: &mut HashSet<u128>, count: usize) -> Result<()> {
    let reserved = seen.try_reserve(count);
    reserved.map_err(|_| error!(OutOfMemory, "cannot allocate the fingerprints of {count} rows"))
}

/// Keeps the first of each set of equal rows.
fn remove_repeats(rows: &mut Vec<f32>, dim: usize) -> Result<()> {
    let mut seen = HashSet::new();
    reserve_fingerprints(&mut seen, rows.len() / dim)?;
    for row in parallel::ranges(rows.len(), dim) {
        interrupt::check()?;
        if seen.insert(fingerprint(&rows[row.clone()])) {
            rows.copy_within(row, (seen.len() - 1) * dim);
        }
    }
    rows.truncate(seen.len() * dim);
    Ok(())
}

/// 128 bits that stand for a row's values, with both zeros alike.
pub(crate) fn fingerprint(row: &[f32]) -> u128 {
    let mut a = 1u64;
    let mut b = 2u64;
    for pair in row.chunks(2) {
        let word =
            pair.iter().fold(0, |word, value| word << 32 | u64::from((value + 0.0).to_bits()));
        a = mix(a ^ word);
        b = mix(b.wrapping_add(word).rotate_left(29));
    }
    u128::from(a) << 64 | u128::from(b)
}
