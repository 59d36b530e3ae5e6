//! The functions of NCCL, loaded at first use.
//!
//! The library is opened by its versioned name, the only one that NVIDIA's wheel has. If the
//! process has loaded a copy under that name, as PyTorch does, the dynamic linker gives that one.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::ptr::{null, null_mut};

use cudarc::nccl::sys::{
    cudaStream_t, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use once_cell::race::OnceBox;

use crate::cuda::entry_points::{SharedLibrary, Status, entry_points};
use crate::error::{Error, Result, ensure, error};

const LIBRARY: &str = "libnccl.so.2";
/// Before 2.19, one thread cannot abort what another has started.
const OLDEST_VERSION: i32 = 21_900;
const TOO_OLD: &str = "rowfeed needs NCCL 2.19 or later";

pub(super) const SUCCESS: Status = ncclResult_t::ncclSuccess as Status;
pub(super) const IN_PROGRESS: Status = ncclResult_t::ncclInProgress as Status;
const UNHANDLED_CUDA_ERROR: Status = ncclResult_t::ncclUnhandledCudaError as Status;

// cudarc lacks these. A test compares them, and the functions below, with NVIDIA's nccl.h.
const NCCL_API_MAGIC: u32 = 0xcafebeef;
const NCCL_CONFIG_UNDEF_INT: i32 = -2147483648;
const NCCL_TIMEOUT: Status = 8;

/// No call on such a communicator waits for another rank, so every wait can have a deadline.
pub(super) const NON_BLOCKING: ncclConfig_t = ncclConfig_t {
    // NCCL copies this many bytes. It leaves out the padding, where later releases have a field.
    size: offset_of!(ncclConfig_t, splitShare) + size_of::<i32>(),
    magic: NCCL_API_MAGIC,
    version: OLDEST_VERSION as u32,
    blocking: 0,
    cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
    minCTAs: NCCL_CONFIG_UNDEF_INT,
    maxCTAs: NCCL_CONFIG_UNDEF_INT,
    netName: null(),
    splitShare: NCCL_CONFIG_UNDEF_INT,
};

entry_points! {
    struct NcclLibrary, as in cudarc::nccl::sys, with Status for ncclResult_t;
    ncclGetVersion(*mut i32) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    ncclCommInitRankConfig(*mut ncclComm_t, i32, ncclUniqueId, i32, *mut ncclConfig_t) -> Status;
    ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    ncclCommCount(ncclComm_t, *mut i32) -> Status;
    ncclCommUserRank(ncclComm_t, *mut i32) -> Status;
    ncclCommCuDevice(ncclComm_t, *mut i32) -> Status;
    ncclCommFinalize(ncclComm_t) -> Status;
    ncclCommDestroy(ncclComm_t) -> Status;
    ncclCommAbort(ncclComm_t) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Status;
    ncclSend(*const c_void, usize, ncclDataType_t, i32, ncclComm_t, cudaStream_t) -> Status;
    ncclRecv(*mut c_void, usize, ncclDataType_t, i32, ncclComm_t, cudaStream_t) -> Status;
}

/// "2.19.3" for 21903.
pub(super) fn version_text(code: i32) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

impl NcclLibrary {
    /// The copy that the process has loaded, such as PyTorch's, or else the system's.
    pub(super) fn get() -> Result<&'static Self> {
        Self::open(0, "NCCL cannot be loaded; put its folder in LD_LIBRARY_PATH")
    }

    /// Only a copy that is loaded: a handle from any other would mean nothing to it.
    pub(super) fn loaded() -> Result<&'static Self> {
        Self::open(libc::RTLD_NOLOAD, "this process has not loaded NCCL; link it dynamically")
    }

    fn open(flags: i32, otherwise: &str) -> Result<&'static Self> {
        static OPEN: OnceBox<NcclLibrary> = OnceBox::new();
        OPEN.get_or_try_init(|| {
            let shared = SharedLibrary::open(LIBRARY, flags)
                .map_err(|cause| error!(Device, "{otherwise} ({cause})"))?;
            let library = Self::find(&shared).map_err(|_| error!(Device, "{TOO_OLD}"))?;
            let version = library.version()?;
            ensure!(
                version >= OLDEST_VERSION,
                Device,
                "{TOO_OLD}, but this is {}",
                version_text(version)
            );
            Ok(Box::new(library))
        })
    }

    /// Its release, as a number like [`OLDEST_VERSION`].
    pub(super) fn version(&self) -> Result<i32> {
        let mut code = 0;
        // SAFETY: the output is a live local.
        self.check("telling its version", unsafe { (self.ncclGetVersion)(&mut code) })?;
        Ok(code)
    }

    /// Fails unless `status` is success.
    pub(super) fn check(&self, doing: &str, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(self.failure(doing, status)) }
    }

    fn failure(&self, doing: &str, status: Status) -> Error {
        // SAFETY: both return static C strings, and the second ignores its argument.
        let texts = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().trim().to_owned())
        };
        let cause = texts.join(": ");
        let message = format!("NCCL failed while {doing}: {}", cause.trim_end_matches(": "));
        match status {
            UNHANDLED_CUDA_ERROR => error!(Device, "{message}"),
            NCCL_TIMEOUT => error!(Timeout, "{message}"),
            _ => error!(Peer, "{message}"),
        }
    }
}
