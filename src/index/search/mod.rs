//! Searches an index file where it is mapped.
//!
//! A batch of queries is rotated, finds its lists, and scans them. Every cost has one order of
//! operations and ties go to the lowest id, so results depend on neither threads, instruction sets
//! nor the other queries of a call.

mod best;
mod dense;
mod plan;
mod pq;
mod recall;
mod sifted;
mod stored;
mod tuning;

use std::path::Path;

use best::Best;
use plan::Visit;
pub(super) use tuning::{exact_neighbours, least_nprobe};

use super::faiss::{self, List, Lists};
use super::hnsw::Walker;
use super::model::{Codec, Ivf, Model};
use crate::array::{Array, ArrayMut};
use crate::cluster::input;
use crate::distance::{self, Metric};
use crate::error::{Result, ensure};
use crate::host::mapped_file::MappedFile;
use crate::host::{memory, parallel};
use crate::random::mix;
use crate::simd::{self, InstructionSet};

/// The most results, lists visited, and width of a walk through the graph, for one query.
pub(crate) const MAX_K: usize = 1 << 20;
/// Bounds the working memory: a batch has about this many results, visits and lines of queries.
const ENTRIES_PER_BATCH: usize = 1 << 20;
const MAX_BATCH: usize = 1 << 13;
const QUERIES_PER_TASK: usize = 16;

/// How hard to look. Nothing stands for the file's own setting.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub(crate) nprobe: Option<i64>,
    pub(crate) ef_search: Option<i64>,
}

/// The checked numbers of one call.
#[derive(Clone, Copy)]
struct Widths {
    k: usize,
    nprobe: usize,
    /// At least `nprobe`.
    ef: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Queries<'a> {
    pub(super) set: InstructionSet,
    pub(super) metric: Metric,
    pub(super) dim: usize,
    pub(super) values: &'a [f32],
}

impl<'a> Queries<'a> {
    fn len(self) -> usize {
        self.values.len() / self.dim
    }

    fn get(self, query: u32) -> &'a [f32] {
        &self.values[query as usize * self.dim..][..self.dim]
    }
}

pub(crate) struct Index {
    file: MappedFile,
    pub(crate) model: Model,
    pub(crate) lists: Lists,
    pq: Option<pq::Scanner>,
}

impl Index {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (file, model, lists) = faiss::open(path)?;
        let pq = match &model.ivf {
            Some(Ivf { codec: Codec::Pq(pq), .. }) => Some(pq::Scanner::new(pq, &lists)?),
            _ => None,
        };
        Ok(Self { file, model, lists, pq })
    }

    /// A number that stands for the file's bytes, all of which it reads.
    pub(crate) fn checksum(&self) -> Result<u64> {
        const PIECE: usize = 1 << 20;
        self.file.ensure_unchanged()?;
        let add = |sum: &mut u64, (bytes, number): (&[u8], usize)| {
            *sum =
                sum.wrapping_add(mix(mix(number as u64 + 1) ^ u64::from(crc32fast::hash(bytes))));
            Ok(())
        };
        let pieces = self.file.bytes().chunks(PIECE);
        let numbers = 0..pieces.len();
        let sums = parallel::fold(pieces.zip(numbers), || Ok(0), add)?;
        self.file.ensure_unchanged()?;
        Ok(sums.into_iter().fold(0, u64::wrapping_add))
    }

    /// A number that stands for the file itself on this machine, and for the time of its last write.
    pub(crate) fn file_id(&self) -> u64 {
        let identity = postcard::to_allocvec(&self.file.identity).unwrap_or_default();
        identity.into_iter().fold(0, |id, byte| mix(id ^ u64::from(byte)))
    }

    fn list(&self, list: usize) -> List<'_> {
        self.lists.get(self.file.bytes(), list)
    }

    /// The file's own `nprobe` and `ef_search`, or 0 for one that has no meaning for its kind.
    pub(crate) fn default_effort(&self) -> [usize; 2] {
        self.model.ivf.as_ref().map_or([0, 0], |ivf| {
            let ef = ivf.graph.as_ref().map(|graph| (graph.ef_search as usize).clamp(1, MAX_K));
            [ivf.nprobe.clamp(1, MAX_K), ef.unwrap_or(0)]
        })
    }

    fn widths(&self, k: i64, effort: Effort) -> Result<Widths> {
        let checked = |name, value: i64| {
            let fits = (1..=MAX_K as i64).contains(&value);
            ensure!(fits, InvalidArgument, "{name} is {value}, but must be from 1 to {MAX_K}");
            Ok(value as usize)
        };
        let [nprobe, ef] = self.default_effort();
        let nprobe = effort.nprobe.map_or(Ok(nprobe), |nprobe| checked("nprobe", nprobe))?;
        let ef = effort.ef_search.map_or(Ok(ef), |ef| checked("ef_search", ef))?;
        Ok(Widths { k: checked("k", k)?, nprobe: nprobe.min(self.lists.len()), ef: ef.max(nprobe) })
    }

    /// The queries as checked `f32`.
    fn read_queries(&self, queries: &Array) -> Result<Vec<f32>> {
        let (dim, shape) = (self.model.dim, queries.shape());
        ensure!(
            shape.len() <= 2 && shape.last() == Some(&dim),
            InvalidArgument,
            "queries has shape {shape:?}, but this index needs shape [n, {dim}], or [{dim}] for one"
        );
        input::checked_floats(InstructionSet::chosen()?, queries, dim)
    }

    /// Fills `distances` and `ids`, which are shaped like `queries` but for a last axis of `k`.
    pub(crate) fn search(
        &self,
        queries: &Array,
        k: i64,
        effort: Effort,
        distances: ArrayMut,
        ids: ArrayMut,
    ) -> Result<()> {
        let (widths, values) = (self.widths(k, effort)?, self.read_queries(queries)?);
        let (k, metric) = (widths.k, self.model.metric);
        let shape = [&queries.shape()[..queries.shape().len() - 1], &[k]].concat();
        let distances = distances.into_slice::<f32>(&shape)?;
        let mut outputs = distances.chunks_mut(k).zip(ids.into_slice::<i64>(&shape)?.chunks_mut(k));
        for queries in self.batches(&values, widths)? {
            let tasks = self.find(queries, widths)?.into_iter().zip(&mut outputs);
            let mut tasks = memory::collect(tasks, "the queries' results")?;
            parallel::for_each(tasks.chunks_mut((1 << 12) / k + 1), |tasks| {
                for (best, (distances, ids)) in tasks {
                    let found = best.take().chain(std::iter::repeat((f32::MAX, -1)));
                    for ((distance, slot), (cost, id)) in
                        distances.iter_mut().zip(&mut **ids).zip(found)
                    {
                        // A quantised row's terms can round to a sum just under 0.
                        let cost = if metric == Metric::L2 { cost.max(0.0) } else { cost };
                        (*distance, *slot) = (metric.orient(cost), id);
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn batches<'a>(
        &self,
        values: &'a [f32],
        widths: Widths,
    ) -> Result<impl Iterator<Item = Queries<'a>> + use<'a>> {
        let (set, Model { metric, dim, .. }) = (InstructionSet::chosen()?, &self.model);
        let (metric, dim) = (*metric, *dim);
        let widest = self.model.ivf.as_ref().map_or(dim, |ivf| ivf.inner_dim.max(dim));
        let entries = widths.k + widths.nprobe + widest / simd::LANES;
        let batch = (ENTRIES_PER_BATCH / entries).clamp(1, MAX_BATCH);
        Ok(values.chunks(batch * dim).map(move |values| Queries { set, metric, dim, values }))
    }

    fn find(&self, queries: Queries, widths: Widths) -> Result<Vec<Best>> {
        self.file.ensure_unchanged()?;
        let best = self.scan(queries, widths)?;
        // A lone query is over too soon for a second look to be worth its time.
        if queries.len() > 1 || self.model.ivf.is_none() {
            self.file.ensure_unchanged()?;
        }
        Ok(best)
    }

    fn scan(&self, queries: Queries, widths: Widths) -> Result<Vec<Best>> {
        let Some(ivf) = &self.model.ivf else {
            return dense::exhaust(&self.list(0), queries, widths.k);
        };
        let rotated = ivf.rotation.as_ref().map(|matrix| rotate(queries, matrix)).transpose()?;
        let values = rotated.as_deref().unwrap_or(queries.values);
        let queries = Queries { dim: ivf.inner_dim, values, ..queries };
        let mut visits = probe(ivf, queries, widths)?;
        if ivf.coarse_metric != queries.metric {
            for Visit { query, list, cost } in &mut visits {
                let centroid = ivf.centroid(*list as usize);
                *cost =
                    distance::cost_of(queries.set, queries.metric, queries.get(*query), centroid);
            }
        }
        match &self.pq {
            Some(pq) => pq.scan((self, ivf), queries, &visits, widths.k),
            None => {
                let source = stored::Stored::new(self, ivf);
                dense::scan(&source, queries, visits, widths.k)
            }
        }
    }
}

fn rotate(queries: Queries, matrix: &[f32]) -> Result<Vec<f32>> {
    let Queries { set, dim, values, .. } = queries;
    let inner = matrix.len() / dim;
    let mut rotated = memory::zeroed(queries.len() * inner, "the rotated queries")?;
    let tasks =
        values.chunks(QUERIES_PER_TASK * dim).zip(rotated.chunks_mut(QUERIES_PER_TASK * inner));
    parallel::for_each(tasks, |(values, rotated)| {
        for (query, out) in values.chunks(dim).zip(rotated.chunks_mut(inner)) {
            distance::costs_of_all(set, Metric::InnerProduct, query, matrix, out);
            out.iter_mut().for_each(|cost| *cost = Metric::InnerProduct.orient(*cost));
        }
        Ok(())
    })?;
    Ok(rotated)
}

/// The lists that each query visits, best first. A query's visits are together.
fn probe(ivf: &Ivf, queries: Queries, widths: Widths) -> Result<Vec<Visit>> {
    let Widths { nprobe, ef, .. } = widths;
    let queries = Queries { metric: ivf.coarse_metric, ..queries };
    // A walk as wide as the graph would only be a slow way to try every centroid.
    let Some(graph) = ivf.graph.as_ref().filter(|_| ef < ivf.lists()) else {
        let best = dense::exhaust(&List::of_rows(&ivf.centroids, ivf.inner_dim), queries, nprobe)?;
        let visits = |(best, query): (&Best, u32)| {
            best.take().map(move |(cost, list)| Visit { query, list: list as u32, cost })
        };
        let mut all = memory::with_capacity(queries.len() * nprobe, "the lists to visit")?;
        all.extend(best.iter().zip(0..).flat_map(visits));
        return Ok(all);
    };
    let points = ivf.points(queries.set);
    let tasks = parallel::ranges(queries.len(), (QUERIES_PER_TASK * 16).div_ceil(ef.max(16)));
    let start = || Ok((Walker::new(ivf.lists())?, Vec::new()));
    let states = parallel::fold(tasks, start, |(walker, visits), task| {
        for query in task.start as u32..task.end as u32 {
            let hits = walker.search(graph, points, queries.get(query), ef)?.iter().take(nprobe);
            memory::reserve(visits, hits.len(), "the lists to visit")?;
            visits.extend(hits.map(|hit| Visit { query, list: hit.node(), cost: hit.cost() }));
        }
        Ok(())
    })?;
    let mut all = memory::with_capacity(queries.len() * nprobe, "the lists to visit")?;
    all.extend(states.into_iter().flat_map(|state| state.1));
    Ok(all)
}
