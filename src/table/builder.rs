//! Fills a table in shared memory block by block, so that a huge one is never held twice.
//!
//! The builder notes which rows each block covers, and refuses to finish while any is missing. Any
//! number of threads may write at once: each first claims its rows. A caller may also be lent rows
//! to fill in place. The finished table then gets a mapping of its own, which those pointers cannot
//! reach.

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::extent::Extent;
use super::row_loop::copy_array;
use super::shard::Place;
use super::shards::row_bytes;
use super::tensor::Tensor;
use crate::cuda::array::Input;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::fork::Process;
use crate::host::shared::SharedMemory;
use crate::host::waitable::Waitable;

/// Fills a table in shared memory block by block, so that a huge one is never held twice. Any
/// number of threads may write at once.
///
/// ```
/// use rowfeed::{Array, DType, TensorBuilder};
///
/// let builder = TensorBuilder::new(DType::F32, &[4, 2])?;
/// for first_row in [0, 2] {
///     let block = [first_row as f32; 4];
///     builder.write(first_row, Array::from(&block).reshape(&[2, 2])?)?;
/// }
/// assert_eq!(builder.finish()?.shape(), [4, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TensorBuilder {
    dtype: DType,
    shape: Vec<usize>,
    row_bytes: usize,
    filling: Waitable<Filling>,
    owner: Process,
}

#[derive(Default)]
struct Filling {
    /// `None` once finished.
    memory: Option<Arc<SharedMemory>>,
    /// Keeps the pointers that were lent valid, also after the finish.
    lent: Option<Arc<SharedMemory>>,
    /// The rows that threads are writing now.
    claimed: Vec<Range<usize>>,
    /// The end of the longest block written at each first row.
    written: BTreeMap<usize, usize>,
}

impl Filling {
    fn memory(&self) -> Result<Arc<SharedMemory>> {
        self.memory
            .clone()
            .ok_or_else(|| error!(InvalidArgument, "the builder is already finished"))
    }

    fn note_written(&mut self, rows: Range<usize>) {
        let end = self.written.entry(rows.start).or_default();
        *end = rows.end.max(*end);
    }
}

/// One thread's right to write some rows.
struct Claim<'a> {
    filling: &'a Waitable<Filling>,
    rows: Range<usize>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut filling = self.filling.lock();
        if let Some(position) = filling.claimed.iter().position(|rows| *rows == self.rows) {
            filling.claimed.swap_remove(position);
        }
        drop(filling);
        self.filling.notify_all();
    }
}

impl TensorBuilder {
    /// A builder of a table with that shape: the number of rows, then the shape of a row.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let row_bytes = row_bytes(dtype, shape)?;
        let memory = Arc::new(SharedMemory::new(shape[0] * row_bytes)?);
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            row_bytes,
            filling: Waitable::new(Filling { memory: Some(memory), ..Filling::default() }),
            owner: Process::current(),
        })
    }

    /// The state, once no thread is writing any of `rows`.
    fn wait_for(&self, rows: &Range<usize>) -> Result<MutexGuard<'_, Filling>> {
        // A child's writes would land in the parent's table, even after it is finished.
        ensure!(
            self.owner == Process::current(),
            InvalidArgument,
            "a builder works only in the process that made it, not in a forked child"
        );
        let is_apart = |other: &Range<usize>| other.end <= rows.start || rows.end <= other.start;
        self.filling.wait(Duration::MAX, |filling| filling.claimed.iter().all(is_apart), || Ok(()))
    }

    /// `count` rows from `first_row` on, after a check that the table has them.
    fn block(&self, first_row: i64, count: i64) -> Result<Range<usize>> {
        let total = self.shape[0];
        let fits = first_row >= 0 && count >= 0 && first_row as usize + count as usize <= total;
        ensure!(
            fits,
            BadId,
            "first_row is {first_row}, so {count} rows do not fit the table's {total}"
        );
        Ok(first_row as usize..first_row as usize + count as usize)
    }

    /// Copies `rows` into the table from `first_row` on.
    pub fn write<'a>(&self, first_row: i64, rows: impl Into<Input<'a>>) -> Result<()> {
        let rows = rows.into().named("rows");
        let on_host = rows.settled_on_host()?;
        let rows = on_host.array();
        ensure!(
            rows.dtype() == self.dtype,
            BadDtype,
            "rows has dtype {}, but the table has {}",
            rows.dtype(),
            self.dtype
        );
        ensure!(
            rows.shape().get(1..) == self.shape.get(1..),
            InvalidArgument,
            "rows has shape {:?}, which is no block of a table of shape {:?}",
            rows.shape(),
            self.shape
        );
        let block = self.block(first_row, rows.shape()[0] as i64)?;
        let mut filling = self.wait_for(&block)?;
        let memory = filling.memory()?;
        let start = memory.address().wrapping_add(block.start * self.row_bytes);
        let bytes = block.len() * self.row_bytes;
        let source = rows.span();
        let is_apart = source.end <= start.cast_const()
            || start.wrapping_add(bytes).cast_const() <= source.start;
        ensure!(is_apart, InvalidArgument, "rows lies in the block that it is written to");
        filling.claimed.push(block.clone());
        drop(filling);

        let _claim = Claim { filling: &self.filling, rows: block.clone() };
        // SAFETY: the block is inside the memory. Its claim keeps out other writes and the finish,
        // before which nothing of ours reads the memory.
        copy_array(rows, unsafe { slice::from_raw_parts_mut(start, bytes) })?;
        self.filling.lock().note_written(block);
        Ok(())
    }

    /// The address of those rows, for the caller to fill and then [`Self::commit`]. It is valid
    /// for as long as the builder lives.
    pub(crate) fn lend(&self, rows: Range<i64>) -> Result<*mut u8> {
        let block = self.block(rows.start, rows.end.saturating_sub(rows.start))?;
        let mut filling = self.wait_for(&block)?;
        let memory = filling.memory()?;
        Ok(filling.lent.insert(memory).address().wrapping_add(block.start * self.row_bytes))
    }

    /// Counts rows that were lent as written.
    pub(crate) fn commit(&self, rows: Range<i64>) -> Result<()> {
        let block = self.block(rows.start, rows.end.saturating_sub(rows.start))?;
        let mut filling = self.wait_for(&block)?;
        filling.memory()?;
        filling.note_written(block);
        Ok(())
    }

    /// The finished table. It fails, and changes nothing, while a row has not been written.
    pub fn finish(&self) -> Result<Tensor> {
        let total = self.shape[0];
        let mut filling = self.wait_for(&(0..total))?;
        let mut memory = filling.memory()?;
        let mut filled = 0;
        for (&first, &end) in filling.written.iter().chain([(&total, &total)]) {
            ensure!(
                first <= filled,
                InvalidArgument,
                "rows {filled} to {} have not been written; write them and finish again",
                first - 1
            );
            filled = filled.max(end);
        }
        if filling.lent.is_some() {
            memory = Arc::new(memory.hand_over()?);
        }
        filling.memory = None;
        let extent = Extent::row_major(self.dtype, self.shape.clone(), 0);
        Tensor::from_extents(&Place::Shared(memory), &[extent])
    }
}
