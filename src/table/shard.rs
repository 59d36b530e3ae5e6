//! A shard: a run of rows in one place. Every read of a table's host memory goes through here.
//!
//! A shard is *plain* if its rows are on the host, each in one piece, as a gather gives them. Only
//! such a shard lends its rows. The others are on a GPU, or need a [`Conversion`].

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use super::extent::{Conversion, Extent};
use crate::array::Array;
use crate::cuda::ipc::IpcAllocation;
use crate::dtype::Element;
use crate::error::{Result, ensure};
use crate::host::mapped_file::{Access, MappedFile};
use crate::host::paging::FilePiece;
use crate::host::shared::SharedMemory;

/// Keeps a caller's memory alive, and gives it back when dropped.
pub(super) type Lender = Arc<dyn Send + Sync>;

/// Where a shard's rows live.
#[derive(Clone)]
pub(crate) enum Place {
    Shared(Arc<SharedMemory>),
    File(Arc<MappedFile>),
    Borrowed(Lender),
    Gpu(Arc<IpcAllocation>),
}

impl Place {
    /// All of the place's memory, if it is ours and on the host.
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Shared(memory) => memory.bytes(),
            Self::File(file) => file.bytes(),
            Self::Borrowed(_) | Self::Gpu(_) => &[],
        }
    }
}

/// Invariant: for each `i < readable`, `place` keeps `row_bytes` readable at `first + i * stride`,
/// for both of `first`.
#[derive(Clone)]
pub(super) struct Shard {
    place: Place,
    /// Row 0, for each kind of [`Access`]. The two differ only in a file.
    first: [*const u8; 2],
    /// Of row 0 within `place`.
    offset: usize,
    stride: isize,
    rows: usize,
    /// `rows` if the shard is plain, and otherwise 0.
    readable: usize,
    row_bytes: usize,
    conversion: Option<Arc<Conversion>>,
}

// SAFETY: the rows are never written, and `place`, which owns them, is `Send` and `Sync`.
unsafe impl Send for Shard {}
// SAFETY: as above.
unsafe impl Sync for Shard {}

impl Shard {
    /// Rows that start `offset` bytes into shared memory, a file or an allocation. Fails unless they fit.
    pub(super) fn within(
        place: Place,
        offset: usize,
        rows: usize,
        row_bytes: usize,
        stride: isize,
    ) -> Result<Self> {
        let (len, readable) = match &place {
            Place::Gpu(allocation) => (allocation.len, 0),
            host => (host.bytes().len(), rows),
        };
        let mappings = match &place {
            Place::File(file) => [file.bytes(), file.scattered_bytes()],
            other => [other.bytes(); 2],
        };
        let first = mappings.map(|bytes| bytes.as_ptr().wrapping_add(offset));
        let last = offset as i128 + rows.saturating_sub(1) as i128 * stride as i128;
        let end = last.max(offset as i128) + (rows.min(1) * row_bytes) as i128;
        ensure!(
            last >= 0 && end <= len as i128,
            BadFormat,
            "it is truncated: {rows} rows of {row_bytes} bytes need {end} bytes, but there are {len}"
        );
        Ok(Self { place, first, offset, stride, rows, readable, row_bytes, conversion: None })
    }

    /// [`Self::within`] for rows that lie end to end.
    pub(super) fn packed(
        place: Place,
        offset: usize,
        rows: usize,
        row_bytes: usize,
    ) -> Result<Self> {
        Self::within(place, offset, rows, row_bytes, row_bytes as isize)
    }

    /// The rows of an extent of `place`. Fails unless they fit.
    pub(super) fn of_extent(place: Place, extent: &Extent, row_bytes: usize) -> Result<Self> {
        let stride = (row_bytes + extent.gap) as isize;
        let plain = Self::within(place, extent.offset, extent.shape[0], row_bytes, stride)?;
        let Some(conversion) = extent.conversion() else { return Ok(plain) };
        Ok(Self {
            stride: conversion.stride() as isize,
            readable: 0,
            conversion: Some(Arc::new(conversion)),
            ..plain
        })
    }

    /// The array's rows in place, or the lender back if a row is not contiguous.
    pub(super) fn borrowed(
        array: &Array<'static>,
        row_bytes: usize,
        lender: Lender,
    ) -> std::result::Result<Self, Lender> {
        let Some((first, stride)) = array.contiguous_rows() else { return Err(lender) };
        let rows = array.shape()[0];
        Ok(Self {
            place: Place::Borrowed(lender),
            first: [first; 2],
            offset: 0,
            stride,
            rows,
            readable: rows,
            row_bytes,
            conversion: None,
        })
    }

    /// The row-major values of `owner`, which it keeps. Fails unless they fill `shape`.
    pub(super) fn owning<T: Element>(
        owner: impl AsRef<[T]> + Send + Sync + 'static,
        shape: &[usize],
        row_bytes: usize,
    ) -> Result<Self> {
        // The values stay where they are, since the owner is never moved or lent mutably again.
        let owner = Arc::new(owner);
        let first = Array::from((*owner).as_ref()).named("rows").reshape(shape)?.address();
        let rows = shape[0];
        Ok(Self {
            first: [first; 2],
            place: Place::Borrowed(owner),
            offset: 0,
            stride: row_bytes as isize,
            rows,
            readable: rows,
            row_bytes,
            conversion: None,
        })
    }

    /// Panics unless `rows` are among ours.
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let skipped = (rows.start as isize).wrapping_mul(self.stride);
        Self {
            first: self.first.map(|first| first.wrapping_offset(skipped)),
            offset: self.offset.wrapping_add_signed(skipped),
            rows: rows.len(),
            readable: self.readable.min(rows.len()),
            ..self.clone()
        }
    }

    pub(super) fn place(&self) -> &Place {
        &self.place
    }

    pub(super) fn file(&self) -> Option<&Arc<MappedFile>> {
        let Place::File(file) = &self.place else { return None };
        Some(file)
    }

    pub(super) fn gpu_allocation(&self) -> Option<&Arc<IpcAllocation>> {
        let Place::Gpu(allocation) = &self.place else { return None };
        Some(allocation)
    }

    /// Whether the rows are in the caller's host memory.
    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self.place, Place::Borrowed(_))
    }

    /// Whether the rows are column-major or big-endian.
    pub(super) fn needs_conversion(&self) -> bool {
        self.conversion.is_some()
    }

    /// The addresses of the caller's GPU array, if the rows are in one.
    pub(super) fn lent_gpu_span(&self) -> Option<Range<u64>> {
        self.gpu_allocation()?.lent_span()
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    /// The offset of row 0 in its place, and the bytes from one row to the next.
    pub(super) fn position(&self) -> (usize, isize) {
        (self.offset, self.stride)
    }

    /// Where those rows are in their file, if they are plain and in one. Panics past the end.
    pub(super) fn file_piece(&self, rows: Range<usize>) -> Option<FilePiece<'_>> {
        let file = self.file().filter(|_| !self.needs_conversion() && !rows.is_empty())?;
        assert!(rows.end <= self.rows);
        let offset_of = |row: usize| self.offset.wrapping_add_signed(row as isize * self.stride);
        let [first, last] = [rows.start, rows.end - 1].map(offset_of);
        Some(FilePiece { file, bytes: first.min(last)..first.max(last) + self.row_bytes })
    }

    /// [`Self::row_for`] sequential access.
    pub(super) fn row(&self, row: usize) -> &[u8] {
        self.row_for(Access::Sequential, row)
    }

    /// Panics for a row past the end, or if the shard is not plain.
    #[inline(always)]
    pub(super) fn row_for(&self, access: Access, row: usize) -> &[u8] {
        assert!(row < self.readable);
        let first = self.first[access as usize];
        // SAFETY: the invariant.
        unsafe { slice::from_raw_parts(first.offset(row as isize * self.stride), self.row_bytes) }
    }

    /// Fills `out` with the numbered rows of a shard on the host, whose row 0 has number `first`.
    pub(super) fn read_on_host(&self, first: usize, rows: &[i64], out: &mut [u8]) {
        if let Some(conversion) = &self.conversion {
            return conversion.read(&self.place.bytes()[self.offset..], first, rows, out);
        }
        for (&row, out) in rows.iter().zip(out.chunks_exact_mut(self.row_bytes.max(1))) {
            out.copy_from_slice(self.row(row as usize - first));
        }
    }

    /// All the rows, if the shard is plain and has no gap between them.
    pub(super) fn bytes(&self, access: Access) -> Option<&[u8]> {
        let first = self.first[access as usize];
        // SAFETY: the invariant, with each row ending where the next starts.
        (self.readable > 0 && self.stride == self.row_bytes as isize)
            .then(|| unsafe { slice::from_raw_parts(first, self.rows * self.row_bytes) })
    }

    /// For a caller to read a plain shard in place: the address of row 0, and the bytes from one row
    /// to the next. Memory of ours is lent through a mapping that cannot be written.
    pub(super) fn lend(&self) -> Option<(*const u8, isize)> {
        let first = match &self.place {
            _ if self.readable == 0 => return None,
            Place::Shared(memory) => memory.read_only_bytes().ok()?[self.offset..].as_ptr(),
            _ => self.row(0).as_ptr(),
        };
        Some((first, self.stride))
    }

    /// The addresses from the start of the lowest row to the end of the highest, if it is plain.
    pub(super) fn span(&self) -> Range<*const u8> {
        let Some(last) = self.readable.checked_sub(1) else { return ptr::null()..ptr::null() };
        let [first, last] = [self.row(0), self.row(last)].map(<[u8]>::as_ptr_range);
        first.start.min(last.start)..first.end.max(last.end)
    }
}
