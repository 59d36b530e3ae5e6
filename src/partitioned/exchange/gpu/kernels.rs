//! The kernels in `kernels/exchange.cu` and their arguments. That file says what the fields mean.
//! Every field is made of eight-byte words, so the two sides cannot differ in padding.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::cuda::Kernel;
use crate::table::{GpuIds, GpuTableArguments};

static PTX: &str = include_str!("../../../../kernels/exchange.ptx");

pub(super) const ROUTE: &CStr = c"exchange_route";
pub(super) const PLACE: &CStr = c"exchange_place";
pub(super) const NUMBER: &CStr = c"exchange_number";
pub(super) const CHECK: &CStr = c"exchange_check";

pub(super) fn kernel(name: &'static CStr) -> Kernel {
    Kernel { ptx: PTX, name, threads: 256 }
}

/// The source of a partition that no rank holds.
pub(super) const NO_SOURCE: u32 = u32::MAX;
pub(super) const SLOT_BYTES: usize = 8;

pub(super) enum BookKind {
    Owners,
    Ranges,
    Hashed,
    Sparse,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct BookArguments {
    pub(super) kind: u64,
    pub(super) entries: GpuIds,
    pub(super) ids: GpuTableArguments,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct RouteArguments {
    pub(super) ids: GpuIds,
    pub(super) book: BookArguments,
    pub(super) stores: u64,
    pub(super) store_count: u64,
    pub(super) source_of_partition: u64,
    pub(super) partition_count: u64,
    pub(super) may_be_absent: u64,
    pub(super) seen: u64,
    pub(super) seen_mask: u64,
    pub(super) counts: u64,
    pub(super) any_bad: u64,
    pub(super) slots: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Destination {
    pub(super) descriptor: u64,
    pub(super) count: u64,
    pub(super) ids: u64,
    pub(super) first_row: u64,
    pub(super) held: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct PlaceArguments {
    pub(super) ids: GpuIds,
    pub(super) slots: u64,
    pub(super) destinations: u64,
    pub(super) source_count: u64,
    pub(super) table_word: i64,
    pub(super) numbers: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Asked {
    pub(super) store: GpuTableArguments,
    pub(super) ids: GpuIds,
    pub(super) held: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct CheckArguments {
    pub(super) asked: u64,
    pub(super) count: u64,
    pub(super) any_lacking: u64,
}
