//! Clustering on GPUs, with the bytes that the CPU gives.

mod engine;
mod gaps;
mod layout;
mod placement;
mod survey;
mod workspace;

pub(super) use engine::GpuEngine;
pub(super) use gaps::narrow_gaps;
pub(super) use placement::Placement;
pub(super) use survey::survey;

use super::rows::Rows;
use crate::cuda::Gpu;
use crate::error::{Result, ensure};
use crate::table::Tensor;

/// Among devices, the CPU.
const CPU: i32 = -1;

/// The GPUs that `devices` names, or with none those that hold rows of `tensor`.
pub(crate) fn choose(tensor: &Tensor, devices: &[i32]) -> Result<Vec<&'static Gpu>> {
    if !devices.is_empty() {
        return named_gpus(devices);
    }
    let mut gpus = Vec::from_iter(tensor.gpu_shards()?.iter().map(|shard| shard.gpu));
    gpus.sort_by_key(|gpu| gpu.ordinal);
    gpus.dedup_by_key(|gpu| gpu.ordinal);
    Ok(gpus)
}

pub(crate) fn named_gpus(devices: &[i32]) -> Result<Vec<&'static Gpu>> {
    if devices == [CPU] {
        return Ok(Vec::new());
    }
    let each = devices.iter().enumerate().map(|(i, &device)| {
        ensure!(
            device >= 0,
            InvalidArgument,
            "devices[{i}] is {device}, but GPUs are numbered from 0, and the CPU works alone"
        );
        ensure!(!devices[..i].contains(&device), InvalidArgument, "devices has GPU {device} twice");
        Gpu::get(device)
    });
    each.collect()
}

/// The rows that a GPU compares with `k` centroids in some tens of milliseconds, after which an
/// interrupt is seen.
fn piece_rows(rows: &Rows, k: usize) -> usize {
    (1usize << 39).div_ceil(k.max(layout::TILE).saturating_mul(rows.dim))
}
