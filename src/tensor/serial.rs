//! Serialized tables: bytes from which any later process makes the same table. They are what a
//! Python pickle holds.
//!
//! Rows in a file go by the file's path, and all others by value. Equal tables give equal bytes.
//!
//! The bytes are `RFS`, a version byte, the length of the header as a little-endian u32, a
//! postcard-encoded [`Header`], the CRC-32 of all that, and then the rows of each [`Run::Held`] in
//! order. The order of the fields and variants of the serialised types here is the format.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::codec::CodecRecord;
use super::handle::Object;
use super::shard::{Place, Shard};
use super::{Tensor, row_bytes};
use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::{Identity, MappedFile};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory, parallel};

const MAGIC: &[u8] = b"RFS";
const VERSION: u8 = 1;
/// Room for the most shards, each with a path of its own.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Bytes of rows that are written or read at a time.
const PIECE_BYTES: usize = 8 << 20;
/// A file's checksum covers this many blocks, spread evenly over it.
const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 4096;

/// Takes the next bytes.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
/// Fills its argument with the next bytes.
pub(crate) type Source<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// What a tensor is to the object.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    Rows,
    Id2Index,
    Ids,
}

#[derive(Serialize, Deserialize)]
struct Header {
    object: Object,
    codec: Option<CodecRecord>,
    files: Vec<FileRecord>,
    tensors: Vec<TensorRecord>,
}

/// Tells a file from another at the same path. It survives a reboot, and a copy that keeps times.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileRecord {
    path: Vec<u8>,
    size: u64,
    modified: (i64, i64),
    /// Only where the time is in whole seconds, as archives and images give it to many files.
    inode: Option<u64>,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
struct TensorRecord {
    role: Role,
    dtype: (u8, u8),
    row_shape: Vec<usize>,
    runs: Vec<Run>,
}

#[derive(Serialize, Deserialize)]
enum Run {
    Held { rows: usize },
    InFile { rows: usize, file: usize, offset: usize, stride: usize },
}

impl FileRecord {
    /// `None` if the file is no longer at its path.
    fn of(file: &MappedFile) -> Option<Self> {
        let found = fs::metadata(&file.path).ok()?;
        if Identity::from(found.clone()) != file.identity {
            return None;
        }
        let bytes = file.bytes();
        let last_start = bytes.len().saturating_sub(SAMPLE_BYTES);
        let mut checksum = crc32fast::Hasher::new();
        for sample in 0..SAMPLES {
            let start = last_start * sample / (SAMPLES - 1);
            checksum.update(&bytes[start..bytes.len().min(start + SAMPLE_BYTES)]);
        }
        Some(Self {
            path: file.path.as_os_str().as_bytes().to_vec(),
            size: found.size(),
            modified: (found.mtime(), found.mtime_nsec()),
            inode: (found.mtime_nsec() == 0).then_some(found.ino()),
            checksum: checksum.finalize(),
        })
    }

    fn open(&self) -> Result<Place> {
        interrupt::check()?;
        let path = Path::new(OsStr::from_bytes(&self.path));
        let file = MappedFile::open(path)
            .map_err(|error| error.about("the serialized table needs its file"))?;
        ensure!(
            Self::of(&file).as_ref() == Some(self),
            StaleHandle,
            "{} has been changed or replaced since the table was serialized; put the old file \
             back, with its modification time, or open the new one",
            path.display()
        );
        Ok(Place::File(Arc::new(file)))
    }
}

/// Collects an object's tensors, and then writes them.
pub(crate) struct Writer<'a> {
    header: Header,
    /// The position of each file in `header.files`, by its path.
    known: HashMap<Vec<u8>, usize>,
    held: Vec<(&'a Tensor, Range<usize>)>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(object: Object, codec: Option<CodecRecord>) -> Self {
        let header = Header { object, codec, files: Vec::new(), tensors: Vec::new() };
        Self { header, known: HashMap::new(), held: Vec::new() }
    }

    pub(crate) fn add(&mut self, role: Role, tensor: &'a Tensor) -> Result<()> {
        tensor.ensure_unchanged()?;
        let mut runs = Vec::new();
        for (shard, &first) in tensor.shards.iter().zip(&tensor.starts) {
            interrupt::check()?;
            let rows = shard.rows();
            if let Some(file) = self.file_of(shard) {
                let (offset, stride) = shard.position();
                runs.push(Run::InFile { rows, file, offset, stride: stride as usize });
            } else if let (Some(Run::Held { rows: count }), Some((_, range))) =
                (runs.last_mut(), self.held.last_mut())
            {
                // One run, so that the bytes do not depend on how the rows were sharded.
                *count += rows;
                range.end += rows;
            } else {
                runs.push(Run::Held { rows });
                self.held.push((tensor, first..first + rows));
            }
        }
        let dtype = tensor.dtype.to_dlpack();
        let row_shape = tensor.row_shape().to_vec();
        self.header.tensors.push(TensorRecord { role, dtype, row_shape, runs });
        Ok(())
    }

    /// The position of the shard's file, if it has one that is still at its path.
    fn file_of(&mut self, shard: &Shard) -> Option<usize> {
        let Place::File(file) = shard.place() else { return None };
        let record = FileRecord::of(file)?;
        let files = &mut self.header.files;
        Some(*self.known.entry(record.path.clone()).or_insert_with(|| {
            files.push(record);
            files.len() - 1
        }))
    }

    pub(crate) fn finish(self, write: Sink) -> Result<()> {
        let header = postcard::to_allocvec(&self.header).expect("plain data always serialises");
        let size = header.len();
        ensure!(
            size <= MAX_HEADER_BYTES,
            InvalidArgument,
            "the list of shards has {size} bytes, but the limit is {MAX_HEADER_BYTES}; use fewer"
        );
        let mut head = [MAGIC, &[VERSION], &(size as u32).to_le_bytes(), &header].concat();
        head.extend(crc32fast::hash(&head).to_le_bytes());
        write(&head)?;
        self.held.into_iter().try_for_each(|(tensor, rows)| tensor.write_rows(rows, write))
    }
}

/// What [`read`] found.
pub(crate) struct Parts {
    pub(crate) codec: Option<CodecRecord>,
    tensors: Vec<(Role, Tensor)>,
}

impl Parts {
    pub(crate) fn take(&mut self, role: Role) -> Option<Tensor> {
        let position = self.tensors.iter().position(|(found, _)| *found == role)?;
        Some(self.tensors.remove(position).1)
    }

    pub(crate) fn take_rows(&mut self) -> Result<Tensor> {
        self.take(Role::Rows).ok_or_else(|| error!(BadFormat, "the serialized table has no rows"))
    }
}

/// Reads exactly what a [`Writer`] of that kind of object wrote.
pub(crate) fn read(object: Object, source: Source) -> Result<Parts> {
    let Header { object: found, codec, files, tensors } = read_header(source)?;
    let [found_name, name] = [found, object].map(|object| format!("{object:?}").to_lowercase());
    ensure!(
        found == object,
        InvalidArgument,
        "these bytes are a serialized {found_name}, not a {name}; read them as a {found_name}"
    );
    let files = files.iter().map(FileRecord::open).collect::<Result<Vec<_>>>()?;
    let tensors = tensors.iter().map(|record| Ok((record.role, record.read(&files, source)?)));
    Ok(Parts { codec, tensors: tensors.collect::<Result<_>>()? })
}

fn read_header(source: Source) -> Result<Header> {
    let mut start = [0; 8];
    source(&mut start)?;
    let [.., version, a, b, c, d] = start;
    let size = u32::from_le_bytes([a, b, c, d]) as usize;
    ensure!(
        start.starts_with(MAGIC) && size <= MAX_HEADER_BYTES,
        BadFormat,
        "these bytes are not a serialized table"
    );
    ensure!(
        version == VERSION,
        BadFormat,
        "the serialized table has version {version}, but this rowfeed reads version {VERSION}; \
         upgrade it"
    );
    let mut head = memory::zeroed::<u8>(start.len() + size + 4, "a serialized table's header")?;
    head[..start.len()].copy_from_slice(&start);
    source(&mut head[start.len()..])?;
    let (covered, checksum) = head.split_at(start.len() + size);
    ensure!(
        crc32fast::hash(covered).to_le_bytes() == checksum,
        BadFormat,
        "the serialized table is damaged: its header does not match its checksum"
    );
    postcard::from_bytes(&covered[start.len()..])
        .map_err(|cause| error!(BadFormat, "the serialized table is damaged ({cause})"))
}

impl TensorRecord {
    fn read(&self, files: &[Place], source: Source) -> Result<Tensor> {
        let damaged = |cause| error!(BadFormat, "the serialized table is damaged: {cause}");
        let dtype = DType::from_dlpack(self.dtype.0, self.dtype.1).map_err(damaged)?;
        let held_rows = self.runs.iter().fold(0, |total: usize, run| match run {
            Run::Held { rows } => total.saturating_add(*rows),
            Run::InFile { .. } => total,
        });
        let held_shape = [&[held_rows], &self.row_shape[..]].concat();
        let bytes = row_bytes(dtype, &held_shape).map_err(damaged)?;
        let mut memory = SharedMemory::new(byte_size(dtype, &held_shape)?)?;
        for piece in memory.bytes_mut().chunks_mut(PIECE_BYTES) {
            interrupt::check()?;
            source(piece)?;
        }
        let held = Place::Shared(Arc::new(memory));
        let mut next = 0;
        let shards = self.runs.iter().map(|run| match *run {
            Run::Held { rows } => {
                let offset = next;
                next += rows * bytes;
                Shard::within(held.clone(), offset, rows, bytes, bytes as isize)
            }
            Run::InFile { rows, file, offset, stride } => {
                let place = files.get(file).filter(|_| isize::try_from(stride).is_ok());
                let place = place.ok_or_else(|| error!(BadFormat, "no file {file}"))?;
                Shard::within(place.clone(), offset, rows, bytes, stride as isize)
            }
        });
        let shards = shards.collect::<Result<_>>().map_err(damaged)?;
        Tensor::from_shards(dtype, &self.row_shape, shards).map_err(damaged)
    }
}

impl Tensor {
    fn write_rows(&self, rows: Range<usize>, write: Sink) -> Result<()> {
        if self.row_bytes == 0 {
            return Ok(());
        }
        // The numbers of narrow rows take more room than the rows.
        let step = PIECE_BYTES.div_ceil(self.row_bytes.max(size_of::<i64>()));
        let mut buffer = memory::zeroed(step.min(rows.len()) * self.row_bytes, "serializing")?;
        for piece in parallel::ranges(rows.len(), step) {
            interrupt::check()?;
            let numbers = memory::collect(piece.map(|i| (rows.start + i) as i64), "serializing")?;
            let buffer = &mut buffer[..numbers.len() * self.row_bytes];
            self.copy_rows(&numbers, buffer)?;
            write(buffer)?;
        }
        self.ensure_unchanged()
    }

    pub(crate) fn serialize(&self, write: Sink) -> Result<()> {
        let mut writer = Writer::new(Object::Tensor, None);
        writer.add(Role::Rows, self)?;
        writer.finish(write)
    }

    pub(crate) fn deserialize(source: Source) -> Result<Self> {
        read(Object::Tensor, source)?.take_rows()
    }
}
