//! Partition books, which say which partition owns each id.

use std::sync::Arc;

use super::plan::check_now_and_then;
use crate::array::Array;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};
use crate::host::shared::SharedMemory;
use crate::host::{interrupt, memory};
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
    pub(crate) fn from_owners(owners: &Array) -> Result<Self> {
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
        Self::from_table(table?)
    }

    /// A book over what [`Self::from_owners`] made, once saved or exported.
    pub(super) fn from_table(table: Tensor) -> Result<Self> {
        let integers = matches!(table.dtype(), DType::I8 | DType::I16 | DType::I32);
        let vector = table.shape().len() == 1 && table.in_place(0..table.len()).is_some();
        ensure!(integers && vector, BadFormat, "the book is not a vector of small integers");
        Ok(Self::Owners(table))
    }

    pub(crate) fn from_bounds(bounds: &[i64]) -> Result<Self> {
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

    /// The book covers the ids below this.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Owners(table) => table.len(),
            Self::Ranges(bounds) => bounds[bounds.len() - 1] as usize,
        }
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
    pub(super) fn scan(&self, first: usize, mut visit: impl FnMut(usize, usize)) -> Result<()> {
        const BLOCK: usize = 1 << 16;
        for start in (first..self.len()).step_by(BLOCK) {
            interrupt::check()?;
            let ids = Vec::from_iter(start as i64..self.len().min(start + BLOCK) as i64);
            let owners = (start..).zip(self.owners(&ids)?);
            owners.filter(|pair| pair.1 >= 0).for_each(|(id, owner)| visit(id, owner as usize));
        }
        Ok(())
    }

    /// The lowest id of `partition` from `first` on.
    pub(super) fn next_id_of(&self, partition: usize, first: usize) -> Result<Option<usize>> {
        if let Self::Ranges(bounds) = self {
            let owned = bounds.get(partition..partition + 2);
            return Ok(
                owned.and_then(|ends| (first.max(ends[0] as usize)..ends[1] as usize).next())
            );
        }
        let mut found = None;
        self.scan(first, |id, owner| found = found.or((owner == partition).then_some(id)))?;
        Ok(found)
    }
}

/// Every lookup reads the book at random, so the smaller it is, the more of it is in cache.
fn narrowest<T: Element + Into<i128>>(owners: &Array) -> Result<Tensor> {
    fn copy<T: Copy + Into<i128>, U: Element>(owners: &[T], cast: fn(i32) -> U) -> Result<Tensor> {
        let mut memory = SharedMemory::new(owners.len() * size_of::<U>())?;
        let entries = bytemuck::cast_slice_mut(memory.bytes_mut());
        for (id, (out, &owner)) in entries.iter_mut().zip(owners).enumerate() {
            check_now_and_then(id)?;
            *out = cast(owner.into().max(-1) as i32);
        }
        Tensor::from_shared(memory, U::DTYPE, &[owners.len()])
    }
    let owners = memory::elements::<T>(owners)?;
    let mut last = 0;
    for (id, &owner) in owners.iter().enumerate() {
        check_now_and_then(id)?;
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
