//! Loads and launches the kernels whose PTX is built into the library.
//!
//! The driver compiles a PTX module when the first of its kernels is needed on a GPU. Each GPU has
//! a [`KernelCache`], so that this happens once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString};
use std::ptr::{null_mut, without_provenance_mut};

use cudarc::driver::sys::CUjit_option::{
    CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
};
use cudarc::driver::sys::{CUfunction, CUmodule};

use super::context::ContextGuard;
use super::driver::cuda;
use super::stream::Stream;
use crate::error::Result;

const LOG_BYTES: usize = 4096;

/// A kernel that takes one struct by value.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// From a `static`, since its address stands for the module.
    pub(crate) ptx: &'static str,
    pub(crate) name: &'static CStr,
    pub(crate) threads: usize,
}

/// The modules and kernels that are loaded on one GPU. None is ever unloaded.
#[derive(Default)]
pub(super) struct KernelCache {
    /// By the address of the PTX.
    modules: HashMap<usize, CUmodule>,
    functions: HashMap<&'static CStr, CUfunction>,
}

// SAFETY: the handles are only passed to the driver, which lets any thread use them.
unsafe impl Send for KernelCache {}

impl KernelCache {
    /// The kernel's handle on the current GPU, which must be this cache's.
    pub(super) fn load(&mut self, context: &ContextGuard, kernel: Kernel) -> Result<CUfunction> {
        if let Some(&function) = self.functions.get(kernel.name) {
            return Ok(function);
        }
        let module = match self.modules.entry(kernel.ptx.as_ptr().addr()) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(slot) => *slot.insert(load_module(context, kernel.ptx)?),
        };
        let mut function = null_mut();
        // SAFETY: the output is a live local, and the name a C string.
        unsafe {
            cuda!(context.driver, cuModuleGetFunction(&mut function, module, kernel.name.as_ptr()))?
        };
        self.functions.insert(kernel.name, function);
        Ok(function)
    }
}

/// Has the driver compile the PTX. An error ends with the compiler's log.
fn load_module(context: &ContextGuard, ptx: &str) -> Result<CUmodule> {
    let ptx = CString::new(ptx).expect("PTX is text");
    let mut log = [0u8; LOG_BYTES];
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES - 1)];
    let mut module = null_mut();
    // SAFETY: the outputs are live locals, the image is a C string, and the log has that size.
    let loaded = unsafe {
        let image = ptx.as_ptr().cast();
        cuda!(
            context.driver,
            cuModuleLoadDataEx(&mut module, image, 2, options.as_mut_ptr(), values.as_mut_ptr())
        )
    };
    let Err(mut error) = loaded else { return Ok(module) };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    if !log.trim().is_empty() {
        error.message += &format!("; the driver's log says: {}", log.trim());
    }
    Err(error.about("cannot load rowfeed's kernels, which need compute capability 7.5"))
}

/// Queues `blocks` blocks of `threads` threads, of a function that [`KernelCache::load`] gave.
pub(super) fn launch(
    context: &ContextGuard,
    function: CUfunction,
    blocks: usize,
    threads: usize,
    argument: &[u8],
    stream: Stream,
) -> Result<()> {
    let blocks = u32::try_from(blocks).expect("kernels loop over their work");
    let threads = threads as u32;
    let mut arguments = [argument.as_ptr().cast_mut().cast()];
    let arguments = arguments.as_mut_ptr();
    let extra = null_mut();
    // SAFETY: the driver copies the one argument before it returns.
    unsafe {
        cuda!(
            context.driver,
            cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream.0, arguments, extra)
        )
    }
}
