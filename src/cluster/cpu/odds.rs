//! The distances that seeding draws by. They are to few centroids, so nothing is shortlisted.

use crate::cluster::rows::RankRows;
use crate::distance::{self, Metric};
use crate::error::Result;
use crate::host::parallel;

/// Lowers each row's entry of `min_distances` to its squared distance from the nearest of
/// `centroids`, or with `labels` from its own. If `spherical`, a row stands for its direction.
pub(in crate::cluster) fn lower_min_distances(
    rows: &RankRows,
    spherical: bool,
    centroids: &[f32],
    labels: Option<&[u32]>,
    min_distances: &mut [f32],
) -> Result<()> {
    let RankRows { set, dim, .. } = *rows;
    let per_row = if labels.is_some() { 1 } else { centroids.len() / dim };
    let block = rows.block_rows().div_ceil(per_row.div_ceil(256));
    let tasks = parallel::ranges(rows.len, block).zip(min_distances.chunks_mut(block));
    let start = || rows.buffer();
    parallel::fold(tasks, start, |buffer, (range, min_distances)| {
        let values = if spherical {
            let values = &mut buffer[..range.len() * dim];
            rows.copy_range(range.clone(), values)?;
            values.chunks_mut(dim).for_each(|row| distance::normalise(set, row));
            values
        } else {
            rows.block(range.clone(), buffer)?
        };
        for ((i, row), least) in range.zip(values.chunks(dim)).zip(min_distances) {
            let first = labels.map_or(0, |labels| labels[i] as usize);
            for centroid in centroids[first * dim..][..per_row * dim].chunks(dim) {
                *least = least.min(distance::cost_of(set, Metric::L2, row, centroid));
            }
        }
        Ok(())
    })?;
    Ok(())
}
