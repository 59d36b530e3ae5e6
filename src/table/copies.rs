//! The copies that shards sometimes need. Each is made once, and all later reads go to it.
//!
//! | Shards | Are copied for |
//! |---|---|
//! | In the caller's host memory | An export, or a GPU |
//! | In the caller's GPU memory | An export |
//! | Column-major or big-endian | An export, or the first lookup |
//!
//! A scan needs no copy. The copied list has the same shards in the same order, in other places.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::row_loop::{copy_array, fill_in_parallel};
use super::shard::{Place, Shard};
use super::shards::{Shards, row_bytes};
use crate::array::Array;
use crate::error::{ErrorKind, Result};
use crate::host::fork::Process;
use crate::host::log::fallback;
use crate::host::mapped_file::Access;
use crate::host::memory;
use crate::host::shared::SharedMemory;

impl Shards {
    /// A copy of `rows` in shared memory.
    pub(super) fn copy_of(rows: &Array) -> Result<Self> {
        let row_bytes = row_bytes(rows.dtype(), rows.shape())?;
        let mut memory = SharedMemory::new(rows.shape()[0] * row_bytes)?;
        copy_array(rows, memory.bytes_mut())?;
        Self::from_shared(memory, rows.dtype(), rows.shape())
    }

    /// These shards in a form that another process can map.
    pub(super) fn shareable(&self) -> Result<&Self> {
        self.converted()?;
        self.without_borrowed_host_rows()?;
        self.copy_if(|shards| shards.borrows_gpu_rows, Self::with_own_allocations)
    }

    /// These shards, but none in host memory that is the caller's.
    pub(super) fn without_borrowed_host_rows(&self) -> Result<&Self> {
        let copy = |shards: &Self| {
            let (copy, bytes) = shards.copy_to_shared_memory(Shard::is_borrowed)?;
            fallback!(
                "other processes and GPUs cannot read a borrowed array, so its {bytes} bytes are \
                 copied; to hold them once, use a file, a builder, or a copy and drop the array"
            );
            Ok(copy)
        };
        self.copy_if(|shards| shards.borrows_host_rows, copy)
    }

    /// These shards, but none that is column-major or big-endian.
    fn converted(&self) -> Result<&Self> {
        let copy = |shards: &Self| {
            let (copy, _) = shards.copy_to_shared_memory(Shard::needs_conversion)?;
            let unconverted = shards.list().iter().filter(|shard| shard.needs_conversion());
            if let Some(file) = unconverted.filter_map(Shard::file).next() {
                fallback!(
                    "{} is big-endian or in Fortran order, so it is copied to memory for lookups; \
                     save it as a plain .npy file to avoid that",
                    file.path.display()
                );
            }
            Ok(copy)
        };
        self.copy_if(|shards| shards.unconverted.is_some(), copy)
    }

    /// Makes the plain copy that lookups want: a column-major row costs a cache miss for each value.
    ///
    /// Reads are right without it. So only one thread tries, and only in the process that opened
    /// the file, since each forked worker would otherwise hold a copy of its own.
    #[inline]
    pub(super) fn prepare_lookups(&self) -> Result<()> {
        let Some(unconverted) = &self.current().unconverted else { return Ok(()) };
        if unconverted.opened_by != Process::current() {
            fallback!(
                "a forked process converts big-endian or Fortran-order rows at each lookup; make \
                 one lookup before the fork, so that all processes share a plain copy"
            );
            return Ok(());
        }
        if unconverted.copy_begun.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        match self.converted() {
            Ok(_) => Ok(()),
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                fallback!("big-endian or Fortran-order rows are converted at each lookup: {error}");
                Ok(())
            }
            Err(error) => {
                unconverted.copy_begun.store(false, Ordering::Relaxed);
                Err(error)
            }
        }
    }

    /// The current shards, after they have been replaced by their `copy` if they are in `need`.
    fn copy_if(
        &self,
        need: impl Fn(&Self) -> bool,
        copy: impl Fn(&Self) -> Result<Self>,
    ) -> Result<&Self> {
        // Another thread may get in first with a copy of another kind.
        loop {
            let current = self.current();
            if !need(current) {
                return Ok(current);
            }
            current.copy.get_or_try_init(|| copy(current).map(Box::new))?;
        }
    }

    /// This list with the `chosen` shards copied to shared memory, and the bytes of that copy.
    pub(super) fn copy_to_shared_memory(
        &self,
        chosen: fn(&Shard) -> bool,
    ) -> Result<(Self, usize)> {
        let row_bytes = self.row_bytes();
        let source = self.with_list(self.list().iter().filter(|s| chosen(s)).cloned().collect())?;
        // One piece of memory for all, since each piece costs a descriptor.
        let bytes = source.len() * row_bytes;
        let mut memory = SharedMemory::new(bytes)?;
        source.while_unchanged(|| {
            fill_in_parallel(memory.bytes_mut(), row_bytes, |rows, out| {
                if let Some(bytes) = source.in_place(rows.clone()) {
                    out.copy_from_slice(bytes);
                    return Ok(());
                }
                let numbers = memory::collect(rows.map(|row| row as i64), "a copy")?;
                source.copy_rows(Access::Sequential, &numbers, out)
            })
        })?;

        let place = Place::Shared(Arc::new(memory));
        let mut list = self.list().to_vec();
        let mut offset = 0;
        for shard in list.iter_mut().filter(|shard| chosen(shard)) {
            *shard = Shard::packed(place.clone(), offset, shard.rows(), row_bytes)?;
            offset += shard.rows() * row_bytes;
        }
        Ok((self.with_list(list)?, bytes))
    }
}
