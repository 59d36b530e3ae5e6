//! The arguments of the kernels in `kernels/gather.cu` and `kernels/order.cu`, which say what the
//! fields mean. Every field is eight bytes, so the two sides cannot differ in padding.

use bytemuck::{Pod, Zeroable};

use crate::cuda::Kernel;
use crate::dtype::DType;
use crate::table::format::{GpuTarget, RowFormat, StoredValues};

static GATHER: &str = include_str!("../../../kernels/gather.ptx");
static ORDER: &str = include_str!("../../../kernels/order.ptx");

pub(super) const THREADS: usize = 256;
/// The most that the gather kernels can have in a block. It fills a multiprocessor's registers.
pub(super) const MAX_THREADS: usize = 1024;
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

/// By what a lane converts at once: any one value, four of 16 or 8 bits, or four float32.
pub(super) fn decode_kernels() -> [Kernel; 3] {
    let names = [c"decode_1", c"decode_4", c"decode_4_floats"];
    names.map(|name| Kernel { ptx: GATHER, name, threads: THREADS })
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

    /// Rows from `first` on that are never read through their segment.
    pub(super) fn unused(first: usize) -> Self {
        Self::new(first, 0, 0, Tier::Local)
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
    pub(super) selection: u64,
    pub(super) selected_rows: u64,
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

/// The `storage` of a [`Decoding`].
pub(super) const STORED_AS_IS: u64 = 0;
pub(super) const STORED_F16: u64 = 1;
pub(super) const STORED_BF16: u64 = 2;
pub(super) const STORED_INT8: u64 = 3;
pub(super) const STORED_F32: u64 = 4;
const STORED_F64: u64 = 5;

/// All zeros for rows that are copied as they are.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Decoding {
    pub(super) storage: u64,
    table_dtype: u64,
    dtype: u64,
    pub(super) values: u64,
    pub(super) row_bytes: u64,
}

impl From<&RowFormat> for Decoding {
    fn from(format: &RowFormat) -> Self {
        let code = |dtype| match dtype {
            DType::F32 => 0,
            DType::F64 => 1,
            DType::F16 => 2,
            _ => 3,
        };
        let (storage, table_dtype) = match format.stored {
            _ if !format.converts() || format.values == 0 => return Self::default(),
            StoredValues::Plain(DType::F16) => (STORED_F16, DType::F16),
            StoredValues::Plain(DType::BF16) => (STORED_BF16, DType::BF16),
            StoredValues::Plain(DType::F32) => (STORED_F32, DType::F32),
            StoredValues::Plain(dtype) => (STORED_F64, dtype),
            StoredValues::Int8(dtype) => (STORED_INT8, dtype),
        };
        Self {
            storage,
            table_dtype: code(table_dtype),
            dtype: code(format.dtype),
            values: format.values as u64,
            row_bytes: format.row_bytes() as u64,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct GatherArguments {
    pub(super) table: TableArguments,
    pub(super) ids: IdArguments,
    pub(super) out: u64,
    pub(super) out_stride: u64,
    fill: [u64; 2],
    pub(super) tile: u64,
    pub(super) order: u64,
    pub(super) staging: u64,
    pub(super) first_position: u64,
    pub(super) fault: u64,
    pub(super) hits: u64,
    pub(super) codec: Decoding,
    /// The most multiprocessors to occupy, or 0 for all. Only the launch reads it.
    pub(super) max_sms: u64,
}

impl GatherArguments {
    pub(super) fn new(table: TableArguments, ids: IdArguments, out: &GpuTarget) -> Self {
        Self {
            table,
            ids,
            out: out.address,
            out_stride: out.stride as u64,
            fill: bytemuck::cast(out.format.fill.unwrap_or_default()),
            codec: (&out.format).into(),
            max_sms: out.format.max_sms.map_or(0, |sms| sms.get() as u64),
            ..Self::default()
        }
    }

    /// The same job for `count` of its ids, from `position` on.
    pub(super) fn part(&self, position: usize, count: usize) -> Self {
        let first = self.ids.first.wrapping_add_signed(position as i64 * self.ids.stride);
        Self {
            ids: IdArguments { first, count: count as u64, ..self.ids },
            out: self.out + position as u64 * self.out_stride,
            first_position: self.first_position + position as u64,
            ..*self
        }
    }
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
