//! The distances that seeding draws by. A kernel finds them, and the host keeps the least.

use super::arguments::{self, ClusterKernel};
use super::distribution::{RowDistribution, chunk_rows};
use super::workspace::Workspace;
use crate::cluster::rows::RankRows;
use crate::error::Result;
use crate::host::{memory, parallel};

/// Distances that come back to the host at a time.
const DOWNLOAD_ROWS: usize = 1 << 20;

/// As `cpu::lower_min_distances`.
pub(in crate::cluster) fn lower_min_distances(
    rows: &RankRows,
    distribution: &RowDistribution,
    spherical: bool,
    centroids: &[f32],
    labels: Option<&[u32]>,
    min_distances: &mut [f32],
) -> Result<()> {
    let count = centroids.len() / rows.dim;
    let mut workspaces = Vec::new();
    for share in &distribution.shares {
        let bytes = [size_of_val(centroids), labels.map_or(0, |_| 4 * share.len), 4 * share.len];
        let (workspace, arrays) = Workspace::new(share, bytes, "seeding")?;
        workspace.write(arrays[0], centroids)?;
        if let Some(labels) = labels {
            share
                .parts(arrays[1])
                .try_for_each(|(range, to)| workspace.write(to, &labels[range]))?;
        }
        workspaces.push((workspace, arrays));
    }
    // Without tiles, a pair costs many times what it does in an assignment.
    let most = chunk_rows(rows, 32 * labels.map_or(count, |_| 1));
    distribution.for_each_chunk(rows, most, &mut |context, chunk| {
        let [centroids, own, min_distances] = workspaces[chunk.share].1;
        let args = arguments::MinDistancesArgs {
            rows: chunk.rows,
            centroids,
            count: count as u64,
            labels: labels.map_or(0, |_| chunk.part(own)),
            spherical: spherical.into(),
            min_distances: chunk.part(min_distances),
        };
        let blocks = arguments::blocks(context, chunk.rows.count as usize);
        context.launch(ClusterKernel::MinDistances.kernel(), blocks, &args, chunk.stream)
    })?;
    let mut found: Vec<f32> = memory::zeroed(DOWNLOAD_ROWS.min(rows.len), "distances")?;
    for (share, (workspace, [.., array])) in distribution.shares.iter().zip(&workspaces) {
        for (range, from) in share.parts(*array) {
            for batch in parallel::ranges(range.len(), DOWNLOAD_ROWS) {
                workspace.read(from + 4 * batch.start as u64, &mut found[..batch.len()])?;
                for (least, found) in min_distances[range.clone()][batch].iter_mut().zip(&found) {
                    *least = least.min(*found);
                }
            }
        }
    }
    Ok(())
}
