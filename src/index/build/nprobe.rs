//! Chooses how many lists a search visits by default.
//!
//! Some training rows stand for queries. Their neighbours among the other rows of the sample are
//! what a visit to all lists would find. The choice is the least number of lists that holds most of
//! those. A row's copies do not count as its neighbours, since a new query has none.
//! The choice costs about as much as one iteration of k-means with 256 centroids.
//!
//! PQ codes change which rows are nearest. Encoding the whole sample would take too long, so only
//! each query's nearest candidates are encoded, and ranked again as a search would rank them.

use std::collections::BTreeSet;

use super::context::BuildContext;
use super::encode::BlockEncoder;
use super::input::{self, FloatRows};
use super::stage::BuildStage;
use super::transform::RowTransform;
use crate::distance;
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::index::cosine::is_zero;
use crate::index::hnsw::OrderedCost;
use crate::index::model::{FineQuantizer, Ivf, Model};
use crate::index::search::{self, Queries};
use crate::random::Permutation;
use crate::table::Tensor;

const QUERIES: usize = 256;
const NEIGHBOURS: usize = 10;
const PQ_CANDIDATES: usize = 50;
/// The share of the neighbours that the default is to find.
const RECALL: f64 = 0.9;
/// The sample is searched in blocks of this many values, or of this many rows for each candidate if
/// that is more: the search of a shorter block can rule out too few.
const BLOCK_VALUES: usize = 1 << 22;
const BLOCK_ROWS_PER_CANDIDATE: usize = 320;

/// For each query, its best rows so far, best first: their costs, and their places in the sample.
type Candidates = Vec<Vec<(f32, usize)>>;

/// A sample of the training rows, as the lists see them.
struct NprobeSample<'a> {
    context: &'a BuildContext<'a>,
    rows: &'a Tensor,
    picks: Vec<usize>,
    transform: Option<RowTransform>,
    /// How many of its nearest rows a query keeps.
    candidates: usize,
}

/// Collective. `rows` are those that `ivf` was trained on, of which it saw `sample_size` at most.
pub(super) fn choose(
    context: &BuildContext,
    model: &Model,
    ivf: &Ivf,
    rows: &Tensor,
    sample_size: usize,
    seed: u64,
) -> Result<usize> {
    let rng = BuildStage::Centroids.rng(seed);
    let prepare = || {
        let picks = input::sample(rng.branch(0), rows.len(), sample_size)?;
        let shuffle = Permutation::new(rng.branch(2), picks.len());
        let query_places = Vec::from_iter((0..QUERIES.min(picks.len())).map(|i| shuffle.at(i)));
        let transform = RowTransform::of_model(context.set, model)?;
        let candidates =
            if let FineQuantizer::Pq(_) = ivf.fine_quantizer { PQ_CANDIDATES } else { NEIGHBOURS };
        let sample = NprobeSample { context, rows, picks, transform, candidates };
        let queries = sample.read(query_places.len(), |i| query_places[i])?;
        Ok((sample, query_places, queries))
    };
    let (sample, query_places, queries) = context.comm.agree(prepare())?;
    let queries = Queries {
        set: context.set,
        metric: model.metric,
        dim: ivf.inner_dim,
        values: queries.values(),
    };

    let mut nearest = context.comm.agree(sample.search_queries(queries, &query_places))?;
    for theirs in context.comm.share(sample.search_own_part(queries))? {
        nearest
            .iter_mut()
            .zip(theirs)
            .for_each(|(best, more)| keep_best(best, more, sample.candidates));
    }
    let wanted = sample.lists_of_neighbours(model, ivf, queries, nearest);
    context
        .comm
        .agree(wanted.and_then(|wanted| search::least_nprobe(ivf, queries, &wanted, RECALL)))
}

impl NprobeSample<'_> {
    /// `count` rows, of which row `i` is the one at `place(i)` in the sample.
    fn read(&self, count: usize, place: impl Fn(usize) -> usize + Sync) -> Result<FloatRows> {
        let picks = &self.picks;
        let pick = |i| picks[place(i)];
        FloatRows::picked(self.rows, count, pick, self.transform.as_ref())
    }

    /// Searches the queries themselves, of which query `i` is the row at `query_places[i]`.
    fn search_queries(&self, queries: Queries, query_places: &[usize]) -> Result<Candidates> {
        let rows = Vec::from_iter(queries.values.chunks(queries.dim).map(bytes));
        let found = search::exact_neighbours(queries.values, queries, query_places.len())?;
        let mut nearest: Candidates = vec![Vec::new(); query_places.len()];
        for ((best, found), own) in nearest.iter_mut().zip(found).zip(&rows) {
            let others = found.filter(|&(_, row)| rows[row as usize] != *own);
            keep_best(
                best,
                others.map(|(cost, row)| (cost, query_places[row as usize])),
                self.candidates,
            );
        }
        Ok(nearest)
    }

    /// Searches this rank's part of the sample, without the queries and their copies.
    fn search_own_part(&self, queries: Queries) -> Result<Candidates> {
        let dim = queries.dim;
        // Comparing two rows stops at their first difference, where a hash would read all.
        let asked = BTreeSet::from_iter(queries.values.chunks(dim).map(bytes));
        let mut nearest: Candidates = vec![Vec::new(); queries.values.len() / dim];
        let part = self.context.part(self.picks.len());
        let step = (BLOCK_VALUES / dim).max(BLOCK_ROWS_PER_CANDIDATE * self.candidates);
        let mut buffer = memory::zeroed(step.min(part.len()) * dim, "a block of rows")?;
        for block in parallel::ranges(part.len(), step) {
            let first = part.start + block.start;
            let picks = &self.picks[first..];
            let values = &mut buffer[..block.len() * dim];
            input::gather(self.rows, |i| picks[i], self.transform.as_ref(), values)?;
            let mut places = memory::with_capacity(block.len(), "a block of rows")?;
            for i in 0..block.len() {
                let row = i * dim..(i + 1) * dim;
                if !asked.contains(bytes(&values[row.clone()])) {
                    values.copy_within(row, places.len() * dim);
                    places.push(first + i);
                }
            }
            let others = &values[..places.len() * dim];
            let found = search::exact_neighbours(others, queries, self.candidates)?;
            for (best, found) in nearest.iter_mut().zip(found) {
                let found = found.map(|(cost, row)| (cost, places[row as usize]));
                keep_best(best, found, self.candidates);
            }
        }
        Ok(nearest)
    }

    /// For each query, the lists of the candidates that a search of all lists would rank best.
    fn lists_of_neighbours(
        &self,
        model: &Model,
        ivf: &Ivf,
        queries: Queries,
        nearest: Candidates,
    ) -> Result<Vec<Vec<u32>>> {
        let set = self.context.set;
        let places = nearest.iter().flatten().map(|&(_, place)| place);
        let mut places = memory::collect(places, "the candidates")?;
        places.sort_unstable();
        places.dedup();
        let picks = &self.picks;
        let rows = FloatRows::picked(self.rows, places.len(), |i| picks[places[i]], None)?;
        let encoder = BlockEncoder::new(set, model, Vec::new())?;
        let encoded = encoder.encode(rows.tensor(), &|i| picks[places[i]])?;
        let position = |place| places.partition_point(|&other| other < place);
        let mut decoded = memory::zeroed(ivf.inner_dim, "a row")?;
        let mut lists = Vec::new();
        for (query, mut best) in queries.values.chunks(queries.dim).zip(nearest) {
            // It has no direction, so no row is nearer to it than another.
            if model.normalises() && is_zero(query) {
                best.clear();
            }
            if let FineQuantizer::Pq(pq) = &ivf.fine_quantizer {
                for (cost, place) in &mut best {
                    encoded.decode_pq(ivf, pq, position(*place), &mut decoded);
                    *cost = distance::cost_of(set, queries.metric, query, &decoded);
                }
                keep_best(&mut best, [], NEIGHBOURS);
            }
            lists.push(Vec::from_iter(
                best.iter().map(|&(_, place)| encoded.lists[position(place)]),
            ));
        }
        Ok(lists)
    }
}

fn bytes(row: &[f32]) -> &[u8] {
    bytemuck::cast_slice(row)
}

fn keep_best(
    best: &mut Vec<(f32, usize)>,
    more: impl IntoIterator<Item = (f32, usize)>,
    count: usize,
) {
    best.extend(more);
    best.sort_unstable_by_key(|&(cost, place)| (OrderedCost::new(cost), place));
    best.truncate(count);
}
