//! The memory that a block sees, with every access checked.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::Launch;
use super::races::{AccessKind, Races};
use super::traffic::TrafficMeter;
use crate::error::{Error, Result, require};
use crate::ptx::{Access, DYNAMIC_SHARED, Effect, Lanes, Operation, Space, each};

/// Fills memory that nobody has written. As a float it is a NaN, and as an index far too large.
pub const POISON: u8 = 0xff;

/// Addresses, and the bytes that stand behind them for as long as the launch runs. The bytes are
/// aligned as the addresses are, up to 8.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub size: usize,
    pub bytes: *mut u8,
    pub writable: bool,
}

impl Span {
    fn over(start: u64, words: &mut [u64], skip: usize, size: usize) -> Span {
        Span {
            start,
            size,
            bytes: words.as_mut_ptr().cast::<u8>().wrapping_add(skip),
            writable: true,
        }
    }

    fn reading(start: u64, bytes: &[u8]) -> Span {
        Span { start, size: bytes.len(), bytes: bytes.as_ptr().cast_mut(), writable: false }
    }

    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size as u64
    }
}

/// Finds the global memory at an address and whether it is the host's, or says why the kernel may
/// not touch it.
pub type Lookup<'a> = &'a dyn Fn(u64) -> Result<(Span, bool)>;

pub struct Spaces<'a> {
    launch: &'a Launch,
    lookup: Lookup<'a>,
    /// What the last lookup gave.
    global: Span,
    global_is_on_host: bool,
    /// The static part, then the dynamic one.
    shared: Vec<u64>,
    local: Vec<u64>,
    pub races: Races,
    pub meter: TrafficMeter,
}

impl<'a> Spaces<'a> {
    pub fn new(launch: &'a Launch, threads: usize, lookup: Lookup<'a>) -> Self {
        let kernel = &launch.kernel;
        let shared = kernel.shared_bytes.next_multiple_of(16) + launch.dynamic_shared;
        let widths = kernel.code.iter().filter_map(|instruction| match &instruction.operation {
            Operation::Memory(access) if matches!(access.space, Space::Shared | Space::Generic) => {
                Some(access.element.bytes())
            }
            _ => None,
        });
        Spaces {
            launch,
            lookup,
            global: Span::reading(0, &[]),
            global_is_on_host: false,
            meter: TrafficMeter::new(),
            shared: vec![0; shared.div_ceil(8)],
            local: vec![0; kernel.local_bytes.div_ceil(8) * threads],
            races: Races::new(shared, widths.min().unwrap_or(8), threads),
        }
    }

    pub fn start_block(&mut self) {
        self.shared.fill(u64::from_ne_bytes([POISON; 8]));
        self.local.fill(u64::from_ne_bytes([POISON; 8]));
        self.races.barrier();
    }

    /// Makes one access for each active lane. An error comes with its lane.
    pub fn access(
        &mut self,
        access: &Access,
        registers: &mut [Lanes],
        active: u32,
        first: usize,
    ) -> std::result::Result<(), (usize, Error)> {
        each(active).try_for_each(|lane| {
            match access.element.bytes() {
                1 => self.transfer::<1>(access, registers, lane, first + lane),
                2 => self.transfer::<2>(access, registers, lane, first + lane),
                4 => self.transfer::<4>(access, registers, lane, first + lane),
                _ => self.transfer::<8>(access, registers, lane, first + lane),
            }
            .map_err(|error| (lane, error))
        })?;
        self.meter.end_request();
        Ok(())
    }

    #[inline(always)]
    fn transfer<const N: usize>(
        &mut self,
        access: &Access,
        registers: &mut [Lanes],
        lane: usize,
        thread: usize,
    ) -> Result {
        let address = registers[access.base][lane].wrapping_add(access.offset);
        let (space, address) = match access.space {
            Space::Generic => (Space::of(address), address - Space::of(address).window()),
            // `__device__` variables are kept with the constants.
            Space::Global if Space::of(address) == Space::Constant => {
                (Space::Constant, address - Space::Constant.window())
            }
            Space::Global => (Space::Global, address),
            narrow => (narrow, u64::from(address as u32)),
        };
        let size = if let Effect::Atomic(_) = access.effect { N } else { N * access.data.len() };
        let writes = !matches!(access.effect, Effect::Load);
        let bytes = self.locate(space, address, size, thread, writes)?;
        let cells = access
            .data
            .iter()
            .enumerate()
            .map(|(i, &register)| (register, bytes.cast::<[u8; N]>().wrapping_add(i)));
        let touch = match &access.effect {
            Effect::Load => {
                for (register, cell) in cells {
                    let mut value = [0; 8];
                    // SAFETY: `locate` found `size` readable bytes.
                    value[..N].copy_from_slice(&unsafe { cell.read() });
                    registers[register][lane] = access.element.extend(u64::from_le_bytes(value));
                }
                AccessKind::Read
            }
            Effect::Store => {
                let mut changed = false;
                for (register, cell) in cells {
                    let value = std::array::from_fn(|i| registers[register][lane].to_le_bytes()[i]);
                    // SAFETY: `locate` found `size` writable bytes.
                    changed |= unsafe { cell.replace(value) } != value;
                }
                if changed { AccessKind::Write } else { AccessKind::Rewrite }
            }
            Effect::Atomic(update) => {
                let b = registers[access.data[1]][lane];
                let c = registers[access.data[2]][lane];
                // The host, or another process, may be at the same cell.
                let (Ok(old) | Err(old)) = if N == 4 {
                    // SAFETY: `locate` found four writable bytes, aligned to four.
                    let cell = unsafe { AtomicU32::from_ptr(bytes.cast()) };
                    let new = |old: u32| Some(update(old.into(), b, c) as u32);
                    cell.fetch_update(SeqCst, SeqCst, new).map(u64::from).map_err(u64::from)
                } else {
                    // SAFETY: no atomic is narrower, so `locate` found eight, aligned to eight.
                    let cell = unsafe { AtomicU64::from_ptr(bytes.cast()) };
                    cell.fetch_update(SeqCst, SeqCst, |old| Some(update(old, b, c)))
                };
                registers[access.data[0]][lane] = old;
                AccessKind::Write
            }
        };
        if matches!(space, Space::Global | Space::Generic) {
            self.meter.touch(address);
            if self.global_is_on_host {
                let reads = !matches!(access.effect, Effect::Store);
                self.meter.traffic.host_bytes_read += u64::from(reads) * size as u64;
                self.meter.traffic.host_bytes_written += u64::from(writes) * size as u64;
            }
        }
        if space == Space::Shared {
            let offset = bytes.addr() - self.shared.as_ptr().addr();
            self.races.touch(offset, size, thread, touch, access.strong)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn locate(
        &mut self,
        space: Space,
        address: u64,
        size: usize,
        thread: usize,
        writes: bool,
    ) -> Result<*mut u8> {
        let Launch { kernel, parameters, dynamic_shared, .. } = self.launch;
        let span = match space {
            Space::Global | Space::Generic => {
                if !self.global.holds(address) {
                    (self.global, self.global_is_on_host) = (self.lookup)(address)?;
                }
                self.global
            }
            Space::Shared if address < DYNAMIC_SHARED => {
                Span::over(0, &mut self.shared, 0, kernel.shared_bytes)
            }
            Space::Shared => {
                let skip = kernel.shared_bytes.next_multiple_of(16);
                Span::over(DYNAMIC_SHARED, &mut self.shared, skip, *dynamic_shared)
            }
            Space::Local => {
                let skip = kernel.local_bytes.next_multiple_of(8) * thread;
                Span::over(0, &mut self.local, skip, kernel.local_bytes)
            }
            Space::Parameter => Span::reading(0, parameters),
            Space::Constant => Span::reading(0, &kernel.constants),
        };
        let offset = (address - span.start) as usize;
        let limit = span.size;
        require!(
            offset + size <= limit,
            ILLEGAL_ADDRESS,
            "overrun: {size} bytes at offset {offset} of {limit} bytes of {space:?} memory"
        );
        require!(
            address & (size as u64 - 1) == 0,
            MISALIGNED_ADDRESS,
            "misaligned: {size} bytes at {space:?} address {address:#x}"
        );
        require!(
            span.writable || !writes,
            ILLEGAL_ADDRESS,
            "a write to read-only {space:?} address {address:#x}"
        );
        Ok(span.bytes.wrapping_add(offset))
    }
}
