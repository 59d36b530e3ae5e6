//! The bytes of an IPC handle.
//!
//! A handle is `RFH`, a version byte, a postcard-encoded [`HandleBody`], and the CRC-32 of all that.
//! The order of the fields and variants of the serialised types here is the format.

use std::collections::{HashMap, HashSet};
use std::os::fd::RawFd;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::places::{PassedDescriptors, PlaceRecord};
use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::interrupt;
use crate::table::kind::HandleKind;
use crate::table::shard::{Place, Shard};
use crate::table::shards::Shards;

const MAGIC: &[u8] = b"RFH";
/// In version 1 only a store had a codec.
const VERSION: u8 = 2;
/// The most bytes in a handle: room for the most shards, each with a path of its own.
const MAX_BYTES: usize = 64 << 20;

/// What a section holds.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SectionTag {
    Rows,
    DenseMap,
    SparseMap,
    /// The bytes of another handle.
    Nested,
    Partitions,
    GpuRows,
    HotRanks,
    /// One part of a store's hot rows: its group, and its place in the group.
    HotPart(u32, u32),
    /// What compressed rows stand for.
    Codec,
    CachedRows,
    CacheSlots,
    Selection,
    IdText,
    IdOffsets,
    IdBuckets,
}

#[derive(Serialize, Deserialize)]
struct HandleBody {
    kind: HandleKind,
    pid: u32,
    places: Vec<PlaceRecord>,
    sections: Vec<(SectionTag, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
struct ShardsRecord {
    dtype: (u8, u8),
    row_shape: Vec<usize>,
    shards: Vec<ShardRecord>,
}

#[derive(Serialize, Deserialize)]
struct ShardRecord {
    place: usize,
    offset: usize,
    stride: isize,
    rows: usize,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data always serialises")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(BadFormat, "the handle is damaged or from a newer rowfeed ({cause})")
    })
}

/// Writes a handle.
pub(crate) struct Exporter {
    body: HandleBody,
    /// The position in `body.places` of each place, by its address.
    known: HashMap<*const u8, usize>,
}

impl Exporter {
    pub(crate) fn new(kind: HandleKind) -> Self {
        let body = HandleBody { kind, pid: std::process::id(), places: vec![], sections: vec![] };
        Self { body, known: HashMap::new() }
    }

    pub(super) fn add(&mut self, tag: SectionTag, shards: &Shards) -> Result<()> {
        let mut record = ShardsRecord {
            dtype: shards.dtype().to_dlpack(),
            row_shape: shards.row_shape().to_vec(),
            shards: Vec::new(),
        };
        for shard in shards.shareable()?.list() {
            interrupt::check()?;
            let place = self.place(shard.place())?;
            let (offset, stride) = shard.position();
            record.shards.push(ShardRecord { place, offset, stride, rows: shard.rows() });
        }
        self.add_record(tag, &record);
        Ok(())
    }

    pub(crate) fn add_record(&mut self, tag: SectionTag, record: &impl Serialize) {
        self.body.sections.push((tag, encode(record)));
    }

    /// The position of the place's record, which is added at first sight.
    fn place(&mut self, place: &Place) -> Result<usize> {
        let address = match place {
            Place::Shared(memory) => Arc::as_ptr(memory).cast(),
            Place::File(file) => Arc::as_ptr(file).cast(),
            Place::Gpu(allocation) => Arc::as_ptr(allocation).cast(),
            Place::Borrowed(lender) => Arc::as_ptr(lender).cast(),
        };
        if !self.known.contains_key(&address) {
            self.body.places.push(PlaceRecord::of(place)?);
            self.known.insert(address, self.body.places.len() - 1);
        }
        Ok(self.known[&address])
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        let mut bytes = [MAGIC, &[VERSION], &encode(&self.body)].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        let size = bytes.len();
        ensure!(
            size <= MAX_BYTES,
            InvalidArgument,
            "the handle would have {size} bytes, but the limit is {MAX_BYTES}; use fewer shards"
        );
        Ok(bytes)
    }
}

/// Whether the bytes start as a handle does, and as no text does.
pub(crate) fn is_likely(bytes: &[u8]) -> bool {
    bytes.strip_prefix(MAGIC).and_then(<[u8]>::first).is_some_and(u8::is_ascii_control)
}

fn parse(handle: &[u8]) -> Result<HandleBody> {
    let size = handle.len();
    ensure!(
        size <= MAX_BYTES,
        BadFormat,
        "these {size} bytes are not a rowfeed handle, which has at most {MAX_BYTES}"
    );
    let parts = handle.split_last_chunk().and_then(|(covered, checksum)| {
        Some((covered, covered.strip_prefix(MAGIC)?.split_first()?, u32::from_le_bytes(*checksum)))
    });
    let (covered, (&version, body), checksum) =
        parts.ok_or_else(|| error!(BadFormat, "these {size} bytes are not a rowfeed handle"))?;
    ensure!(
        crc32fast::hash(covered) == checksum,
        BadFormat,
        "the handle is damaged or cut short: its {size} bytes do not match its checksum"
    );
    ensure!(
        (1..=VERSION).contains(&version),
        BadFormat,
        "the handle has version {version}, but this rowfeed reads up to {VERSION}; upgrade it"
    );
    decode(body)
}

/// The exporter's descriptors that an importer needs where `/proc` is closed to it.
pub(crate) fn descriptors(handle: &[u8]) -> Result<Vec<RawFd>> {
    let HandleBody { pid, mut places, sections, .. } = parse(handle)?;
    for (_, nested) in sections.iter().filter(|section| section.0 == SectionTag::Nested) {
        places.extend(parse(&decode::<Vec<u8>>(nested)?)?.places);
    }
    let mut descriptors = Vec::new();
    let mut seen = HashSet::new();
    for place in places {
        descriptors.extend(place.descriptor(pid)?.filter(|&fd| seen.insert(fd)));
    }
    Ok(descriptors)
}

/// Reads a handle.
pub(crate) struct Importer {
    sections: Vec<(SectionTag, Vec<u8>)>,
    places: Vec<Place>,
}

impl Importer {
    /// Maps all that the handle names. `passed` are copies of its [`descriptors`], in any order.
    pub(crate) fn new(handle: &[u8], kind: HandleKind, passed: &[RawFd]) -> Result<Self> {
        let HandleBody { kind: found, pid, places, sections } = parse(handle)?;
        ensure!(
            found == kind,
            InvalidArgument,
            "the handle is of a {found}, not of a {kind}; import it as a {found}"
        );
        let passed = PassedDescriptors::new(passed);
        let places = places
            .iter()
            .map(|place| interrupt::check().and_then(|()| place.open(pid, &passed)))
            .collect::<Result<_>>()?;
        Ok(Self { sections, places })
    }

    /// The shards in the section with that tag, if there is one.
    pub(super) fn shards(&self, tag: SectionTag) -> Result<Option<Shards>> {
        let Some((_, bytes)) = self.sections.iter().find(|section| section.0 == tag) else {
            return Ok(None);
        };
        let ShardsRecord { dtype: (code, bits), row_shape, shards } = decode(bytes)?;
        let build = || {
            let dtype = DType::from_dlpack(code, bits)?;
            let row_bytes = byte_size(dtype, &row_shape)?;
            let shards = shards.iter().map(|&ShardRecord { place, offset, stride, rows }| {
                let place =
                    self.places.get(place).ok_or_else(|| error!(BadFormat, "no place {place}"))?;
                Shard::within(place.clone(), offset, rows, row_bytes, stride)
            });
            Shards::new(dtype, &row_shape, shards.collect::<Result<_>>()?)
        };
        build().map(Some).map_err(|cause| error!(BadFormat, "the handle is damaged: {cause}"))
    }

    /// What [`Exporter::add_record`] added with that tag, in order.
    pub(crate) fn records<T: DeserializeOwned>(
        &self,
        tag: SectionTag,
    ) -> impl Iterator<Item = Result<T>> {
        self.sections
            .iter()
            .filter(move |section| section.0 == tag)
            .map(|section| decode(&section.1))
    }

    pub(super) fn own_shards(&self) -> Result<Shards> {
        self.shards(SectionTag::Rows)?.ok_or_else(|| error!(BadFormat, "the handle names no rows"))
    }
}
