//! Thirty-two threads. Each has its own place in the code, and those that are furthest behind run
//! together, which joins them again after a branch.

use super::spaces::Spaces;
use crate::error::{Error, Result, violation};
use crate::ptx::{Instruction, Lanes, Operation, Register, SINK, each};

/// The loops that lanes may run before others get a turn, so that spinning on a lock ends.
const LOOPS_PER_TURN: u32 = 256;
/// `%ctaid.x`, which `.y` and `.z` follow.
const BLOCK_INDEX: Register = SINK + 7;

pub struct Warp<'a> {
    pub code: &'a [Instruction],
    pub registers: Vec<Lanes>,
    /// The index in the block of lane 0's thread.
    pub first: usize,
    /// Each lane's next instruction. A lane that waits stays on the one that it waits in.
    pub next: [usize; 32],
    pub alive: u32,
    pub at_barrier: u32,
    pub at_collective: u32,
    pub instructions: u64,
    loops: u32,
}

/// The mask of the lanes for which something holds.
pub fn lanes_where(holds: impl Fn(usize) -> bool) -> u32 {
    (0..32).fold(0, |mask, lane| mask | u32::from(holds(lane)) << lane)
}

impl<'a> Warp<'a> {
    pub fn new(code: &'a [Instruction], registers: Vec<Lanes>, first: usize) -> Self {
        let (alive, at_barrier, at_collective, instructions, loops) = Default::default();
        let next = [0; 32];
        Warp { code, registers, first, next, alive, at_barrier, at_collective, instructions, loops }
    }

    pub fn start(&mut self, block: [u64; 3], threads: usize) {
        self.registers[BLOCK_INDEX..][..3].copy_from_slice(&block.map(|index| [index; 32]));
        self.next = [0; 32];
        self.alive = lanes_where(|lane| self.first + lane < threads);
    }

    pub fn ready(&self) -> u32 {
        self.alive & !self.at_barrier & !self.at_collective
    }

    /// The lanes in which a predicate is true.
    pub fn truths(&self, predicate: Register) -> u32 {
        let values = &self.registers[predicate];
        lanes_where(|lane| values[lane] & 1 == 1)
    }

    /// Says where an error arose.
    pub fn blame(&self, mut error: Error, place: usize, lane: usize) -> Error {
        let thread = self.first + lane;
        let line = self.code[place].line;
        error.violation =
            error.violation.map(|why| format!("thread {thread}, PTX line {line}: {why}"));
        error
    }

    /// Runs until every lane has left, waits, or has used up its turn.
    pub fn take_turn(&mut self, spaces: &mut Spaces) -> Result {
        let mut resting = 0;
        loop {
            let ready = self.ready() & !resting;
            let lowest = |lanes| each(lanes).map(|lane| self.next[lane]).min();
            let Some(place) = lowest(ready) else { return Ok(()) };
            let group = ready & lanes_where(|lane| self.next[lane] == place);
            let others = lowest(ready & !group).unwrap_or(usize::MAX);
            self.advance(group, place, others, spaces)?;
            self.finish_collectives(&mut spaces.races)?;
            if self.loops >= LOOPS_PER_TURN {
                self.loops = 0;
                resting |= group;
            }
        }
    }

    /// Runs a group of lanes until it splits, waits, or gets as far as the `others`.
    fn advance(
        &mut self,
        group: u32,
        mut place: usize,
        others: usize,
        spaces: &mut Spaces,
    ) -> Result {
        // The lanes that do not go on to `place` in the end, and where they go.
        let mut parted = (0, 0);
        while place < others && parted.0 == 0 && self.loops < LOOPS_PER_TURN {
            let Instruction { operation, guard, .. } = &self.code[place];
            let active = match *guard {
                None => group,
                Some((predicate, true)) => group & self.truths(predicate),
                Some((predicate, false)) => group & !self.truths(predicate),
            };
            self.instructions += u64::from(group.count_ones());
            match operation {
                _ if active == 0 => {}
                Operation::Compute(function, operands) => {
                    function(&mut self.registers, operands, active)
                }
                Operation::Memory(access) => spaces
                    .access(access, &mut self.registers, active, self.first)
                    .map_err(|(lane, error)| self.blame(error, place, lane))?,
                &Operation::Branch(target) => {
                    self.loops += u32::from(target <= place);
                    if active == group {
                        place = target;
                        continue;
                    }
                    parted = (active, target);
                }
                Operation::Collective(_) => {
                    self.at_collective |= active;
                    parted = (active, place);
                }
                Operation::Barrier(_) => {
                    self.at_barrier |= active;
                    parted = (active, place);
                }
                Operation::Exit => {
                    self.alive &= !active;
                    parted = (active, place);
                }
                &Operation::ActiveMask(result) => {
                    each(active).for_each(|lane| self.registers[result][lane] = active.into());
                }
                Operation::Trap => {
                    let lane = active.trailing_zeros() as usize;
                    return Err(self.blame(violation!(LAUNCH_FAILED, "trap"), place, lane));
                }
            }
            place += 1;
        }
        each(group & !parted.0).for_each(|lane| self.next[lane] = place);
        each(parted.0).for_each(|lane| self.next[lane] = parted.1);
        Ok(())
    }
}
