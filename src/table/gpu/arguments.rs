//! The arguments of the kernels in `kernels/gather.cu` and `kernels/order.cu`, which say what the
//! fields mean. Every field is eight bytes, so the two sides cannot differ in padding.

use bytemuck::{Pod, Zeroable};

use crate::cuda::Kernel;
use crate::dtype::DType;
use crate::table::codec::Codec;

static GATHER: &str = include_str!("../../../kernels/gather.ptx");
static ORDER: &str = include_str!("../../../kernels/order.ptx");

pub(super) const THREADS: usize = 256;
pub(super) const WARP: usize = 32;
pub(super) const BUCKETS: usize = 16384;
pub(super) const TIERS: usize = 4;
/// The `map_kind` of a table whose ids are row numbers.
pub(super) const NO_ID_MAP: u64 = 0;

/// By the bytes that a lane moves at once: 1, 2, 4, 8 or 16.
pub(super) fn gather_kernels() -> [Kernel; 5] {
    let names = [c"gather_1", c"gather_2", c"gather_4", c"gather_8", c"gather_16"];
    names.map(|name| Kernel { ptx: GATHER, name, threads: THREADS })
}

/// By the values that a lane decodes at once: 1 or 4.
pub(super) fn decode_kernels() -> [Kernel; 2] {
    [c"decode_1", c"decode_4"].map(|name| Kernel { ptx: GATHER, name, threads: THREADS })
}

pub(super) fn sort_kernels() -> [Kernel; 3] {
    let names = [c"order_count", c"order_scan", c"order_place"];
    names.map(|name| Kernel { ptx: ORDER, name, threads: THREADS })
}

#[derive(Clone, Copy)]
pub(super) enum Tier {
    Local,
    Peer,
    Pinned,
    Staged,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Segment {
    pub(super) first: u64,
    pub(super) base: u64,
    pub(super) stride: i64,
    tier: u64,
}

impl Segment {
    pub(super) fn new(first: usize, base: u64, stride: isize, tier: Tier) -> Self {
        Self { first: first as u64, base, stride: stride as i64, tier: tier as u64 }
    }

    /// Rows from `first` on that the GPU cannot read in place.
    pub(super) fn staged(first: usize) -> Self {
        Self::new(first, 0, 0, Tier::Staged)
    }

    pub(super) fn is(&self, tier: Tier) -> bool {
        self.tier == tier as u64
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct TableArguments {
    pub(super) rows: u64,
    pub(super) row_bytes: u64,
    pub(super) segments: u64,
    pub(super) segment_count: u64,
    pub(super) map_kind: u64,
    pub(super) map: u64,
    pub(super) map_length: u64,
    pub(super) hot_rows: u64,
    pub(super) hot_ranks: u64,
    pub(super) hot_parts: u64,
    pub(super) hot_part_count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct IdArguments {
    pub(super) first: u64,
    pub(super) stride: i64,
    pub(super) width: u64,
    pub(super) unsigned: u64,
    pub(super) count: u64,
}

impl IdArguments {
    /// Contiguous i64.
    pub(super) fn packed(first: u64, count: usize) -> Self {
        Self { first, stride: 8, width: 8, unsigned: 0, count: count as u64 }
    }
}

/// All zeros for rows that are copied as they are.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Decoding {
    pub(super) storage: u64,
    dtype: u64,
    pub(super) values: u64,
    pub(super) row_bytes: u64,
}

impl From<Option<&Codec>> for Decoding {
    fn from(codec: Option<&Codec>) -> Self {
        codec.map_or_else(Self::default, |codec| Self {
            storage: codec.storage() as u64,
            dtype: match codec.dtype() {
                DType::F32 => 0,
                DType::F64 => 1,
                DType::F16 => 2,
                _ => 3,
            },
            values: codec.values() as u64,
            row_bytes: codec.row_bytes() as u64,
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct GatherArguments {
    pub(super) table: TableArguments,
    pub(super) ids: IdArguments,
    pub(super) out: u64,
    pub(super) tile: u64,
    pub(super) order: u64,
    pub(super) staging: u64,
    pub(super) first_position: u64,
    pub(super) fault: u64,
    pub(super) hits: u64,
    pub(super) codec: Decoding,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct SortArguments {
    pub(super) table: TableArguments,
    pub(super) ids: IdArguments,
    pub(super) counts: u64,
    pub(super) order: u64,
    pub(super) shift: u64,
}
