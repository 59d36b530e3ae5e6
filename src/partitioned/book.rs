//! Partition books, which say which partition owns each id.
//!
//! A book is either a vector with the owner of each id, in shared memory so that workers can map
//! it, or the bounds of one range of ids for each partition.

use std::sync::Arc;

use crate::array::Array;
use crate::cuda::array::Input;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};
use crate::host::shared::SharedMemory;
use crate::host::{arrays, interrupt, memory};
use crate::table::Tensor;
use crate::table::look_ahead::{look_up, look_up_dense};

/// Partitions are numbered below this.
pub(super) const MAX_PARTITIONS: usize = 1 << 20;

#[derive(Clone)]
pub(crate) enum Book {
    /// The owner of each id from 0, or -1. Contiguous, in the narrowest type that fits.
    Owners(Tensor),
    /// Partition `p` owns the ids from entry `p` up to entry `p + 1`. At least two, ascending.
    Ranges(Arc<[i64]>),
}

impl Book {
    /// Copies `owners`: the partition of each id from 0, or a negative number for none.
    pub(crate) fn new(owners: &Input) -> Result<Self> {
        let owners = owners.settled_on_host()?;
        let owners = owners.array();
        owners.vector_len()?;
        let table = match owners.dtype() {
            DType::I8 => narrowest::<i8>(owners),
            DType::I16 => narrowest::<i16>(owners),
            DType::I32 => narrowest::<i32>(owners),
            DType::I64 => narrowest::<i64>(owners),
            DType::U8 => narrowest::<u8>(owners),
            DType::U16 => narrowest::<u16>(owners),
            DType::U32 => narrowest::<u32>(owners),
            DType::U64 => narrowest::<u64>(owners),
            other => Err(error!(BadDtype, "the book has dtype {other}, but must hold integers")),
        };
        Self::from_tensor(table?)
    }

    /// A book over what [`Self::new`] made, once saved or exported.
    pub(super) fn from_tensor(table: Tensor) -> Result<Self> {
        let integers = matches!(table.dtype(), DType::I8 | DType::I16 | DType::I32);
        let vector = table.shape().len() == 1 && table.in_place(0..table.len()).is_some();
        ensure!(integers && vector, BadFormat, "the book is not a vector of small integers");
        Ok(Self::Owners(table))
    }

    pub(crate) fn new_ranges(bounds: &[i64]) -> Result<Self> {
        let count = bounds.len();
        ensure!(
            (2..=MAX_PARTITIONS + 1).contains(&count),
            InvalidArgument,
            "bounds has {count} entries, but needs one more than there are partitions, of which \
             there may be 1 to {MAX_PARTITIONS}"
        );
        ensure!(bounds[0] >= 0, InvalidArgument, "bounds[0] is {}, but ids start at 0", bounds[0]);
        match bounds.windows(2).position(|pair| pair[0] > pair[1]) {
            None => Ok(Self::Ranges(bounds.into())),
            Some(i) => Err(error!(
                InvalidArgument,
                "bounds[{}] is {}, after {}; bounds must not decrease",
                i + 1,
                bounds[i + 1],
                bounds[i]
            )),
        }
    }

    /// The book in which the partitions from `firsts[i]` up to `firsts[i + 1]` are one, numbered `i`.
    pub(super) fn grouped(&self, firsts: &[usize]) -> Result<Self> {
        if let Some(bounds) = self.bounds() {
            let bound = |&first: &usize| bounds[first.min(bounds.len() - 1)];
            return Self::new_ranges(&Vec::from_iter(firsts.iter().map(bound)));
        }
        let mut owners = memory::filled(-1, self.len(), "a book")?;
        self.scan(0, |id, owner| {
            owners[id] = firsts.partition_point(|&first| first <= owner) as i32 - 1
        })?;
        Self::new(&Input::Host(Array::from_slice("book", &owners, &[owners.len()])))
    }

    /// The book covers the ids below this.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Owners(table) => table.len(),
            Self::Ranges(bounds) => bounds[bounds.len() - 1] as usize,
        }
    }

    /// `None` unless the book is of ranges.
    pub(super) fn bounds(&self) -> Option<&[i64]> {
        match self {
            Self::Owners(_) => None,
            Self::Ranges(bounds) => Some(bounds),
        }
    }

    /// The number of partitions that the book names.
    pub(super) fn partitions(&self) -> Result<usize> {
        if let Some(bounds) = self.bounds() {
            return Ok(bounds.len() - 1);
        }
        let mut partitions = 0;
        self.scan(0, |_, owner| partitions = partitions.max(owner + 1))?;
        Ok(partitions)
    }

    /// What it says, as it is stored.
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Owners(table) => {
                table.in_place(0..table.len()).expect("checked when the book was made")
            }
            Self::Ranges(bounds) => bytemuck::cast_slice(bounds),
        }
    }

    /// The partition of each id, or a negative number for an id that has none.
    pub(super) fn owners(&self, ids: &[i64]) -> Result<Vec<i64>> {
        fn read<T: Element + Into<i64>>(entry: &[u8]) -> i64 {
            bytemuck::pod_read_unaligned::<T>(entry).into()
        }
        match self {
            Self::Owners(table) => {
                table.ensure_unchanged()?;
                let entries = self.bytes();
                match table.row_bytes() {
                    1 => look_up_dense::<1>(entries, ids, read::<i8>),
                    2 => look_up_dense::<2>(entries, ids, read::<i16>),
                    _ => look_up_dense::<4>(entries, ids, read::<i32>),
                }
            }
            Self::Ranges(bounds) => look_up(ids, drop, |id| {
                let passed = bounds.partition_point(|&bound| bound <= id);
                if passed < bounds.len() { passed as i64 - 1 } else { -1 }
            }),
        }
    }

    /// Calls `visit` with each id from `first` on that has an owner, and that owner.
    fn scan(&self, first: usize, mut visit: impl FnMut(usize, usize)) -> Result<()> {
        const BLOCK: usize = 1 << 16;
        for start in (first..self.len()).step_by(BLOCK) {
            interrupt::check()?;
            let ids = Vec::from_iter(start as i64..self.len().min(start + BLOCK) as i64);
            for (id, owner) in (start..).zip(self.owners(&ids)?) {
                if owner >= 0 {
                    visit(id, owner as usize);
                }
            }
        }
        Ok(())
    }

    /// The lowest id of `partition` from `first` on.
    pub(super) fn next_id_of(&self, partition: usize, first: usize) -> Result<Option<usize>> {
        if let Self::Ranges(bounds) = self {
            let Some(&[start, end]) = bounds.get(partition..partition + 2) else { return Ok(None) };
            return Ok((first.max(start as usize)..end as usize).next());
        }
        let mut found = None;
        self.scan(first, |id, owner| {
            if owner == partition && found.is_none() {
                found = Some(id);
            }
        })?;
        Ok(found)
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
        Book::new(&Input::Host(Array::from_slice("book", owners, &[owners.len()])))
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
