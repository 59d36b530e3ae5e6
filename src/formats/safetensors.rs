//! Reads .safetensors files, and writes a store as one.
//!
//! A saved store has `"rowfeed.store": "1"`, its format version, in the metadata, a tensor `rows`,
//! and at most one of the tensors `id2index` and `ids`. Compressed rows make it version 2, and add
//! `"rowfeed.codec"`, their codec as JSON. String ids make it version 3, with or without a codec,
//! and are the tensors `id_text` and `id_offsets`.

use std::sync::Arc;

use safetensors::tensor::Dtype;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::json;

use super::contents::{FileContents, map};
use super::directory::{ensure_directory_fits, not_named};
use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::MappedFile;
use crate::table::{Codec, Extent, StoredIds, Tensor};

const VERSION_KEY: &str = "rowfeed.store";
const VERSION: &str = "1";
const COMPRESSED_VERSION: &str = "2";
const STRING_IDS_VERSION: &str = "3";
const CODEC_KEY: &str = "rowfeed.codec";
pub(super) const ROWS: &str = "rows";
const ID2INDEX: &str = "id2index";
const IDS: &str = "ids";
const ID_TEXT: &str = "id_text";
const ID_OFFSETS: &str = "id_offsets";
/// The rows start at a multiple of this, so that they are aligned once mapped.
const PAGE: usize = 4096;

const TYPES: [(DType, Dtype); 19] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::C64, Dtype::C64),
];

/// The format has no magic number, but starts with a length under 4 GiB and a JSON object.
pub(super) fn is_likely(bytes: &[u8]) -> bool {
    bytes.get(4..9) == Some(b"\0\0\0\0{")
}

fn ensure_header_fits(bytes: &[u8]) -> Result<()> {
    match bytes.first_chunk() {
        Some(&len) => ensure_directory_fits(u64::from_le_bytes(len)),
        None => Ok(()),
    }
}

pub(super) fn is_valid(bytes: &[u8]) -> bool {
    is_likely(bytes)
        && ensure_header_fits(bytes).is_ok()
        && SafeTensors::read_metadata(bytes).is_ok()
}

/// The tensor called `name`. Without a name, a store's rows, or the file's only tensor.
pub(super) fn read(file: &Arc<MappedFile>, name: Option<&str>) -> Result<FileContents> {
    ensure_header_fits(file.bytes())?;
    let size = file.bytes().len();
    let (header, metadata) =
        SafeTensors::read_metadata(file.bytes()).map_err(|cause| match cause {
            SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
                error!(BadFormat, "it is truncated: its {size} bytes end inside the header")
            }
            SafeTensorError::MetadataIncompleteBuffer => {
                error!(
                    BadFormat,
                    "it is truncated or too long: its header does not describe {size} bytes"
                )
            }
            _ => error!(BadFormat, "its .safetensors header is damaged: {cause}"),
        })?;
    let tensor = |name: &str| {
        let Some(info) = metadata.info(name) else { return Ok(None) };
        let dtype = TYPES.iter().find(|pair| pair.1 == info.dtype).ok_or_else(|| {
            error!(BadDtype, "tensor {name:?} has dtype {}, which is not whole bytes", info.dtype)
        })?;
        let offset = 8 + header + info.data_offsets.0;
        map(file, &Extent::row_major(dtype.0, info.shape.clone(), offset)).map(Some)
    };
    let entry = |key| metadata.metadata().as_ref().and_then(|entries| entries.get(key));
    let version = entry(VERSION_KEY);
    let only = metadata.offset_keys().pop().filter(|_| metadata.tensors().len() == 1);
    if let Some(version) = version {
        ensure!(
            [VERSION, COMPRESSED_VERSION, STRING_IDS_VERSION].contains(&version.as_str()),
            BadFormat,
            "it is a store of version {version:?}, but this rowfeed reads up to \
             {STRING_IDS_VERSION}; upgrade it"
        );
    }
    let name = name.or(version.map(|_| ROWS)).or(only.as_deref());
    let found = match name {
        Some(name) => tensor(name)?,
        None => None,
    };
    let rows = found.ok_or_else(|| not_named(metadata.offset_keys(), name))?;
    let Some(version) = version.filter(|_| name == Some(ROWS)) else {
        return Ok(FileContents { rows, ids: None });
    };
    let rows = match (version.as_str(), entry(CODEC_KEY)) {
        (VERSION, _) | (STRING_IDS_VERSION, None) => rows,
        (_, codec) => rows.with_codec(codec.map_or("", |text| text))?,
    };
    if version == STRING_IDS_VERSION {
        let (text, offsets) = tensor(ID_TEXT)?
            .zip(tensor(ID_OFFSETS)?)
            .ok_or_else(|| error!(BadFormat, "it is damaged: it lacks its string ids"))?;
        return Ok(FileContents { rows, ids: Some(StoredIds::Strings { text, offsets }) });
    }
    let id2index = tensor(ID2INDEX)?.map(StoredIds::Id2Index);
    let ids = tensor(IDS)?.map(StoredIds::Ids);
    Ok(FileContents { rows, ids: id2index.or(ids) })
}

/// The names of a valid file's tensors, and whether a store saved it.
pub(super) fn names(bytes: &[u8]) -> Option<(Vec<String>, bool)> {
    if !is_valid(bytes) {
        return None;
    }
    let (_, metadata) = SafeTensors::read_metadata(bytes).ok()?;
    let is_store = metadata.metadata().as_ref().is_some_and(|all| all.contains_key(VERSION_KEY));
    Some((metadata.offset_keys(), is_store))
}

/// The tensors that hold a store's ids, with their names.
pub(super) fn id_tensors(ids: &StoredIds) -> Vec<(&'static str, &Tensor)> {
    match ids {
        StoredIds::Id2Index(id2index) => vec![(ID2INDEX, id2index)],
        StoredIds::Ids(ids) => vec![(IDS, ids)],
        StoredIds::Strings { text, offsets } => vec![(ID_TEXT, text), (ID_OFFSETS, offsets)],
    }
}

pub(super) struct TensorEntry<'a> {
    pub(super) name: &'static str,
    pub(super) dtype: DType,
    pub(super) shape: &'a [usize],
}

/// The start of a store's file. These tensors follow it, in this order.
pub(super) fn header(tensors: &[TensorEntry], codec: Option<&Codec>) -> Result<Vec<u8>> {
    let version = match codec {
        _ if tensors.iter().any(|tensor| tensor.name == ID_TEXT) => STRING_IDS_VERSION,
        Some(_) => COMPRESSED_VERSION,
        None => VERSION,
    };
    let mut header = json!({ "__metadata__": { VERSION_KEY: version } });
    if let Some(codec) = codec {
        header["__metadata__"][CODEC_KEY] = json!(codec.record()).to_string().into();
    }
    let mut rows_start = 0;
    let mut start = 0;
    for &TensorEntry { name, dtype, shape } in tensors {
        let (_, known) = TYPES
            .iter()
            .find(|pair| pair.0 == dtype)
            .ok_or_else(|| error!(BadDtype, ".safetensors has no dtype {dtype}"))?;
        let end = start + byte_size(dtype, shape)?;
        header[name] = json!({ "dtype": known, "shape": shape, "data_offsets": [start, end] });
        if name == ROWS {
            rows_start = start;
        }
        start = end;
    }
    let mut header = header.to_string().into_bytes();
    header.resize((8 + header.len() + rows_start).next_multiple_of(PAGE) - 8 - rows_start, b' ');
    Ok([&(header.len() as u64).to_le_bytes(), &header[..]].concat())
}
