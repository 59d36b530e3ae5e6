//! How a handle names shared memory, a file or GPU memory, and how another process reaches it.
//!
//! An importer tries each route that it has: a descriptor that it was passed, the exporter's
//! descriptor in `/proc`, and its own of the same number, which a forked child inherits. A token or
//! an identity then tells it that it has the right object.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cuda::ipc::{IpcAllocation, IpcMemHandle};
use crate::error::{Error, Result, ensure, error};
use crate::host::descriptor;
use crate::host::lease::Lease;
use crate::host::mapped_file::{FileIdentity, MappedFile};
use crate::host::shared::SharedMemory;
use crate::table::shard::Place;

/// The order of the fields and variants here is part of the handle's format.
#[derive(Serialize, Deserialize)]
pub(super) enum PlaceRecord {
    Shared { fd: RawFd, token: u128 },
    File { fd: Option<RawFd>, path: Vec<u8>, identity: FileIdentity },
    Gpu { uuid: [u8; 16], len: usize, handle: Option<IpcMemHandleRecord> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct IpcMemHandleRecord {
    cuda: [[u8; 32]; 2],
    /// The descriptor and token of the lease.
    lease: (RawFd, u128),
}

/// The path of each descriptor that an importer was given, by what it leads to.
#[derive(Default)]
pub(super) struct PassedDescriptors {
    shared: HashMap<u128, PathBuf>,
    files: HashMap<FileIdentity, PathBuf>,
}

impl PassedDescriptors {
    pub(super) fn new(descriptors: &[RawFd]) -> Self {
        let mut passed = Self::default();
        for route in descriptors.iter().map(|&fd| descriptor::path(None, fd)) {
            if let Some(token) = SharedMemory::token_at(&route) {
                passed.shared.insert(token, route);
            } else if let Ok(file) = std::fs::metadata(&route) {
                passed.files.insert(file.into(), route);
            }
        }
        passed
    }
}

impl PlaceRecord {
    /// The record of a place that is not borrowed.
    pub(super) fn of(place: &Place) -> Result<Self> {
        let fd = |memory: &SharedMemory| {
            memory.fd().map_err(|cause| Error::io("cannot export shared memory", cause))
        };
        Ok(match place {
            Place::Shared(memory) => Self::Shared { fd: fd(memory)?, token: memory.token() },
            Place::File(file) => {
                let path = file.path.as_os_str().as_bytes().to_vec();
                Self::File { fd: file.fd(), path, identity: file.identity }
            }
            Place::Gpu(allocation) => {
                let handle = match allocation.export()? {
                    None => None,
                    Some(IpcMemHandle { cuda, lease }) => Some(IpcMemHandleRecord {
                        cuda: bytemuck::cast(*cuda),
                        lease: (fd(&lease.0)?, lease.0.token()),
                    }),
                };
                Self::Gpu { uuid: allocation.uuid, len: allocation.len, handle }
            }
            Place::Borrowed(_) => unreachable!("shareable shards borrow nothing"),
        })
    }

    /// The descriptor that an importer needs where `/proc` is closed to it. Fails unless this
    /// process still holds what process `pid` exported.
    pub(super) fn descriptor(&self, pid: u32) -> Result<Option<RawFd>> {
        let here = |fd| descriptor::path(None, fd);
        let (fd, is_held) = match *self {
            Self::Shared { fd, token }
            | Self::Gpu { handle: Some(IpcMemHandleRecord { lease: (fd, token), .. }), .. } => {
                (fd, SharedMemory::is_at(&here(fd), token))
            }
            // A file that is still at its path needs none, and may be one of hundreds.
            Self::File { fd: Some(fd), ref path, identity }
                if !identity.is_at(Path::new(OsStr::from_bytes(path))).unwrap_or(false) =>
            {
                (fd, identity.is_at(&here(fd)))
            }
            _ => return Ok(None),
        };
        ensure!(
            is_held.unwrap_or(false),
            StaleHandle,
            "the handle, from process {pid}, is of nothing held here unchanged"
        );
        Ok(Some(fd))
    }

    /// Maps what process `pid` exported.
    pub(super) fn open(&self, pid: u32, passed: &PassedDescriptors) -> Result<Place> {
        // A forked child has the exporter's descriptors under the same numbers.
        let routes = |fd| [descriptor::path(Some(pid), fd), descriptor::path(None, fd)];
        let shared = |fd, token| {
            let given = passed.shared.get(&token).cloned();
            first_found(
                given.into_iter().chain(routes(fd)).map(|route| SharedMemory::open(&route, token)),
            )
        };
        match self {
            &Self::Shared { fd, token } => match shared(fd, token) {
                Ok(Some(memory)) => Ok(Place::Shared(Arc::new(memory))),
                Ok(None) => Err(error!(
                    StaleHandle,
                    "the handle is stale: its exporter, process {pid}, has freed the object or \
                     ended, or is not visible from here; export it again, or from another \
                     container pass its descriptors"
                )),
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(error!(
                    StaleHandle,
                    "the handle's exporter, process {pid}, is closed to this process ({cause}); \
                     import as the same user, or pass the handle's descriptors"
                )),
                Err(cause) => Err(Error::io("cannot map the handle's shared memory", cause)),
            },
            Self::Gpu { uuid, len, handle } => {
                // A store can do without its GPU memory, so that is no error yet.
                let handle =
                    handle.as_ref().and_then(|&IpcMemHandleRecord { cuda, lease: (fd, token) }| {
                        Some(IpcMemHandle {
                            cuda: bytemuck::cast(cuda),
                            lease: Lease(shared(fd, token).ok()??),
                        })
                    });
                Ok(Place::Gpu(Arc::new(IpcAllocation::import(handle, *uuid, *len)?)))
            }
            Self::File { fd, path, identity } => {
                let path = Path::new(OsStr::from_bytes(path));
                let routes = [path.to_owned()]
                    .into_iter()
                    .chain(passed.files.get(identity).cloned())
                    .chain(fd.map(routes).into_iter().flatten());
                let found =
                    first_found(routes.map(|route| MappedFile::reopen(&route, path, *identity)));
                let path = path.display();
                match found {
                    Ok(Some(file)) => Ok(Place::File(Arc::new(file))),
                    Ok(None) => Err(error!(
                        StaleHandle,
                        "the handle is stale: {path} has changed or gone since it was opened"
                    )),
                    Err(cause) => Err(Error::io(format_args!("cannot reach {path}"), cause)),
                }
            }
        }
    }
}

/// The first success, or else the first failure that says more than "not there".
fn first_found<T>(tries: impl Iterator<Item = io::Result<Option<T>>>) -> io::Result<Option<T>> {
    let mut failure = None;
    for attempt in tries {
        match attempt {
            Ok(Some(found)) => return Ok(Some(found)),
            Ok(None) => {}
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
            Err(cause) => failure = failure.or(Some(cause)),
        }
    }
    failure.map_or(Ok(None), Err)
}
