//! Faiss's index files: nested records that open with a tag. Numbers are little-endian and packed,
//! so arrays are misaligned. A `vec` is a `u64` count of elements, then the elements.

mod cursor;
mod format;
mod lists;
mod read;
mod write;

pub(crate) use format::ID_SIZE;
pub(crate) use lists::{DirectMap, InvertedList, InvertedLists};
pub(crate) use read::{is_index, open, read};
pub(crate) use write::{write_back, write_direct_map_head, write_front, write_head};

const _: () = assert!(cfg!(target_endian = "little"));
