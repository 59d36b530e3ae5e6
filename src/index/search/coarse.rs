//! The first steps of an IVF search: rotates the queries, and finds the `nprobe` lists of each.
//!
//! Faiss calls this the coarse quantizer. It searches the graph if the index has one, and otherwise
//! compares each query with every centroid.

use super::flat;
use super::queries::{CheckedParameters, Queries};
use super::tasks::ListVisit;
use super::top_k::TopK;
use crate::distance::{self, CostMetric};
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::index::faiss::InvertedList;
use crate::index::hnsw::HnswSearcher;
use crate::index::model::Ivf;

const QUERIES_PER_TASK: usize = 16;

pub(super) fn rotate(queries: Queries, matrix: &[f32]) -> Result<Vec<f32>> {
    let Queries { set, dim, values, .. } = queries;
    let inner = matrix.len() / dim;
    let mut rotated = memory::zeroed(queries.len() * inner, "the rotated queries")?;
    let tasks =
        values.chunks(QUERIES_PER_TASK * dim).zip(rotated.chunks_mut(QUERIES_PER_TASK * inner));
    parallel::for_each(tasks, |(values, rotated)| {
        for (query, out) in values.chunks(dim).zip(rotated.chunks_mut(inner)) {
            distance::costs_of_all(set, CostMetric::InnerProduct, query, matrix, out);
            out.iter_mut().for_each(|cost| *cost = CostMetric::InnerProduct.orient(*cost));
        }
        Ok(())
    })?;
    Ok(rotated)
}

/// The lists that each query visits, best first. A query's visits are together.
pub(super) fn probe(
    ivf: &Ivf,
    queries: Queries,
    checked: CheckedParameters,
) -> Result<Vec<ListVisit>> {
    let CheckedParameters { nprobe, ef, .. } = checked;
    let queries = Queries { metric: ivf.coarse_metric, ..queries };
    // A walk as wide as the graph would only be a slow way to try every centroid.
    let Some(graph) = ivf.graph.as_ref().filter(|_| ef < ivf.lists()) else {
        let best = flat::search_all(
            &InvertedList::of_rows(&ivf.centroids, ivf.inner_dim),
            queries,
            nprobe,
        )?;
        let visits = |(best, query): (&TopK, u32)| {
            best.take().map(move |(cost, list)| ListVisit { query, list: list as u32, cost })
        };
        let mut all = memory::with_capacity(queries.len() * nprobe, "the lists to visit")?;
        all.extend(best.iter().zip(0..).flat_map(visits));
        return Ok(all);
    };
    let points = ivf.points(queries.set);
    let tasks = parallel::ranges(queries.len(), (QUERIES_PER_TASK * 16).div_ceil(ef.max(16)));
    let start = || Ok((HnswSearcher::new(ivf.lists())?, Vec::new()));
    let states = parallel::fold(tasks, start, |(searcher, visits), task| {
        for query in task.start as u32..task.end as u32 {
            let hits = searcher.search(graph, points, queries.get(query), ef)?.iter().take(nprobe);
            memory::reserve(visits, hits.len(), "the lists to visit")?;
            visits.extend(hits.map(|hit| ListVisit { query, list: hit.node(), cost: hit.cost() }));
        }
        Ok(())
    })?;
    let mut all = memory::with_capacity(queries.len() * nprobe, "the lists to visit")?;
    all.extend(states.into_iter().flat_map(|state| state.1));
    Ok(all)
}
