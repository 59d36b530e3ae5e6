//! GPUs, their primary contexts, and which of them can read each other's memory.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Mutex;

use super::driver::{self, Driver, Handle, cuda};
use super::kernel::Loaded;
use super::memory::{DeviceMemory, POINTER_DEVICE_ORDINAL, PinnedMemory};
use super::pool::{self, Pool};
use super::stream::Event;
use crate::error::{Result, ensure};
use crate::host;
use crate::host::fork::ProcessLocal;

const MULTIPROCESSOR_COUNT: u32 = 16;
const CAPTURE_MODE_RELAXED: u32 = 2;

/// Each GPU in use. Its context, kernels and pools stay until the process ends, since making a
/// context again takes a large part of a second.
static IN_USE: ProcessLocal<Mutex<Vec<&'static Gpu>>> = ProcessLocal::new();

pub(crate) struct Gpu {
    pub(crate) ordinal: i32,
    /// The same in every process, unlike the ordinal.
    pub(crate) uuid: [u8; 16],
    pub(crate) multiprocessors: usize,
    device: i32,
    context: Handle,
    pub(super) loaded: Mutex<Loaded>,
    pub(super) staging: Pool<PinnedMemory>,
    pub(super) scratch: Pool<DeviceMemory>,
    pub(super) spare_events: Mutex<Vec<Event>>,
}

/// The driver's number for the GPU, which gets no context by this.
pub(super) fn device(ordinal: i32) -> Result<i32> {
    let (driver, count, mut device) = (Driver::get()?, Gpu::count()?, 0);
    ensure!(
        (0..count).contains(&ordinal),
        Device,
        "there is no GPU {ordinal}: this process sees {count}, numbered from 0"
    );
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGet(&mut device, ordinal))? };
    Ok(device)
}

fn uuid(device: i32) -> Result<[u8; 16]> {
    let (driver, mut uuid) = (Driver::get()?, [0; 16]);
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGetUuid_v2(&mut uuid, device))? };
    Ok(uuid)
}

fn can_read(device: i32, peer: i32) -> Result<bool> {
    let (driver, mut can) = (Driver::get()?, 0);
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceCanAccessPeer(&mut can, device, peer))? };
    Ok(can != 0)
}

/// All GPUs, in groups within which each can read every other.
pub(crate) fn peer_groups() -> Result<Vec<Vec<i32>>> {
    let mut groups: Vec<Vec<i32>> = Vec::new();
    'gpus: for ordinal in 0..Gpu::count()? {
        'groups: for group in &mut groups {
            for &member in group.iter() {
                let (one, other) = (device(ordinal)?, device(member)?);
                if !(can_read(one, other)? && can_read(other, one)?) {
                    continue 'groups;
                }
            }
            group.push(ordinal);
            continue 'gpus;
        }
        groups.push(vec![ordinal]);
    }
    Ok(groups)
}

impl Gpu {
    pub(crate) fn count() -> Result<i32> {
        let (driver, mut count) = (Driver::get()?, 0);
        // SAFETY: the output is a live local.
        unsafe { cuda!(driver, cuDeviceGetCount(&mut count))? };
        Ok(count)
    }

    pub(crate) fn get(ordinal: i32) -> Result<&'static Self> {
        let driver = Driver::get().map_err(|error| error.about(format_args!("GPU {ordinal}")))?;
        let mut in_use = IN_USE.lock();
        if let Some(gpu) = in_use.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let (device, mut multiprocessors, mut context) = (device(ordinal)?, 0, 0);
        let uuid = uuid(device)?;
        let idle_limit = pool::idle_limit()?;
        // SAFETY: the outputs are live locals.
        unsafe {
            cuda!(
                driver,
                cuDeviceGetAttribute(&mut multiprocessors, MULTIPROCESSOR_COUNT, device)
            )?;
            host::start_library(|| cuda!(driver, cuDevicePrimaryCtxRetain(&mut context, device)))?;
        }
        in_use.push(Box::leak(Box::new(Self {
            ordinal,
            uuid,
            multiprocessors: multiprocessors as usize,
            device,
            context,
            loaded: Mutex::default(),
            staging: Pool::new(idle_limit),
            scratch: Pool::new(idle_limit),
            spare_events: Mutex::default(),
        })));
        Ok(in_use[in_use.len() - 1])
    }

    /// Those on which this process has made a context.
    pub(crate) fn in_use() -> Vec<&'static Self> {
        IN_USE.lock().clone()
    }

    /// The ordinal of the GPU that holds an address. It makes no context.
    pub(crate) fn holding(address: u64) -> Result<i32> {
        let driver = Driver::get()?;
        let mut ordinal = 0i32;
        // SAFETY: the attribute is an int, and the output a live local.
        let unknown = unsafe {
            let out = (&raw mut ordinal).cast();
            cuda!(driver, cuPointerGetAttribute(out, POINTER_DEVICE_ORDINAL, address), unless INVALID_VALUE)?
        };
        ensure!(unknown.is_none(), InvalidArgument, "{address:#x} is not CUDA memory");
        Ok(ordinal)
    }

    /// The ordinal of the GPU with that UUID, if this process sees it.
    pub(crate) fn find(wanted: [u8; 16]) -> Result<Option<i32>> {
        for ordinal in 0..Self::count()? {
            if uuid(device(ordinal)?)? == wanted {
                return Ok(Some(ordinal));
            }
        }
        Ok(None)
    }

    /// Makes this GPU current until the result is dropped. It fails in a forked child, so that no
    /// destructor calls the driver there.
    pub(crate) fn enter(&'static self) -> Result<Context> {
        let (driver, mut mode) = (Driver::get()?, CAPTURE_MODE_RELAXED);
        // SAFETY: the context is retained for good.
        unsafe { cuda!(driver, cuCtxPushCurrent_v2(self.context))? };
        let mut context = Context { gpu: self, driver, callers_mode: None, thread: PhantomData };
        // In the default mode, our allocating or polling would ruin a capture on any other thread.
        // SAFETY: the mode is a live local.
        unsafe { cuda!(driver, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        context.callers_mode = Some(mode);
        Ok(context)
    }
}

/// Proof that a GPU is current on this thread. Drop these in the reverse order of entering.
pub(crate) struct Context {
    pub(crate) gpu: &'static Gpu,
    pub(super) driver: &'static Driver,
    callers_mode: Option<u32>,
    thread: PhantomData<*const ()>,
}

impl Deref for Context {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        self.gpu
    }
}

impl Context {
    /// Waits for all work on this GPU, the caller's included.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { cuda!(self.driver, cuCtxSynchronize()) }
    }

    /// Lets this GPU's kernels read the memory of `peer`, and says whether they can.
    pub(super) fn reach(&self, peer: &Gpu) -> Result<bool> {
        if peer.ordinal == self.ordinal {
            return Ok(true);
        }
        if !can_read(self.device, peer.device)? {
            return Ok(false);
        }
        // SAFETY: the peer's context is retained for good.
        let refusal = unsafe {
            cuda!(
                self.driver,
                cuCtxEnablePeerAccess(peer.context, 0),
                unless PEER_ACCESS_ALREADY_ENABLED | PEER_ACCESS_UNSUPPORTED | TOO_MANY_PEERS
            )?
        };
        Ok(refusal.is_none_or(|status| status == driver::PEER_ACCESS_ALREADY_ENABLED))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Every use of the GPU ends here.
        if self.callers_mode.is_some() {
            self.trim_scratch();
        }
        // SAFETY: the outputs are live locals. Neither call can fail while the driver works.
        unsafe {
            if let Some(mut mode) = self.callers_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
            }
            (self.driver.cuCtxPopCurrent_v2)(&mut 0);
        }
    }
}
