//! Shuffles, votes and `__syncwarp`, which finish once every living lane of their mask has come.

use super::races::Races;
use super::warp::{Warp, lanes_where};
use crate::error::{Result, require};
use crate::ptx::{Collective, Exchange, Operation, Shuffle, each};

impl<'a> Warp<'a> {
    fn collective(&self, lane: usize) -> &'a Collective {
        match &self.code[self.next[lane]].operation {
            Operation::Collective(collective) => collective,
            _ => unreachable!("a waiting lane stays on its instruction"),
        }
    }

    fn members(&self, lane: usize) -> u32 {
        self.registers[self.collective(lane).members][lane] as u32
    }

    pub fn finish_collectives(&mut self, races: &mut Races) -> Result {
        let mut unseen = self.at_collective;
        while let Some(leader) = each(unseen).next() {
            let kind = self.collective(leader).kind;
            let members = self.members(leader);
            // Lanes meet by operation and mask, even from different places in the code.
            let arrived = each(unseen)
                .filter(|&lane| self.collective(lane).kind == kind && self.members(lane) == members)
                .fold(0, |mask, lane| mask | 1 << lane);
            unseen &= !arrived;
            if members & self.alive & !arrived != 0 {
                continue;
            }
            let mut values = [0; 32];
            for lane in each(arrived) {
                values[lane] = self.registers[self.collective(lane).inputs[0]][lane];
            }
            let ayes = lanes_where(|lane| values[lane] & 1 == 1);
            for lane in each(arrived) {
                self.exchange(lane, arrived, &values, ayes)
                    .map_err(|error| self.blame(error, self.next[lane], lane))?;
                self.next[lane] += 1;
            }
            if kind == Exchange::Sync {
                races.warp_barrier(self.first, arrived);
            }
            self.at_collective &= !arrived;
        }
        Ok(())
    }

    fn exchange(&mut self, lane: usize, arrived: u32, values: &[u64; 32], ayes: u32) -> Result {
        let Collective { kind, results, inputs, .. } = self.collective(lane);
        let mask = self.members(lane);
        require!(mask >> lane & 1 == 1, LAUNCH_FAILED, "the mask {mask:#x} leaves out this lane");
        self.registers[results[0]][lane] = match *kind {
            Exchange::Sync => 0,
            Exchange::Ballot => ayes.into(),
            Exchange::Vote(vote) => vote.result(ayes.count_ones(), arrived.count_ones()),
            Exchange::Match(t) => (arrived
                & lanes_where(|other| t.truncate(values[other] ^ values[lane]) == 0))
            .into(),
            Exchange::Shuffle(mode) => {
                let [_, step, limits] = inputs.map(|input| self.registers[input][lane] as i32);
                let source = source(mode, lane as i32, step & 31, limits);
                self.registers[results[1]][lane] = source.is_some().into();
                let source = source.unwrap_or(lane);
                require!(
                    arrived >> source & 1 == 1,
                    LAUNCH_FAILED,
                    "a shuffle reads lane {source}, which takes no part in it"
                );
                values[source]
            }
        };
        Ok(())
    }
}

/// The lane that a shuffle reads, if that is within the reader's segment of the warp.
fn source(mode: Shuffle, lane: i32, step: i32, limits: i32) -> Option<usize> {
    let segment = limits >> 8 & 31;
    let bound = lane & segment | limits & 31 & !segment;
    let source = match mode {
        Shuffle::Up => lane - step,
        Shuffle::Down => lane + step,
        Shuffle::Butterfly => lane ^ step,
        Shuffle::Index => lane & segment | step & !segment,
    };
    let within = if mode == Shuffle::Up { source >= bound } else { source <= bound };
    within.then_some(source as usize)
}
