//! Splits the centroids into groups of equal size. The split affects the speed alone.
//!
//! A row has one bound for each group, so a group is skipped most often if its centroids lie close
//! together. Such groups come from halving the centroids again and again with 2-means.
//!
//! A bound also falls by the largest move in its group. In many columns, centroids that are far
//! from the centre have few rows and soon stand still. So that distance counts as one more column.

use bytemuck::Zeroable;

use crate::distance::canonical::{CostMetric, cost_of, dot};
use crate::distance::tiles::median_of_a_few;
use crate::error::Result;
use crate::host::{interrupt, memory};
use crate::simd::{InstructionSet, LANES, Line, kernel};

/// The iterations of 2-means that halve a group.
const BISECTIONS: usize = 4;
/// How much more the distance from the centre counts than any other column.
const RADIUS_WEIGHT: f32 = 2.0;

/// One value for each group.
pub(super) type PerGroup = [Line; CentroidGroups::MAX_COUNT / LANES];

/// Which centroids share a bound.
pub(crate) struct CentroidGroups {
    /// The labels, group after group.
    pub(in crate::distance) order: Vec<u32>,
    /// The group of each label.
    pub(in crate::distance) of: Vec<u8>,
    /// The last group may have fewer.
    pub(super) panels_each: usize,
    count: usize,
}

impl CentroidGroups {
    /// A row's groups are the bits of a `u64`.
    pub(crate) const MAX_COUNT: usize = 64;
    pub(crate) const BYTES_PER_CENTROID: usize = 5;

    /// At most `most` groups of consecutive labels.
    pub(crate) fn in_order(k: usize, most: usize) -> Result<Self> {
        let panels_each = k.div_ceil(LANES * most);
        let mut groups = Self {
            order: memory::zeroed(k, "the centroids' groups")?,
            of: memory::zeroed(k, "the centroids' groups")?,
            panels_each,
            count: k.div_ceil(panels_each * LANES),
        };
        groups.arrange(0..k as u32);
        Ok(groups)
    }

    /// At most `most` groups of centroids that are near one another, so that a row needs few.
    pub(crate) fn by_proximity(
        set: InstructionSet,
        centroids: &[f32],
        dim: usize,
        most: usize,
    ) -> Result<Self> {
        let mut groups = Self::in_order(centroids.len() / dim, most)?;
        let mut members: Vec<Projection> =
            memory::zeroed(groups.order.len(), "the centroids' groups")?;
        let mut centre = memory::zeroed(dim, "a row")?;
        median_of_a_few(centroids, &mut centre);
        for ((member, centroid), label) in members.iter_mut().zip(centroids.chunks(dim)).zip(0..) {
            member.label = label;
            member.radius = RADIUS_WEIGHT * cost_of(set, CostMetric::L2, centroid, &centre).sqrt();
        }
        let mut axis = memory::zeroed(dim, "a row")?;
        let size = groups.panels_each * LANES;
        let mut parts = vec![&mut members[..]];
        while let Some(part) = parts.pop() {
            if part.len() > size {
                let half = part.len().div_ceil(size) / 2 * size;
                for _ in 0..BISECTIONS {
                    interrupt::check()?;
                    bisect(set, centroids, part, half, &mut axis);
                }
                parts.extend(<[_; 2]>::from(part.split_at_mut(half)));
            }
        }
        groups.arrange(members.iter().map(|member| member.label));
        Ok(groups)
    }

    fn arrange(&mut self, labels: impl Iterator<Item = u32>) {
        for (position, label) in labels.enumerate() {
            self.order[position] = label;
            self.of[label as usize] = (position / (self.panels_each * LANES)) as u8;
        }
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Whether no group has more than [`LANES`] centroids.
    pub(crate) fn are_panels(&self) -> bool {
        self.panels_each == 1
    }

    /// A bit for each group.
    pub(super) fn mask(&self) -> u64 {
        u64::MAX >> (Self::MAX_COUNT - self.count)
    }

    /// The largest of each group's `values`, none of which is negative.
    pub(super) fn largest<'a>(&self, values: impl IntoIterator<Item = &'a f32>) -> PerGroup {
        let mut largest = [0f32; Self::MAX_COUNT];
        for (&group, &value) in self.of.iter().zip(values) {
            largest[usize::from(group)] = value.max(largest[usize::from(group)]);
        }
        bytemuck::cast(largest)
    }
}

#[derive(Clone, Copy, Zeroable)]
struct Projection {
    /// Where the centroid lies along the latest axis.
    position: f32,
    /// Its distance from the centre, times [`RADIUS_WEIGHT`].
    radius: f32,
    label: u32,
}

kernel! {
    /// One iteration of 2-means with fixed sizes: moves `half` that lie together to the front.
    fn bisect(simd, centroids: &[f32], members: &mut [Projection], half: usize, axis: &mut [f32]) {
        let dim = axis.len();
        let centroid = |member: &Projection| &centroids[member.label as usize * dim..][..dim];
        let weights = [-1.0 / half as f32, 1.0 / (members.len() - half) as f32];
        axis.fill(0.0);
        let mut outwards = 0.0;
        for (i, member) in members.iter().enumerate() {
            let weight = weights[usize::from(i >= half)];
            axis.iter_mut().zip(centroid(member)).for_each(|(sum, value)| *sum += weight * value);
            outwards += weight * member.radius;
        }
        for member in &mut *members {
            member.position = dot(simd, axis, centroid(member)) + outwards * member.radius;
        }
        members.select_nth_unstable_by(half, |a, b| a.position.total_cmp(&b.position));
    }
}
