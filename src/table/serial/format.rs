//! The bytes of a serialized table.
//!
//! Rows in a file go by the file's path, and all others by value. Equal tables give equal bytes.
//!
//! The bytes are `RFS`, a version byte, the length of the header as a little-endian u32, a
//! postcard-encoded [`SerialHeader`], the CRC-32 of all that, and then the rows of each [`RunRecord::Held`] in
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

use crate::array::byte_size;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::{FileIdentity, MappedFile};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory};
use crate::table::codec::{CodecRecord, Form};
use crate::table::kind::HandleKind;
use crate::table::shard::{Place, Shard};
use crate::table::shards::{Shards, row_bytes};
use crate::table::tensor::Tensor;

const MAGIC: &[u8] = b"RFS";
const VERSION: u8 = 1;
/// Room for the most shards, each with a path of its own.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Bytes of rows that are read at a time.
const PIECE_BYTES: usize = 8 << 20;
/// A file's checksum covers this many blocks, spread evenly over it.
const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 4096;

/// Takes the next bytes.
pub(super) type ByteSink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
/// Fills its argument with the next bytes.
pub(super) type ByteSource<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// What a list of shards is to the table.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Role {
    Rows,
    Id2Index,
    Ids,
    Selection,
    IdText,
    IdOffsets,
}

#[derive(Serialize, Deserialize)]
struct SerialHeader {
    kind: HandleKind,
    codec: Option<CodecRecord>,
    files: Vec<FileRecord>,
    lists: Vec<SerializedShards>,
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
struct SerializedShards {
    role: Role,
    dtype: (u8, u8),
    row_shape: Vec<usize>,
    runs: Vec<RunRecord>,
}

#[derive(Serialize, Deserialize)]
enum RunRecord {
    Held { rows: usize },
    InFile { rows: usize, file: usize, offset: usize, stride: usize },
}

impl FileRecord {
    /// `None` if the file is no longer at its path.
    fn of(file: &MappedFile) -> Option<Self> {
        let found = fs::metadata(&file.path).ok()?;
        if FileIdentity::from(found.clone()) != file.identity {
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

/// Collects a table's lists of shards, and then writes them.
pub(super) struct Serializer<'a> {
    header: SerialHeader,
    /// The position of each file in `header.files`, by its path.
    known: HashMap<Vec<u8>, usize>,
    held: Vec<(&'a Tensor, Range<usize>)>,
}

impl<'a> Serializer<'a> {
    pub(super) fn new(kind: HandleKind, codec: Option<CodecRecord>) -> Self {
        let header = SerialHeader { kind, codec, files: Vec::new(), lists: Vec::new() };
        Self { header, known: HashMap::new(), held: Vec::new() }
    }

    /// Adds the tensor's rows as they are stored. Those of a selection all go by value.
    pub(super) fn add(&mut self, role: Role, tensor: &'a Tensor) -> Result<()> {
        let shards = &tensor.shards;
        shards.ensure_unchanged()?;
        let runs = if tensor.selection.is_some() {
            self.held.push((tensor, 0..tensor.len()));
            vec![RunRecord::Held { rows: tensor.len() }]
        } else {
            self.runs_of(tensor)?
        };
        let dtype = shards.dtype().to_dlpack();
        let row_shape = shards.row_shape().to_vec();
        self.header.lists.push(SerializedShards { role, dtype, row_shape, runs });
        Ok(())
    }

    fn runs_of(&mut self, tensor: &'a Tensor) -> Result<Vec<RunRecord>> {
        let mut runs = Vec::new();
        // A file is looked at once, however many extents it has.
        let mut positions = HashMap::new();
        for (shard, first) in tensor.shards.iter() {
            interrupt::check()?;
            let rows = shard.rows();
            let file = shard.file().filter(|_| !shard.needs_conversion());
            let position = file.and_then(|file| {
                *positions.entry(Arc::as_ptr(file)).or_insert_with(|| self.position_of(file))
            });
            if let Some(file) = position {
                let (offset, stride) = shard.position();
                runs.push(RunRecord::InFile { rows, file, offset, stride: stride as usize });
            } else if let (Some(RunRecord::Held { rows: count }), Some((_, range))) =
                (runs.last_mut(), self.held.last_mut())
            {
                // One run, so that the bytes do not depend on how the rows were sharded.
                *count += rows;
                range.end += rows;
            } else {
                runs.push(RunRecord::Held { rows });
                self.held.push((tensor, first..first + rows));
            }
        }
        Ok(runs)
    }

    /// The file's position in the header, if it is still at its path.
    fn position_of(&mut self, file: &MappedFile) -> Option<usize> {
        let record = FileRecord::of(file)?;
        let files = &mut self.header.files;
        Some(*self.known.entry(record.path.clone()).or_insert_with(|| {
            files.push(record);
            files.len() - 1
        }))
    }

    pub(super) fn finish(self, write: ByteSink) -> Result<()> {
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
        for (tensor, rows) in self.held {
            tensor.slice(rows.start as i64..rows.end as i64)?.scan(Form::Stored, write)?;
        }
        Ok(())
    }
}

/// What [`read`] found.
pub(super) struct Deserialized {
    pub(super) codec: Option<CodecRecord>,
    lists: Vec<(Role, Shards)>,
}

impl Deserialized {
    pub(super) fn take(&mut self, role: Role) -> Option<Shards> {
        let position = self.lists.iter().position(|(found, _)| *found == role)?;
        Some(self.lists.remove(position).1)
    }
}

/// Reads exactly what a [`Serializer`] of that kind of object wrote.
pub(super) fn read(kind: HandleKind, source: ByteSource) -> Result<Deserialized> {
    let SerialHeader { kind: found, codec, files, lists } = read_header(source)?;
    ensure!(
        found == kind,
        InvalidArgument,
        "these bytes are a serialized {found}, not a {kind}; read them as a {found}"
    );
    let files = files.iter().map(FileRecord::open).collect::<Result<Vec<_>>>()?;
    let lists = lists.iter().map(|record| Ok((record.role, record.read(&files, source)?)));
    Ok(Deserialized { codec, lists: lists.collect::<Result<_>>()? })
}

/// How many values the header says will follow it.
#[cfg(test)]
pub(super) fn held_values(source: ByteSource) -> Result<usize> {
    let values_of = |list: &SerializedShards| {
        list.row_shape.iter().fold(list.held_rows(), |count, &length| count.saturating_mul(length))
    };
    Ok(read_header(source)?.lists.iter().map(values_of).fold(0, usize::saturating_add))
}

fn read_header(source: ByteSource) -> Result<SerialHeader> {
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

impl SerializedShards {
    fn held_rows(&self) -> usize {
        self.runs.iter().fold(0, |total: usize, run| match run {
            RunRecord::Held { rows } => total.saturating_add(*rows),
            RunRecord::InFile { .. } => total,
        })
    }

    fn read(&self, files: &[Place], source: ByteSource) -> Result<Shards> {
        let damaged = |cause| error!(BadFormat, "the serialized table is damaged: {cause}");
        let dtype = DType::from_dlpack(self.dtype.0, self.dtype.1).map_err(damaged)?;
        let held_shape = [&[self.held_rows()], &self.row_shape[..]].concat();
        let bytes = row_bytes(dtype, &held_shape).map_err(damaged)?;
        let mut memory = SharedMemory::new(byte_size(dtype, &held_shape)?)?;
        for piece in memory.bytes_mut().chunks_mut(PIECE_BYTES) {
            interrupt::check()?;
            source(piece)?;
        }
        let held = Place::Shared(Arc::new(memory));
        let mut next = 0;
        let shards = self.runs.iter().map(|run| match *run {
            RunRecord::Held { rows } => {
                let offset = next;
                next += rows * bytes;
                Shard::packed(held.clone(), offset, rows, bytes)
            }
            RunRecord::InFile { rows, file, offset, stride } => {
                let place = files.get(file).filter(|_| isize::try_from(stride).is_ok());
                let place = place.ok_or_else(|| error!(BadFormat, "no file {file}"))?;
                Shard::within(place.clone(), offset, rows, bytes, stride as isize)
            }
        });
        let shards = shards.collect::<Result<_>>().map_err(damaged)?;
        Shards::new(dtype, &self.row_shape, shards).map_err(damaged)
    }
}
