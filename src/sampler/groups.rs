//! Sorts the samples into groups by the caller's flags.
//!
//! The result is one list of all samples, group after group, and the offset at which each group
//! starts. Flags that are smaller than the number of samples take a counting sort. Larger ones take
//! a comparison sort, so that memory never depends on a flag's value.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use bytemuck::Pod;

use super::interruptible;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::host::{interrupt, memory, parallel};
use crate::random::mix;

/// Flags read at a time.
const BLOCK: usize = 4096;

/// How a sample's number is stored. 32 bits halve the memory that a shuffle jumps about in.
pub(super) trait SampleIndex: Pod + Send + Sync {
    fn new(value: usize) -> Self;
    fn get(self) -> usize;
}

impl SampleIndex for u32 {
    fn new(value: usize) -> Self {
        value as Self
    }

    fn get(self) -> usize {
        self as usize
    }
}

impl SampleIndex for usize {
    fn new(value: usize) -> Self {
        value
    }

    fn get(self) -> usize {
        self
    }
}

/// Tells apart inputs that give different orders.
#[derive(Clone, Copy)]
pub(super) struct InputFingerprint {
    pub(super) samples: usize,
    pub(super) fingerprint: u64,
}

/// What a negative flag means.
#[derive(Clone, Copy)]
pub(super) enum Negatives {
    /// It is an error, for this reason.
    Refused(&'static str),
    /// The sample is in no group.
    LeftOut,
}

/// The groups that have samples, in ascending order of flag.
pub(super) struct SampleGroups<N> {
    /// Group after group, each in ascending order. Empty for a [`Self::single`] group.
    pub(super) members: Vec<N>,
    /// Where each group starts in `members`, and where the last one ends.
    pub(super) starts: Vec<usize>,
    /// Each group's flag, until the groups are split.
    pub(super) flags: Vec<u64>,
}

impl<N: SampleIndex> SampleGroups<N> {
    /// `N` must hold every sample's number. Memory follows the number of flags, not their values.
    pub(super) fn new(flags: &Array) -> Result<Self> {
        Self::sort(flags, Negatives::Refused("groups are numbered from 0"))
    }

    pub(super) fn sort(array: &Array, negatives: Negatives) -> Result<Self> {
        let name = array.name;
        let len = array.vector_len()?;
        ensure!(len > 0, InvalidArgument, "{name} is empty, but a sampler needs a sample");
        let flags = FlagReader { array, negatives };
        let mut samples = 0;
        let mut largest_flag = 0;
        flags.for_each(|_, flag| {
            samples += 1;
            largest_flag = flag.max(largest_flag);
        })?;
        ensure!(
            samples > 0,
            InvalidArgument,
            "all {len} {name} are negative, but a sampler needs a sample that is not left out"
        );
        let members = memory::zeroed(samples, "the samples of each group")?;
        if largest_flag < samples as u64 {
            sort_by_counting(flags, largest_flag as usize + 1, members)
        } else {
            sort_by_comparing(flags, members)
        }
    }

    /// One group, in constant memory.
    pub(super) fn single(samples: usize) -> Self {
        Self { members: Vec::new(), starts: vec![0, samples], flags: vec![0] }
    }

    /// The least number that is no sample's flag.
    pub(super) fn first_unused_flag(&self) -> u64 {
        self.flags.iter().zip(0..).take_while(|&(&flag, number)| flag == number).count() as u64
    }

    /// The sample at a place in `members`.
    pub(super) fn member(&self, place: usize) -> usize {
        if self.members.is_empty() { place } else { self.members[place].get() }
    }

    pub(super) fn samples(&self) -> usize {
        self.starts[self.count()]
    }

    pub(super) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// Where a group lies in `members`.
    pub(super) fn range(&self, group: usize) -> Range<usize> {
        self.starts[group]..self.starts[group + 1]
    }

    pub(super) fn largest_size(&self) -> usize {
        self.starts.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0)
    }

    pub(super) fn fingerprint(&self) -> Result<InputFingerprint> {
        // The first group is whatever the others leave, so a single one needs no members.
        let first = self.starts[1];
        let mut group = 0;
        let mut key = 0;
        let mut fingerprint = 0u64;
        interruptible::for_each(self.samples() - first, |i| {
            if first + i == self.starts[group + 1] {
                group += 1;
                key = mix(group as u64);
            }
            fingerprint = fingerprint.wrapping_add(mix(key ^ self.members[first + i].get() as u64));
        })?;
        Ok(InputFingerprint { samples: self.samples(), fingerprint })
    }

    /// Splits groups into even runs until there are at least `wanted`, which is at most the number
    /// of samples. Each further run goes to the group whose runs are longest, or the first of
    /// those.
    pub(super) fn split_into(&mut self, wanted: usize) -> Result<()> {
        let count = self.count();
        if count >= wanted {
            return Ok(());
        }
        let purpose = "splitting the groups";
        let mut runs = memory::filled(1usize, count, purpose)?;
        let mut longest = BinaryHeap::from(memory::with_capacity(count, purpose)?);
        interruptible::for_each(count, |group| {
            longest.push((self.range(group).len(), Reverse(group)));
        })?;
        interruptible::for_each(wanted - count, |_| {
            let mut top = longest.peek_mut().expect("there is a group");
            let Reverse(group) = top.1;
            runs[group] += 1;
            top.0 = self.range(group).len().div_ceil(runs[group]);
        })?;
        let mut starts = memory::zeroed(wanted + 1, purpose)?;
        let mut ends = runs.iter().enumerate().flat_map(|(group, &runs)| {
            let range = self.range(group);
            let size = range.len() / runs;
            let longer = range.len() % runs;
            (1..=runs).map(move |run| range.start + run * size + run.min(longer))
        });
        interruptible::for_each(wanted, |run| {
            starts[run + 1] = ends.next().expect("the runs add up to those wanted");
        })?;
        self.starts = starts;
        Ok(())
    }
}

/// Fills `members`. All flags are under `bound`.
fn sort_by_counting<N: SampleIndex>(
    reader: FlagReader,
    bound: usize,
    mut members: Vec<N>,
) -> Result<SampleGroups<N>> {
    // First each flag's count of samples, then the place of its next sample.
    let mut places = memory::zeroed::<usize>(bound, "the sizes of the groups")?;
    let mut groups = 0;
    reader.for_each(|_, flag| {
        groups += usize::from(places[flag as usize] == 0);
        places[flag as usize] += 1;
    })?;
    let mut starts = memory::with_capacity(groups + 1, "the starts of the groups")?;
    let mut flags = memory::with_capacity(groups, "the flags of the groups")?;
    let mut total = 0;
    interruptible::for_each(bound, |flag| {
        let size = std::mem::replace(&mut places[flag], total);
        if size > 0 {
            starts.push(total);
            flags.push(flag as u64);
            total += size;
        }
    })?;
    starts.push(total);
    reader.for_each(|sample, flag| {
        let place = &mut places[flag as usize];
        members[*place] = N::new(sample);
        *place += 1;
    })?;
    Ok(SampleGroups { members, starts, flags })
}

/// [`sort_by_counting`] for flags too far apart to count in a table.
fn sort_by_comparing<N: SampleIndex>(
    reader: FlagReader,
    mut members: Vec<N>,
) -> Result<SampleGroups<N>> {
    let mut pairs = memory::with_capacity::<[u64; 2]>(members.len(), "sorting the flags")?;
    reader.for_each(|sample, flag| pairs.push([flag, sample as u64]))?;
    interruptible::sort(&mut pairs)?;
    let starts_a_group = |place: usize| place == 0 || pairs[place - 1][0] != pairs[place][0];
    let mut groups = 0;
    interruptible::for_each(pairs.len(), |place| groups += usize::from(starts_a_group(place)))?;
    let mut starts = memory::with_capacity(groups + 1, "the starts of the groups")?;
    let mut flags = memory::with_capacity(groups, "the flags of the groups")?;
    interruptible::for_each(pairs.len(), |place| {
        let [flag, sample] = pairs[place];
        members[place] = N::new(sample as usize);
        if starts_a_group(place) {
            starts.push(place);
            flags.push(flag);
        }
    })?;
    starts.push(pairs.len());
    Ok(SampleGroups { members, starts, flags })
}

/// The caller's flags, of any integer type and stride.
#[derive(Clone, Copy)]
struct FlagReader<'a> {
    array: &'a Array<'a>,
    negatives: Negatives,
}

impl FlagReader<'_> {
    /// Calls `visit(sample, flag)` in order for each sample whose flag is not negative.
    fn for_each(self, visit: impl FnMut(usize, u64)) -> Result<()> {
        match self.array.dtype() {
            DType::Bool | DType::U8 => self.each::<u8>(visit),
            DType::U16 => self.each::<u16>(visit),
            DType::U32 => self.each::<u32>(visit),
            DType::U64 => self.each::<u64>(visit),
            DType::I8 => self.each::<i8>(visit),
            DType::I16 => self.each::<i16>(visit),
            DType::I32 => self.each::<i32>(visit),
            DType::I64 => self.each::<i64>(visit),
            other => {
                let name = self.array.name;
                Err(error!(BadDtype, "{name} has dtype {other}, but must hold integers"))
            }
        }
    }

    fn each<T: Pod + Into<i128>>(self, mut visit: impl FnMut(usize, u64)) -> Result<()> {
        let mut block = [T::zeroed(); BLOCK];
        for samples in parallel::ranges(self.array.len(), BLOCK) {
            interrupt::check()?;
            let block = &mut block[..samples.len()];
            self.array.copy_rows(samples.clone(), bytemuck::cast_slice_mut(block));
            for (sample, &flag) in samples.zip(&*block) {
                match (flag.into(), self.negatives) {
                    (flag @ 0.., _) => visit(sample, flag as u64),
                    (_, Negatives::LeftOut) => {}
                    (flag, Negatives::Refused(reason)) => return self.refuse(sample, flag, reason),
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn refuse(self, sample: usize, flag: i128, reason: &str) -> Result<()> {
        Err(error!(InvalidArgument, "{}[{sample}] is {flag}, but {reason}", self.array.name))
    }
}
