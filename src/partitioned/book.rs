//! Partition books, which say which partition owns each id.
//!
//! Two kinds are for ids that count from 0: a vector of owners, and the bounds of a range for each
//! partition. Two take any 64-bit ids: a hash, and a list of ids with their owners. Vectors and lists
//! are tables in shared memory, so that workers can map them.

use std::ops::Range;
use std::sync::Arc;

use crate::array::Array;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};
use crate::host::shared::SharedMemory;
use crate::host::{arrays, interrupt, memory, parallel};
use crate::random::mix;
use crate::table::look_ahead::{look_up, look_up_dense};
use crate::table::{ABSENT, Store, StoreOptions, Table, Tensor};

/// Partitions are numbered below this.
pub(super) const MAX_PARTITIONS: usize = 1 << 20;

/// Says which partition owns each id. A clone shares the entries.
///
/// ```
/// use rowfeed::{Book, Stream};
///
/// // Partition 0 owns the ids below 100, and partition 1 those from 100 to 249.
/// let book = Book::new_ranges(&[0, 100, 250])?;
/// let mut owners = [0i64; 2];
/// book.find_owners(&[7, 100], &mut owners, Stream::default())?;
/// assert_eq!(owners, [0, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Book(pub(super) BookForm);

/// The rows of a book's table are its *entries*: a partition or -1, in the narrowest type that fits.
#[derive(Clone)]
pub(super) enum BookForm {
    /// An entry for each id from 0.
    Owners(Tensor),
    /// Partition `p` owns the ids from bound `p` up to bound `p + 1`. At least two, ascending.
    Ranges(Arc<[i64]>),
    /// The owner of each [`bucket_of`] an id. That is the bucket's number, unless partitions have
    /// been grouped. There is at least one.
    Hashed(Arc<[u32]>),
    /// An entry for each of the store's ids.
    Sparse(Store),
}

/// Part of the folders' format, and of `kernels/exchange.cu`. An id map places an id by the high bits
/// of the same hash, so a remainder leaves each partition's ids spread over all of its map.
fn bucket_of(id: i64, buckets: usize) -> usize {
    (mix(id as u64) % buckets as u64) as usize
}

/// Making a book.
impl Book {
    /// Copies `owners`: the partition of each id from 0, or a negative number for none.
    pub fn new<'a>(owners: impl Into<Input<'a>>) -> Result<Self> {
        let owners = owners.into().named("book");
        Self::from_tensor(copy_owners(owners.settled_on_host()?.array())?)
    }

    /// Copies distinct `ids`, and the partition of each or a negative number for none.
    pub fn new_sparse<'a>(ids: impl Into<Input<'a>>, owners: impl Into<Input<'a>>) -> Result<Self> {
        let ids = ids.into().named("ids");
        let owners = owners.into().named("book");
        let entries = copy_owners(owners.settled_on_host()?.array())?;
        let ids = ids.settled_on_host()?;
        let count = ids.array().vector_len()?;
        ensure!(
            count == entries.len(),
            InvalidArgument,
            "the book has {count} ids, but {} owners; it needs one owner for each id",
            entries.len()
        );
        let options = StoreOptions { ids: Some(ids.array().clone()), ..StoreOptions::default() };
        Self::from_store(Store::new(&entries, &options).map_err(|error| error.about("the book"))?)
    }

    /// A book that gives any 64-bit id to one of `partitions` by a hash. It takes no memory for an
    /// id.
    pub fn new_hashed(partitions: i64) -> Result<Self> {
        ensure!(
            (1..=MAX_PARTITIONS as i64).contains(&partitions),
            InvalidArgument,
            "partitions is {partitions}, but must be from 1 to {MAX_PARTITIONS}"
        );
        Self::from_buckets((0..partitions as u32).collect())
    }

    /// A book in which partition `p` owns the ids from `bounds[p]` up to `bounds[p + 1]`.
    pub fn new_ranges(bounds: &[i64]) -> Result<Self> {
        let count = bounds.len();
        ensure!(
            (2..=MAX_PARTITIONS + 1).contains(&count),
            InvalidArgument,
            "bounds has {count} entries, but needs one more than there are partitions, of which \
             there may be 1 to {MAX_PARTITIONS}"
        );
        ensure!(bounds[0] >= 0, InvalidArgument, "bounds[0] is {}, but ids start at 0", bounds[0]);
        match bounds.windows(2).position(|pair| pair[0] > pair[1]) {
            None => Ok(Self(BookForm::Ranges(bounds.into()))),
            Some(i) => Err(error!(
                InvalidArgument,
                "bounds[{}] is {}, after {}; bounds must not decrease",
                i + 1,
                bounds[i + 1],
                bounds[i]
            )),
        }
    }

    /// A book over what [`Self::new`] made, once saved or exported.
    pub(super) fn from_tensor(entries: Tensor) -> Result<Self> {
        check_entries(&entries)?;
        Ok(Self(BookForm::Owners(entries)))
    }

    /// The same for [`Self::new_sparse`].
    pub(super) fn from_store(entries: Store) -> Result<Self> {
        check_entries(&entries)?;
        let has_one_each = entries.has_ids() && entries.id_count()? == entries.len();
        ensure!(has_one_each, BadFormat, "the book lacks the ids of its owners");
        Ok(Self(BookForm::Sparse(entries)))
    }

    /// The same for [`Self::new_hashed`].
    pub(super) fn from_buckets(buckets: Vec<u32>) -> Result<Self> {
        ensure!(!buckets.is_empty(), BadFormat, "the book's hash has no buckets");
        Ok(Self(BookForm::Hashed(buckets.into())))
    }

    /// The book in which the partitions from `firsts[i]` up to `firsts[i + 1]` are one, numbered `i`.
    pub(super) fn grouped(&self, firsts: &[usize]) -> Result<Self> {
        let group_of = |owner: usize| firsts.partition_point(|&first| first <= owner) - 1;
        let regroup = |entries: &Table| {
            let mut owners = memory::filled(-1, entries.len(), "a book")?;
            scan(entries, 0..entries.len(), |entry, owner| owners[entry] = group_of(owner) as i32)?;
            copy_owners(&Array::from_slice("book", &owners, &[owners.len()]))
        };
        match &self.0 {
            BookForm::Owners(entries) => Self::from_tensor(regroup(entries)?),
            BookForm::Ranges(bounds) => {
                let bound = |&first: &usize| bounds[first.min(bounds.len() - 1)];
                Self::new_ranges(&Vec::from_iter(firsts.iter().map(bound)))
            }
            BookForm::Hashed(buckets) => Self::from_buckets(
                buckets.iter().map(|&owner| group_of(owner as usize) as u32).collect(),
            ),
            BookForm::Sparse(entries) => {
                let options = StoreOptions { ids_from: Some(entries), ..StoreOptions::default() };
                Self::from_store(Store::new(&regroup(entries)?, &options)?)
            }
        }
    }
}

/// Reading a book.
impl Book {
    /// How many ids the book covers, unless that is all of them.
    pub fn id_count(&self) -> Option<usize> {
        match &self.0 {
            BookForm::Owners(entries) => Some(entries.len()),
            BookForm::Ranges(bounds) => Some(bounds[bounds.len() - 1] as usize),
            BookForm::Hashed(_) => None,
            BookForm::Sparse(entries) => Some(entries.len()),
        }
    }

    /// [`Self::id_count`], if those are the ids from 0.
    pub(super) fn ids_from_zero(&self) -> Option<usize> {
        self.id_count().filter(|_| !matches!(self.0, BookForm::Sparse(_)))
    }

    /// The ids of a sparse book, in the order in which it was given them. Other books list none.
    pub fn listed_ids(&self) -> Result<Vec<i64>> {
        match &self.0 {
            BookForm::Sparse(entries) => entries.ids(),
            _ => Ok(Vec::new()),
        }
    }

    /// The ids that the book covers, in the words of a message.
    pub(super) fn describe_ids(&self) -> String {
        match (&self.0, self.id_count()) {
            (_, None) => "every id".into(),
            (BookForm::Sparse(_), Some(count)) => format!("the {count} ids that it lists"),
            (_, Some(count)) => format!("the {count} ids from 0"),
        }
    }

    /// The position of the first of `ids` that the book does not cover.
    pub(super) fn first_uncovered(&self, ids: &[i64]) -> Result<Option<usize>> {
        if let BookForm::Sparse(entries) = &self.0 {
            return Ok(entries.find_rows(ids)?.iter().position(|&entry| entry == ABSENT));
        }
        Ok(self.id_count().and_then(|count| ids.iter().position(|&id| id as usize >= count)))
    }

    /// `None` unless the book is of ranges.
    pub(super) fn bounds(&self) -> Option<&[i64]> {
        match &self.0 {
            BookForm::Ranges(bounds) => Some(bounds),
            _ => None,
        }
    }

    /// The number of partitions that the book names.
    pub fn partitions(&self) -> Result<usize> {
        let entries: &Table = match &self.0 {
            BookForm::Owners(entries) => entries,
            BookForm::Ranges(bounds) => return Ok(bounds.len() - 1),
            BookForm::Hashed(buckets) => return Ok(buckets[buckets.len() - 1] as usize + 1),
            BookForm::Sparse(entries) => entries,
        };
        let mut partitions = 0;
        scan(entries, 0..entries.len(), |_, owner| partitions = partitions.max(owner + 1))?;
        Ok(partitions)
    }

    /// Its entries, bounds or buckets, as they are stored.
    pub(super) fn bytes(&self) -> &[u8] {
        match &self.0 {
            BookForm::Owners(entries) => bytes_of(entries),
            BookForm::Ranges(bounds) => bytemuck::cast_slice(bounds),
            BookForm::Hashed(buckets) => bytemuck::cast_slice(buckets),
            BookForm::Sparse(entries) => bytes_of(entries),
        }
    }

    /// The partition of each id, or -1 for an id that has none.
    pub(super) fn owners(&self, ids: &[i64]) -> Result<Vec<i64>> {
        match &self.0 {
            BookForm::Owners(entries) => read_entries(entries, ids),
            BookForm::Ranges(bounds) => look_up(ids, drop, |id| {
                let passed = bounds.partition_point(|&bound| bound <= id);
                if passed < bounds.len() { passed as i64 - 1 } else { -1 }
            }),
            BookForm::Hashed(buckets) => {
                look_up(ids, drop, |id| buckets[bucket_of(id, buckets.len())].into())
            }
            BookForm::Sparse(entries) => read_entries(entries, &entries.find_rows(ids)?),
        }
    }

    /// Fills `owners`, of `i64`, with the partition of each id, or -1 for an id that has none.
    /// Arrays on a GPU are copied in the order of `stream`.
    pub fn find_owners<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        owners: impl Into<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let ids = ids.into().named("ids");
        let owners = owners.into().named("owners");
        let ids = ids.to_host(stream)?;
        let found = self.owners(&arrays::ids(ids.array())?)?;
        let mut owners = owners.staged(stream)?;
        owners.array().into_slice(ids.array().shape())?.copy_from_slice(&found);
        owners.deliver()
    }

    /// An id of `partition` that is no row number of a table with that many `rows`.
    pub(super) fn id_beyond_rows(&self, partition: usize, rows: usize) -> Result<Option<i64>> {
        let mut found = None;
        let mut note = |id: i64, owner: usize| {
            if owner == partition && id as usize >= rows {
                found.get_or_insert(id);
            }
        };
        match &self.0 {
            BookForm::Owners(entries) => {
                scan(entries, rows..entries.len(), |id, owner| note(id as i64, owner))?;
            }
            BookForm::Ranges(bounds) => {
                if let Some(&[start, end]) = bounds.get(partition..partition + 2) {
                    found = (start.max(rows as i64)..end).next();
                }
            }
            BookForm::Hashed(buckets) => {
                // A hash gives a partition ids everywhere, if it gives it any.
                let is_owned =
                    |&id: &i64| buckets[bucket_of(id, buckets.len())] == partition as u32;
                if buckets.contains(&(partition as u32)) {
                    found = (rows as i64..).find(is_owned);
                }
            }
            BookForm::Sparse(entries) => {
                let ids = entries.ids()?;
                scan(entries, 0..entries.len(), |entry, owner| note(ids[entry], owner))?;
            }
        }
        Ok(found)
    }
}

fn check_entries(entries: &Table) -> Result<()> {
    let integers = matches!(entries.dtype(), DType::I8 | DType::I16 | DType::I32);
    let vector = entries.shape().len() == 1 && entries.in_place(0..entries.len()).is_some();
    ensure!(integers && vector, BadFormat, "the book is not a vector of small integers");
    Ok(())
}

fn bytes_of(entries: &Table) -> &[u8] {
    entries.in_place(0..entries.len()).expect("checked when the book was made")
}

/// The entries with these numbers, or -1 for a number that has none.
fn read_entries(entries: &Table, numbers: &[i64]) -> Result<Vec<i64>> {
    fn read<T: Element + Into<i64>>(entry: &[u8]) -> i64 {
        bytemuck::pod_read_unaligned::<T>(entry).into()
    }
    entries.ensure_unchanged()?;
    match entries.row_bytes() {
        1 => look_up_dense::<1>(bytes_of(entries), numbers, read::<i8>),
        2 => look_up_dense::<2>(bytes_of(entries), numbers, read::<i16>),
        _ => look_up_dense::<4>(bytes_of(entries), numbers, read::<i32>),
    }
}

/// Calls `visit` with each of these entries that has an owner, and that owner.
fn scan(entries: &Table, range: Range<usize>, mut visit: impl FnMut(usize, usize)) -> Result<()> {
    for block in parallel::ranges(range.len(), 1 << 16) {
        interrupt::check()?;
        let numbers = Vec::from_iter(block.map(|i| (range.start + i) as i64));
        for (&entry, owner) in numbers.iter().zip(read_entries(entries, &numbers)?) {
            if owner >= 0 {
                visit(entry as usize, owner as usize);
            }
        }
    }
    Ok(())
}

/// A caller's owners as a book's entries.
fn copy_owners(owners: &Array) -> Result<Tensor> {
    owners.vector_len()?;
    match owners.dtype() {
        DType::I8 => narrowest::<i8>(owners),
        DType::I16 => narrowest::<i16>(owners),
        DType::I32 => narrowest::<i32>(owners),
        DType::I64 => narrowest::<i64>(owners),
        DType::U8 => narrowest::<u8>(owners),
        DType::U16 => narrowest::<u16>(owners),
        DType::U32 => narrowest::<u32>(owners),
        DType::U64 => narrowest::<u64>(owners),
        other => Err(error!(BadDtype, "the book has dtype {other}, but must hold integers")),
    }
}

/// Every lookup reads the book at random, so the smaller it is, the more of it is in cache.
fn narrowest<T: Element + Into<i128>>(owners: &Array) -> Result<Tensor> {
    fn copy<T: Copy + Into<i128>, U: Element>(owners: &[T], cast: fn(i32) -> U) -> Result<Tensor> {
        let mut memory = SharedMemory::new(owners.len() * size_of::<U>())?;
        let entries = bytemuck::cast_slice_mut(memory.bytes_mut());
        for (id, (out, &owner)) in entries.iter_mut().zip(owners).enumerate() {
            interrupt::check_at(id + 1)?;
            *out = cast(owner.into().max(-1) as i32);
        }
        Tensor::from_shared(memory, U::DTYPE, &[owners.len()])
    }
    let owners = arrays::elements::<T>(owners)?;
    let mut last = 0;
    for (id, &owner) in owners.iter().enumerate() {
        interrupt::check_at(id + 1)?;
        let owner: i128 = owner.into();
        ensure!(
            owner < MAX_PARTITIONS as i128,
            InvalidArgument,
            "book[{id}] is {owner}, but partitions are numbered below {MAX_PARTITIONS}"
        );
        last = last.max(owner);
    }
    match last {
        ..0x80 => copy(&owners, |owner| owner as i8),
        0x80..0x8000 => copy(&owners, |owner| owner as i16),
        _ => copy(&owners, |owner| owner),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn book_of<T: Element>(owners: &[T]) -> Result<Book> {
        Book::new(Input::Host(Array::from_slice("book", owners, &[owners.len()])))
    }

    fn sparse_of(ids: &[i64], owners: &[i64]) -> Result<Book> {
        let input = |name, values| Input::Host(Array::from_slice(name, values, &[values.len()]));
        Book::new_sparse(input("ids", ids), input("book", owners))
    }

    #[test]
    fn a_sparse_book_knows_only_the_ids_that_it_lists() {
        let book = sparse_of(&[i64::MIN, 1 << 50, 0, -7], &[300, 1, 2, -4]).unwrap();
        assert_eq!(book.owners(&[0, -7, 1, i64::MIN, 1 << 50]).unwrap(), [2, -1, -1, 300, 1]);
        assert_eq!(book.first_uncovered(&[0, -7, 1]).unwrap(), Some(2));
        assert_eq!(book.partitions().unwrap(), 301);
        assert_eq!(book.id_beyond_rows(2, 1).unwrap(), None);
        assert_eq!(book.id_beyond_rows(300, 1).unwrap(), Some(i64::MIN));
        let grouped = book.grouped(&[0, 2, 301]).unwrap();
        assert_eq!(grouped.owners(&[0, -7, i64::MIN, 1 << 50]).unwrap(), [1, -1, 1, 0]);
    }

    #[test]
    fn a_hash_spreads_ids_that_differ_only_in_their_high_bits() {
        let book = Book::new_hashed(8).unwrap();
        let owners = book.owners(&Vec::from_iter((0..8000).map(|i| i << 48))).unwrap();
        for partition in 0..8 {
            let count = owners.iter().filter(|&&owner| owner == partition).count();
            assert!((880..1120).contains(&count), "{count}");
        }
    }

    #[test]
    fn a_book_takes_the_narrowest_type_that_names_every_owner() {
        for (last, width) in [(127, 1), (128, 2), (32767, 2), (32768, 4), (40_000, 4)] {
            let book = book_of(&[0, last, -300]).unwrap();
            assert_eq!(book.bytes().len(), 3 * width);
            assert_eq!(book.owners(&[1, 0, 2, 3, -1]).unwrap(), [last, 0, -1, -1, -1]);
            assert_eq!(book.partitions().unwrap(), last as usize + 1);
        }
    }

    #[test]
    fn bad_owners_and_bounds_are_refused() {
        let refusals = [
            (book_of(&[0.5f32]), "must hold integers"),
            (book_of(&[0, u64::MAX]), "book[1] is 18446744073709551615, but partitions are"),
            (Book::new_hashed(0), "partitions is 0, but must be from 1"),
            (sparse_of(&[7, 8], &[0]), "has 2 ids, but 1 owners"),
            (sparse_of(&[7, 7], &[0, 1]), "the book: ids[1] is 7, a duplicate"),
            (Book::new_ranges(&[0]), "has 1 entries"),
            (Book::new_ranges(&[-1, 4]), "start at 0"),
            (Book::new_ranges(&[0, 5, 4]), "bounds[2] is 4, after 5"),
        ];
        for (book, cause) in refusals {
            let error = book.err().unwrap();
            assert!(error.message.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_book_of_ranges_agrees_with_a_search(mut bounds in prop::collection::vec(0..30i64, 2..8)) {
            bounds.sort_unstable();
            let ids = Vec::from_iter((-2..32).chain([i64::MIN, i64::MAX]));
            let owner = |id| bounds.windows(2).position(|ends| (ends[0]..ends[1]).contains(id));
            let expected = Vec::from_iter(ids.iter().map(|id| owner(id).map_or(-1, |p| p as i64)));
            prop_assert_eq!(Book::new_ranges(&bounds).unwrap().owners(&ids).unwrap(), expected);
        }
    }
}
