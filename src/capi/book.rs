//! Partition books, which say which rank owns each id. Shims over `Book`.

use super::array::{self, rowfeed_array};
use super::status::rowfeed_status;
use super::{handle, ptr};
use crate::partitioned::Book;

/// Says which partition owns each id of a table. Several tables may share one.
pub struct rowfeed_book(pub(super) Book);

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

/// Frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_free(book: *mut rowfeed_book) {
    handle::free(book);
}
