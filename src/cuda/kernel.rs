//! Launching the kernels whose PTX is built into the library.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use super::driver::{Handle, cuda};
use super::gpu::Context;
use super::stream::Stream;
use crate::error::Result;
use crate::host::fork::lock;

const JIT_ERROR_LOG_BUFFER: u32 = 5;
const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
const LOG_BYTES: usize = 4096;

/// A kernel that takes one struct by value.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// From a `static`, since its address stands for the module.
    pub(crate) ptx: &'static str,
    pub(crate) name: &'static CStr,
    pub(crate) threads: usize,
}

#[derive(Default)]
pub(super) struct Loaded {
    modules: HashMap<usize, Handle>,
    functions: HashMap<&'static CStr, Handle>,
}

impl Context {
    /// Loads a kernel ahead of its first launch, which would otherwise wait for the whole GPU.
    pub(crate) fn load(&self, kernel: Kernel) -> Result<Handle> {
        let mut loaded = lock(&self.loaded);
        if let Some(&function) = loaded.functions.get(kernel.name) {
            return Ok(function);
        }
        let key = kernel.ptx.as_ptr() as usize;
        let (mut module, mut function) = (loaded.modules.get(&key).copied().unwrap_or(0), 0);
        if module == 0 {
            module = self.load_module(kernel.ptx)?;
            loaded.modules.insert(key, module);
        }
        // SAFETY: the output is a live local, and the name a C string.
        unsafe {
            cuda!(self.driver, cuModuleGetFunction(&mut function, module, kernel.name.as_ptr()))?
        };
        loaded.functions.insert(kernel.name, function);
        Ok(function)
    }

    /// Has the driver compile the PTX. An error ends with the compiler's log.
    fn load_module(&self, ptx: &str) -> Result<Handle> {
        let ptx = CString::new(ptx).expect("PTX is text");
        let mut log = [0u8; LOG_BYTES];
        let mut options = [JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr() as usize, LOG_BYTES - 1];
        let mut module = 0;
        // SAFETY: the outputs are live locals, the image is a C string, and the log has that size.
        let loaded = unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            cuda!(self.driver, cuModuleLoadDataEx(&mut module, ptx.as_ptr(), 2, options, values))
        };
        loaded.map(|()| module).map_err(|mut error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            if !log.trim().is_empty() {
                error.message += &format!("; the driver's log says: {}", log.trim());
            }
            error.about("cannot load rowfeed's kernels, which need compute capability 7.5")
        })
    }

    /// Queues `blocks` blocks. `argument` must have the layout of the kernel's parameter.
    pub(crate) fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        argument: &impl bytemuck::NoUninit,
        stream: Stream,
    ) -> Result<()> {
        let (function, threads) = (self.load(kernel)?, kernel.threads as u32);
        let blocks = u32::try_from(blocks).expect("kernels loop over their work");
        let mut arguments = [bytemuck::bytes_of(argument).as_ptr().cast_mut().cast()];
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the driver copies the one argument before it returns.
        unsafe {
            cuda!(
                self.driver,
                cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream.0,
                    arguments,
                    null_mut()
                )
            )
        }
    }
}
