//! Loading PTX and launching its kernels.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use super::controls::write_text;
use super::devices::{MAX_BLOCK, MAX_GRID, OPT_IN_SHARED_BYTES, SHARED_BYTES};
use super::{Driver, Gpu, Handle, Out, find, new_handle, out};
use crate::error::*;
use crate::machine::Launch;
use crate::ptx::{self, Kernel};

const MAX_DYNAMIC_SHARED: u32 = 8;
const SHARED_CARVEOUT: u32 = 9;
const ERROR_LOG: u32 = 5;
const ERROR_LOG_SIZE: u32 = 6;

pub(super) struct Function {
    pub gpu: Gpu,
    module: Handle,
    kernel: Arc<Kernel>,
    max_dynamic_shared: usize,
}

impl Driver {
    /// What the compiler logs for PTX that is newer than the driver.
    fn version_refusal(&self, image: &CStr) -> Option<String> {
        let text = image.to_str().ok()?;
        let version = text.lines().find_map(|line| line.strip_prefix(".version "))?.trim();
        let newest = self.controls.setting("ptx_version");
        (version.replace('.', "").parse::<u64>().ok()? > newest).then(|| {
            format!(
                "Unsupported .version {version}; current version is '{}.{}'",
                newest / 10,
                newest % 10
            )
        })
    }

    fn load(&mut self, image: &CStr) -> Result<Handle> {
        let gpu = self.current()?;
        self.forbid_in_capture()?;
        if self.version_refusal(image).is_some() {
            return Err(UNSUPPORTED_PTX_VERSION.into());
        }
        let kernels =
            ptx::parse(&image.to_string_lossy()).map_err(|why| violation!(INVALID_PTX, "{why}"))?;
        let module = new_handle();
        self.modules.insert(module, gpu);
        for kernel in kernels.into_iter().map(Arc::new) {
            let max_dynamic_shared = SHARED_BYTES - kernel.shared_bytes;
            self.functions
                .insert(new_handle(), Function { gpu, module, kernel, max_dynamic_shared });
        }
        Ok(module)
    }

    fn launch(&mut self, function: Handle, launch: Launch, stream: Handle) -> Result {
        let Function { gpu, module, max_dynamic_shared, .. } = self.functions[&function];
        require!(self.current()? == gpu, INVALID_HANDLE, "the kernel is of another context");
        require!(
            self.resolve(stream)?.1.gpu == gpu,
            INVALID_HANDLE,
            "the stream is of another context"
        );
        let Launch { grid, block, dynamic_shared, ref kernel, .. } = launch;
        let fits = |size: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&size[axis]))
        };
        require!(
            fits(grid, MAX_GRID)
                && fits(block, MAX_BLOCK)
                && block.iter().product::<u32>() <= kernel.max_threads,
            INVALID_VALUE,
            "{} cannot have a grid of {grid:?} and blocks of {block:?}",
            kernel.name
        );
        require!(
            dynamic_shared <= max_dynamic_shared,
            INVALID_VALUE,
            "{dynamic_shared} bytes of dynamic shared memory are more than {max_dynamic_shared}"
        );
        let work = move |d: &mut Driver| {
            require!(
                d.modules.contains_key(&module),
                LAUNCH_FAILED,
                "{} was unloaded",
                launch.kernel.name
            );
            let (instructions, traffic) = launch.run(&|address| d.reach(gpu, address))?;
            d.controls.instructions += instructions;
            d.controls.costs.add_launch(grid, traffic);
            Ok(())
        };
        self.enqueue(stream, Arc::new(work))
    }
}

exports!(
    /// # Safety
    /// `image` is a C string.
    unsafe fn cuModuleLoadData(d: _, module: Out<Handle>, image: *const c_char) {
        // SAFETY: the caller's promise.
        *out(module)? = d.load(unsafe { CStr::from_ptr(image) })?;
    }

    /// Of the options, only the error log is honoured.
    ///
    /// # Safety
    /// `image` is a C string, both arrays hold `count` entries, and a log has the size given.
    unsafe fn cuModuleLoadDataEx(
        d: _,
        module: Out<Handle>,
        image: *const c_char,
        count: u32,
        options: *const u32,
        values: *const usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let value = |option| {
                (0..count as usize).find(|&at| *options.add(at) == option).map(|at| *values.add(at))
            };
            let refusal = d.version_refusal(CStr::from_ptr(image));
            *out(module)? = d.load(CStr::from_ptr(image)).inspect_err(|error| {
                if let (Some(log), Some(size), Some(why)) = (
                    value(ERROR_LOG),
                    value(ERROR_LOG_SIZE),
                    error.violation.as_ref().or(refusal.as_ref()),
                ) {
                    write_text(why, log as *mut c_char, size as u32 as usize);
                }
            })?;
        }
    }

    fn cuModuleUnload(d: _, module: Handle) {
        let gpu = *find(&mut d.modules, module, "module")?;
        require!(d.current()? == gpu, INVALID_CONTEXT, "the module is of another context");
        d.forbid_in_capture()?;
        d.finish_where(|other| other == gpu)?;
        d.modules.remove(&module);
        d.functions.retain(|_, function| function.module != module);
    }

    /// # Safety
    /// `name` is a C string.
    unsafe fn cuModuleGetFunction(
        d: _,
        function: Out<Handle>,
        module: Handle,
        name: *const c_char,
    ) {
        find(&mut d.modules, module, "module")?;
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = d.functions.iter().find(|(_, f)| f.module == module && f.kernel.name == name);
        *out(function)? = *found.ok_or(NOT_FOUND)?.0;
    }

    fn cuFuncGetAttribute(d: _, value: Out<i32>, attribute: u32, function: Handle) {
        let function = find(&mut d.functions, function, "function")?;
        *out(value)? = match attribute {
            0 => function.kernel.max_threads as i32,
            1 => function.kernel.shared_bytes as i32,
            MAX_DYNAMIC_SHARED => function.max_dynamic_shared as i32,
            _ => return Err(violation!(INVALID_VALUE, "attribute {attribute} is not simulated")),
        };
    }

    fn cuFuncSetAttribute(d: _, function: Handle, attribute: u32, value: i32) {
        let function = find(&mut d.functions, function, "function")?;
        let room = OPT_IN_SHARED_BYTES - function.kernel.shared_bytes;
        match attribute {
            MAX_DYNAMIC_SHARED if value as usize <= room => {
                function.max_dynamic_shared = value as usize
            }
            SHARED_CARVEOUT => {}
            _ => return Err(violation!(INVALID_VALUE, "attribute {attribute} cannot be {value}")),
        }
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        d: _,
        blocks: Out<i32>,
        function: Handle,
        threads: i32,
        dynamic_shared: usize,
    ) {
        let shared =
            find(&mut d.functions, function, "function")?.kernel.shared_bytes + dynamic_shared;
        *out(blocks)? = (1024 / threads.max(64)).min((OPT_IN_SHARED_BYTES / shared.max(1)) as i32);
    }

    /// # Safety
    /// `arguments` points at each of the kernel's parameters.
    unsafe fn cuLaunchKernel(
        d: _,
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        arguments: *const *const c_void,
        extra: *const *const c_void,
    ) {
        let kernel = find(&mut d.functions, function, "function")?.kernel.clone();
        require!(extra.is_null(), NOT_SUPPORTED, "`extra` is not simulated");
        require!(
            !arguments.is_null() || kernel.parameters.is_empty(),
            INVALID_VALUE,
            "no arguments"
        );
        let mut parameters = Vec::new();
        for (at, place) in kernel.parameters.iter().enumerate() {
            parameters.resize(place.start, 0);
            // SAFETY: the caller's promise.
            parameters.extend(unsafe {
                std::slice::from_raw_parts((*arguments.add(at)).cast::<u8>(), place.len())
            });
        }
        *d.controls.launches.entry(kernel.name.to_string()).or_default() += 1;
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let launch =
            Launch { kernel, grid, block, dynamic_shared: dynamic_shared as usize, parameters };
        d.launch(function, launch, stream)?;
    }
);
