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

/// Tells apart flags that group their samples differently.
#[derive(Clone, Copy)]
pub(super) struct FlagsFingerprint {
    pub(super) samples: usize,
    pub(super) fingerprint: u64,
}

/// The groups that have samples, in ascending order of flag.
pub(super) struct SampleGroups<N> {
    /// Group after group, each in ascending order. Empty for a [`Self::single`] group.
    pub(super) members: Vec<N>,
    /// Where each group starts in `members`, and where the last one ends.
    starts: Vec<usize>,
    pub(super) largest_flag: u64,
    /// The least number that is no sample's flag.
    pub(super) first_unused_flag: u64,
}

impl<N: SampleIndex> SampleGroups<N> {
    /// `N` must hold every sample's number. Memory follows the number of flags, not their values.
    pub(super) fn new(flags: &Array) -> Result<Self> {
        let samples = flags.vector_len()?;
        ensure!(samples > 0, InvalidArgument, "flags is empty, but a sampler needs a sample");
        let mut members = memory::zeroed(samples, "the samples of each group")?;
        let mut largest_flag = 0;
        each_flag(flags, |_, flag| largest_flag = flag.max(largest_flag))?;
        let (starts, first_unused_flag) = if largest_flag < samples as u64 {
            sort_by_counting(flags, largest_flag as usize + 1, &mut members)?
        } else {
            sort_by_comparing(flags, &mut members)?
        };
        Ok(Self { members, starts, largest_flag, first_unused_flag })
    }

    /// One group, in constant memory.
    pub(super) fn single(samples: usize) -> Self {
        let starts = vec![0, samples];
        Self { members: Vec::new(), starts, largest_flag: 0, first_unused_flag: 1 }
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

    pub(super) fn fingerprint(&self) -> Result<FlagsFingerprint> {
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
        Ok(FlagsFingerprint { samples: self.samples(), fingerprint })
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

/// Fills `members`, and returns the groups' starts and the first unused flag.
fn sort_by_counting<N: SampleIndex>(
    flags: &Array,
    bound: usize,
    members: &mut [N],
) -> Result<(Vec<usize>, u64)> {
    // First each flag's count of samples, then the place of its next sample.
    let mut places = memory::zeroed::<usize>(bound, "the sizes of the groups")?;
    let mut groups = 0;
    each_flag(flags, |_, flag| {
        groups += usize::from(places[flag as usize] == 0);
        places[flag as usize] += 1;
    })?;
    let mut starts = memory::with_capacity(groups + 1, "the starts of the groups")?;
    let mut first_unused = bound;
    let mut total = 0;
    interruptible::for_each(bound, |flag| match std::mem::replace(&mut places[flag], total) {
        0 => first_unused = first_unused.min(flag),
        size => {
            starts.push(total);
            total += size;
        }
    })?;
    starts.push(total);
    each_flag(flags, |sample, flag| {
        let place = &mut places[flag as usize];
        members[*place] = N::new(sample);
        *place += 1;
    })?;
    Ok((starts, first_unused as u64))
}

/// [`sort_by_counting`] for flags too far apart to count in a table.
fn sort_by_comparing<N: SampleIndex>(
    flags: &Array,
    members: &mut [N],
) -> Result<(Vec<usize>, u64)> {
    let mut pairs = memory::zeroed::<[u64; 2]>(members.len(), "sorting the flags")?;
    each_flag(flags, |sample, flag| pairs[sample] = [flag, sample as u64])?;
    interruptible::sort(&mut pairs)?;
    let starts_a_group = |place: usize| place == 0 || pairs[place - 1][0] != pairs[place][0];
    let mut groups = 0;
    interruptible::for_each(pairs.len(), |place| groups += usize::from(starts_a_group(place)))?;
    let mut starts = memory::with_capacity(groups + 1, "the starts of the groups")?;
    let mut first_unused = 0;
    interruptible::for_each(pairs.len(), |place| {
        let [flag, sample] = pairs[place];
        members[place] = N::new(sample as usize);
        if starts_a_group(place) {
            starts.push(place);
            first_unused += u64::from(flag == first_unused);
        }
    })?;
    starts.push(pairs.len());
    Ok((starts, first_unused))
}

/// Calls `visit(sample, flag)` for each sample in order. Fails at a negative flag.
fn each_flag(flags: &Array, visit: impl FnMut(usize, u64)) -> Result<()> {
    match flags.dtype() {
        DType::Bool | DType::U8 => each::<u8>(flags, visit),
        DType::U16 => each::<u16>(flags, visit),
        DType::U32 => each::<u32>(flags, visit),
        DType::U64 => each::<u64>(flags, visit),
        DType::I8 => each::<i8>(flags, visit),
        DType::I16 => each::<i16>(flags, visit),
        DType::I32 => each::<i32>(flags, visit),
        DType::I64 => each::<i64>(flags, visit),
        other => Err(error!(BadDtype, "flags has dtype {other}, but must hold integers")),
    }
}

fn each<T: Pod + Into<i128>>(flags: &Array, mut visit: impl FnMut(usize, u64)) -> Result<()> {
    let mut block = [T::zeroed(); BLOCK];
    for samples in parallel::ranges(flags.len(), BLOCK) {
        interrupt::check()?;
        let block = &mut block[..samples.len()];
        flags.copy_rows(samples.clone(), bytemuck::cast_slice_mut(block));
        for (sample, &flag) in samples.zip(&*block) {
            match flag.into() {
                flag @ 0.. => visit(sample, flag as u64),
                flag => return negative(sample, flag),
            }
        }
    }
    Ok(())
}

#[cold]
fn negative(sample: usize, flag: i128) -> Result<()> {
    Err(error!(InvalidArgument, "flags[{sample}] is {flag}, but groups are numbered from 0"))
}
