//! The first collective of every call, in which ranks learn whether all can go on together.
//!
//! It is a short sum. An exchange cannot spare a round for that, and opens with an all-to-all that
//! carries payloads of its own. Once ranks may exchange, every call opens with that all-to-all, so
//! that an exchange and any other call meet, and both fail.

use super::communicator::Communicator;
use super::monitor::{Claim, Monitor};
use crate::error::{Error, Result};

/// The room for payloads, beyond [`MIN_PAYLOAD_BYTES`], divided among the ranks. It costs far less
/// than a round.
const PAYLOAD_BYTES: usize = 16 << 10;
pub(crate) const MIN_PAYLOAD_BYTES: usize = 32;

/// What comes before each payload.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct CallHeader {
    call: u32,
    failed: u32,
}

/// What each rank has sent to this one.
pub(crate) struct OpeningMessages {
    messages: Vec<u8>,
    message_bytes: usize,
}

impl OpeningMessages {
    /// In rank order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.messages
            .chunks_exact(self.message_bytes)
            .map(|message| &message[size_of::<CallHeader>()..])
    }

    fn headers(&self) -> impl Iterator<Item = CallHeader> {
        let messages = self.messages.chunks_exact(self.message_bytes);
        messages.map(|message| bytemuck::pod_read_unaligned(&message[..size_of::<CallHeader>()]))
    }
}

impl dyn Communicator + '_ {
    /// From now on, calls open as an exchange does. All ranks must call this at the same point.
    pub(crate) fn expect_exchanges(&self) {
        if let Some(monitor) = self.monitor() {
            monitor.expect_exchanges();
        }
    }

    /// Opens a call of the interface: claims the communicator, agrees on the call's `arguments`,
    /// and checks that all ranks are making the same call. A failure here stands in for any call.
    pub(crate) fn begin<T>(&self, call: &str, arguments: Result<T>) -> Result<(Claim<'_>, T)> {
        let claim = self.claim_and_open(call, arguments.as_ref().err())?;
        Ok((claim, arguments?))
    }

    /// [`Self::begin`], for a caller that has claimed the communicator. It calls `write` with each
    /// rank in turn, and the zeros that become the payload to that rank.
    pub(crate) fn begin_with_payloads<T>(
        &self,
        call: &str,
        arguments: Result<T>,
        mut write: impl FnMut(&T, usize, &mut [u8]),
    ) -> Result<(T, OpeningMessages)> {
        let received =
            self.open_with_all_to_all(call, arguments.as_ref().err(), &mut |rank, payload| {
                if let Ok(arguments) = &arguments {
                    write(arguments, rank, payload);
                }
            })?;
        Ok((arguments?, received))
    }

    // The rest is not generic, so that the library has one copy of it.

    fn claim_and_open(&self, call: &str, failure: Option<&Error>) -> Result<Claim<'_>> {
        let claim = self.claim()?;
        if self.monitor().is_some_and(Monitor::expects_exchanges) {
            self.open_with_all_to_all(call, failure, &mut |_, _| ())?;
        } else {
            self.open_with_sum(call, failure)?;
        }
        Ok(claim)
    }

    fn open_with_sum(&self, call: &str, failure: Option<&Error>) -> Result<()> {
        let tag = i64::from(crc32fast::hash(call.as_bytes()) as u16);
        let mut totals = [i64::from(failure.is_some()), tag, tag * tag];
        self.sum(&mut totals)?;
        let [failures, tags, squares] = totals.map(i128::from);
        // Tags that differ have a variance, which every rank sees alike.
        let same_call = tags * tags == squares * self.size() as i128;
        self.conclude(call, failure, failures != 0, same_call)
    }

    fn open_with_all_to_all(
        &self,
        call: &str,
        failure: Option<&Error>,
        write: &mut dyn FnMut(usize, &mut [u8]),
    ) -> Result<OpeningMessages> {
        let ranks = self.size();
        let message_bytes =
            size_of::<CallHeader>() + MIN_PAYLOAD_BYTES + PAYLOAD_BYTES / ranks / 8 * 8;
        let header =
            CallHeader { call: crc32fast::hash(call.as_bytes()), failed: failure.is_some().into() };
        let mut mine = vec![0; ranks * message_bytes];
        for (rank, message) in mine.chunks_exact_mut(message_bytes).enumerate() {
            let (start, payload) = message.split_at_mut(size_of::<CallHeader>());
            start.copy_from_slice(bytemuck::bytes_of(&header));
            write(rank, payload);
        }
        let mut received = OpeningMessages { messages: vec![0; mine.len()], message_bytes };
        let counts = vec![message_bytes; ranks];
        self.all_to_all(&mine, &counts, &mut received.messages, &counts)?;
        let any_failed = received.headers().any(|theirs| theirs.failed != 0);
        let same_call = received.headers().all(|theirs| theirs.call == header.call);
        self.conclude(call, failure, any_failed, same_call)?;
        Ok(received)
    }

    /// Gives every rank the reason why the call cannot go on, if there is one.
    fn conclude(
        &self,
        call: &str,
        failure: Option<&Error>,
        any_failed: bool,
        same_call: bool,
    ) -> Result<()> {
        if any_failed {
            self.share_failure(failure)?;
        } else if !same_call {
            self.ensure_same(&[("the call", &format_args!("{call}"))])?;
        }
        Ok(())
    }
}
