//! Starting up, devices, their primary contexts and peer access.

use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;

use super::controls::write_text;
use super::memory::MemoryKind;
use super::{Driver, Gpu, Handle, Out, STARTED_IN, out};
use crate::error::{self, *};

pub(super) const GPUS: usize = 5;
const ISLAND: [u8; GPUS] = [0, 0, 0, 1, 1];
/// The context of GPU 0. The others follow.
const FIRST_CONTEXT: Handle = 0xc000;
/// Turing's limits, the tightest among the GPUs that the PTX runs on.
pub(super) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(super) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(super) const SHARED_BYTES: usize = 48 << 10;
pub(super) const OPT_IN_SHARED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Context {
    pub retains: usize,
    /// The GPUs whose memory this one's kernels may touch.
    pub peers: [bool; GPUS],
}

pub(super) fn can_reach(from: Gpu, to: Gpu) -> bool {
    from != to && ISLAND[from] == ISLAND[to]
}

pub(super) fn context_handle(gpu: Gpu) -> Handle {
    FIRST_CONTEXT + gpu as Handle
}

fn uuid(gpu: Gpu) -> [u8; 16] {
    std::array::from_fn(|at| (0x11 * (gpu + 1) + at) as u8)
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` lists, by index or by a unique start of a UUID. The first
/// entry that names none ends the list, and a repeat empties it.
fn visible() -> Vec<Gpu> {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return (0..GPUS).collect() };
    let named = |entry: &str| {
        let Some(start) = entry.trim().strip_prefix("GPU-") else {
            return entry.trim().parse().ok().filter(|&gpu| gpu < GPUS);
        };
        let hex = |gpu| format!("{:032x}", u128::from_be_bytes(uuid(gpu)));
        let mut matches = (0..GPUS).filter(|&gpu| hex(gpu).starts_with(&start.replace('-', "")));
        matches.next().filter(|_| matches.next().is_none())
    };
    let gpus: Vec<Gpu> = list.split(',').map_while(named).collect();
    let repeats = gpus.iter().enumerate().any(|(at, gpu)| gpus[..at].contains(gpu));
    if repeats { Vec::new() } else { gpus }
}

impl Driver {
    fn gpu(&self, ordinal: i32) -> Result<Gpu> {
        self.visible.get(ordinal as usize).copied().ok_or(INVALID_DEVICE.into())
    }

    pub(super) fn ordinal(&self, gpu: Gpu) -> i32 {
        self.visible.iter().position(|&other| other == gpu).map_or(-1, |ordinal| ordinal as i32)
    }

    pub(super) fn context(&self, handle: Handle) -> Result<Gpu> {
        let gpu = handle.wrapping_sub(FIRST_CONTEXT) as Gpu;
        require!(gpu < GPUS, INVALID_CONTEXT, "{handle:#x} is not a context");
        require!(self.contexts[gpu].retains > 0, CONTEXT_IS_DESTROYED, "the context was released");
        Ok(gpu)
    }

    pub(super) fn current(&mut self) -> Result<Gpu> {
        let top = self.thread().contexts.last().copied();
        let gpu = top.ok_or_else(|| violation!(INVALID_CONTEXT, "no context is current"))?;
        self.context(context_handle(gpu))
    }

    /// The last release takes everything in the context with it, which must not hide a leak.
    fn destroy_context(&mut self, gpu: Gpu) {
        // A fault is reported where it happens, and does not keep the context alive.
        _ = self.finish_where(|other| other == gpu);
        let count = |d: &Driver| {
            let streams = d.streams.values().filter(|stream| stream.is_created()).count();
            d.memory.regions.len() + streams + d.events.len() + d.modules.len()
        };
        let before = count(self);
        for region in self.memory.of_kind(MemoryKind::Device).filter(|region| region.gpu == gpu) {
            region.report_importers(&mut self.controls);
        }
        self.memory.regions.retain(|_, region| region.gpu != gpu);
        self.streams.retain(|_, stream| stream.gpu != gpu);
        self.events.retain(|_, event| event.gpu != gpu);
        self.modules.retain(|_, owner| *owner != gpu);
        self.functions.retain(|_, function| function.gpu != gpu);
        self.contexts[gpu] = Context::default();
        self.contexts.iter_mut().for_each(|context| context.peers[gpu] = false);
        if let left @ 1.. = before - count(self) {
            self.controls.report(format!("leak: a context was destroyed with {left} live objects"));
        }
    }
}

/// Works at any time, as the real one does.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    let Some(name) = name else { return INVALID_VALUE };
    *name = error::name(status).map_or(std::ptr::null(), |name| name.as_ptr().cast());
    if name.is_null() { INVALID_VALUE } else { SUCCESS }
}

/// Gives the name again.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    cuGetErrorName(status, text)
}

exports!(
    fn cuInit(d: _, flags: u32) {
        require!(flags == 0, INVALID_VALUE, "the flags are {flags}, not 0");
        if STARTED_IN.swap(std::process::id(), Relaxed) == 0 {
            d.visible = visible();
        }
        d.visible.first().ok_or(NO_DEVICE)?;
    }

    fn cuDriverGetVersion(_d: _, version: Out<i32>) {
        *out(version)? = 12000;
    }

    fn cuDeviceGetCount(d: _, count: Out<i32>) {
        *out(count)? = d.visible.len() as i32;
    }

    fn cuDeviceGet(d: _, device: Out<i32>, ordinal: i32) {
        d.gpu(ordinal)?;
        *out(device)? = ordinal;
    }

    /// # Safety
    /// `name` has room for `size` bytes.
    unsafe fn cuDeviceGetName(d: _, name: *mut c_char, size: i32, device: i32) {
        let text = format!("Simulated GPU {}", d.gpu(device)?);
        // SAFETY: the caller's promise.
        unsafe { write_text(&text, name, size.max(0) as usize) };
    }

    fn cuDeviceGetUuid_v2(d: _, id: Out<[u8; 16]>, device: i32) {
        *out(id)? = uuid(d.gpu(device)?);
    }

    fn cuDeviceTotalMem_v2(d: _, bytes: Out<usize>, device: i32) {
        d.gpu(device)?;
        *out(bytes)? = d.controls.setting("device_memory") as usize;
    }

    fn cuDeviceGetAttribute(d: _, value: Out<i32>, attribute: u32, device: i32) {
        let gpu = d.gpu(device)?;
        *out(value)? = match attribute {
            1 | 39 => 1024, // Threads in a block, and in a multiprocessor.
            2..=4 => MAX_BLOCK[attribute as usize - 2] as i32,
            5..=7 => MAX_GRID[attribute as usize - 5] as i32,
            8 => SHARED_BYTES as i32,
            10 => 32,                         // Warp size.
            12 | 82 => 65536,                 // Registers.
            16 => 2,                          // Multiprocessors: few, to keep grids small.
            18 | 20 | 50 | 34 | 86 | 88 => 0, // Integrated, exclusive, PCI, host atomics, pageable.
            19 | 41 | 99 | 125 => 1,          // Mapped memory, one address space, pinning, IPC.
            33 => gpu as i32 + 1,             // PCI bus.
            38 => 4 << 20,                    // L2 cache.
            75 => 7,                          // Compute capability 7.5.
            76 => 5,
            81 | 97 => OPT_IN_SHARED_BYTES as i32,
            91 => d.controls.setting("host_pointers") as i32,
            106 => 16, // Blocks in a multiprocessor.
            113 => d.controls.setting("pin_read_only") as i32,
            _ => return Err(violation!(INVALID_VALUE, "attribute {attribute} is not simulated")),
        };
    }

    fn cuDeviceCanAccessPeer(d: _, can: Out<i32>, device: i32, peer: i32) {
        *out(can)? = can_reach(d.gpu(device)?, d.gpu(peer)?).into();
    }

    fn cuDevicePrimaryCtxRetain(d: _, context: Out<Handle>, device: i32) {
        let gpu = d.gpu(device)?;
        *out(context)? = context_handle(gpu);
        d.contexts[gpu].retains += 1;
    }

    fn cuDevicePrimaryCtxRelease_v2(d: _, device: i32) {
        let gpu = d.gpu(device)?;
        match d.contexts[gpu].retains {
            0 => return Err(violation!(INVALID_CONTEXT, "more releases than retains")),
            1 => d.destroy_context(gpu),
            _ => d.contexts[gpu].retains -= 1,
        }
    }

    fn cuDevicePrimaryCtxGetState(d: _, device: i32, flags: Out<u32>, active: Out<i32>) {
        *out(active)? = (d.contexts[d.gpu(device)?].retains > 0).into();
        *out(flags)? = 0;
    }

    fn cuCtxPushCurrent_v2(d: _, context: Handle) {
        let gpu = d.context(context)?;
        d.thread().contexts.push(gpu);
    }

    fn cuCtxPopCurrent_v2(d: _, context: Out<Handle>) {
        let gpu = d.thread().contexts.pop();
        let gpu = gpu.ok_or_else(|| violation!(INVALID_CONTEXT, "no context is current"))?;
        *context.unwrap_or(&mut 0) = context_handle(gpu);
    }

    fn cuCtxSetCurrent(d: _, context: Handle) {
        let gpu = if context == 0 { None } else { Some(d.context(context)?) };
        d.thread().contexts.pop();
        d.thread().contexts.extend(gpu);
    }

    fn cuCtxGetCurrent(d: _, context: Out<Handle>) {
        *out(context)? = d.thread().contexts.last().map_or(0, |&gpu| context_handle(gpu));
    }

    fn cuCtxGetDevice(d: _, device: Out<i32>) {
        // Asking is one way to learn that there is no context, so that breaks no rule.
        let gpu = d.current().map_err(|error| error.status)?;
        *out(device)? = d.ordinal(gpu);
    }

    fn cuCtxSynchronize(d: _) {
        let gpu = d.current()?;
        d.forbid_captures(|capture| capture.gpu == gpu)?;
        d.finish_where(|other| other == gpu)?;
    }

    fn cuCtxEnablePeerAccess(d: _, peer: Handle, flags: u32) {
        let gpu = d.current()?;
        let peer = d.context(peer)?;
        require!(flags == 0, INVALID_VALUE, "the flags are {flags}, not 0");
        d.forbid_in_capture()?;
        if !can_reach(gpu, peer) {
            return Err(PEER_ACCESS_UNSUPPORTED.into());
        }
        if std::mem::replace(&mut d.contexts[gpu].peers[peer], true) {
            return Err(PEER_ACCESS_ALREADY_ENABLED.into());
        }
    }

    fn cuCtxDisablePeerAccess(d: _, peer: Handle) {
        let gpu = d.current()?;
        let peer = d.context(peer)?;
        if !std::mem::take(&mut d.contexts[gpu].peers[peer]) {
            return Err(PEER_ACCESS_NOT_ENABLED.into());
        }
    }
);
