//! String ids: the text of each row's id, and a hash table from that text to the row.
//!
//! The ids lie end to end, as in Arrow. A bucket points at an id's text, and a lookup compares that
//! text, so no two ids are ever confused. All three parts are in shared memory, for workers to map.

use std::sync::Arc;

use super::format::ABSENT;
use super::shards::Shards;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, parallel};
use crate::random::mix;
use crate::simd::copy::prefetch;

/// The most bytes in one id.
const MAX_ID_BYTES: usize = 1 << 20;
/// Each word of a bucket has a number of this many bits, and above it a smaller one.
const LOW_BITS: u32 = 40;
const LOW_MASK: u64 = (1 << LOW_BITS) - 1;
/// Ids whose buckets, and then whose texts, are all asked for before any is read.
const GROUP: usize = 32;
/// Ids that one task looks up.
const TASK: usize = 4096;

/// A list of strings as ranges of one text, which is how Arrow holds them.
///
/// ```
/// use rowfeed::{Store, StoreOptions, Strings, Tensor};
///
/// let offsets = [0, 3, 6];
/// let mut options = StoreOptions::default();
/// options.string_ids = Some(Strings::new(b"catdog", &offsets[..2], &offsets[1..])?);
/// let store = Store::new(&Tensor::new(&[0.1f32, 0.2])?, &options)?;
///
/// let mut rows = [0];
/// store.find_strings(&Strings::new(b"dog", &[0], &[3])?, &mut rows)?;
/// assert_eq!(rows, [1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Strings<'a> {
    pub(crate) text: &'a [u8],
    pub(crate) starts: &'a [i64],
    pub(crate) ends: &'a [i64],
}

impl<'a> Strings<'a> {
    /// The strings of which number `i` is `text[starts[i]..ends[i]]`.
    pub fn new(text: &'a [u8], starts: &'a [i64], ends: &'a [i64]) -> Result<Self> {
        ensure!(
            starts.len() == ends.len(),
            InvalidArgument,
            "there are {} starts, but {} ends",
            starts.len(),
            ends.len()
        );
        Ok(Self { text, starts, ends })
    }

    /// The number of strings.
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// Whether there are no strings.
    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// The bytes of string `i`. Fails if its range is not inside the text.
    ///
    /// # Panics
    /// If `i` is not below [`len`](Self::len).
    pub fn get(&self, i: usize) -> Result<&'a [u8]> {
        let start = self.starts[i];
        let end = self.ends[i];
        self.text.get(start as usize..end as usize).ok_or_else(|| {
            let size = self.text.len();
            error!(InvalidArgument, "ids[{i}] is bytes {start} to {end} of a text of {size}")
        })
    }
}

/// Zeros if it is empty. The first word has some bits of the id's hash and its row plus one. The
/// second has the length and the start of its text.
type Bucket = [u64; 2];

/// Part of the IPC handle's format.
fn hash(id: &[u8]) -> u64 {
    let (words, rest) = id.as_chunks::<8>();
    let last = match id.last_chunk() {
        Some(&last) => u64::from_le_bytes(last),
        None => rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    let hash =
        words.iter().fold(id.len() as u64, |hash, &word| mix(hash ^ u64::from_le_bytes(word)));
    mix(hash.rotate_right(8) ^ last)
}

/// Where the search for an id starts. It goes by the hash's high bits, and the tag by its low ones.
fn home(hash: u64, buckets: usize) -> usize {
    ((u128::from(hash) * buckets as u128) >> 64) as usize
}

fn has_tag(bucket: &Bucket, hash: u64) -> bool {
    bucket[0] & !LOW_MASK == hash << LOW_BITS
}

fn row_of(bucket: &Bucket) -> i64 {
    (bucket[0] & LOW_MASK) as i64 - 1
}

/// The first bucket from the hash's home on that is empty or is `wanted`.
fn probe(buckets: &[Bucket], hash: u64, wanted: impl Fn(&Bucket) -> bool) -> Option<usize> {
    let home = home(hash, buckets.len());
    let ends_search = |&at: &usize| {
        let bucket = &buckets[at];
        bucket[0] == 0 || (has_tag(bucket, hash) && wanted(bucket))
    };
    (home..buckets.len()).chain(0..home).find(ends_search)
}

fn text_of<'a>(bucket: &Bucket, text: &'a [u8]) -> Option<&'a [u8]> {
    text.get((bucket[1] & LOW_MASK) as usize..)?.get(..(bucket[1] >> LOW_BITS) as usize)
}

/// The elements of a vector, or none if they are not aligned.
fn elements<T: bytemuck::Pod>(vector: &Shards) -> &[T] {
    bytemuck::try_cast_slice(vector.bytes().unwrap_or_default()).unwrap_or_default()
}

#[derive(Clone)]
pub(super) struct StringIds {
    /// The ids' UTF-8, in the order of the rows.
    pub(super) text: Arc<Shards>,
    /// Where each id starts, and then where the last ends, as i64.
    pub(super) offsets: Arc<Shards>,
    /// A hash table with linear probing, at most two thirds full.
    pub(super) buckets: Arc<Shards>,
}

impl StringIds {
    /// A checked copy of `id(row)` for each of that many rows.
    pub(super) fn new<'a>(rows: usize, id: &dyn Fn(usize) -> Result<&'a [u8]>) -> Result<Self> {
        let mut offsets_memory = SharedMemory::new((rows + 1) * size_of::<i64>())?;
        let offsets: &mut [usize] = bytemuck::cast_slice_mut(offsets_memory.bytes_mut());
        for row in 0..rows {
            interrupt::check_at(row)?;
            let id = id(row)?;
            let size = id.len();
            ensure!(
                size <= MAX_ID_BYTES,
                InvalidArgument,
                "ids[{row}] has {size} bytes, but the limit is {MAX_ID_BYTES}"
            );
            ensure!(str::from_utf8(id).is_ok(), InvalidArgument, "ids[{row}] is not UTF-8");
            offsets[row + 1] = offsets[row] + size;
        }
        let size = offsets[rows];
        ensure!(
            size as u64 <= LOW_MASK,
            InvalidArgument,
            "the ids have {size} bytes, but the limit is {LOW_MASK}"
        );
        let mut text = SharedMemory::new(size)?;
        for row in 0..rows {
            interrupt::check_at(row)?;
            text.bytes_mut()[offsets[row]..offsets[row + 1]].copy_from_slice(id(row)?);
        }
        Ok(Self {
            buckets: Arc::new(hash_table(text.bytes(), offsets)?),
            text: Arc::new(Shards::from_shared(text, DType::U8, &[size])?),
            offsets: Arc::new(Shards::from_shared(offsets_memory, DType::I64, &[rows + 1])?),
        })
    }

    /// [`Self::new`] for the text and the offsets that were saved.
    pub(super) fn from_saved(text: &Shards, offsets: &Shards, rows: usize) -> Result<Self> {
        let damaged = || error!(BadFormat, "its string ids are damaged");
        let fits = offsets.dtype() == DType::I64 && offsets.shape() == [rows + 1];
        let bytes = text.bytes().ok_or_else(damaged)?;
        // As bytes, since a file need not align them.
        let (entries, _) = offsets.bytes().filter(|_| fits).ok_or_else(damaged)?.as_chunks();
        let offset = |row: usize| usize::from_le_bytes(entries[row]);
        let id = |row| bytes.get(offset(row)..offset(row + 1)).ok_or_else(damaged);
        text.while_unchanged(|| Self::new(rows, &id))
    }

    /// The parts that were exported. Their entries are checked as they are used.
    pub(super) fn from_exported(
        [text, offsets, buckets]: [Shards; 3],
        rows: usize,
    ) -> Result<Self> {
        let fits = elements::<i64>(&offsets).len() == rows + 1
            && offsets.shape() == [rows + 1]
            && !elements::<Bucket>(&buckets).is_empty();
        ensure!(fits, BadFormat, "the handle's string ids are damaged");
        Ok(Self { text: Arc::new(text), offsets: Arc::new(offsets), buckets: Arc::new(buckets) })
    }

    /// The id of each row.
    pub(super) fn strings(&self) -> Strings<'_> {
        let offsets = elements(&self.offsets);
        let rows = offsets.len() - 1;
        Strings { text: elements(&self.text), starts: &offsets[..rows], ends: &offsets[1..] }
    }

    /// The bytes of all three parts.
    pub(super) fn size(&self) -> usize {
        [&self.text, &self.offsets, &self.buckets]
            .iter()
            .map(|part| elements::<u8>(part).len())
            .sum()
    }

    /// Fills `rows` with the row of each id, or with [`ABSENT`].
    pub(super) fn find(&self, ids: &Strings, rows: &mut [i64]) -> Result<()> {
        let own = self.strings();
        let buckets: &[Bucket] = elements(&self.buckets);
        let find_group = |first: usize, rows: &mut [i64]| {
            let mut group = [(&[][..], 0); GROUP];
            let group = &mut group[..rows.len()];
            for (i, entry) in group.iter_mut().enumerate() {
                let id = ids.get(first + i)?;
                *entry = (id, hash(id));
                prefetch(buckets[home(entry.1, buckets.len())].as_ptr().cast());
            }
            for &(id, hash) in group.iter() {
                let likely = probe(buckets, hash, |_| true).map_or(0, |at| buckets[at][1]);
                let start = own.text.as_ptr().wrapping_add((likely & LOW_MASK) as usize);
                prefetch(start);
                prefetch(start.wrapping_add(id.len()));
            }
            for (&(id, hash), row) in group.iter().zip(rows) {
                let found = probe(buckets, hash, |bucket| text_of(bucket, own.text) == Some(id));
                *row = found.map_or(ABSENT, |at| row_of(&buckets[at]));
                ensure!(*row < own.len() as i64, BadFormat, "the store's string ids are damaged");
            }
            Ok(())
        };
        parallel::for_each(rows.chunks_mut(TASK).enumerate(), |(task, rows)| {
            let mut groups = rows.chunks_mut(GROUP).enumerate();
            groups.try_for_each(|(group, rows)| find_group(task * TASK + group * GROUP, rows))
        })
    }
}

/// Fails if an id comes twice.
fn hash_table(text: &[u8], offsets: &[usize]) -> Result<Shards> {
    let rows = offsets.len() - 1;
    let id_of = |row: usize| &text[offsets[row]..offsets[row + 1]];
    let count = rows + rows / 2 + 1;
    let mut memory = SharedMemory::new(count * size_of::<Bucket>())?;
    let buckets: &mut [Bucket] = bytemuck::cast_slice_mut(memory.bytes_mut());
    for (row, &start) in offsets[..rows].iter().enumerate() {
        interrupt::check_at(row)?;
        if row + GROUP < rows {
            prefetch(buckets[home(hash(id_of(row + GROUP)), count)].as_ptr().cast());
        }
        let id = id_of(row);
        let hash = hash(id);
        let found = probe(buckets, hash, |bucket| text_of(bucket, text) == Some(id));
        let bucket = &mut buckets[found.expect("the table is never full")];
        ensure!(
            bucket[0] == 0,
            InvalidArgument,
            "ids[{row}] is {:?}, a duplicate of ids[{}]; each row needs an id of its own",
            String::from_utf8_lossy(id),
            row_of(bucket)
        );
        *bucket = [hash << LOW_BITS | (row as u64 + 1), (id.len() << LOW_BITS | start) as u64];
    }
    Shards::from_shared(memory, DType::U64, &[count, 2])
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn find(ids: &StringIds, wanted: &[&str]) -> Vec<i64> {
        let asked = StringIds::new(wanted.len(), &|i| Ok(wanted[i].as_bytes())).unwrap();
        let mut rows = vec![0; wanted.len()];
        ids.find(&asked.strings(), &mut rows).unwrap();
        rows
    }

    #[test]
    fn ids_that_differ_in_any_byte_or_in_length_are_apart() {
        let held = ["", "\0", "\0\0", "a", "é", "doc-0000000001", "doc-0000000001 "];
        let ids = StringIds::new(held.len(), &|i| Ok(held[i].as_bytes())).unwrap();
        assert_eq!(find(&ids, &held), [0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(find(&ids, &["A", "e", "doc-0000000002"]), [ABSENT; 3]);
    }

    #[test]
    fn an_id_with_the_home_and_the_tag_of_another_is_absent() {
        let mut seen = HashMap::new();
        let twins = (0..).map(|i| format!("id{i}")).find_map(|id| {
            let hash = hash(id.as_bytes());
            Some([seen.insert((home(hash, 2), hash << LOW_BITS), id.clone())?, id])
        });
        let [held, other] = twins.unwrap();
        let ids = StringIds::new(1, &|_| Ok(held.as_bytes())).unwrap();
        assert_eq!(find(&ids, &[&held, &other]), [0, ABSENT]);
    }

    #[test]
    fn a_duplicate_a_long_id_and_broken_text_are_refused() {
        let long = vec![b'x'; MAX_ID_BYTES + 1];
        let refusals: [([&[u8]; 3], &str); 3] = [
            ([b"a", b"b", b"a"], "ids[2] is \"a\", a duplicate of ids[0]"),
            ([b"a", &long, b"b"], "the limit is 1048576"),
            ([b"a", b"b", b"\xff"], "ids[2] is not UTF-8"),
        ];
        for (ids, cause) in refusals {
            let error = StringIds::new(3, &|i| Ok(ids[i])).err().unwrap();
            assert!(error.message.contains(cause), "{error}");
        }
    }
}
