//! Which group each slot of all ranks is in, in the elastic order.
//!
//! A slot plays its whole group however that is cut, so this needs only the groups' sizes. Its work
//! follows the number of groups handed out, which is what makes a seek short.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::allocate::{PURPOSE, defaults};
use super::calendar_queue::CalendarQueue;
use crate::error::{Result, ensure};
use crate::host::memory;
use crate::random::KeyedRng;
use crate::sampler::groups::SampleGroups;

/// A group in a slot.
#[derive(Clone, Copy)]
pub(super) struct ScheduledGroup {
    pub(super) group: usize,
    /// The step at which the slot takes another group.
    pub(super) end: u64,
}

pub(super) struct GroupSchedule {
    /// The step that [`Self::advance`] hands out groups for next.
    pub(super) step: u64,
    /// Each slot's group.
    playing: Vec<DrawnGroup>,
    ends: CalendarQueue,
    /// A buffer for the slots that need a group.
    vacant: Vec<usize>,
    passes: ShuffledPasses,
}

impl GroupSchedule {
    pub(super) fn new(groups: usize, slots: usize, rng: KeyedRng) -> Result<Self> {
        Ok(Self {
            step: 0,
            playing: defaults(slots)?,
            ends: CalendarQueue::new(slots)?,
            vacant: defaults(slots)?,
            passes: ShuffledPasses::new(groups, rng)?,
        })
    }

    pub(super) fn scheduled(&self, slot: usize) -> ScheduledGroup {
        ScheduledGroup { group: self.playing[slot].group as usize, end: self.ends.get(slot) }
    }

    /// Gives every slot a group for one more step. All the groups that have ended come free before
    /// the first is handed out.
    pub(super) fn advance(&mut self, groups: &SampleGroups<usize>) {
        let vacant = self.ends.take(self.step, &mut self.vacant);
        if self.step > 0 {
            vacant.iter().for_each(|&slot| self.passes.put_back(self.playing[slot]));
        }
        for &slot in vacant {
            let drawn = self.passes.take();
            self.playing[slot] = drawn;
            self.ends.set(slot, self.step + groups.range(drawn.group as usize).len() as u64);
        }
        self.step += 1;
    }
}

/// A group, and the pass that handed it out.
#[derive(Clone, Copy, Default)]
struct DrawnGroup {
    group: u32,
    pass: usize,
}

/// Hands out groups in shuffled passes.
///
/// A pass goes by ascending *turn*: 32 random bits, then the group's number. Only free groups are
/// listed, so one that is playing misses its turn at no cost, even if nearly all are.
struct ShuffledPasses {
    rng: KeyedRng,
    pass: usize,
    /// Draws this pass's turns.
    turns: KeyedRng,
    /// The latest turn taken in this pass.
    last_turn: u64,
    /// The turns to come of groups that were free when the pass began, the next one last.
    upcoming: Vec<u64>,
    /// Those of groups that came free since.
    freed: BinaryHeap<Reverse<u64>>,
    /// Free groups whose turn in this pass is over.
    done: Vec<u64>,
}

impl ShuffledPasses {
    fn new(groups: usize, rng: KeyedRng) -> Result<Self> {
        ensure!(
            u32::try_from(groups).is_ok(),
            InvalidArgument,
            "flags has {groups} groups, but the elastic order takes at most {}",
            u32::MAX
        );
        let mut done = memory::with_capacity(groups, PURPOSE)?;
        done.extend(0..groups as u64);
        let upcoming = memory::with_capacity(groups, PURPOSE)?;
        let freed = memory::with_capacity(groups, PURPOSE)?.into();
        Ok(Self { rng, pass: 0, turns: rng, last_turn: 0, upcoming, freed, done })
    }

    fn turn(turns: KeyedRng, group: u64) -> u64 {
        turns.at(group) >> 32 << 32 | group
    }

    #[inline]
    fn put_back(&mut self, DrawnGroup { group, pass }: DrawnGroup) {
        if pass != self.pass {
            let turn = Self::turn(self.turns, group.into());
            if turn > self.last_turn {
                return self.freed.push(Reverse(turn));
            }
        }
        self.done.push(group.into());
    }

    /// There must be a free group.
    #[inline]
    fn take(&mut self) -> DrawnGroup {
        if self.upcoming.is_empty() && self.freed.is_empty() {
            self.begin();
        }
        let next = match (self.upcoming.last(), self.freed.peek()) {
            (Some(upcoming), Some(Reverse(late))) if upcoming < late => self.upcoming.pop(),
            (_, Some(_)) => self.freed.pop().map(|late| late.0),
            (_, None) => self.upcoming.pop(),
        };
        self.last_turn = next.expect("there are as many groups as slots");
        DrawnGroup { group: self.last_turn as u32, pass: self.pass }
    }

    #[inline(never)]
    fn begin(&mut self) {
        let turns = self.rng.branch(self.pass);
        self.turns = turns;
        self.pass += 1;
        self.done.iter_mut().for_each(|group| *group = Self::turn(turns, *group));
        sort_turns(&mut self.done, &mut self.upcoming);
        std::mem::swap(&mut self.done, &mut self.upcoming);
    }
}

/// Sorts turns in descending order. `buffer` is empty before and after, and has the capacity for
/// them.
///
/// Their high bits are uniform, so a radix sort by a few more of those than it takes to number the
/// turns leaves only the odd pair for an insertion sort.
fn sort_turns(turns: &mut [u64], buffer: &mut Vec<u64>) {
    const FEW: usize = 48;
    const MAX_DIGIT_BITS: u32 = 11;
    if turns.len() < FEW {
        return turns.sort_unstable_by_key(|&turn| Reverse(turn));
    }
    let wanted_bits = (turns.len().ilog2() + 7).min(32);
    let digits = if wanted_bits <= 2 * MAX_DIGIT_BITS { 2 } else { 4 };
    let bits = wanted_bits.div_ceil(digits);
    buffer.resize(turns.len(), 0);
    let mut from = &mut *turns;
    let mut to = &mut buffer[..];
    let mut places = [0u32; 1 << MAX_DIGIT_BITS];
    let places = &mut places[..1 << bits];
    for place in (1..=digits).rev() {
        let digit = |turn: u64| (!turn >> (64 - place * bits)) as usize & ((1 << bits) - 1);
        places.fill(0);
        from.iter().for_each(|&turn| places[digit(turn)] += 1);
        let mut total = 0;
        places.iter_mut().for_each(|place| total += std::mem::replace(place, total));
        for &turn in &*from {
            let place = &mut places[digit(turn)];
            to[*place as usize] = turn;
            *place += 1;
        }
        (from, to) = (to, from);
    }
    buffer.clear();
    for mut i in 1..turns.len() {
        while i > 0 && turns[i - 1] < turns[i] {
            turns.swap(i - 1, i);
            i -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    #[test]
    fn turns_are_sorted_however_many_and_whichever_bits_tell_them_apart() {
        let rng = KeyedRng::new(1, Purpose::Passes);
        for (len, mask) in [(0, !0), (47, !0), (48, !0), (65_535, !0), (65_536, !0), (500, 511)] {
            let mut turns = Vec::from_iter((0..len).map(|g| ShuffledPasses::turn(rng, g) & mask));
            let mut expected = turns.clone();
            let mut buffer = Vec::new();
            expected.sort_by_key(|&turn| Reverse(turn));
            sort_turns(&mut turns, &mut buffer);
            assert_eq!((turns, buffer), (expected, vec![]));
        }
    }
}
