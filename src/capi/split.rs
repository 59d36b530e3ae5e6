//! Splitting tables into the folders of a partitioned store.

use std::ffi::c_char;

use super::array::{self, rowfeed_array};
use super::book::rowfeed_book;
use super::guard::guard;
use super::partitioned::{item, text};
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::store::read_storage;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::error::{Result, error};
use crate::partitioned::folders::{self, SplitTable};

/// Which rows of the other partitions each partition also holds, and in what form.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_split_options {
    /// Set by rowfeed_split_options_init.
    pub struct_size: usize,
    /// NULL, or for each table NULL or its hotness: a score for each id, or a row of such scores
    /// for each partition, of any real type. With a hashed or sparse book, it has a score for each
    /// row. Ties go to the lowest id.
    pub hotness: *const *const rowfeed_array,
    /// How many of the hottest rows to cache, in each table that has a hotness.
    pub cache_rows: i64,
    /// NULL, or for each table the ROWFEED_STORAGE_ value with which to write it.
    pub storage: *const i64,
    /// NULL, or for each table NULL or the id of each row, such as rowfeed_store_get_ids gives for
    /// rowfeed_store_get_rows_of_ids. The book and the hotness then go by these ids.
    pub ids: *const *const rowfeed_array,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_split_options {}

impl Options for rowfeed_split_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        hotness: std::ptr::null(),
        cache_rows: 0,
        storage: std::ptr::null(),
        ids: std::ptr::null(),
    };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_split_options_init(
    options: *mut rowfeed_split_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Splits `count` whole tables by their books. It writes one folder for each partition under `path`,
/// for rowfeed_partitioned_open. An id is a row number, unless the options give ids.
///
/// `path` must be new, or an empty folder, which stays as it is but for its contents. After a
/// success all is durable, and after a failure nothing is left. One partition of one table is in
/// memory at a time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_split(
    tables: *const *const c_char,
    rows: *const *const rowfeed_tensor,
    books: *const *const rowfeed_book,
    count: usize,
    options: *const rowfeed_split_options,
    path: *const c_char,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_split_options { hotness, cache_rows, storage, ids, .. } = sized::read(options)?;
        let cache_rows = usize::try_from(cache_rows).map_err(|_| {
            error!(InvalidArgument, "cache_rows is {cache_rows}, but must be at least 0")
        })?;
        let storages = ptr::list(storage, if storage.is_null() { 0 } else { count }, "storage")?;
        let whole = |i| {
            let hotness = item(hotness, count, i, "hotness").unwrap_or(std::ptr::null());
            let ids = item(ids, count, i, "ids").unwrap_or(std::ptr::null());
            Ok(SplitTable {
                name: text(item(tables, count, i, "tables")?, "a table's name")?,
                rows: &handle::get(item(rows, count, i, "rows")?, "rows")?.0,
                ids: array::optional_input(ids, "ids")?,
                book: &handle::get(item(books, count, i, "books")?, "book")?.0,
                hotness: array::optional_input(hotness, "hotness")?,
                storage: match storages.get(i) {
                    Some(&code) => read_storage(code)?,
                    None => None,
                },
            })
        };
        let tables = (0..count).map(whole).collect::<Result<Vec<_>>>()?;
        folders::split(&tables, cache_rows, ptr::path(path)?)
    })
}
