//! The feature store. Shims over `Store`; what it shares with the tensor is in `table.rs`.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use super::array::{self, rowfeed_array};
use super::gather_options::rowfeed_gather_options;
use super::guard::guard;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::strings::rowfeed_strings;
use super::table::{self, TableHandle};
use super::tensor::{get_layout, rowfeed_layout, rowfeed_tensor};
use super::{handle, ptr};
use crate::cuda::array::HostCopy;
use crate::error::{Result, ensure, error};
use crate::table::{STORAGES, Storage, Store, StoreOptions, Tiers};

/// Rows are held as they are given.
pub const ROWFEED_STORAGE_PLAIN: i64 = 0;
/// Each value is held as a float16.
pub const ROWFEED_STORAGE_F16: i64 = 1;
/// Each value is held as a bfloat16.
pub const ROWFEED_STORAGE_BF16: i64 = 2;
/// Each value is held as an int8, and each row has a float32 scale.
pub const ROWFEED_STORAGE_INT8: i64 = 3;

pub(super) fn read_storage(code: i64) -> Result<Option<Storage>> {
    let known = STORAGES.into_iter().find(|&storage| storage as i64 == code);
    ensure!(
        known.is_some() || code == ROWFEED_STORAGE_PLAIN,
        InvalidArgument,
        "storage is {code}, but must be one of the ROWFEED_STORAGE_ values"
    );
    Ok(known)
}

/// An immutable table whose rows are looked up by id.
pub struct rowfeed_store(pub(super) Store);

impl TableHandle for rowfeed_store {
    const NAME: &str = "store";
    type View = Store;

    fn view(&self) -> &Store {
        &self.0
    }
}

/// How a store maps ids to rows, and which rows it also keeps on GPUs. With neither map, an id is
/// a row number. The arrays are copied.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_store_options {
    /// Set by rowfeed_store_options_init.
    pub struct_size: usize,
    /// A vector of integers with the row of each id from 0, or a negative value for none.
    pub id2index: *const rowfeed_array,
    /// A vector of integers with the id of each row: any values that fit int64, but none twice.
    pub ids: *const rowfeed_array,
    /// A score for each row, such as its in-degree: the best go to GPUs and to the cache of
    /// host_bytes. By default the first do.
    pub hotness: *const rowfeed_array,
    /// The fraction of the rows that each device group holds. The default is 0; above 1 means all.
    pub split_ratio: f64,
    /// In place of split_ratio, the bytes of rows that each device group holds.
    pub gpu_bytes: u64,
    /// The ordinals of the GPUs of each device group, one group after another.
    pub group_devices: *const i32,
    /// How many GPUs each group has.
    pub group_sizes: *const i32,
    /// The number of groups. With 0, the default, GPUs are grouped by peer access, except that one
    /// of several ranks on a machine uses only its own GPU: `device`, or that of its local rank.
    pub group_count: i32,
    /// A GPU to prepare now, or -1, the default. Of the groups found by peer access, only
    /// the one with this GPU is then used.
    pub device: i32,
    /// A ROWFEED_STORAGE_ value. With any but the default, PLAIN, the store holds a compressed copy
    /// of a float table in place of the table, and gathers decode it to the table's dtype. A finite
    /// value that would become infinite is an error, and so with INT8 is a NaN or an infinity.
    pub storage: i64,
    /// In place of id2index or ids, a store of as many rows, whose id map this one shares.
    pub ids_from: *const rowfeed_store,
    /// The bytes of rows from the store's files that it holds in shared memory, hottest first, once
    /// for all the processes that import it. The default is 0. With any, GPUs do not pin the files.
    pub host_bytes: u64,
    /// In place of ids, a string for each row: each of at most 1 MiB, and none twice. Gathers from such
    /// a store take row numbers, which rowfeed_store_find_strings gives.
    pub string_ids: *const rowfeed_strings,
    /// Unless it is 0, the default, rows that are on GPUs are not kept on the host as well. Reading
    /// them then needs CUDA, and in an importer a live exporter. With a share on GPUs, the other
    /// rows that are in host memory are copied, so that the memory which they came from can be freed.
    pub no_host_copy: i64,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_store_options {}

impl Options for rowfeed_store_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        id2index: null(),
        ids: null(),
        hotness: null(),
        split_ratio: 0.0,
        gpu_bytes: 0,
        group_devices: null(),
        group_sizes: null(),
        group_count: 0,
        device: -1,
        storage: ROWFEED_STORAGE_PLAIN,
        ids_from: null(),
        host_bytes: 0,
        string_ids: null(),
        no_host_copy: 0,
    };
}

unsafe fn read_groups(options: &rowfeed_store_options) -> Result<Vec<Vec<i32>>> {
    let length = |value: i32, name| {
        usize::try_from(value).map_err(|_| error!(InvalidArgument, "{name} is {value}"))
    };
    let sizes =
        ptr::list(options.group_sizes, length(options.group_count, "group_count")?, "group_sizes")?;
    let sizes =
        sizes.iter().map(|&size| length(size, "a group's size")).collect::<Result<Vec<_>>>()?;
    let mut devices =
        ptr::list(options.group_devices, sizes.iter().sum(), "group_devices")?.iter().copied();
    Ok(sizes.into_iter().map(|size| devices.by_ref().take(size).collect()).collect())
}

/// Has `make` turn the options, as Rust reads them, into a store.
unsafe fn make(
    options: *const rowfeed_store_options,
    make: impl FnOnce(&StoreOptions) -> Result<Store>,
) -> Result<rowfeed_store> {
    let options = sized::read(options)?;
    let arrays = [
        array::optional_on_host(options.id2index, "id2index")?,
        array::optional_on_host(options.ids, "ids")?,
        array::optional_on_host(options.hotness, "hotness")?,
    ];
    let [id2index, ids, hotness] =
        arrays.each_ref().map(|copy| copy.as_ref().map(HostCopy::array).cloned());
    let tiers = Tiers {
        split_ratio: options.split_ratio,
        gpu_bytes: options.gpu_bytes as usize,
        host_bytes: options.host_bytes as usize,
        hotness,
        device_groups: read_groups(&options)?,
        device: (options.device != -1).then_some(options.device),
        no_host_copy: options.no_host_copy != 0,
    };
    let storage = read_storage(options.storage)?;
    let ids_from = handle::optional(options.ids_from, "ids_from")?.map(|other| &other.0);
    let string_ids = options.string_ids.as_ref().map(|ids| ids.read()).transpose()?;
    make(&StoreOptions { id2index, ids, string_ids, ids_from, tiers, storage }).map(rowfeed_store)
}

/// Where a store's bytes are, and how many rows this handle has served.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_store_stats {
    /// Set this to sizeof(rowfeed_store_stats).
    pub struct_size: usize,
    /// Bytes of rows in shared memory.
    pub shared_bytes: u64,
    /// Bytes of rows in mapped files.
    pub file_bytes: u64,
    /// Bytes of rows in the caller's memory.
    pub borrowed_bytes: u64,
    /// Bytes of the id map.
    pub id_map_bytes: u64,
    /// Rows served into host memory.
    pub host_hits: u64,
    /// Bytes of rows on GPUs, over all device groups.
    pub gpu_bytes: u64,
    /// Bytes of host rows that a GPU reads in place.
    pub pinned_bytes: u64,
    /// Bytes of host rows that could not be pinned, and reach a GPU by staged copies.
    pub staged_bytes: u64,
    /// Rows that a GPU found in its own memory. Like the next three, it counts finished gathers.
    pub gpu_hits: u64,
    /// Rows that a GPU read from another.
    pub peer_hits: u64,
    /// Rows that a GPU read from pinned host memory.
    pub pinned_hits: u64,
    /// Rows that reached a GPU by staged copies.
    pub staged_hits: u64,
    /// Bytes of rows that host_bytes holds in memory.
    pub cache_bytes: u64,
    /// Rows that the host has read from those, for itself, for a GPU or for another rank.
    pub cache_hits: u64,
    /// Rows that it has read from a file instead, whether or not the kernel had that page in memory.
    pub disk_hits: u64,
    /// Bytes of rows that are on GPUs and not on the host. Only no_host_copy gives any.
    pub gpu_only_bytes: u64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_store_stats {}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_options_init(
    options: *mut rowfeed_store_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a store over the rows of `tensor`, without a copy unless it compresses them, or they are
/// a compressed store's. Unless `options` has no_host_copy, shards on GPUs also get a copy on the
/// host, so that a lookup into host memory never needs CUDA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_new(
    tensor: *const rowfeed_tensor,
    options: *const rowfeed_store_options,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        make(options, |options| Store::new(&handle::get(tensor, "tensor")?.0, options))
    })
}

/// Makes a store over a file, as rowfeed_tensor_open maps it. A file from rowfeed_store_save brings
/// its storage, and its id map unless `options` has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_open(
    path: *const c_char,
    name: *const c_char,
    options: *const rowfeed_store_options,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        let name = ptr::optional_text(name, "name")?;
        make(options, |options| Store::open(ptr::path(path)?, name, options))
    })
}

/// Makes a store of the rows of `count` others, in order. Each id keeps its row, unless `options`
/// has a map of its own. Either all that have rows have an id map, with no id twice, or none has.
///
/// Rows that all have the same storage keep it. Others are decoded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_concat(
    shards: *const *const rowfeed_store,
    count: usize,
    options: *const rowfeed_store_options,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        let shards = table::shards(shards, count)?;
        make(options, |options| Store::concat(&shards, options))
    })
}

/// As rowfeed_tensor_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_free(store: *mut rowfeed_store) {
    handle::free(store);
}

/// The shape and element type of the store's table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_layout(
    store: *const rowfeed_store,
    layout: *mut rowfeed_layout,
) -> rowfeed_status {
    get_layout(store, layout)
}

/// How the store holds its rows, as a ROWFEED_STORAGE_ value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_storage(
    store: *const rowfeed_store,
    storage: *mut i64,
) -> rowfeed_status {
    table::with(store, |table| {
        let code = table.storage().map_or(ROWFEED_STORAGE_PLAIN, |storage| storage as i64);
        ptr::put(storage, "storage", code)
    })
}

/// The storage, no_host_copy, split_ratio and host_bytes that the store has, however it was made: the
/// last two are those of the whole rows that it holds. The other options are left at their defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_options(
    store: *const rowfeed_store,
    options: *mut rowfeed_store_options,
) -> rowfeed_status {
    guard(|| {
        let store = &handle::get(store, "store")?.0;
        let value = rowfeed_store_options {
            storage: store.storage().map_or(ROWFEED_STORAGE_PLAIN, |storage| storage as i64),
            split_ratio: store.split_ratio(),
            host_bytes: store.host_bytes() as u64,
            no_host_copy: (store.stats()?.gpu_only_bytes > 0).into(),
            ..rowfeed_store_options::DEFAULT
        };
        sized::write(options, "options", value)
    })
}

/// Makes a new handle to the store's table, in which rows go by number. Nothing is copied:
/// compressed rows stay so, and are decoded as they are read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_tensor(
    store: *const rowfeed_store,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || Ok(rowfeed_tensor(handle::get(store, "store")?.0.tensor())))
}

/// rowfeed_tensor_select for a store. The rows keep their ids, if the store has any, so that none may
/// then come twice. They also keep their copies on GPUs and in the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_select(
    source: *const rowfeed_store,
    rows: *const rowfeed_array,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || {
        let rows = array::any_input(rows, "rows")?.settled_on_host()?;
        handle::get(source, "source")?.0.select(rows.array()).map(rowfeed_store)
    })
}

/// The store's sizes and counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_get_stats(
    store: *const rowfeed_store,
    stats: *mut rowfeed_store_stats,
) -> rowfeed_status {
    guard(|| {
        let found = handle::get(store, "store")?.0.stats()?;
        let value = rowfeed_store_stats {
            struct_size: 0,
            shared_bytes: found.shared_bytes as u64,
            file_bytes: found.file_bytes as u64,
            borrowed_bytes: found.borrowed_bytes as u64,
            id_map_bytes: found.id_map_bytes as u64,
            host_hits: found.host_hits,
            gpu_bytes: found.gpu_bytes as u64,
            pinned_bytes: found.pinned_bytes as u64,
            staged_bytes: found.staged_bytes as u64,
            gpu_hits: found.gpu_hits,
            peer_hits: found.peer_hits,
            pinned_hits: found.pinned_hits,
            staged_hits: found.staged_hits,
            cache_bytes: found.cache_bytes as u64,
            cache_hits: found.cache_hits,
            disk_hits: found.disk_hits,
            gpu_only_bytes: found.gpu_only_bytes as u64,
        };
        sized::write(stats, "stats", value)
    })
}

/// Copies the rows of `ids` to `out`, as rowfeed_tensor_gather does, through the store's id map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_gather(
    store: *const rowfeed_store,
    ids: *const rowfeed_array,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    table::lookup(store, ids, null(), out, stream)
}

/// rowfeed_store_gather with options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_lookup(
    store: *const rowfeed_store,
    ids: *const rowfeed_array,
    options: *const rowfeed_gather_options,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    table::lookup(store, ids, options, out, stream)
}

/// As rowfeed_tensor_check.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_check(
    store: *const rowfeed_store,
    device: i32,
    stream: *mut c_void,
) -> rowfeed_status {
    table::check(store, device, stream)
}

/// As rowfeed_tensor_prepare. It also copies the id map to that GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_prepare(
    store: *const rowfeed_store,
    device: i32,
) -> rowfeed_status {
    table::prepare(store, device)
}

/// Writes the rows and the id map as a .safetensors file. The file appears whole and durable, or
/// what was at `path` stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_save(
    store: *const rowfeed_store,
    path: *const c_char,
) -> rowfeed_status {
    guard(|| handle::get(store, "store")?.0.save(ptr::path(path)?))
}
