//! Finds the nearest centroids of rows of a few columns, such as a product quantizer's.
//!
//! With so few columns, the shortlists of `nearest` and `screen` cost more than their scores. Here
//! the centroids lie in groups of [`LANES`], and a row gets its canonical distances to a whole group
//! at once. `tiles` finds the groups that need them afresh, and `bounds` from the last pass.

mod bounds;
mod tiles;

use super::tiles::median_of_a_few;
use crate::distance::shortlist::Groups;
use crate::error::Result;
use crate::host::memory;
use crate::simd::{InstructionSet, LANES, Line, Simd, kernel};

/// Rows are padded with zeros, which change no distance, to one of these widths.
const WIDTHS: [usize; 6] = [2, 4, 6, 8, 12, Narrow::MAX_COLUMNS];
const MAX_GROUPS: usize = Narrow::MAX_CENTROIDS / LANES;
/// The rows that are labelled together.
const RUN: usize = 128;
/// Adding it rounds a small value to an integer, which is left in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Centroids, laid out for the squared Euclidean distance.
pub(crate) struct Narrow {
    set: InstructionSet,
    dim: usize,
    width: usize,
    centre: [f32; Self::MAX_COLUMNS],
    scale: f32,
    /// The largest magnitude in a code.
    edge: f32,
    /// For each centroid, as bits: the squared norm of its code, then -2 times that code, in pairs.
    terms: Vec<f32>,
    /// For each group, a line for each column.
    columns: Vec<Line>,
    /// Ascending within each group, so that the first lane wins a tie.
    labels: [[u8; LANES]; MAX_GROUPS],
    group_of: [u8; Self::MAX_CENTROIDS],
    /// The largest drift in each group, if the bounds are from the last pass.
    drifts: Option<Line>,
}

impl Narrow {
    pub(crate) const MAX_COLUMNS: usize = LANES;
    pub(crate) const MAX_CENTROIDS: usize = 256;

    pub(crate) fn suits(k: usize, dim: usize) -> bool {
        k <= Self::MAX_CENTROIDS && dim <= Self::MAX_COLUMNS
    }

    /// As for `Nearest::new`, with centroids that it [`Self::suits`].
    pub(crate) fn new(set: InstructionSet, centroids: &[f32], dim: usize) -> Result<Self> {
        Self::grouped(set, centroids, &Groups::in_order(centroids.len() / dim, MAX_GROUPS)?, &[])
    }

    /// For passes that keep bounds, with `drifts` as for `Screen::new`. The `groups` are panels.
    pub(crate) fn grouped(
        set: InstructionSet,
        centroids: &[f32],
        groups: &Groups,
        drifts: &[f32],
    ) -> Result<Self> {
        assert!(groups.are_panels());
        let dim = centroids.len() / groups.order.len();
        let width = WIDTHS.into_iter().find(|&width| width >= dim).expect("the rows are narrow");
        let (k, mut centre) = (centroids.len() / dim, [0.0; Self::MAX_COLUMNS]);
        median_of_a_few(centroids, &mut centre[..dim]);
        // No `D` reaches `2^31`, and twice a column fits 16 bits.
        let edge = (i32::MAX as usize / (4 * width)).isqrt() as f32;
        let reach = |centroid: &[f32]| {
            centroid.iter().zip(centre).fold(0f32, |most, (c, centre)| most.max((c - centre).abs()))
        };
        let mut reaches = Vec::from_iter(centroids.chunks(dim).map(reach));
        // The box is for most centroids, so that a few distant ones do not blur the others.
        let usual = *reaches.select_nth_unstable_by(k * 3 / 4, f32::total_cmp).1;
        let scale = (edge / (4.0 * usual)).clamp(1e-30, 1e30);

        let (mut labels, mut group_of) = ([[0; LANES]; MAX_GROUPS], [0; Self::MAX_CENTROIDS]);
        group_of[..k].copy_from_slice(&groups.of);
        for (labels, members) in labels.iter_mut().zip(groups.order.chunks(LANES)) {
            // Repeats fill the last group.
            labels
                .iter_mut()
                .zip(members.iter().cycle())
                .for_each(|(to, &label)| *to = label as u8);
            labels.sort_unstable();
        }
        let count = groups.count();
        let mut terms = memory::zeroed(count * LANES * (1 + width / 2), "packed centroids")?;
        let mut columns: Vec<Line> = memory::zeroed(count * width, "packed centroids")?;
        for (place, terms) in terms.chunks_mut(1 + width / 2).enumerate() {
            let centroid = &centroids[usize::from(labels.as_flattened()[place]) * dim..][..dim];
            let (mut norm, mut factors) = (0, [0i16; Self::MAX_COLUMNS]);
            for (j, &value) in centroid.iter().enumerate() {
                let code = ((value - centre[j]) * scale).clamp(-edge, edge) + ROUNDER;
                let code = code.to_bits() as i16;
                (norm, factors[j]) = (norm + i32::from(code).pow(2), -2 * code);
                columns[place / LANES * width + j].0[place % LANES] = value;
            }
            terms[0] = bytemuck::cast(norm);
            let factors: [f32; Self::MAX_COLUMNS / 2] = bytemuck::cast(factors);
            terms[1..].copy_from_slice(&factors[..width / 2]);
        }
        let drifts = (!drifts.is_empty()).then(|| groups.largest(drifts)[0]);
        Ok(Self { set, dim, width, centre, scale, edge, terms, columns, labels, group_of, drifts })
    }

    pub(crate) fn dim(&self) -> usize {
        self.dim
    }

    /// Gives each row its label and its canonical distance. Row `i` starts at `rows[i * stride]`.
    ///
    /// `bounds` is empty, or has a line for each row, which is renewed. With drifts, it and `labels`
    /// are as the last pass left them.
    pub(crate) fn find(
        &self,
        rows: &[f32],
        stride: usize,
        bounds: &mut [Line],
        labels: &mut [u32],
        distances: &mut [f32],
    ) {
        find(self.set, self, (rows, stride), Outputs { bounds, labels, distances });
    }

    #[inline(always)]
    fn label(&self, group: usize, lane: u32) -> u32 {
        self.labels[group % MAX_GROUPS][lane as usize % LANES].into()
    }
}

struct Outputs<'a> {
    bounds: &'a mut [Line],
    labels: &'a mut [u32],
    distances: &'a mut [f32],
}

kernel! {
    fn find(simd, narrow: &Narrow, rows: (&[f32], usize), outputs: Outputs) {
        match narrow.width {
            2 => runs::<_, 2, 1>(simd, narrow, rows, outputs),
            4 => runs::<_, 4, 2>(simd, narrow, rows, outputs),
            6 => runs::<_, 6, 3>(simd, narrow, rows, outputs),
            8 => runs::<_, 8, 4>(simd, narrow, rows, outputs),
            12 => runs::<_, 12, 6>(simd, narrow, rows, outputs),
            _ => runs::<_, 16, 8>(simd, narrow, rows, outputs),
        }
    }
}

#[inline(always)]
fn runs<S: Simd, const WIDTH: usize, const PAIRS: usize>(
    simd: S,
    narrow: &Narrow,
    (rows, stride): (&[f32], usize),
    Outputs { bounds, labels, distances }: Outputs,
) {
    let (mut run, mut pairs) = ([[0.0; WIDTH]; RUN], [0; bounds::MOST_PAIRS]);
    let (mut bounds, mut carrying) = (bounds.chunks_mut(RUN), narrow.drifts.is_some());
    let outputs = labels.chunks_mut(RUN).zip(distances.chunks_mut(RUN));
    for (number, (labels, distances)) in outputs.enumerate() {
        // A short run ends in stale rows, whose results nobody reads.
        for (i, row) in run.iter_mut().enumerate().take(labels.len()) {
            let values = &rows[(number * RUN + i) * stride..];
            match narrow.dim == WIDTH {
                true => row.copy_from_slice(&values[..WIDTH]),
                false => row[..narrow.dim].copy_from_slice(&values[..narrow.dim]),
            }
        }
        let mut outputs = Outputs { bounds: bounds.next().unwrap_or_default(), labels, distances };
        // Bounds that fail one run would fail the next.
        carrying = carrying && bounds::find(simd, narrow, &run, &mut pairs, &mut outputs);
        if !carrying {
            tiles::find::<S, WIDTH, PAIRS>(simd, narrow, &run, outputs);
        }
    }
}

/// Fills in the `costs` of each pair, and returns the least of each. A pair is a row's number
/// times [`MAX_GROUPS`], plus a group's. A stale one names some row and group too.
#[inline(always)]
fn visit<S: Simd, const WIDTH: usize>(
    simd: S,
    run: &[[f32; WIDTH]; RUN],
    groups: &[[Line; WIDTH]],
    pairs: &[u16; LANES],
    costs: &mut [Line; LANES],
) -> [f32; LANES] {
    let mut least = [0.0; LANES];
    for half in [0, LANES / 2] {
        let mut found = [simd.splat(0.0); LANES / 2];
        for (found, lane) in found.iter_mut().zip(half..) {
            let pair = usize::from(pairs[lane]);
            *found = settle(simd, &run[pair / MAX_GROUPS % RUN], &groups[pair % MAX_GROUPS]);
            costs[lane].0 = simd.store(*found);
        }
        least[half..][..LANES / 2].copy_from_slice(&simd.least_of_each(found));
    }
    least
}

/// The canonical distance from a row to each centroid of a group.
#[inline(always)]
fn settle<S: Simd, const WIDTH: usize>(
    simd: S,
    row: &[f32; WIDTH],
    group: &[Line; WIDTH],
) -> S::Vector {
    let mut sums = [simd.splat(0.0); WIDTH];
    for (j, sum) in sums.iter_mut().enumerate() {
        let difference = simd.sub(simd.splat(row[j]), simd.load(&group[j].0));
        *sum = simd.mul(difference, difference);
    }
    fold::<S, WIDTH, 8>(simd, &mut sums);
    fold::<S, WIDTH, 4>(simd, &mut sums);
    fold::<S, WIDTH, 2>(simd, &mut sums);
    fold::<S, WIDTH, 1>(simd, &mut sums);
    sums[0]
}

/// One step of the canonical fold by halves, without the partial sums that are zero.
#[inline(always)]
fn fold<S: Simd, const WIDTH: usize, const HALF: usize>(simd: S, sums: &mut [S::Vector; WIDTH]) {
    for j in HALF..WIDTH.min(2 * HALF) {
        sums[j - HALF] = simd.add(sums[j - HALF], sums[j]);
    }
}
