//! Faiss's index files: nested records that open with a tag. Numbers are little-endian and packed,
//! so arrays are misaligned. A `vec` is a `u64` count of elements, then the elements.

mod cursor;
mod lists;
mod read;
mod write;

pub(crate) use lists::{DirectMap, List, Lists};
pub(crate) use read::{is_index, open, read};
pub(crate) use write::{write_back, write_direct_map_head, write_front, write_head};

const _: () = assert!(cfg!(target_endian = "little"));

type Tag = [u8; 4];

const FLAT_L2: Tag = *b"IxF2";
const FLAT_IP: Tag = *b"IxFI";
const ID_MAP: Tag = *b"IxMp";
const ID_MAP_2: Tag = *b"IxM2";
const HNSW_FLAT: Tag = *b"IHNf";
const IVF_FLAT: Tag = *b"IwFl";
const IVF_PQ: Tag = *b"IwPQ";
const IVF_SQ: Tag = *b"IwSq";
const PRE_TRANSFORM: Tag = *b"IxPT";
const LINEAR_TRANSFORM: Tag = *b"LTra";
/// It is stored like any other linear transform.
const RANDOM_ROTATION: Tag = *b"rrot";
const ARRAY_LISTS: Tag = *b"ilar";
const EVERY_LENGTH: Tag = *b"full";
const SPARSE_LENGTHS: Tag = *b"sprs";

/// The bytes of an id.
pub(crate) const ID_SIZE: usize = size_of::<i64>();
