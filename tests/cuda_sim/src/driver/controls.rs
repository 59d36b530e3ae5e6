//! The `cudasim_*` functions and `CUDASIM_*` variables by which a test steers and watches.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};

use super::costs::Costs;
use super::lock;
use super::memory::MemoryKind;
use crate::error::*;

const SETTINGS: [(&str, u64); 9] = [
    ("device_memory", 8 << 30),
    ("pin_limit", u64::MAX),
    ("pin_files", 0),
    ("pin_read_only", 1),
    ("host_pointers", 0),
    ("virtual_memory", 0),
    ("ptx_version", 90),
    ("nccl_version", 21_900),
    ("log", 0),
];

/// Failures to come.
struct PlannedFailure {
    name: Option<String>,
    /// The matching calls that succeed first.
    skip: u64,
    times: u64,
    status: Status,
}

pub(super) struct Controls {
    settings: HashMap<&'static str, u64>,
    plans: Vec<PlannedFailure>,
    calls: HashMap<&'static str, u64>,
    violations: u64,
    last_violation: String,
    pub instructions: u64,
    pub costs: Costs,
    /// By the kernel's name.
    pub launches: HashMap<String, u64>,
}

/// A call's name without its version: `cuMemAlloc` for `cuMemAlloc_v2`.
fn stem(name: &str) -> &str {
    name.trim_end_matches("_v2")
}

impl Default for Controls {
    fn default() -> Self {
        let number = |text: &str| {
            text.parse::<u64>()
                .unwrap_or_else(|_| panic!("a CUDASIM_ variable holds {text:?}, not a number"))
        };
        let setting = |(name, default): (&'static str, u64)| {
            let text = std::env::var(format!("CUDASIM_{}", name.to_uppercase()));
            (name, text.map_or(default, |text| number(&text)))
        };
        let plan = |text: &str| match text.split(':').collect::<Vec<_>>()[..] {
            [name, skip, times, status] => PlannedFailure {
                name: (!name.is_empty()).then(|| stem(name).into()),
                skip: number(skip),
                times: number(times),
                status: number(status) as Status,
            },
            _ => panic!("CUDASIM_FAIL holds {text:?}, not NAME:SKIP:TIMES:STATUS"),
        };
        let plans = std::env::var("CUDASIM_FAIL").unwrap_or_default();
        Controls {
            settings: SETTINGS.map(setting).into(),
            plans: plans.split_terminator(',').map(plan).collect(),
            calls: HashMap::new(),
            violations: 0,
            last_violation: String::new(),
            instructions: 0,
            costs: Costs::default(),
            launches: HashMap::new(),
        }
    }
}

impl Controls {
    pub fn setting(&self, name: &str) -> u64 {
        self.settings[name]
    }

    /// Counts a call, and returns the failure that is planned for it.
    pub fn count(&mut self, name: &'static str) -> Option<Status> {
        let name = stem(name);
        *self.calls.entry(name).or_default() += 1;
        let mut status = None;
        for plan in
            self.plans.iter_mut().filter(|plan| plan.name.as_ref().is_none_or(|n| n == name))
        {
            if plan.skip > 0 {
                plan.skip -= 1;
            } else if plan.times > 0 {
                plan.times -= 1;
                status = Some(plan.status);
            }
        }
        status
    }

    pub fn report(&mut self, violation: String) {
        if self.setting("log") != 0 {
            eprintln!("cuda_sim: {violation}");
        }
        self.violations += 1;
        self.last_violation = violation;
    }
}

/// # Safety
/// `name` is null or a C string.
unsafe fn text<'a>(name: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_str().unwrap_or_default())
}

/// Changes a setting. Returns 0, or 1 if there is none of that name.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudasim_set(name: *const c_char, value: u64) -> Status {
    // SAFETY: the caller's promise.
    let name = unsafe { text(name) }.unwrap_or_default();
    let old = lock().controls.settings.get_mut(name).map(|slot| std::mem::replace(slot, value));
    old.map_or(INVALID_VALUE, |_| SUCCESS)
}

/// Lets `skip` calls of this name (of any, if null) pass, then fails `times` of them with `status`.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudasim_fail(name: *const c_char, skip: u64, times: u64, status: Status) {
    // SAFETY: the caller's promise.
    let name = unsafe { text(name) }.map(|name| stem(name).into());
    lock().controls.plans.push(PlannedFailure { name, skip, times, status });
}

/// Counts the calls of this name (of any, if null), or a kernel's launches, since the last reset.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudasim_calls(name: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let name = unsafe { text(name) }.map(stem);
    let driver = lock();
    let calls = driver.controls.calls.iter();
    let launches = name.and_then(|name| driver.controls.launches.get(name));
    calls
        .filter(|call| name.is_none_or(|name| name == *call.0))
        .map(|call| call.1)
        .chain(launches)
        .sum()
}

/// Counts what README.md lists under this name. Returns -1 for any other name.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudasim_count(name: *const c_char) -> i64 {
    let driver = lock();
    let regions = |kind| driver.memory.of_kind(kind);
    let allocations = regions(MemoryKind::Device).count();
    let host_allocations = regions(MemoryKind::HostAllocation).count();
    let registrations = regions(MemoryKind::Registered).count();
    let live = [
        ("allocations", allocations),
        ("host_allocations", host_allocations),
        ("registrations", registrations),
        ("ipc_opens", regions(MemoryKind::Imported).map(|region| region.opens).sum()),
        ("streams", driver.streams.values().filter(|stream| stream.is_created()).count()),
        ("events", driver.events.len()),
        ("modules", driver.modules.len()),
        ("graphs", driver.graphs.len()),
        ("communicators", driver.nccl.live()),
        ("retains", driver.contexts.iter().map(|context| context.retains).sum()),
    ];
    // SAFETY: the caller's promise.
    let count = match unsafe { text(name) }.unwrap_or_default() {
        "live" => Some(live.iter().map(|entry| entry.1).sum()),
        "device_bytes" => Some(regions(MemoryKind::Device).map(|region| region.span.size).sum()),
        "pinned_bytes" => Some(driver.memory.pinned_bytes()),
        "pending" => Some(driver.queue.len()),
        "instructions" => Some(driver.controls.instructions as usize),
        "violations" => Some(driver.controls.violations as usize),
        name => match driver.controls.costs.get(name) {
            Some(total) => Some(total as usize),
            None => live.iter().find(|entry| entry.0 == name).map(|entry| entry.1),
        },
    };
    count.map_or(-1, |count| count as i64)
}

/// Writes the last violation since the last reset as a C string, cut to fit.
///
/// # Safety
/// `buffer` has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudasim_violation(buffer: *mut c_char, size: usize) {
    // SAFETY: the caller's promise.
    unsafe { write_text(&lock().controls.last_violation, buffer, size) }
}

/// # Safety
/// `buffer` has room for `size` bytes.
pub(super) unsafe fn write_text(text: &str, buffer: *mut c_char, size: usize) {
    if let Some(room) = size.checked_sub(1) {
        let bytes: Vec<u8> = text.bytes().take(room).chain([0]).collect();
        // SAFETY: these are at most `size` bytes.
        unsafe { buffer.copy_from(bytes.as_ptr().cast(), bytes.len()) };
    }
}

/// Runs all the work that is queued, as time would. Returns the fault, if there has been one.
#[unsafe(no_mangle)]
pub extern "C" fn cudasim_drain() -> Status {
    lock().finish_where(|_| true).map_or_else(|error| error.status, |()| SUCCESS)
}

/// Forgets the fault, violations, counts of calls, settings and planned failures. Objects live on.
#[unsafe(no_mangle)]
pub extern "C" fn cudasim_reset() {
    let mut driver = lock();
    driver.fault = None;
    driver.controls = Controls { plans: Vec::new(), ..Controls::default() };
}
