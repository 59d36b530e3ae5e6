//! NVTX ranges, which name a thread's work on the timeline of a profiler such as Nsight Systems.
//!
//! NVTX has no library to call. A profiler names one of its own in `NVTX_INJECTION64_PATH`. Each
//! user of NVTX opens that, and lends it tables of slots, which it fills with its functions. Without
//! the variable nothing is opened, and a range costs a load and a branch.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::race::OnceBox;

use super::entry_points::SharedLibrary;
use crate::host;
use crate::host::log::fallback;

const VARIABLE: &str = "NVTX_INJECTION64_PATH";

// These are numbered as in NVTX's nvtxTypes.h.
const NVTX_VERSION: u32 = 3;
const ETID_CALLBACKS: u32 = 1;
const ETID_VERSION_INFO: u32 = 3;
const MODULE_CORE: usize = 1;
const MODULE_COUNT: usize = 7;
const CORE_RANGE_PUSH_A: usize = 9;
const CORE_RANGE_POP: usize = 11;
/// More than any module has functions.
const SLOTS_PER_MODULE: usize = 32;

type Slot = AtomicPtr<c_void>;
type SlotTable = [&'static Slot; SLOTS_PER_MODULE];
type Push = unsafe extern "C" fn(*const c_char) -> c_int;
type Pop = unsafe extern "C" fn() -> c_int;
type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;

static SLOTS: [[Slot; SLOTS_PER_MODULE]; MODULE_COUNT] =
    [const { [const { Slot::new(null_mut()) }; SLOTS_PER_MODULE] }; MODULE_COUNT];
static SLOT_TABLES: OnceBox<[SlotTable; MODULE_COUNT]> = OnceBox::new();
static PROFILER: OnceBox<Option<Profiler>> = OnceBox::new();

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    struct_size: usize,
    get_slots: extern "C" fn(c_uint, Option<&mut *const SlotTable>, Option<&mut c_uint>) -> c_int,
}

/// `NvtxExportTableVersionInfo`.
#[repr(C)]
struct VersionInfo {
    struct_size: usize,
    version: u32,
    reserved: u32,
    set_profilers_version: extern "C" fn(u32),
}

extern "C" fn get_export_table(id: u32) -> *const c_void {
    extern "C" fn ignore(_version: u32) {}
    static CALLBACKS: Callbacks = Callbacks { struct_size: size_of::<Callbacks>(), get_slots };
    static VERSION_INFO: VersionInfo = VersionInfo {
        struct_size: size_of::<VersionInfo>(),
        version: NVTX_VERSION,
        reserved: 0,
        set_profilers_version: ignore,
    };
    match id {
        ETID_CALLBACKS => (&raw const CALLBACKS).cast(),
        ETID_VERSION_INFO => (&raw const VERSION_INFO).cast(),
        _ => null(),
    }
}

/// Gives the addresses of a module's slots, and returns whether there is such a module.
extern "C" fn get_slots(
    module: c_uint,
    table: Option<&mut *const SlotTable>,
    size: Option<&mut c_uint>,
) -> c_int {
    let tables = SLOT_TABLES.get_or_init(|| Box::new(SLOTS.each_ref().map(<[_; _]>::each_ref)));
    let Some(slots) = tables.get(module as usize).filter(|_| module != 0) else { return 0 };
    if let Some(table) = table {
        *table = slots;
    }
    if let Some(size) = size {
        *size = SLOTS_PER_MODULE as c_uint - 1;
    }
    1
}

struct Profiler {
    push: Push,
    pop: Pop,
}

impl Profiler {
    /// Threads that race here each attach, which a profiler allows: every library does so itself.
    #[cold]
    fn find() -> Option<Self> {
        let path = std::env::var(VARIABLE).ok().filter(|path| !path.is_empty())?;
        let attached = host::start_library(|| Self::attach(&path));
        attached.inspect_err(|why| fallback!("{VARIABLE} gives no NVTX ranges: {why}")).ok()
    }

    fn attach(path: &str) -> Result<Self, String> {
        let library = SharedLibrary::open(path, 0)?;
        // SAFETY: this is the signature that NVTX gives the function.
        let initialize = unsafe { library.function::<Initialize>("InitializeInjectionNvtx2") };
        let initialize = initialize.map_err(|name| format!("{path} has no {name}"))?;
        // SAFETY: the tables that it is led to are static.
        let accepted = unsafe { initialize(get_export_table) } != 0;
        let push = SLOTS[MODULE_CORE][CORE_RANGE_PUSH_A].load(Ordering::Acquire);
        let pop = SLOTS[MODULE_CORE][CORE_RANGE_POP].load(Ordering::Acquire);
        if !accepted || push.is_null() || pop.is_null() {
            return Err(format!("{path} does not take them"));
        }
        // SAFETY: these slots hold `nvtxRangePushA` and `nvtxRangePop`, of a library that stays open.
        Ok(unsafe {
            Self {
                push: std::mem::transmute::<*mut c_void, Push>(push),
                pop: std::mem::transmute::<*mut c_void, Pop>(pop),
            }
        })
    }
}

/// A named span of this thread's time, which ends when it is dropped.
#[must_use = "the range ends when it is dropped"]
pub(crate) struct NvtxRange {
    profiler: Option<&'static Profiler>,
    thread: PhantomData<*const ()>,
}

impl NvtxRange {
    #[inline]
    pub(crate) fn push(name: &'static CStr) -> Self {
        let profiler = PROFILER.get_or_init(|| Box::new(Profiler::find())).as_ref();
        if let Some(profiler) = profiler {
            // SAFETY: the name is a C string.
            unsafe { (profiler.push)(name.as_ptr()) };
        }
        Self { profiler, thread: PhantomData }
    }
}

impl Drop for NvtxRange {
    #[inline]
    fn drop(&mut self) {
        if let Some(profiler) = self.profiler {
            // SAFETY: this thread has pushed a range.
            unsafe { (profiler.pop)() };
        }
    }
}
