//! Table files, for a caller who parses some formats itself: their shards, and rows at offsets.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::array::{self, rowfeed_dtype};
use super::guard::guard;
use super::partitioned::item;
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr, table};
use crate::error::Result;
use crate::formats::{self, RawExtent};
use crate::host::memory;
use crate::table::Tensor;

/// A run of rows in a file. Each row is contiguous, and in this machine's byte order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_extent {
    /// Bytes from the start of the file to the first row.
    pub offset: i64,
    /// How many rows there are, or -1 for all up to the end of the file, which must end with a row.
    pub rows: i64,
    /// Bytes from one row to the next, or 0 if they lie end to end.
    pub stride: i64,
}

unsafe fn paths<'a>(paths: *const *const c_char, count: usize) -> Result<Vec<&'a Path>> {
    (0..count).map(|i| ptr::path(item(paths, count, i, "paths")?)).collect()
}

/// Hands back texts, each of which ends with a NUL.
unsafe fn put_texts(
    texts: &[impl AsRef<OsStr>],
    buffer: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> Result<()> {
    let bytes =
        Vec::from_iter(texts.iter().flat_map(|text| [text.as_ref().as_bytes(), &[0]].concat()));
    ptr::put_list(&bytes, buffer.cast(), capacity, (size, "size"))
}

/// Maps a file, and makes a tensor of the rows of `count` extents of it, in order: at most 2^21. A
/// row has that dtype and shape, of `ndim` axes, which may be 0. The tensor is like any other file's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_open_extents(
    path: *const c_char,
    dtype: rowfeed_dtype,
    row_shape: *const i64,
    ndim: i32,
    extents: *const rowfeed_extent,
    count: usize,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    let read = |&rowfeed_extent { offset, rows, stride }: &_| RawExtent {
        offset,
        rows: (rows != -1).then_some(rows),
        stride,
    };
    handle::new(tensor, "tensor", || {
        let extents =
            memory::collect(ptr::list(extents, count, "extents")?.iter().map(read), "extents")?;
        let row_shape = array::read_shape(row_shape, ndim)?;
        Tensor::open_extents(ptr::path(path)?, dtype.parse()?, &row_shape, &extents)
            .map(rowfeed_tensor)
    })
}

/// Lists the names that pick a tensor of a .safetensors or .npz file, each with a NUL after it. Other
/// files, and saved stores, have none. Sets `*size`, and fills `names` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_file_get_names(
    path: *const c_char,
    names: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| put_texts(&formats::tensor_names(ptr::path(path)?)?, names, capacity, size))
}

/// Lists in the same way the files that rowfeed_tensor_open would read for a folder or a pattern, in
/// order. Any other path stands for itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_shards_list(
    path: *const c_char,
    paths: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| put_texts(&formats::list_shards(ptr::path(path)?)?, paths, capacity, size))
}

/// rowfeed_tensor_concat for the tensors of those files. Its errors name the files, and it refuses one
/// that looks like all the others joined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_shards_join(
    paths: *const *const c_char,
    shards: *const *const rowfeed_tensor,
    count: usize,
    tensor: *mut *mut rowfeed_tensor,
) -> rowfeed_status {
    handle::new(tensor, "tensor", || {
        let shards = table::shards(shards, count)?;
        let paths = Vec::from_iter(self::paths(paths, count)?.into_iter().map(Path::to_path_buf));
        formats::join_shards(&paths, &shards).map(rowfeed_tensor)
    })
}

/// Sets `order[i]` to the position in `paths` of the one that comes i-th. Both have `count` entries.
///
/// Paths that differ only in their numbers, also in their folders' names, come as the shards of a
/// folder do. Any others stay as they are listed. No file is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_shards_get_order(
    paths: *const *const c_char,
    count: usize,
    order: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let positions = formats::shard_order(&self::paths(paths, count)?);
        for (i, position) in positions.into_iter().enumerate() {
            ptr::put(order.wrapping_add(i), "order", position)?;
        }
        Ok(())
    })
}
