//! Keeps an index, a k-means result or a graph from replacing the table that it was made from.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::detect::holds_rows;
use crate::error::{Result, ensure};
use crate::host::descriptor;
use crate::host::mapped_file::MappedFile;

/// Fails if the file at `path` may be where rows or ids came from: it is a table, or this process
/// has it mapped, as a `numpy.memmap` does. An earlier `what`, which `is_own` knows, may be replaced.
pub(crate) fn ensure_no_rows_at(path: &Path, what: &str, is_own: fn(&[u8]) -> bool) -> Result<()> {
    // What cannot be read has been no source.
    let Ok(file) = MappedFile::open(path) else { return Ok(()) };
    if is_own(file.bytes()) {
        return Ok(());
    }
    let is_table = holds_rows(file.bytes(), path);
    let real_path = file.path.clone();
    drop(file);
    ensure!(
        !is_table && !is_mapped(&real_path),
        InvalidArgument,
        "path {} is a file that holds rows, which the {what} would replace; choose another",
        path.display()
    );
    Ok(())
}

fn is_mapped(path: &Path) -> bool {
    let maps = descriptor::open(|| fs::read("/proc/self/maps")).unwrap_or_default();
    let ending = [b" ", path.as_os_str().as_bytes()].concat();
    maps.split(|&byte| byte == b'\n').any(|line| line.ends_with(&ending))
}
