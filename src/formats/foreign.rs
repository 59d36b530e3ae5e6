//! Files that people mistake for tables. Each is known by its first bytes alone, and gets an error
//! that ends with a command to convert it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::extension::extension;
use crate::error::{Error, error};

const UNTRUSTED: &str = "which is never loaded, since that can run code; if you trust it,";
/// How the files that PyTorch wrote before its release 1.6 go on after the pickle's protocol.
const OLD_PYTORCH: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// How much of a file is read as text.
const SNIFFED: usize = 64 << 10;

/// `text` as one word for a shell, on one line.
fn quoted(text: impl AsRef<OsStr>) -> String {
    let bytes = text.as_ref().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
    match str::from_utf8(bytes) {
        Ok(text) if !text.is_empty() && bytes.iter().all(is_plain) => text.into(),
        Ok(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", bytes.escape_ascii()),
    }
}

/// A name in the current folder, which may be writable where the file's is not, that nothing has.
fn vacant(stem: Option<&OsStr>, suffix: &str) -> String {
    let mut name = OsString::from_iter([stem.unwrap_or_default(), suffix.as_ref()]);
    while Path::new(&name).symlink_metadata().is_ok() {
        name = OsString::from_iter(["new-".as_ref(), name.as_os_str()]);
    }
    quoted(name)
}

/// Names are arguments, and never part of the program.
fn python(program: &str, path: &Path, suffix: &str) -> String {
    format!("python -c '{program}' {} {}", quoted(path), vacant(path.file_stem(), suffix))
}

/// Saves `array`, an expression that reads `sys.argv[1]` and may need `modules`.
fn numpy(modules: &str, array: &str, path: &Path) -> String {
    let save = format!("np.save(sys.argv[2], {array}, allow_pickle=False)");
    python(&format!("import sys, {modules}numpy as np; {save}"), path, ".npy")
}

fn convertible(what: &str, command: &str) -> Error {
    error!(BadFormat, "it is {what} convert it with: {command}")
}

pub(super) fn pytorch(path: &Path) -> Error {
    let program = "import sys, torch, safetensors.torch as s; \
        t = torch.load(sys.argv[1], \"cpu\", weights_only=True); \
        t = t if isinstance(t, dict) else {\"rows\": t}; \
        s.save_file({k: v.contiguous().clone() for k, v in t.items() if torch.is_tensor(v)}, \
        sys.argv[2])";
    convertible(&format!("a PyTorch file, {UNTRUSTED}"), &python(program, path, ".safetensors"))
}

pub(super) fn sparse(path: &Path) -> Error {
    let command = numpy("scipy.sparse as s, ", "s.load_npz(sys.argv[1]).toarray()", path);
    convertible("a sparse matrix of SciPy's; if it fits in memory as a dense one,", &command)
}

/// An array of Python objects, in a .npy file or that member of a .npz file.
pub(super) fn objects(path: &Path, member: Option<&str>) -> Error {
    let (pick, argument) = match member {
        Some(member) => ("[sys.argv[3]]", format!(" {}", quoted(member))),
        None => ("", String::new()),
    };
    let array = format!("np.load(sys.argv[1], allow_pickle=True){pick}.tolist()");
    let what = format!("a pickled array of Python objects, {UNTRUSTED}");
    convertible(&what, &(numpy("", &array, path) + &argument))
}

/// What the file is and how to convert it, if that can be told.
pub(super) fn explain(bytes: &[u8], path: &Path) -> Option<Error> {
    let pickle = || {
        let command = numpy("pickle, ", "pickle.load(open(sys.argv[1], \"rb\"))", path);
        convertible(&format!("a pickle, {UNTRUSTED}"), &command)
    };
    Some(match bytes {
        [0x80, 2..=5, rest @ ..] if rest.starts_with(OLD_PYTORCH) => pytorch(path),
        // A .fvecs file of 640 columns starts like a pickle too, but with a zero next.
        [0x80, 2..=5, 1..=255, .., b'.'] => pickle(),
        [0x1f, 0x8b, 8, ..] => {
            let name = if extension(path) == "gz" { path.file_stem() } else { path.file_name() };
            let command = format!("gunzip < {} > {}", quoted(path), vacant(name, ""));
            convertible("compressed by gzip;", &command)
        }
        _ if [b"IxF", b"IxP", b"IwF", b"IwP", b"IwS"].iter().any(|tag| bytes.starts_with(*tag)) => {
            error!(BadFormat, "it is a Faiss index, not a table; open it as an index")
        }
        _ if bytes.starts_with(b"PAR1") => {
            let array = "np.stack(pq.read_table(sys.argv[1])[sys.argv[3]].to_numpy())";
            let command = numpy("pyarrow.parquet as pq, ", array, path);
            convertible("a Parquet file; name a column, and", &(command + " COLUMN"))
        }
        _ if bytes.starts_with(b"\x89HDF\r\n\x1a\n") => {
            let command = numpy("h5py, ", "h5py.File(sys.argv[1])[sys.argv[3]]", path);
            convertible("an HDF5 file; name a dataset, and", &(command + " DATASET"))
        }
        // Protocols 0 and 1 have no magic number.
        [b'c' | b'(' | b']' | b'}', .., b'.']
            if matches!(extension(path).as_str(), "pkl" | "pickle")
                || bytes[1..].starts_with(b"numpy") =>
        {
            pickle()
        }
        _ => {
            let head = &bytes[..bytes.len().min(SNIFFED)];
            return git_lfs_pointer(head, path).or_else(|| text(head, path));
        }
    })
}

/// The error for a file that Git LFS has left in place of the data, if it is one.
pub(crate) fn git_lfs_pointer(bytes: &[u8], path: &Path) -> Option<Error> {
    bytes.starts_with(b"version https://git-lfs").then(|| {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let folder = quoted(folder.unwrap_or(Path::new(".")));
        error!(BadFormat, "it is a Git LFS pointer; get the data with: git -C {folder} lfs pull")
    })
}

fn text(head: &[u8], path: &Path) -> Option<Error> {
    let (text, encoding) = match head.strip_prefix(b"\xff\xfe") {
        Some(wide) => {
            let units = wide.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit));
            (String::from_utf16_lossy(&Vec::from_iter(units)), "utf-16")
        }
        None if head.starts_with(b"\xef\xbb\xbf") => {
            (String::from_utf8_lossy(&head[3..]).into(), "utf-8-sig")
        }
        // It reads digits right in any encoding that extends ASCII, and refuses no byte.
        None => (String::from_utf8_lossy(head).into(), "latin-1"),
    };
    if text.contains(|c: char| c.is_ascii_control() && !c.is_ascii_whitespace()) {
        return None;
    }
    let text = text.replace("\r\n", "\n");
    let lines = Vec::from_iter(text.split(['\r', '\n']));
    let first = lines.iter().find(|line| !line.trim().is_empty())?;
    // The first line may name columns by number. Later ones are a header if they have no number.
    let is_header = |&(i, line): &(usize, &&str)| match i {
        0 => !numbers(line).all(|is| is) || line.trim().is_empty(),
        _ => !numbers(line).any(|is| is),
    };
    let header = lines.iter().enumerate().take_while(is_header).count();
    let sample = lines.get(header).copied().unwrap_or(first);
    if !numbers(sample).all(|is| is) && !matches!(extension(path).as_str(), "csv" | "tsv") {
        let start = String::from_iter(first.chars().take(40));
        return Some(error!(BadFormat, "it is no table, but text that starts with {start:?}"));
    }
    let delimiter = delimiter(sample);
    let (commas, converters) = match delimiter == Some(';') && text.contains(',') {
        true => {
            (", its commas are decimal points,", ", converters=lambda s: s.replace(\",\", \".\")")
        }
        false => ("", ""),
    };
    let delimiter = delimiter.map_or("None".into(), |one| format!("{:?}", one.to_string()));
    // A spreadsheet's #N/A must not pass for a comment.
    let array = format!(
        "np.loadtxt(sys.argv[1], delimiter={delimiter}, skiprows={header}, comments=None, \
         quotechar=chr(34), encoding=\"{encoding}\", ndmin=2{converters})"
    );
    let start = header + 1;
    let what = format!(
        "CSV text; if its rows start at line {start}{commas} and all its columns belong in the table,"
    );
    Some(convertible(&what, &numpy("", &array, path)))
}

/// `None` for spaces.
fn delimiter(line: &str) -> Option<char> {
    ['\t', ';', ','].into_iter().find(|&delimiter| line.contains(delimiter))
}

/// Whether each field of the line is a number.
fn numbers(line: &str) -> impl Iterator<Item = bool> {
    let delimiter = delimiter(line);
    let fields = line.split(delimiter.unwrap_or(' '));
    let fields = fields.filter(move |field| delimiter.is_some() || !field.is_empty());
    fields.map(|field| field.trim().trim_matches('"').replace(',', ".").parse::<f64>().is_ok())
}
