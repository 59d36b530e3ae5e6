//! Opens rows that a caller has found in a file: a raw dump, or a format that another program parses.

use std::path::Path;
use std::sync::Arc;

use super::npy;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::mapped_file::MappedFile;
use crate::table::{Extent, Place, Tensor, ensure_extent_count, row_bytes};

/// A run of rows in a file, each of which is contiguous.
///
/// The default is a whole file of rows that lie end to end.
///
/// ```
/// use rowfeed::{DType, RawExtent, Tensor};
///
/// let file = tempfile::NamedTempFile::new()?;
/// std::fs::write(&file, b"header:abcdef")?;
/// let mut extent = RawExtent::default();
/// extent.offset = 7;
/// let tensor = Tensor::open_extents(&file, DType::U8, &[3], &[extent])?;
/// assert_eq!(tensor.shape(), [2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RawExtent {
    /// The byte of the file at which the first row starts.
    pub offset: i64,
    /// How many rows there are, or `None` for all that follow the offset.
    pub rows: Option<i64>,
    /// The bytes from one row to the next, or 0 if they lie end to end.
    pub stride: i64,
}

impl Tensor {
    /// Maps a file, and reads the rows of these extents, in this order.
    pub fn open_extents(
        path: impl AsRef<Path>,
        dtype: DType,
        row_shape: &[usize],
        extents: &[RawExtent],
    ) -> Result<Self> {
        let path = path.as_ref();
        ensure_extent_count(extents.len())?;
        let empty = Extent::row_major(dtype, [&[0], row_shape].concat(), 0);
        let row_bytes = row_bytes(dtype, &empty.shape)?;
        let file = Arc::new(MappedFile::open(path)?);
        let open = || {
            let mut checked = vec![empty.clone()];
            for extent in extents {
                checked.push(extent.checked(file.bytes(), row_bytes, empty.clone())?);
            }
            Self::from_extents(&Place::File(file.clone()), &checked)
        };
        open().map_err(|error| error.about(path.display()))
    }
}

impl RawExtent {
    /// `extent`, which has the dtype and the shape of a row, with this position in the `file`.
    fn checked(&self, file: &[u8], row_bytes: usize, mut extent: Extent) -> Result<Extent> {
        let Self { offset, rows, stride } = *self;
        let size = file.len();
        ensure!(
            offset as usize <= size,
            InvalidArgument,
            "offset is {offset}, but the file has {size} bytes"
        );
        ensure!(
            stride == 0 || stride >= row_bytes as i64,
            InvalidArgument,
            "stride is {stride}, but a row has {row_bytes} bytes"
        );
        extent.offset = offset as usize;
        extent.gap = (stride as usize).saturating_sub(row_bytes);
        extent.shape[0] = match rows {
            Some(rows) => {
                ensure!(rows >= 0, InvalidArgument, "an extent has {rows} rows");
                rows as usize
            }
            None => rows_to_end(file, &extent, row_bytes)?,
        };
        Ok(extent)
    }
}

/// How many rows follow the extent's offset. The gap after the last may be left out.
fn rows_to_end(file: &[u8], extent: &Extent, row_bytes: usize) -> Result<usize> {
    let Extent { offset, gap, dtype, .. } = *extent;
    ensure!(
        offset > 0 || !file.starts_with(npy::MAGIC),
        BadFormat,
        "it is a .npy file, whose header would be taken for rows; open it as a table file"
    );
    ensure!(row_bytes > 0, InvalidArgument, "a row has no bytes, so a size cannot count the rows");
    let bytes = file.len() - offset;
    let stride = row_bytes + gap;
    let rest = bytes % stride;
    ensure!(
        rest == 0 || rest >= row_bytes,
        BadFormat,
        "its {bytes} bytes from offset {offset} are no whole number of rows of {:?} {dtype}, since \
         {rest} are left over; it is truncated, or its dtype, shape or offset is another",
        &extent.shape[1..]
    );
    Ok(bytes.div_ceil(stride))
}
