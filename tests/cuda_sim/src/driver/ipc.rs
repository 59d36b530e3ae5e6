//! Device memory shared between processes. An exported block moves into a memfd. An importer maps
//! that, and holds a read lock on it, which the exporter can see and which dies with the process.

use std::fs::File;
use std::io::Error;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memmap2::MmapMut;

use super::controls::Controls;
use super::devices::can_reach;
use super::memory::{GRANULE, MemoryKind, Region};
use super::{Out, out};
use crate::error::*;

const MAGIC: u64 = u64::from_le_bytes(*b"cuda_sim");
const LAZY_PEER_ACCESS: u32 = 1;

/// A `CUipcMemHandle`: the words `MAGIC`, process, descriptor, inode and GPU.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct IpcHandle(pub [[u8; 8]; 8]);

/// Runs a locking command over the whole file, and returns the lock as the system left it.
fn lock(file: &File, command: i32, kind: i32) -> Result<libc::flock> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the locking commands take one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        -1 => Err(Error::last_os_error().into()),
        _ => Ok(lock),
    }
}

fn map(file: &File) -> Result<MmapMut> {
    // SAFETY: the memfd is never resized, and its bytes are reached only through raw pointers once
    // another process can have it.
    Ok(unsafe { MmapMut::map_mut(file) }?)
}

impl Region {
    fn export(&mut self) -> Result<Arc<File>> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        // SAFETY: the name is a C string, and a descriptor that comes back is ours alone.
        let file = unsafe {
            match libc::memfd_create(c"cuda_sim".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(Error::last_os_error().into()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        file.set_len(self.span.size as u64)?;
        let mut shared = map(&file)?;
        let pages =
            self.mapping.iter().flat_map(|old| old.chunks(4096)).zip(shared.chunks_mut(4096));
        for (old, new) in pages.filter(|(old, _)| **old != [0; 4096]) {
            new.copy_from_slice(old);
        }
        self.span.bytes = shared.as_mut_ptr();
        self.mapping = Some(shared);
        Ok(self.file.insert(Arc::new(file)).clone())
    }

    /// Reports a violation if this block, which is being freed, is open elsewhere.
    pub(super) fn report_importers(&self, controls: &mut Controls) {
        let lock =
            self.file.as_ref().and_then(|file| lock(file, libc::F_GETLK, libc::F_WRLCK).ok());
        if let Some(lock) = lock.filter(|lock| i32::from(lock.l_type) != libc::F_UNLCK) {
            let start = self.span.start;
            let process = lock.l_pid;
            controls.report(format!("{start:#x} was freed while process {process} had it open"));
        }
    }
}

exports!(
    /// As on a real GPU, an address inside a block exports the whole block.
    fn cuIpcGetMemHandle(d: _, handle: Out<IpcHandle>, address: u64) {
        d.current()?;
        let start = d.memory.at(address).map_or(address, |region| region.span.start);
        let region = d.memory.starting(start, MemoryKind::Device)?;
        let file = region.export()?;
        let size = region.span.size;
        let process = std::process::id().into();
        let descriptor = file.as_raw_fd() as u64;
        let words =
            [MAGIC, process, descriptor, file.metadata()?.ino(), region.gpu as u64, 0, 0, 0];
        *out(handle)? = IpcHandle(words.map(u64::to_le_bytes));
        if !size.is_multiple_of(GRANULE) {
            d.controls.report(format!(
                "exporting {size} bytes, not a multiple of 2 MiB, exposes other blocks"
            ));
        }
    }

    fn cuIpcOpenMemHandle_v2(d: _, address: Out<u64>, handle: IpcHandle, flags: u32) {
        let gpu = d.current()?;
        let address = out(address)?;
        d.forbid_in_capture()?;
        let [magic, process, descriptor, inode, home, ..] = handle.0.map(u64::from_le_bytes);
        let home = home as usize;
        require!(magic == MAGIC && home < d.contexts.len(), INVALID_VALUE, "not an IPC handle");
        require!(flags <= LAZY_PEER_ACCESS, INVALID_VALUE, "unknown flags {flags:#x}");
        require!(
            process != u64::from(std::process::id()),
            INVALID_CONTEXT,
            "this process is the exporter"
        );
        let may_peer = flags == LAZY_PEER_ACCESS || d.contexts[gpu].peers[home];
        if home != gpu && !(can_reach(gpu, home) && may_peer) {
            return Err(PEER_ACCESS_UNSUPPORTED.into());
        }
        let is_it = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == inode);
        let mut file = None;
        for region in d.memory.regions.values_mut().filter(|r| r.file.as_deref().is_some_and(is_it))
        {
            if region.gpu == gpu {
                region.opens += 1;
                *address = region.span.start;
                return Ok(());
            }
            // Closing a second descriptor would drop the lock of the first.
            file.clone_from(&region.file);
        }
        // The block may be freed, or its exporter dead, and the descriptor another file's by now.
        let path = format!("/proc/{process}/fd/{descriptor}");
        let file = file.or_else(|| {
            std::fs::metadata(&path).ok().filter(|metadata| metadata.ino() == inode)?;
            File::options().read(true).write(true).open(path).ok().filter(is_it).map(Arc::new)
        });
        let file = file.ok_or(INVALID_HANDLE)?;
        lock(&file, libc::F_SETLK, libc::F_RDLCK)?;
        let mapping = map(&file)?;
        let start = Some(d.memory.reserve(mapping.len()));
        let region = Region::owning(MemoryKind::Imported, gpu, start, mapping);
        *address = d.memory.insert(Region { home, file: Some(file), opens: 1, ..region });
        d.contexts[gpu].peers[home] |= home != gpu;
    }

    /// Waits for nothing: queued work that uses the memory faults.
    fn cuIpcCloseMemHandle(d: _, address: u64) {
        let gpu = d.current()?;
        d.forbid_in_capture()?;
        let region = d.memory.starting(address, MemoryKind::Imported)?;
        require!(region.gpu == gpu, INVALID_CONTEXT, "{address:#x} was opened in another context");
        region.opens -= 1;
        if region.opens == 0 {
            d.memory.regions.remove(&address);
        }
    }
);
