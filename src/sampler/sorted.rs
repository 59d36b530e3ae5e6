//! Samples in ascending order of a number: their flag in a mixture, or their length.

use std::ops::Range;

use super::groups::{Negatives, SampleGroups, SampleIndex};
use super::interruptible;
use crate::array::Array;
use crate::error::Result;
use crate::random::mix;

pub(super) struct SortedSamples {
    members: Members,
    /// The distinct numbers, ascending. The samples that have one of them are a *group*.
    pub(super) keys: Vec<u64>,
    /// Where each group starts in the list, and where the last one ends.
    starts: Vec<usize>,
}

/// The sample at each place in the list.
enum Members {
    /// Each is its place.
    InOrder,
    Narrow(Vec<u32>),
    Wide(Vec<usize>),
}

impl SortedSamples {
    pub(super) fn new(numbers: &Array, negatives: Negatives) -> Result<Self> {
        Ok(match u32::try_from(numbers.len()) {
            Ok(_) => Self::of(SampleGroups::sort(numbers, negatives)?, Members::Narrow),
            Err(_) => Self::of(SampleGroups::sort(numbers, negatives)?, Members::Wide),
        })
    }

    fn of<N: SampleIndex>(groups: SampleGroups<N>, width: fn(Vec<N>) -> Members) -> Self {
        Self { members: width(groups.members), keys: groups.flags, starts: groups.starts }
    }

    /// Samples that are already in order, so that none is stored.
    pub(super) fn in_order(keys: Vec<u64>, starts: Vec<usize>) -> Self {
        Self { members: Members::InOrder, keys, starts }
    }

    pub(super) fn len(&self) -> usize {
        self.starts[self.keys.len()]
    }

    pub(super) fn range(&self, group: usize) -> Range<usize> {
        self.starts[group]..self.starts[group + 1]
    }

    /// The number of the sample at a place.
    pub(super) fn key_at(&self, place: usize) -> u64 {
        self.keys[self.starts.partition_point(|&start| start <= place) - 1]
    }

    /// How many samples have a number under `key`.
    pub(super) fn count_under(&self, key: u64) -> usize {
        self.starts[self.keys.partition_point(|&other| other < key)]
    }

    /// The first sample whose number is `key` or more, with that number.
    pub(super) fn first_from(&self, key: u64) -> Option<(usize, u64)> {
        let groups = self.keys.partition_point(|&other| other < key)..self.keys.len();
        groups.map(|group| (self.member(self.starts[group]), self.keys[group])).min()
    }

    fn member(&self, place: usize) -> usize {
        match &self.members {
            Members::InOrder => place,
            Members::Narrow(members) => members[place].get(),
            Members::Wide(members) => members[place],
        }
    }

    /// Turns places into samples. In a loop of their own, these scattered reads overlap.
    pub(super) fn look_up(&self, places: &mut [i64]) {
        fn replace(places: &mut [i64], members: &[impl SampleIndex]) {
            places.iter_mut().for_each(|place| *place = members[*place as usize].get() as i64);
        }
        match &self.members {
            Members::InOrder => {}
            Members::Narrow(members) => replace(places, members),
            Members::Wide(members) => replace(places, members),
        }
    }

    /// Tells apart inputs that differ in any number that is not negative.
    pub(super) fn fingerprint(&self) -> Result<u64> {
        let mut sum = 0u64;
        interruptible::for_each(self.keys.len(), |group| {
            sum = sum.wrapping_add(mix(mix(self.keys[group]) ^ self.starts[group + 1] as u64));
        })?;
        // A sample that is at its own place adds nothing, so sizes count as the flags would.
        let stored = if matches!(self.members, Members::InOrder) { 0 } else { self.len() };
        interruptible::for_each(stored, |place| {
            let distance = (self.member(place) ^ place) as u64;
            sum = sum.wrapping_add(mix(distance.wrapping_mul(2 * place as u64 + 1)));
        })?;
        Ok(sum)
    }
}
