//! The functions of the CUDA driver, loaded and started at first use.
//!
//! Call one through [`cuda!`], which turns its status into an error that names it.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Deref;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUipcMemHandle,
    CUjit_option, CUmodule, CUpointer_attribute, CUresult, CUstream, CUstreamCaptureMode,
    CUstreamCaptureStatus, CUuuid,
};
use once_cell::race::OnceBox;

use super::entry_points::{SharedLibrary, Status, entry_points};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::host;
use crate::host::fork::Process;

/// Only the versioned name: `libcuda.so` may be a toolkit's stub.
const LIBRARY: &str = "libcuda.so.1";
const FORKED: &str = "CUDA cannot be used in a child forked after it started; start the child by \
                      spawn, or there look up only rows that are on the host, into host memory";

pub(super) const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;
const NOT_INITIALIZED: Status = CUresult::CUDA_ERROR_NOT_INITIALIZED as Status;

// Where the driver writes an enum, pass a pointer to an integer: it may write a value that is new.
// The GPU tests read this list, to compare it with cuda.h and to make each call fail in turn.
entry_points! {
    struct DriverFunctions, as in cudarc::driver::sys, with Status for CUresult;
    cuInit(u32) -> Status;
    cuGetErrorName(Status, *mut *const c_char) -> Status;
    cuDriverGetVersion(*mut i32) -> Status;
    cuDeviceGetCount(*mut i32) -> Status;
    cuDeviceGet(*mut CUdevice, i32) -> Status;
    cuDeviceGetName(*mut c_char, i32, CUdevice) -> Status;
    cuDeviceTotalMem_v2(*mut usize, CUdevice) -> Status;
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice) -> Status;
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice) -> Status;
    cuDeviceCanAccessPeer(*mut i32, CUdevice, CUdevice) -> Status;
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Status;
    cuCtxPushCurrent_v2(CUcontext) -> Status;
    cuCtxPopCurrent_v2(*mut CUcontext) -> Status;
    cuCtxSynchronize() -> Status;
    cuCtxEnablePeerAccess(CUcontext, u32) -> Status;
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode) -> Status;
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr) -> Status;
    cuMemGetInfo_v2(*mut usize, *mut usize) -> Status;
    cuMemAlloc_v2(*mut CUdeviceptr, usize) -> Status;
    cuMemFree_v2(CUdeviceptr) -> Status;
    cuMemHostAlloc(*mut *mut c_void, usize, u32) -> Status;
    cuMemFreeHost(*mut c_void) -> Status;
    cuMemHostRegister_v2(*mut c_void, usize, u32) -> Status;
    cuMemHostUnregister(*mut c_void) -> Status;
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, u32) -> Status;
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> Status;
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> Status;
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> Status;
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream) -> Status;
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream) -> Status;
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> Status;
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, u32) -> Status;
    cuIpcCloseMemHandle(CUdeviceptr) -> Status;
    cuStreamCreate(*mut CUstream, u32) -> Status;
    cuStreamDestroy_v2(CUstream) -> Status;
    cuStreamSynchronize(CUstream) -> Status;
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus) -> Status;
    cuStreamWaitEvent(CUstream, CUevent, u32) -> Status;
    cuEventCreate(*mut CUevent, u32) -> Status;
    cuEventDestroy_v2(CUevent) -> Status;
    cuEventRecord(CUevent, CUstream) -> Status;
    cuEventQuery(CUevent) -> Status;
    cuEventSynchronize(CUevent) -> Status;
    cuModuleLoadDataEx(*mut CUmodule, *const c_void, u32, *mut CUjit_option, *mut *mut c_void) -> Status;
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Status;
    cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, *mut *mut c_void, *mut *mut c_void) -> Status;
}

pub(super) struct Driver {
    functions: DriverFunctions,
    /// The process that started it, and the only one in which it works.
    process: Process,
}

static DRIVER: OnceBox<Driver> = OnceBox::new();

impl Deref for Driver {
    type Target = DriverFunctions;

    fn deref(&self) -> &DriverFunctions {
        &self.functions
    }
}

impl Driver {
    /// The driver, loaded and started. A failure is not remembered.
    pub(super) fn get() -> Result<&'static Self> {
        let driver = DRIVER.get_or_try_init(|| Self::load().map(Box::new))?;
        ensure!(driver.process == Process::current(), Device, "{FORKED}");
        Ok(driver)
    }

    /// Whether this process, and not its parent, has started the driver. It loads nothing.
    pub(super) fn is_started() -> bool {
        DRIVER.get().is_some_and(|driver| driver.process == Process::current())
    }

    fn load() -> Result<Self> {
        let library = SharedLibrary::open(LIBRARY, 0).map_err(|cause| {
            error!(Device, "there is no GPU: the CUDA driver cannot be loaded ({cause})")
        })?;
        let functions = DriverFunctions::find(&library).map_err(|name| {
            error!(Device, "the CUDA driver has no {name}; rowfeed needs release 525 or later")
        })?;
        let driver = Self { functions, process: Process::current() };
        // SAFETY: it takes no pointer.
        match host::start_library(|| unsafe { (driver.cuInit)(0) }) {
            SUCCESS => Ok(driver),
            // Someone else started it in our parent.
            NOT_INITIALIZED => Err(driver.failure("cuInit", NOT_INITIALIZED).about(FORKED)),
            status => Err(driver.failure("cuInit", status).about("there is no usable GPU")),
        }
    }

    /// The error for a `call` that returned `status`.
    pub(super) fn failure(&self, call: &str, status: Status) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver sets `name` to a static C string, or to null for an unknown code.
        let name = unsafe {
            (self.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error { kind, message: format!("{call} failed with {} ({status})", name.to_string_lossy()) }
    }
}

/// Calls the driver, inside the caller's `unsafe` block. A `CUresult` listed after `unless` is no
/// error, and comes back as `Some`.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        match ($driver.$name)($($argument),*) {
            $crate::cuda::driver::SUCCESS => Ok(()),
            status => Err($driver.failure(stringify!($name), status)),
        }
    };
    ($driver:expr, $name:ident($($argument:expr),*), unless $($expected:ident)|+) => {
        match ($driver.$name)($($argument),*) {
            $crate::cuda::driver::SUCCESS => Ok(None),
            $(status if status == cudarc::driver::sys::CUresult::$expected as u32 => {
                Ok(Some(cudarc::driver::sys::CUresult::$expected))
            })+
            status => Err($driver.failure(stringify!($name), status)),
        }
    };
}

pub(super) use cuda;
