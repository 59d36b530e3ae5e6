//! Fits the clusters to a uniform sample of all ranks' rows.
//!
//! They only have to part the rows about evenly, so a small sample and a few iterations will do.

use super::rows::ComparedRows;
use crate::array::Array;
use crate::cluster::kmeans::KMeans;
use crate::cluster::options::{Init, KMeansOptions};
use crate::comm::Communicator;
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::random::{KeyedRng, Permutation, Purpose};
use crate::table::Tensor;

const ROWS_PER_CENTROID: usize = 32;
const ITERATIONS: i64 = 4;

/// At least two clusters, the same on every rank.
pub(super) struct Clusters {
    pub(super) centroids: Vec<f32>,
    /// The row that each centroid started from. No two are duplicates.
    pub(super) start: Vec<f32>,
}

pub(super) struct Sample {
    /// This rank's part.
    values: Vec<f32>,
    dim: usize,
    /// Some of the whole sample, the same on every rank: the rows that k-means may start from.
    pub(super) start: Vec<f32>,
}

impl Sample {
    /// Collective. There are at least as many rows as `clusters`.
    pub(super) fn draw(
        rows: &ComparedRows,
        clusters: usize,
        seed: u64,
        comm: &dyn Communicator,
    ) -> Result<Self> {
        let dim = rows.dim;
        let shuffle = Permutation::new(KeyedRng::new(seed, Purpose::Sample), rows.total);
        let count = rows.total.min(clusters * ROWS_PER_CENTROID);
        let values = comm.agree(read_own(rows, (0..count).map(|i| shuffle.at(i))))?;
        let mut start = comm.agree(memory::zeroed(clusters * dim, "centroids"))?;
        rows.fetch(comm, &|i| shuffle.at(i), &mut start)?;
        rows.scale(&mut start);
        keep_comparable(rows, &mut start);
        Ok(Self { values, dim, start })
    }

    /// Collective. A cluster for each row of `start`, or none if that makes fewer than two.
    pub(super) fn fit(
        self,
        start: Vec<f32>,
        seed: u64,
        comm: &dyn Communicator,
    ) -> Result<Option<Clusters>> {
        let k = start.len() / self.dim;
        if k <= 1 {
            return Ok(None);
        }
        let init = Init::Centroids(Array::from_slice("centroids", &start, &[k, self.dim]));
        let options =
            KMeansOptions { iterations: ITERATIONS, seed, init, ..KMeansOptions::DEFAULT };
        let table = comm.agree(Tensor::from_vec(self.values, self.dim))?;
        let centroids = KMeans::fit(table, k as i64, &options, comm, &mut |_| true)?.centroids;
        Ok(Some(Clusters { centroids, start }))
    }
}

/// Those of the rows with these global numbers that this rank has, in row order.
fn read_own(rows: &ComparedRows, drawn: impl Iterator<Item = usize>) -> Result<Vec<f32>> {
    let own = drawn.filter_map(|row| row.checked_sub(rows.first).filter(|&row| row < rows.len));
    let mut own = memory::collect(own, "the sample")?;
    own.sort_unstable();
    let mut values = memory::zeroed(own.len() * rows.dim, "the sample")?;
    let block = rows.block_rows();
    let tasks = own.chunks(block).zip(values.chunks_mut(block * rows.dim));
    rows.while_unchanged(|| parallel::for_each(tasks, |(own, out)| rows.read(own, out)))?;
    keep_comparable(rows, &mut values);
    Ok(values)
}

fn keep_comparable(rows: &ComparedRows, values: &mut Vec<f32>) {
    let mut end = 0;
    for row in parallel::ranges(values.len(), rows.dim) {
        if rows.is_comparable(&values[row.clone()]) {
            if end < row.start {
                values.copy_within(row, end);
            }
            end += rows.dim;
        }
    }
    values.truncate(end);
}
