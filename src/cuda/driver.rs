//! The driver's entry points. Results are integers, not enums, since newer drivers add codes.

use std::ffi::{CStr, c_char, c_void};

use once_cell::race::OnceBox;

use crate::error::{Error, Kind, Result, ensure, error};
use crate::host;
use crate::host::fork::Process;

/// A context, stream, event, module or function.
pub(super) type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct IpcHandle(pub(super) [u8; 64]);

pub(super) const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
pub(super) const PEER_ACCESS_UNSUPPORTED: u32 = 217;
pub(super) const NOT_READY: u32 = 600;
pub(super) const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub(super) const TOO_MANY_PEERS: u32 = 711;

const LIBRARY: &CStr = c"libcuda.so.1";
const FORKED: &str = "CUDA cannot be used in a child forked after it started; look rows up into host \
                      memory there, or start the child by spawn";

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> u32,)+
            process: Process,
        }

        impl Driver {
            unsafe fn find(library: *mut c_void) -> Result<Self> {
                Ok(Self {
                    $($name: {
                        let name = stringify!($name);
                        // SAFETY: the library is open, and its header gives the symbol this type.
                        unsafe {
                            let symbol = libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast());
                            ensure!(!symbol.is_null(), Device, "the CUDA driver has no {name}; rowfeed needs release 525 or later");
                            std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> u32>(symbol)
                        }
                    },)+
                    process: Process::current(),
                })
            }
        }
    };
}

// A test compares these with NVIDIA's cuda.h.
entry_points! {
    cuInit(u32);
    cuGetErrorName(u32, *mut *const c_char);
    cuDriverGetVersion(*mut i32);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceTotalMem_v2(*mut usize, i32);
    cuDeviceGetUuid_v2(*mut [u8; 16], i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(Handle, u32);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuPointerGetAttribute(*mut c_void, u32, u64);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut u8, usize, u32);
    cuMemFreeHost(*mut u8);
    cuMemHostRegister_v2(*const u8, usize, u32);
    cuMemHostUnregister(*const u8);
    cuMemHostGetDevicePointer_v2(*mut u64, *const u8, u32);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, u32);
    cuIpcCloseMemHandle(u64);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamIsCapturing(Handle, *mut u32);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuModuleLoadDataEx(*mut Handle, *const c_char, u32, *mut u32, *mut usize);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, *mut *mut c_void);
}

impl Driver {
    /// The driver, loaded and started. A failure is not remembered.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: OnceBox<Driver> = OnceBox::new();
        let driver = DRIVER.get_or_try_init(|| Self::load().map(Box::new))?;
        ensure!(driver.process == Process::current(), Device, "{FORKED}");
        Ok(driver)
    }

    fn load() -> Result<Self> {
        // Only by its versioned name: `libcuda.so` may be a toolkit's stub. It is never closed.
        // SAFETY: the name is a C string, as is the reason for a failure.
        let driver = unsafe {
            let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                return Err(error!(
                    Device,
                    "there is no GPU: the CUDA driver cannot be loaded ({cause})"
                ));
            }
            Self::find(library)?
        };
        // SAFETY: it takes no pointer.
        match host::start_library(|| unsafe { (driver.cuInit)(0) }) {
            0 => Ok(driver),
            // Someone else started it in our parent.
            NOT_INITIALIZED => Err(driver.failure("cuInit", NOT_INITIALIZED).about(FORKED)),
            status => Err(driver.failure("cuInit", status).about("there is no usable GPU")),
        }
    }

    pub(super) fn failure(&self, call: &str, status: u32) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver sets `name` to a static C string, or to null for an unknown code.
        let name = unsafe {
            (self.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = if status == OUT_OF_MEMORY { Kind::OutOfMemory } else { Kind::Device };
        Error { kind, message: format!("{call} failed with {} ({status})", name.to_string_lossy()) }
    }
}

/// Calls the driver, inside the caller's `unsafe` block. A status listed after `unless` is no error,
/// and comes back as `Some`.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        match ($driver.$name)($($argument),*) {
            0 => Ok(()),
            status => Err($driver.failure(stringify!($name), status)),
        }
    };
    ($driver:expr, $name:ident($($argument:expr),*), unless $($expected:ident)|+) => {
        match ($driver.$name)($($argument),*) {
            0 => Ok(None),
            status if [$($crate::cuda::driver::$expected),+].contains(&status) => Ok(Some(status)),
            status => Err($driver.failure(stringify!($name), status)),
        }
    };
}

pub(super) use cuda;
