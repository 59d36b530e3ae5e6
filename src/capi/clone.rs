//! Further handles to objects that exist. No rows are copied, and handles are freed in any order.

use super::book::rowfeed_book;
use super::handle;
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::tensor::rowfeed_tensor;

/// Makes another handle to the same tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_clone(
    tensor: *const rowfeed_tensor,
    clone: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(clone, "clone", || Ok(rowfeed_tensor(handle::get(tensor, "tensor")?.0.clone())))
}

/// Makes another handle to the same store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_clone(
    store: *const rowfeed_store,
    clone: *mut *mut rowfeed_store,
) -> rowfeed_status {
    handle::new(clone, "clone", || Ok(rowfeed_store(handle::get(store, "store")?.0.clone())))
}

/// Makes another handle to the same book.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_clone(
    book: *const rowfeed_book,
    clone: *mut *mut rowfeed_book,
) -> rowfeed_status {
    handle::new(clone, "clone", || Ok(rowfeed_book(handle::get(book, "book")?.0.clone())))
}
