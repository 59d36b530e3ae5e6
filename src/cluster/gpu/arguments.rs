//! The arguments of the kernels in `nearest.cu`, `tally.cu`, `means.cu` and `seed.cu`, which are in
//! `kernels/` and say what the fields mean. No struct has padding. Each has the same name there.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::cuda::{Context, Kernel};
use crate::distance;
use crate::dtype::DType;

static NEAREST: &str = include_str!("../../../kernels/nearest.ptx");
static MEANS: &str = include_str!("../../../kernels/means.ptx");
static SEED: &str = include_str!("../../../kernels/seed.ptx");
static TALLY: &str = include_str!("../../../kernels/tally.ptx");

/// The rows, and the centroids, of a tile.
pub(super) const TILE: usize = 128;
/// A tile's columns are padded to a multiple of this.
pub(super) const DEPTH: usize = 8;
/// The threads that share a row.
pub(super) const LANES: usize = 16;
/// The rows whose odds are added up in one word.
pub(super) const DRAW_BLOCK: usize = 512;
const THREADS: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum ClusterKernel {
    Centre,
    Pack,
    Nearest,
    Check,
    Objective,
    Add,
    Update,
    Lower,
    Largest,
    Odds,
    Locate,
    Members,
}

impl ClusterKernel {
    pub(super) fn kernel(self) -> Kernel {
        let (ptx, name): (_, &CStr) = match self {
            Self::Centre => (NEAREST, c"nearest_centre"),
            Self::Pack => (NEAREST, c"nearest_pack"),
            Self::Nearest => (NEAREST, c"nearest"),
            Self::Check => (TALLY, c"tally_check"),
            Self::Objective => (TALLY, c"tally_objective"),
            Self::Add => (MEANS, c"means_add"),
            Self::Update => (MEANS, c"means_update"),
            Self::Lower => (SEED, c"seed_lower"),
            Self::Largest => (SEED, c"seed_largest"),
            Self::Odds => (SEED, c"seed_odds"),
            Self::Locate => (SEED, c"seed_locate"),
            Self::Members => (SEED, c"seed_members"),
        };
        Kernel { ptx, name, threads: THREADS }
    }
}

/// The blocks for a kernel that deals `count` things to its teams.
pub(super) fn blocks(context: &Context, count: usize) -> usize {
    count.div_ceil(THREADS / LANES).min(8 * context.multiprocessors)
}

/// The blocks for a kernel that deals `count` things to its threads.
pub(super) fn blocks_by_thread(context: &Context, count: usize) -> usize {
    blocks(context, count.div_ceil(LANES))
}

/// The types that the kernels read, in the order of their codes. Others reach them as float32.
const TYPES: [DType; 6] = [DType::F32, DType::F16, DType::BF16, DType::F64, DType::U8, DType::I8];

/// The type in which rows of `dtype` reach a kernel, and its code.
pub(super) fn kernel_type(dtype: DType) -> (DType, u64) {
    let code = TYPES.iter().position(|&known| known == dtype).unwrap_or(0);
    (TYPES[code], code as u64)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct RowsArgs {
    pub(super) base: u64,
    pub(super) stride: i64,
    pub(super) picks: u64,
    pub(super) weights: u64,
    pub(super) count: u64,
    pub(super) dim: u64,
    pub(super) type_code: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct FixedPointArgs {
    low: i64,
    bits: i64,
    limbs: i64,
}

impl From<distance::FixedPoint> for FixedPointArgs {
    fn from(grid: distance::FixedPoint) -> Self {
        Self { low: grid.low.into(), bits: grid.bits.into(), limbs: grid.limbs as i64 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct CentroidsArgs {
    pub(super) values: u64,
    pub(super) centre: u64,
    pub(super) factors: u64,
    pub(super) biases: u64,
    pub(super) k: u64,
    pub(super) dim: u64,
    pub(super) inner_product: u64,
    pub(super) e: f32,
    pub(super) tiny: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct NearestArgs {
    pub(super) rows: RowsArgs,
    pub(super) centroids: CentroidsArgs,
    pub(super) panels: u64,
    pub(super) labels: u64,
    pub(super) distances: u64,
    pub(super) sums: u64,
    pub(super) columns: FixedPointArgs,
    pub(super) weight: FixedPointArgs,
    pub(super) stop: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct CheckResult {
    pub(super) refused: u64,
    pub(super) largest: u64,
    pub(super) depth: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct CheckArgs {
    pub(super) rows: RowsArgs,
    pub(super) first: u64,
    pub(super) limit: u64,
    pub(super) check_result: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ObjectiveArgs {
    pub(super) rows: RowsArgs,
    pub(super) distances: u64,
    pub(super) grid: FixedPointArgs,
    pub(super) limbs: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct AddArgs {
    pub(super) totals: u64,
    pub(super) parts: u64,
    pub(super) count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct UpdateArgs {
    pub(super) totals: u64,
    pub(super) centroids: u64,
    pub(super) k: u64,
    pub(super) dim: u64,
    pub(super) columns: FixedPointArgs,
    pub(super) weight: FixedPointArgs,
    pub(super) tail: u64,
    pub(super) spherical: u64,
    pub(super) frozen: u32,
    pub(super) limit: f32,
    pub(super) weights: u64,
    pub(super) tail_out: u64,
    pub(super) moved: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct LowerArgs {
    pub(super) rows: RowsArgs,
    pub(super) centroids: u64,
    pub(super) count: u64,
    pub(super) labels: u64,
    pub(super) spherical: u64,
    pub(super) distances: u64,
    pub(super) stop: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct OddsArgs {
    pub(super) rows: RowsArgs,
    pub(super) distances: u64,
    pub(super) slot: u64,
    pub(super) slots: u64,
    pub(super) largest: u64,
    pub(super) totals: u64,
    pub(super) blocks: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct LocateArgs {
    pub(super) odds: OddsArgs,
    pub(super) first: u64,
    pub(super) points: u64,
    pub(super) count: u64,
    pub(super) drawn: u64,
    pub(super) centroid: u64,
    pub(super) spherical: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct MembersArgs {
    pub(super) rows: RowsArgs,
    pub(super) labels: u64,
    pub(super) first: u64,
    pub(super) rng: u64,
    pub(super) members: u64,
    pub(super) settled: u64,
}
