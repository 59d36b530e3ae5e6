//! What the extension of a file's name says. Its case never matters.

use std::path::Path;

use super::vectors;

/// In lower case, and empty if there is none.
pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn has_table_extension(path: &Path) -> bool {
    let extension = extension(path);
    ["npy", "npz", "safetensors"].contains(&extension.as_str()) || vectors::has(&extension)
}
