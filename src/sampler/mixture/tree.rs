//! Says which group each draw of a mixture goes to, and which of that group's draws it is.
//!
//! The groups are the leaves of a Huffman tree over their shares. Each split passes its draws on to
//! its lighter and its heavier side, and after any number of draws it is within 9/16 of a draw of
//! the exact ratio. An error higher up reaches a group only by its part of that node's share, and
//! on the way up a Huffman tree the shares grow at least as the Fibonacci numbers do. So a group is
//! always within 9/16 * (1 + 1 + 1/2 + 1/3 + 1/5 + ...) < 1.9 draws of its share.
//!
//! A split needs only a draw's number to route it, so any part of the stream is found at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytemuck::Zeroable;

use crate::error::Result;
use crate::host::memory;
use crate::random::{KeyedRng, mix};
use crate::sampler::interruptible;

#[derive(Clone, Copy, Zeroable)]
pub(super) struct Draw {
    /// Among the draws of the node that it has reached.
    pub(super) number: u64,
    /// Where the caller wants its sample.
    pub(super) slot: usize,
}

/// Nodes are numbered: first the leaves, and then the splits, of which the root is the last.
pub(super) struct ShareTree {
    leaves: usize,
    splits: Vec<Split>,
}

#[derive(Clone, Copy)]
struct Split {
    lighter: usize,
    heavier: usize,
    /// The lighter side's part of the draws, as a fraction of 2^64. It is at most a half.
    ratio: u64,
    key: u64,
}

impl Split {
    /// Whether a draw goes to the lighter side, and its number on the side that it goes to.
    ///
    /// Draw `n` covers the interval from `n * ratio` to `(n + 1) * ratio`. The lighter side's draw
    /// `k` is the one that covers a random point from `k + 7/16` to `k + 9/16`. With a fixed point,
    /// equal shares would take turns in a fixed pattern, and a rank could miss a group for ever.
    fn route(&self, number: u64) -> (bool, u64) {
        let half = self.ratio / 2;
        let middle = u128::from(number) * u128::from(self.ratio) + u128::from(half);
        let whole = (middle >> 64) as u64;
        let point = (7 << 60) + (mix(self.key ^ whole) >> 3);
        let (distance, is_past) = (point + half).overflowing_sub(middle as u64);
        let is_lighter = distance < self.ratio;
        let heavier_number = number.wrapping_sub(whole + u64::from(is_past));
        (is_lighter, std::hint::select_unpredictable(is_lighter, whole, heavier_number))
    }
}

impl ShareTree {
    /// There is at least one share, and each is from 0 to 1.
    pub(super) fn new(shares: &[f64], rng: KeyedRng) -> Result<Self> {
        let purpose = "the tree of shares";
        let leaves = shares.len();
        // The bits of floats without a sign are in the order of their values.
        let nodes = shares.iter().enumerate().map(|(node, share)| Reverse((share.to_bits(), node)));
        let mut lightest = BinaryHeap::from(memory::collect(nodes, purpose)?);
        let mut splits = memory::with_capacity(leaves - 1, purpose)?;
        interruptible::for_each(leaves - 1, |split| {
            let mut take = || lightest.pop().expect("each split leaves one node fewer").0;
            let (lighter_bits, lighter) = take();
            let (heavier_bits, heavier) = take();
            let lighter_share = f64::from_bits(lighter_bits);
            let share = lighter_share + f64::from_bits(heavier_bits);
            let ratio = (lighter_share / share * (1u128 << 64) as f64) as u64;
            splits.push(Split { lighter, heavier, ratio, key: rng.at(split as u64) });
            lightest.push(Reverse((share.to_bits(), leaves + split)));
        })?;
        Ok(Self { leaves, splits })
    }

    /// Routes draws of the whole stream, and calls `visit(leaf, draws)` for each leaf that gets
    /// some. They stay in order.
    pub(super) fn route(&self, draws: &mut [Draw], mut visit: impl FnMut(usize, &[Draw])) {
        let mut spare = vec![Draw::zeroed(); draws.len()];
        let root = self.leaves + self.splits.len() - 1;
        let mut waiting = vec![(root, draws)];
        while let Some((node, draws)) = waiting.pop() {
            if node < self.leaves {
                visit(node, draws);
                continue;
            }
            let split = self.splits[node - self.leaves];
            let mut lighter_count = 0;
            for i in 0..draws.len() {
                let (is_lighter, number) = split.route(draws[i].number);
                // Writing it to both sides saves a branch that cannot be predicted.
                let draw = Draw { number, slot: draws[i].slot };
                draws[i - lighter_count] = draw;
                spare[lighter_count] = draw;
                lighter_count += usize::from(is_lighter);
            }
            let (heavier, lighter) = draws.split_at_mut(draws.len() - lighter_count);
            lighter.copy_from_slice(&spare[..lighter_count]);
            let sides = [(split.heavier, heavier), (split.lighter, lighter)];
            waiting.extend(sides.into_iter().filter(|(_, draws)| !draws.is_empty()));
        }
    }
}
