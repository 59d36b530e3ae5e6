//! What .npz and .safetensors files have in common: a directory of named tensors, of which the
//! caller picks one.

use crate::error::{Error, Result, ensure, error};

/// The most bytes in which a .safetensors or .npz file may list its tensors.
const MAX_DIRECTORY: u64 = 16 << 20;
/// The most names that an error lists.
const LISTED: usize = 20;

pub(super) fn ensure_directory_fits(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_DIRECTORY,
        BadFormat,
        "its list of tensors has {bytes} bytes; the limit is {MAX_DIRECTORY}"
    );
    Ok(())
}

/// The error for a file of these tensors, when `name` picks none.
pub(super) fn not_named(mut names: Vec<impl Ord + std::fmt::Debug>, name: Option<&str>) -> Error {
    let count = names.len();
    names.sort();
    names.truncate(LISTED);
    let pick = "pass the name of one, as name=... or with --name";
    let wanted = name.map_or(pick.into(), |name| format!("none is {name:?}"));
    error!(InvalidArgument, "it holds {count} tensors, among them {names:?}; {wanted}")
}
