//! Runs a kernel: block after block, and in a block each warp as far as it can go alone.

mod collective;
mod races;
mod spaces;
mod traffic;
mod warp;

use std::sync::Arc;

use crate::error::{Result, require};
use crate::ptx::{Kernel, Operation, SINK, SPECIAL, each};
use spaces::Spaces;
pub use spaces::{Lookup, POISON, Span};
pub use traffic::Traffic;
use warp::Warp;

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub parameters: Vec<u8>,
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

impl Launch {
    /// Returns the number of thread-instructions run, and the use of global memory.
    pub fn run(&self, lookup: Lookup) -> Result<(u64, Traffic)> {
        #[cfg(target_arch = "x86_64")]
        let _mode = DefaultFloatMode::enter();
        let threads = volume(self.block) as usize;
        let mut spaces = Spaces::new(self, threads, lookup);
        let mut warps: Vec<_> = (0..threads).step_by(32).map(|first| self.warp(first)).collect();
        // Backwards, so that a kernel that counts on the order of its blocks goes wrong.
        for index in (0..volume(self.grid)).rev() {
            let block = coordinates(index, self.grid);
            spaces.start_block();
            for warp in &mut warps {
                warp.start(block, threads);
            }
            self.run_block(&mut warps, &mut spaces).map_err(|mut error| {
                let name = &self.kernel.name;
                error.violation =
                    error.violation.map(|why| format!("{name}, block {block:?}: {why}"));
                error
            })?;
        }
        let instructions = warps.iter().map(|warp| warp.instructions).sum();
        Ok((instructions, spaces.meter.traffic))
    }

    fn warp(&self, first: usize) -> Warp<'_> {
        let mut registers = vec![[0; 32]; self.kernel.registers];
        for &(register, value) in &self.kernel.literals {
            registers[register] = [value; 32];
        }
        for lane in 0..32 {
            let thread = (first + lane) as u64;
            let values = [
                &coordinates(thread, self.block)[..],
                &self.block.map(u64::from),
                &[0; 3],
                &self.grid.map(u64::from),
                &[thread % 32, thread / 32, (1 << lane) - 1, self.dynamic_shared as u64, 32],
            ];
            let special = &mut registers[SINK + 1..][..SPECIAL.len()];
            for (register, &value) in special.iter_mut().zip(values.into_iter().flatten()) {
                register[lane] = value;
            }
        }
        Warp::new(&self.kernel.code, registers, first)
    }

    fn run_block(&self, warps: &mut [Warp], spaces: &mut Spaces) -> Result {
        while warps.iter().any(|warp| warp.alive != 0) {
            for warp in warps.iter_mut() {
                warp.take_turn(spaces)?;
            }
            if warps.iter().all(|warp| warp.ready() == 0) {
                self.pass_barrier(warps)?;
                spaces.races.barrier();
            }
        }
        Ok(())
    }

    /// No thread can move, so all that have not left must be at one barrier.
    fn pass_barrier(&self, warps: &mut [Warp]) -> Result {
        let code = &self.kernel.code;
        let mut places = warps.iter().flat_map(|warp| each(warp.alive).map(|lane| warp.next[lane]));
        let Some(place) = places.next() else { return Ok(()) };
        let other = places.find(|&other| other != place).unwrap_or(place);
        require!(
            other == place && warps.iter().all(|warp| warp.at_collective == 0),
            LAUNCH_FAILED,
            "deadlock: threads wait for one another at PTX lines {} and {}",
            code[place].line,
            code[other].line
        );
        if let Operation::Barrier(Some((result, vote, input))) = code[place].operation {
            let ayes =
                warps.iter().map(|warp| (warp.truths(input) & warp.alive).count_ones()).sum();
            let voters = warps.iter().map(|warp| warp.alive.count_ones()).sum();
            for warp in warps.iter_mut() {
                warp.registers[result] = [vote.result(ayes, voters); 32];
            }
        }
        for warp in warps {
            warp.at_barrier = 0;
            warp.next = [place + 1; 32];
        }
        Ok(())
    }
}

/// Keeps a host thread that flushes denormals from changing what the device computes.
#[cfg(target_arch = "x86_64")]
struct DefaultFloatMode(u32);

#[cfg(target_arch = "x86_64")]
impl DefaultFloatMode {
    fn enter() -> Self {
        let mut saved = 0;
        // SAFETY: writes `saved` alone, then sets the mode that Rust code assumes.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut saved, in(reg) &0x1f80)
        };
        DefaultFloatMode(saved)
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for DefaultFloatMode {
    fn drop(&mut self) {
        // SAFETY: puts back the caller's own mode, after the last arithmetic of the launch.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &self.0) };
    }
}
