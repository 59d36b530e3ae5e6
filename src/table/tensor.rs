//! The unified tensor: a table whose ids are its row numbers.
//!
//! Tensors are made from arrays, extents and other tensors, mostly without a copy. What they share
//! with stores, such as `gather` and `export`, is on the [`Table`] that they dereference to.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::Table;
use super::codec::{Codec, Form};
use super::extent::Extent;
use super::kind::HandleKind;
use super::shard::{Lender, Place, Shard};
use super::shards::{Shards, ensure_shard_count, row_bytes};
use crate::array::Array;
use crate::cuda::array::Input;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;

/// An ordered list of shards that reads as one immutable table. A clone shares the rows.
#[derive(Clone)]
pub(crate) struct Tensor(pub(super) Arc<Table>);

impl Deref for Tensor {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

impl From<Shards> for Tensor {
    fn from(shards: Shards) -> Self {
        Self::over(Arc::new(shards), None)
    }
}

impl Tensor {
    pub(super) fn over(shards: Arc<Shards>, codec: Option<Codec>) -> Self {
        Self(Arc::new(Table::new(HandleKind::Tensor, shards, codec)))
    }

    /// A copy of `rows`, from the host or a GPU, in shared memory.
    pub(crate) fn new(rows: &Input) -> Result<Self> {
        Self::copy(rows.settled_on_host()?.array())
    }

    /// [`Self::new`] for rows on the host.
    pub(crate) fn copy(rows: &Array) -> Result<Self> {
        Shards::copy_of(rows).map(Self::from)
    }

    /// Reads `rows` in place while `lender` lives, or copies them if a row is not contiguous.
    pub(crate) fn borrow(rows: &Input<'static>, lender: Lender) -> Result<Self> {
        let rows = match rows {
            Input::Host(rows) => rows,
            Input::Device(rows) => return Shards::borrow_on_gpu(rows, lender).map(Self::from),
        };
        let row_bytes = row_bytes(rows.dtype(), rows.shape())?;
        match Shard::borrowed(rows, row_bytes, lender) {
            Ok(shard) => Shards::new(rows.dtype(), &rows.shape()[1..], vec![shard]).map(Self::from),
            Err(_lent_until_copied) => {
                fallback!(
                    "an array whose rows are not each contiguous cannot be borrowed, so it is \
                     copied; make it row-major to hold it once"
                );
                Self::copy(rows)
            }
        }
    }

    /// A row-major table that fills `memory`.
    pub(crate) fn from_shared(memory: SharedMemory, dtype: DType, shape: &[usize]) -> Result<Self> {
        Shards::from_shared(memory, dtype, shape).map(Self::from)
    }

    /// A table of `dim` columns over `values`.
    pub(crate) fn from_vec(values: Vec<f32>, dim: usize) -> Result<Self> {
        Shards::new(DType::F32, &[dim], vec![Shard::owning(values, dim)]).map(Self::from)
    }

    /// The rows of an extent of a file or of shared memory, in place. Fails unless they fit it.
    pub(crate) fn from_extent(place: Place, extent: &Extent) -> Result<Self> {
        let row_bytes = row_bytes(extent.dtype, &extent.shape)?;
        let shard = Shard::of_extent(place, extent, row_bytes)?;
        Shards::new(extent.dtype, &extent.shape[1..], vec![shard]).map(Self::from)
    }

    /// The rows of `parts`, one after another. Only compressed ones are copied, and only if the
    /// parts differ in their storage.
    pub(crate) fn concat(parts: &[&Self]) -> Result<Self> {
        Self::concat_named(parts, |i| format!("shards[{i}]"))
    }

    /// [`Self::concat`], whose errors call part `i` by `name(i)`.
    pub(crate) fn concat_named(parts: &[&Self], name: impl Fn(usize) -> String) -> Result<Self> {
        let model = parts[ensure_alike(parts, &name)?];
        let filled = || parts.iter().filter(|part| part.len() > 0);
        ensure_shard_count(filled().map(|part| part.shards.list().len()).sum())?;
        let stays_compressed = model.len() > 0 && filled().all(|part| part.codec == model.codec);
        let codec = model.codec.clone().filter(|_| stays_compressed);
        let mut list = Vec::new();
        for &part in filled() {
            let part = if codec.is_some() { part.clone() } else { part.decoded()? };
            list.extend_from_slice(part.shards.current().list());
        }
        let shards = match codec {
            Some(_) => model.shards.with_list(list)?,
            None => Shards::new(model.dtype(), model.row_shape(), list)?,
        };
        Ok(Self::over(Arc::new(shards), codec))
    }

    /// Consecutive rows, without a copy.
    pub(crate) fn slice(&self, Range { start, end }: Range<i64>) -> Result<Self> {
        let len = self.len();
        ensure!(
            0 <= start && start <= end && end as usize <= len,
            BadId,
            "start is {start} and stop is {end}, but they must be in order, from 0 to {len}"
        );
        let shards = self.shards.slice(start as usize..end as usize)?;
        Ok(Self::over(Arc::new(shards), self.codec.clone()))
    }

    /// A copy of the numbered rows in shared memory, stored as ours are.
    pub(crate) fn select(&self, rows: &[i64]) -> Result<Self> {
        let mut memory = SharedMemory::new(rows.len().saturating_mul(self.shards.row_bytes()))?;
        self.read(rows, Form::Stored, memory.bytes_mut())?;
        let shape = [&[rows.len()], self.shards.row_shape()].concat();
        let shards = Shards::from_shared(memory, self.shards.dtype(), &shape)?;
        Ok(Self::over(Arc::new(shards), self.codec.clone()))
    }

    /// A decoded copy on a GPU.
    pub(crate) fn to_device(&self, ordinal: i32) -> Result<Self> {
        self.shards.select_on_gpu(self.codec(), ordinal, self.len(), &|row| row).map(Self::from)
    }
}

/// Fails unless the parts that have rows agree in dtype and shape. Returns the first of them.
fn ensure_alike(parts: &[&Tensor], name: &dyn Fn(usize) -> String) -> Result<usize> {
    // An empty shard has whatever dtype and shape its writer had to hand, as in `np.array([])`.
    let model = (parts.iter().position(|part| part.len() > 0))
        .or_else(|| parts.iter().position(|part| !matches!(part.shape(), [0] | [0, 0])))
        .unwrap_or(0);
    let first = parts.get(model).ok_or_else(|| {
        error!(InvalidArgument, "there are no shards; an empty table needs one with no rows")
    })?;
    for (i, part) in parts.iter().enumerate().filter(|(_, part)| part.len() > 0) {
        ensure!(
            part.dtype() == first.dtype(),
            BadDtype,
            "{} has dtype {}, but {} has {}",
            name(i),
            part.dtype(),
            name(model),
            first.dtype()
        );
        ensure!(
            part.row_shape() == first.row_shape(),
            InvalidArgument,
            "{} has rows of shape {:?}, but {} has {:?}",
            name(i),
            part.row_shape(),
            name(model),
            first.row_shape()
        );
    }
    Ok(model)
}
