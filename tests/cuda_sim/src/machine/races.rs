//! Finds accesses to shared memory that conflict with no barrier between them, whichever ran first.

use crate::error::{Result, violation};
use crate::ptx::each;

#[derive(Clone, Copy, Default)]
struct Timestamp {
    time: u32,
    thread: u16,
    strong: bool,
}

/// The last write to a cell, and two of the reads. Forgetting others can hide a race, but cannot
/// invent one.
#[derive(Clone, Copy, Default)]
struct ShadowCell {
    write: Timestamp,
    read: Timestamp,
    other_read: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AccessKind {
    Read,
    Write,
    /// A write of what was there already, as when many threads raise one flag.
    Rewrite,
}

pub struct Races {
    cells: Vec<ShadowCell>,
    /// The logarithm of a cell's size: that of the kernel's narrowest access.
    shift: u32,
    /// Ticks at every barrier of either kind.
    now: u32,
    last_barrier: u32,
    /// For each thread and each lane of its warp: accesses before this time are ordered before it.
    met: Vec<[u32; 32]>,
}

impl Races {
    pub fn new(bytes: usize, cell: usize, threads: usize) -> Self {
        let cells = vec![ShadowCell::default(); bytes.div_ceil(cell)];
        let met = vec![[0; 32]; threads];
        Races { cells, shift: cell.ilog2(), now: 0, last_barrier: 0, met }
    }

    pub fn barrier(&mut self) {
        self.now += 1;
        self.last_barrier = self.now;
    }

    pub fn warp_barrier(&mut self, first: usize, lanes: u32) {
        self.now += 1;
        let mut joined = [0; 32];
        for lane in each(lanes) {
            joined = std::array::from_fn(|other| joined[other].max(self.met[first + lane][other]));
            joined[lane] = self.now;
        }
        each(lanes).for_each(|lane| self.met[first + lane] = joined);
    }

    #[inline]
    pub fn touch(
        &mut self,
        offset: usize,
        size: usize,
        thread: usize,
        how: AccessKind,
        strong: bool,
    ) -> Result {
        let me = Timestamp { time: self.now, thread: thread as u16, strong };
        let last_barrier = self.last_barrier;
        let met = &self.met[thread];
        let recent = |stamp: Timestamp| stamp.time >= last_barrier && stamp.thread != me.thread;
        let same_warp = |stamp: Timestamp| stamp.thread / 32 == me.thread / 32;
        let check = |stamp: Timestamp, did: &str| {
            let ordered = || same_warp(stamp) && stamp.time < met[usize::from(stamp.thread % 32)];
            if !recent(stamp) || strong && stamp.strong || ordered() {
                return Ok(());
            }
            Err(race(offset, stamp.thread, did))
        };
        for cell in &mut self.cells[offset >> self.shift..(offset + size) >> self.shift] {
            if how != AccessKind::Rewrite {
                check(cell.write, "wrote")?;
            }
            if how == AccessKind::Read {
                if recent(cell.read) && !(same_warp(cell.read) && recent(cell.other_read)) {
                    cell.other_read = cell.read;
                }
                cell.read = me;
            } else {
                check(cell.read, "read")?;
                check(cell.other_read, "read")?;
                cell.write = me;
            }
        }
        Ok(())
    }
}

#[cold]
fn race(offset: usize, other: u16, did: &str) -> crate::error::Error {
    violation!(
        LAUNCH_FAILED,
        "race on shared byte {offset}: thread {other} {did} it, with no barrier since"
    )
}
