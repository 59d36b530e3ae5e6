//! Tells whether borrowed rows still hold the values that they held earlier.
//!
//! Each block's CRC-32 is mixed with its position, and the results are added, in any order.

use super::dataset::Dataset;
use crate::error::Result;
use crate::host::parallel;
use crate::random::mix;

/// Of this rank's rows. Those on a GPU stay there: their distances from `centroid` stand for them.
pub(super) fn of(rows: &Dataset, centroid: &[f32]) -> Result<u64> {
    if rows.stays_on_gpus() {
        let distances = rows.distances_on_gpus(centroid)?;
        return Ok(crc32fast::hash(bytemuck::cast_slice(&distances)).into());
    }
    let start = || Ok((0u64, rows.buffer()?));
    let blocks = parallel::ranges(rows.len, rows.block_rows());
    let sums = parallel::fold(blocks, start, |(sum, buffer), range| {
        let place = mix(range.end as u64);
        let checksum = crc32fast::hash(bytemuck::cast_slice(rows.block(range, buffer)?));
        *sum = sum.wrapping_add(mix(place ^ u64::from(checksum)));
        Ok(())
    })?;
    Ok(sums.iter().map(|(sum, _)| *sum).fold(0, u64::wrapping_add))
}
