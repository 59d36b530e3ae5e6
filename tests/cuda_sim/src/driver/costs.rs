//! Running totals of what would cost time on a GPU. README.md says what each one counts.

use crate::machine::Traffic;

#[derive(Default)]
pub(super) struct Costs {
    launches: u64,
    blocks: u64,
    pub synchronizations: u64,
    pub allocation_calls: u64,
    pub host_to_device_bytes: u64,
    pub device_to_host_bytes: u64,
    sectors: u64,
    sector_requests: u64,
    pub driver_nanoseconds: u64,
    /// Whether the current call has made the host wait. It counts once, however often it waits.
    pub call_has_waited: bool,
}

impl Costs {
    pub fn add_launch(&mut self, grid: [u32; 3], traffic: Traffic) {
        self.launches += 1;
        self.blocks += grid.into_iter().map(u64::from).product::<u64>();
        self.host_to_device_bytes += traffic.host_bytes_read;
        self.device_to_host_bytes += traffic.host_bytes_written;
        self.sectors += traffic.sectors;
        self.sector_requests += traffic.sector_requests;
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        Some(match name {
            "launches" => self.launches,
            "blocks" => self.blocks,
            "synchronizations" => self.synchronizations,
            "allocation_calls" => self.allocation_calls,
            "host_to_device_bytes" => self.host_to_device_bytes,
            "device_to_host_bytes" => self.device_to_host_bytes,
            "sectors" => self.sectors,
            "sector_requests" => self.sector_requests,
            "driver_nanoseconds" => self.driver_nanoseconds,
            _ => return None,
        })
    }
}
