pub(super) type Tag = [u8; 4];

pub(super) const FLAT_L2: Tag = *b"IxF2";
pub(super) const FLAT_IP: Tag = *b"IxFI";
pub(super) const ID_MAP: Tag = *b"IxMp";
pub(super) const ID_MAP_2: Tag = *b"IxM2";
pub(super) const HNSW_FLAT: Tag = *b"IHNf";
pub(super) const IVF_FLAT: Tag = *b"IwFl";
pub(super) const IVF_PQ: Tag = *b"IwPQ";
pub(super) const IVF_SQ: Tag = *b"IwSq";
pub(super) const PRE_TRANSFORM: Tag = *b"IxPT";
pub(super) const LINEAR_TRANSFORM: Tag = *b"LTra";
/// It is stored like any other linear transform.
pub(super) const RANDOM_ROTATION: Tag = *b"rrot";
pub(super) const ARRAY_LISTS: Tag = *b"ilar";
pub(super) const EVERY_LENGTH: Tag = *b"full";
pub(super) const SPARSE_LENGTHS: Tag = *b"sprs";

/// The bytes of an id.
pub(crate) const ID_SIZE: usize = size_of::<i64>();
