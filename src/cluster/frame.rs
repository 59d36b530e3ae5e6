//! What checkpoints and saved results have in common: 16 bytes that name the kind of file, the
//! version as a `u32`, the contents, and a CRC-32 of all that. Numbers are little-endian.

use crate::error::Result;
use crate::host::interrupt;

/// The bytes that are summed between looks for an interrupt.
const INTERRUPT_STEP: usize = 1 << 24;

/// One kind of file, in the version that this library reads and writes.
pub(super) struct Frame {
    pub(super) magic: &'static [u8; 16],
    pub(super) version: u32,
}

/// Why bytes cannot be read.
pub(super) enum Flaw {
    OtherKind,
    OtherVersion(u32),
    /// It completes "the file is damaged: ...".
    Damaged(&'static str),
}

impl Flaw {
    pub(super) const CUT_SHORT: Self = Self::Damaged("it is cut short");
}

impl Frame {
    /// The bytes of a file whose contents are `parts`.
    pub(super) fn size(&self, parts: &[&[u8]]) -> usize {
        self.magic.len() + parts.iter().map(|part| part.len()).sum::<usize>() + 2 * size_of::<u32>()
    }

    /// Gives `write` that file, piece by piece.
    pub(super) fn write(
        &self,
        parts: &[&[u8]],
        write: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let version = self.version.to_le_bytes();
        let start = [&self.magic[..], &version];
        let mut checksum = crc32fast::Hasher::new();
        for piece in start.iter().chain(parts).flat_map(|part| part.chunks(INTERRUPT_STEP)) {
            checksum.update(piece);
            write(piece)?;
        }
        write(&checksum.finalize().to_le_bytes())
    }

    /// The contents of a file. The outer error is an interrupt.
    pub(super) fn open<'a>(&self, file: &'a [u8]) -> Result<std::result::Result<&'a [u8], Flaw>> {
        let Some(rest) = file.strip_prefix(self.magic) else { return Ok(Err(Flaw::OtherKind)) };
        let Some((version, rest)) = rest.split_first_chunk() else {
            return Ok(Err(Flaw::CUT_SHORT));
        };
        let Some((contents, checksum)) = rest.split_last_chunk() else {
            return Ok(Err(Flaw::CUT_SHORT));
        };
        let mut found = crc32fast::Hasher::new();
        for piece in file[..file.len() - checksum.len()].chunks(INTERRUPT_STEP) {
            interrupt::check()?;
            found.update(piece);
        }
        if found.finalize() != u32::from_le_bytes(*checksum) {
            return Ok(Err(Flaw::Damaged("its checksum does not match")));
        }
        let version = u32::from_le_bytes(*version);
        Ok(if version == self.version { Ok(contents) } else { Err(Flaw::OtherVersion(version)) })
    }
}
