//! Partition books, which say which rank owns each id. Shims over `Book`.

use std::ffi::c_void;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::sized::{self, Versioned};
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::cuda::Stream;
use crate::partitioned::Book;

/// Says which partition owns each id of a table. Several tables may share one.
pub struct rowfeed_book(pub(super) Book);

/// What a book is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_book_info {
    /// Set this to sizeof(rowfeed_book_info).
    pub struct_size: usize,
    /// How many ids it covers, or -1 for a hash, which covers them all.
    pub id_count: i64,
    /// One more than the highest partition that it names.
    pub partitions: i64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_book_info {}

/// Makes a book of a copy of `owners`: a vector of any integer type with the partition of each id
/// from 0, or a negative value for an id that has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_new(
    owners: *const rowfeed_array,
    book: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(book, "book", || Book::new(&array::any_input(owners, "book")?).map(rowfeed_book))
}

/// Makes a book in which partition p owns the ids from `bounds[p]` up to, but without,
/// `bounds[p + 1]`. `count`, the length of `bounds`, is one more than there are partitions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_new_ranges(
    bounds: *const i64,
    count: usize,
    book: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(book, "book", || {
        Book::new_ranges(ptr::list(bounds, count, "bounds")?).map(rowfeed_book)
    })
}

/// Makes a book that spreads all 64-bit ids evenly over 1 to 2^20 `partitions`, and takes no memory
/// for an id. The owner is SplitMix64's finaliser of the id's 64 bits, modulo `partitions`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_new_hashed(
    partitions: i64,
    book: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(book, "book", || Book::new_hashed(partitions).map(rowfeed_book))
}

/// Makes a book of a copy of two integer vectors: distinct `ids`, which may be any int64, and the
/// partition of each, or a negative value for none. Other ids have no owner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_new_sparse(
    ids: *const rowfeed_array,
    owners: *const rowfeed_array,
    book: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(book, "book", || {
        let ids = array::any_input(ids, "ids")?;
        Book::new_sparse(&ids, &array::any_input(owners, "book")?).map(rowfeed_book)
    })
}

/// Fills `owners`, int64 of the shape of `ids`, with the partition of each id, or with -1 if it has
/// none. Arrays on a GPU are copied in the order of `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_find_owners(
    book: *const rowfeed_book,
    ids: *const rowfeed_array,
    owners: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let book = &handle::get(book, "book")?.0;
        array::ensure_apart(&[(owners, "owners")], &[(ids, "ids")])?;
        let ids = array::any_input(ids, "ids")?;
        book.find_owners(&ids, array::any_output(owners, "owners")?, Stream::from_raw(stream))
    })
}

/// How many ids and partitions the book has. It reads all of a book that lists its owners.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_get_info(
    book: *const rowfeed_book,
    info: *mut rowfeed_book_info,
) -> rowfeed_status {
    guard(|| {
        let book = &handle::get(book, "book")?.0;
        let value = rowfeed_book_info {
            struct_size: 0,
            id_count: book.id_count().map_or(-1, |count| count as i64),
            partitions: book.partitions()? as i64,
        };
        sized::write(info, "info", value)
    })
}

/// Lists the ids that rowfeed_book_new_sparse was given. Other books list none.
///
/// `*count` is set to their number. Call with a NULL `ids` and a `capacity` of 0 to learn it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_get_ids(
    book: *const rowfeed_book,
    ids: *mut i64,
    capacity: usize,
    count: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let listed = handle::get(book, "book")?.0.listed_ids()?;
        ptr::put_list(&listed, ids, capacity, (count, "count"))
    })
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_free(book: *mut rowfeed_book) {
    handle::free(book);
}
