//! Messages between ranks, as files in a folder that the unique id names. A send is over only when
//! its message has been taken, and nothing tells a rank that another has died.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::super::queue::Work;
use super::super::{Driver, Gpu};
use crate::error::*;

/// No reader sees half of it.
pub(super) fn publish(path: &Path, parts: &[&[u8]]) -> Result {
    let draft = path.with_extension("draft");
    fs::write(&draft, parts.concat())?;
    Ok(fs::rename(draft, path)?)
}

/// Only a message of the same kind and length may answer one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MessageKind {
    Direct,
    Gather,
    Sum,
}

pub(super) struct Transfer {
    pub kind: MessageKind,
    pub path: PathBuf,
    pub address: u64,
    pub len: usize,
}

/// What one kernel does.
#[derive(Default)]
pub(super) struct Batch {
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
    started: bool,
}

impl Driver {
    fn nccl_buffer(&mut self, gpu: Gpu, transfer: &Transfer) -> Result<&mut [u8]> {
        let Transfer { address, len, .. } = *transfer;
        let bytes = self.bytes(address, len, false)?;
        let local = self.memory.at(address).is_some_and(|r| !r.on_host() && r.home == gpu);
        require!(local, ILLEGAL_ADDRESS, "NCCL was given {address:#x}, which is not on its GPU");
        // SAFETY: the range was just checked, and the driver is borrowed for as long.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes, len) })
    }
}

impl Batch {
    /// A task that is not ready until the other ranks have done their part, or it is `aborted`.
    pub fn into_work(self, gpu: Gpu, aborted: Arc<AtomicBool>) -> Work {
        let batch = Mutex::new(self);
        Arc::new(move |d| match aborted.load(Relaxed) {
            true => Ok(()),
            false => batch.lock().expect("a panic aborts the process").advance(d, gpu),
        })
    }

    fn advance(&mut self, d: &mut Driver, gpu: Gpu) -> Result {
        if !std::mem::replace(&mut self.started, true) {
            for send in &self.sends {
                publish(&send.path, &[&[send.kind as u8], d.nccl_buffer(gpu, send)?])?;
            }
            for receive in &self.receives {
                d.nccl_buffer(gpu, receive)?.fill(if receive.kind == MessageKind::Sum {
                    0
                } else {
                    0xff
                });
            }
        }
        for receive in std::mem::take(&mut self.receives) {
            match fs::read(&receive.path) {
                Ok(message) => land(&receive, &message, d.nccl_buffer(gpu, &receive)?)?,
                Err(error) if error.kind() == ErrorKind::NotFound => self.receives.push(receive),
                Err(error) => return Err(error.into()),
            }
        }
        self.sends.retain(|send| send.path.exists());
        match self.sends.is_empty() && self.receives.is_empty() {
            true => Ok(()),
            false => Err(NOT_READY.into()),
        }
    }
}

fn land(receive: &Transfer, message: &[u8], out: &mut [u8]) -> Result {
    let Transfer { kind, len, .. } = receive;
    let bytes = &message[1..];
    require!(
        (message[0], bytes.len()) == (*kind as u8, *len),
        LAUNCH_FAILED,
        "NCCL expected a {kind:?} of {len} bytes, but the other rank's call had {}",
        bytes.len()
    );
    if *kind == MessageKind::Sum {
        for (total, term) in out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
            *total =
                i64::from_ne_bytes(*total).wrapping_add(i64::from_ne_bytes(*term)).to_ne_bytes();
        }
    } else {
        out.copy_from_slice(bytes);
    }
    Ok(fs::remove_file(&receive.path)?)
}
