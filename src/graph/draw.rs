//! Chooses which of one node's incoming edges a sample takes.
//!
//! The cost is that of the fanout, whatever the node's degree. Without replacement it is Floyd's
//! method: for each of the last `k` positions `j`, take a random one up to `j`, or `j` itself if that
//! one is taken. Every set of `k` edges is then equally likely.

use std::hint::select_unpredictable;
use std::ops::Range;

use crate::error::Result;
use crate::host::{interrupt, memory};
use crate::random::{KeyedRng, mix};

/// Up to this many chosen edges, looking through them is quicker than a hash table.
const FEW: usize = 64;

/// How the edges of one type are chosen in one hop.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    /// `None` takes all.
    pub(super) fanout: Option<usize>,
    pub(super) replace: bool,
    pub(super) rng: KeyedRng,
}

impl Draw {
    /// How many edges are taken into a node of that degree.
    #[inline(always)]
    pub(super) fn count(&self, degree: usize) -> usize {
        match self.fanout {
            Some(fanout) if self.replace && degree > 0 => fanout,
            Some(fanout) => fanout.min(degree),
            None => degree,
        }
    }

    /// Fills `out`, which has [`Self::count`] places, with some of the node's `rows`.
    #[inline(always)]
    pub(super) fn choose(&self, node: usize, rows: Range<usize>, out: &mut [i64]) -> Result<()> {
        let degree = rows.len();
        let replace = self.replace && self.fanout.is_some();
        if !replace && out.len() == degree {
            out.iter_mut().zip(rows).for_each(|(out, row)| *out = row as i64);
            return Ok(());
        }
        let rng = self.rng.branch(node);
        if replace {
            for (i, out) in out.iter_mut().enumerate() {
                interrupt::check_at(i + 1)?;
                *out = (rows.start + below(rng, i, degree)) as i64;
            }
        } else if degree <= u64::BITS as usize {
            let mut taken = 0u64;
            floyd(rng, rows, out, |_, random, last| {
                let chosen = select_unpredictable(taken >> random & 1 == 0, random, last);
                taken |= 1 << chosen;
                Ok(chosen)
            })?;
        } else if out.len() <= FEW {
            let first = rows.start;
            floyd(rng, rows, out, |earlier, random, last| {
                Ok(if earlier.contains(&((first + random) as i64)) { last } else { random })
            })?;
        } else {
            floyd_with_table(rng, rows, out)?;
        }
        Ok(())
    }
}

/// Draw number `i`, which is under `limit`. Its bias is under `limit / 2^64`.
#[inline(always)]
fn below(rng: KeyedRng, i: usize, limit: usize) -> usize {
    ((u128::from(rng.at(i as u64)) * limit as u128) >> 64) as usize
}

/// `take(earlier rows, random, last)` gives the position `random`, or `last` if that is taken.
#[inline(always)]
fn floyd(
    rng: KeyedRng,
    rows: Range<usize>,
    out: &mut [i64],
    mut take: impl FnMut(&[i64], usize, usize) -> Result<usize>,
) -> Result<()> {
    let skipped = rows.len() - out.len();
    for i in 0..out.len() {
        let last = skipped + i;
        out[i] = (rows.start + take(&out[..i], below(rng, i, last + 1), last)?) as i64;
    }
    Ok(())
}

#[inline(never)]
fn floyd_with_table(rng: KeyedRng, rows: Range<usize>, out: &mut [i64]) -> Result<()> {
    // An open hash table of positions plus one, in which 0 is an empty slot.
    let mut slots = memory::zeroed::<usize>((2 * out.len()).next_power_of_two(), "a fanout")?;
    let mask = slots.len() - 1;
    let mut insert = |position: usize| {
        let mut slot = mix(position as u64) as usize & mask;
        while slots[slot] != 0 && slots[slot] != position + 1 {
            slot = (slot + 1) & mask;
        }
        std::mem::replace(&mut slots[slot], position + 1) == 0
    };
    floyd(rng, rows, out, |earlier, random, last| {
        interrupt::check_at(earlier.len() + 1)?;
        if insert(random) {
            return Ok(random);
        }
        insert(last);
        Ok(last)
    })
}
