//! Searches an index file where it is mapped.
//!
//! A batch of queries is transformed, finds its nearest lists, and scans them. Every cost has one
//! order of operations, and ties go to the lowest id. So results depend on neither threads,
//! instruction sets nor the other queries of a call.
//!
//! - `queries`: a batch of queries, and the parameters of a search.
//! - `coarse`: rotates the queries and chooses their lists.
//! - `disk`: brings those lists from the file into memory.
//! - `tasks` cuts the scans of those lists into parallel tasks, and `top_k` collects the results.
//! - `flat` scans rows that `list_rows` gives as `f32`. `shortlist` is its path for many queries.
//! - `pq` scans product-quantised codes.
//! - `rerank`: orders what a scan has found by exact distances to the rows of a table.
//! - `recall`: compares a search with an exact one.
//! - `tuning`: finds the `nprobe` that reaches a recall, for builds.

mod coarse;
mod disk;
mod flat;
mod list_rows;
mod pq;
mod queries;
mod recall;
mod rerank;
mod shortlist;
mod tasks;
mod top_k;
mod tuning;

use std::path::Path;

use disk::{FlatFileRows, ListPaging};
use list_rows::{IvfLists, IvfRows};
use once_cell::race::OnceBox;
pub use queries::SearchOptions;
use queries::{CheckedParameters, ENTRIES_PER_BATCH};
pub(crate) use queries::{MAX_K, Queries};
use rerank::Reranker;
use tasks::ListVisit;
use top_k::TopK;
pub(super) use tuning::{exact_neighbours, least_nprobe};

use super::cosine::{Normalisation, normalise_rows};
use super::faiss::{self, InvertedLists};
use super::model::{FineQuantizer, Ivf, Model};
use crate::array::{Array, ArrayMut};
use crate::cluster::input;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::distance::Metric;
use crate::distance::{self, CostMetric};
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::MappedFile;
use crate::host::{memory, parallel};
use crate::random::mix;
use crate::simd::{self, InstructionSet};
use crate::table::Table;

const MAX_BATCH: usize = 1 << 13;
/// By default a reranking has this many candidates for each result, and at least so many in all.
const CANDIDATES_PER_RESULT: usize = 4;
const MIN_CANDIDATES: usize = 100;
/// The ids at the end of each list that show whether an index was given ids.
const CHECKED_IDS: usize = 64;
/// The values of queries that one task scales to length one.
const NORMALISED_VALUES: usize = 1 << 16;

/// The checked arguments of one search.
#[derive(Clone, Copy)]
struct SearchPlan<'a> {
    /// The results of each query.
    k: usize,
    /// With a `reranker`, its `k` is the number of candidates.
    scan: CheckedParameters,
    reranker: Option<Reranker<'a>>,
}

/// What an index is. A number that has no meaning for its kind is 0.
///
/// ```
/// # use rowfeed::{Index, IndexBuilderOptions, Tensor};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("rows.index");
/// # let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// # Index::build(&rows, None, "Flat", &path, None, &IndexBuilderOptions::default())?;
/// # let index = Index::open(&path)?;
/// assert_eq!(index.info().spec, "Flat");
/// assert_eq!(index.info().count, 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexInfo {
    /// The Faiss factory string of its kind, such as `IVF1024,PQ32`.
    pub spec: String,
    /// How it compares a query with a row.
    pub metric: Metric,
    /// The values in a row.
    pub dim: usize,
    /// The rows that it holds.
    pub count: usize,
    /// Its inverted lists.
    pub lists: usize,
    /// The bytes that it stores for a row, without the id.
    pub code_bytes: usize,
    /// How many lists a search visits by default.
    pub nprobe: usize,
    /// The default width of a walk through its graph of centroids.
    pub ef_search: usize,
    /// A number that stands for the file on this machine, and for the time of its last write.
    pub file_id: u64,
}

/// An index file in Faiss's format, mapped for searching. Any number of threads may search it at
/// once.
///
/// ```
/// use rowfeed::{Index, IndexBuilderOptions, SearchOptions, Stream, Tensor};
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("rows.index");
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// Index::build(&rows, None, "Flat", &path, None, &IndexBuilderOptions::default())?;
/// let index = Index::open(&path)?;
///
/// let mut distances = [0.0f32; 2];
/// let mut ids = [0i64; 2];
/// let options = SearchOptions::default();
/// index.search(&[9.0f32], 2, options, &mut distances, &mut ids, Stream::default())?;
/// assert_eq!(ids, [2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Index {
    file: MappedFile,
    model: Model,
    lists: InvertedLists,
    paging: ListPaging,
    pq: Option<pq::PqScanner>,
    /// Found by the first reranking. It has no lock, so a fork cannot catch it held.
    has_row_numbers: OnceBox<bool>,
}

impl Index {
    /// Maps an index file, which rowfeed or Faiss has written.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (file, model, lists) = faiss::open(path.as_ref())?;
        let pq = match &model.ivf {
            Some(Ivf { fine_quantizer: FineQuantizer::Pq(pq), .. }) => {
                Some(pq::PqScanner::new(pq, &lists)?)
            }
            _ => None,
        };
        let paging = ListPaging::new(&lists)?;
        Ok(Self { file, model, lists, paging, pq, has_row_numbers: OnceBox::new() })
    }

    /// A number that stands for the file's bytes, all of which it reads.
    pub fn checksum(&self) -> Result<u64> {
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

    /// A number that stands for the file itself on this machine, and for the time of its last
    /// write.
    fn file_id(&self) -> u64 {
        let identity = postcard::to_allocvec(&self.file.identity).unwrap_or_default();
        identity.into_iter().fold(0, |id, byte| mix(id ^ u64::from(byte)))
    }

    /// The file's own, or 0 for `Flat`.
    fn default_nprobe(&self) -> usize {
        self.model.ivf.as_ref().map_or(0, |ivf| ivf.nprobe.clamp(1, MAX_K))
    }

    /// The file's own, or 0 if it has no graph.
    fn default_ef_search(&self) -> usize {
        let graph = self.model.ivf.as_ref().and_then(|ivf| ivf.graph.as_ref());
        graph.map_or(0, |graph| (graph.ef_search as usize).clamp(1, MAX_K))
    }

    /// What the index is.
    pub fn info(&self) -> IndexInfo {
        IndexInfo {
            spec: self.model.spec().to_string(),
            metric: Metric::of(self.model.metric, self.model.normalisation),
            dim: self.model.dim,
            count: self.lists.rows(),
            lists: self.model.ivf.as_ref().map_or(0, Ivf::lists),
            code_bytes: self.model.code_size(),
            nprobe: self.default_nprobe(),
            ef_search: self.default_ef_search(),
            file_id: self.file_id(),
        }
    }

    /// Whether the ids look like those of rows that were numbered as they came. Such ids ascend in
    /// every list, and stay under their count.
    fn has_row_numbers(&self) -> Result<bool> {
        if let Some(&known) = self.has_row_numbers.get() {
            return Ok(known);
        }
        self.file.ensure_unchanged()?;
        let count = self.lists.rows() as i64;
        let is_numbered = |list: usize| {
            let list = self.lists.get(self.file.bytes(), list);
            let last = list.len.saturating_sub(CHECKED_IDS)..list.len;
            let mut ids = last.map(|row| list.id(row));
            ids.clone().is_sorted() && ids.all(|id| (0..count).contains(&id))
        };
        let found = (0..self.lists.len()).all(is_numbered);
        Ok(*self.has_row_numbers.get_or_init(|| Box::new(found)))
    }

    /// Fails if the index's ids are unlikely to be row numbers of a `table` that has no ids. Such a
    /// table is either the rows that the index numbered, or a longer one whose numbers it was given.
    fn ensure_ids_match(&self, table: &Table) -> Result<()> {
        if table.has_integer_ids() {
            return Ok(());
        }
        let count = self.lists.rows();
        let rows = table.len();
        ensure!(
            rows != count || self.has_row_numbers()?,
            BadId,
            "the index has ids of its own, but the {count} rows of rerank have none; pass them as \
             a store with their ids, or on the command line add --ids"
        );
        ensure!(
            rows <= count || count == 0 || !self.has_row_numbers()?,
            BadId,
            "the index has numbered its {count} rows, but rerank has {rows}; pass just the rows \
             that the index was built from"
        );
        Ok(())
    }

    fn plan<'a>(&self, k: i64, parameters: SearchOptions<'a>) -> Result<SearchPlan<'a>> {
        let checked = |name, value: i64| {
            let fits = (1..=MAX_K as i64).contains(&value);
            ensure!(fits, InvalidArgument, "{name} is {value}, but must be from 1 to {MAX_K}");
            Ok(value as usize)
        };
        let nprobe = match parameters.nprobe {
            Some(nprobe) => checked("nprobe", nprobe)?,
            None => self.default_nprobe(),
        };
        let ef = match parameters.ef_search {
            Some(ef) => checked("ef_search", ef)?,
            None => self.default_ef_search(),
        };
        let k = checked("k", k)?;
        let reranker =
            parameters.rerank.map(|rows| Reranker::new(rows, &self.model)).transpose()?;
        if let Some(table) = parameters.rerank {
            self.ensure_ids_match(table)?;
        }
        let candidates = match (reranker, parameters.candidates) {
            (None, None) => k,
            (Some(_), None) => (CANDIDATES_PER_RESULT * k).clamp(MIN_CANDIDATES, MAX_K),
            (Some(_), Some(count)) => checked("candidates", count)?,
            (None, Some(count)) => {
                return Err(error!(
                    InvalidArgument,
                    "candidates is {count}, but there is no table to rerank them by; pass rerank too"
                ));
            }
        };
        ensure!(
            candidates >= k,
            InvalidArgument,
            "candidates is {candidates}, but must be at least k, which is {k}"
        );
        let scan = CheckedParameters {
            k: candidates,
            nprobe: nprobe.min(self.lists.len()),
            ef: ef.max(nprobe),
        };
        Ok(SearchPlan { k, scan, reranker })
    }

    /// The queries as checked `f32`, and at length one if the index compares them so.
    fn read_queries(&self, queries: &Array) -> Result<Vec<f32>> {
        let dim = self.model.dim;
        let shape = queries.shape();
        ensure!(
            shape.len() <= 2 && shape.last() == Some(&dim),
            InvalidArgument,
            "queries has shape {shape:?}, but this index needs shape [n, {dim}], or [{dim}] for one"
        );
        let set = InstructionSet::chosen()?;
        let mut values = input::checked_floats(set, queries, dim)?;
        if self.model.normalises() {
            parallel::for_each(
                values.chunks_mut(NORMALISED_VALUES.next_multiple_of(dim)),
                |rows| {
                    normalise_rows(set, rows, dim);
                    Ok(())
                },
            )?;
        }
        Ok(values)
    }

    /// Finds the `k` nearest rows of each query, best first. `queries` has the shape `[n, dim]`, or
    /// `[dim]` for one.
    ///
    /// `distances`, of `f32`, and `ids`, of `i64`, get `k` values for each query. Where fewer rows
    /// are found, the id is -1.
    pub fn search<'a>(
        &self,
        queries: impl Into<Input<'a>>,
        k: i64,
        options: SearchOptions,
        distances: impl Into<Output<'a>>,
        ids: impl Into<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let queries = queries.into().named("queries").to_host(stream)?;
        let mut distances = distances.into().named("distances").staged(stream)?;
        let mut ids = ids.into().named("ids").staged(stream)?;
        self.search_on_host(queries.array(), k, options, distances.array(), ids.array())?;
        distances.deliver()?;
        ids.deliver()
    }

    pub(crate) fn search_on_host(
        &self,
        queries: &Array,
        k: i64,
        parameters: SearchOptions,
        distances: ArrayMut,
        ids: ArrayMut,
    ) -> Result<()> {
        let plan = self.plan(k, parameters)?;
        if let Some(table) = parameters.rerank {
            for output in [&distances, &ids] {
                let span = output.span();
                table.ensure_apart(span.start as u64..span.end as u64, output.name())?;
            }
        }
        let values = self.read_queries(queries)?;
        let k = plan.k;
        let metric = self.model.metric;
        let shape = [&queries.shape()[..queries.shape().len() - 1], &[k]].concat();
        let distances = distances.into_slice::<f32>(&shape)?;
        let mut outputs = distances.chunks_mut(k).zip(ids.into_slice::<i64>(&shape)?.chunks_mut(k));
        for queries in self.batches(&values, plan.scan)? {
            let tasks = self.find(queries, plan)?.into_iter().zip(&mut outputs);
            let mut tasks = memory::collect(tasks, "the queries' results")?;
            parallel::for_each(tasks.chunks_mut((1 << 12) / k + 1), |tasks| {
                for (best, (distances, ids)) in tasks {
                    let found = best.take().chain(std::iter::repeat((f32::MAX, -1)));
                    for ((distance, slot), (cost, id)) in
                        distances.iter_mut().zip(&mut **ids).zip(found)
                    {
                        // A quantised row's terms can round to a sum just under 0.
                        let cost = if metric == CostMetric::L2 { cost.max(0.0) } else { cost };
                        *distance = metric.orient(cost);
                        *slot = id;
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
        checked: CheckedParameters,
    ) -> Result<impl Iterator<Item = Queries<'a>> + use<'a>> {
        let set = InstructionSet::chosen()?;
        let Model { metric, dim, .. } = self.model;
        let widest = self.model.ivf.as_ref().map_or(dim, |ivf| ivf.inner_dim.max(dim));
        let entries = checked.k + checked.nprobe + widest / simd::LANES;
        let batch = (ENTRIES_PER_BATCH / entries).clamp(1, MAX_BATCH);
        Ok(values.chunks(batch * dim).map(move |values| Queries { set, metric, dim, values }))
    }

    fn find(&self, queries: Queries, plan: SearchPlan) -> Result<Vec<TopK>> {
        self.file.ensure_unchanged()?;
        let best = self.scan(queries, plan.scan)?;
        // A lone query is over too soon for a second look to be worth its time.
        if queries.len() > 1 || self.model.ivf.is_none() {
            self.file.ensure_unchanged()?;
        }
        match plan.reranker {
            Some(reranker) => reranker.rerank(queries, best, plan.k),
            None => Ok(best),
        }
    }

    fn scan(&self, queries: Queries, checked: CheckedParameters) -> Result<Vec<TopK>> {
        let Some(ivf) = &self.model.ivf else {
            let rows = FlatFileRows::new(&self.file, &self.lists, &self.model);
            return flat::search_all(&rows, queries, checked.k);
        };
        let mut rotated = match &ivf.rotation {
            Some(matrix) => Some(coarse::rotate(queries, matrix)?),
            None => None,
        };
        if let (Some(rotated), Normalisation::AfterRotation) =
            (&mut rotated, self.model.normalisation)
        {
            normalise_rows(queries.set, rotated, ivf.inner_dim);
        }
        let values = rotated.as_deref().unwrap_or(queries.values);
        let queries = Queries { dim: ivf.inner_dim, values, ..queries };
        let mut visits = coarse::probe(ivf, queries, checked)?;
        if ivf.coarse_metric != queries.metric {
            for ListVisit { query, list, cost } in &mut visits {
                let centroid = ivf.centroid(*list as usize);
                *cost =
                    distance::cost_of(queries.set, queries.metric, queries.get(*query), centroid);
            }
        }
        let file = self.paging.bring(&self.file, &self.lists, &visits)?;
        let lists = IvfLists { ivf, lists: &self.lists, file };
        match &self.pq {
            Some(pq) => pq.scan(lists, queries, &visits, checked.k),
            None => flat::scan(&IvfRows::new(lists), queries, visits, checked.k),
        }
    }
}
