//! Files that the library does not read. Each is known by its first bytes alone, and gets an error
//! that says what it is and where to turn.

use crate::error::{Error, error};

/// How the files that PyTorch wrote before its release 1.6 go on after the pickle's protocol.
const OLD_PYTORCH: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// How much of a file must be free of control characters, for it to be called text.
const SNIFFED: usize = 4096;
const NEVER_LOADED: &str = "which is never loaded, since that can run code";

/// For a file that the Python package reads.
fn for_python(what: &str) -> Error {
    error!(
        BadFormat,
        "it is {what}, which only Python and the command line open; `rowfeed convert` makes a \
         table file of it"
    )
}

/// For a file that only another program reads.
fn unsupported(what: &str) -> Error {
    error!(
        BadFormat,
        "it is {what}; save its array as .npy, or in another format that `rowfeed convert --help` \
         lists"
    )
}

pub(super) fn pytorch() -> Error {
    for_python("a PyTorch file")
}

pub(super) fn sparse() -> Error {
    unsupported("a sparse matrix of SciPy's")
}

pub(super) fn objects() -> Error {
    unsupported(&format!("a pickled array of Python objects, {NEVER_LOADED}"))
}

/// What the file is, if it is one of Apache Arrow's formats. An IPC stream starts with a marker and
/// the length of its schema, which is a multiple of 8.
pub(super) fn columnar(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [b'P', b'A', b'R', b'1', ..] => Some("a Parquet file"),
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] => Some("an Arrow file"),
        [0xff, 0xff, 0xff, 0xff, low, _, _, 0, ..] if low % 8 == 0 => Some("an Arrow stream"),
        _ => None,
    }
}

/// What the file is, if that can be told. `extension` is in lower case.
pub(super) fn explain(bytes: &[u8], extension: &str) -> Option<Error> {
    let pickle = || unsupported(&format!("a pickle, {NEVER_LOADED}"));
    if let Some(what) = columnar(bytes) {
        return Some(for_python(what));
    }
    Some(match bytes {
        [0x80, 2..=5, rest @ ..] if rest.starts_with(OLD_PYTORCH) => {
            unsupported(&format!("a PyTorch file in the format from before 1.6, {NEVER_LOADED}"))
        }
        // A .fvecs file of 640 columns starts like a pickle too, but with a zero next.
        [0x80, 2..=5, 1..=255, .., b'.'] => pickle(),
        [0x1f, 0x8b, 8, ..] => error!(
            BadFormat,
            "it is compressed by gzip; unpack it, or if it is CSV or TSV, run `rowfeed convert` on it"
        ),
        _ if [b"IxF", b"IxM", b"IxP", b"IxS", b"IwF", b"IwP", b"IwS"]
            .iter()
            .any(|tag| bytes.starts_with(*tag)) =>
        {
            error!(BadFormat, "it is a Faiss index, not a table; open it as an index")
        }
        _ if bytes.starts_with(b"\x89HDF\r\n\x1a\n") => unsupported("an HDF5 file"),
        // Protocols 0 and 1 have no magic number.
        [b'c' | b'(' | b']' | b'}', .., b'.']
            if matches!(extension, "pkl" | "pickle") || bytes[1..].starts_with(b"numpy") =>
        {
            pickle()
        }
        _ => return git_lfs_pointer(bytes).or_else(|| text(bytes, extension)),
    })
}

/// The error for a file that Git LFS has left in place of the data, if it is one.
pub(crate) fn git_lfs_pointer(bytes: &[u8]) -> Option<Error> {
    bytes.starts_with(b"version https://git-lfs").then(|| {
        error!(
            BadFormat,
            "it is a Git LFS pointer; run `git lfs pull` in its repository to get the data"
        )
    })
}

fn text(bytes: &[u8], extension: &str) -> Option<Error> {
    const WAY_OUT: &str = "`rowfeed convert` makes a table file of";
    if matches!(extension, "csv" | "tsv") {
        return Some(error!(BadFormat, "it is CSV or TSV text; {WAY_OUT} it"));
    }
    let head = &bytes[..bytes.len().min(SNIFFED)];
    if head.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        return None;
    }
    let head = String::from_utf8_lossy(head);
    let start = String::from_iter(head.trim_start().lines().next()?.chars().take(40));
    Some(error!(BadFormat, "it is text that starts with {start:?}; {WAY_OUT} CSV or TSV"))
}
