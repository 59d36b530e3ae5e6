//! A run of rows in one place. Every read of a table's host memory goes through here.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use crate::array::Array;
use crate::cuda::block::Block;
use crate::error::{Result, ensure};
use crate::host::mapped_file::MappedFile;
use crate::host::shared::SharedMemory;

/// Keeps a caller's memory alive, and gives it back when dropped.
pub(crate) type Lender = Arc<dyn Send + Sync>;

/// Where a shard's rows live.
#[derive(Clone)]
pub(crate) enum Place {
    Shared(Arc<SharedMemory>),
    File(Arc<MappedFile>),
    Borrowed(#[expect(dead_code, reason = "held to be dropped")] Lender),
    Gpu(Arc<Block>),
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

/// Invariant: for each `i < readable`, `place` keeps `row_bytes` readable at `first + i * stride`.
#[derive(Clone)]
pub(super) struct Shard {
    place: Place,
    first: *const u8,
    /// Of row 0 within `place`.
    offset: usize,
    stride: isize,
    rows: usize,
    /// `rows`, or 0 on a GPU.
    readable: usize,
    row_bytes: usize,
}

// SAFETY: the rows are never written, and `place`, which owns them, is `Send` and `Sync`.
unsafe impl Send for Shard {}
// SAFETY: as above.
unsafe impl Sync for Shard {}

impl Shard {
    /// Rows that start `offset` bytes into shared memory, a file or a block. Fails unless they fit.
    pub(super) fn within(
        place: Place,
        offset: usize,
        rows: usize,
        row_bytes: usize,
        stride: isize,
    ) -> Result<Self> {
        let (first, len, readable) = match &place {
            Place::Gpu(block) => (ptr::null(), block.len, 0),
            host => (host.bytes().as_ptr().wrapping_add(offset), host.bytes().len(), rows),
        };
        let last = offset as i128 + rows.saturating_sub(1) as i128 * stride as i128;
        let end = last.max(offset as i128) + (rows.min(1) * row_bytes) as i128;
        ensure!(
            last >= 0 && end <= len as i128,
            BadFormat,
            "it is truncated: {rows} rows of {row_bytes} bytes need {end} bytes, but there are {len}"
        );
        Ok(Self { place, first, offset, stride, rows, readable, row_bytes })
    }

    /// The array's rows in place, or the lender back if a row is not contiguous.
    pub(super) fn borrowed(
        array: &Array<'static>,
        row_bytes: usize,
        lender: Lender,
    ) -> std::result::Result<Self, Lender> {
        let Some((first, stride)) = array.contiguous_rows() else { return Err(lender) };
        let (place, rows) = (Place::Borrowed(lender), array.shape()[0]);
        Ok(Self { place, first, offset: 0, stride, rows, readable: rows, row_bytes })
    }

    /// Rows of `dim` values, which it keeps.
    pub(super) fn owning(values: Vec<f32>, dim: usize) -> Self {
        let (first, rows, row_bytes) =
            (values.as_ptr().cast(), values.len() / dim, dim * size_of::<f32>());
        let (place, stride) = (Place::Borrowed(Arc::new(values)), row_bytes as isize);
        Self { place, first, offset: 0, stride, rows, readable: rows, row_bytes }
    }

    /// Panics unless `rows` are among ours.
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let skipped = (rows.start as isize).wrapping_mul(self.stride);
        Self {
            first: self.first.wrapping_offset(skipped),
            offset: self.offset.wrapping_add_signed(skipped),
            rows: rows.len(),
            readable: self.readable.min(rows.len()),
            ..self.clone()
        }
    }

    pub(super) fn place(&self) -> &Place {
        &self.place
    }

    /// Whether the rows are in the caller's host memory.
    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self.place, Place::Borrowed(_))
    }

    /// The addresses of the caller's GPU array, if the rows are in one.
    pub(super) fn lent_gpu_span(&self) -> Option<Range<u64>> {
        let Place::Gpu(block) = &self.place else { return None };
        block.lent_span()
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    /// The offset of row 0 in its place, and the bytes from one row to the next.
    pub(super) fn position(&self) -> (usize, isize) {
        (self.offset, self.stride)
    }

    /// Panics for a row past the end or on a GPU.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[u8] {
        assert!(row < self.readable);
        // SAFETY: the invariant.
        unsafe {
            slice::from_raw_parts(self.first.offset(row as isize * self.stride), self.row_bytes)
        }
    }

    /// All the rows, if they are on the host with no gap between them.
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the invariant, with each row ending where the next starts.
        (self.readable > 0 && self.stride == self.row_bytes as isize)
            .then(|| unsafe { slice::from_raw_parts(self.first, self.rows * self.row_bytes) })
    }

    /// The host addresses from the start of the lowest row to the end of the highest.
    pub(super) fn span(&self) -> Range<*const u8> {
        let Some(last) = self.readable.checked_sub(1) else { return ptr::null()..ptr::null() };
        let [first, last] = [self.row(0), self.row(last)].map(<[u8]>::as_ptr_range);
        first.start.min(last.start)..first.end.max(last.end)
    }
}
