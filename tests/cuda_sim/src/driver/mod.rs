//! The driver: all of its state behind one lock, and the gate that every call passes.

#![allow(non_snake_case)] // The exports have CUDA's names.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Instant;

use crate::error::*;

/// Exports functions as driver calls. Each gets the driver as its first parameter, and returns
/// `Ok(())` unless its body leaves early with an error.
macro_rules! exports {
    ($(
        $(#[$attribute:meta])*
        $(unsafe $($never:lifetime)?)? fn $name:ident
        ($driver:ident: _ $(, $arg:ident: $type:ty)* $(,)?) $body:block
    )*) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub $(unsafe $($never)?)? extern "C" fn $name($($arg: $type),*) -> Status {
            $crate::driver::call(stringify!($name), |$driver| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod capture;
mod controls;
mod copies;
mod costs;
mod devices;
mod ipc;
mod memory;
mod modules;
mod nccl;
mod pinned;
mod queue;
mod streams;

pub mod api {
    pub use super::{Handle, capture::*, controls::*, copies::*, devices::*, ipc::*, memory::*};
    pub use super::{modules::*, nccl::*, pinned::*, streams::*};
}

/// A context, stream, event, module, function or graph. No value is used twice.
pub type Handle = u64;
/// A GPU's place in the machine, which `CUDA_VISIBLE_DEVICES` does not change.
type Gpu = usize;
/// Where a call writes a result.
type Out<'a, T> = Option<&'a mut T>;

fn out<T>(pointer: Out<'_, T>) -> Result<&mut T> {
    pointer.ok_or_else(|| violation!(INVALID_VALUE, "a result pointer is null"))
}

#[derive(Default)]
struct Driver {
    controls: controls::Controls,
    /// The GPU of each ordinal. Empty until `cuInit` succeeds.
    visible: Vec<Gpu>,
    contexts: [devices::Context; devices::GPUS],
    threads: BTreeMap<u64, Thread>,
    memory: memory::Memory,
    queue: queue::Queue,
    streams: BTreeMap<Handle, streams::Stream>,
    events: BTreeMap<Handle, streams::Event>,
    modules: BTreeMap<Handle, Gpu>,
    functions: BTreeMap<Handle, modules::Function>,
    captures: BTreeMap<Handle, capture::Capture>,
    graphs: BTreeMap<Handle, capture::Graph>,
    nccl: nccl::Nccl,
    /// The fault that has ruined CUDA for this process.
    fault: Option<Status>,
}

#[derive(Default)]
struct Thread {
    contexts: Vec<Gpu>,
    capture_mode: u32,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
/// The process that called `cuInit`, or zero.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);

// Neither has a destructor, so the driver can be called from other destructors.
thread_local! {
    static THREAD: u64 = new_handle();
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0x1_0000);
    NEXT.fetch_add(16, Relaxed)
}

fn this_thread() -> u64 {
    THREAD.with(|id| *id)
}

fn lock() -> MutexGuard<'static, Driver> {
    DRIVER.lock().expect("a panic in an export aborts the process")
}

fn find<'a, T>(
    table: &'a mut BTreeMap<Handle, T>,
    handle: Handle,
    kind: &str,
) -> Result<&'a mut T> {
    table
        .get_mut(&handle)
        .ok_or_else(|| violation!(INVALID_HANDLE, "{handle:#x} is not a live {kind}"))
}

/// The calls that still work after a fault.
fn survives_fault(name: &str) -> bool {
    let families =
        ["cuInit", "cuDriver", "cuDevice", "cuCtxGet", "cuCtxSet", "cuCtxPush", "cuCtxPop"];
    families.iter().any(|family| name.starts_with(family))
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> Status {
    let start = Instant::now();
    if IN_HOST_FUNCTION.get() {
        return NOT_PERMITTED;
    }
    if ![0, std::process::id()].contains(&STARTED_IN.load(Relaxed)) {
        // A thread that the child lacks may hold the lock.
        if let Ok(mut driver) = DRIVER.try_lock() {
            driver.controls.report(format!("{name}: called in a child forked after cuInit"));
        }
        return NOT_INITIALIZED;
    }
    let mut driver = lock();
    if let Some(injected) = driver.controls.count(name) {
        return injected;
    }
    if driver.visible.is_empty() && !matches!(name, "cuInit" | "cuDriverGetVersion") {
        return NOT_INITIALIZED;
    }
    if let Some(fault) = driver.fault.filter(|_| !survives_fault(name)) {
        return fault;
    }
    driver.controls.costs.call_has_waited = false;
    let outcome = body(&mut driver);
    let costs = &mut driver.controls.costs;
    costs.synchronizations += u64::from(costs.call_has_waited);
    costs.driver_nanoseconds += start.elapsed().as_nanos() as u64;
    let Err(error) = outcome else { return SUCCESS };
    if let Some(why) = error.violation {
        driver.controls.report(format!("{name}: {why}"));
    }
    error.status
}

impl Driver {
    fn thread(&mut self) -> &mut Thread {
        self.threads.entry(this_thread()).or_default()
    }
}
