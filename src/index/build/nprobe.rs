//! Chooses how many lists a search visits by default.
//!
//! Some training rows stand for queries. Their exact neighbours among the other rows of the sample
//! are what a visit to all lists would find. The choice is the least number of lists that holds
//! most of those. It costs about as much as one iteration of k-means with 256 centroids.

use super::encode;
use super::input::{self, Floats};
use super::job::{Job, Stage};
use crate::error::Result;
use crate::host::parallel;
use crate::index::hnsw::Cost;
use crate::index::model::{Ivf, Model};
use crate::index::search::{self, Queries};
use crate::random::Shuffle;
use crate::simd::Linear;
use crate::tensor::Tensor;

const QUERIES: usize = 256;
const NEIGHBOURS: usize = 10;
/// The share of the neighbours that the default is to find.
const RECALL: f64 = 0.9;
/// The values of the sample that are in memory at a time.
const BLOCK_VALUES: usize = 1 << 22;

/// For each query, its best rows so far, best first: their costs, and their places in the sample.
type Nearest = Vec<Vec<(f32, usize)>>;

/// A sample of the training rows, as the lists see them.
struct Sample<'a> {
    job: &'a Job<'a>,
    rows: &'a Tensor,
    picks: Vec<usize>,
    rotation: Option<Linear>,
}

/// Collective. `rows` are those that `ivf` was trained on, of which it saw `sample_size` at most.
pub(super) fn choose(
    job: &Job,
    (model, ivf): (&Model, &Ivf),
    rows: &Tensor,
    sample_size: usize,
    seed: u64,
) -> Result<usize> {
    let stream = Stage::Centroids.stream(seed);
    let prepare = || {
        let picks = input::sample(stream.branch(0), rows.len(), sample_size)?;
        let shuffle = Shuffle::new(stream.branch(2), picks.len());
        let asking = Vec::from_iter((0..QUERIES.min(picks.len())).map(|i| shuffle.at(i)));
        let rotation = encode::rotation(job.set, ivf, model.dim)?;
        let sample = Sample { job, rows, picks, rotation };
        let queries = sample.read(asking.len(), |i| asking[i])?;
        Ok((sample, asking, queries))
    };
    let (sample, asking, queries) = job.comm.agree(prepare())?;
    let queries = Queries {
        set: job.set,
        metric: model.metric,
        dim: ivf.inner_dim,
        values: queries.values(),
    };

    let mut nearest: Nearest = vec![Vec::new(); asking.len()];
    for theirs in job.comm.share(sample.search_own_part(queries, &asking))? {
        nearest.iter_mut().zip(theirs).for_each(|(best, more)| keep_best(best, more));
    }
    let measure = || {
        let places = Vec::from_iter(nearest.iter().flatten().map(|&(_, place)| place));
        let neighbours = sample.read(places.len(), |i| places[i])?;
        let mut lists = encode::assign(job.set, ivf, &[], &neighbours)?.into_iter();
        let wanted = nearest.iter().map(|best| Vec::from_iter(lists.by_ref().take(best.len())));
        search::least_nprobe(ivf, queries, &Vec::from_iter(wanted), RECALL)
    };
    job.comm.agree(measure())
}

impl Sample<'_> {
    /// `count` rows, of which row `i` is the one at `place(i)` in the sample.
    fn read(&self, count: usize, place: impl Fn(usize) -> usize + Sync) -> Result<Floats> {
        let picks = &self.picks;
        let pick = |i| picks[place(i)];
        Floats::picked(self.job.set, self.rows, count, pick, self.rotation.as_ref())
    }

    /// Searches this rank's part of the sample. Query `i` is the row at `asking[i]`, which does not
    /// count as its own neighbour.
    fn search_own_part(&self, queries: Queries, asking: &[usize]) -> Result<Nearest> {
        let mut nearest: Nearest = vec![Vec::new(); asking.len()];
        let part = self.job.part(self.picks.len());
        for block in parallel::ranges(part.len(), BLOCK_VALUES.div_ceil(queries.dim)) {
            let first = part.start + block.start;
            let rows = self.read(block.len(), |i| first + i)?;
            let found = search::exact_neighbours(rows.values(), queries, NEIGHBOURS + 1)?;
            for ((best, found), &own) in nearest.iter_mut().zip(found).zip(asking) {
                let found = found.map(|(cost, row)| (cost, first + row as usize));
                keep_best(best, found.filter(|&(_, place)| place != own));
            }
        }
        Ok(nearest)
    }
}

fn keep_best(best: &mut Vec<(f32, usize)>, more: impl IntoIterator<Item = (f32, usize)>) {
    best.extend(more);
    best.sort_unstable_by_key(|&(cost, place)| (Cost::new(cost), place));
    best.truncate(NEIGHBOURS);
}
