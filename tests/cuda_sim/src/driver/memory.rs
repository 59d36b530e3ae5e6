//! The address space that the GPUs see, and device memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};

use super::devices::context_handle;
use super::{Driver, Gpu, Handle, Out, out};
use crate::error::*;
use crate::machine::{POISON, Span};

/// Device addresses start above all that a process can map, so the host faults on them.
const FIRST_ADDRESS: u64 = 1 << 52;
/// The least gap between regions, and the unit in which real memory is shared.
pub(super) const GRANULE: usize = 2 << 20;
/// Larger blocks are left unwritten, so that a sparse table past 4 GiB costs nothing.
const POISON_LIMIT: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Debug)]
pub(super) enum MemoryKind {
    Device,
    Imported,
    HostAllocation,
    Registered,
}

pub(super) struct Region {
    pub kind: MemoryKind,
    pub span: Span,
    /// The GPU whose context made the region.
    pub gpu: Gpu,
    /// The GPU that holds the bytes: another one only for an import.
    pub home: Gpu,
    /// What keeps the bytes alive, unless they are the caller's.
    pub mapping: Option<MmapMut>,
    /// The memfd, once device memory is exported or imported.
    pub file: Option<Arc<File>>,
    pub opens: usize,
    /// Every GPU's kernels can reach it.
    pub managed: bool,
    /// Allocated in a capture, whose graph has not run yet.
    pub planned: bool,
}

// SAFETY: the span points at the region's own mapping or at memory that the caller registered.
// Neither belongs to a thread.
unsafe impl Send for Region {}

impl Region {
    pub fn new(kind: MemoryKind, gpu: Gpu, span: Span) -> Region {
        Region {
            kind,
            span,
            gpu,
            home: gpu,
            mapping: None,
            file: None,
            opens: 0,
            managed: false,
            planned: false,
        }
    }

    /// A region over a mapping of its own. With no `start`, the host's address serves.
    pub fn owning(kind: MemoryKind, gpu: Gpu, start: Option<u64>, mut mapping: MmapMut) -> Region {
        let bytes = mapping.as_mut_ptr();
        let size = mapping.len();
        let span = Span { start: start.unwrap_or(bytes as u64), size, bytes, writable: true };
        Region { mapping: Some(mapping), ..Region::new(kind, gpu, span) }
    }

    pub fn on_host(&self) -> bool {
        matches!(self.kind, MemoryKind::HostAllocation | MemoryKind::Registered)
    }
}

pub(super) fn fresh(size: usize) -> Result<MmapMut> {
    require!(size > 0, INVALID_VALUE, "the size is 0");
    let mut mapping =
        MmapOptions::new().len(size).no_reserve_swap().map_anon().or(Err(OUT_OF_MEMORY))?;
    if size <= POISON_LIMIT {
        mapping.fill(POISON);
    }
    Ok(mapping)
}

#[derive(Default)]
pub(super) struct Memory {
    /// By device address.
    pub regions: BTreeMap<u64, Region>,
    addresses_used: u64,
}

impl Memory {
    /// An address that has never been used, and that other processes are unlikely to use.
    pub fn reserve(&mut self, size: usize) -> u64 {
        let start =
            FIRST_ADDRESS + (u64::from(std::process::id() % 4096) << 40) + self.addresses_used;
        self.addresses_used += (size.next_multiple_of(GRANULE) + 2 * GRANULE) as u64;
        start
    }

    pub fn insert(&mut self, region: Region) -> u64 {
        let start = region.span.start;
        self.regions.insert(start, region);
        start
    }

    pub fn of_kind(&self, kind: MemoryKind) -> impl Iterator<Item = &Region> {
        self.regions.values().filter(move |region| region.kind == kind)
    }

    pub fn pinned(&self) -> impl Iterator<Item = &Region> {
        self.regions.values().filter(|region| region.on_host())
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pinned().map(|region| region.span.size).sum()
    }

    /// The region at a device address.
    pub fn at(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address - region.span.start < region.span.size as u64 && !region.planned).then_some(region)
    }

    /// The region at a device or host address, and the offset into it.
    pub fn at_either(&self, address: u64) -> Option<(&Region, usize)> {
        let on_device =
            self.at(address).map(|region| (region, (address - region.span.start) as usize));
        on_device.or_else(|| {
            let mut offsets =
                self.pinned().map(|r| (r, (address as usize).wrapping_sub(r.span.bytes.addr())));
            offsets.find(|(region, offset)| *offset < region.span.size)
        })
    }

    /// The region of a kind that starts exactly here.
    pub fn starting(&mut self, address: u64, kind: MemoryKind) -> Result<&mut Region> {
        let region = self.regions.get_mut(&address).filter(|region| region.kind == kind);
        region.ok_or_else(|| {
            violation!(INVALID_VALUE, "no live {kind:?} region starts at {address:#x}")
        })
    }

    /// Says what a device address that is in no region might have been meant for.
    pub fn explain(&self, address: u64) -> String {
        let before = self.regions.range(..=address).next_back().map(|(_, region)| region.span);
        match before.map(|span| (address - span.start, span.size)) {
            _ if self.at_either(address).is_some() => {
                format!("{address:#x} is a host pointer: ask for its device pointer")
            }
            _ if !is_device_address(address) => {
                format!("{address:#x} is host memory that is not pinned")
            }
            Some((offset, size)) if offset < (size + GRANULE) as u64 => {
                format!("overrun: offset {offset} of {size} bytes")
            }
            _ => format!("{address:#x} is not allocated, or no longer"),
        }
    }
}

pub(super) fn is_device_address(address: u64) -> bool {
    address >= FIRST_ADDRESS
}

impl Driver {
    /// The memory at an address and whether it is the host's, if a kernel on this GPU may touch it.
    pub(super) fn reach(&self, gpu: Gpu, address: u64) -> Result<(Span, bool)> {
        let Some(region) = self.memory.at(address) else {
            return Err(violation!(ILLEGAL_ADDRESS, "{}", self.memory.explain(address)));
        };
        let peer = region.kind == MemoryKind::Device
            && self.contexts[gpu].peers[region.gpu]
            && self.controls.setting("virtual_memory") == 0;
        require!(
            region.on_host() || region.managed || region.gpu == gpu || peer,
            ILLEGAL_ADDRESS,
            "GPU {gpu} has no peer access to {address:#x}, which is in the context of GPU {}",
            region.gpu
        );
        Ok((region.span, region.on_host()))
    }

    fn free_bytes(&self, gpu: Gpu) -> usize {
        let regions = self.memory.of_kind(MemoryKind::Device).filter(|region| region.gpu == gpu);
        let used = regions.map(|region| region.span.size).sum();
        (self.controls.setting("device_memory") as usize).saturating_sub(used)
    }

    fn allocate(&mut self, size: usize) -> Result<&mut Region> {
        let gpu = self.current()?;
        if size > self.free_bytes(gpu) {
            return Err(OUT_OF_MEMORY.into());
        }
        self.controls.costs.allocation_calls += 1;
        let start = Some(self.memory.reserve(size));
        let address =
            self.memory.insert(Region::owning(MemoryKind::Device, gpu, start, fresh(size)?));
        self.memory.starting(address, MemoryKind::Device)
    }

    /// Freeing waits for the GPU that owns the memory, and for no other.
    pub(super) fn free(&mut self, address: u64, kind: MemoryKind) -> Result {
        self.current()?;
        self.forbid_in_capture()?;
        let gpu = self.memory.starting(address, kind)?.gpu;
        self.finish_where(|other| other == gpu)?;
        if let Some(region) = self.memory.regions.remove(&address) {
            region.report_importers(&mut self.controls);
        }
        Ok(())
    }

    /// Writes an attribute of an address, which is zero for memory that CUDA does not know.
    ///
    /// # Safety
    /// `data` has room for the attribute's type.
    unsafe fn pointer_attribute(&self, data: *mut c_void, attribute: u32, address: u64) -> Result {
        let size = match attribute {
            1 | 3 | 4 | 7 | 11 | 12 => 8,
            2 | 8 | 9 => 4,
            _ => return Err(violation!(INVALID_VALUE, "attribute {attribute} is not simulated")),
        };
        let value = self.memory.at_either(address).map_or(0, |(region, offset)| match attribute {
            1 => context_handle(region.gpu),
            2 => {
                if region.on_host() {
                    1
                } else {
                    2
                }
            }
            3 => region.span.start + offset as u64,
            4 if region.on_host() => region.span.bytes as u64 + offset as u64,
            7 => region.span.start, // The buffer's id.
            8 => region.managed.into(),
            9 => self.ordinal(region.home) as u64,
            11 => address - offset as u64,
            12 => region.span.size as u64,
            _ => 0, // Device memory has no host pointer.
        });
        // SAFETY: the caller's promise.
        unsafe { data.copy_from(value.to_le_bytes().as_ptr().cast(), size) };
        Ok(())
    }
}

exports!(
    fn cuMemAlloc_v2(d: _, address: Out<u64>, size: usize) {
        let address = out(address)?;
        d.current()?;
        d.forbid_in_capture()?;
        *address = d.allocate(size)?.span.start;
    }

    /// Unlike the real thing, the host cannot touch it.
    fn cuMemAllocManaged(d: _, address: Out<u64>, size: usize, _flags: u32) {
        let address = out(address)?;
        d.forbid_in_capture()?;
        let region = d.allocate(size)?;
        region.managed = true;
        *address = region.span.start;
    }

    /// In a capture, the address stays unknown to every call until the graph has run.
    fn cuMemAllocAsync(d: _, address: Out<u64>, size: usize, stream: Handle) {
        let address = out(address)?;
        let planned = d.resolve(stream)?.1.capture.is_some();
        let region = d.allocate(size)?;
        region.planned = planned;
        let start = region.span.start;
        *address = start;
        let map = move |d: &mut Driver| {
            d.memory.starting(start, MemoryKind::Device).map(|region| region.planned = false)
        };
        d.enqueue(stream, Arc::new(map))?;
    }

    fn cuMemFree_v2(d: _, address: u64) {
        if address != 0 {
            d.free(address, MemoryKind::Device)?;
        }
    }

    fn cuMemGetInfo_v2(d: _, free: Out<usize>, total: Out<usize>) {
        let gpu = d.current()?;
        *out(free)? = d.free_bytes(gpu);
        *out(total)? = d.controls.setting("device_memory") as usize;
    }

    fn cuMemGetAddressRange_v2(d: _, base: Out<u64>, size: Out<usize>, address: u64) {
        d.current()?;
        let span = d.memory.at(address).ok_or(NOT_FOUND)?.span;
        *base.unwrap_or(&mut 0) = span.start;
        *size.unwrap_or(&mut 0) = span.size;
    }

    /// # Safety
    /// `data` has room for the attribute's type.
    unsafe fn cuPointerGetAttribute(d: _, data: *mut c_void, attribute: u32, address: u64) {
        let has = |(region, _): &(&Region, usize)| attribute != 4 || region.on_host();
        let on_host = d.memory.at_either(address).filter(has).ok_or(INVALID_VALUE)?.0.on_host();
        // There is a device pointer only if this context's kernels can follow it.
        if attribute == 3 && !on_host {
            let gpu = d.current()?;
            d.reach(gpu, address).or(Err(INVALID_VALUE))?;
        }
        // SAFETY: the caller's promise.
        unsafe { d.pointer_attribute(data, attribute, address) }?;
    }

    /// # Safety
    /// Both arrays hold `count` entries, and each of `data` has room for its attribute's type.
    unsafe fn cuPointerGetAttributes(
        d: _,
        count: u32,
        attributes: *const u32,
        data: *const *mut c_void,
        address: u64,
    ) {
        for at in 0..count as usize {
            // SAFETY: the caller's promise.
            unsafe { d.pointer_attribute(*data.add(at), *attributes.add(at), address) }?;
        }
    }
);
