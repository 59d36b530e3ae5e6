//! IPC handles: short byte strings from which another process maps the same rows.
//!
//! A handle is `RFH`, a version byte, a postcard-encoded [`Body`], and the CRC-32 of all that. The
//! order of the fields and variants of the serialised types here is the format.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Tensor;
use super::shard::{Place, Shard};
use crate::array::byte_size;
use crate::cuda::block::{Block, Ticket};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::lease::Lease;
use crate::host::mapped_file::{Identity, MappedFile};
use crate::host::shared::SharedMemory;
use crate::host::{descriptor, interrupt};

const MAGIC: &[u8] = b"RFH";
const VERSION: u8 = 1;
/// The most bytes in a handle: room for the most shards, each with a path of its own.
const MAX_BYTES: usize = 64 << 20;

/// What a handle is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Object {
    Tensor,
    Store,
    Partitioned,
}

/// What a section holds.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Tag {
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
    /// What a store's compressed rows stand for.
    Codec,
}

#[derive(Serialize, Deserialize)]
struct Body {
    object: Object,
    pid: u32,
    places: Vec<PlaceRecord>,
    sections: Vec<(Tag, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
enum PlaceRecord {
    Shared { fd: RawFd, token: u128 },
    File { fd: Option<RawFd>, path: Vec<u8>, identity: Identity },
    Gpu { uuid: [u8; 16], len: usize, ticket: Option<TicketRecord> },
}

#[derive(Serialize, Deserialize)]
struct TicketRecord {
    cuda: [[u8; 32]; 2],
    /// The descriptor and token of the lease.
    lease: (RawFd, u128),
}

#[derive(Serialize, Deserialize)]
struct TensorRecord {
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
    body: Body,
    /// The position in `body.places` of each place, by its address.
    known: HashMap<*const u8, usize>,
}

impl Exporter {
    pub(crate) fn new(object: Object) -> Self {
        let body = Body { object, pid: std::process::id(), places: vec![], sections: vec![] };
        Self { body, known: HashMap::new() }
    }

    pub(crate) fn add(&mut self, tag: Tag, tensor: &Tensor) -> Result<()> {
        let shards = tensor.shareable()?.shards.iter().map(|shard| {
            interrupt::check()?;
            let (offset, stride) = shard.position();
            Ok(ShardRecord {
                place: self.place(shard.place())?,
                offset,
                stride,
                rows: shard.rows(),
            })
        });
        let (dtype, row_shape) = (tensor.dtype.to_dlpack(), tensor.row_shape().to_vec());
        let record = TensorRecord { dtype, row_shape, shards: shards.collect::<Result<_>>()? };
        self.body.sections.push((tag, encode(&record)));
        Ok(())
    }

    pub(crate) fn add_record(&mut self, tag: Tag, record: &impl Serialize) {
        self.body.sections.push((tag, encode(record)));
    }

    fn place(&mut self, place: &Place) -> Result<usize> {
        let fd = |memory: &SharedMemory| {
            memory.fd().map_err(|cause| Error::io("cannot export shared memory", cause))
        };
        let (address, record) = match place {
            Place::Shared(memory) => {
                let record = PlaceRecord::Shared { fd: fd(memory)?, token: memory.token() };
                (Arc::as_ptr(memory).cast(), record)
            }
            Place::File(file) => {
                let path = file.path.as_os_str().as_bytes().to_vec();
                let record = PlaceRecord::File { fd: file.fd(), path, identity: file.identity };
                (Arc::as_ptr(file).cast(), record)
            }
            Place::Gpu(block) => {
                let ticket = match block.export()? {
                    None => None,
                    Some(Ticket { cuda, lease }) => Some(TicketRecord {
                        cuda: bytemuck::cast(*cuda),
                        lease: (fd(&lease.0)?, lease.0.token()),
                    }),
                };
                (
                    Arc::as_ptr(block).cast(),
                    PlaceRecord::Gpu { uuid: block.uuid, len: block.len, ticket },
                )
            }
            Place::Borrowed(_) => unreachable!("a shareable tensor borrows nothing"),
        };
        Ok(*self.known.entry(address).or_insert_with(|| {
            self.body.places.push(record);
            self.body.places.len() - 1
        }))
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

fn parse(handle: &[u8]) -> Result<Body> {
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
        version == VERSION,
        BadFormat,
        "the handle has version {version}, but this rowfeed reads version {VERSION}; upgrade it"
    );
    decode(body)
}

/// The exporter's descriptors that an importer needs where `/proc` is closed to it.
pub(crate) fn descriptors(handle: &[u8]) -> Result<Vec<RawFd>> {
    let Body { pid, mut places, sections, .. } = parse(handle)?;
    for (_, nested) in sections.iter().filter(|section| section.0 == Tag::Nested) {
        places.extend(parse(&decode::<Vec<u8>>(nested)?)?.places);
    }
    let mut descriptors = Vec::new();
    let mut seen = HashSet::new();
    for place in places {
        let here = |fd| descriptor::path(None, fd);
        let (fd, ours) = match place {
            PlaceRecord::Shared { fd, token }
            | PlaceRecord::Gpu { ticket: Some(TicketRecord { lease: (fd, token), .. }), .. } => {
                (fd, SharedMemory::is_at(&here(fd), token))
            }
            // A file that is still at its path needs none, and may be one of hundreds.
            PlaceRecord::File { fd: Some(fd), path, identity }
                if !identity.is_at(Path::new(OsStr::from_bytes(&path))).unwrap_or(false) =>
            {
                (fd, identity.is_at(&here(fd)))
            }
            _ => continue,
        };
        ensure!(
            ours.unwrap_or(false),
            StaleHandle,
            "the handle, from process {pid}, is of nothing held here unchanged"
        );
        descriptors.extend(seen.insert(fd).then_some(fd));
    }
    Ok(descriptors)
}

/// Reads a handle.
pub(crate) struct Importer {
    sections: Vec<(Tag, Vec<u8>)>,
    places: Vec<Place>,
}

impl Importer {
    /// Maps all that the handle names. `passed` are copies of its [`descriptors`], in any order.
    pub(crate) fn new(handle: &[u8], object: Object, passed: &[RawFd]) -> Result<Self> {
        let Body { object: found, pid, places, sections } = parse(handle)?;
        let [found_name, name] = [found, object].map(|object| format!("{object:?}").to_lowercase());
        ensure!(
            found == object,
            InvalidArgument,
            "the handle is of a {found_name}, not of a {name}; import it as a {found_name}"
        );
        let passed = Passed::new(passed);
        let places = places
            .iter()
            .map(|place| interrupt::check().and_then(|()| place.open(pid, &passed)))
            .collect::<Result<_>>()?;
        Ok(Self { sections, places })
    }

    /// The tensor in the section with that tag, if there is one.
    pub(crate) fn tensor(&self, tag: Tag) -> Result<Option<Tensor>> {
        let Some((_, bytes)) = self.sections.iter().find(|section| section.0 == tag) else {
            return Ok(None);
        };
        let TensorRecord { dtype: (code, bits), row_shape, shards } = decode(bytes)?;
        let build = || {
            let dtype = DType::from_dlpack(code, bits)?;
            let row_bytes = byte_size(dtype, &row_shape)?;
            let shards = shards.iter().map(|&ShardRecord { place, offset, stride, rows }| {
                let place =
                    self.places.get(place).ok_or_else(|| error!(BadFormat, "no place {place}"))?;
                Shard::within(place.clone(), offset, rows, row_bytes, stride)
            });
            Tensor::from_shards(dtype, &row_shape, shards.collect::<Result<_>>()?)
        };
        build().map(Some).map_err(|cause| error!(BadFormat, "the handle is damaged: {cause}"))
    }

    /// What [`Exporter::add_record`] added with that tag, in order.
    pub(crate) fn records<T: DeserializeOwned>(&self, tag: Tag) -> impl Iterator<Item = Result<T>> {
        self.sections
            .iter()
            .filter(move |section| section.0 == tag)
            .map(|section| decode(&section.1))
    }

    pub(crate) fn rows(&self) -> Result<Tensor> {
        self.tensor(Tag::Rows)?.ok_or_else(|| error!(BadFormat, "the handle names no rows"))
    }
}

/// The path of each descriptor that an importer was given, by what it leads to.
#[derive(Default)]
struct Passed {
    shared: HashMap<u128, PathBuf>,
    files: HashMap<Identity, PathBuf>,
}

impl Passed {
    fn new(descriptors: &[RawFd]) -> Self {
        let mut passed = Self::default();
        for route in descriptors.iter().map(|&fd| descriptor::path(None, fd)) {
            if let Some(token) = SharedMemory::token_at(&route) {
                passed.shared.insert(token, route);
            } else if let Ok(file) = std::fs::metadata(&route) {
                passed.files.insert(file.into(), route);
            }
        }
        passed
    }
}

impl PlaceRecord {
    fn open(&self, pid: u32, passed: &Passed) -> Result<Place> {
        // A forked child has the exporter's descriptors under the same numbers.
        let routes = |fd| [descriptor::path(Some(pid), fd), descriptor::path(None, fd)];
        let shared = |fd, token| {
            let given = passed.shared.get(&token).cloned();
            first_found(
                given.into_iter().chain(routes(fd)).map(|route| SharedMemory::open(&route, token)),
            )
        };
        match self {
            &Self::Shared { fd, token } => match shared(fd, token) {
                Ok(Some(memory)) => Ok(Place::Shared(Arc::new(memory))),
                Ok(None) => Err(error!(
                    StaleHandle,
                    "the handle is stale: its exporter, process {pid}, has freed the object or \
                         ended, or is not visible from here; export it again, or from another \
                         container pass its descriptors"
                )),
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(error!(
                    StaleHandle,
                    "the handle's exporter, process {pid}, is closed to this process ({cause}); \
                         import as the same user, or pass the handle's descriptors"
                )),
                Err(cause) => Err(Error::io("cannot map the handle's shared memory", cause)),
            },
            Self::Gpu { uuid, len, ticket } => {
                // A store can do without its GPU memory, so that is no error yet.
                let ticket =
                    ticket.as_ref().and_then(|&TicketRecord { cuda, lease: (fd, token) }| {
                        Some(Ticket {
                            cuda: bytemuck::cast(cuda),
                            lease: Lease(shared(fd, token).ok()??),
                        })
                    });
                Ok(Place::Gpu(Arc::new(Block::import(ticket, *uuid, *len)?)))
            }
            Self::File { fd, path, identity } => {
                let path = Path::new(OsStr::from_bytes(path));
                let routes = [path.to_owned()]
                    .into_iter()
                    .chain(passed.files.get(identity).cloned())
                    .chain(fd.map(routes).into_iter().flatten());
                let found =
                    first_found(routes.map(|route| MappedFile::reopen(&route, path, *identity)));
                let path = path.display();
                match found {
                    Ok(Some(file)) => Ok(Place::File(Arc::new(file))),
                    Ok(None) => Err(error!(
                        StaleHandle,
                        "the handle is stale: {path} has changed or gone since it was opened"
                    )),
                    Err(cause) => Err(Error::io(format_args!("cannot reach {path}"), cause)),
                }
            }
        }
    }
}

/// The first success, or else the first failure that says more than "not there".
fn first_found<T>(tries: impl Iterator<Item = io::Result<Option<T>>>) -> io::Result<Option<T>> {
    let mut failure = None;
    for attempt in tries {
        match attempt {
            Ok(Some(found)) => return Ok(Some(found)),
            Ok(None) => {}
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
            Err(cause) => failure = failure.or(Some(cause)),
        }
    }
    failure.map_or(Ok(None), Err)
}

impl Tensor {
    pub(crate) fn export(&self) -> Result<Vec<u8>> {
        self.ensure_alive()?;
        let mut exporter = Exporter::new(Object::Tensor);
        exporter.add(Tag::Rows, self)?;
        exporter.finish()
    }

    pub(crate) fn import(handle: &[u8], passed: &[RawFd]) -> Result<Self> {
        let tensor = Importer::new(handle, Object::Tensor, passed)?.rows()?;
        tensor.ensure_alive().map(|()| tensor)
    }
}
