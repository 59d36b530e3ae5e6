//! A checksum that tells one input from another, at a cost that ranks and threads share.
//!
//! The input is cut into pieces. Each piece's CRC-32 is mixed with its number, and the results are
//! added up.

use std::fmt::{self, Debug};

use super::context::BuildContext;
use crate::error::Result;
use crate::host::parallel;
use crate::random::mix;

/// The values of 4 bytes in a piece. Work folders hold fingerprints, so it must not change.
pub(super) const PIECE: usize = 1 << 16;

/// Of pieces of data. Each one's part depends on its number, and parts are added, so the total
/// depends on their order but not on who reads them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    fn part(piece: usize, checksum: u32) -> u64 {
        mix(mix(piece as u64 + 1) ^ u64::from(checksum))
    }

    /// Collective. `read` gives the checksum of each piece that falls to this rank.
    pub(super) fn of<S: Send>(
        context: &BuildContext,
        pieces: usize,
        start: impl Fn() -> Result<S> + Sync,
        read: impl Fn(&mut S, usize) -> Result<u32> + Sync,
    ) -> Result<Self> {
        let add = |(sum, scratch): &mut (u64, S), piece: usize| {
            *sum = sum.wrapping_add(Self::part(piece, read(scratch, piece)?));
            Ok(())
        };
        let sums = parallel::fold(context.part(pieces), || Ok((0, start()?)), add);
        let own = sums.map(|sums| sums.iter().map(|sum| sum.0).fold(0, u64::wrapping_add));
        Ok(Self(context.comm.share(own)?.into_iter().fold(0, u64::wrapping_add)))
    }

    /// Collective. Every rank has the same `bytes`.
    pub(super) fn of_bytes(context: &BuildContext, name: &str, bytes: &[u8]) -> Result<Self> {
        let piece = |number| bytes.chunks(4 * PIECE).nth(number).unwrap_or_default();
        let probe = context.comm.checksum(piece(0));
        context.comm.ensure_same(&[(&format!("the checksum of the start of {name}"), &probe)])?;
        let pieces = bytes.len().div_ceil(4 * PIECE);
        Self::of(context, pieces, || Ok(()), |(), number| Ok(crc32fast::hash(piece(number))))
    }
}

/// Takes [`Fingerprint::of_bytes`] of bytes as they pass.
#[derive(Default)]
pub(super) struct StreamingFingerprint {
    whole: u64,
    len: usize,
    piece: crc32fast::Hasher,
}

impl StreamingFingerprint {
    pub(super) fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.len.is_multiple_of(4 * PIECE) {
                self.whole = self.fingerprint().0;
                self.piece = crc32fast::Hasher::new();
            }
            let (now, later) = bytes.split_at(bytes.len().min(4 * PIECE - self.len % (4 * PIECE)));
            self.piece.update(now);
            self.len += now.len();
            bytes = later;
        }
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        let part = |last| Fingerprint::part(last / (4 * PIECE), self.piece.clone().finalize());
        Fingerprint(self.whole.wrapping_add(self.len.checked_sub(1).map_or(0, part)))
    }
}

impl Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
