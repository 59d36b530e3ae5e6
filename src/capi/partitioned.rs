//! The partitioned store, whose rows are on many ranks. Shims over `Partitioned`.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use super::array::{self, rowfeed_array};
use super::book::rowfeed_book;
use super::comm::{self, rowfeed_comm};
use super::gather_options::{self, rowfeed_gather_options};
use super::guard::guard;
use super::ipc::{self, rowfeed_import_options};
use super::sized::{self, Options, Versioned};
use super::status::{self, rowfeed_status};
use super::store::rowfeed_store;
use super::tensor::{rowfeed_layout, write_layout};
use super::{handle, ptr};
use crate::comm::Communicator;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::partitioned::{self, ExchangeLookup, Partitioned, PartitionedTable};

/// One rank's view of named tables whose rows are spread over the ranks of a job.
///
/// A row comes from the local store if that holds its id, and otherwise from a rank that holds the
/// partition to which the book gives it. Every store is asked by global id.
pub struct rowfeed_partitioned {
    pub(super) parts: Arc<Partitioned>,
    /// What rowfeed_partitioned_info points to.
    names: Vec<*const c_char>,
    _names: Vec<CString>,
    address: Option<CString>,
}

impl rowfeed_partitioned {
    fn new(parts: Partitioned) -> Result<Self> {
        let text = |text: &str| {
            CString::new(text).map_err(|_| error!(BadFormat, "{text:?} has a NUL character in it"))
        };
        let names = parts.tables().iter().map(|table| text(&table.name));
        let owned = names.collect::<Result<Vec<_>>>()?;
        let address = parts.info().address.as_deref().map(text).transpose()?;
        let names = owned.iter().map(|name| name.as_ptr()).collect();
        Ok(Self { parts: Arc::new(parts), names, _names: owned, address })
    }
}

/// How a rank joins a partitioned store. Ranks must agree only on `encrypt`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_partitioned_options {
    /// Set by rowfeed_partitioned_options_init.
    pub struct_size: usize,
    /// The address on which to answer fetches, such as "10.0.0.5:0", where port 0 picks a free one.
    /// With NULL, the default, other hosts reach this rank's rows only by exchange.
    pub listen: *const c_char,
    /// The partition that this rank holds, or -1, the default, for the one numbered as the rank is.
    /// Several ranks may hold the same.
    pub partition: i32,
    /// Unless it is 0, this rank and the others on its host map each other's stores, and read them
    /// without the network. The default is 1.
    pub map_same_host: i32,
    /// Unless it is 0, fetches use TLS 1.3, with keys that the ranks make when they connect. The
    /// default is 1. With 0, whoever can read the network can read every row.
    pub encrypt: i64,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_partitioned_options {}

impl Options for rowfeed_partitioned_options {
    const DEFAULT: Self =
        Self { struct_size: 0, listen: null(), partition: -1, map_same_host: 1, encrypt: 1 };
}

/// What a partitioned store is, and what this handle has done. Pointers last as long as the handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_partitioned_info {
    /// Set this to sizeof(rowfeed_partitioned_info).
    pub struct_size: usize,
    /// The names of the tables, sorted.
    pub tables: *const *const c_char,
    /// The length of tables.
    pub table_count: usize,
    /// Where the rank answers fetches, or NULL.
    pub address: *const c_char,
    /// The rank that connected.
    pub rank: i32,
    /// The partition that it holds.
    pub partition: i32,
    /// Rows looked up in the local stores.
    pub local_rows: u64,
    /// Rows looked up in the mapped stores of other ranks.
    pub mapped_rows: u64,
    /// Rows asked for over the network. An id counts once in each lookup.
    pub remote_rows: u64,
    /// Rows that others have asked for over the network.
    pub served_rows: u64,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_partitioned_info {}

pub(super) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    ptr::optional_text(text, name)?.ok_or_else(|| error!(InvalidArgument, "{name} is NULL"))
}

/// Entry `i` of a list of `count` pointers, none of which may be NULL.
pub(super) unsafe fn item<T>(
    list: *const *const T,
    count: usize,
    i: usize,
    name: &str,
) -> Result<*const T> {
    let item = ptr::list(list, count, name)?[i];
    ensure!(!item.is_null(), InvalidArgument, "{name}[{i}] is NULL");
    Ok(item)
}

pub(super) fn seconds(value: f64, name: &str) -> Result<Duration> {
    ensure!(value >= 0.0, InvalidArgument, "{name} is {value}, but must be at least 0 seconds");
    Ok(Duration::try_from_secs_f64(value).unwrap_or(Duration::MAX))
}

unsafe fn table<'a>(
    parts: *const rowfeed_partitioned,
    name: *const c_char,
) -> Result<&'a PartitionedTable> {
    handle::get(parts, "parts")?.parts.table(text(name, "table")?)
}

unsafe fn read_options<'a>(
    options: *const rowfeed_partitioned_options,
) -> Result<partitioned::PartitionedOptions<'a>> {
    let options = sized::read(options)?;
    let partition = options.partition;
    ensure!(
        partition >= -1,
        InvalidArgument,
        "partition is {partition}, but partitions start at 0"
    );
    Ok(partitioned::PartitionedOptions {
        partition: usize::try_from(partition).ok(),
        listen: ptr::optional_text(options.listen, "listen")?,
        map_same_host: options.map_same_host != 0,
        encrypt: options.encrypt != 0,
    })
}

/// The whole body of an export that connects. `make` gets any error in the options or in `out`, so
/// that it reaches the other ranks.
unsafe fn connect<'a>(
    comm: *const rowfeed_comm,
    options: *const rowfeed_partitioned_options,
    out: *mut *mut rowfeed_partitioned,
    make: impl FnOnce(
        &Arc<dyn Communicator>,
        Result<partitioned::PartitionedOptions<'a>>,
    ) -> Result<Partitioned>,
) -> rowfeed_status {
    guard(|| {
        let comm = comm::or_alone(comm)?;
        let options = ptr::put(out, "parts", null_mut()).and_then(|()| read_options(options));
        let parts = rowfeed_partitioned::new(make(&comm, options)?)?;
        ptr::put(out, "parts", handle::give(parts))
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_options_init(
    options: *mut rowfeed_partitioned_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Collective. Connects `count` tables, each with a name, a local store and a book.
///
/// All ranks need the same names, dtypes and row shapes, in any order. Books may differ. With a
/// NULL `comm`, only local rows are served. rowfeed_comm_agree with a failure can take the place of
/// this call.
///
/// A name that is a JSON list of strings is a tuple in Python. However it is spaced or escaped, it
/// names the same table, and is reported as ["a", "b"].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_new(
    tables: *const *const c_char,
    stores: *const *const rowfeed_store,
    books: *const *const rowfeed_book,
    count: usize,
    comm: *const rowfeed_comm,
    options: *const rowfeed_partitioned_options,
    parts: *mut *mut rowfeed_partitioned,
) -> rowfeed_status {
    let table = |i| {
        let name = text(item(tables, count, i, "tables")?, "a table's name")?;
        let store = &handle::get(item(stores, count, i, "stores")?, "store")?.0;
        let book = &handle::get(item(books, count, i, "books")?, "book")?.0;
        Ok(PartitionedTable::new(name, store.clone(), book.clone()))
    };
    connect(comm, options, parts, |comm, options| {
        let tables = (0..count).map(table).collect::<Result<_>>();
        Partitioned::new_or_decline(comm, options.and_then(|options| Ok((tables?, options))))
    })
}

/// Collective. rowfeed_partitioned_new over what rowfeed_partitioned_split wrote to `path`. Each
/// rank maps the files of its own partition, and needs no others. Folders of different splits are
/// refused.
///
/// Unless `options` names the partition, any number of ranks R can open a split into P. With R above P,
/// rank r holds partition r % P. With R below P, it holds those from r P / R up to (r + 1) P / R, as
/// one partition numbered r. A process on its own that lacks some folders holds partition 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_open(
    path: *const c_char,
    comm: *const rowfeed_comm,
    options: *const rowfeed_partitioned_options,
    parts: *mut *mut rowfeed_partitioned,
) -> rowfeed_status {
    connect(comm, options, parts, |comm, options| {
        Partitioned::open_or_decline(
            comm,
            options.and_then(|options| Ok((ptr::path(path)?, options))),
        )
    })
}

/// Refuses new lookups, lets fetches in progress to and from this process end for at most `timeout`
/// seconds, and stops the server.
///
/// It is not collective: close only when no other rank will fetch from this one. Ranks that have
/// mapped this one's rows keep them. Closing again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_close(
    parts: *const rowfeed_partitioned,
    timeout: f64,
) -> rowfeed_status {
    guard(|| handle::get(parts, "parts")?.parts.close(seconds(timeout, "timeout")?))
}

/// Frees the handle. Once its fetches are freed too, the store closes, with a timeout of 5 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_free(parts: *mut rowfeed_partitioned) {
    handle::free(parts);
}

/// The store's tables, place and counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_get_info(
    parts: *const rowfeed_partitioned,
    info: *mut rowfeed_partitioned_info,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_partitioned { parts, names, address, .. } = handle::get(parts, "parts")?;
        let stats = parts.stats();
        let value = rowfeed_partitioned_info {
            struct_size: 0,
            tables: names.as_ptr(),
            table_count: names.len(),
            address: address.as_ref().map_or(null(), |address| address.as_ptr()),
            rank: parts.info().rank as i32,
            partition: parts.info().partition as i32,
            local_rows: stats.local_rows,
            mapped_rows: stats.mapped_rows,
            remote_rows: stats.remote_rows,
            served_rows: stats.served_rows,
        };
        sized::write(info, "info", value)
    })
}

/// The options with which the rank connected. `listen` is the address that it got, and lasts as long
/// as the handle. `partition` is the one that it holds. Set `options->struct_size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_get_options(
    parts: *const rowfeed_partitioned,
    options: *mut rowfeed_partitioned_options,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_partitioned { parts, address, .. } = handle::get(parts, "parts")?;
        let value = rowfeed_partitioned_options {
            struct_size: 0,
            listen: address.as_ref().map_or(null(), |address| address.as_ptr()),
            partition: parts.info().partition as i32,
            map_same_host: parts.map_same_host.into(),
            encrypt: parts.encrypts().into(),
        };
        sized::write(options, "options", value)
    })
}

/// The shape and element type of a whole table. Its first axis has the ids that the book covers, and
/// is -1 for a hash.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_get_layout(
    parts: *const rowfeed_partitioned,
    table: *const c_char,
    layout: *mut rowfeed_layout,
) -> rowfeed_status {
    guard(|| {
        let table = self::table(parts, table)?;
        write_layout(table.store.dtype(), &table.shape, layout)
    })
}

/// Makes a new handle to a table's local store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_get_store(
    parts: *const rowfeed_partitioned,
    table: *const c_char,
    store: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(store, "store", || Ok(rowfeed_store(self::table(parts, table)?.store.clone())))
}

/// Makes a new handle to a table's book, for rowfeed_book_find_owners. Where a split was opened on
/// fewer ranks than it has partitions, the book names the joined partitions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_get_book(
    parts: *const rowfeed_partitioned,
    table: *const c_char,
    book: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(book, "book", || Ok(rowfeed_book(self::table(parts, table)?.book.clone())))
}

/// Collective. For each i below `count`, fills `outs[i]` with the rows of `ids[i]` in `tables[i]`,
/// as rowfeed_store_gather would from the whole table.
///
/// Ranks may name different tables, or none. Success takes at most three all-to-alls. If any rank
/// has a bad id or argument, lacks the memory, or makes another collective call, all ranks fail, and
/// no output is written. An output may overlap no other, no ids and no table. Only the process that
/// connected can exchange. Outputs on a GPU are filled in the order of `stream`; ids there are first
/// copied to the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_exchange(
    parts: *const rowfeed_partitioned,
    tables: *const *const c_char,
    ids: *const *const rowfeed_array,
    outs: *const *const rowfeed_array,
    count: usize,
    stream: *mut c_void,
) -> rowfeed_status {
    rowfeed_partitioned_lookup(parts, tables, ids, null(), outs, count, stream)
}

/// Collective. rowfeed_partitioned_exchange with options for each table, as for
/// rowfeed_partitioned_gather_async. The list, or any entry of it, may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_lookup(
    parts: *const rowfeed_partitioned,
    tables: *const *const c_char,
    ids: *const *const rowfeed_array,
    options: *const *const rowfeed_gather_options,
    outs: *const *const rowfeed_array,
    count: usize,
    stream: *mut c_void,
) -> rowfeed_status {
    let lookup = |i: usize| {
        let options =
            if options.is_null() { null() } else { ptr::list(options, count, "options")?[i] };
        Ok(ExchangeLookup {
            name: text(item(tables, count, i, "tables")?, "a table's name")?,
            ids: array::any_input(item(ids, count, i, "ids")?, "ids")?,
            options: gather_options::read(options)?,
            out: array::any_output(item(outs, count, i, "outs")?, "out")?,
        })
    };
    let lookups = || {
        let lookups = (0..count).map(lookup).collect::<Result<Vec<_>>>()?;
        let named = |list, name| -> Result<Vec<array::Named>> {
            Ok(ptr::list(list, count, name)?.iter().map(|&array| (array, name)).collect())
        };
        array::ensure_apart(&named(outs, "an output")?, &named(ids, "ids")?)?;
        Ok(lookups)
    };
    guard(|| handle::get(parts, "parts")?.parts.exchange_or_decline(lookups(), stream))
}

/// Collective. Takes the place of an exchange that this rank cannot make, such as for want of
/// memory. The exchange fails on all ranks with `status` and `message`, and so does this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_decline_exchange(
    parts: *const rowfeed_partitioned,
    status: rowfeed_status,
    message: *const c_char,
) -> rowfeed_status {
    guard(|| {
        let message = ptr::optional_text(message, "message").ok().flatten();
        let kind = status::kind(status).unwrap_or(ErrorKind::Cancelled);
        let error = Error::new(kind, message.unwrap_or("it declined the exchange"));
        handle::get(parts, "parts")?.parts.decline_exchange(error)
    })
}

/// rowfeed_tensor_export for a partitioned store. An importer can fetch, but not exchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_export(
    parts: *const rowfeed_partitioned,
    handle: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let bytes = handle::get(parts, "parts")?.parts.export()?;
        ptr::put_list(&bytes, handle.cast(), capacity, (size, "size"))
    })
}

/// rowfeed_tensor_import for a partitioned store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_import(
    handle: *const c_void,
    size: usize,
    options: *const rowfeed_import_options,
    parts: *mut *mut rowfeed_partitioned,
) -> rowfeed_status {
    handle::new(parts, "parts", || {
        rowfeed_partitioned::new(ipc::import(handle, size, options, Partitioned::import_with)?)
    })
}
