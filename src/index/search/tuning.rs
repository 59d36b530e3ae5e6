//! What a build needs from the search to choose its default `nprobe`.
//!
//! Given the lists that hold each query's true neighbours, it doubles `nprobe` until the queries
//! visit enough of them, and reads the least sufficient `nprobe` from the order of the visits.

use super::coarse::probe;
use super::flat;
use super::queries::{CheckedParameters, ENTRIES_PER_BATCH, MAX_K, Queries};
use crate::error::Result;
use crate::index::faiss::InvertedList;
use crate::index::model::Ivf;

/// The lists that the first try visits.
const FIRST_TRY: usize = 16;

/// For each query, the costs and the numbers of the best `k` of `rows`, best first.
pub(crate) fn exact_neighbours(
    rows: &[f32],
    queries: Queries,
    k: usize,
) -> Result<impl Iterator<Item = impl Iterator<Item = (f32, i64)> + use<>> + use<>> {
    let best = flat::search_all(&InvertedList::of_rows(rows, queries.dim), queries, k)?;
    Ok(best.into_iter().map(|best| best.take()))
}

/// The least `nprobe` at which the queries, which are rotated already, visit the share `recall` of
/// their `wanted` lists. A list counts as often as it is named.
pub(crate) fn least_nprobe(
    ivf: &Ivf,
    queries: Queries,
    wanted: &[Vec<u32>],
    recall: f64,
) -> Result<usize> {
    let total: usize = wanted.iter().map(Vec::len).sum();
    let Some(last) = ((recall * total as f64).ceil() as usize).checked_sub(1) else { return Ok(1) };
    let needed = |nprobe| Ok(ranks(ivf, queries, wanted, nprobe)?.get(last).map(|rank| rank + 1));
    let most = ivf.lists().min(MAX_K);
    let mut enough = FIRST_TRY.min(most);
    let mut nprobe = loop {
        match needed(enough)? {
            Some(nprobe) => break nprobe,
            None if enough == most => return Ok(most),
            None => enough = most.min(2 * enough),
        }
    };
    // A narrower walk through a graph may miss lists that the wider one found.
    while ivf.graph.is_some() && nprobe < enough && needed(nprobe)?.is_none() {
        nprobe = enough.min(nprobe + 1 + nprobe / 32);
    }
    Ok(nprobe)
}

/// For each wanted list that its query visits, how many it visits earlier. Ascending.
fn ranks(ivf: &Ivf, queries: Queries, wanted: &[Vec<u32>], nprobe: usize) -> Result<Vec<usize>> {
    let ef = ivf.graph.as_ref().map_or(0, |graph| graph.ef_search as usize).max(nprobe);
    let batch = ENTRIES_PER_BATCH.div_ceil(nprobe);
    let mut ranks = Vec::new();
    for (values, wanted) in queries.values.chunks(batch * queries.dim).zip(wanted.chunks(batch)) {
        let visits =
            probe(ivf, Queries { values, ..queries }, CheckedParameters { k: 1, nprobe, ef })?;
        for visits in visits.chunk_by(|a, b| a.query == b.query) {
            let rank = |list: &u32| visits.iter().position(|visit| visit.list == *list);
            ranks.extend(wanted[visits[0].query as usize].iter().filter_map(rank));
        }
    }
    ranks.sort_unstable();
    Ok(ranks)
}
