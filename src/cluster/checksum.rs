//! Tells whether borrowed rows still hold the values that they held earlier.

use super::gpu;
use super::rows::Rows;
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::random::mix;

/// Of this rank's rows. Those on a GPU stay there: their distances from `centroid` stand for them.
pub(super) fn of(rows: &Rows, centroid: &[f32]) -> Result<u64> {
    if rows.tensor.has_gpu_shards() && !rows.gpus.is_empty() {
        let mut distances = memory::filled(f32::MAX, rows.len, "distances")?;
        gpu::narrow_gaps(rows, false, centroid, None, &mut distances)?;
        return Ok(crc32fast::hash(bytemuck::cast_slice(&distances)).into());
    }
    let start = || Ok((0u64, rows.buffer()?));
    let blocks = parallel::ranges(rows.len, rows.block());
    let sums = parallel::fold(blocks, start, |(sum, buffer), range| {
        let place = mix(range.end as u64);
        let checksum = crc32fast::hash(bytemuck::cast_slice(rows.read(range, buffer)?));
        *sum = sum.wrapping_add(mix(place ^ u64::from(checksum)));
        Ok(())
    })?;
    Ok(sums.iter().map(|(sum, _)| *sum).fold(0, u64::wrapping_add))
}
