//! Walker's alias table, which makes a weighted draw from one random number and one read.
//!
//! Each sample has a column, and all columns are equally likely. The lower part of a column stands
//! for its own sample, and the rest for one other, its *alias*. The weights are first made integers
//! that add up to about 2^63, so building the table rounds nothing more.

use crate::error::Result;
use crate::host::{interrupt, memory};
use crate::random::KeyedRng;
use crate::sampler::interruptible;
use crate::sampler::weights::Weights;

pub(super) struct AliasTable {
    /// The height of each column's own part, as a fraction in the high bits, and its alias in the
    /// bits of `alias_mask`.
    columns: Vec<u64>,
    alias_mask: u64,
}

impl AliasTable {
    /// One sweep: the light samples, in order, fill their columns up from the heavy ones, in order.
    pub(super) fn new(weights: &Weights) -> Result<Self> {
        let values = &weights.values[..];
        let count = values.len();
        let alias_bits = count.next_power_of_two().ilog2();
        let full = 1u64 << (63 - alias_bits);
        // Relative to the largest, weights of any range have a finite sum.
        let largest = weights.largest();
        let mut total = 0.0;
        interruptible::for_each(count, |sample| total += values[sample] / largest)?;
        let scale = count as f64 * full as f64 / total;
        let height = |sample: usize| (values[sample] / largest * scale) as u64;
        let column = |own: u64, alias: usize| own << alias_bits << 1 | alias as u64;

        // A column that the sweep does not reach is its own alias.
        let mut columns = memory::collect(0..count as u64, "the alias table")?;
        let mut heavies = (0..count).filter(|&sample| height(sample) >= full);
        let mut heavy = heavies.next();
        let mut left = heavy.map_or(0, height);
        for light in 0..count {
            interrupt::check_at(light + 1)?;
            let mut short = light;
            let mut own = height(light);
            // A heavy sample that has given too much for a full column is filled from the next.
            while own < full {
                // Rounding may leave the last columns without one.
                columns[short] = column(own, heavy.unwrap_or(weights.heaviest));
                let Some(giver) = heavy else { break };
                left -= full - own;
                if left >= full {
                    break;
                }
                short = giver;
                own = left;
                heavy = heavies.next();
                left = heavy.map_or(0, height);
            }
        }
        Ok(Self { columns, alias_mask: (1 << alias_bits) - 1 })
    }

    /// Replaces each number by the sample of that draw.
    pub(super) fn draw(&self, rng: KeyedRng, numbers: &mut [i64]) {
        numbers.iter_mut().for_each(|number| *number = rng.at(*number as u64) as i64);
        // In a loop of their own, these scattered reads overlap.
        for number in numbers {
            let scaled = u128::from(*number as u64) * self.columns.len() as u128;
            let sample = (scaled >> 64) as u64;
            let column = self.columns[sample as usize];
            let is_own = (scaled as u64) < column & !self.alias_mask;
            *number =
                std::hint::select_unpredictable(is_own, sample, column & self.alias_mask) as i64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::mix;

    #[test]
    fn the_columns_add_up_to_the_weights() {
        for count in [1, 2, 3, 100, 1024] {
            for power in [0, 1, 8] {
                let weight = |i| (((mix(i) % 5) + u64::from(i == 0)) as f64).powi(power);
                let values = Vec::from_iter((0..count).map(weight));
                let table = AliasTable::new(&Weights::new(values.clone(), "w").unwrap()).unwrap();
                let mut found = vec![0.0; values.len()];
                for (sample, column) in table.columns.iter().enumerate() {
                    let own = (column & !table.alias_mask) as f64 / 2f64.powi(64);
                    found[sample] += own;
                    found[(column & table.alias_mask) as usize] += 1.0 - own;
                }
                let scale = count as f64 / values.iter().sum::<f64>();
                for (found, weight) in found.into_iter().zip(values) {
                    assert!((found - weight * scale).abs() < 1e-9);
                    assert!(weight > 0.0 || found == 0.0);
                }
            }
        }
    }
}
