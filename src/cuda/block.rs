//! A piece of GPU memory that holds rows: ours, the caller's, or another process's.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use once_cell::race::OnceBox;

use super::driver::{IpcHandle, cuda};
use super::gpu::{Context, Gpu};
use super::memory::{DeviceMemory, POINTER_DEVICE_POINTER};
use crate::error::{Error, Kind, Result};
use crate::host::fork::ProcessLocal;
use crate::host::lease::{Hold, Lease};

/// Exporting a block of any other size would expose its neighbours too.
const IPC_GRANULE: usize = 2 << 20;
const LAZY_PEER_ACCESS: u32 = 1;

/// What another process needs to open a block.
pub(crate) struct Ticket {
    pub(crate) cuda: [u8; 64],
    pub(crate) lease: Lease,
}

struct Allocation {
    /// Before `memory`, so that the lease falls before the memory goes.
    export: OnceBox<(Ticket, Hold)>,
    memory: DeviceMemory,
}

#[derive(Default)]
struct Exported {
    /// Every exported allocation, by the token of its lease.
    all: HashMap<u128, Arc<Allocation>>,
    /// The tokens of those that this process has let go of, and that wait for their importers.
    waiting: HashSet<u128>,
}

static EXPORTED: ProcessLocal<Mutex<Exported>> = ProcessLocal::new();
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

impl Exported {
    /// Removes the allocation if nobody uses it, or has it wait if only importers do. Drop the
    /// result without the lock, since freeing waits for the GPU.
    fn withdraw(&mut self, token: u128) -> Option<(Arc<Allocation>, Hold)> {
        let unused = self.all.get(&token).filter(|own| Arc::strong_count(own) == 1)?;
        let Some(hold) = unused.export.get()?.0.lease.withdraw() else {
            self.waiting.insert(token);
            ANY_WAITING.store(true, Ordering::Relaxed);
            return None;
        };
        Some((self.all.remove(&token)?, hold))
    }
}

/// What one process has of another's block.
#[derive(Default)]
struct Opened {
    addresses: Vec<(&'static Gpu, u64)>,
    hold: Option<Hold>,
    /// Why the driver last would not open it.
    refusal: Option<Error>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        for (gpu, address) in &self.addresses {
            if let Ok(context) = gpu.enter() {
                // SAFETY: we opened it in this context, and its readers have been waited for.
                unsafe { (context.driver.cuIpcCloseMemHandle)(*address) };
            }
        }
    }
}

enum Source {
    Own(Arc<Allocation>),
    Borrowed {
        gpu: &'static Gpu,
        address: u64,
        _lender: Arc<dyn Send + Sync>,
    },
    Imported {
        ticket: Ticket,
        opened: ProcessLocal<Mutex<Opened>>,
    },
    /// Its exporter had freed it, or died, before the import.
    Gone,
}

/// Whoever queues work on a block waits for that work before dropping the block.
pub(crate) struct Block {
    source: Source,
    /// Of the GPU that holds it.
    pub(crate) uuid: [u8; 16],
    pub(crate) len: usize,
}

impl Block {
    /// A new block, and its address on the current GPU.
    pub(crate) fn new(context: &Context, len: usize) -> Result<(Self, u64)> {
        reclaim();
        let memory = context.allocate(len.max(1).next_multiple_of(IPC_GRANULE), "rows")?;
        let address = memory.address;
        let source = Source::Own(Arc::new(Allocation { export: OnceBox::new(), memory }));
        Ok((Self { source, uuid: context.uuid, len }, address))
    }

    pub(crate) fn borrow(
        gpu: &'static Gpu,
        address: u64,
        len: usize,
        lender: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { source: Source::Borrowed { gpu, address, _lender: lender }, uuid: gpu.uuid, len }
    }

    /// Takes a lease on an exported block, without calling CUDA.
    pub(crate) fn import(ticket: Option<Ticket>, uuid: [u8; 16], len: usize) -> Result<Self> {
        let Some(ticket) = ticket else { return Ok(Self { source: Source::Gone, uuid, len }) };
        // CUDA refuses to open a handle in the process that made it.
        if let Some(own) = EXPORTED.lock().all.get(&ticket.lease.0.token()) {
            return Ok(Self {
                source: Source::Own(own.clone()),
                uuid,
                len: len.min(own.memory.len),
            });
        }
        let Some(hold) = ticket.lease.take()? else { return Self::import(None, uuid, len) };
        let opened = ProcessLocal::<Mutex<Opened>>::new();
        opened.lock().hold = Some(hold);
        Ok(Self { source: Source::Imported { ticket, opened }, uuid, len })
    }

    /// The ticket to pass on, which for an imported block is the original one. `None` for a block
    /// that is gone, or is borrowed and so may lie inside a larger one.
    pub(crate) fn export(&self) -> Result<Option<&Ticket>> {
        let own = match &self.source {
            Source::Own(own) => own,
            Source::Imported { ticket, .. } => return Ok(Some(ticket)),
            Source::Borrowed { .. } | Source::Gone => return Ok(None),
        };
        let mut exported = EXPORTED.lock();
        let (ticket, _) = own.export.get_or_try_init(|| {
            let (context, mut handle) = (own.memory.gpu.enter()?, IpcHandle([0; 64]));
            // SAFETY: the output is a live local.
            unsafe { cuda!(context.driver, cuIpcGetMemHandle(&mut handle, own.memory.address))? };
            let (lease, hold) = Lease::offer()?;
            exported.all.insert(lease.0.token(), own.clone());
            Result::Ok(Box::new((Ticket { cuda: handle.0, lease }, hold)))
        })?;
        Ok(Some(ticket))
    }

    /// The addresses of a block that is the caller's.
    pub(crate) fn lent_span(&self) -> Option<std::ops::Range<u64>> {
        let Source::Borrowed { address, .. } = self.source else { return None };
        Some(address..address + self.len as u64)
    }

    /// False once its exporter is known to have died.
    pub(crate) fn is_alive(&self) -> bool {
        match &self.source {
            Source::Imported { ticket, .. } => ticket.lease.stands(),
            source => !matches!(source, Source::Gone),
        }
    }

    /// The driver's reason for the latest `None` from [`Self::address`], if it gave one.
    pub(crate) fn refusal(&self) -> Option<Error> {
        let Source::Imported { opened, .. } = &self.source else { return None };
        opened.lock().refusal.clone()
    }

    /// Where the current GPU's kernels can read the block, if they can.
    pub(crate) fn address(&self, context: &Context) -> Result<Option<u64>> {
        match &self.source {
            Source::Own(own) => Ok(context.reach(own.memory.gpu)?.then_some(own.memory.address)),
            // Peer access does not cover memory from a pool or from a virtual mapping.
            &Source::Borrowed { gpu, address, .. } => match context.reach(gpu)? {
                true => context.pointer_fact(POINTER_DEVICE_POINTER, address),
                false => Ok(None),
            },
            Source::Imported { ticket, opened } => opened.lock().address(context, ticket),
            Source::Gone => Ok(None),
        }
    }
}

impl Opened {
    fn address(&mut self, context: &Context, ticket: &Ticket) -> Result<Option<u64>> {
        if self.hold.is_none() {
            // A forked child needs a lease of its own.
            self.hold = ticket.lease.take()?;
        }
        if self.hold.is_none() || !ticket.lease.stands() {
            return Ok(None);
        }
        if let Some(open) = self.addresses.iter().find(|open| open.0.ordinal == context.ordinal) {
            return Ok(Some(open.1));
        }
        let (mut address, handle) = (0, IpcHandle(ticket.cuda));
        // SAFETY: the output is a live local.
        match unsafe {
            cuda!(context.driver, cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_PEER_ACCESS))
        } {
            Ok(()) => self.addresses.push((context.gpu, address)),
            // Drivers differ in what they answer for a GPU that is hidden or is no peer.
            Err(error) if error.kind == Kind::Device => {
                self.refusal = Some(error);
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
        Ok(Some(address))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Source::Own(own) = std::mem::replace(&mut self.source, Source::Gone) {
            let token = own.export.get().map(|export| export.0.lease.0.token());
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
