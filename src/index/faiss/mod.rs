//! Reads and writes Faiss's index files.
//!
//! A file is nested records, each of which opens with a four-byte tag. Numbers are little-endian
//! and packed, so arrays are misaligned. A `vec` is a `u64` count of elements, then the elements.
//!
//! - `format`: the tags.
//! - `field_reader`: reads one field at a time, with bounds checks.
//! - `lists`: finds the inverted lists, which stay in the mapped file.
//! - `transforms`: reads the rotation and `L2norm`.
//! - `read` and `write`: all that comes before the lists.

mod field_reader;
mod format;
mod lists;
mod read;
mod transforms;
mod write;

pub(crate) use format::ID_SIZE;
pub(crate) use lists::{DirectMap, InvertedList, InvertedLists};
pub(crate) use read::{is_index, open, read};
pub(crate) use write::{write_back, write_direct_map_head, write_front, write_head};

const _: () = assert!(cfg!(target_endian = "little"));
