//! Sorts an edge list by target, in parallel, keeping the order of each node's edges.
//!
//! Writing each edge straight to its row would miss the cache every time. So the targets are cut
//! into a few hundred buckets of consecutive nodes, and the sort has three passes:
//!
//! 1. Each chunk of the list counts its edges into each bucket.
//! 2. It writes them among the rows of their buckets, and notes their targets in 16 bits each.
//! 3. Each bucket, which now fits the cache, gets a counting sort through a copy of its rows.
//!
//! A bucket that is too large to copy finds its edges in the list again. So beside the result the
//! sort needs at most three bytes for each edge, however uneven the degrees are.

use std::ops::Range;

use super::csc::{CscMut, Widths, write_number};
use super::id_vector::{BlockBuffer, IdVector, TASK};
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::simd::copy::{CACHE_LINE, prefetch};

/// More buckets would be more places to write to than the cache holds.
const BUCKETS: usize = 256;
/// Rows that are asked for ahead of being written.
const AHEAD: usize = 8;
const CHUNKS_PER_THREAD: usize = 4;
/// The threads' copies of buckets hold at most one in this many edges.
const COPIED_SHARE: usize = 8;
const PURPOSE: &str = "sorting edges";

/// The rows that one chunk fills in one bucket.
struct Run<'a> {
    rows: &'a mut [u32],
    /// For each row, its target's position among the bucket's nodes.
    members: &'a mut [u16],
    filled: usize,
}

/// A bucket, for the last pass.
struct Bucket<'a> {
    number: usize,
    first_row: usize,
    offsets: &'a mut [u32],
    rows: &'a mut [u32],
    members: &'a [u16],
}

/// An edge list whose nodes are known to exist.
pub(super) struct EdgeSort<'a> {
    sources: &'a IdVector<'a>,
    targets: &'a IdVector<'a>,
    widths: Widths,
    /// A target's bucket is its number without this many low bits.
    shift: u32,
    /// The most edges in a bucket that is copied.
    copy_limit: usize,
}

impl<'a> EdgeSort<'a> {
    /// Fills `out` with the edges.
    pub(super) fn run(
        sources: &'a IdVector<'a>,
        targets: &'a IdVector<'a>,
        out: CscMut,
    ) -> Result<()> {
        let CscMut { widths, offsets, rows } = out;
        let edges = targets.len();
        let (offsets, last_offset) = offsets.split_at_mut(offsets.len() - widths.offset);
        write_number(last_offset, edges);
        let nodes = offsets.len() / widths.offset;
        let threads = parallel::threads()?;
        // With many threads the copies are small, and a usual bucket must still fit one.
        let wanted_buckets = BUCKETS.max(4 * COPIED_SHARE * threads);
        let shift = nodes.div_ceil(wanted_buckets).next_power_of_two().ilog2().min(u16::BITS);
        let copy_limit = edges / (COPIED_SHARE * threads);
        let sort = Self { sources, targets, widths, shift, copy_limit };

        let buckets = nodes.div_ceil(1 << shift);
        let chunk_len = edges.div_ceil(CHUNKS_PER_THREAD * threads).max(TASK);
        let chunks = Vec::from_iter(parallel::ranges(edges, chunk_len));
        let mut counts = memory::zeroed::<usize>(chunks.len() * buckets, PURPOSE)?;
        let tasks = chunks.iter().zip(counts.chunks_mut(buckets));
        parallel::for_each(tasks, |(chunk, counts)| sort.count(chunk.clone(), counts))?;

        let mut members = memory::zeroed::<u16>(edges, PURPOSE)?;
        let runs = sort.cut_runs(&counts, buckets, rows, &mut members)?;
        let tasks = chunks.into_iter().zip(runs);
        parallel::for_each(tasks, |(chunk, mut runs)| sort.scatter(chunk, &mut runs))?;

        let mut tasks = memory::with_capacity(buckets, PURPOSE)?;
        let mut rest = rows;
        let mut first_row = 0;
        for (number, offsets) in offsets.chunks_mut(widths.offset << shift).enumerate() {
            let len: usize = counts[number..].iter().step_by(buckets).sum();
            let rows = rest.split_off_mut(..len * widths.row()).expect("each edge has a row");
            let members = &members[first_row..][..len];
            tasks.push(Bucket { number, first_row, offsets, rows, members });
            first_row += len;
        }
        let finish = |copy: &mut Vec<u32>, bucket| sort.finish(bucket, copy);
        parallel::fold(tasks.into_iter(), || Ok(Vec::new()), finish).map(drop)
    }

    fn count(&self, chunk: Range<usize>, counts: &mut [usize]) -> Result<()> {
        let shift = self.shift;
        self.targets.scan(chunk, &mut |_, targets| {
            targets.iter().for_each(|&target| counts[target as usize >> shift] += 1);
            Ok(())
        })
    }

    /// For each chunk, its run in each bucket. In a bucket, the runs are in the order of the chunks.
    fn cut_runs<'b>(
        &self,
        counts: &[usize],
        buckets: usize,
        mut rows: &'b mut [u32],
        mut members: &'b mut [u16],
    ) -> Result<Vec<Vec<Run<'b>>>> {
        let runs = counts.chunks(buckets).map(|_| memory::with_capacity(buckets, PURPOSE));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        for bucket in 0..buckets {
            for (runs, counts) in runs.iter_mut().zip(counts.chunks(buckets)) {
                let len = counts[bucket];
                runs.push(Run {
                    rows: rows.split_off_mut(..len * self.widths.row()).expect("it was counted"),
                    members: members.split_off_mut(..len).expect("it was counted"),
                    filled: 0,
                });
            }
        }
        Ok(runs)
    }

    fn scatter(&self, chunk: Range<usize>, runs: &mut [Run]) -> Result<()> {
        let mut buffer = BlockBuffer::default();
        self.targets.scan(chunk, &mut |first, targets| {
            let sources = self.sources.block(first..first + targets.len(), &mut buffer);
            match self.widths {
                Widths::USUAL => self.scatter_block(Widths::USUAL, first, sources, targets, runs),
                widths => self.scatter_block(widths, first, sources, targets, runs),
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn scatter_block(
        &self,
        widths: Widths,
        first: usize,
        sources: &[u64],
        targets: &[u64],
        runs: &mut [Run],
    ) {
        let shift = self.shift;
        for (id, (&source, &target)) in (first..).zip(sources.iter().zip(targets)) {
            let run = &mut runs[target as usize >> shift];
            let row = run.filled;
            run.filled += 1;
            // The processor does not foresee so many streams of writes.
            prefetch(run.members.as_ptr().wrapping_add(row).cast::<u8>().wrapping_add(CACHE_LINE));
            prefetch(run.rows.as_ptr().wrapping_add((row + AHEAD) * widths.row()).cast());
            run.members[row] = (target & ((1 << shift) - 1)) as u16;
            write_row(widths, run.rows, row, source, id);
        }
    }

    /// Writes a bucket's offsets, and puts its rows in order.
    fn finish(&self, bucket: Bucket, copy: &mut Vec<u32>) -> Result<()> {
        let Bucket { number, first_row, offsets, rows, members } = bucket;
        // For each node, first the count of its edges, and then the row for the next one.
        let mut next_rows = vec![0; offsets.len() / self.widths.offset];
        for members in members.chunks(TASK) {
            interrupt::check()?;
            members.iter().for_each(|&member| next_rows[usize::from(member)] += 1);
        }
        let mut row = 0;
        for (next, offset) in next_rows.iter_mut().zip(offsets.chunks_mut(self.widths.offset)) {
            write_number(offset, first_row + row);
            row += std::mem::replace(next, row);
        }
        if members.is_sorted() {
            return Ok(());
        }
        if members.len() > self.copy_limit {
            return self.place_from_list(number, rows, &mut next_rows);
        }
        copy.clear();
        memory::reserve(copy, rows.len(), PURPOSE)?;
        copy.extend_from_slice(rows);
        for (copy, members) in copy.chunks(TASK * self.widths.row()).zip(members.chunks(TASK)) {
            interrupt::check()?;
            match self.widths {
                Widths::USUAL => place(Widths::USUAL, copy, members, rows, &mut next_rows),
                widths => place(widths, copy, members, rows, &mut next_rows),
            }
        }
        Ok(())
    }

    fn place_from_list(
        &self,
        bucket: usize,
        rows: &mut [u32],
        next_rows: &mut [usize],
    ) -> Result<()> {
        let first_node = bucket << self.shift;
        let mut buffer = BlockBuffer::default();
        self.targets.scan(0..self.targets.len(), &mut |first, targets| {
            let sources = self.sources.block(first..first + targets.len(), &mut buffer);
            for (i, &target) in targets.iter().enumerate() {
                if let Some(next) = next_rows.get_mut((target as usize).wrapping_sub(first_node)) {
                    write_row(self.widths, rows, *next, sources[i], first + i);
                    *next += 1;
                }
            }
            Ok(())
        })
    }
}

#[inline(always)]
fn write_row(widths: Widths, rows: &mut [u32], row: usize, source: u64, id: usize) {
    let words = &mut rows[row * widths.row()..][..widths.row()];
    write_number(&mut words[..widths.source], source as usize);
    write_number(&mut words[widths.source..], id);
}

/// Moves each row of `copy` to the next row of its node.
#[inline(always)]
fn place(widths: Widths, copy: &[u32], members: &[u16], rows: &mut [u32], next_rows: &mut [usize]) {
    let width = widths.row();
    for (words, &member) in copy.chunks_exact(width).zip(members) {
        let next = &mut next_rows[usize::from(member)];
        rows[*next * width..][..width].copy_from_slice(words);
        *next += 1;
    }
}
