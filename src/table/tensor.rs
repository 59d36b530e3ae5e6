//! The unified tensor: a table whose ids are its row numbers.
//!
//! Tensors are made from arrays, extents and other tensors, mostly without a copy. What they share
//! with stores, such as `gather` and `export`, is on the [`Table`] that they dereference to.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::Table;
use super::codec::Codec;
use super::extent::Extent;
use super::kind::HandleKind;
use super::selection::{Selection, selected_rows};
use super::shard::{Lender, Place, Shard};
use super::shards::{Shards, ensure_extent_count, row_bytes};
use crate::array::Array;
use crate::cuda::array::Input;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};
use crate::host::log::fallback;
use crate::host::shared::SharedMemory;

/// A table whose rows are looked up by their numbers. The rows may lie in any number of shards, in
/// memory, in files or on GPUs. A clone shares them.
///
/// ```
/// use rowfeed::{Array, Tensor};
///
/// let first = Tensor::new(Array::from(&[0u8, 1, 2, 3]).reshape(&[2, 2])?)?;
/// let second = Tensor::from_owner(vec![4u8, 5], &[1, 2])?;
/// let all = Tensor::concat(&[&first, &second])?;
/// let mut out = [0u8; 4];
/// all.gather(&[2, 0], &mut out)?;
/// assert_eq!(out, [4, 5, 0, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor(pub(super) Arc<Table>);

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
        Self::selecting(shards, codec, None)
    }

    pub(super) fn selecting(
        shards: Arc<Shards>,
        codec: Option<Codec>,
        selection: Option<Selection>,
    ) -> Self {
        Self(Arc::new(Table::new(HandleKind::Tensor, shards, codec, selection)))
    }

    /// A copy of `rows`, from the host or a GPU, in shared memory.
    pub fn new<'a>(rows: impl Into<Input<'a>>) -> Result<Self> {
        Self::copy(rows.into().named("rows").settled_on_host()?.array())
    }

    /// A table over the row-major values that `owner` holds, without a copy. It keeps the owner,
    /// such as a `Vec` or an `Arc<[T]>`, for as long as anything reads the rows.
    pub fn from_owner<T: Element>(
        owner: impl AsRef<[T]> + Send + Sync + 'static,
        shape: &[usize],
    ) -> Result<Self> {
        let shard = Shard::owning(owner, shape, row_bytes(T::DTYPE, shape)?)?;
        Shards::new(T::DTYPE, &shape[1..], vec![shard]).map(Self::from)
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
        let rows = values.len() / dim;
        Self::from_owner(values, &[rows, dim])
    }

    /// The rows of extents of a file or of shared memory, in place. There is at least one, and all
    /// have the dtype and the shape of row of the first. Fails unless they fit the place.
    pub(crate) fn from_extents(place: &Place, extents: &[Extent]) -> Result<Self> {
        let Extent { dtype, shape, .. } = &extents[0];
        let shard = |extent: &Extent| {
            Shard::of_extent(place.clone(), extent, row_bytes(*dtype, &extent.shape)?)
        };
        let list = extents.iter().map(shard).collect::<Result<_>>()?;
        Shards::new(*dtype, &shape[1..], list).map(Self::from)
    }

    /// The rows of `parts`, one after another. Only compressed ones are copied, and only if the
    /// parts differ in their storage.
    pub fn concat(parts: &[&Self]) -> Result<Self> {
        Self::concat_named(parts, |i| format!("shards[{i}]"))
    }

    /// [`Self::concat`], whose errors call part `i` by `name(i)`.
    pub(crate) fn concat_named(parts: &[&Self], name: impl Fn(usize) -> String) -> Result<Self> {
        let model = parts[ensure_alike(parts, &name)?];
        let filled = || parts.iter().filter(|part| !part.is_empty());
        ensure_extent_count(filled().map(|part| part.shards.list().len()).sum())?;
        let stays_compressed = !model.is_empty() && filled().all(|part| part.codec == model.codec);
        let codec = model.codec.clone().filter(|_| stays_compressed);
        let stored =
            |&part: &&Self| if codec.is_some() { Ok(part.clone()) } else { part.decoded() };
        let parts = filled().map(stored).collect::<Result<Vec<_>>>()?;
        let list = parts.iter().flat_map(|part| part.shards.current().list()).cloned().collect();
        let shards = match codec {
            Some(_) => model.shards.with_list(list)?,
            None => Shards::new(model.dtype(), model.row_shape(), list)?,
        };
        Ok(Self::selecting(Arc::new(shards), codec, joined_selection(&parts)?))
    }

    /// Consecutive rows, without a copy.
    pub fn slice(&self, Range { start, end }: Range<i64>) -> Result<Self> {
        let len = self.len();
        ensure!(
            0 <= start && start <= end && end as usize <= len,
            BadId,
            "start is {start} and stop is {end}, but they must be in order, from 0 to {len}"
        );
        let rows = start as usize..end as usize;
        let codec = self.codec.clone();
        Ok(match &self.selection {
            None => Self::over(Arc::new(self.shards.slice(rows)?), codec),
            Some(all) => Self::selecting(self.shards.clone(), codec, Some(all.slice(rows)?)),
        })
    }

    /// Some of the rows, without a copy. `rows` has their numbers, or a bool for each row.
    pub fn select<'a>(&self, rows: impl Into<Array<'a>>) -> Result<Self> {
        self.select_existing(&selected_rows(&rows.into().named("rows"), self.len())?)
    }

    pub(super) fn select_existing(&self, rows: &[i64]) -> Result<Self> {
        let mut shard_rows = rows.iter().map(|&row| self.shard_row(row as usize) as i64);
        let selection = Selection::new(rows.len(), &mut shard_rows)?;
        Ok(Self::selecting(self.shards.clone(), self.codec.clone(), Some(selection)))
    }

    /// A decoded copy on the GPU with that ordinal.
    pub fn to_device(&self, ordinal: i32) -> Result<Self> {
        let shard_row = |row| self.shard_row(row);
        self.shards.select_on_gpu(self.codec(), ordinal, self.len(), &shard_row).map(Self::from)
    }

    /// The address of row 0 and the bytes from one row to the next, if the rows are one plain run in
    /// host memory. They stay there for as long as the table lives.
    pub(crate) fn lend(&self) -> Result<Option<(*const u8, isize)>> {
        self.ensure_unchanged()?;
        Ok(match self.shards.current().list() {
            [only] if self.codec.is_none() && self.selection.is_none() => only.lend(),
            _ => None,
        })
    }
}

/// The selection of a table whose shards are those of all the parts, if any part has one.
fn joined_selection(parts: &[Tensor]) -> Result<Option<Selection>> {
    if let [only] = parts {
        return Ok(only.selection.clone());
    }
    if parts.iter().all(|part| part.selection.is_none()) {
        return Ok(None);
    }
    let mut next_first = 0;
    let mut shard_rows = parts.iter().flat_map(|part| {
        let first = next_first;
        next_first += part.shards.len();
        (0..part.len()).map(move |row| (first + part.shard_row(row)) as i64)
    });
    Selection::new(parts.iter().map(|part| part.len()).sum(), &mut shard_rows).map(Some)
}

/// Fails unless the parts that have rows agree in dtype and shape. Returns the first of them.
fn ensure_alike(parts: &[&Tensor], name: &dyn Fn(usize) -> String) -> Result<usize> {
    // An empty shard has whatever dtype and shape its writer had to hand, as in `np.array([])`.
    let model = (parts.iter().position(|part| !part.is_empty()))
        .or_else(|| parts.iter().position(|part| !matches!(part.shape(), [0] | [0, 0])))
        .unwrap_or(0);
    let first = parts.get(model).ok_or_else(|| {
        error!(InvalidArgument, "there are no shards; an empty table needs one with no rows")
    })?;
    for (i, part) in parts.iter().enumerate().filter(|(_, part)| !part.is_empty()) {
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
