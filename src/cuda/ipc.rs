//! GPU memory that holds rows: ours, the caller's, or another process's through CUDA IPC.
//!
//! Freeing memory that an importer has open is undefined, and CUDA does not say who has it open. So
//! each export comes with a [`Lease`]. Memory that we let go of while an importer has the lease
//! waits in a registry, until [`reclaim`] finds the lease free.
//!
//! A forked child imports and drops such memory too, so the locks here are `std`'s.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
use cudarc::driver::sys::CUipcMemHandle;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
use once_cell::race::OnceBox;

use super::context::PrimaryContext;
use super::driver::cuda;
use super::gpu::Context;
use super::memory::DeviceMemory;
use crate::error::{Error, ErrorKind, Result};
use crate::host::fork::ProcessLocal;
use crate::host::lease::{FileLock, Lease};

/// Exporting an allocation of any other size would expose its neighbours too.
const IPC_GRANULE: usize = 2 << 20;

/// What another process needs to open an allocation.
pub(crate) struct IpcMemHandle {
    pub(crate) cuda: [u8; 64],
    pub(crate) lease: Lease,
}

struct OwnAllocation {
    /// Before `memory`, so that the lease falls before the memory goes.
    export: OnceBox<(IpcMemHandle, FileLock)>,
    memory: DeviceMemory,
}

#[derive(Default)]
struct ExportRegistry {
    /// Every exported allocation, by the token of its lease.
    all: HashMap<u128, Arc<OwnAllocation>>,
    /// The tokens of those that this process has let go of, and that wait for their importers.
    waiting: HashSet<u128>,
}

static EXPORTED: ProcessLocal<Mutex<ExportRegistry>> = ProcessLocal::new();
static ANY_WAITING: AtomicBool = AtomicBool::new(false);

/// Frees the exported memory that we have let go of and no importer holds any more.
pub(crate) fn reclaim() {
    if !ANY_WAITING.load(Ordering::Relaxed) {
        return;
    }
    let mut exported = EXPORTED.lock();
    let waiting = std::mem::take(&mut exported.waiting);
    let freed = Vec::from_iter(waiting.into_iter().filter_map(|token| exported.withdraw(token)));
    ANY_WAITING.store(!exported.waiting.is_empty(), Ordering::Relaxed);
    drop(exported);
    drop(freed);
}

impl ExportRegistry {
    /// Removes the allocation if nobody uses it, or has it wait if only importers do. Drop the
    /// result without the lock, since freeing waits for the GPU.
    fn withdraw(&mut self, token: u128) -> Option<(Arc<OwnAllocation>, FileLock)> {
        let unused = self.all.get(&token).filter(|own| Arc::strong_count(own) == 1)?;
        let (handle, _) = unused.export.get()?;
        let Some(file_lock) = handle.lease.withdraw() else {
            self.waiting.insert(token);
            ANY_WAITING.store(true, Ordering::Relaxed);
            return None;
        };
        Some((self.all.remove(&token)?, file_lock))
    }
}

/// What one process has of another's allocation.
#[derive(Default)]
struct ImportedMappings {
    addresses: Vec<(&'static PrimaryContext, u64)>,
    file_lock: Option<FileLock>,
    /// Why the driver last would not open it.
    refusal: Option<Error>,
}

impl Drop for ImportedMappings {
    fn drop(&mut self) {
        for (gpu, address) in &self.addresses {
            if let Ok(context) = gpu.push() {
                // SAFETY: we opened it in this context, and its readers have been waited for.
                unsafe { (context.driver.cuIpcCloseMemHandle)(*address) };
            }
        }
    }
}

enum Ownership {
    Own(Arc<OwnAllocation>),
    Borrowed {
        gpu: &'static PrimaryContext,
        address: u64,
        _lender: Arc<dyn Send + Sync>,
    },
    Imported {
        handle: IpcMemHandle,
        opened: ProcessLocal<Mutex<ImportedMappings>>,
    },
    /// Its exporter had freed it, or died, before the import.
    Gone,
}

/// Whoever queues work on an allocation waits for that work before dropping the allocation.
pub(crate) struct IpcAllocation {
    ownership: Ownership,
    /// Of the GPU that holds it.
    pub(crate) uuid: [u8; 16],
    pub(crate) len: usize,
}

impl IpcAllocation {
    /// A new allocation, and its address on the current GPU.
    pub(crate) fn new(context: &Context, len: usize) -> Result<(Self, u64)> {
        reclaim();
        let memory = context.allocate(len.max(1).next_multiple_of(IPC_GRANULE), "rows")?;
        let address = memory.address;
        let ownership = Ownership::Own(Arc::new(OwnAllocation { export: OnceBox::new(), memory }));
        Ok((Self { ownership, uuid: context.uuid, len }, address))
    }

    pub(crate) fn borrow(
        gpu: &'static PrimaryContext,
        address: u64,
        len: usize,
        lender: Arc<dyn Send + Sync>,
    ) -> Self {
        Self {
            ownership: Ownership::Borrowed { gpu, address, _lender: lender },
            uuid: gpu.uuid,
            len,
        }
    }

    /// Takes a lease on an exported allocation, without calling CUDA.
    pub(crate) fn import(handle: Option<IpcMemHandle>, uuid: [u8; 16], len: usize) -> Result<Self> {
        let Some(handle) = handle else {
            return Ok(Self { ownership: Ownership::Gone, uuid, len });
        };
        // CUDA refuses to open a handle in the process that made it.
        if let Some(own) = EXPORTED.lock().all.get(&handle.lease.0.token()) {
            return Ok(Self {
                ownership: Ownership::Own(own.clone()),
                uuid,
                len: len.min(own.memory.len),
            });
        }
        let Some(file_lock) = handle.lease.take()? else { return Self::import(None, uuid, len) };
        let opened = ProcessLocal::<Mutex<ImportedMappings>>::new();
        opened.lock().file_lock = Some(file_lock);
        Ok(Self { ownership: Ownership::Imported { handle, opened }, uuid, len })
    }

    /// The handle to pass on, which for an imported allocation is the original one. `None` for
    /// one that is gone, or is borrowed and so may lie inside a larger one.
    pub(crate) fn export(&self) -> Result<Option<&IpcMemHandle>> {
        let own = match &self.ownership {
            Ownership::Own(own) => own,
            Ownership::Imported { handle, .. } => return Ok(Some(handle)),
            Ownership::Borrowed { .. } | Ownership::Gone => return Ok(None),
        };
        let mut exported = EXPORTED.lock();
        let (handle, _) = own.export.get_or_try_init(|| {
            let context = own.memory.primary.push()?;
            let mut raw = CUipcMemHandle { reserved: [0; 64] };
            // SAFETY: the output is a live local.
            unsafe { cuda!(context.driver, cuIpcGetMemHandle(&mut raw, own.memory.address))? };
            let (lease, file_lock) = Lease::offer()?;
            exported.all.insert(lease.0.token(), own.clone());
            Result::Ok(Box::new((
                IpcMemHandle { cuda: bytemuck::cast(raw.reserved), lease },
                file_lock,
            )))
        })?;
        Ok(Some(handle))
    }

    /// The addresses of an allocation that is the caller's.
    pub(crate) fn lent_span(&self) -> Option<std::ops::Range<u64>> {
        let Ownership::Borrowed { address, .. } = self.ownership else { return None };
        Some(address..address + self.len as u64)
    }

    /// False once its exporter is known to have died.
    pub(crate) fn is_alive(&self) -> bool {
        match &self.ownership {
            Ownership::Imported { handle, .. } => handle.lease.stands(),
            ownership => !matches!(ownership, Ownership::Gone),
        }
    }

    /// The driver's reason for the latest `None` from [`Self::address`], if it gave one.
    pub(crate) fn refusal(&self) -> Option<Error> {
        let Ownership::Imported { opened, .. } = &self.ownership else { return None };
        opened.lock().refusal.clone()
    }

    /// Where the current GPU's kernels can read the allocation, if they can.
    pub(crate) fn address(&self, context: &Context) -> Result<Option<u64>> {
        match &self.ownership {
            Ownership::Own(own) => {
                Ok(context.enable_peer_access(own.memory.primary)?.then_some(own.memory.address))
            }
            // Peer access does not cover memory from a pool or from a virtual mapping.
            &Ownership::Borrowed { gpu, address, .. } => {
                if !context.enable_peer_access(gpu)? {
                    return Ok(None);
                }
                context.pointer_attribute(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
            }
            Ownership::Imported { handle, opened } => opened.lock().address(context, handle),
            Ownership::Gone => Ok(None),
        }
    }
}

impl ImportedMappings {
    fn address(&mut self, context: &Context, handle: &IpcMemHandle) -> Result<Option<u64>> {
        if self.file_lock.is_none() {
            // A forked child needs a lease of its own.
            self.file_lock = handle.lease.take()?;
        }
        if self.file_lock.is_none() || !handle.lease.stands() {
            return Ok(None);
        }
        let open = self.addresses.iter().find(|(gpu, _)| gpu.ordinal == context.ordinal);
        if let Some(&(_, address)) = open {
            return Ok(Some(address));
        }
        let raw = CUipcMemHandle { reserved: bytemuck::cast(handle.cuda) };
        let flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the output is a live local.
        match unsafe { cuda!(context.driver, cuIpcOpenMemHandle_v2(&mut address, raw, flags)) } {
            Ok(()) => self.addresses.push((context.primary, address)),
            // Drivers differ in what they answer for a GPU that is hidden or is no peer.
            Err(error) if error.kind == ErrorKind::Device => {
                self.refusal = Some(error);
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
        Ok(Some(address))
    }
}

impl Drop for IpcAllocation {
    fn drop(&mut self) {
        if let Ownership::Own(own) = std::mem::replace(&mut self.ownership, Ownership::Gone) {
            let token = own.export.get().map(|(handle, _)| handle.lease.0.token());
            drop(own);
            if let Some(token) = token {
                let mut exported = EXPORTED.lock();
                let freed = exported.withdraw(token);
                drop(exported);
                drop(freed);
            }
        }
    }
}
