//! Host memory that the GPUs can reach.

use super::memory::{MemoryKind, Region, fresh};
use super::{Driver, Out, out};
use crate::error::*;
use crate::machine::Span;

const READ_ONLY: u32 = 8;
/// `PORTABLE` and `DEVICEMAP`, which one address space implies, and `READ_ONLY`.
const REGISTER_FLAGS: u32 = 1 | 2 | READ_ONLY;

/// Returns whether all of a range is writable, and whether any of it maps a file on disk.
fn survey(mut start: u64, end: u64) -> Result<(bool, bool)> {
    let mut writable = true;
    let mut on_disk = false;
    for line in String::from_utf8_lossy(&std::fs::read("/proc/self/maps")?).lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let bounds: Vec<_> =
            fields[0].split('-').flat_map(|hex| u64::from_str_radix(hex, 16)).collect();
        if start < end && (bounds[0]..bounds[1]).contains(&start) && fields[1].starts_with('r') {
            start = bounds[1];
            writable &= fields[1].starts_with("rw");
            let in_memory =
                |path: &str| ["/memfd:", "/dev/", "/SYSV"].iter().any(|p| path.starts_with(p));
            on_disk |= fields.get(5).is_some_and(|path| path.starts_with('/') && !in_memory(path));
        }
    }
    require!(start >= end, INVALID_VALUE, "{start:#x} is not readable host memory");
    Ok((writable, on_disk))
}

impl Driver {
    fn check_pin_limit(&self, size: usize) -> Result {
        let total = self.memory.pinned_bytes().saturating_add(size) as u64;
        if total > self.controls.setting("pin_limit") { Err(OUT_OF_MEMORY.into()) } else { Ok(()) }
    }

    fn allocate_host(&mut self, size: usize) -> Result<u64> {
        let gpu = self.current()?;
        self.forbid_in_capture()?;
        self.check_pin_limit(size)?;
        self.controls.costs.allocation_calls += 1;
        // CUDA promises that this memory has the same address on the device.
        Ok(self.memory.insert(Region::owning(MemoryKind::HostAllocation, gpu, None, fresh(size)?)))
    }
}

exports!(
    fn cuMemHostAlloc(d: _, host: Out<u64>, size: usize, flags: u32) {
        require!(flags < 8, INVALID_VALUE, "unknown flags {flags:#x}");
        *out(host)? = d.allocate_host(size)?;
    }

    fn cuMemAllocHost_v2(d: _, host: Out<u64>, size: usize) {
        *out(host)? = d.allocate_host(size)?;
    }

    fn cuMemFreeHost(d: _, host: u64) {
        d.free(host, MemoryKind::HostAllocation)?;
    }

    /// # Safety
    /// The memory stays mapped until it is unregistered, and the GPUs may touch it until then.
    unsafe fn cuMemHostRegister_v2(d: _, host: u64, size: usize, flags: u32) {
        let gpu = d.current()?;
        let end = host.saturating_add(size as u64);
        d.forbid_in_capture()?;
        require!(size > 0, INVALID_VALUE, "the size is 0");
        require!(flags & !REGISTER_FLAGS == 0, INVALID_VALUE, "unknown flags {flags:#x}");
        let overlaps =
            |span: Span| (span.bytes as u64) < end && host < span.bytes as u64 + span.size as u64;
        if let Some(other) = d.memory.pinned().find(|region| overlaps(region.span)) {
            let registered = other.kind == MemoryKind::Registered;
            return Err(
                if registered { HOST_MEMORY_ALREADY_REGISTERED } else { INVALID_VALUE }.into()
            );
        }
        let writable = flags & READ_ONLY == 0;
        let (may_write, on_disk) = survey(host, end)?;
        if !writable && d.controls.setting("pin_read_only") == 0 {
            return Err(NOT_SUPPORTED.into());
        }
        if writable && !may_write || on_disk && d.controls.setting("pin_files") == 0 {
            return Err(INVALID_VALUE.into());
        }
        d.check_pin_limit(size)?;
        d.controls.costs.allocation_calls += 1;
        let start = match d.controls.setting("host_pointers") {
            0 => d.memory.reserve(size) + host % 4096,
            _ => host,
        };
        let span = Span { start, size, bytes: host as *mut u8, writable };
        d.memory.insert(Region::new(MemoryKind::Registered, gpu, span));
    }

    /// Waits for nothing, since CUDA does not promise to: queued work that uses the memory faults.
    fn cuMemHostUnregister(d: _, host: u64) {
        d.current()?;
        d.forbid_in_capture()?;
        let region = d
            .memory
            .of_kind(MemoryKind::Registered)
            .find(|region| region.span.bytes as u64 == host);
        let Some(&Region { span: Span { start, size, .. }, .. }) = region else {
            return Err(violation!(
                HOST_MEMORY_NOT_REGISTERED,
                "no registration starts at {host:#x}"
            ));
        };
        d.memory.regions.remove(&start);
        if survey(host, host + size as u64).is_err() {
            d.controls.report(format!("{host:#x} was unmapped while it was registered"));
        }
    }

    fn cuMemHostGetDevicePointer_v2(d: _, address: Out<u64>, host: u64, flags: u32) {
        d.current()?;
        require!(flags == 0, INVALID_VALUE, "the flags are {flags}, not 0");
        let found = d.memory.at_either(host).filter(|(region, _)| region.on_host());
        let (region, offset) = found.ok_or(INVALID_VALUE)?;
        *out(address)? = region.span.start + offset as u64;
    }
);
