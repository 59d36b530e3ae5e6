//! The frame around each file of a work folder.
//!
//! A file is [`MAGIC`], the version, a key, the contents, and a CRC-32 of all that. The numbers are
//! little-endian `u32`. The key stands for everything that the contents were made from, so a file
//! of another build is never taken for one of this.

use std::io::{self, Write};
use std::path::PathBuf;

use crc32fast::Hasher;

use crate::error::{Error, Result, ensure, error};
use crate::host::atomic_file::AtomicFile;
use crate::host::interrupt;

const MAGIC: &[u8; 20] = b"rowfeed index build\n";
const VERSION: u32 = 1;
/// The bytes that are summed or written between looks for an interrupt.
const PIECE: usize = 1 << 24;
/// The bytes before the contents, and after them.
pub(super) const HEAD: usize = MAGIC.len() + 2 * size_of::<u32>();
pub(super) const TAIL: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RecordKey(u32);

impl RecordKey {
    /// The key of what is made from this and from `more`.
    pub(super) fn with(self, more: impl std::fmt::Debug) -> Self {
        let mut hasher = Hasher::new_with_initial(self.0);
        hasher.update(format!("{more:?}").as_bytes());
        Self(hasher.finalize())
    }

    pub(super) fn head(self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.0.to_le_bytes()].concat()
    }
}

/// The key and the contents of a sound file.
pub(super) fn parse(file: &[u8]) -> Result<(RecordKey, &[u8])> {
    let damaged = |how| error!(BadFormat, "it is damaged: {how}");
    let (framed, checksum) = file.split_last_chunk::<TAIL>().ok_or(damaged("it is cut short"))?;
    let rest = framed.strip_prefix(MAGIC).ok_or(damaged("it does not start as it should"))?;
    let (numbers, contents) = rest.split_first_chunk::<8>().ok_or(damaged("it is cut short"))?;
    if self::checksum(&|out| out.write_all(framed))? != u32::from_le_bytes(*checksum) {
        return Err(damaged("its checksum does not match"));
    }
    let [version, key] = bytemuck::cast::<_, [u32; 2]>(*numbers);
    ensure!(
        version == VERSION,
        InvalidArgument,
        "it has version {version}, but this rowfeed reads {VERSION}; upgrade it"
    );
    Ok((RecordKey(key), contents))
}

/// Writes some bytes, and the same ones each time that it is called.
pub(super) type WriteContents<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

/// Hands what is written to a function.
struct ChunkWriter<F>(F);

impl<F: FnMut(&[u8]) -> Result<()>> Write for ChunkWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        let interrupted = if piece.len() == PIECE { interrupt::check() } else { Ok(()) };
        interrupted.and_then(|()| self.0(piece)).map(|()| piece.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Calls `take` with each piece of `contents`.
pub(super) fn for_each_chunk(
    contents: WriteContents,
    take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    contents(&mut ChunkWriter(take))
        .map_err(|cause| cause.downcast().unwrap_or_else(|cause| Error::io("cannot write", cause)))
}

pub(super) fn length(contents: WriteContents) -> Result<usize> {
    let mut length = 0;
    for_each_chunk(contents, |bytes| {
        length += bytes.len();
        Ok(())
    })?;
    Ok(length)
}

pub(super) fn checksum(contents: WriteContents) -> Result<u32> {
    let mut hasher = Hasher::new();
    for_each_chunk(contents, |bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

/// Where a file is, and what it must be.
pub(super) struct RecordFile {
    pub(super) path: PathBuf,
    pub(super) key: RecordKey,
    /// One that no later run will look at need not be.
    pub(super) durable: bool,
}

/// A file that is being written.
pub(super) struct RecordWriter {
    file: AtomicFile,
    checksum: Hasher,
}

impl RecordWriter {
    /// For contents of `length` bytes.
    pub(super) fn create(
        RecordFile { path, key, durable }: &RecordFile,
        length: usize,
    ) -> Result<Self> {
        let mut file = AtomicFile::create(path, (HEAD + length + TAIL) as u64)?;
        file.set_durable(*durable);
        let mut writer = Self { file, checksum: Hasher::new() };
        writer.write(&key.head())?;
        Ok(writer)
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        self.file.write(bytes)
    }

    pub(super) fn commit(mut self) -> Result<()> {
        self.file.write(&self.checksum.finalize().to_le_bytes())?;
        self.file.commit()
    }
}
