//! Evens out the clusters of a hierarchical fit: the centroids of the lightest go to halve the
//! heaviest. Each such pair becomes two centroids on either side of the heavy cluster's old one.

use super::engine::Engine;
use super::seeding::Seeder;
use crate::distance;
use crate::error::Result;
use crate::host::memory;
use crate::random::KeyedRng;

/// A cluster is halved if it is over this many times as heavy as the one that it is paired with.
const RATIO: f64 = 6.0;
/// How far the halves start from the old centroid, as a part of the way to one of its rows.
const PERTURBATION: f32 = 1.0 / 64.0;

/// Whether [`Seeder::balance`] would find a pair among clusters of these weights.
pub(super) fn is_needed(weights: &[f64]) -> bool {
    let filled = weights.iter().copied().filter(|&weight| weight > 0.0);
    filled.clone().fold(0.0, f64::max) > RATIO * filled.fold(f64::INFINITY, f64::min)
}

impl Seeder<'_> {
    /// Collective. Returns how many clusters it halved. Empty ones are for [`Self::split`].
    ///
    /// The two centroids lie close to the old one, on opposite sides, so the plane between them
    /// goes through the cluster's mean. A centroid put on a row would, in many dimensions, win
    /// little more than that row.
    pub(super) fn balance(
        self,
        rng: KeyedRng,
        engine: &dyn Engine,
        weights: &[f64],
        centroids: &mut [f32],
    ) -> Result<usize> {
        let Self { rows, comm, .. } = self;
        let pairs = comm.agree(pairs(weights))?;
        let heavy = memory::collect(pairs.iter().map(|&(_, heavy)| heavy), "the clusters");
        let all = comm.share(heavy.and_then(|heavy| engine.draw_members(rng, &heavy)))?;
        let winner = |pair: usize| {
            let best = all.iter().map(|members| members[pair]).max();
            best.map_or(0, |member| member.row as usize)
        };
        let dim = rows.dim;
        let limit = distance::value_limit(rows.dim);
        let mut found = comm.agree(memory::zeroed(pairs.len() * dim, "new centroids"))?;
        self.fetch(winner, &mut found)?;

        let mut halved = 0;
        for (&(light, heavy), near) in pairs.iter().zip(found.chunks_mut(dim)) {
            let mut far = centroids[heavy * dim..][..dim].to_vec();
            for (near, far) in near.iter_mut().zip(&mut far) {
                let step = (*near - *far) * PERTURBATION;
                *near = (*far + step).clamp(-limit, limit);
                *far = (*far - step).clamp(-limit, limit);
            }
            // Equal rows cannot be parted.
            if near != far {
                for (label, half) in [(light, near), (heavy, &mut far)] {
                    self.project(half);
                    centroids[label * dim..][..dim].copy_from_slice(half);
                }
                halved += 1;
            }
        }
        Ok(halved)
    }
}

/// The lightest cluster with the heaviest, the next with the next, and so on while they are far
/// enough apart.
fn pairs(weights: &[f64]) -> Result<Vec<(usize, usize)>> {
    let filled = (0..weights.len()).filter(|&label| weights[label] > 0.0);
    let mut order = memory::collect(filled, "the clusters")?;
    order.sort_unstable_by(|&a, &b| weights[a].total_cmp(&weights[b]).then(a.cmp(&b)));
    let ends = order.iter().copied().zip(order.iter().copied().rev());
    let apart = ends.take_while(|&(light, heavy)| weights[heavy] > RATIO * weights[light]);
    memory::collect(apart, "the clusters")
}
