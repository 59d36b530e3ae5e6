//! Turns the caller's list of devices into the GPUs to work on. No GPUs means the CPU.

use crate::cuda::Gpu;
use crate::error::{Result, ensure};
use crate::table::Table;

/// Among devices, the CPU.
const CPU: i32 = -1;

/// The GPUs that `devices` names, or with none those that hold rows of `table`.
pub(crate) fn choose_gpus(table: &Table, devices: &[i32]) -> Result<Vec<&'static Gpu>> {
    if !devices.is_empty() {
        return named_gpus(devices);
    }
    let mut gpus = Vec::from_iter(table.gpu_shards()?.iter().map(|shard| shard.gpu));
    gpus.sort_by_key(|gpu| gpu.ordinal);
    gpus.dedup_by_key(|gpu| gpu.ordinal);
    Ok(gpus)
}

/// The GPUs that `devices` names.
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
