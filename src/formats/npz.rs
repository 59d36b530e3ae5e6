//! NumPy's .npz files: zip archives of .npy files.
//!
//! A member that is stored is an extent of the archive, and is read in place. Of one that is
//! deflated, only the header is inflated here.

use std::io::{self, Read};
use std::ops::Range;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive, ZipFileHeaderRecord};

use super::contents::bytes_within;
use super::directory::{ensure_directory_fits, not_named};
use super::{foreign, npy};
use crate::error::{Error, Result, ensure, error};
use crate::host::interrupt;
use crate::table::Extent;

/// Deflate cannot shrink anything by more than this.
const MAX_RATIO: u64 = 1032;
/// Bytes inflated between looks for an interrupt.
const BLOCK: usize = 4 << 20;

/// An archive starts with a member, or if it has none, with its end.
pub(super) fn is_likely(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(BadFormat, "it is truncated or damaged: {cause}")
}

/// A compressed member.
pub(super) struct DeflatedMember {
    range: Range<usize>,
    checksum: u32,
    /// Once inflated.
    pub(super) len: usize,
}

impl DeflatedMember {
    /// Fills `out` with what follows the member's first `skip` bytes, and checks the whole member.
    pub(super) fn inflate(&self, file: &[u8], skip: usize, out: &mut [u8]) -> Result<()> {
        let mut stream = CrcReader::new(DeflateDecoder::new(&file[self.range.clone()]));
        stream.read_exact(&mut vec![0; skip]).map_err(damaged)?;
        for block in out.chunks_mut(BLOCK) {
            interrupt::check()?;
            stream.read_exact(block).map_err(damaged)?;
        }
        // The checksum also covers whatever follows the array.
        let mut rest = stream.take((self.len - skip - out.len()) as u64);
        while io::copy(&mut rest.by_ref().take(BLOCK as u64), &mut io::sink()).map_err(damaged)? > 0
        {
            interrupt::check()?;
        }
        let intact = rest.get_ref().crc().sum() == self.checksum;
        ensure!(intact, BadFormat, "it is damaged: the array does not match its checksum");
        Ok(())
    }
}

/// The name that NumPy knows a member by, if it is an array.
fn array_name<'a>(member: &ZipFileHeaderRecord<'a>) -> Option<&'a str> {
    let path = str::from_utf8(member.file_path().as_bytes()).ok()?;
    let (name, extension) = path.rsplit_once('.')?;
    // macOS adds a file of attributes for each one that it compresses.
    (extension.eq_ignore_ascii_case("npy") && !name.starts_with("__MACOSX/")).then_some(name)
}

/// How many arrays an archive of NumPy's or of PyTorch's holds, or 0 if it is none.
pub(super) fn count(bytes: &[u8]) -> usize {
    if !is_likely(bytes) {
        return 0;
    }
    let Ok(archive) = ZipArchive::from_slice(bytes) else { return 0 };
    let is_array = |member: &ZipFileHeaderRecord| {
        let steps = Vec::from_iter(member.file_path().as_bytes().split(|&byte| byte == b'/'));
        array_name(member).is_some() || matches!(steps[..], [_, b"data", _])
    };
    archive.entries().map_while(std::result::Result::ok).filter(is_array).count()
}

/// The names of the arrays in an archive.
pub(super) fn names(bytes: &[u8]) -> Result<Vec<String>> {
    let archive = ZipArchive::from_slice(bytes).map_err(damaged)?;
    ensure_directory_fits(archive.eocd_offset().saturating_sub(archive.directory_offset()))?;
    let mut names = Vec::new();
    for member in archive.entries() {
        names.extend(array_name(&member.map_err(damaged)?).map(String::from));
    }
    Ok(names)
}

/// The extent of the array called `name`, or of the only one, and its member if that is compressed.
pub(super) fn extent(bytes: &[u8], name: Option<&str>) -> Result<(Extent, Option<DeflatedMember>)> {
    let archive = ZipArchive::from_slice(bytes).map_err(damaged)?;
    ensure_directory_fits(archive.eocd_offset().saturating_sub(archive.directory_offset()))?;
    let mut names = Vec::new();
    let mut chosen = None;
    let mut is_pytorch = false;
    for member in archive.entries() {
        let member = member.map_err(damaged)?;
        is_pytorch |= member.file_path().as_bytes().ends_with(b"/data.pkl");
        if let Some(found) = array_name(&member) {
            names.push(found);
            // Of two with one name, NumPy too reads the later.
            if name.is_none_or(|name| name == found) {
                chosen = Some((found, member));
            }
        }
    }
    if is_pytorch {
        return Err(foreign::pytorch());
    }
    ensure!(!names.is_empty(), BadFormat, "it is a zip archive with no .npy file in it; unpack it");
    let is_sparse = ["data", "format", "shape"].iter().all(|part| names.contains(part));
    if is_sparse && name.is_none() {
        return Err(foreign::sparse());
    }
    let chosen = chosen.filter(|_| name.is_some() || names.len() == 1);
    let (name, member) = chosen.ok_or_else(|| not_named(names, name))?;
    let entry = archive.get_entry(member.wayfinder()).map_err(damaged)?;
    let start = entry.compressed_data_range().0 as usize;
    member_extent(&member, entry.data(), start)
        .map_err(|error| error.about(format_args!("array {name:?}")))
}

/// `data` is the member as it is stored, `start` bytes into the file.
fn member_extent(
    member: &ZipFileHeaderRecord,
    data: &[u8],
    start: usize,
) -> Result<(Extent, Option<DeflatedMember>)> {
    ensure!(!member.flags().is_encrypted(), BadFormat, "it is encrypted; unpack the archive");
    match member.compression_method() {
        CompressionMethod::STORE => {
            let extent = npy::extent(data, data.len())?;
            bytes_within(&extent, data.len())?;
            Ok((Extent { offset: start + extent.offset, ..extent }, None))
        }
        CompressionMethod::DEFLATE => {
            let len = member.uncompressed_size_hint();
            let stored = data.len() as u64;
            ensure!(
                len <= stored.saturating_mul(MAX_RATIO),
                BadFormat,
                "it is damaged: its {stored} bytes cannot inflate to the {len} that it claims"
            );
            let mut head = Vec::new();
            let mut stream = DeflateDecoder::new(data).take(npy::MAX_HEADER as u64);
            stream.read_to_end(&mut head).map_err(damaged)?;
            let range = start..start + data.len();
            let deflated = DeflatedMember { range, checksum: member.crc32(), len: len as usize };
            Ok((npy::extent(&head, len as usize)?, Some(deflated)))
        }
        method => Err(error!(
            BadFormat,
            "it is compressed by method {method}, but NumPy's deflate is the one that is read; \
             unpack the archive"
        )),
    }
}
