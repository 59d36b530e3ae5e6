//! A bid as one integer, and the search for the lowest bids that a cluster has on all ranks.
//!
//! The upper bits are the leading bits of the amount as an `f64`, and the lower ones are the row's
//! global number. So no two bids are equal, and their order does not depend on who holds the rows.

use crate::comm::Communicator;
use crate::error::Result;

const ROW_BITS: u32 = 36;
/// The most rows, over all ranks, whose numbers fit in a bid.
pub(in crate::cluster) const MAX_ROWS: usize = 1 << ROW_BITS;
/// Up to this many thresholds, one sum over the ranks settles 8 bits of each, and otherwise 4.
const FEW_THRESHOLDS: usize = 32;
/// The counts in one such sum.
const MOST_COUNTS: usize = 1 << 16;

/// What a row offers for its place in a cluster.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, bytemuck::Zeroable)]
pub(super) struct Bid(u64);

impl Bid {
    /// That of a row which is with its nearest centroid, and has not had to bid. Its amount is 0.
    pub(super) fn none(row: usize) -> Self {
        Self(row as u64)
    }

    /// About `amount`, but above `price`, which is finite and not negative.
    pub(super) fn new(amount: f64, price: f64, row: usize) -> Self {
        // The first shift drops the sign.
        let leading_bits = |value: f64| value.to_bits() << 1 >> ROW_BITS;
        let amount = leading_bits(amount.clamp(0.0, f64::MAX)).max(leading_bits(price) + 1);
        Self(amount << ROW_BITS | row as u64)
    }

    pub(super) fn is_none(self) -> bool {
        self.0 >> ROW_BITS == 0
    }

    /// At most half of the largest `f64`, so that a row can always outbid it.
    pub(super) fn amount(self) -> f64 {
        f64::from_bits(self.0 >> ROW_BITS << (ROW_BITS - 1)).min(f64::MAX / 2.0)
    }

    /// The row's global number.
    pub(super) fn row(self) -> usize {
        self.0 as usize % MAX_ROWS
    }
}

/// A cluster that has too many rows.
pub(super) struct Overflow {
    pub(super) label: usize,
    /// How many rows must leave, over all ranks.
    pub(super) excess: usize,
    /// This rank's lowest `excess + 1` bids, or all that it has. They ascend.
    pub(super) lowest: Vec<Bid>,
    /// Set by [`find_thresholds`]: exactly `excess` bids of all ranks are under it, and it has the
    /// amount of the next.
    pub(super) threshold: Bid,
}

impl Overflow {
    /// How many of this rank's lowest bids are under `bound`.
    pub(super) fn count_under(&self, bound: Bid) -> usize {
        self.lowest.partition_point(|&bid| bid < bound)
    }
}

/// Collective. Ranks settle a threshold a digit at a time, by adding up how many bids they have
/// under each value of that digit. So no rank ever holds another's bids.
pub(super) fn find_thresholds(comm: &dyn Communicator, overflows: &mut [Overflow]) -> Result<()> {
    if comm.size() == 1 {
        for overflow in overflows {
            overflow.threshold = *overflow.lowest.get(overflow.excess).unwrap_or(&Bid(u64::MAX));
        }
        return Ok(());
    }
    let digit_bits = if overflows.len() <= FEW_THRESHOLDS { 8 } else { 4 };
    let digits = 1 << digit_bits;
    let mut counts = Vec::new();
    for overflows in overflows.chunks_mut(MOST_COUNTS / digits) {
        overflows.iter_mut().for_each(|overflow| overflow.threshold = Bid(0));
        for shift in (0..u64::BITS).step_by(digit_bits).rev() {
            let with_digit = |threshold: Bid, digit| Bid(threshold.0 | (digit as u64) << shift);
            counts.clear();
            for overflow in &*overflows {
                let bounds = (0..digits).map(|digit| with_digit(overflow.threshold, digit));
                counts.extend(bounds.map(|bound| overflow.count_under(bound) as i64));
            }
            comm.sum(&mut counts)?;
            let mut all_exact = true;
            for (overflow, counts) in overflows.iter_mut().zip(counts.chunks(digits)) {
                let excess = overflow.excess as i64;
                let digit = counts[1..].partition_point(|&count| count <= excess);
                overflow.threshold = with_digit(overflow.threshold, digit);
                all_exact &= counts[digit] == excess;
            }
            // The digits of the row's number matter only among equal amounts.
            if all_exact && shift <= ROW_BITS {
                break;
            }
        }
    }
    Ok(())
}
