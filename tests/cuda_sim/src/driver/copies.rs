//! Copies and memsets, which make the host wait only where CUDA says that they do.
//!
//! Every function that takes a host address asks for the same thing: that the bytes be valid for
//! the call if they are pageable, and until the copy has run if they are pinned.
#![allow(clippy::missing_safety_doc)]

use std::sync::Arc;

use super::memory::is_device_address;
use super::{Driver, Handle};
use crate::error::*;

const LEGACY: Handle = 1;

#[derive(Clone, Copy, PartialEq)]
enum MemoryType {
    Pageable,
    Pinned,
    Device,
}

/// An address, with what the call says about it.
#[derive(Clone, Copy)]
enum Endpoint {
    Host(u64),
    Device(u64),
    Either(u64),
}

impl Driver {
    /// The bytes behind a range, which must lie within one region.
    pub(super) fn bytes(&self, address: u64, size: usize, writes: bool) -> Result<*mut u8> {
        let Some((region, offset)) = self.memory.at_either(address) else {
            return Err(violation!(INVALID_VALUE, "{}", self.memory.explain(address)));
        };
        let limit = region.span.size;
        let kind = region.kind;
        require!(
            size <= limit - offset,
            INVALID_VALUE,
            "overrun: {size} bytes at offset {offset} of a {kind:?} region of {limit}"
        );
        require!(region.span.writable || !writes, INVALID_VALUE, "{address:#x} is read-only");
        Ok(region.span.bytes.wrapping_add(offset))
    }

    /// The same when the work runs, by when the memory may be gone.
    fn bytes_now(&self, address: u64, size: usize, writes: bool) -> Result<*mut u8> {
        let gone = |_| {
            violation!(ILLEGAL_ADDRESS, "{address:#x} was freed or unpinned under a queued copy")
        };
        self.bytes(address, size, writes).map_err(gone)
    }

    fn place(&self, end: Endpoint, size: usize, writes: bool) -> Result<(u64, MemoryType)> {
        let (Endpoint::Host(address) | Endpoint::Device(address) | Endpoint::Either(address)) = end;
        let region = self.memory.at_either(address);
        match end {
            _ if address == 0 => return Err(violation!(INVALID_VALUE, "an address is null")),
            Endpoint::Host(_) => require!(
                !is_device_address(address),
                INVALID_VALUE,
                "{address:#x} is not on the host"
            ),
            Endpoint::Device(_) => {
                require!(region.is_some(), INVALID_VALUE, "{}", self.memory.explain(address))
            }
            Endpoint::Either(_) => {}
        }
        if region.is_none() && !is_device_address(address) {
            return Ok((address, MemoryType::Pageable));
        }
        self.bytes(address, size, writes)?;
        let on_host = region.is_some_and(|(region, _)| region.on_host());
        Ok((address, if on_host { MemoryType::Pinned } else { MemoryType::Device }))
    }

    /// With no stream, the copy is one of the "synchronous" ones.
    fn copy(
        &mut self,
        to: Endpoint,
        from: Endpoint,
        size: usize,
        stream: Option<Handle>,
    ) -> Result {
        self.current()?;
        if size == 0 {
            return Ok(());
        }
        let (to, target) = self.place(to, size, true)?;
        let (from, source) = self.place(from, size, false)?;
        let (key, _) = self.resolve(stream.unwrap_or(LEGACY))?;
        let waits = match (source, target) {
            // These two return before the data has landed, even when they are "synchronous".
            (MemoryType::Pageable | MemoryType::Device, MemoryType::Device) => false,
            (MemoryType::Pinned, MemoryType::Device) | (MemoryType::Device, MemoryType::Pinned) => {
                stream.is_none()
            }
            _ => true,
        };
        if waits || source == MemoryType::Pageable {
            self.forbid_capturing(key)?;
        }
        if waits || source == MemoryType::Pageable && stream.is_none() {
            self.synchronize(key)?;
        }
        // SAFETY: the caller lends pageable bytes for the call.
        let stage = || unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
        let staged = (source == MemoryType::Pageable).then(stage);
        let work = move |d: &mut Driver| {
            let from = staged
                .as_ref()
                .map_or_else(|| d.bytes_now(from, size, false), |s| Ok(s.as_ptr().cast_mut()))?;
            let to = if target == MemoryType::Pageable {
                to as *mut u8
            } else {
                d.bytes_now(to, size, true)?
            };
            // SAFETY: both ranges were just checked, but for a pageable target, which the call
            // waits for.
            unsafe { to.copy_from(from, size) };
            match (source == MemoryType::Device, target == MemoryType::Device) {
                (false, true) => d.controls.costs.host_to_device_bytes += size as u64,
                (true, false) => d.controls.costs.device_to_host_bytes += size as u64,
                _ => {}
            }
            Ok(())
        };
        self.enqueue(key, Arc::new(work))?;
        if waits { self.synchronize(key) } else { Ok(()) }
    }

    fn set<const N: usize>(
        &mut self,
        to: u64,
        value: [u8; N],
        count: usize,
        stream: Option<Handle>,
    ) -> Result {
        self.current()?;
        if count == 0 {
            return Ok(());
        }
        require!(to.is_multiple_of(N as u64), INVALID_VALUE, "{to:#x} is not aligned to {N} bytes");
        let (_, place) = self.place(Endpoint::Device(to), count.saturating_mul(N), true)?;
        let work = move |d: &mut Driver| {
            let cells = d.bytes_now(to, count * N, true)?.cast::<[u8; N]>();
            // SAFETY: the range was just checked.
            (0..count).for_each(|at| unsafe { cells.add(at).write(value) });
            Ok(())
        };
        self.enqueue(stream.unwrap_or(LEGACY), Arc::new(work))?;
        if place == MemoryType::Pinned && stream.is_none() {
            self.synchronize(LEGACY)
        } else {
            Ok(())
        }
    }
}

exports!(
    unsafe fn cuMemcpyHtoD_v2(d: _, to: u64, from: u64, size: usize) {
        d.copy(Endpoint::Device(to), Endpoint::Host(from), size, None)?;
    }

    unsafe fn cuMemcpyHtoDAsync_v2(d: _, to: u64, from: u64, size: usize, stream: Handle) {
        d.copy(Endpoint::Device(to), Endpoint::Host(from), size, Some(stream))?;
    }

    unsafe fn cuMemcpyDtoH_v2(d: _, to: u64, from: u64, size: usize) {
        d.copy(Endpoint::Host(to), Endpoint::Device(from), size, None)?;
    }

    unsafe fn cuMemcpyDtoHAsync_v2(d: _, to: u64, from: u64, size: usize, stream: Handle) {
        d.copy(Endpoint::Host(to), Endpoint::Device(from), size, Some(stream))?;
    }

    unsafe fn cuMemcpy(d: _, to: u64, from: u64, size: usize) {
        d.copy(Endpoint::Either(to), Endpoint::Either(from), size, None)?;
    }

    unsafe fn cuMemcpyAsync(d: _, to: u64, from: u64, size: usize, stream: Handle) {
        d.copy(Endpoint::Either(to), Endpoint::Either(from), size, Some(stream))?;
    }

    fn cuMemcpyDtoD_v2(d: _, to: u64, from: u64, size: usize) {
        d.copy(Endpoint::Device(to), Endpoint::Device(from), size, None)?;
    }

    fn cuMemcpyDtoDAsync_v2(d: _, to: u64, from: u64, size: usize, stream: Handle) {
        d.copy(Endpoint::Device(to), Endpoint::Device(from), size, Some(stream))?;
    }

    fn cuMemcpyPeer(
        d: _,
        to: u64,
        to_context: Handle,
        from: u64,
        from_context: Handle,
        size: usize,
    ) {
        d.context(to_context).and(d.context(from_context))?;
        d.copy(Endpoint::Device(to), Endpoint::Device(from), size, None)?;
    }

    fn cuMemcpyPeerAsync(
        d: _,
        to: u64,
        to_context: Handle,
        from: u64,
        from_context: Handle,
        size: usize,
        stream: Handle,
    ) {
        d.context(to_context).and(d.context(from_context))?;
        d.copy(Endpoint::Device(to), Endpoint::Device(from), size, Some(stream))?;
    }

    fn cuMemsetD8_v2(d: _, to: u64, value: u8, count: usize) {
        d.set(to, [value], count, None)?;
    }

    fn cuMemsetD8Async(d: _, to: u64, value: u8, count: usize, stream: Handle) {
        d.set(to, [value], count, Some(stream))?;
    }

    fn cuMemsetD32_v2(d: _, to: u64, value: u32, count: usize) {
        d.set(to, value.to_le_bytes(), count, None)?;
    }

    fn cuMemsetD32Async(d: _, to: u64, value: u32, count: usize, stream: Handle) {
        d.set(to, value.to_le_bytes(), count, Some(stream))?;
    }
);
