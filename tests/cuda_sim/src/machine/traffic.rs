//! Measures a kernel's use of global memory: the sectors that it touches, and the bytes that it
//! moves to and from the host.

use std::collections::HashSet;

/// A GPU reads and writes global memory in aligned pieces of this size. No access spans two.
const SECTOR_BYTES: u64 = 32;
const RECENT_SECTORS: usize = 4096;

/// What one launch has done.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Each sector counts once, as it would with a perfect cache.
    pub sectors: u64,
    /// Each sector counts once for every load or store of a warp, as it would with no cache.
    pub sector_requests: u64,
    pub host_bytes_read: u64,
    pub host_bytes_written: u64,
}

pub struct TrafficMeter {
    pub traffic: Traffic,
    touched: HashSet<u64>,
    /// Some of `touched`, by their low bits. It spares most accesses the hashing.
    recent: Vec<u64>,
    /// The sectors of the warp's current instruction.
    request: Vec<u64>,
}

impl TrafficMeter {
    pub fn new() -> Self {
        TrafficMeter {
            traffic: Traffic::default(),
            touched: HashSet::new(),
            recent: vec![u64::MAX; RECENT_SECTORS],
            request: Vec::new(),
        }
    }

    /// Notes one lane's access.
    #[inline]
    pub fn touch(&mut self, address: u64) {
        let sector = address / SECTOR_BYTES;
        if self.request.last() != Some(&sector) {
            self.request.push(sector);
        }
    }

    /// Counts the accesses since the last call as one instruction of a warp.
    pub fn end_request(&mut self) {
        self.request.sort_unstable();
        self.request.dedup();
        self.traffic.sector_requests += self.request.len() as u64;
        for sector in self.request.drain(..) {
            let recent = &mut self.recent[sector as usize % RECENT_SECTORS];
            if std::mem::replace(recent, sector) != sector && self.touched.insert(sector) {
                self.traffic.sectors += 1;
            }
        }
    }
}
