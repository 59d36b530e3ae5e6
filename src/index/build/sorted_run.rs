//! Files of encoded rows that are sorted by list: blocks, and what the merge makes of many.
//!
//! Within the frame of `record` come a [`RunHeader`]; a `u64` for each list that has rows,
//! ascending, with its length above [`LIST_BITS`] bits for its number; and then for each such list
//! its codes and its ids, as in a Faiss file. So a merge reads each file from front to back.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use crc32fast::Hasher;

use super::encode::EncodedBlock;
use super::record::{self, RecordFile, RecordWriter};
use crate::error::{Error, Result, error};
use crate::host::{descriptor, memory};
use crate::index::faiss::ID_SIZE;
use crate::index::spec::MAX_LISTS;
use crate::simd::copy::prefetch;

const LIST_BITS: u32 = MAX_LISTS.ilog2();
/// The most rows in an index, so that any list's length fits its place.
pub(super) const MAX_ROWS: usize = (1 << (u64::BITS - LIST_BITS)) - 1;
/// Bytes that are read, or gathered for writing, at a time.
const BUFFER: usize = 64 << 10;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RunHeader {
    pub(super) rows: usize,
    /// The lists that have any.
    pub(super) lists: usize,
    /// 1 if any id is the user's, and otherwise 0.
    pub(super) given_ids: usize,
}

impl RunHeader {
    /// From the contents of a file.
    pub(super) fn of(contents: &[u8]) -> Option<Self> {
        contents.get(..size_of::<Self>()).map(bytemuck::pod_read_unaligned)
    }

    /// The bytes of the header and the lengths, and those of the rows.
    fn sizes(&self, code_size: usize) -> Option<[usize; 2]> {
        let lengths = self.lists.checked_mul(size_of::<u64>())?.checked_add(size_of::<Self>())?;
        Some([lengths, self.rows.checked_mul(code_size + ID_SIZE)?])
    }

    /// Starts a file with the number and the length of each list that has rows.
    pub(super) fn create(
        &self,
        record_file: &RecordFile,
        code_size: usize,
        lengths: impl Iterator<Item = (usize, usize)>,
    ) -> Result<RecordWriter> {
        let sizes = self.sizes(code_size).expect("the rows are within the limit");
        let mut writer = RecordWriter::create(record_file, sizes.iter().sum())?;
        writer.write(bytemuck::bytes_of(self))?;
        let words = lengths.map(|(list, length)| length << LIST_BITS | list);
        let words = memory::collect(words, "the lists' lengths")?;
        writer.write(bytemuck::cast_slice(&words))?;
        Ok(writer)
    }
}

/// Writes a block, all but its commit. `ids` are the user's, or else numbers from `first_id` on.
pub(super) fn write_block(
    record_file: &RecordFile,
    block: &EncodedBlock,
    ids: Option<&[i64]>,
    first_id: usize,
) -> Result<RecordWriter> {
    let rows = block.lists.len();
    let codes = block.codes();
    let mut order = memory::zeroed(rows, "a block's order")?;
    for (row, (slot, &list)) in order.iter_mut().zip(&block.lists).enumerate() {
        *slot = u64::from(list) << 32 | row as u64;
    }
    order.sort_unstable();
    let lists = || order.chunk_by(|a, b| a >> 32 == b >> 32);
    let header = RunHeader { rows, lists: lists().count(), given_ids: ids.is_some().into() };
    let size = codes.len() / rows;
    let row_of = |slot: &u64| *slot as u32 as usize;
    let lengths = lists().map(|members| ((members[0] >> 32) as usize, members.len()));
    let mut writer = header.create(record_file, size, lengths)?;
    // The checksum is far faster on long pieces.
    let mut piece = memory::with_capacity(BUFFER + size, "a buffer")?;
    let mut put = |bytes: &[u8]| {
        piece.extend_from_slice(bytes);
        if piece.len() >= BUFFER {
            writer.write(&piece)?;
            piece.clear();
        }
        Ok(())
    };
    let mut ahead = order.iter().skip(8).map(row_of);
    for members in lists() {
        for row in members.iter().map(row_of) {
            prefetch(codes[ahead.next().unwrap_or(row) * size..].as_ptr());
            put(&codes[row * size..][..size])?;
        }
        for row in members.iter().map(row_of) {
            put(&ids.map_or((first_id + row) as i64, |ids| ids[row]).to_le_bytes())?;
        }
    }
    writer.write(&piece)?;
    Ok(writer)
}

/// Calls `visit` with each id in the `contents` of a file, unless they do not fit together.
pub(super) fn each_id(contents: &[u8], code_size: usize, mut visit: impl FnMut(i64)) -> Option<()> {
    let [head, _] = RunHeader::of(contents)?.sizes(code_size)?;
    let (head, mut body) = contents.split_at_checked(head)?;
    for word in head[size_of::<RunHeader>()..].as_chunks().0 {
        let length = usize::from_le_bytes(*word) >> LIST_BITS;
        body.split_off(..length * code_size)?;
        let ids = body.split_off(..length * ID_SIZE)?;
        ids.as_chunks().0.iter().for_each(|id| visit(i64::from_le_bytes(*id)));
    }
    Some(())
}

/// Part of a file, which is read once, in order.
struct BufferedRange {
    unread: Range<usize>,
    buffer: Vec<u8>,
    used: usize,
    checksum: Hasher,
}

impl BufferedRange {
    fn new(unread: Range<usize>) -> Result<Self> {
        let buffer = memory::with_capacity(unread.len().min(BUFFER), "a buffer")?;
        Ok(Self { unread, buffer, used: 0, checksum: Hasher::new() })
    }

    /// At most `most` more bytes; none at the end.
    fn next(&mut self, file: &File, most: usize) -> std::io::Result<&[u8]> {
        if self.used == self.buffer.len() {
            self.buffer.resize(self.unread.len().min(BUFFER), 0);
            file.read_exact_at(&mut self.buffer, self.unread.start as u64)?;
            self.checksum.update(&self.buffer);
            self.unread.start += self.buffer.len();
            self.used = 0;
        }
        let len = most.min(self.buffer.len() - self.used);
        self.used += len;
        Ok(&self.buffer[self.used - len..self.used])
    }
}

/// Streams a file. Nothing that it gives is to be trusted before [`Self::finish`] has passed.
pub(super) struct RunReader {
    path: PathBuf,
    file: File,
    pub(super) header: RunHeader,
    /// Of what comes before the lengths.
    head_checksum: Hasher,
    /// The checksum that the file ends with.
    expected_checksum: u32,
    lengths: BufferedRange,
    body: BufferedRange,
    /// The lists that may still come, and the rows that must.
    lists: Range<usize>,
    rows: usize,
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), cause)
}

/// Deletes the file, so that it is made again.
fn damaged(path: &Path) -> Error {
    fs::remove_file(path).ok();
    let path = path.display();
    error!(BadFormat, "{path} has been damaged or replaced; run the build again to remake it")
}

impl RunReader {
    pub(super) fn open(
        RecordFile { path, key, .. }: &RecordFile,
        lists: usize,
        code_size: usize,
    ) -> Result<Self> {
        const START: usize = record::HEAD + size_of::<RunHeader>();
        let failed = |cause| unreadable(path, cause);
        let file = descriptor::open(|| File::open(path)).map_err(failed)?;
        let end = (file.metadata().map_err(failed)?.len() as usize).saturating_sub(record::TAIL);
        if end < START {
            return Err(damaged(path));
        }
        let mut start = [0; START];
        let mut tail = [0; record::TAIL];
        file.read_exact_at(&mut start, 0).map_err(failed)?;
        file.read_exact_at(&mut tail, end as u64).map_err(failed)?;
        let (head, header) = start.split_at(record::HEAD);
        let header: RunHeader = bytemuck::pod_read_unaligned(header);
        let fits = |&[lengths, body]: &[usize; 2]| {
            head == key.head() && lengths.checked_add(body) == Some(end - record::HEAD)
        };
        let [_, body] = header.sizes(code_size).filter(fits).ok_or_else(|| damaged(path))?;
        let mut checksum = Hasher::new();
        checksum.update(&start);
        Ok(Self {
            path: path.into(),
            file,
            header,
            head_checksum: checksum,
            expected_checksum: u32::from_le_bytes(tail),
            lengths: BufferedRange::new(START..end - body)?,
            body: BufferedRange::new(end - body..end)?,
            lists: 0..lists,
            rows: header.rows,
        })
    }

    /// The number and the length of the next list that has rows.
    pub(super) fn next_list(&mut self) -> Result<Option<(usize, usize)>> {
        let word = self.lengths.next(&self.file, size_of::<u64>());
        let word = word.map_err(|cause| unreadable(&self.path, cause))?.first_chunk().copied();
        let Some(word) = word.map(usize::from_le_bytes) else {
            return if self.rows == 0 { Ok(None) } else { Err(damaged(&self.path)) };
        };
        let list = word % MAX_LISTS;
        let length = word >> LIST_BITS;
        if !self.lists.contains(&list) || !(1..=self.rows).contains(&length) {
            return Err(damaged(&self.path));
        }
        self.lists.start = list + 1;
        self.rows -= length;
        Ok(Some((list, length)))
    }

    /// Hands the next `len` bytes of codes or ids to `take`.
    pub(super) fn copy(
        &mut self,
        mut len: usize,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while len > 0 {
            let piece = self.body.next(&self.file, len);
            let piece = piece.map_err(|cause| unreadable(&self.path, cause))?;
            assert!(!piece.is_empty(), "the lengths add up to no more than the body");
            len -= piece.len();
            take(piece)?;
        }
        Ok(())
    }

    /// Fills `ids` with the next ones.
    pub(super) fn read_ids(&mut self, ids: &mut [i64]) -> Result<()> {
        let mut unfilled: &mut [u8] = bytemuck::cast_slice_mut(ids);
        self.copy(unfilled.len(), |piece| {
            let (now, later) = std::mem::take(&mut unfilled).split_at_mut(piece.len());
            now.copy_from_slice(piece);
            unfilled = later;
            Ok(())
        })
    }

    /// Checks the file, once all of it has been read.
    pub(super) fn finish(self) -> Result<()> {
        let mut checksum = self.head_checksum;
        checksum.combine(&self.lengths.checksum);
        checksum.combine(&self.body.checksum);
        if checksum.finalize() == self.expected_checksum {
            Ok(())
        } else {
            Err(damaged(&self.path))
        }
    }
}
