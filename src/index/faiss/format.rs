//! The constants of Faiss's format: the four-byte tag, or fourcc, of each kind of record that we
//! read or write, and the size of an id.

pub(super) type Fourcc = [u8; 4];

pub(super) const FLAT_L2: Fourcc = *b"IxF2";
pub(super) const FLAT_IP: Fourcc = *b"IxFI";
pub(super) const FLAT_SQ: Fourcc = *b"IxSQ";
pub(super) const ID_MAP: Fourcc = *b"IxMp";
pub(super) const ID_MAP_2: Fourcc = *b"IxM2";
pub(super) const HNSW_FLAT: Fourcc = *b"IHNf";
pub(super) const IVF_FLAT: Fourcc = *b"IwFl";
pub(super) const IVF_PQ: Fourcc = *b"IwPQ";
pub(super) const IVF_SQ: Fourcc = *b"IwSq";
pub(super) const PRE_TRANSFORM: Fourcc = *b"IxPT";
pub(super) const LINEAR_TRANSFORM: Fourcc = *b"LTra";
/// It is stored like any other linear transform.
pub(super) const RANDOM_ROTATION: Fourcc = *b"rrot";
pub(super) const NORMALISATION: Fourcc = *b"VNrm";
pub(super) const ARRAY_LISTS: Fourcc = *b"ilar";
pub(super) const EVERY_LENGTH: Fourcc = *b"full";
pub(super) const SPARSE_LENGTHS: Fourcc = *b"sprs";

/// Faiss's numbers for the kinds of scalar quantizer.
pub(super) const SQ_8_BIT: i32 = 0;
pub(super) const SQ_FP16: i32 = 4;

/// The bytes of an id.
pub(crate) const ID_SIZE: usize = size_of::<i64>();
