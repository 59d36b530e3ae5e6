//! What the extension of a file's name says. Its case never matters.

use std::path::Path;

use super::vectors;

/// The formats that say in their first bytes what they are. Only Python reads the last five.
pub(super) const NAMED_FORMATS: [&str; 8] =
    ["npy", "npz", "safetensors", "parquet", "arrow", "feather", "pt", "pth"];

/// In lower case, and empty if there is none.
pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn has_table_extension(path: &Path) -> bool {
    let extension = extension(path);
    NAMED_FORMATS.contains(&extension.as_str()) || vectors::has(&extension)
}
